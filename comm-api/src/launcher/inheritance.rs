//! Notices a process that has inherited its launcher's variables from a rank that is still running.
//!
//! A rank that has joined its job holds a [mark](os::set_mark) whose name is a hash of the rank's
//! variables. `init` looks for such a mark on the ancestors of its process. A wrapper script has
//! the same variables but never calls `init`, so it has no mark.

use comm_core::base::mix;

use super::ancestry::{self, Ancestor};
use super::environment::Environment;
use super::kind::Kind;
use crate::os;

/// An ancestor that has called `init` with this process's variables.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ParentRank {
    pub pid: u32,
    /// True if the ancestor has the same rank in the same job.
    pub has_rank: bool,
    /// True if the ancestor holds this rank's connection to the MPI launcher. A rank gets only one
    /// such connection.
    pub has_mpi: bool,
}

impl ParentRank {
    /// Returns the nearest ancestor that has marked itself as a rank (see `mark_this_process`) with
    /// this process's variables.
    pub(super) fn find(env: &Environment, ancestors: &[Ancestor]) -> Option<Self> {
        let names = MarkNames::of(env, ancestors);
        for &Ancestor { pid, .. } in ancestors {
            for mark in os::marks_of(pid) {
                let has_rank = mark.contains(&names.rank);
                let has_mpi = mark.contains(&names.mpi);
                if has_rank || has_mpi {
                    return Some(Self { pid, has_rank, has_mpi });
                }
            }
        }
        None
    }

    /// The error text for this process, which has inherited the variables of `rank`.
    pub fn describe(self, rank: impl std::fmt::Display) -> String {
        format!(
            "process {} has called `init` as rank {rank}, and this one, which it started, has \
             inherited its variables; start it through `commctl run`, or without them",
            self.pid
        )
    }
}

/// Marks this process as a rank, so that a program that it starts can tell that its own variables
/// are inherited.
pub(crate) fn mark_this_process(uses_mpi: bool) {
    if uses_mpi {
        // An MPI launcher kills all ranks as soon as one has died. Delay this rank's death by a
        // signal, so that the other ranks have time to report first.
        comm_core::process::linger_on_signals();
    }
    // The variables are read again, since MPI may have added some.
    let env = Environment::of_this_process();
    if !Kind::present(&env).is_empty() {
        let MarkNames { rank, mpi } = MarkNames::of(&env, &ancestry::ancestors());
        let name = if uses_mpi { format!("{rank} {mpi}") } else { rank };
        // If the mark cannot be made, a child that calls `init` still fails, only later.
        os::set_mark(&name);
    }
}

/// The two words that may appear in the name of a rank's [mark](os::set_mark).
struct MarkNames {
    /// Identifies this rank of this job.
    rank: String,
    /// Identifies this rank's connection to an MPI launcher.
    mpi: String,
}

impl MarkNames {
    /// Hashes the variables of the MPI launchers for `mpi`, and those of all launchers for `rank`.
    /// A child that has inherited the variables unchanged gets the same names as its parent.
    fn of(env: &Environment, ancestors: &[Ancestor]) -> Self {
        let fingerprint = |kind: Kind| env.fingerprint(kind.names().identifying());
        // Hydra gives a job no id, so the process id of its proxy stands in for one.
        let mut mpi = ancestry::hydra_proxy(ancestors).map_or(0, |proxy| proxy.pid.into());
        for kind in Kind::present(env) {
            if !kind.is_torch_style() {
                mpi = mix(mpi, fingerprint(kind));
            }
        }
        // A torch-style launcher may start many ranks inside one MPI rank, so `rank` adds the
        // variables that tell those apart. `Torchrun` covers plain `RANK` and `WORLD_SIZE` too.
        let mut rank = mix(mpi, fingerprint(Kind::Torchrun));
        rank = mix(rank, fingerprint(Kind::Kubeflow));
        rank = mix(rank, env.fingerprint(["COMM_JOB_ID", "MASTER_ADDR", "MASTER_PORT"]));
        Self { rank: format!("rank-of-comm-{rank:016x}"), mpi: format!("mpi-of-comm-{mpi:016x}") }
    }
}
