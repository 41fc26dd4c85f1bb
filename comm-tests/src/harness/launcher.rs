//! The launchers that tests use, set up to stay on this machine.

use std::env;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;

use crate::harness::commctl::commctl;
use crate::harness::trials::{Skip, need_program};

const OPEN_MPI: &str = "mpirun.openmpi";
const MPICH: &str = "mpiexec.mpich";

/// What starts a job's ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Launcher {
    /// Nothing: the program runs once, whatever the number of ranks.
    Alone,
    /// `commctl run`.
    Commctl,
    /// Open MPI's `mpirun`.
    OpenMpi,
    /// MPICH's `mpiexec`.
    Mpich,
}

impl Launcher {
    /// The launcher of the MPI under test, which a build with the `mpi` feature must link:
    /// `COMM_TEST_MPI` is `openmpi` (the default) or `mpich`.
    pub fn mpi() -> Self {
        match env::var("COMM_TEST_MPI").as_deref() {
            Ok("openmpi") | Err(env::VarError::NotPresent) => Self::OpenMpi,
            Ok("mpich") => Self::Mpich,
            other => panic!("COMM_TEST_MPI must be openmpi or mpich, not {other:?}"),
        }
    }

    /// The launcher of the MPI that is not under test.
    pub fn other_mpi() -> Self {
        if Self::mpi() == Self::OpenMpi { Self::Mpich } else { Self::OpenMpi }
    }

    /// The C compiler of the MPI under test.
    pub fn mpicc() -> PathBuf {
        let debian = if Self::mpi() == Self::OpenMpi { "mpicc.openmpi" } else { "mpicc.mpich" };
        on_path(debian).unwrap_or_else(|| "mpicc".into())
    }

    /// This launcher, or a skip if it is not installed under Debian's name for it.
    pub fn installed(self) -> Result<Self, Skip> {
        match self {
            Self::Alone | Self::Commctl => {}
            Self::OpenMpi => need_program(OPEN_MPI)?,
            Self::Mpich => need_program(MPICH)?,
        }
        Ok(self)
    }

    /// The launcher's program and the options that come before `-n`, unless it is `Alone`.
    pub fn command_line(self) -> Option<(PathBuf, &'static [&'static str])> {
        let find = |debian, usual: &str| on_path(debian).unwrap_or_else(|| usual.into());
        Some(match self {
            Self::Alone => return None,
            Self::Commctl => (commctl(), &["run"]),
            Self::OpenMpi => (find(OPEN_MPI, "mpirun"), &["--oversubscribe", "--bind-to", "none"]),
            Self::Mpich => (find(MPICH, "mpiexec"), &["-launcher", "fork", "-iface", "lo"]),
        })
    }

    pub(crate) fn command(self, ranks: usize, program: &OsStr) -> Command {
        let Some((launcher, options)) = self.command_line() else { return Command::new(program) };
        let mut command = Command::new(launcher);
        command.args(options).args(["-n", &ranks.to_string()]);
        command.args((self == Self::Commctl).then_some("--")).arg(program);
        command
    }

    /// Variables that let the launcher run as root, and keep its traffic on this machine.
    pub fn environment(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Alone | Self::Commctl => &[],
            Self::OpenMpi => &[
                ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
                ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
                ("OMPI_MCA_pml", "ob1"),
                ("OMPI_MCA_btl", "self,vader"),
                ("OMPI_MCA_btl_tcp_if_include", "lo"),
                ("OMPI_MCA_oob_tcp_if_include", "lo"),
                // Containers often forbid reading another process's memory.
                ("OMPI_MCA_btl_vader_single_copy_mechanism", "none"),
            ],
            Self::Mpich => &[("UCX_TLS", "self,posix")],
        }
    }
}

/// Where `program` is installed.
pub(crate) fn on_path(program: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).map(|dir| dir.join(program)).find(|file| file.exists())
}
