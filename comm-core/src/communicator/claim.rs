//! A `Work`'s claim on its call's result, and what happens when that is dropped.
//!
//! | the call | when its `Work` is dropped |
//! |---|---|
//! | a receive | it gives its message back, so that the next receive takes it |
//! | a send or a collective | it goes on; a failure that stays unseen fails the job |
//! | an exchange | its receives do the first, and its sends the second |
//! | any call in a scope | it goes on, and the scope waits for it |

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::task::{Ending, Task};
use crate::base::{ErrorKind, Result};
use crate::buffer::Input;
use crate::message::{Endpoint, Receipt};
use crate::process::{ProcessArc, warn};
use crate::state::Shared;
use crate::wait::WaitContext;

/// Lends the buffer, out of a call's result, that the receive at some position has filled.
pub(super) type Reread<B> = for<'a> fn(&'a B, usize) -> Result<Input<'a>>;

pub(super) struct Claim<B> {
    pub task: ProcessArc<Task<B>>,
    /// False if a drop is to do nothing: the result has been taken, a scope will take it, or the call is detached.
    pub is_open: bool,
    /// Whether the `Work` has been polled as a future.
    pub was_polled: bool,
}

impl<B> Drop for Claim<B> {
    fn drop(&mut self) {
        if !self.is_open {
            return;
        }
        let Ok(task) = self.task.get() else { return };
        if task.gives_back() {
            task.disown();
        } else if self.was_polled && task.is_collective() {
            task.warn_of_lost_result();
        }
    }
}

impl<B> Task<B> {
    /// Gives back the messages that the call has matched, and withdraws its other receives.
    pub(super) fn disown(&self) {
        // The executor has lost interest, and may be holding its own locks.
        drop(self.take_waker());
        if let (Some(id), Some(shared)) = (self.message_id(), self.communicator()) {
            let is_with_endpoint = self.change_lines(&shared, |endpoint| endpoint.disown(id));
            if is_with_endpoint == Some(false) {
                // Another thread is handing the call to this task, and its receipts with it.
                self.sleep();
            }
        }
        if let Some(ending) = self.mark_disowned() {
            self.give_back(ending);
        }
    }

    /// Disposes of a disowned call that has ended.
    pub(super) fn give_back(&self, mut ending: Ending<B>) {
        let receipts = std::mem::take(&mut ending.receipts);
        if let Ok(result) | Err((_, Some(result))) = &ending.outcome {
            self.put_back(result, receipts);
        }
        // The program has stopped waiting for the message, and the communicator still works.
        let is_harmless = ending.failure.is_none()
            && (ending.is_withdrawn
                || matches!(&ending.outcome, Err((error, _)) if error.kind() == ErrorKind::Mismatch));
        if is_harmless {
            self.abandon_buffers();
        } else {
            self.discard(ending);
        }
    }

    fn put_back(&self, result: &B, receipts: Vec<Receipt>) {
        let (Some(reread), Some(shared)) = (self.reread, self.communicator()) else { return };
        if receipts.is_empty() || shared.check_usable().is_err() {
            return;
        }
        let copy = |receipt: Receipt| {
            let buffer = reread(result, receipt.position)?;
            receipt.with_data(&buffer)
        };
        // The copies are made with the lock free. If one fails, the communicator ends rather than skip a message.
        let messages: Result<Vec<_>> = receipts.into_iter().map(copy).collect();
        self.change_lines(&shared, |endpoint| endpoint.put_back(messages?));
    }

    /// Returns `None` after an error, which has ended the communicator and all its calls.
    fn change_lines<T>(
        &self,
        shared: &Arc<Shared>,
        change: impl FnOnce(&mut Endpoint) -> Result<T>,
    ) -> Option<T> {
        let changed = shared.with_endpoint(&self.subject(), change);
        // A thread may be asleep in a receive that has now matched.
        shared.mailbox.presence.ring();
        changed.ok()
    }

    fn warn_of_lost_result(&self) {
        static HAS_WARNED: AtomicBool = AtomicBool::new(false);
        // After a failure or in a panic, the program has been told of something worse.
        let Some(shared) = self.communicator().filter(|it| it.check_usable().is_ok()) else {
            return;
        };
        if std::thread::panicking() || HAS_WARNED.swap(true, Relaxed) {
            return;
        }
        warn(&format!(
            "the future of {} on rank {} was dropped before it gave its result; the call goes on, and that \
             result is lost; to keep it across a `select!` or a timeout, await `&mut` the future",
            self.subject(),
            shared.rank
        ));
    }
}
