//! How a user's thread waits for nonblocking calls: the thread polls their communicators itself.

use std::fmt::Display;
use std::time::Duration;

use super::endpoint::CallId;
use super::mailbox::Messenger;
use crate::base::Result;
use crate::wait::{Awaited, Pace, Progress, Wait};

/// Whether a sleeping thread is woken when the calls that it waits for end.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Wakeup {
    /// The thread waits only for messages, and the end of a message wakes this rank.
    ByDoorbell,
    /// Nothing wakes the thread, so it must poll.
    Never,
}

/// A wait that moves the messages of some communicators until `is_done`.
pub(crate) struct Drive<'a> {
    pub messengers: &'a [Messenger<'a>],
    pub wakeup: Wakeup,
    pub is_done: &'a dyn Fn() -> bool,
}

impl Drive<'_> {
    /// Polls until `is_done` returns true. If this fails, it has ended the first communicator and
    /// all of that communicator's calls.
    ///
    /// Nonblocking calls have their own deadlines, so `timeout` is only for a caller that needs a
    /// shorter deadline.
    pub fn run(mut self, subject: &dyn Display, timeout: Option<Duration>) -> Result<()> {
        let Some(&first) = self.messengers.first() else { return Ok(()) };
        let wait = Wait::within(first.communicator, subject, first.mailbox.rank, timeout, None);
        wait.until(&mut self).map_err(|error| first.shut(error, subject))
    }

    /// Whether an event on any of the communicators wakes a thread that sleeps on the first
    /// communicator's doorbell.
    fn is_woken(&self) -> bool {
        let doorbell = self.messengers[0].communicator.doorbell();
        let rings_it = |messenger: &Messenger<'_>| {
            messenger.communicator.doorbell() == doorbell && messenger.mailbox.presence.wakes()
        };
        self.wakeup == Wakeup::ByDoorbell && self.messengers.iter().all(rings_it)
    }
}

impl Awaited for Drive<'_> {
    fn poll(&mut self) -> Result<Progress> {
        let mut has_moved = false;
        for messenger in self.messengers {
            has_moved |= messenger.poll();
        }
        Ok(Progress::of((self.is_done)(), has_moved))
    }

    fn pace(&self) -> Pace {
        self.messengers[0].mailbox.pace
    }

    fn rest(&mut self, stalled: Duration, limit: Duration) -> Result<Progress> {
        // Check the nonblocking calls' deadlines. The progress thread does so too, but it may be
        // stuck in a user's waker.
        for messenger in self.messengers {
            messenger.supervise();
        }
        let limit = if self.is_woken() { limit } else { limit.min(Wait::back_off(stalled)) };
        let mut polled = Ok(Progress::Blocked);
        self.messengers[0].sleep(stalled, limit, &mut || {
            polled = self.poll();
            !matches!(polled, Ok(Progress::Blocked))
        });
        polled
    }

    fn stall(&self) -> String {
        "a started send or receive has not finished".to_owned()
    }
}

impl Messenger<'_> {
    /// Waits for the calls that have been started so far, and for their copies on a GPU.
    ///
    /// It also fails, and ends the communicator, if there is an *orphan*: a nonblocking call that
    /// failed because its peer left in good order, and that the user has not cancelled.
    pub fn synchronize(self, wait: &Wait<'_>) -> Result<()> {
        let calls = self.mailbox.locked.lock().endpoint.started_calls();
        for id in calls {
            self.wait_for_call(id, wait)?;
        }
        self.settle();
        let mut locked = self.mailbox.locked.lock();
        let copies = locked.endpoint.take_copies();
        let orphan = locked.endpoint.first_orphan();
        drop(locked);
        for copy in copies {
            copy.wait(wait).map_err(|error| self.shut(error, wait.subject()))?;
        }
        match orphan {
            Some(error) => Err(self.shut(error, wait.subject())),
            None => Ok(()),
        }
    }

    /// Waits for one nonblocking call to end. Returns at once if the call has left the endpoint.
    fn wait_for_call(self, id: CallId, wait: &Wait<'_>) -> Result<()> {
        let locked = self.mailbox.locked.lock();
        let Some((_, options)) = locked.endpoint.describe(id) else { return Ok(()) };
        // Use the timeout of `wait` only if it is shorter than the call's own timeout, since the
        // call's own error says more.
        let timeout =
            wait.timeout().filter(|ours| options.timeout.is_none_or(|of_call| *ours < of_call));
        drop(locked);
        let is_done = || self.mailbox.locked.lock().endpoint.has_ended(id);
        let drive = Drive { messengers: &[self], wakeup: Wakeup::ByDoorbell, is_done: &is_done };
        drive.run(wait.subject(), timeout)
    }
}
