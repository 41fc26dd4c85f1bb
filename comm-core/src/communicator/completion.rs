//! Waits and tests on several started calls at once, which may belong to different communicators.

use super::Work;
use super::task::Task;
use crate::base::Result;
use crate::process::ProcessArc;
use crate::state::Shared;

/// Blocks until one of `works` is done, and returns the position of the first to finish; or `None` if there
/// are none.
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
    let tasks: Vec<_> = works.into_iter().map(|work| &work.0.task).collect();
    let finished_at = |task: &ProcessArc<Task<B>>| task.get().map_or(Some(0), Task::finished_at);
    let first = || {
        tasks.iter().enumerate().filter_map(|(index, task)| Some((finished_at(task)?, index))).min()
    };
    if tasks.iter().all(|task| task.get().is_ok_and(|task| task.check_can_end().is_err())) {
        for task in &tasks {
            task.end_if_held_up();
        }
    }
    while !tasks.is_empty() && first().is_none() {
        let mut communicators: Vec<_> =
            tasks.iter().filter_map(|task| task.communicator()).collect();
        communicators.sort_unstable_by_key(|shared| shared.address());
        communicators.dedup_by_key(|shared| shared.address());
        let communicators: Vec<&Shared> = communicators.iter().map(|shared| &**shared).collect();
        let are_messages = tasks.iter().all(|task| task.is_message());
        // An error is one of the calls' own, which is about to end with it.
        _ = Shared::drive(&communicators, (&"wait_any", None), are_messages, &|| first().is_some());
    }
    first().map(|(_, index)| index)
}

/// Blocks until one of `works` is done, and returns the positions of all that are, in order.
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

/// Waits for all of `works`, even after an error, and returns their buffers or else the first error.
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
    // All are taken first, since the iterator may be what starts them.
    let works: Vec<_> = works.into_iter().collect();
    let outcomes: Vec<_> = works.into_iter().map(Work::wait).collect();
    outcomes.into_iter().collect()
}

/// The positions of those of `works` that are done, in order. It never waits.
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
    (0..works.len()).filter(|&at| works[at].is_done()).collect()
}

/// The first position that [`test_some`] would give.
#[doc(alias = "MPI_Testany")]
pub fn test_any<B: Send, S>(works: &[Work<B, S>]) -> Option<usize> {
    works.iter().position(Work::is_done)
}

/// Whether [`test_some`] would give them all.
#[doc(alias = "MPI_Testall")]
pub fn test_all<B: Send, S>(works: &[Work<B, S>]) -> bool {
    works.iter().all(Work::is_done)
}
