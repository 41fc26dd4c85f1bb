//! The Linux side. `hooks` deals with `fork` and `exit`. `interrupt` lets a stalled call answer a
//! signal, and uses the C library's calls in `signals`.

mod hooks;
mod interrupt;
mod signals;

#[cfg(not(target_env = "gnu"))]
pub(crate) use super::c_library::on_exit;
pub(crate) use hooks::cleared_on_fork;
#[cfg(target_env = "gnu")]
pub(crate) use hooks::on_exit;
pub use interrupt::linger_on_signals;
pub(crate) use interrupt::{Interrupt, Listener};

/// This machine's name, or an empty text if that is not known.
pub(crate) fn host_name() -> String {
    let name = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    name.trim().to_owned()
}

/// Opens the CUDA driver that cudarc calls, or says what to install.
#[cfg(feature = "cuda")]
pub(crate) fn open_cuda_driver() -> Result<libloading::Library, &'static str> {
    use libloading::os::unix::Library;
    // First look for a driver that the program has already loaded (`RTLD_NOLOAD`). Then try the
    // names that cudarc tries, in the same order.
    let names = [("libcuda.so.1", libc::RTLD_NOLOAD), ("libcuda.so", 0), ("libcuda.so.1", 0)];
    for (name, flags) in names {
        // SAFETY: this loads NVIDIA's driver, whose initialisers may run at any time.
        if let Ok(driver) = unsafe { Library::open(Some(name), libc::RTLD_LAZY | flags) } {
            return Ok(driver.into());
        }
    }
    Err("libcuda.so.1 was not found: install NVIDIA's driver")
}
