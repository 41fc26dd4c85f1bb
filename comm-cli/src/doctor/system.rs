//! What this machine and this build offer, whatever the job.

use std::fs;
use std::net::IpAddr;

use rustix::process::{Resource, getrlimit};

#[derive(Default)]
pub struct System {
    pub host: String,
    pub cores: usize,
    /// The instructions that the reduction kernels use.
    pub vector_instructions: String,
    pub mpi_version: Option<String>,
    pub mpi_path: Option<String>,
    /// Why there is no MPI library.
    pub mpi_reason: Option<String>,
    /// The UCX that the job uses, with its path.
    pub ucx: Option<String>,
    pub nccl_version: Option<String>,
    pub driver_version: Option<String>,
    pub gpus: Vec<String>,
    /// The name and address of each network interface that is up, once for each of its addresses.
    pub interfaces: Vec<(String, IpAddr)>,
    /// The limits that a job may run into.
    pub limits: Vec<Limit>,
}

/// One of the system's limits.
pub struct Limit {
    /// Its key in the JSON report.
    pub key: &'static str,
    /// Its name in the text report.
    pub name: &'static str,
    /// The limit in bytes or, for `open_files`, in files. `None` means that there is no limit, or
    /// that the limit cannot be read.
    pub value: Option<u64>,
}

fn limits() -> Vec<Limit> {
    let limit = |key, name, value| Limit { key, name, value };
    let dev_shm = rustix::fs::statvfs("/dev/shm").ok().map(|fs| fs.f_bavail * fs.f_frsize);
    vec![
        // MPI and NCCL keep their shared memory in /dev/shm. The local backend does not.
        limit("dev_shm_free", "free in /dev/shm", dev_shm),
        limit("memory", "memory", memory_limit()),
        limit("address_space", "address space", getrlimit(Resource::As).current),
        // This also bounds the size of the shared-memory file.
        limit("file_size", "file size", getrlimit(Resource::Fsize).current),
        limit("locked_memory", "locked memory", getrlimit(Resource::Memlock).current),
        limit("open_files", "open files", getrlimit(Resource::Nofile).current),
    ]
}

/// The control group's limit on memory, which shared memory counts against too.
fn memory_limit() -> Option<u64> {
    let read = |path| fs::read_to_string(path).ok()?.trim().parse::<u64>().ok();
    let bytes = read("/sys/fs/cgroup/memory.max")
        .or_else(|| read("/sys/fs/cgroup/memory/memory.limit_in_bytes"))?;
    // Version 1 of control groups writes "no limit" as a number near 2^63.
    if bytes < 1 << 62 { Some(bytes) } else { None }
}

impl System {
    pub fn inspect() -> Self {
        Self {
            host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
            cores: std::thread::available_parallelism().map_or(1, Into::into),
            vector_instructions: comm_core::kernel::Isa::best().to_string(),
            limits: limits(),
            ..Self::default()
        }
    }

    /// Adds the network interfaces. Call it after `init`, which waits for a new link to come up.
    pub fn inspect_network(&mut self) {
        // A failure is no error here. If the job needs an interface, `init` has named the cause.
        let all = if_addrs::get_if_addrs().unwrap_or_default();
        let up = all.iter().filter(|interface| interface.is_oper_up());
        self.interfaces = up.map(|interface| (interface.name.clone(), interface.ip())).collect();
    }

    /// Adds the job's MPI, or else any MPI that can be loaded, and the job's UCX. Call it after
    /// `init`, since a process can load only one MPI and `init` must be free to choose.
    #[cfg(any(feature = "mpi", feature = "mpi-dynamic"))]
    pub fn inspect_mpi(&mut self) {
        use comm_mpi::Family::{Mpich, OpenMpi};

        match comm_mpi::load(comm_mpi::Wanted { families: &[Mpich, OpenMpi], program: None }) {
            Ok(library) => {
                self.mpi_version = Some(library.version);
                self.mpi_path = Some(library.path);
            }
            Err(why) => self.mpi_reason = Some(why),
        }
        self.ucx = comm_ucx::loaded().map(ToString::to_string);
    }

    /// Adds NCCL, the driver and the GPUs. This opens every GPU, so only one rank should call it,
    /// after all ranks have opened their own.
    #[cfg(feature = "nccl")]
    pub fn inspect_gpus(&mut self) {
        use comm_core::gpu::{Gpu, device_count, driver_version};

        let describe = |ordinal| {
            let name = Gpu::get(ordinal).and_then(Gpu::name);
            format!("cuda:{ordinal}: {}", name.unwrap_or_else(|error| error.to_string()))
        };
        // A missing NCCL or driver is no error here. The report shows it as not loaded.
        self.nccl_version = comm_nccl::version()
            .ok()
            .map(|(major, minor, patch)| format!("{major}.{minor}.{patch}"));
        self.driver_version =
            driver_version().ok().map(|(major, minor)| format!("for CUDA {major}.{minor}"));
        self.gpus = (0..device_count().unwrap_or(0)).map(describe).collect();
    }
}
