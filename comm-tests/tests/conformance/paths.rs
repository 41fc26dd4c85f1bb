//! The suite on 1 to 5 ranks, on every path that data can take.
//!
//! The `long/` cases are sampled, with a shard for each setup and seed; small chunks cross the same
//! boundaries cheaply. With `COMM_TEST_FULL=1`, as in scripts/conformance, every case runs.

use std::time::Duration;

use comm_tests::harness::path::Path;
use comm_tests::harness::{HAS_MPI, is_full, shard_argument};

/// Some ranks on a path.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    path: Path,
    ranks: usize,
    /// Each rank's machine, if there are several.
    machines: Option<&'static str>,
}

/// Machines that are even, uneven, and dealt their ranks in turn.
pub const LAYOUTS: [Setup; 3] = [
    Setup { path: Path::Mpi, ranks: 4, machines: Some("0,0,1,1") },
    Setup { path: Path::Mpi, ranks: 4, machines: Some("0,0,0,1") },
    Setup { path: Path::Mpi, ranks: 5, machines: Some("0,1,2,0,1") },
];

impl Setup {
    pub fn new(path: Path, ranks: usize) -> Self {
        Self { path, ranks, machines: None }
    }

    /// Runs `conformance` with `args` and perhaps a chunk limit, and checks that it passed here.
    pub fn check(self, args: &str, chunk_bytes: Option<usize>) {
        let Self { path, ranks, machines } = self;
        let mut job = path.job(ranks, env!("CARGO_BIN_EXE_conformance"));
        if let Some(machines) = machines {
            job = job.env("COMM_MPI_MACHINES", machines);
        }
        job.args((path == Path::Threads).then(|| format!("--threads={ranks}")))
            .args(args.split_whitespace())
            .env("COMM_CHUNK_BYTES", chunk_bytes.map(|bytes| bytes.to_string()).unwrap_or_default())
            .env("COMM_TIMEOUT", "120")
            .limit(Duration::from_secs(if is_full() { 3600 } else { 900 }))
            .run()
            .assert_success()
            .assert_prints(&format!("{ranks} ranks on {}", path.backend()))
            .assert_prints(" 0 failed");
    }

    /// The argument that keeps one in `count` of the cases.
    fn shard(self, count: u64) -> String {
        shard_argument(&format!("{self:?}"), count)
    }

    fn conforms(self) {
        if is_full() {
            self.check("", None);
            self.shares();
            return self.check("", Some(64));
        }
        self.check("--exclude=long/ --exclude=length/*started --exclude=length/*dropped", None);
        // On one machine, MPI runs the local backend's engine, so it need not try it all again.
        if (self.path, self.machines) == (Path::Mpi, None) {
            return self.check("length/*blocking --buffers=mixed", Some(128));
        }
        // Small chunks send the grid's short buffers through the algorithms for long ones.
        let reductions = "grid/all_reduce/*blocking grid/reduce_scatter_base/*blocking";
        self.check(&format!("length/*blocking {reductions}"), Some(128));
        self.check(&format!("long/ {}", self.shard(64)), None);
        self.shares();
    }

    /// Only between the processes of one machine does `alloc` change how data moves.
    fn shares(self) {
        if self.machines.is_some() {
            self.check("length/all_reduce/*blocking --buffers=shared", Some(128));
        }
        if (self.path, self.machines) != (Path::Local, None) || self.ranks == 1 {
            return;
        }
        let sample = "length/*blocking refuse/ forms/ /messages/ grid/*/f32/ grid/*/bf16/*blocking";
        let both = ["shared", "mixed"];
        for buffers in if is_full() { &both[..] } else { &both[self.ranks / 4..][..1] } {
            let cases = if is_full() { "" } else { sample };
            self.check(&format!("{cases} --buffers={buffers}"), Some(128));
            let shard = self.shard(if is_full() { 1 } else { 128 });
            self.check(&format!("long/ /overlap/ {shard} --buffers={buffers}"), None);
        }
    }
}

/// One setup for each backend. These are the everyday run's share of this file.
mod on_3_ranks {
    use super::*;

    #[test]
    fn threads() {
        Setup::new(Path::Threads, 3).conforms();
    }

    #[test]
    fn processes() {
        Setup::new(Path::Local, 3).conforms();
    }

    #[test]
    #[cfg_attr(not(feature = "mpi"), ignore = "needs an MPI launcher")]
    fn mpi_alone() {
        Setup::new(Path::MpiAlone, 3).conforms();
    }

    #[test]
    #[cfg_attr(not(feature = "mpi"), ignore = "needs UCX")]
    fn ucx() {
        Setup { path: Path::UcxMachines, ranks: 3, machines: Some("0,1,2") }.conforms();
    }
}

fn conforms_on_other_sizes(path: Path) {
    for ranks in [1, 2, 4, 5] {
        Setup::new(path, ranks).conforms();
    }
}

#[test]
fn threads() {
    conforms_on_other_sizes(Path::Threads);
}

/// Past the sizes at which a group gets a tree, and narrow channels.
#[test]
fn many_ranks_on_one_machine() {
    let sample = "refuse/*blocking grid/*/f32/*blocking /messages/";
    let ten = Setup::new(Path::Local, 10);
    ten.check(&format!("{sample} {} --buffers=mixed", ten.shard(6)), Some(128));
    Setup::new(Path::Threads, 34)
        .check("grid/all_reduce/f32/sum/*blocking grid/all_to_all/u8/", None);
}

#[test]
fn processes() {
    conforms_on_other_sizes(Path::Local);
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs an MPI launcher")]
fn mpi_with_shared_memory() {
    Setup::new(Path::Mpi, 3).conforms();
    conforms_on_other_sizes(Path::Mpi);
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs an MPI launcher")]
fn mpi_alone() {
    conforms_on_other_sizes(Path::MpiAlone);
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs an MPI launcher")]
fn mpi_on_several_machines() {
    LAYOUTS.into_iter().for_each(Setup::conforms);
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs UCX")]
fn ucx_on_several_machines() {
    Setup { path: Path::UcxMachines, ranks: 4, machines: Some("0,0,1,1") }.conforms();
}

/// What a loaded MPI changes is the table of functions, so it need not try every size again.
#[cfg(all(feature = "mpi-dynamic", not(feature = "mpi")))]
mod loaded {
    use super::*;

    #[test]
    #[ignore = "needs an MPI launcher"]
    fn alone() {
        Setup::new(Path::MpiAlone, 3).conforms();
    }

    #[test]
    #[ignore = "needs an MPI launcher"]
    fn on_two_machines() {
        LAYOUTS[0].conforms();
    }
}

#[test]
#[ignore = "needs 14 GiB of memory: run scripts/conformance --huge"]
fn past_2_to_the_31() {
    Setup::new(Path::Local, 2).check("--huge huge/", None);
    if HAS_MPI {
        Setup::new(Path::MpiAlone, 2).check("--huge huge/", None);
    }
}
