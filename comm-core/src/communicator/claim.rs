//! A `Work`'s claim on the result of its call, and what happens when the `Work` is dropped.
//!
//! | the call | when its `Work` is dropped |
//! |---|---|
//! | a receive | it gives its message back, so that the next receive takes it |
//! | a send or a collective | it goes on; a failure that stays unseen fails the job |
//! | an exchange | its receives give their messages back, and its sends go on |
//! | any call in a scope | it goes on, and the scope waits for it |

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use super::collective_task::CollectiveTask;
use crate::base::Result;
use crate::message::MessageTask;
use crate::process::{ProcessArc, warn};
use crate::unseen::Ended;
use crate::wait::WaitContext;

pub(super) struct Claim<B> {
    pub task: OwnedTask<B>,
    /// False if dropping the claim must do nothing: the result has been taken, or a scope will take
    /// it, or the call has been detached.
    pub is_open: bool,
    /// Whether the `Work` has been polled as a future.
    pub was_polled: bool,
}

pub(super) enum OwnedTask<B> {
    Collective(ProcessArc<CollectiveTask<B>>),
    Message(ProcessArc<MessageTask<B>>),
}

/// A nonblocking call of either kind, in the process that started it.
pub(super) enum Task<'a, B> {
    Collective(&'a CollectiveTask<B>),
    Message(&'a MessageTask<B>),
}

impl<B> Claim<B> {
    /// Fails in a forked child.
    #[inline]
    pub fn task(&self) -> Result<Task<'_, B>> {
        match &self.task {
            OwnedTask::Collective(task) => task.get().map(Task::Collective),
            OwnedTask::Message(task) => task.get().map(Task::Message),
        }
    }
}

impl<B> Task<'_, B> {
    /// The clock's count when the call ended, if it has.
    pub fn finished_at(&self) -> Option<u64> {
        match self {
            Self::Collective(task) => task.finished_at(),
            Self::Message(task) => task.finished_at(),
        }
    }

    /// Lets the call make progress without waiting, and returns true if the call is done.
    pub fn test(&self) -> bool {
        match self {
            Self::Collective(task) => task.test(),
            Self::Message(task) => task.test(),
        }
    }

    pub fn wait(&self)
    where
        B: Send,
    {
        match self {
            Self::Collective(task) => task.wait(),
            Self::Message(task) => task.wait(),
        }
    }

    /// Has `waker` woken when the call ends. Returns true if it has ended already.
    pub fn wake_later(&self, waker: &Waker) -> bool {
        match self {
            Self::Collective(task) => task.wake_later(waker),
            Self::Message(task) => task.wake_later(waker),
        }
    }

    /// Whether the call has ended with no error, and nobody has taken its result yet.
    pub fn has_succeeded(&self) -> bool {
        match self {
            Self::Collective(task) => task.has_succeeded(),
            Self::Message(task) => task.has_succeeded(),
        }
    }

    /// The result of a call that is done.
    pub fn take(&self) -> Ended<B> {
        match self {
            Self::Collective(task) => task.take(),
            Self::Message(task) => task.take(),
        }
    }
}

impl<B> Drop for Claim<B> {
    #[inline]
    fn drop(&mut self) {
        if !self.is_open {
            return;
        }
        match self.task() {
            Ok(Task::Message(task)) if task.gives_back() => task.disown(),
            Ok(Task::Collective(task)) if self.was_polled => warn_of_lost_result(task),
            _ => {}
        }
    }
}

/// Warns, once in each process, that the future of a collective was dropped before it finished.
fn warn_of_lost_result<B>(task: &CollectiveTask<B>) {
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    let Some(shared) = task.communicator() else { return };
    // After a failure or during a panic, the program has a worse problem, so skip the warning.
    let has_worse_news = shared.check_usable().is_err() || std::thread::panicking();
    if has_worse_news || HAS_WARNED.swap(true, Relaxed) {
        return;
    }
    warn(&format!(
        "the future of {} on rank {} was dropped before it gave its result; the call goes on, and \
         that result is lost; to keep it across a `select!` or a timeout, await `&mut` the future",
        task.subject(),
        shared.rank
    ));
}
