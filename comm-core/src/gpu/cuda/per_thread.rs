//! The per-thread default stream, whose one handle means another stream on each thread.
//!
//! Calls are queued by whichever thread gets to them, so that handle is never passed on. Each thread has a
//! proxy for it, an ordinary stream, and only that thread orders the two, with events.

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
    /// While this thread runs a started call, those of the thread that started it.
    static STARTER: RefCell<Option<Vec<DeviceStream>>> = const { RefCell::new(None) };
}

pub(super) fn is_per_thread(stream: &CudaStream) -> bool {
    stream.cu_stream().addr() == HANDLE
}

/// Runs a started call on this thread. During it, the per-thread default stream means the `proxies` of the thread
/// that started it.
pub(crate) fn run_started<T>(proxies: &[DeviceStream], call: impl FnOnce() -> T) -> T {
    struct Restore(Option<Vec<DeviceStream>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            _ = STARTER.try_with(|starter| starter.replace(self.0.take()));
        }
    }
    let _outer = Restore(STARTER.try_with(|it| it.replace(Some(proxies.into()))).ok().flatten());
    call()
}

pub(crate) fn is_in_started_call() -> bool {
    STARTER.try_with(|starter| starter.borrow().is_some()).unwrap_or(false)
}

/// What stands in for the per-thread `stream`. Where there can be no proxy, that is the default stream,
/// which CUDA itself orders with every thread's.
pub(super) fn stand_in(gpu: &'static Gpu, stream: &Arc<CudaStream>) -> Result<DeviceStream> {
    let find =
        |proxies: &[DeviceStream]| proxies.iter().find(|it| std::ptr::eq(it.gpu, gpu)).cloned();
    if is_in_started_call() {
        let proxy = STARTER.with_borrow(|starter| starter.as_deref().and_then(find));
        return proxy.unwrap_or_else(|| gpu.default_stream()).refreshed();
    }
    let find_or_make = |own: &RefCell<Vec<DeviceStream>>| -> Result<DeviceStream> {
        let mut own = own.borrow_mut();
        if let Some(proxy) = find(&own) {
            return Ok(proxy);
        }
        let proxy = DeviceStream { is_proxy: true, ..gpu.new_stream()? };
        own.push(proxy.clone());
        Ok(proxy)
    };
    // A thread that is ending has lost its proxies.
    let Ok(proxy) = OWN.try_with(find_or_make) else { return gpu.default_stream().refreshed() };
    // The proxy joins a capture when it first waits for the thread's stream.
    Ok(DeviceStream { capture: Capture::of(stream)?, ..proxy? })
}

impl DeviceStream {
    /// What stands in for `stream`, if that is the per-thread default stream and can be used.
    pub(crate) fn proxy_of(stream: &Arc<CudaStream>) -> Option<Self> {
        if is_per_thread(stream) { Self::new(stream).ok() } else { None }
    }

    /// Whether it stands in for some thread's default stream.
    pub(crate) fn is_proxy(&self) -> bool {
        self.is_proxy
    }

    fn is_own_proxy(&self) -> bool {
        let has = |own: &RefCell<Vec<Self>>| own.borrow().iter().any(|it| it.raw() == self.raw());
        self.is_proxy && !is_in_started_call() && OWN.try_with(has).unwrap_or(false)
    }

    fn per_thread(&self) -> Self {
        self.gpu.stream(self.gpu.context.per_thread_stream())
    }

    /// If this is the calling thread's proxy, makes it wait for that thread's stream.
    pub(crate) fn follow_thread(&self) -> Result<()> {
        if self.is_own_proxy() { self.follow(&self.per_thread()) } else { Ok(()) }
    }

    /// If this is the calling thread's proxy, makes that thread's stream wait for it.
    pub(crate) fn lead_thread(&self) -> Result<()> {
        if self.is_own_proxy() { self.lead_this_thread() } else { Ok(()) }
    }

    /// Makes the calling thread's stream wait for this one, whoever's it is.
    pub(crate) fn lead_this_thread(&self) -> Result<()> {
        self.per_thread().follow(self)
    }

    /// Makes every thread's stream wait for this one.
    pub(crate) fn lead_all_threads(&self) -> Result<()> {
        self.gpu.default_stream().follow(self)
    }
}
