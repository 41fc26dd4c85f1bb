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

/// Loads an MPI library that suits the launcher `kind`, unless the program is already linked with
/// MPI. The error says why no library could be loaded.
pub(crate) fn load_mpi(kind: Kind) -> std::result::Result<Library, String> {
    let env = Environment::of_this_process();
    let ancestors = ancestry::ancestors();
    // Given the path of the launcher's program, `load` looks for a library installed beside that
    // program. The path is left out for srun: SLURM comes with no MPI, so a library that happens to
    // be beside srun must not win over the library that the user has set up.
    let mut program = None;
    if !matches!(kind, Kind::Srun | Kind::None)
        && let Some(starter) = Nesting::new(&env, &ancestors).starter(kind)
    {
        // The path is only a hint, so it is left out if it cannot be read.
        program = std::fs::read_link(format!("/proc/{}/exe", starter.pid)).ok();
    }
    comm_mpi::load(Wanted { families: families(kind, &env), program })
}

/// The families of MPI that may work under the launcher `kind`, the likeliest first.
fn families(kind: Kind, env: &Environment) -> &'static [Family] {
    match kind {
        Kind::OpenMpi => &[OpenMpi],
        // Only the real Hydra sets `MPI_LOCALRANKID`. Flux and others set just `PMI_RANK`, and work
        // with both families.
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
