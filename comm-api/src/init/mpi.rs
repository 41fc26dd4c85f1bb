//! Whether MPI can serve this job, and its world if so.

use comm_core::backend::Backend;
use comm_core::base::Settings;
use comm_core::wait::Wait;
use comm_core::{BackendKind, Result};
use comm_local::Survey;
use comm_mpi::Family;

use crate::launcher::{Kind, Launcher, MpiProtocol, load_mpi};

/// Identifies MPI to the core, which must end this world before the program finalizes MPI.
pub(super) const LIBRARY: Option<&str> = Some(comm_mpi::LIBRARY);

/// MPI's world and the survey of its machines, or the reason why MPI cannot serve.
type Offer = std::result::Result<(Box<dyn Backend>, Survey), String>;

/// Starts MPI if the launcher supports it, or if the user has forced it.
///
/// Under an MPI launcher, MPI is started even if another backend is `forced`. The ranks do not yet
/// know whether all of them force the same backend, and a rank that skipped `MPI_Init` would leave
/// the others waiting in it.
///
/// `Ok(Err(reason))` means that the job should go on without MPI. `Err` makes `init` fail.
pub(super) fn offer(
    launcher: &Launcher,
    forced: Option<BackendKind>,
    settings: &Settings,
    wait: &Wait<'_>,
) -> Result<Offer> {
    let name = launcher.name;
    let is_forced = forced == Some(BackendKind::Mpi);
    if let Some(parent) = launcher.parent
        && parent.has_mpi
    {
        return Ok(Err(format!("process {} has this rank's connection to {name}", parent.pid)));
    }
    if launcher.origin.is_torch_style() {
        return Ok(Err(format!(
            "the job was started by {name}; use mpirun or, between machines, ucx"
        )));
    }
    if !is_forced && let Some(objection) = why_mpi_is_not_set_up(launcher) {
        return Ok(Err(objection));
    }
    load_and_start(launcher, forced, settings, wait)
        .map_err(|error| error.with_note(format!("the launcher is {}", launcher.origin.name())))
}

/// Returns the reason not to use MPI, if the launcher has given MPI no way to find the other ranks.
fn why_mpi_is_not_set_up(launcher: &Launcher) -> Option<String> {
    match (launcher.origin, launcher.mpi) {
        (Kind::None, _) => Some("no MPI launcher started this process; use mpirun".into()),
        (_, Some(_)) => None,
        (Kind::Srun, None) => Some(srun_objection("MPI", "pmix` or `--mpi=pmi2")),
        // A script has copied the rank of a less common launcher into `RANK`.
        (origin, None) => Some(format!(
            "{} hide {}; unset them, or set COMM_BACKEND=mpi",
            launcher.name,
            origin.name()
        )),
    }
}

/// Loads the MPI library and starts it, unless it does not suit the launcher.
fn load_and_start(
    launcher: &Launcher,
    forced: Option<BackendKind>,
    settings: &Settings,
    wait: &Wait<'_>,
) -> Result<Offer> {
    let is_forced = forced == Some(BackendKind::Mpi);
    let library = match load_mpi(launcher.origin) {
        Ok(library) => library,
        Err(why) => return Ok(Err(why)),
    };
    let (usual_protocol, srun_flag) = match library.family {
        Family::OpenMpi => (MpiProtocol::Pmix, "pmix"),
        Family::Mpich => (MpiProtocol::Pmi, "pmi2"),
    };
    // An MPI library may abort the process if srun does not offer a protocol that it supports. So
    // MPI is started only if srun offers the library's usual protocol, or the user has forced MPI.
    // Forcing can work because some builds support the other protocol (MPICH with PMIx, Open MPI
    // with PMI-2), which cannot be detected from the version string.
    if launcher.origin == Kind::Srun && launcher.mpi != Some(usual_protocol) && !is_forced {
        return Ok(Err(srun_objection(&library.version, srun_flag)));
    }
    // A library that was found at run time may not understand this launcher. Each process then
    // believes that it is the only rank.
    let size = launcher.place.size;
    let is_linked = cfg!(feature = "mpi");
    if !is_linked && !is_forced {
        let (_, size_in_mpi) = comm_mpi::rank_and_size(wait)?;
        if size_in_mpi == 1 && size > 1 {
            return Ok(Err(format!("MPI counts 1 rank of {size}: {}", library.advice())));
        }
    }
    comm_mpi::world(size, settings, wait).map(Ok)
}

fn srun_objection(library: &str, flag: &str) -> String {
    format!(
        "srun has not set up {library}; use `srun --mpi={flag}`, or set COMM_BACKEND=mpi to try it \
         as it is"
    )
}
