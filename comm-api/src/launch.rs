//! Runs ranks as threads of this process.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Mutex, OnceLock};

use comm_core::backend::Backend;
use comm_core::base::{Settings, lock};
use comm_core::communicator::{Handle, Sealed};
#[cfg(has_nccl)]
use comm_nccl::ThreadWorld;

use crate::{AnyCommunicator, BackendKind, Config, Error, ErrorKind};

/// Runs `body` on `ranks` threads, each with its end of one communicator, and returns their results
/// in rank order.
///
/// If ranks fail, `launch` returns the first failure, not the `PeerLost` errors which that failure
/// caused on other ranks. If a rank panics, the panic resumes on the calling thread once all ranks
/// have ended. `launch` also fails if a nonblocking send or collective has failed and nothing
/// waited for its result.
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
///
/// With [`Config::backend`] set to NCCL, rank `r` gets the GPU `cuda:r`, so that one process can
/// drive all its GPUs. That needs the `nccl` feature. There is no fallback, and `COMM_BACKEND` is
/// not read.
///
/// ```no_run
/// # use comm_api::{BackendKind, Config, prelude::*};
/// comm_api::launch_with(Config::new().backend(BackendKind::Nccl), 4, |comm| {
///     let mut data = Tensor::from_vec(vec![1f32; 8], &[8])?.to_device(comm.device())?;
///     comm.all_reduce(&mut data, ReduceOp::Sum)?;
///     data.to_vec::<f32>()
/// })?;
/// # comm_api::Result::Ok(())
/// ```
pub fn launch_with<T: Send, E: From<Error> + Send>(
    config: Config,
    ranks: usize,
    body: impl Fn(AnyCommunicator) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    let settings = config.settings()?;
    let backends = comm_local::threads(ranks)?;
    let gpus = prepare_gpus(&config, ranks, &settings)?;
    let launch = Launch { settings, gpus, endings: Mutex::default(), unseen: OnceLock::new() };

    let spawned = std::thread::scope(|scope| -> std::io::Result<()> {
        for backend in backends {
            let thread = std::thread::Builder::new().name(format!("rank {}", backend.rank()));
            thread.spawn_scoped(scope, || launch.run_rank(backend, &body))?;
        }
        Ok(())
    });
    if let Err(cause) = spawned {
        return Err(Error::launch(format!("cannot start a rank: {cause}"))
            .with_source(cause)
            .into());
    }
    launch.into_results()
}

/// The GPUs for the ranks, if `config` asks for NCCL.
fn prepare_gpus(
    config: &Config,
    ranks: usize,
    settings: &Settings,
) -> Result<Option<ThreadWorld>, Error> {
    match (config.backend, config.device) {
        (None | Some(BackendKind::Local), _) => Ok(None),
        (Some(BackendKind::Nccl), None) => ThreadWorld::prepare(ranks, settings).map(Some),
        (Some(BackendKind::Nccl), Some(device)) => Err(Error::invalid(format!(
            "`Config::device` is {device}, but `launch_with` on NCCL gives each rank a GPU of its own: \
             choose those with CUDA_VISIBLE_DEVICES"
        ))),
        (Some(other), _) => {
            let cause = format!(
                "`launch` runs threads on the local backend or NCCL; for {other}, use `init`"
            );
            Err(Error::new(ErrorKind::Unsupported, cause))
        }
    }
}

/// What the threads of one launch share.
struct Launch<T, E> {
    settings: Settings,
    gpus: Option<ThreadWorld>,
    /// In the order in which the ranks ended.
    endings: Mutex<Vec<Ending<T, E>>>,
    /// The first failure of a nonblocking or GPU-queued call whose error the program never
    /// received.
    unseen: OnceLock<Error>,
}

/// How one rank's body ended.
struct Ending<T, E> {
    rank: usize,
    /// The outer error is a panic.
    outcome: std::thread::Result<Result<T, E>>,
    /// True if this rank has seen a peer end. Its own failure may then be only a consequence.
    has_lost_a_peer: bool,
}

impl<T, E: From<Error>> Launch<T, E> {
    /// Makes one rank's world: on NCCL if the launch has GPUs, and otherwise on `local` itself.
    fn join(&self, local: Box<dyn Backend>) -> Result<Handle, Error> {
        let rank = local.rank();
        let backend = match &self.gpus {
            Some(gpus) => gpus.join(local, &self.settings)?,
            None => local,
        };
        Handle::world(backend, rank, self.settings.clone())
    }

    /// Runs one rank's `body` on this thread, records how `body` ended, and leaves the world. Then
    /// records any failure of a nonblocking or GPU-queued call that `body` never saw.
    fn run_rank(&self, local: Box<dyn Backend>, body: impl Fn(AnyCommunicator) -> Result<T, E>) {
        let rank = local.rank();
        let world = match self.join(local) {
            Ok(world) => world,
            Err(error) => {
                let has_lost_a_peer = error.kind() == ErrorKind::PeerLost;
                lock(&self.endings).push(Ending {
                    rank,
                    outcome: Ok(Err(error.into())),
                    has_lost_a_peer,
                });
                return;
            }
        };
        let member = world.member();
        let outcome =
            catch_unwind(AssertUnwindSafe(|| body(AnyCommunicator::from_handle(world.clone()))));
        let is_success = matches!(outcome, Ok(Ok(_)));
        lock(&self.endings).push(Ending {
            rank,
            outcome,
            has_lost_a_peer: member.has_lost_a_peer(),
        });

        // Leaving can make the peers fail. This rank's ending was recorded first, so it comes
        // before theirs in `endings`.
        member.leave(is_success);
        let failed_on_gpu = self.gpus.as_ref().and_then(|gpus| gpus.take_untold_failure(rank));
        if let Some(error) = member.unseen_failure().or(failed_on_gpu) {
            // Only the first such failure is kept.
            _ = self.unseen.set(error);
        }
    }

    /// The ranks' results in rank order, or else the failure that caused the others.
    fn into_results(self) -> Result<Vec<T>, E> {
        let mut endings = std::mem::take(&mut *lock(&self.endings));
        // Put the ranks that never got `PeerLost` first, since the original failure is among them.
        // The sort is stable, so these ranks stay in the order in which they ended.
        endings.sort_by_key(|ending| ending.has_lost_a_peer);
        let mut results = Vec::new();
        let mut failure = None;
        for ending in endings {
            match ending.outcome {
                Ok(Ok(value)) => results.push((ending.rank, value)),
                Ok(Err(error)) => {
                    if failure.is_none() {
                        failure = Some(error);
                    }
                }
                // A rank that unwraps a `PeerLost` panics, and that must not hide the cause.
                Err(_) if ending.has_lost_a_peer && failure.is_some() => {}
                Err(panic) => resume_unwind(panic),
            }
        }
        if let Some(error) = failure {
            return Err(error);
        }
        // Every body has succeeded, but a call whose result nobody waited for may have failed.
        if let Some(error) = self.unseen.into_inner() {
            return Err(error.into());
        }
        results.sort_by_key(|(rank, _)| *rank);
        Ok(results.into_iter().map(|(_, value)| value).collect())
    }
}

/// Stands in for comm-nccl's `ThreadWorld` in a program that is built without NCCL.
#[cfg(not(has_nccl))]
enum ThreadWorld {}

#[cfg(not(has_nccl))]
impl ThreadWorld {
    fn prepare(_: usize, _: &Settings) -> Result<Self, Error> {
        Err(Error::new(ErrorKind::Unsupported, "NCCL needs comm-api's `nccl` feature, and Linux"))
    }

    fn join(&self, _: Box<dyn Backend>, _: &Settings) -> Result<Box<dyn Backend>, Error> {
        match *self {}
    }

    fn take_untold_failure(&self, _: usize) -> Option<Error> {
        match *self {}
    }
}
