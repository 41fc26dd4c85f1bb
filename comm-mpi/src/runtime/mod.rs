//! The MPI backend, from the top down:
//!
//! - `backend` runs a group's calls: a collective through `agreement` and `wire`, and `progress` waits
//!   for it. Messages have a `link` and a `presence`. `peers` and `machines` say where each rank is.
//! - `detector` finds lost ranks and frees `tags`, with the `status` messages that `group` describes.
//! - `search` chooses the library, `lifecycle` starts and ends it, and `ffi` makes every MPI call.
//! - `pmi` takes the launcher's place in a job that has none.

mod agreement;
mod backend;
mod detector;
#[allow(unsafe_code)]
mod ffi;
mod group;
mod lifecycle;
#[allow(unsafe_code)]
mod link;
mod machines;
mod peers;
mod pmi;
mod presence;
mod progress;
mod search;
mod status;
mod tags;
#[allow(unsafe_code)]
mod wire;

use comm_core::backend::Backend;
use comm_core::base::Settings;
use comm_core::wait::Wait;
use comm_core::{BackendKind, Error, ErrorKind, Result};
use comm_local::Survey;

pub use ffi::{Family, Library, library};
pub use lifecycle::LIBRARY;
pub use pmi::Startable;
pub use search::{Wanted, load};

use backend::Spanning;
use ffi::Comm;
use peers::Peers;
use pmi::Supervisor;

/// A backend, and the survey of its ranks' machines.
type World = (Box<dyn Backend>, Survey);

/// This process's place in MPI's world, after [`load`]. It initializes MPI unless the program has, and
/// then finalizes it at exit.
pub fn rank_and_size(wait: &Wait<'_>) -> Result<(usize, usize)> {
    in_use()?;
    ffi::prepare_for_pid_namespace();
    lifecycle::start(wait)?;
    Comm::world().rank_and_size()
}

/// The backend of all ranks that the MPI launcher started, of which it said there are `expected`.
pub fn world(expected: usize, settings: &Settings, wait: &Wait<'_>) -> Result<World> {
    let (_, size) = rank_and_size(wait)?;
    if size != expected {
        let advice = in_use()?.advice();
        let cause =
            format!("the launcher started {expected} ranks, but MPI counts {size}: {advice}");
        return Err(Error::new(ErrorKind::Launch, cause));
    }
    connect(Comm::world(), None, settings, wait)
}

/// The backend of a program's own communicator, all of whose ranks call this.
#[cfg(feature = "mpi")]
pub fn wrap(
    communicator: &mpi::topology::SimpleCommunicator,
    settings: &Settings,
    wait: &Wait<'_>,
) -> Result<World> {
    in_use()?;
    lifecycle::start(wait)?;
    connect(Comm::of(communicator), None, settings, wait)
}

fn in_use() -> Result<&'static Library> {
    library().ok_or_else(|| Error::backend("no MPI library has been loaded"))
}

fn connect(
    parent: Comm,
    supervisor: Option<&'static Supervisor>,
    settings: &Settings,
    wait: &Wait<'_>,
) -> Result<World> {
    let (rank, size) = parent.rank_and_size()?;
    let membership = detector::start(parent.duplicate(wait)?, supervisor)?;
    let mut flat = Spanning::new(Peers::everyone(membership, size), settings.chunk_limit);
    let survey = machines::survey(&mut flat, wait)?;
    let backend: Box<dyn Backend> = match machines::join(&survey, rank, wait)? {
        Some(engine) if engine.size() == size => Box::new(engine.serving(BackendKind::Mpi)),
        engine => Box::new(flat.laid_out(survey.leaders(), engine)),
    };
    Ok((backend, survey))
}
