//! What this machine and this build offer, whatever the job.

use std::fs;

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
    /// Each limit's key in JSON, its name in text, and its value: in bytes, but for `open_files`.
    /// `None` is no limit, or none that can be read.
    pub limits: [(&'static str, &'static str, Option<u64>); 6],
}

impl System {
    pub fn inspect() -> Self {
        let memory = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"]
            .iter()
            .find_map(|path| fs::read_to_string(path).ok()?.trim().parse::<u64>().ok());
        let dev_shm = rustix::fs::statvfs("/dev/shm").ok().map(|fs| fs.f_bavail * fs.f_frsize);
        Self {
            host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
            cores: std::thread::available_parallelism().map_or(1, Into::into),
            vector_instructions: comm_core::kernel::Isa::best().to_string(),
            limits: [
                // MPI and NCCL keep their shared memory there. The local backend does not.
                ("dev_shm_free", "free in /dev/shm", dev_shm),
                // The control group's, which shared memory counts against. The first version of
                // control groups writes "no limit" as a number near 2^63.
                ("memory", "memory", memory.filter(|&bytes| bytes < 1 << 62)),
                ("address_space", "address space", getrlimit(Resource::As).current),
                // It bounds the size of a shared-memory segment too.
                ("file_size", "file size", getrlimit(Resource::Fsize).current),
                ("locked_memory", "locked memory", getrlimit(Resource::Memlock).current),
                ("open_files", "open files", getrlimit(Resource::Nofile).current),
            ],
            ..Self::default()
        }
    }

    /// The job's MPI, or else any, and its UCX. It is for after `init`, which must be free to choose.
    #[cfg(any(feature = "mpi", feature = "mpi-dynamic"))]
    pub fn inspect_mpi(&mut self) {
        use comm_mpi::Family::{Mpich, OpenMpi};

        match comm_mpi::load(comm_mpi::Wanted { families: &[Mpich, OpenMpi], program: None }) {
            Ok(it) => (self.mpi_version, self.mpi_path) = (Some(it.version), Some(it.path)),
            Err(why) => self.mpi_reason = Some(why),
        }
        self.ucx = comm_ucx::loaded().map(ToString::to_string);
    }

    /// It opens every GPU, so it is for one rank to call, after all have opened their own.
    #[cfg(feature = "nccl")]
    pub fn inspect_gpus(&mut self) {
        use comm_core::gpu::{Gpu, device_count, driver_version};

        let describe = |ordinal| {
            let name = Gpu::get(ordinal).and_then(Gpu::name);
            format!("cuda:{ordinal}: {}", name.unwrap_or_else(|error| error.to_string()))
        };
        self.nccl_version = comm_nccl::version().ok().map(|(a, b, c)| format!("{a}.{b}.{c}"));
        self.driver_version = driver_version().ok().map(|(a, b)| format!("for CUDA {a}.{b}"));
        self.gpus = (0..device_count().unwrap_or(0)).map(describe).collect();
    }
}
