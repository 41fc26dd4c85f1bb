//! The MPI backend, for jobs under an MPI launcher. Internal: programs depend on `comm-api`.
//!
//! MPI only moves bytes for `comm-engine`, with non-blocking sends and receives on one private
//! communicator. Its own reductions return wrong answers (saturated `u8` sums, signed
//! `unsigned long` minima, NaN by order), its blocking collectives can have no deadline, and its
//! non-blocking ones are slow.
//!
//! - `search` chooses the library, unless the feature `mpi` links one. `ffi` makes every MPI call.
//! - `fabric` is MPI as the engine uses it, and `marks` shows that a receive has really happened.
//! - `lifecycle` starts and ends MPI, and `worlds` keeps the engine running until then.

#![deny(unsafe_code)]

#[allow(unsafe_code)]
mod fabric;
#[allow(unsafe_code)]
mod ffi;
mod lifecycle;
mod marks;
mod search;
mod worlds;

use comm_core::backend::Backend;
use comm_core::base::Settings;
use comm_core::wait::Wait;
use comm_core::{BackendKind, Error, ErrorKind, Result};
use comm_engine::{Carrier, Forming, Identity, Sharing};
use comm_local::Survey;

use fabric::MpiFabric;
use ffi::Comm;
pub use ffi::{Family, Library, library};
pub use lifecycle::LIBRARY;
#[cfg(feature = "mpi")]
pub use mpi;
pub use search::{Wanted, load};

/// A backend, and the survey of its ranks' machines.
type World = (Box<dyn Backend>, Survey);

/// Returns this process's rank and size in `MPI_COMM_WORLD`. Call [`load`] first. If the program
/// has not initialized MPI, this function initializes it, and MPI is then finalized at exit.
pub fn rank_and_size(wait: &Wait<'_>) -> Result<(usize, usize)> {
    in_use()?;
    ffi::prepare_for_pid_namespace();
    lifecycle::start(wait)?;
    Comm::world().rank_and_size()
}

/// Makes the backend of all ranks that the MPI launcher has started. `expected` is the number of
/// ranks according to the launcher. Fails if the size of `MPI_COMM_WORLD` differs from that.
pub fn world(expected: usize, settings: &Settings, wait: &Wait<'_>) -> Result<World> {
    let (_, size) = rank_and_size(wait)?;
    if size != expected {
        let advice = in_use()?.advice();
        let cause =
            format!("the launcher started {expected} ranks, but MPI counts {size}: {advice}");
        return Err(Error::new(ErrorKind::Launch, cause));
    }
    connect(Comm::world(), settings, wait)
}

/// Makes a backend from a program's own MPI communicator. All ranks of `communicator` must call
/// this.
#[cfg(feature = "mpi")]
pub fn wrap(
    communicator: &mpi::topology::SimpleCommunicator,
    settings: &Settings,
    wait: &Wait<'_>,
) -> Result<World> {
    in_use()?;
    lifecycle::start(wait)?;
    connect(Comm::of(communicator), settings, wait)
}

fn in_use() -> Result<&'static Library> {
    library().ok_or_else(|| Error::backend("no MPI library has been loaded"))
}

/// Starts an engine world on a private duplicate of `parent`, so that our messages cannot mix with
/// the program's. The world keeps running until MPI is finalized.
fn connect(parent: Comm, settings: &Settings, wait: &Wait<'_>) -> Result<World> {
    let (rank, size) = parent.rank_and_size()?;
    let private = parent.duplicate(wait)?;
    let carrier = Carrier::Fabric(Box::new(MpiFabric::new(private)?));
    let identity = Identity { kind: BackendKind::Mpi, rank, size };
    let forming = Forming::new(carrier, identity, settings)?;
    worlds::keep(forming.world(), private);
    forming.meet(wait)?;
    forming.into_backend(Sharing::ByMachine, wait)
}
