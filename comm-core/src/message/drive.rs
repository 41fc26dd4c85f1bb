//! How a user's thread waits for started calls: it moves their communicators' messages itself.

use std::fmt::Display;
use std::time::Duration;

use super::endpoint::CallId;
use super::mailbox::Messenger;
use crate::base::Result;
use crate::wait::{Awaited, Pace, Progress, Wait};

/// Whether a sleeper is woken when what it waits for has happened.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Wakeup {
    /// It waits only for messages, whose ends ring the rank's doorbell.
    ByDoorbell,
    /// It must poll.
    Never,
}

/// A wait that moves the messages of some communicators until `is_done`.
pub(crate) struct Drive<'a> {
    pub messengers: &'a [Messenger<'a>],
    pub wakeup: Wakeup,
    pub is_done: &'a dyn Fn() -> bool,
}

impl Drive<'_> {
    /// Started calls keep their own deadlines, so `timeout` is only for a caller that has a shorter
    /// one. An error has ended the first communicator, and its calls with it.
    pub fn run(mut self, subject: &dyn Display, timeout: Option<Duration>) -> Result<()> {
        let Some(&first) = self.messengers.first() else { return Ok(()) };
        let wait = Wait::within(first.communicator, subject, first.mailbox.rank, timeout, None);
        wait.until(&mut self).map_err(|error| first.shut(error, subject))
    }

    /// Whether a sleep on the first communicator's doorbell ends when anything happens on any.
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
        // The progress thread does this too, unless a waker is holding it up.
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

    fn wait_for_call(self, id: CallId, wait: &Wait<'_>) -> Result<()> {
        let locked = self.mailbox.locked.lock();
        let Some((_, options)) = locked.endpoint.describe(id) else { return Ok(()) };
        // If the call's own deadline comes first, its error says more.
        let timeout = wait.timeout().filter(|own| options.timeout.is_none_or(|its| *own < its));
        drop(locked);
        let is_done = || self.mailbox.locked.lock().endpoint.has_ended(id);
        let drive = Drive { messengers: &[self], wakeup: Wakeup::ByDoorbell, is_done: &is_done };
        drive.run(wait.subject(), timeout)
    }
}
