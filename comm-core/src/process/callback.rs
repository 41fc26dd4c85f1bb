//! Notes that a thread is running the user's code on a communicator's behalf: a waker, or a subscriber.
//! A call that this code makes could wait for that very thread.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

thread_local! {
    static CALLER: Cell<Option<Caller>> = const { Cell::new(None) };
}

/// What the library was doing when it ran the user's code.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Caller {
    /// The communicator's address.
    pub communicator: usize,
    /// Whether the thread is in the middle of one of its calls, rather than between two started ones.
    pub in_call: bool,
}

/// Runs `callback`, which may run the user's code.
pub(crate) fn calling_back<T>(caller: Caller, callback: impl FnOnce() -> T) -> T {
    struct Restore(Option<Caller>);
    impl Drop for Restore {
        fn drop(&mut self) {
            CALLER.set(self.0);
        }
    }
    let _restore = Restore(CALLER.replace(Some(caller)));
    callback()
}

/// The innermost [`calling_back`] on this thread.
pub(crate) fn called_back_by() -> Option<Caller> {
    CALLER.get()
}

/// Runs `action`, and says whether it panicked. The payload is leaked, since dropping it could panic again.
pub(crate) fn panics(action: impl FnOnce()) -> bool {
    catch_unwind(AssertUnwindSafe(action)).map_err(std::mem::forget).is_err()
}
