//! The C library's hooks for `fork`, `exit` and `dlclose`.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU64};

/// Points to the atomic that [`cleared_on_fork`] returns, or is null before that function's first
/// call. This is not a `OnceLock`, because a `fork` in another thread could leave that locked.
static WORD: AtomicPtr<AtomicU64> = AtomicPtr::new(null_mut());

/// Returns a process-wide atomic that is reset to 0 in a forked child, whatever the parent has
/// stored in it.
///
/// The first call puts the atomic in a page that the kernel wipes in a child, which works even
/// after a raw `clone`. That call also registers a `fork` handler that clears the atomic, in case
/// the kernel cannot wipe the page.
pub(crate) fn cleared_on_fork() -> &'static AtomicU64 {
    /// The atomic to use if no page can be mapped.
    static UNMAPPED: AtomicU64 = AtomicU64::new(0);
    extern "C" fn clear() {
        cleared_on_fork().store(0, Relaxed);
    }
    if WORD.load(Relaxed).is_null() {
        let word = wiped_page().unwrap_or((&raw const UNMAPPED).cast_mut());
        // Relaxed ordering is enough, because the new atomic still holds its initial 0, so there is
        // no write to publish. If another thread sets `WORD` first, this thread's page stays
        // unused.
        if WORD.compare_exchange(null_mut(), word, Relaxed, Relaxed).is_ok() {
            // SAFETY: the handler only stores to an atomic, which is allowed in a forked child.
            unsafe { libc::pthread_atfork(None, None, Some(clear)) };
            stay_loaded();
        }
    }
    // SAFETY: `WORD` is no longer null. It points to a static, or to a zeroed page that is never
    // unmapped.
    unsafe { &*WORD.load(Relaxed) }
}

/// Maps a page that the kernel fills with zeros in a forked child.
fn wiped_page() -> Option<*mut AtomicU64> {
    let len = size_of::<AtomicU64>();
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: the kernel picks the address, so no existing memory is affected.
    let page =
        unsafe { libc::mmap(null_mut(), len, access, libc::MAP_PRIVATE | libc::MAP_ANON, -1, 0) };
    if page == libc::MAP_FAILED {
        return None;
    }
    // SAFETY: the advice applies only to the page that was just mapped.
    unsafe { libc::madvise(page, len, libc::MADV_WIPEONFORK) };
    Some(page.cast())
}

/// If this code is in a shared library, keeps `dlclose` from unmapping the library, since exit
/// hooks and threads will still run its code. In the program's own executable, `dlopen` finds
/// nothing and there is nothing to do.
fn stay_loaded() {
    // SAFETY: `Dl_info` holds only pointers, for which zeros are valid. `RTLD_NOLOAD` loads nothing
    // and so runs no initialiser, and the name is the loader's own.
    unsafe {
        let mut object: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(stay_loaded as *const c_void, &mut object) != 0 {
            let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
            if libc::dlopen(object.dli_fname, flags).is_null() {
                // Clear the error, so that the program does not mistake it for an error from its
                // own `dlopen`.
                libc::dlerror();
            }
        }
    }
}

/// Registers `H` to be called with the status at exit, before all handlers registered so far.
/// Returns false if that fails.
#[cfg(target_env = "gnu")]
pub(crate) fn on_exit<H: crate::process::os::ExitHandler>() -> bool {
    use std::ffi::c_int;

    use crate::process::os::ExitHandler;

    unsafe extern "C" {
        fn on_exit(hook: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn run<H: ExitHandler>(status: c_int, _: *mut c_void) {
        // The parent process sees only the low 8 bits of the status.
        H::run(status & 0xff);
    }
    // SAFETY: this is glibc's declaration, and the function stays loaded.
    unsafe { on_exit(run::<H>, null_mut()) == 0 }
}
