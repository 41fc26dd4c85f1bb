//! Whether MPI can serve this job, and its world if so.

use comm_core::backend::Backend;
use comm_core::base::Settings;
use comm_core::wait::Wait;
use comm_core::{BackendKind, Result};
use comm_local::Survey;

use crate::launcher::{Kind, Launcher, MpiProtocol};

/// The name under which a world waits for the program to finalize MPI.
pub(super) const LIBRARY: Option<&str> = Some(comm_mpi::LIBRARY);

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
    let (name, library) = (launcher.name, comm_mpi::library_version());
    let (native, flag) = if library.contains("Open MPI") {
        (MpiProtocol::Pmix, "pmix")
    } else {
        (MpiProtocol::Pmi, "pmi2")
    };
    let is_forced = forced == Some(BackendKind::Mpi);
    if let Some(parent) = launcher.parent.filter(|parent| parent.has_mpi) {
        return Ok(Err(format!("process {} has this rank's connection to {name}", parent.pid)));
    }
    let objection = match (launcher.origin, launcher.mpi) {
        (origin, _) if origin.sets_rank() => {
            format!("the job was started by {name}, not an MPI launcher; use mpirun")
        }
        // Under srun, an MPI that is not offered its own protocol may abort the process. But MPICH
        // can be built for PMIx and Open MPI for PMI-2, which their versions do not show.
        (Kind::Srun, offered) if offered != Some(native) && !is_forced => format!(
            "srun has not set up {library}; use `srun --mpi={flag}`, or set COMM_BACKEND=mpi to \
             try it as it is"
        ),
        (Kind::None, _) if !is_forced => "no MPI launcher started this process; use mpirun".into(),
        (origin, None) if !is_forced => {
            format!("{name} hide {}; unset them, or set COMM_BACKEND=mpi", origin.name())
        }
        (origin, _) => {
            let world = comm_mpi::world(launcher.place.size, settings, wait).map(Ok);
            return world.map_err(|e| e.with_note(format!("the launcher is {}", origin.name())));
        }
    };
    Ok(Err(objection))
}
