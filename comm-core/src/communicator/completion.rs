//! Waits and tests on several nonblocking calls at once, which may belong to different
//! communicators.

use std::sync::Arc;

use super::claim::Task;
use super::work::Work;
use crate::base::Result;
use crate::message::{Drive, MessageContext, Messenger, Wakeup};

/// Blocks until one of `works` is done, and returns the position of the work that finished first.
/// Returns `None` if `works` is empty.
///
/// ```
/// # use comm_api::prelude::*;
/// # comm_api::launch(3, |comm| {
/// if comm.rank() > 0 {
///     return comm.send(&(comm.rank() as u64), 0);
/// }
/// let (mut works, mut sum) = (vec![comm.start_recv(0u64, 1), comm.start_recv(0u64, 2)], 0);
/// while let Some(first) = comm_api::wait_any(&works) {
///     sum += works.swap_remove(first).wait()?;
/// }
/// assert_eq!(sum, 3);
/// # comm_api::Result::Ok(()) }).unwrap();
/// ```
#[doc(alias = "MPI_Waitany")]
pub fn wait_any<'a, B: Send + 'a, S: 'a>(
    works: impl IntoIterator<Item = &'a Work<B, S>>,
) -> Option<usize> {
    let mut tasks = Vec::new();
    for (position, work) in works.into_iter().enumerate() {
        // In a forked child, a parent's work counts as done: waiting for it fails at once.
        let Ok(task) = work.claim.task() else { return Some(position) };
        tasks.push(task);
    }
    let first_done = || {
        let ends = tasks.iter().map(Task::finished_at).enumerate();
        let first = ends.filter_map(|(position, end)| Some((end?, position))).min();
        first.map(|(_, position)| position)
    };
    end_if_all_are_held_up(&tasks);
    while !tasks.is_empty() && first_done().is_none() {
        drive(&tasks, &|| first_done().is_some());
    }
    first_done()
}

/// Prevents a deadlock. If this thread is in the middle of a collective, and all of `tasks` are
/// collectives queued behind it, none of them can ever end. This then ends them with an error.
fn end_if_all_are_held_up<B: Send>(tasks: &[Task<'_, B>]) {
    let is_held_up = |task: &Task<'_, B>| match task {
        Task::Collective(task) => task.check_can_end().is_err(),
        Task::Message(_) => false,
    };
    if !tasks.iter().all(is_held_up) {
        return;
    }
    for task in tasks {
        if let Task::Collective(task) = task {
            task.end_if_held_up();
        }
    }
}

/// Polls the communicators of `tasks`, until `is_done` returns true or there is an error.
fn drive<B>(tasks: &[Task<'_, B>], is_done: &dyn Fn() -> bool) {
    let mut communicators: Vec<Arc<dyn MessageContext>> = Vec::new();
    let mut wakeup = Wakeup::ByDoorbell;
    for task in tasks {
        match task {
            Task::Message(task) => communicators.extend(task.communicator()),
            Task::Collective(task) => {
                // This thread will not run the collective, so `test` makes sure that the worker
                // does. A collective's end does not wake this thread, so it must poll.
                task.test();
                wakeup = Wakeup::Never;
                communicators.extend(task.communicator().map(|shared| shared as _));
            }
        }
    }
    communicators.sort_unstable_by_key(|communicator| Arc::as_ptr(communicator).addr());
    communicators.dedup_by_key(|communicator| Arc::as_ptr(communicator).addr());
    let messengers: Vec<Messenger<'_>> =
        communicators.iter().map(|communicator| Messenger::of(&**communicator)).collect();
    // An error can be ignored here, since one of the calls is about to end with it.
    _ = Drive { messengers: &messengers, wakeup, is_done }.run(&"wait_any", None);
}

/// Blocks until one of `works` is done, and returns the positions of all the done works, in order.
///
/// ```
/// # use comm_api::prelude::*;
/// # comm_api::launch(2, |comm| {
/// let mut works = vec![comm.start_barrier(), comm.start_barrier()];
/// while !works.is_empty() {
///     for done in comm_api::wait_some(&works).into_iter().rev() {
///         works.remove(done).wait()?;
///     }
/// }
/// # comm_api::Result::Ok(()) }).unwrap();
/// ```
#[doc(alias = "MPI_Waitsome")]
pub fn wait_some<B: Send, S>(works: &[Work<B, S>]) -> Vec<usize> {
    wait_any(works);
    test_some(works)
}

/// Waits for all of `works`, even after an error, and returns their buffers or else the first
/// error.
///
/// After an error, the works that have succeeded are [dropped](Work#cancel-safety). So their
/// messages are not lost, but wait for the next receives. To keep each result, and the buffers of
/// the calls that have failed, call [`Work::wait_or_recover`] on each work instead.
///
/// ```
/// # use comm_api::prelude::*;
/// # comm_api::launch(2, |comm| {
/// let peer = 1 - comm.rank();
/// let works = [comm.start_recv(0, peer), comm.start_send(comm.rank(), peer)];
/// assert_eq!(comm_api::wait_all(works)?, [peer, comm.rank()]);
/// # comm_api::Result::Ok(()) }).unwrap();
/// ```
#[doc(alias = "MPI_Waitall")]
pub fn wait_all<B: Send, S>(works: impl IntoIterator<Item = Work<B, S>>) -> Result<Vec<B>> {
    // Collect all the works before waiting for any, since the iterator may be what starts them.
    let works: Vec<_> = works.into_iter().collect();
    let (succeeded, failed): (Vec<_>, Vec<_>) = works.into_iter().partition(wait_for_success);
    // Every error is taken, so that none is reported again as unseen.
    let errors: Vec<_> = failed.into_iter().filter_map(|work| work.wait().err()).collect();
    match errors.into_iter().next() {
        Some(first) => Err(first),
        None => succeeded.into_iter().map(Work::wait).collect(),
    }
}

/// Waits for `work` without taking its result, and returns true if the call has succeeded.
fn wait_for_success<B: Send, S>(work: &Work<B, S>) -> bool {
    let Ok(task) = work.claim.task() else { return false };
    task.wait();
    task.has_succeeded()
}

/// The positions of the works that are done, in order. This never waits.
///
/// ```
/// # use comm_api::prelude::*;
/// # comm_api::launch(1, |comm| {
/// let works = [comm.tagged(1).start_recv(0u8, 0), comm.start_send(7u8, 0)];
/// assert_eq!(comm_api::test_some(&works), [1]);
/// assert_eq!((comm_api::test_any(&works), comm_api::test_all(&works)), (Some(1), false));
/// comm.tagged(1).send(&8u8, 0)?;
/// assert!(comm_api::test_all(&works));
/// # comm_api::Result::Ok(()) }).unwrap();
/// ```
#[doc(alias = "MPI_Testsome")]
pub fn test_some<B: Send, S>(works: &[Work<B, S>]) -> Vec<usize> {
    (0..works.len()).filter(|&position| works[position].is_done()).collect()
}

/// The first position that [`test_some`] would give.
#[doc(alias = "MPI_Testany")]
pub fn test_any<B: Send, S>(works: &[Work<B, S>]) -> Option<usize> {
    works.iter().position(Work::is_done)
}

/// Whether all of `works` are done. This never waits.
#[doc(alias = "MPI_Testall")]
pub fn test_all<B: Send, S>(works: &[Work<B, S>]) -> bool {
    works.iter().all(Work::is_done)
}
