//! The suite on 1 to 5 ranks, on every path that data can take.
//!
//! The `long/` cases are sampled, with a shard for each path; small chunks cross the same boundaries
//! cheaply. With `COMM_TEST_FULL=1`, as in scripts/conformance, every path runs every case.

use std::time::Duration;

use comm_tests::job::{Job, Launcher};

/// A way to run some ranks.
#[derive(Clone, Copy, Debug)]
pub enum Path {
    Threads(usize),
    Processes(usize),
    /// MPI, with shared memory between the ranks.
    #[cfg(feature = "mpi")]
    Mpi(usize),
    /// MPI for everything.
    #[cfg(feature = "mpi")]
    MpiAlone(usize),
    /// MPI between machines, given as each rank's machine.
    #[cfg(feature = "mpi")]
    Machines(&'static str),
}

impl Path {
    fn ranks(self) -> usize {
        match self {
            Self::Threads(ranks) | Self::Processes(ranks) => ranks,
            #[cfg(feature = "mpi")]
            Self::Mpi(ranks) | Self::MpiAlone(ranks) => ranks,
            #[cfg(feature = "mpi")]
            Self::Machines(machines) => machines.split(',').count(),
        }
    }

    /// Runs `conformance` with `args` and perhaps a chunk limit, and checks that it passed here.
    pub fn check(self, args: &str, chunk_bytes: Option<usize>) {
        let ranks = self.ranks();
        let job = |launcher| Job::new(launcher, ranks, env!("CARGO_BIN_EXE_conformance"));
        let (backend, job) = match self {
            Self::Threads(_) => {
                ("local", job(Launcher::Alone).args([format!("--threads={ranks}")]))
            }
            Self::Processes(_) => ("local", job(Launcher::Commctl)),
            #[cfg(feature = "mpi")]
            Self::Mpi(_) => ("mpi", job(Launcher::mpi())),
            #[cfg(feature = "mpi")]
            Self::MpiAlone(_) => ("mpi", job(Launcher::mpi()).env("COMM_MPI_SHM", "0")),
            #[cfg(feature = "mpi")]
            Self::Machines(list) => ("mpi", job(Launcher::mpi()).env("COMM_MPI_MACHINES", list)),
        };
        job.args(args.split_whitespace())
            .env("COMM_BACKEND", backend)
            .env("COMM_TIMEOUT", "120")
            .env("COMM_CHUNK_BYTES", chunk_bytes.map(|bytes| bytes.to_string()).unwrap_or_default())
            .limit(Duration::from_secs(if is_full() { 3600 } else { 900 }))
            .run()
            .assert_success()
            .assert_prints(&format!("{ranks} ranks on {backend}"))
            .assert_prints(" 0 failed");
    }

    fn conforms(self) {
        if is_full() {
            self.check("", None);
            return self.check("", Some(64));
        }
        self.check("--exclude=long/ --exclude=length/*started --exclude=length/*dropped", None);
        // Small chunks send the grid's short buffers through the algorithms for long ones.
        let reductions = "grid/all_reduce/*blocking grid/reduce_scatter_base/*blocking";
        self.check(&format!("length/*blocking {reductions}"), Some(128));
        let shard = format!("{self:?}").bytes().map(usize::from).sum::<usize>() % 64;
        self.check(&format!("long/ --shard={shard}/64"), None);
    }
}

pub fn is_full() -> bool {
    std::env::var_os("COMM_TEST_FULL").is_some_and(|value| value == "1")
}

#[test]
fn threads() {
    (1..=5).map(Path::Threads).for_each(Path::conforms);
}

#[test]
fn processes() {
    (1..=5).map(Path::Processes).for_each(Path::conforms);
}
#[cfg(feature = "mpi")]
#[test]
fn mpi_with_shared_memory() {
    (1..=5).map(Path::Mpi).for_each(Path::conforms);
}

#[cfg(feature = "mpi")]
#[test]
fn mpi_alone() {
    (1..=5).map(Path::MpiAlone).for_each(Path::conforms);
}

/// Even, uneven, and with ranks dealt to the machines in turn.
#[cfg(feature = "mpi")]
pub const LAYOUTS: [Path; 3] =
    [Path::Machines("0,0,1,1"), Path::Machines("0,0,0,1"), Path::Machines("0,1,2,0,1")];

#[cfg(feature = "mpi")]
#[test]
fn mpi_on_several_machines() {
    LAYOUTS.into_iter().for_each(Path::conforms);
}

#[test]
#[ignore = "needs 14 GiB of memory: run scripts/conformance --huge"]
fn past_2_to_the_31() {
    Path::Processes(2).check("--huge huge/", None);
    #[cfg(feature = "mpi")]
    Path::MpiAlone(2).check("--huge huge/", None);
}
