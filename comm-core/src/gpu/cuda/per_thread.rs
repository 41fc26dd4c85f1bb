//! The per-thread default stream. CUDA has a single handle for it, which refers to a different
//! stream on each thread.
//!
//! A call may be queued by a thread other than its caller, so the library never passes that handle
//! on. Instead each thread has a *proxy*: an ordinary stream that stands in for the thread's
//! default stream. Only that thread orders the proxy with its real stream, using events.

use std::cell::RefCell;
use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::capture::Capture;
use super::{DeviceStream, Gpu};
use crate::base::Result;

/// `CU_STREAM_PER_THREAD`.
const HANDLE: usize = 2;

thread_local! {
    /// This thread's proxies, at most one for each GPU.
    static OWN: RefCell<Vec<DeviceStream>> = const { RefCell::new(Vec::new()) };
    /// While this thread runs a nonblocking (`start_*`) call, the proxies of the thread that
    /// started the call.
    static STARTER: RefCell<Option<Vec<DeviceStream>>> = const { RefCell::new(None) };
}

pub(super) fn is_per_thread(stream: &CudaStream) -> bool {
    stream.cu_stream().addr() == HANDLE
}

/// Runs a nonblocking (`start_*`) `call` on this thread. `proxies` belong to the thread that
/// started the call. While it runs, they stand in for the per-thread default stream.
pub(crate) fn run_started<T>(proxies: &[DeviceStream], call: impl FnOnce() -> T) -> T {
    struct Restore(Option<Vec<DeviceStream>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            _ = STARTER.try_with(|starter| starter.replace(self.0.take()));
        }
    }
    // `try_with` fails only on a thread that is ending, which has nothing to restore.
    let outer_proxies = STARTER.try_with(|starter| starter.replace(Some(proxies.into())));
    let _restore = Restore(outer_proxies.unwrap_or(None));
    call()
}

/// Whether this thread is inside `run_started`. False if the thread is ending, and has lost its
/// thread-locals.
pub(crate) fn is_in_started_call() -> bool {
    STARTER.try_with(|starter| starter.borrow().is_some()).unwrap_or(false)
}

/// Returns the stream to use in place of the per-thread `stream`. The result is normally a proxy.
/// If no proxy is available, the result is the GPU's default stream, which CUDA itself orders with
/// every thread's stream.
pub(super) fn stand_in(gpu: &'static Gpu, stream: &Arc<CudaStream>) -> Result<DeviceStream> {
    if is_in_started_call() {
        let proxy = STARTER.with_borrow(|starter| find_proxy(starter.as_deref()?, gpu));
        return proxy.unwrap_or_else(|| gpu.default_stream()).refreshed();
    }
    let Ok(proxy) = OWN.try_with(|own| find_or_add_proxy(&mut own.borrow_mut(), gpu)) else {
        // This thread is ending, and has lost its proxies.
        return gpu.default_stream().refreshed();
    };
    // Report the capture state of the thread's real stream. The proxy may not be capturing yet, but
    // it joins the capture as soon as it waits for the real stream.
    let capture = Capture::of(stream)?;
    Ok(DeviceStream { capture, ..proxy? })
}

fn find_proxy(proxies: &[DeviceStream], gpu: &'static Gpu) -> Option<DeviceStream> {
    proxies.iter().find(|proxy| std::ptr::eq(proxy.gpu, gpu)).cloned()
}

fn find_or_add_proxy(proxies: &mut Vec<DeviceStream>, gpu: &'static Gpu) -> Result<DeviceStream> {
    if let Some(proxy) = find_proxy(proxies, gpu) {
        return Ok(proxy);
    }
    let proxy = DeviceStream { is_proxy: true, ..gpu.new_stream()? };
    proxies.push(proxy.clone());
    Ok(proxy)
}

impl DeviceStream {
    /// If `stream` is the per-thread default stream, returns its stand-in. Returns `None` for any
    /// other stream, and if making the stand-in fails.
    pub(crate) fn proxy_of(stream: &Arc<CudaStream>) -> Option<Self> {
        if is_per_thread(stream) { Self::new(stream).ok() } else { None }
    }

    /// Whether this stream stands in for some thread's default stream.
    pub(crate) fn is_proxy(&self) -> bool {
        self.is_proxy
    }

    /// Whether this is the calling thread's proxy. A thread that is running a nonblocking call acts
    /// for another thread, so its own proxies do not count.
    fn is_own_proxy(&self) -> bool {
        if !self.is_proxy || is_in_started_call() {
            return false;
        }
        let is_own = OWN.try_with(|own| own.borrow().iter().any(|proxy| proxy.raw() == self.raw()));
        // `try_with` fails only on a thread that is ending, which has lost its proxies.
        is_own.unwrap_or(false)
    }

    /// The calling thread's per-thread default stream on this GPU.
    fn per_thread(&self) -> Self {
        self.gpu.stream(self.gpu.context.per_thread_stream())
    }

    /// If this stream is the calling thread's proxy, makes the proxy wait for the thread's real
    /// stream.
    pub(crate) fn follow_thread(&self) -> Result<()> {
        if self.is_own_proxy() { self.follow(&self.per_thread()) } else { Ok(()) }
    }

    /// If this stream is the calling thread's proxy, makes the thread's real stream wait for the
    /// proxy.
    pub(crate) fn lead_thread(&self) -> Result<()> {
        if self.is_own_proxy() { self.lead_this_thread() } else { Ok(()) }
    }

    /// Makes the calling thread's per-thread stream wait for this stream, even if this stream is
    /// another thread's proxy.
    pub(crate) fn lead_this_thread(&self) -> Result<()> {
        self.per_thread().follow(self)
    }

    /// Makes every thread's per-thread stream wait for this stream. It is enough to make the
    /// default stream wait, because CUDA orders all per-thread streams with the default stream.
    pub(crate) fn lead_all_threads(&self) -> Result<()> {
        self.gpu.default_stream().follow(self)
    }
}
