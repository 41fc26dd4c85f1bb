//! The side for systems other than Linux, where all ranks are threads of one process or bring their
//! own transport. No signal is handled.

use std::sync::atomic::AtomicU64;

pub(crate) use super::c_library::on_exit;

/// Returns a process-wide atomic that is reset to 0 in a forked child, whatever the parent has
/// stored in it.
pub(crate) fn cleared_on_fork() -> &'static AtomicU64 {
    static WORD: AtomicU64 = AtomicU64::new(0);
    #[cfg(unix)]
    {
        use std::sync::atomic::AtomicBool;
        use std::sync::atomic::Ordering::Relaxed;

        extern "C" fn clear() {
            WORD.store(0, Relaxed);
        }
        // This is not a `Once`, because a `fork` in another thread could leave that locked.
        static HAS_HANDLER: AtomicBool = AtomicBool::new(false);
        if !HAS_HANDLER.load(Relaxed) && !HAS_HANDLER.swap(true, Relaxed) {
            // SAFETY: the handler only stores to an atomic, which is allowed in a forked child.
            unsafe { libc::pthread_atfork(None, None, Some(clear)) };
        }
    }
    &WORD
}

/// This machine's name, or an empty text if the environment does not give it.
pub(crate) fn host_name() -> String {
    let variable = if cfg!(windows) { "COMPUTERNAME" } else { "HOSTNAME" };
    std::env::var(variable).unwrap_or_default()
}

/// Opens the CUDA driver that cudarc calls, or says what to install.
#[cfg(feature = "cuda")]
pub(crate) fn open_cuda_driver() -> Result<libloading::Library, &'static str> {
    let name = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
    // SAFETY: this loads NVIDIA's driver, whose initialisers may run at any time.
    let driver = unsafe { libloading::Library::new(name) };
    driver.map_err(|_| "the CUDA driver was not found: install NVIDIA's driver")
}

/// Does nothing, since there is no MPI launcher to outlast.
pub fn linger_on_signals() {}

/// A signal that a stalled call must answer. No signal is handled on these systems, so this type
/// has no values.
#[derive(Clone, Copy)]
pub(crate) enum Interrupt {}

impl Interrupt {
    pub fn trace_reason(self) -> &'static str {
        match self {}
    }

    pub fn print(self, _answer: &str) {
        match self {}
    }
}

/// What a stalled call holds in order to hear of signals. On these systems a listener does nothing.
pub(crate) struct Listener;

impl Listener {
    pub fn new() -> Self {
        Self
    }

    pub fn answer(&mut self, _report: impl FnOnce(Interrupt)) {}
}
