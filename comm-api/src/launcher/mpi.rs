//! Which MPI library a launcher needs.

use comm_core::base::Settings;
use comm_core::wait::Wait;
use comm_core::{Error, Result};
use comm_mpi::Family::{Mpich, OpenMpi};
use comm_mpi::{Family, Library, Wanted};

use super::ancestry;
use super::environment::Environment;
use super::kind::Kind;
use super::nesting::Nesting;
use super::place::MpiAnswer;

/// Loads the library for the launcher `kind`, unless one is linked, or says why there is none.
pub(crate) fn load_mpi(kind: Kind) -> std::result::Result<Library, String> {
    let env = Environment::of_this_process();
    let ancestors = ancestry::ancestors();
    // The search looks beside the launcher's program. SLURM comes with no MPI, though, so a library
    // beside it must not win over the one that the user has set up.
    let mut program = None;
    if !matches!(kind, Kind::Srun | Kind::None)
        && let Some(starter) = Nesting::new(&env, &ancestors).starter(kind)
    {
        program = std::fs::read_link(format!("/proc/{}/exe", starter.pid)).ok();
    }
    comm_mpi::load(Wanted { families: families(kind, &env), program })
}

/// The families of MPI that may work under the launcher `kind`, the likeliest first.
fn families(kind: Kind, env: &Environment) -> &'static [Family] {
    match kind {
        Kind::OpenMpi => &[OpenMpi],
        // Only the real Hydra sets this. Flux and others set just `PMI_RANK`, and serve both
        // families.
        Kind::Hydra if env.has("MPI_LOCALRANKID") => &[Mpich],
        _ if env.has("PMIX_RANK") => &[OpenMpi, Mpich],
        _ => &[Mpich, OpenMpi],
    }
}

/// Starts MPI and asks it for the rank and the size, for a launcher that does not give the size.
pub(super) fn ask_mpi(kind: Kind, rank: usize, settings: &Settings) -> Result<MpiAnswer> {
    let library = load_mpi(kind).map_err(|why| {
        Error::launch(format!("only MPI can tell the size of this job, and {why}"))
    })?;
    let (rank, size) = comm_mpi::rank_and_size(&Wait::new(&"init", rank, settings))?;
    Ok(MpiAnswer { rank, size, advice: library.advice() })
}
