//! `init`: from the launcher's variables to the job's world.
//!
//! 1. The ranks open a `bootstrap`: MPI, else shared memory if they are known to be on one machine,
//!    else torchrun's store, else rank 0's rendezvous.
//! 2. In a `meeting` over it they survey their machines, `vote` for a backend, and connect the winner,
//!    which may be the bootstrap itself. This step needs no launcher.
//! 3. They compare their settings.

mod absent;
mod bootstrap;
mod gathering;
mod meeting;
#[cfg_attr(not(any(feature = "mpi", feature = "mpi-dynamic")), path = "no_mpi.rs")]
mod mpi;
#[cfg_attr(not(feature = "nccl"), path = "no_nccl.rs")]
mod nccl;
mod selection;
#[cfg_attr(not(feature = "ucx"), path = "no_ucx.rs")]
mod ucx;
mod vote;

use std::sync::OnceLock;
use std::time::Duration;

use comm_core::base::Settings;
use comm_core::communicator::{Handle, Sealed};
use comm_core::process::{Owner, warn};
use comm_core::wait::Wait;
use comm_core::{AnyCommunicator, Error, ErrorKind, Result};

use crate::launcher::mark_this_process;
use crate::{Config, Launcher};
pub(crate) use bootstrap::Bootstrap;
pub(crate) use meeting::{Choice, Meeting};
pub use selection::Selection;

/// How long a program that a rank has started waits for the other ranks to start theirs.
const CHILD_TIMEOUT: Duration = Duration::from_secs(3);

static WORLD_OWNER: OnceLock<Owner> = OnceLock::new();
/// A failure is kept too: the peers have seen it, and MPI cannot be started twice.
static WORLD: OnceLock<Result<(AnyCommunicator, Selection)>> = OnceLock::new();

/// Joins the job that started this process, on the first of NCCL, MPI, the local backend and UCX
/// that all its ranks can use. With no launcher, the world has one rank.
///
/// Every rank must call it, and a process has one world for life. Dropping the handles does not end
/// it: a second call returns the same world, even one that has failed or been aborted, or the same
/// error. The peers see this rank leave when its process exits. For a world that can be ended and made
/// again, use [`connect`](crate::connect).
///
/// A program that a rank starts inherits that rank's variables, so its own `init` fails within
/// seconds, unless every rank has started one.
///
/// ```
/// use comm_api::prelude::*;
///
/// let world = comm_api::init()?;
/// let mut ranks = 1u32;
/// world.all_reduce(&mut ranks, ReduceOp::Sum)?;
/// assert_eq!(ranks as usize, world.size());
/// # comm_api::Result::Ok(())
/// ```
///
/// # Errors
///
/// `Launch` if a variable is wrong, two processes claim one rank or no backend can serve;
/// `Unsupported` if a forced backend cannot; `Mismatch` if the ranks' settings differ; `PeerLost` if
/// one is known to have ended; and `Timeout` if some never come.
pub fn init() -> Result<AnyCommunicator> {
    init_with(Config::new())
}

/// As [`init`], with settings. Only the process's first call reads its `config`.
pub fn init_with(config: Config) -> Result<AnyCommunicator> {
    WORLD_OWNER.get_or_init(Owner::current).check()?;
    let (world, _) = WORLD.get_or_init(|| start(&config)).as_ref().map_err(Error::clone)?;
    Ok(world.clone())
}

/// How [`init`] chose the backend, once it has succeeded.
///
/// ```
/// use comm_api::BackendKind;
///
/// comm_api::init()?;
/// if let Some(why) = comm_api::selection().and_then(|chosen| chosen.why_not(BackendKind::Nccl)) {
///     eprintln!("running without NCCL: {why}");
/// }
/// # comm_api::Result::Ok(())
/// ```
pub fn selection() -> Option<&'static Selection> {
    WORLD.get()?.as_ref().ok().map(|(_, selection)| selection)
}

fn start(config: &Config) -> Result<(AnyCommunicator, Selection)> {
    let launcher = Launcher::detect(config)?;
    launcher.warning.iter().for_each(|warning| warn(warning));
    let settings = config.settings()?;
    let wait = Wait::new(&"init", launcher.place.rank, &settings);
    let Choice { backend, local_rank, selection } = meet(&launcher, config, &settings, wait)
        .map_err(|error| wait.explain(blame_parent(&launcher, error)))?;
    if backend.rank() == 0 {
        tracing::info!(target: "comm", "{selection}");
    }
    let handle = Handle::world(backend, local_rank, settings)?;
    handle.leave_at_exit(selection.library);
    Ok((AnyCommunicator::from_handle(handle), selection))
}

/// Explains a failure in a program that a rank has started. Its timeout is no late peer's fault: the
/// ranks that it waited for have joined its parent's world.
fn blame_parent(launcher: &Launcher, error: Error) -> Error {
    match launcher.parent {
        Some(parent) if error.kind() == ErrorKind::Timeout && parent.has_rank => {
            Error::launch(parent.describe(launcher.place.rank)).with_source(error)
        }
        Some(parent) => error.with_note(parent.describe(launcher.place.rank)),
        None => error,
    }
}

/// Opens the launcher's bootstrap, and chooses a backend over it.
fn meet(
    launcher: &Launcher,
    config: &Config,
    settings: &Settings,
    wait: Wait<'_>,
) -> Result<Choice> {
    let (rank, forced) = (launcher.place.rank, config.forced_backend()?);
    let mpi = mpi::offer(launcher, forced, settings, &wait)?;
    let (has_mpi, mpi_objection) = (mpi.is_ok(), mpi.as_ref().err().cloned());
    let explain = |error: Error| {
        let needs_hint = error.kind() == ErrorKind::Timeout && launcher.parent.is_none();
        let error = launcher.hint.iter().filter(|_| needs_hint).fold(error, Error::with_note);
        match (&mpi_objection, launcher.mpi) {
            (Some(why), Some(_)) => error.with_note(format!(
                "the launcher is {}, but MPI is not used because {why}",
                launcher.origin.name()
            )),
            _ => error,
        }
    };
    let subject;
    let meeting = if let Ok((world, survey)) = mpi {
        Meeting::surveyed(Bootstrap::Backend(world, wait), rank, survey, "MPI".into())
    } else {
        let endpoint = launcher.endpoint.clone().map_err(explain)?;
        subject = format!("init through {endpoint}");
        let limit = launcher.parent.filter(|parent| parent.has_rank).map(|_| CHILD_TIMEOUT);
        let timeout = settings.timeout.into_iter().chain(limit).min();
        let limited = &Settings { timeout, ..settings.clone() };
        let (wait, network_wait) =
            (Wait::new(&"init", rank, limited), Wait::new(&subject, rank, limited));
        let opened = Bootstrap::open(&endpoint, launcher, wait, network_wait).map_err(explain)?;
        Meeting::survey(opened, rank, endpoint.to_string()).map_err(explain)?
    };
    mark_this_process(has_mpi);
    let (launcher, local_rank) = (launcher.name, launcher.place.local_rank);
    Meeting { launcher, local_rank, mpi_objection, ..meeting }.choose(config, settings, &wait)
}
