//! Keeps a panic in the user's code from leaving peers waiting in an operation of several calls.

use crate::Communicator;

/// Runs `action`, and aborts `comm` if it unwinds. `what` names the user's code in the peers' error.
pub(crate) fn aborting_on_panic<T>(
    comm: &impl Communicator,
    what: &str,
    action: impl FnOnce() -> T,
) -> T {
    struct Guard<'a, C: Communicator>(&'a C, &'a str);

    impl<C: Communicator> Drop for Guard<'_, C> {
        fn drop(&mut self) {
            self.0.abort(format_args!("{} panicked", self.1));
        }
    }

    let guard = Guard(comm, what);
    let value = action();
    std::mem::forget(guard);
    value
}
