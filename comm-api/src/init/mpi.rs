//! Whether MPI can serve this job, and its world if so.

use comm_core::backend::Backend;
use comm_core::base::Settings;
use comm_core::wait::Wait;
use comm_core::{BackendKind, Result};
use comm_local::Survey;
use comm_mpi::Family;

use crate::launcher::{Kind, Launcher, MpiProtocol, load_mpi};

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
    let name = launcher.name;
    let is_forced = forced == Some(BackendKind::Mpi);
    if let Some(parent) = launcher.parent.filter(|parent| parent.has_mpi) {
        return Ok(Err(format!("process {} has this rank's connection to {name}", parent.pid)));
    }
    let objection = match (launcher.origin, launcher.mpi) {
        (origin, _) if origin.sets_rank() => {
            format!("the job was started by {name}; use mpirun or, between machines, ucx")
        }
        (Kind::Srun, None) if !is_forced => srun_objection("MPI", "pmix` or `--mpi=pmi2"),
        (Kind::None, _) if !is_forced => "no MPI launcher started this process; use mpirun".into(),
        (origin, None) if !is_forced => {
            format!("{name} hide {}; unset them, or set COMM_BACKEND=mpi", origin.name())
        }
        (origin, _) => {
            let world = load_and_start(launcher, is_forced, settings, wait);
            return world.map_err(|e| e.with_note(format!("the launcher is {}", origin.name())));
        }
    };
    Ok(Err(objection))
}

fn load_and_start(
    launcher: &Launcher,
    is_forced: bool,
    settings: &Settings,
    wait: &Wait<'_>,
) -> Result<Offer> {
    let library = match load_mpi(launcher.origin) {
        Ok(library) => library,
        Err(why) => return Ok(Err(why)),
    };
    let (native, flag) = match library.family {
        Family::OpenMpi => (MpiProtocol::Pmix, "pmix"),
        Family::Mpich => (MpiProtocol::Pmi, "pmi2"),
    };
    // Under srun, an MPI that is not offered its own protocol may abort the process. But MPICH
    // can be built for PMIx and Open MPI for PMI-2, which their versions do not show.
    if launcher.origin == Kind::Srun && launcher.mpi != Some(native) && !is_forced {
        return Ok(Err(srun_objection(&library.version, flag)));
    }
    // A library that nobody has asked for may turn out not to understand the launcher.
    let size = launcher.place.size;
    if !cfg!(feature = "mpi") && !is_forced && comm_mpi::rank_and_size(wait)?.1 == 1 && size > 1 {
        return Ok(Err(format!("MPI counts 1 rank of {size}: {}", library.advice())));
    }
    comm_mpi::world(size, settings, wait).map(Ok)
}

fn srun_objection(library: &str, flag: &str) -> String {
    format!(
        "srun has not set up {library}; use `srun --mpi={flag}`, or set COMM_BACKEND=mpi to try it \
         as it is"
    )
}
