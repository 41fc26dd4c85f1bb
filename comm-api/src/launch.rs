//! Runs ranks as threads of this process.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{OnceLock, mpsc};

use comm_core::backend::Backend;
use comm_core::communicator::{Handle, Sealed};

use crate::{AnyCommunicator, BackendKind, Config, Error, ErrorKind};

/// Runs `body` on `ranks` threads, each with its end of one communicator, and returns their results in
/// rank order.
///
/// If ranks fail, it returns the first failure, not the `PeerLost` that it caused in the others. If one
/// panics, the panic goes on here once the rest have ended. A started send or collective that has failed with nothing
/// waiting for it is a failure too.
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
    // `COMM_BACKEND` is for jobs, and is not read.
    if let Some(other) = config.backend.filter(|&kind| kind != BackendKind::Local) {
        let cause = format!("`launch` runs threads on the local backend; for {other}, use `init`");
        return Err(Error::new(ErrorKind::Unsupported, cause).into());
    }
    let (settings, backends) = (config.settings()?, comm_local::threads(ranks)?);
    // The outcomes arrive in the order in which the ranks ended.
    let (sender, outcomes) = mpsc::channel();
    let unseen = OnceLock::new();
    let run_rank = |backend: Box<dyn Backend>| {
        let rank = backend.rank();
        let world = Handle::world(backend, rank, settings.clone());
        let run = || body(AnyCommunicator::from_handle(world.clone()?));
        let outcome = catch_unwind(AssertUnwindSafe(run));
        let (member, success) =
            (world.as_ref().ok().map(Handle::member), matches!(outcome, Ok(Ok(_))));
        let lost_a_peer = member.as_ref().is_none_or(|member| member.has_lost_a_peer());
        _ = sender.send((rank, outcome, lost_a_peer));
        if let Some(member) = member {
            member.leave(success);
            if let Some(error) = member.unseen_failure() {
                _ = unseen.set(error);
            }
        }
    };
    let spawned = std::thread::scope(|scope| {
        backends.into_iter().try_for_each(|backend| {
            let thread = std::thread::Builder::new().name(format!("rank {}", backend.rank()));
            thread.spawn_scoped(scope, move || run_rank(backend)).map(drop)
        })
    });
    spawned.map_err(|cause| {
        Error::launch(format!("cannot start a rank: {cause}")).with_source(cause)
    })?;

    let mut outcomes: Vec<_> = outcomes.try_iter().collect();
    outcomes.sort_by_key(|&(_, _, lost_a_peer)| lost_a_peer);
    let (mut results, mut failure) = (Vec::new(), None);
    for (rank, outcome, lost_a_peer) in outcomes {
        match outcome {
            Ok(Ok(value)) => results.push((rank, value)),
            Ok(Err(error)) => _ = failure.get_or_insert(error),
            // Unwrapping a `PeerLost` is a consequence too, and must not hide its cause.
            Err(_) if lost_a_peer && failure.is_some() => {}
            Err(panic) => resume_unwind(panic),
        }
    }
    results.sort_by_key(|(rank, _)| *rank);
    let failure = failure.or_else(|| unseen.into_inner().map(E::from));
    failure.map_or_else(|| Ok(results.into_iter().map(|(_, value)| value).collect()), Err)
}
