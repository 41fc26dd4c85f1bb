//! Runs ranks as threads of this process.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{OnceLock, mpsc};

use comm_core::backend::Backend;
use comm_core::communicator::{Handle, Sealed};

use crate::{AnyCommunicator, BackendKind, Config, Error, ErrorKind};

/// Runs `body` on `ranks` threads, each with its end of one communicator, and returns their results
/// in rank order.
///
/// If ranks fail, it returns the first failure, not the `PeerLost` that it caused in the others. If
/// one panics, the panic goes on here once the rest have ended. A started send or collective that
/// has failed with nothing waiting for it is a failure too.
///
/// ```
/// # use comm_api::prelude::*;
/// let sums = comm_api::launch(3, |comm| {
///     let mut value = comm.rank() as u64;
///     comm.all_reduce(&mut value, ReduceOp::Sum)?;
///     comm_api::Result::Ok(value)
/// })?;
/// assert_eq!(sums, [3, 3, 3]);
/// # comm_api::Result::Ok(())
/// ```
pub fn launch<T: Send, E: From<Error> + Send>(
    ranks: usize,
    body: impl Fn(AnyCommunicator) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    launch_with(Config::new(), ranks, body)
}

/// As [`launch`], with options.
pub fn launch_with<T: Send, E: From<Error> + Send>(
    config: Config,
    ranks: usize,
    body: impl Fn(AnyCommunicator) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    // `COMM_BACKEND` chooses the backend of a job of processes, so it is not read here.
    if let Some(other) = config.backend
        && other != BackendKind::Local
    {
        let cause = format!("`launch` runs threads on the local backend; for {other}, use `init`");
        return Err(Error::new(ErrorKind::Unsupported, cause).into());
    }
    let settings = config.settings()?;
    let backends = comm_local::threads(ranks)?;

    let (sender, endings) = mpsc::channel();
    let unseen_failure = OnceLock::new();
    let run_rank = |backend: Box<dyn Backend>| {
        let rank = backend.rank();
        let world = Handle::world(backend, rank, settings.clone());
        let run_body = || body(AnyCommunicator::from_handle(world.clone()?));
        let outcome = catch_unwind(AssertUnwindSafe(run_body));
        let has_succeeded = matches!(outcome, Ok(Ok(_)));
        let member = world.as_ref().ok().map(Handle::member);
        let lost_a_peer = member.as_ref().is_none_or(|member| member.has_lost_a_peer());
        // The ending is sent before the rank leaves, so it arrives ahead of the failures that it
        // causes.
        _ = sender.send(Ending { rank, outcome, lost_a_peer });
        if let Some(member) = member {
            member.leave(has_succeeded);
            if let Some(error) = member.unseen_failure() {
                _ = unseen_failure.set(error);
            }
        }
    };
    run_on_threads(backends, &run_rank).map_err(|cause| {
        Error::launch(format!("cannot start a rank: {cause}")).with_source(cause)
    })?;

    let results = results_or_first_failure(endings.try_iter().collect())?;
    match unseen_failure.into_inner() {
        Some(error) => Err(error.into()),
        None => Ok(results),
    }
}

/// How one rank's `body` ended.
struct Ending<T, E> {
    rank: usize,
    /// What `body` returned, or its panic.
    outcome: std::thread::Result<Result<T, E>>,
    /// True if the rank had lost a peer, so that its failure is probably the result of another's.
    lost_a_peer: bool,
}

/// Calls `run_rank` with each backend on a thread of its own, and waits for them all.
fn run_on_threads(
    backends: Vec<Box<dyn Backend>>,
    run_rank: &(impl Fn(Box<dyn Backend>) + Sync),
) -> std::io::Result<()> {
    std::thread::scope(|scope| {
        for backend in backends {
            let thread = std::thread::Builder::new().name(format!("rank {}", backend.rank()));
            thread.spawn_scoped(scope, move || run_rank(backend))?;
        }
        Ok(())
    })
}

/// Returns the ranks' values in rank order, or the failure that caused the others. If a rank
/// panicked, the panic goes on here. `endings` is in the order in which the ranks ended.
fn results_or_first_failure<T, E>(mut endings: Vec<Ending<T, E>>) -> Result<Vec<T>, E> {
    // The sort is stable. It puts the ranks that failed on their own before those that lost a peer.
    endings.sort_by_key(|ending| ending.lost_a_peer);
    let mut results = Vec::new();
    let mut failure = None;
    for Ending { rank, outcome, lost_a_peer } in endings {
        match outcome {
            Ok(Ok(value)) => results.push((rank, value)),
            Ok(Err(error)) => {
                failure.get_or_insert(error);
            }
            // This rank probably unwrapped a `PeerLost`. Its panic must not hide the cause.
            Err(_) if lost_a_peer && failure.is_some() => {}
            Err(panic) => resume_unwind(panic),
        }
    }
    if let Some(error) = failure {
        return Err(error);
    }
    results.sort_by_key(|(rank, _)| *rank);
    Ok(results.into_iter().map(|(_, value)| value).collect())
}
