//! Which MPI library a launcher needs.

use comm_core::base::Settings;
use comm_core::wait::Wait;
use comm_core::{Error, Result};
use comm_mpi::Family::{Mpich, OpenMpi};
use comm_mpi::{Family, Library, Wanted};

use super::{Environment, Kind, Nesting, ancestry};

/// Loads the library for the launcher `kind`, unless one is linked, or says why there is none.
pub(crate) fn load_mpi(kind: Kind) -> std::result::Result<Library, String> {
    let (env, ancestors) = (Environment::of_this_process(), ancestry::ancestors());
    // SLURM comes with no MPI, so one beside it must not win over the one that the user has set up.
    let has_own = !matches!(kind, Kind::Srun | Kind::None);
    let starter = Nesting::new(&env, &ancestors).starter(kind).filter(|_| has_own);
    let program = starter.and_then(|it| std::fs::read_link(format!("/proc/{}/exe", it.pid)).ok());
    comm_mpi::load(Wanted { families: families(kind, &env), program })
}

fn families(kind: Kind, env: &Environment) -> &'static [Family] {
    match kind {
        Kind::OpenMpi => &[OpenMpi],
        // Flux and others set Hydra's rank, but not this, and serve both.
        Kind::Hydra if env.has("MPI_LOCALRANKID") => &[Mpich],
        _ if env.has("PMIX_RANK") => &[OpenMpi, Mpich],
        _ => &[Mpich, OpenMpi],
    }
}

/// For a launcher that leaves the size of its job to MPI.
pub(super) fn ask_mpi(
    kind: Kind,
    rank: usize,
    settings: &Settings,
) -> Result<(usize, usize, String)> {
    let library = load_mpi(kind).map_err(|why| {
        Error::launch(format!("only MPI can tell the size of this job, and {why}"))
    })?;
    let (rank, size) = comm_mpi::rank_and_size(&Wait::new(&"init", rank, settings))?;
    Ok((rank, size, library.advice()))
}
