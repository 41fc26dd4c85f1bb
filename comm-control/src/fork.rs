//! Closes the link's sockets in a forked child. Otherwise the child would keep them open after its
//! parent has died, and the peers would not notice the death.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use comm_core::process::Owner;

/// One bit for each descriptor that a child must close, up to Linux's default limit. These are
/// atomics because a fork handler cannot take a lock.
static MARKED: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
/// One more than the index of the last word of `MARKED` that has ever been used. The fork handler
/// scans only this many words.
static WORDS: AtomicUsize = AtomicUsize::new(0);

/// Returns the index of the word of `MARKED` that has the bit for `fd`, and that bit as a mask.
fn place_of(fd: BorrowedFd<'_>) -> (usize, u64) {
    let number = fd.as_raw_fd() as usize;
    (number / 64, 1 << (number % 64))
}

/// A descriptor that is closed in a forked child.
pub struct Uninherited {
    /// `None` only during the drop.
    fd: Option<OwnedFd>,
    owner: Owner,
}

impl Uninherited {
    /// Marks `fd` to be closed in forked children. The first call installs the fork handler. A
    /// descriptor whose number is too high for `MARKED` is not marked, and stays open in a child.
    pub fn new(fd: OwnedFd) -> Self {
        static HANDLER: Once = Once::new();
        // `Owner::current` also keeps `dlclose` from unmapping the handler.
        let owner = Owner::current();
        // SAFETY: the handler only uses atomics and `close`, which are allowed in a forked child.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(close_all)) });
        let (index, mask) = place_of(fd.as_fd());
        if let Some(word) = MARKED.get(index) {
            WORDS.fetch_max(index + 1, SeqCst);
            word.fetch_or(mask, SeqCst);
        }
        Self { fd: Some(fd), owner }
    }

    /// Returns the descriptor, or `BADF` in a forked child.
    pub fn get(&self) -> rustix::io::Result<BorrowedFd<'_>> {
        match &self.fd {
            Some(fd) if self.owner.is_current() => Ok(fd.as_fd()),
            _ => Err(rustix::io::Errno::BADF),
        }
    }
}

impl Drop for Uninherited {
    fn drop(&mut self) {
        let Ok(fd) = self.get() else {
            // This is a forked child, where the fork handler has already closed the descriptor. Its
            // number may belong to another file by now, so it must not be closed again.
            std::mem::forget(self.fd.take());
            return;
        };
        let (index, mask) = place_of(fd);
        if let Some(word) = MARKED.get(index) {
            word.fetch_and(!mask, SeqCst);
        }
    }
}

/// The fork handler, which runs in the child. Closes every marked descriptor and clears the marks.
extern "C" fn close_all() {
    for (index, word) in MARKED.iter().enumerate().take(WORDS.load(SeqCst)) {
        let bits = word.swap(0, SeqCst);
        for bit in 0..64 {
            if bits & (1 << bit) == 0 {
                continue;
            }
            // SAFETY: a marked descriptor belongs to an `Uninherited`, and in a forked child an
            // `Uninherited` neither uses nor closes its descriptor.
            unsafe { libc::close((index * 64 + bit) as libc::c_int) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_loses_the_marked_descriptors_and_no_others() {
        let open = || OwnedFd::from(std::fs::File::open("/dev/null").unwrap());
        drop(Uninherited::new(open()));
        // Most likely this one has the number that has just been freed.
        let (plain, marked) = (open(), Uninherited::new(open()));
        let numbers = [plain.as_raw_fd(), marked.get().unwrap().as_raw_fd()];
        let mut status = -1;
        // SAFETY: the child only makes system calls, and reads an atomic.
        unsafe {
            let is_open = || numbers.map(|number| libc::fcntl(number, libc::F_GETFD) != -1);
            match libc::fork() {
                0 => libc::_exit((is_open() != [true, false] || marked.get().is_ok()).into()),
                child => assert_eq!(libc::waitpid(child, &raw mut status, 0), child),
            }
            assert_eq!((status, is_open()), (0, [true, true]));
        }
    }
}
