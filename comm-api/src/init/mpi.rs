//! Whether MPI can serve this job, and its world if so.

use comm_core::backend::Backend;
use comm_core::base::Settings;
use comm_core::wait::Wait;
use comm_core::{BackendKind, Result};
use comm_local::Survey;

use crate::launcher::{Kind, Launcher, MpiProtocol};

/// MPI's world and the survey of its machines, or why there is none.
type Offer = std::result::Result<(Box<dyn Backend>, Survey), String>;

/// Under an MPI launcher this starts MPI whatever is `forced`: the ranks cannot yet know that all
/// force the same, and one that stayed out would leave the rest in `MPI_Init`.
pub(super) fn offer(
    launcher: &Launcher,
    forced: Option<BackendKind>,
    settings: &Settings,
    wait: &Wait<'_>,
) -> Result<Offer> {
    let (name, library) = (launcher.name(), comm_mpi::library_version());
    let (native, flag) = if library.contains("Open MPI") {
        (MpiProtocol::Pmix, "pmix")
    } else {
        (MpiProtocol::Pmi, "pmi2")
    };
    Ok(match (launcher.origin, launcher.mpi) {
        // Under srun, an MPI that is not offered its own protocol may abort the process.
        (Kind::Srun, offered) if offered != Some(native) => {
            Err(format!("srun has not set up {library}; use `srun --mpi={flag}`"))
        }
        (Kind::None, _) if forced != Some(BackendKind::Mpi) => {
            Err("no MPI launcher started this process; use mpirun".into())
        }
        (Kind::None, _) | (_, Some(_)) => Ok(comm_mpi::world(launcher.size(), settings, wait)
            .map_err(|error| error.with_note(format!("the launcher is {name}")))?),
        (_, None) => Err(format!("the job was started by {name}, not an MPI launcher; use mpirun")),
    })
}
