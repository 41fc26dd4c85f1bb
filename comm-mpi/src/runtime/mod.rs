//! The MPI backend, from the top down:
//!
//! - `backend` runs a group's calls: a collective through `agreement` and `wire`, and `progress` waits
//!   for it. Messages have a `link` and a `presence`. `peers` and `machines` say where each rank is.
//! - `detector` finds lost ranks and frees `tags`, with the `status` messages that `group` describes.
//! - `lifecycle` starts and ends MPI, and `ffi` makes every MPI call.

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
mod presence;
mod progress;
mod status;
mod tags;
#[allow(unsafe_code)]
mod wire;

use comm_core::backend::Backend;
use comm_core::base::Settings;
use comm_core::wait::Wait;
use comm_core::{BackendKind, Error, ErrorKind, Result};
use comm_local::Survey;
use mpi::topology::SimpleCommunicator;

pub use ffi::library_version;
pub use lifecycle::LIBRARY;

use backend::Spanning;
use ffi::Comm;
use peers::Peers;

/// A backend, and the survey of its ranks' machines.
type World = (Box<dyn Backend>, Survey);

/// This process's place in MPI's world. It initializes MPI unless the program has, and then finalizes
/// it at exit.
pub fn rank_and_size(wait: &Wait<'_>) -> Result<(usize, usize)> {
    ffi::prepare_for_pid_namespace();
    lifecycle::start(wait)?;
    Comm::world().rank_and_size()
}

/// The backend of all ranks that the MPI launcher started, of which it said there are `expected`.
pub fn world(expected: usize, settings: &Settings, wait: &Wait<'_>) -> Result<World> {
    let (_, size) = rank_and_size(wait)?;
    if size != expected {
        let library = library_version();
        let cause = format!(
            "the launcher started {expected} ranks, but MPI counts {size}: this program was built \
             against {library}, so start it with that MPI's own launcher"
        );
        return Err(Error::new(ErrorKind::Launch, cause));
    }
    connect(Comm::world(), settings, wait)
}

/// The backend of a program's own communicator, all of whose ranks call this.
pub fn wrap(
    communicator: &SimpleCommunicator,
    settings: &Settings,
    wait: &Wait<'_>,
) -> Result<World> {
    lifecycle::start(wait)?;
    connect(Comm::of(communicator), settings, wait)
}

fn connect(parent: Comm, settings: &Settings, wait: &Wait<'_>) -> Result<World> {
    let (rank, size) = parent.rank_and_size()?;
    let membership = detector::start(parent.duplicate(wait)?)?;
    let mut flat = Spanning::new(Peers::everyone(membership, size), settings.chunk_limit);
    let survey = machines::survey(&mut flat, wait)?;
    let backend: Box<dyn Backend> = match machines::join(&survey, rank, wait)? {
        Some(engine) if engine.size() == size => Box::new(engine.serving(BackendKind::Mpi)),
        engine => Box::new(flat.laid_out(survey.leaders(), engine)),
    };
    Ok((backend, survey))
}
