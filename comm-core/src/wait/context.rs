//! What a wait needs from the communicator that it belongs to.

use std::fmt::Display;
use std::task::Waker;

use crate::base::{Error, Result};
use crate::process::{Callback, Caller, calling_back, is_exiting, panics};

pub(crate) trait WaitContext {
    /// Fails once the communicator has ended.
    fn check_usable(&self) -> Result<()>;

    fn world_ranks(&self) -> &[usize];

    /// Tells the peers that `call` has stalled. `id` must be unique until `end_stall` is called.
    fn begin_stall(&self, id: usize, call: &dyn Display);

    fn end_stall(&self, id: usize, has_failed: bool);

    /// Called now and then during a long stall, to read the messages that peers have sent, so that
    /// their sends do not block.
    fn while_stalled(&self) -> Result<()>;

    /// Warns of a stall. If the user's subscriber panics, so does this.
    fn warn(&self, message: &str);

    fn write_trace(&self, reason: &str);

    /// Ends the communicator, because a panic has left `subject` half done.
    fn fail_by_panic(&self, subject: &dyn Display) -> Error;
}

/// Wakes the task that awaits a nonblocking call of `communicator`. If the waker panics, that task
/// will never make its next call, so the communicator ends and the peers are told.
pub(crate) fn wake(waker: Waker, communicator: Option<&dyn WaitContext>) {
    if is_exiting() {
        // The executor may be gone already.
        return std::mem::forget(waker);
    }
    let address = communicator.map_or(0, |communicator| std::ptr::from_ref(communicator).addr());
    let caller = Caller { communicator: address, callback: Callback::Waker };
    let has_panicked = calling_back(caller, || panics(|| waker.wake()));
    if has_panicked && let Some(communicator) = communicator {
        communicator.fail_by_panic(&"a started call's waker");
    }
}
