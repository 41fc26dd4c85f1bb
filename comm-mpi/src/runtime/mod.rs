//! From the top down: `backend` runs a group's calls, as `wire` and `agreement` for a collective or as
//! `messages`. `progress` waits for them, `peers` has the addresses, and `detector` finds lost ranks with
//! `status` messages. `life` starts and ends MPI, and `ffi` makes every MPI call.

mod agreement;
mod backend;
mod detector;
#[allow(unsafe_code)]
mod ffi;
mod life;
mod machines;
#[allow(unsafe_code)]
mod messages;
mod peers;
mod progress;
mod status;
#[allow(unsafe_code)]
mod wire;

use comm_core::backend::Backend;
use comm_core::base::Settings;
use comm_core::wait::Wait;
use comm_core::{BackendKind, Error, ErrorKind, Result};
use comm_local::Survey;
use mpi::topology::SimpleCommunicator;

pub use ffi::library_version;
pub use life::LIBRARY;

use backend::Spanning;
use ffi::Comm;
use peers::Peers;

/// A backend, and the survey of its ranks' machines.
type World = (Box<dyn Backend>, Survey);

/// The backend of all ranks that the MPI launcher started, of which it said there are `expected`.
/// It initializes MPI unless the program has, and then finalizes it at exit.
pub fn world(expected: usize, settings: &Settings, wait: &Wait<'_>) -> Result<World> {
    life::start(wait)?;
    let (_, size) = Comm::world().rank_and_size()?;
    if size != expected {
        return Err(Error::new(
            ErrorKind::Launch,
            format!(
                "the launcher started {expected} ranks, but MPI counts {size}: this program was built \
                 against {}, so start it with that MPI's own launcher",
                library_version()
            ),
        ));
    }
    connect(Comm::world(), settings, wait)
}

/// The backend of a program's own communicator, all of whose ranks call this.
pub fn wrap(
    communicator: &SimpleCommunicator,
    settings: &Settings,
    wait: &Wait<'_>,
) -> Result<World> {
    life::start(wait)?;
    connect(Comm::of(communicator), settings, wait)
}

fn connect(parent: Comm, settings: &Settings, wait: &Wait<'_>) -> Result<World> {
    let (rank, size) = parent.rank_and_size()?;
    let seat = life::enroll(parent, size, wait)?;
    let mut flat = Spanning::new(Peers::everyone(seat, rank, size), settings.chunk_limit);
    let survey = machines::survey(&mut flat, wait)?;
    let backend: Box<dyn Backend> = match machines::join(&survey, rank, wait)? {
        Some(engine) if engine.size() == size => Box::new(engine.serving(BackendKind::Mpi)),
        engine => Box::new(flat.laid_out(survey.leaders(), engine)),
    };
    Ok((backend, survey))
}
