//! Notes that a thread is running the user's code on a communicator's behalf: a waker, a subscriber or
//! a closure. A call that this code makes could wait for that very thread.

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
    pub callback: Callback,
}

/// The kinds of the user's code that the library runs.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Callback {
    Waker,
    Subscriber,
    CoalescedList,
}

impl Callback {
    /// Whether it runs in the middle of a call, rather than between two started ones.
    pub fn is_in_call(self) -> bool {
        self != Self::Waker
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Waker => "a waker",
            Self::Subscriber => "a tracing subscriber",
            Self::CoalescedList => "the closure of `start_coalesce`",
        }
    }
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

/// Runs `action`, and says whether it panicked.
pub(crate) fn panics(action: impl FnOnce()) -> bool {
    unless_it_panics(action).is_none()
}

/// Runs `action`, and returns `None` if it panics. It never unwinds, even if the panic's payload panics when it
/// is dropped. That second payload is leaked, since it could do the same.
pub(crate) fn unless_it_panics<T>(action: impl FnOnce() -> T) -> Option<T> {
    match catch_unwind(AssertUnwindSafe(action)) {
        Ok(value) => Some(value),
        Err(payload) => {
            std::mem::forget(catch_unwind(AssertUnwindSafe(|| drop(payload))));
            None
        }
    }
}
