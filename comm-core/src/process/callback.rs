//! Records that a thread is running the user's code for a communicator: a waker, a tracing
//! subscriber or a closure. If that code made a call on the same communicator, it could wait for
//! its own thread for ever, so such calls check here first.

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
    /// Returns true if this kind of callback runs in the middle of a call. A waker does not: it
    /// runs between two nonblocking (`start_*`) calls.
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

/// Runs `callback`, which may run the user's code. Meanwhile, [`called_back_by`] returns `caller`
/// on this thread.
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

/// Returns the caller of the innermost [`calling_back`] on this thread, if there is one.
pub(crate) fn called_back_by() -> Option<Caller> {
    CALLER.get()
}

/// Runs `action`, and says whether it panicked.
pub(crate) fn panics(action: impl FnOnce()) -> bool {
    unless_it_panics(action).is_none()
}

/// Runs `action`, and returns `None` if it panics. This never unwinds.
pub(crate) fn unless_it_panics<T>(action: impl FnOnce() -> T) -> Option<T> {
    match catch_unwind(AssertUnwindSafe(action)) {
        Ok(value) => Some(value),
        Err(payload) => {
            // Dropping the payload may panic too. That second payload is leaked, since dropping it
            // could panic yet again.
            std::mem::forget(catch_unwind(AssertUnwindSafe(|| drop(payload))));
            None
        }
    }
}
