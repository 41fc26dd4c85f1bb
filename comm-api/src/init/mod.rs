//! `init`: from the launcher's variables to the job's world.
//!
//! 1. The ranks open a `bootstrap`: MPI, else shared memory if they are known to be on one machine,
//!    else torchrun's store, else rank 0's rendezvous.
//! 2. In a `meeting` over it they survey their machines, `vote` for a backend, and connect the
//!    winner, which may be the bootstrap itself. This step needs no launcher.
//! 3. They compare their settings.

mod absent;
mod bootstrap;
mod gathering;
mod meeting;
#[cfg_attr(not(has_mpi), path = "no_mpi.rs")]
mod mpi;
#[cfg_attr(not(has_nccl), path = "no_nccl.rs")]
mod nccl;
mod selection;
#[cfg_attr(not(has_ucx), path = "no_ucx.rs")]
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

/// How long `init` waits for peers in a child process that has inherited a rank's variables. The
/// wait is short because it can succeed only if every other rank has started such a child too.
const CHILD_TIMEOUT: Duration = Duration::from_secs(3);

/// The process that first called `init`. A forked child must not use its parent's world.
static WORLD_OWNER: OnceLock<Owner> = OnceLock::new();
/// The result of the first `init`. A failure is kept too, because the peers have seen it and MPI
/// cannot be started twice.
static WORLD: OnceLock<Result<(AnyCommunicator, Selection)>> = OnceLock::new();

/// Joins the job that started this process, on the first of NCCL, MPI, the local backend and UCX
/// that all its ranks can use. With no launcher, the world has one rank.
///
/// Every rank must call `init`, and a process has one such world for life. Dropping the handles
/// does not end the world. A second call returns the same world, even if that world has failed or
/// been aborted. If the first call failed, a second call returns the same error. The peers see this
/// rank leave when its process exits. For a world that can be ended and made again, use
/// [`connect`](crate::connect).
///
/// A program that a rank starts inherits that rank's variables, so the program's own `init` fails
/// within seconds, unless every rank has started such a program.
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
/// `Unsupported` if a forced backend cannot serve, or if a launcher has started several ranks on a
/// system other than Linux; `Mismatch` if the ranks' settings differ; `PeerLost` if a rank is known
/// to have ended; and `Timeout` if some ranks never arrive.
pub fn init() -> Result<AnyCommunicator> {
    init_with(Config::new())
}

/// As [`init`], with settings. Only the process's first call reads its `config`.
pub fn init_with(config: Config) -> Result<AnyCommunicator> {
    WORLD_OWNER.get_or_init(Owner::current).check()?;
    match WORLD.get_or_init(|| start(&config)) {
        Ok((world, _)) => Ok(world.clone()),
        Err(error) => Err(error.clone()),
    }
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
    let (_, selection) = WORLD.get()?.as_ref().ok()?;
    Some(selection)
}

/// Does the work of the first `init`.
fn start(config: &Config) -> Result<(AnyCommunicator, Selection)> {
    let launcher = Launcher::detect(config)?;
    let size = launcher.place.size;
    if size > 1 {
        crate::os::require_processes(format_args!(
            "the job from {} has {size} ranks",
            launcher.name
        ))?;
    }
    if let Some(warning) = &launcher.warning {
        warn(warning);
    }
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

/// If a rank started this program, adds a note about that parent rank to `error`.
///
/// A timeout then becomes a `Launch` error. No peer is late: the ranks that this program waited for
/// have already joined its parent's world.
fn blame_parent(launcher: &Launcher, error: Error) -> Error {
    let Some(parent) = launcher.parent else { return error };
    let description = parent.describe(launcher.place.rank);
    if parent.has_rank && error.kind() == ErrorKind::Timeout {
        Error::launch(description).with_source(error)
    } else {
        error.with_note(description)
    }
}

/// Opens the launcher's bootstrap, and chooses a backend over it. The bootstrap is MPI if that can
/// serve, and otherwise the launcher's endpoint.
fn meet(
    launcher: &Launcher,
    config: &Config,
    settings: &Settings,
    wait: Wait<'_>,
) -> Result<Choice> {
    let rank = launcher.place.rank;
    let forced = config.forced_backend()?;
    // `subject` and `limited_settings` are declared outside the `match`, because the bootstrap
    // borrows them and outlives the `match`.
    let subject;
    let limited_settings;

    let mut meeting = match mpi::offer(launcher, forced, settings, &wait)? {
        // MPI has started, so the ranks meet through it.
        Ok((world, survey)) => {
            let bootstrap = Bootstrap::Backend(world, wait);
            let meeting = Meeting::with_survey(bootstrap, rank, survey, "MPI".into());
            Meeting { mpi_objection: None, ..meeting }
        }
        // MPI cannot be used, for this reason. Meet in shared memory or at a store instead.
        Err(mpi_objection) => {
            let explain = |error| add_launch_advice(error, launcher, &mpi_objection);
            let endpoint = launcher.endpoint.clone().map_err(explain)?;
            subject = format!("init through {endpoint}");
            limited_settings = bootstrap_settings(launcher, settings);
            let wait = Wait::new(&"init", rank, &limited_settings);
            let network_wait = Wait::new(&subject, rank, &limited_settings);
            let bootstrap =
                Bootstrap::open(&endpoint, launcher, wait, network_wait).map_err(explain)?;
            let meeting = Meeting::new(bootstrap, rank, endpoint.to_string()).map_err(explain)?;
            Meeting { mpi_objection: Some(mpi_objection), ..meeting }
        }
    };
    let has_mpi = meeting.mpi_objection.is_none();
    mark_this_process(has_mpi);
    meeting.launcher = launcher.name;
    meeting.local_rank = launcher.place.local_rank;
    meeting.choose(config, settings, &wait)
}

/// The settings with which to open the bootstrap. If this process has inherited its rank from a
/// parent, the timeout is at most [`CHILD_TIMEOUT`].
fn bootstrap_settings(launcher: &Launcher, settings: &Settings) -> Settings {
    let mut limited = settings.clone();
    if launcher.parent.is_some_and(|parent| parent.has_rank) {
        let timeout = settings.timeout.unwrap_or(CHILD_TIMEOUT);
        limited.timeout = Some(timeout.min(CHILD_TIMEOUT));
    }
    limited
}

/// Adds what is known about the launcher to the error of ranks that could not meet without MPI.
fn add_launch_advice(mut error: Error, launcher: &Launcher, mpi_objection: &str) -> Error {
    if error.kind() == ErrorKind::Timeout
        && launcher.parent.is_none()
        && let Some(hint) = &launcher.hint
    {
        error = error.with_note(hint);
    }
    if launcher.mpi.is_some() {
        let name = launcher.origin.name();
        error = error.with_note(format!(
            "the launcher is {name}, but MPI is not used because {mpi_objection}"
        ));
    }
    error
}
