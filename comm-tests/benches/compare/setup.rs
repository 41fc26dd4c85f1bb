//! The programs that are compared, and how each is started.

use std::path::{Path, PathBuf};
use std::process::Command;

use comm_tests::harness::job::{Job, Launcher};
use comm_tests::harness::workload::batch_for;

use crate::messages::Program;
use crate::standby::Standby;

/// A library, and the way in which it is run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Setup {
    /// The MPI backend, as `mpirun` gives it.
    Ours,
    /// The same, on buffers from `alloc`.
    OursShared,
    /// On two machines of two ranks, which `scripts/namespaces` makes.
    OursSpanning,
    OpenMpiSpanning,
    /// On two such machines of one rank each, with no MPI launcher.
    OursUcx(Ucx, Link),
    OpenMpiPair(Link),
    GlooPair(Link),
    /// The local backend, under `commctl run`.
    OursLocal,
    /// `COMM_MPI_SHM=0`, over TCP on loopback.
    OursTcp,
    OpenMpi,
    OpenMpiTcp,
    /// Open MPI through the `mpi` crate, for the programs that pass messages.
    Rsmpi,
    RsmpiTcp,
    Mpich,
    IntelMpi,
    Gloo,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Ucx {
    Debian,
    Newest,
}

/// One of the two links between the machines of `scripts/namespaces`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Link {
    /// A veth, with no delay and no limit.
    Fast,
    /// 1 Gbit/s, with a delay of 0.5 ms.
    Slow,
}

impl Link {
    fn interface(self) -> &'static str {
        match self {
            Self::Fast => "wire",
            Self::Slow => "slow",
        }
    }
}

impl Setup {
    fn link(self) -> Option<Link> {
        match self {
            Self::OursUcx(_, link) | Self::OpenMpiPair(link) | Self::GlooPair(link) => Some(link),
            _ => None,
        }
    }
}

/// One figure to take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Case {
    pub setup: Setup,
    pub ranks: usize,
    pub operation: &'static str,
    pub dtype: &'static str,
    /// For a [`Program`], its size.
    pub bytes: usize,
}

impl Case {
    pub fn measures_memory(&self) -> bool {
        self.operation.ends_with("memory")
    }

    /// The line that the programs read. Slow setups get fewer samples.
    pub fn spec(&self, quick: bool) -> String {
        if let Some(program) = Program::named(self.operation) {
            let (steps, samples) = program.steps_and_samples(self.bytes);
            let samples = if quick { 1 } else { samples };
            return format!("{}::{}:{steps}:{samples}", self.operation, self.bytes);
        }
        if self.operation.starts_with("wake_") {
            return format!("{}::0:1:1", self.operation);
        }
        let calls = batch_for(self.bytes);
        if self.setup.link() == Some(Link::Slow) {
            // TCP's window grows during the first samples of a short case. More samples keep those
            // out of the median.
            let samples = if self.bytes < 1 << 20 { 9 } else { 3 };
            return format!("{}:{}:{}:{calls}:{samples}", self.operation, self.dtype, self.bytes);
        }
        let budget = match self.setup {
            _ if quick => 0,
            _ if self.operation == "late_wait" => 0,
            Setup::Gloo | Setup::GlooPair(_) => 1 << 20,
            _ if self.ranks > 2 => 16 << 20,
            Setup::OursTcp | Setup::OpenMpiTcp | Setup::OursUcx(..) | Setup::OpenMpiPair(_) => {
                16 << 20
            }
            _ => 128 << 20,
        };
        let samples = (budget / self.bytes.max(256 << 10)).max(if quick { 1 } else { 7 });
        format!("{}:{}:{}:{calls}:{samples}", self.operation, self.dtype, self.bytes)
    }
}

/// The peers' programs.
pub struct Programs {
    open_mpi: PathBuf,
    mpich: PathBuf,
    /// Intel MPI's folder, and the program that is built with it.
    pub intel: Option<(PathBuf, PathBuf)>,
    /// A Python that has torch.
    pub python: Option<PathBuf>,
    /// The library of the newest UCX.
    pub newest_ucx: Option<PathBuf>,
}

fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/compare/peers").join(name)
}

fn compile(compiler: &str, options: &[String]) -> PathBuf {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("plain-{compiler}"));
    let mut command = Command::new(compiler);
    command.args(["-O2", "-Wall", "-Werror", "-o"]).arg(&program).arg(source("plain_mpi.c"));
    command.args(options);
    let built = command.status().is_ok_and(|status| status.success());
    assert!(built, "{compiler} failed; `scripts/test` installs both MPIs");
    program
}

/// Starts `program` with the script of `scripts/namespaces` that this variable names.
fn on_two_machines(variable: &str, link: Link, program: &Path) -> Job {
    let script = std::env::var_os(variable).expect("a run by `scripts/compare`");
    // Unlike a test's job, this one finds its network by itself.
    Job::new(Launcher::Alone, 1, script)
        .arg(program)
        .env("LINK", link.interface())
        .env_remove("COMM_SOCKET_IFNAME")
        .env_remove("UCX_NET_DEVICES")
}

impl Programs {
    pub fn prepare(python: PathBuf, intel: Option<PathBuf>, newest_ucx: Option<PathBuf>) -> Self {
        let import = Command::new(&python).args(["-c", "import torch"]).output();
        let python = import.is_ok_and(|output| output.status.success()).then_some(python);
        let intel = intel.map(|prefix| {
            let options = ["-I@/include", "@/lib/libmpi.so.12", "-Wl,-rpath,@/lib"];
            let program =
                compile("cc", &options.map(|it| it.replace('@', &prefix.to_string_lossy())));
            (prefix, program)
        });
        let [open_mpi, mpich] = ["mpicc.openmpi", "mpicc.mpich"].map(|it| compile(it, &[]));
        Self { open_mpi, mpich, intel, python, newest_ucx }
    }

    pub fn start(&self, setup: Setup, ranks: usize) -> Standby {
        use Setup::*;
        let ours = std::env::current_exe().expect("this program's path");
        let has_cores =
            std::thread::available_parallelism().is_ok_and(|cores| cores.get() >= ranks);
        let binding = if has_cores { "core" } else { "none" };
        // Each MPI is left its own choice of shared-memory transport, single-copy ones included.
        let open_mpi = |program: &Path, transport: &str| {
            Job::new(Launcher::Alone, 1, "mpirun.openmpi")
                .args(["--allow-run-as-root", "--oversubscribe", "--bind-to", binding])
                .args(["--mca", "pml", "ob1", "--mca", "btl", &format!("self,{transport}")])
                .args(["--mca", "btl_tcp_if_include", "lo", "--mca", "oob_tcp_if_include", "lo"])
                .args(["-n", &ranks.to_string()])
                .args([program])
        };
        let job = match setup {
            OursShared => open_mpi(&ours, "vader").args(["--worker", "--shared"]),
            OursSpanning => on_two_machines("NAMESPACES_MPIRUN", Link::Fast, &ours).arg("--worker"),
            OpenMpiSpanning => on_two_machines("NAMESPACES_MPIRUN", Link::Fast, &self.open_mpi),
            OursUcx(Ucx::Debian, link) => {
                on_two_machines("NAMESPACES_START", link, &ours).arg("--worker")
            }
            OursUcx(Ucx::Newest, link) => on_two_machines("NAMESPACES_START", link, &ours)
                .arg("--worker")
                .env("COMM_UCX_LIB", self.newest_ucx.as_ref().expect("--newest-ucx")),
            OpenMpiPair(link) => {
                on_two_machines("NAMESPACES_MPIRUN", link, &self.open_mpi).env("EACH", "1")
            }
            GlooPair(link) => {
                on_two_machines("NAMESPACES_START", link, self.python.as_ref().expect("torch"))
                    .arg(source("gloo.py"))
                    .env("GLOO_SOCKET_IFNAME", link.interface())
                    .env("OMP_NUM_THREADS", "1")
            }
            IntelMpi => {
                let (prefix, program) = self.intel.as_ref().expect("Intel MPI");
                Job::new(Launcher::Alone, 1, prefix.join("bin/mpiexec"))
                    .args(["-launcher", "fork", "-iface", "lo", "-n", &ranks.to_string()])
                    .args([program])
                    .env("I_MPI_ROOT", prefix)
                    .env("I_MPI_FABRICS", "shm")
                    .env("I_MPI_PIN_DOMAIN", "core")
            }
            Ours => open_mpi(&ours, "vader").args(["--worker"]),
            OursLocal => Job::new(Launcher::Commctl, ranks, &ours).args(["--worker"]),
            OursTcp => open_mpi(&ours, "tcp").args(["--worker"]).env("COMM_MPI_SHM", "0"),
            OpenMpi => open_mpi(&self.open_mpi, "vader"),
            OpenMpiTcp => open_mpi(&self.open_mpi, "tcp"),
            Rsmpi => open_mpi(&ours, "vader").args(["--rsmpi-worker"]),
            RsmpiTcp => open_mpi(&ours, "tcp").args(["--rsmpi-worker"]),
            Mpich => Job::new(Launcher::Alone, 1, "mpiexec.mpich")
                .args(["-launcher", "fork", "-iface", "lo", "-bind-to", binding])
                .args(["-n", &ranks.to_string()])
                .args([&self.mpich])
                .env("UCX_TLS", "self,sm"),
            Gloo => Job::new(Launcher::Commctl, ranks, self.python.as_ref().expect("torch"))
                .args([source("gloo.py")])
                .env("GLOO_SOCKET_IFNAME", "lo")
                .env("OMP_NUM_THREADS", "1"),
        };
        // The slow link's own delay hides the distance between the cores.
        let is_probed = ranks == 2 && has_cores && setup.link() != Some(Link::Slow);
        Standby::start(job, ranks, is_probed)
    }
}
