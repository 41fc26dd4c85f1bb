//! The launchers that tests use, set up to stay on this machine.

use std::env;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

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
    /// The launcher of the MPI that this build links to: `COMM_TEST_MPI` is `openmpi` (the
    /// default) or `mpich`.
    pub fn mpi() -> Self {
        match env::var("COMM_TEST_MPI").as_deref() {
            Ok("openmpi") | Err(env::VarError::NotPresent) => Self::OpenMpi,
            Ok("mpich") => Self::Mpich,
            other => panic!("COMM_TEST_MPI must be openmpi or mpich, not {other:?}"),
        }
    }

    pub(crate) fn command(self, ranks: usize, program: &OsStr) -> Command {
        let (launcher, options): (PathBuf, &[&str]) = match self {
            Self::Alone => return Command::new(program),
            Self::Commctl => (commctl(), &["run"]),
            Self::OpenMpi => {
                (on_path("mpirun.openmpi", "mpirun"), &["--oversubscribe", "--bind-to", "none"])
            }
            Self::Mpich => {
                (on_path("mpiexec.mpich", "mpiexec"), &["-launcher", "fork", "-iface", "lo"])
            }
        };
        let mut command = Command::new(launcher);
        command.args(options).args(["-n", &ranks.to_string()]);
        command.args((self == Self::Commctl).then_some("--")).arg(program);
        command
    }

    /// Variables that let the launcher run as root, and keep its traffic on this machine.
    pub(crate) fn environment(self) -> &'static [(&'static str, &'static str)] {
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

/// Debian's name for one MPI's launcher if it is installed, else the usual name.
fn on_path(debian: &str, usual: &str) -> PathBuf {
    let path = env::var_os("PATH").unwrap_or_default();
    let found = env::split_paths(&path).map(|dir| dir.join(debian)).find(|file| file.exists());
    found.unwrap_or_else(|| usual.into())
}

/// The `commctl` in this build's target folder, which is built if it is not there.
pub fn commctl() -> PathBuf {
    static PATH: LazyLock<PathBuf> = LazyLock::new(|| {
        let mut folder = env::current_exe().expect("the path of this program");
        folder.pop();
        if folder.ends_with("deps") || folder.ends_with("examples") {
            folder.pop();
        }
        let path = folder.join("commctl");
        if !path.exists() {
            let profile = folder.file_name().filter(|name| *name != "debug");
            let built = Command::new(env!("CARGO"))
                .current_dir(env!("CARGO_MANIFEST_DIR"))
                .args(["build", "--quiet", "--package", "comm-cli", "--profile"])
                .arg(profile.unwrap_or("dev".as_ref()))
                .arg("--target-dir")
                .arg(folder.parent().expect("a target folder"))
                .status();
            assert!(built.is_ok_and(|status| status.success()), "could not build {path:?}");
        }
        path
    });
    PATH.clone()
}
