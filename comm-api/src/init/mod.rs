//! `init`: from the launcher's variables to the job's world.
//!
//! 1. The ranks open the launcher's channel: MPI, else shared memory if they are known to be on one
//!    machine, else torchrun's store, else rank 0's rendezvous.
//! 2. Over it they call the `roster`, and `vote` for a backend.
//! 3. They connect the winner, which may be the channel itself, and compare their settings.

mod line;
mod mpi;
mod nccl;
mod roster;
mod selection;
mod vote;

use std::sync::OnceLock;

use comm_core::backend::Backend;
use comm_core::base::Settings;
use comm_core::communicator::{Handle, Sealed};
use comm_core::process::{Owner, warn};
use comm_core::wait::Wait;
use comm_core::{AnyCommunicator, BackendKind, Result};

use crate::{Config, Device, Launcher};
use line::Line;
use roster::Roster;
pub use selection::Selection;
use vote::Ballot;

static WORLD_OWNER: OnceLock<Owner> = OnceLock::new();
/// A failure is kept too: the peers have seen it, and MPI cannot be started twice.
static WORLD: OnceLock<Result<(AnyCommunicator, Selection)>> = OnceLock::new();

/// Joins the job that started this process, on the first of NCCL, MPI and the local backend that
/// all its ranks can use. With no launcher, the world has one rank.
///
/// Every rank must call it. A second call returns the same world, or the same error.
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
/// `Launch` if a variable is wrong or no backend can serve, `Unsupported` if a forced backend
/// cannot, `Mismatch` if the ranks' settings differ, and `Timeout` if some never come.
pub fn init() -> Result<AnyCommunicator> {
    init_with(Config::new())
}

/// As [`init`], with settings. Only the process's first call reads its `config`.
pub fn init_with(config: Config) -> Result<AnyCommunicator> {
    WORLD_OWNER.get_or_init(Owner::current).check()?;
    WORLD
        .get_or_init(|| start(&config))
        .as_ref()
        .map(|(world, _)| world.clone())
        .map_err(Clone::clone)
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
    let launcher = Launcher::detect()?;
    launcher.warning().inspect(|warning| warn(warning));
    let (settings, forced) = (config.settings()?, config.forced_backend()?);
    let wait = Wait::new(&"init", launcher.rank(), &settings);
    let (backend, local_rank, selection) =
        connect(&launcher, forced, config.device, &settings, &wait)
            .map_err(|error| wait.explain(error))?;
    if backend.rank() == 0 {
        tracing::info!(target: "comm", "{selection}");
    }
    let handle = Handle::world(backend, local_rank, settings)?;
    handle.leave_at_exit(selection.library);
    Ok((AnyCommunicator::from_handle(handle), selection))
}

fn connect(
    launcher: &Launcher,
    forced: Option<BackendKind>,
    device: Option<Device>,
    settings: &Settings,
    wait: &Wait<'_>,
) -> Result<(Box<dyn Backend>, usize, Selection)> {
    let (rank, size) = (launcher.rank(), launcher.size());
    let (mut line, place, mpi_objection) = match mpi::offer(launcher, forced, settings, wait)? {
        Ok(world) => (Line::Host(world, wait), "MPI".to_owned(), None),
        Err(why) => {
            let (line, place) =
                Line::open(launcher, settings, wait).map_err(|error| match launcher.mpi {
                    Some(_) => error.with_note(format!("MPI is not used because {why}")),
                    None => error,
                })?;
            (line, place, Some(why))
        }
    };
    let over_mpi = mpi_objection.is_none();
    let roster = Roster::call(&mut line, rank)?;
    let local_rank = launcher.local_rank.unwrap_or(roster.local_rank);
    let spanned = matches!(&line, Line::Host(host, _) if host.kind() == BackendKind::Local);
    let local_objection = roster.objection_to_local().filter(|_| !spanned);
    let job = format!("{:016x}", roster.job);
    let shared_job = local_objection.is_none().then(|| job.clone());
    let gpu = nccl::offer(&mut line, forced, device, local_rank)?;
    let objections = [gpu.as_ref().err().cloned(), mpi_objection, local_objection];
    let (kind, objections) = vote::hold(&mut line, &Ballot { forced, objections })?;

    let backend = match (line, gpu) {
        (line, Ok(gpu)) if kind == BackendKind::Nccl => {
            nccl::connect(gpu, line, launcher, shared_job, settings, wait)?
        }
        (Line::Host(host, _), _) if host.kind() == kind => host,
        _ => comm_local::join(&job, rank, size, wait)?,
    };
    let launcher = launcher.kind.name();
    let library = mpi::LIBRARY.filter(|_| over_mpi && kind != BackendKind::Local);
    Ok((
        backend,
        local_rank,
        Selection { launcher, channel: place, backend: kind, objections, library },
    ))
}

#[cfg(not(all(feature = "mpi", feature = "nccl")))]
fn not_built(feature: &str) -> String {
    format!("this program was built without it; turn on the `{feature}` feature")
}
