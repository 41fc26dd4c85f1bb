//! The machines that a scheduler has given a job, for a `commctl run` that it has started on each.

use comm_core::Result;

use super::environment::Environment;
use super::inheritance::ParentRank;
use super::kind::Kind;
use super::nesting::Nesting;
use super::place::from_variables;
use super::{ancestry, endpoint, slurm};

/// The copies of this process that a scheduler has started, usually one on each machine. This is
/// public only for `commctl`.
#[derive(Clone, Debug)]
pub struct Machines {
    /// How many copies of this process the scheduler has started.
    pub count: usize,
    /// How many machines they are on.
    pub nodes: usize,
    /// Which copy this is, as the scheduler counts.
    pub index: usize,
    /// The host of copy 0, if the variables give it.
    pub host: Option<String>,
    /// Which copy this is, in a numbering that gives 0 to the copy on `host`. It differs from
    /// `index` only if SLURM's order of tasks is not its order of hosts.
    pub index_from_host: usize,
    /// A port for the job at that host.
    pub port: Option<u16>,
    /// The scheduler's id for the job. It is the same for all jobs of a scheduler that has none.
    pub job: u64,
}

impl Machines {
    /// Returns `None` unless srun or Kubeflow has started this process, with no other launcher and
    /// no rank in between.
    ///
    /// # Errors
    /// `Launch`, naming the variable, if one is malformed or missing.
    pub fn detect() -> Result<Option<Self>> {
        let env = Environment::of_this_process();
        let ancestors = ancestry::ancestors();
        let mut nesting = Nesting::new(&env, &ancestors);
        // A real launcher that sets `RANK` also sets `GROUP_RANK`. Without `GROUP_RANK`, `RANK` was
        // copied by a script or is the index of a pod, so it does not show a launcher.
        let is_launcher = |kind: &Kind| kind.names().rank != "RANK" || env.has("GROUP_RANK");
        nesting.present.retain(is_launcher);
        let kind = match nesting.innermost() {
            // In a shell from `srun --pty`, the other tasks do not run this command.
            Some(Kind::Srun) if !env.has("SLURM_PTY_PORT") => Kind::Srun,
            Some(Kind::Kubeflow) => Kind::Kubeflow,
            _ => return Ok(None),
        };
        // A rank has started this process, so the scheduler's variables describe that rank.
        if ParentRank::find(&env, &ancestors).is_some() {
            return Ok(None);
        }
        Self::read(kind, &env).map(Some)
    }

    /// Reads the variables of the scheduler `kind`, which is srun or Kubeflow.
    fn read(kind: Kind, env: &Environment) -> Result<Self> {
        let (index, count) = from_variables(kind, env)?;
        let job = env.fingerprint(kind.names().job.iter().copied());
        let mut machines = Self {
            count,
            nodes: count,
            index,
            host: endpoint::master_host(kind, env)?,
            index_from_host: index,
            port: endpoint::master_port(kind, env, job)?,
            job,
        };
        if kind == Kind::Srun {
            machines.nodes = env.parse("SLURM_STEP_NUM_NODES", "a whole number")?.unwrap_or(count);
            // With no `MASTER_ADDR`, `host` is the first in the step's list of hosts. If each
            // machine has one copy, a copy's position in that list is its index from `host`.
            if machines.nodes == count && !env.has("MASTER_ADDR") {
                machines.index_from_host = position_in_step(env)?.unwrap_or(index);
            }
        }
        Ok(machines)
    }
}

/// This node's index in the step's list of hosts. In a heterogeneous job, that index can differ
/// from `SLURM_NODEID`.
fn position_in_step(env: &Environment) -> Result<Option<usize>> {
    match (env.get("SLURM_STEP_NODELIST"), env.get("SLURMD_NODENAME")) {
        (Some(list), Some(node)) => {
            slurm::position(list, node).map_err(|why| env.invalid("SLURM_STEP_NODELIST", why))
        }
        _ => Ok(None),
    }
}
