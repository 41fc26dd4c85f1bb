//! Notices a process that has inherited its launcher's variables from a rank that is still running.
//!
//! A rank that has joined holds an empty memory file, named after its variables, and `init` looks for
//! that name among its ancestors' descriptors. The file closes at `exec` and at exit, and a wrapper
//! script never has one.

use std::fs;
use std::os::fd::OwnedFd;
use std::sync::OnceLock;

use comm_core::base::mix;
use rustix::fs::{MemfdFlags, memfd_create};

use super::ancestry::{self, Ancestor};
use super::{Environment, Kind};

/// An ancestor that has called `init` with this process's variables.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ParentRank {
    pub pid: u32,
    /// Whether it has the same rank in the same job.
    pub has_rank: bool,
    /// Whether it has the connection to the MPI launcher, of which a rank gets only one.
    pub has_mpi: bool,
}

impl ParentRank {
    pub(super) fn find(env: &Environment, ancestors: &[Ancestor]) -> Option<Self> {
        let [rank, mpi] = keys(env, ancestors);
        ancestors.iter().find_map(|&Ancestor { pid, .. }| {
            fs::read_dir(format!("/proc/{pid}/fd")).ok()?.find_map(|entry| {
                let target = fs::read_link(entry.ok()?.path()).ok()?;
                let name = target.to_str()?.strip_prefix("/memfd:")?;
                let (has_rank, has_mpi) = (name.contains(&rank), name.contains(&mpi));
                (has_rank || has_mpi).then_some(Self { pid, has_rank, has_mpi })
            })
        })
    }

    /// Says what has happened to a process that would be `rank`.
    pub fn describe(self, rank: impl std::fmt::Display) -> String {
        format!(
            "process {} has called `init` as rank {rank}, and this one, which it started, has \
             inherited its variables; start it through `commctl run`, or without them",
            self.pid
        )
    }
}

/// Notes that this process has become a rank, so that the programs that it starts can find it.
pub(crate) fn mark_this_process(uses_mpi: bool) {
    static MARK: OnceLock<Option<OwnedFd>> = OnceLock::new();
    if uses_mpi {
        comm_core::process::linger_on_signals();
    }
    // Read afresh, since MPI may have added variables.
    let env = Environment::of_this_process();
    if !Kind::present(&env).is_empty() {
        let [rank, mpi] = keys(&env, &ancestry::ancestors());
        let name = if uses_mpi { format!("{rank} {mpi}") } else { rank };
        // Without it, such a program only takes longer to fail.
        MARK.get_or_init(|| memfd_create(name, MemfdFlags::CLOEXEC).ok());
    }
}

/// Names for this rank in its job, and for its connection to an MPI launcher.
fn keys(env: &Environment, ancestors: &[Ancestor]) -> [String; 2] {
    let of = |kind: Kind| env.fingerprint(kind.names().identifying());
    let proxy = ancestry::hydra_proxy(ancestors).map_or(0, |proxy| proxy.pid.into());
    let mpi =
        Kind::present(env).into_iter().filter(|kind| !kind.sets_rank()).map(of).fold(proxy, mix);
    let job = ["COMM_JOB_ID", "MASTER_ADDR", "MASTER_PORT"];
    let rank =
        [of(Kind::Torchrun), of(Kind::Kubeflow), env.fingerprint(job)].into_iter().fold(mpi, mix);
    [format!("rank-of-comm-{rank:016x}"), format!("mpi-of-comm-{mpi:016x}")]
}
