//! Finds the launcher that started this process, and this rank's place in its job.
//!
//! `kind` lists each launcher's variables. If the variables of several launchers are present,
//! `nesting` picks the launcher that counts. That launcher's variables give the rank's `place` and
//! the `endpoint` where the ranks meet. If anything shows that there are several ranks, the process
//! joins their job, fails or warns. It never silently becomes a world of one. `machines` reads the
//! same variables for `commctl run`.

mod ancestry;
mod endpoint;
mod environment;
mod inheritance;
mod kind;
mod machines;
#[cfg(has_mpi)]
mod mpi;
mod nesting;
mod place;
mod slurm;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use comm_core::{Error, Result};

use crate::Config;
use crate::rendezvous::{Claim, Host};
pub(crate) use endpoint::Endpoint;
pub use endpoint::command_fingerprint;
use environment::Environment;
pub(crate) use inheritance::{ParentRank, mark_this_process};
pub(crate) use kind::{Kind, MpiProtocol};
pub use machines::Machines;
#[cfg(has_mpi)]
use mpi::ask_mpi;
#[cfg(has_mpi)]
pub(crate) use mpi::load_mpi;
use nesting::Nesting;
pub(crate) use place::MAX_RANKS;
use place::{AskMpi, Place};

const PTY_HINT: &str = "in a shell from `srun --pty`, only this task runs the program; start it \
                        there with `srun --overlap` or `commctl run`";

const FIRST_HOST_HINT: &str = "the first task on that host, which is usually rank 0, listens there";

/// What started this process, according to its environment. It is public only for `commctl`.
#[derive(Clone, Debug)]
pub struct Launcher {
    /// The launcher's name, for people to read; `"none"` for a process started by itself.
    pub name: &'static str,
    /// This process's rank, and the size of the job.
    pub place: Place,
    /// The names and values of the variables that were read.
    pub variables: BTreeMap<&'static str, String>,
    /// What looks unintended about the launch, such as a batch job that never called `srun`.
    pub warning: Option<String>,
    /// Identifies the job. It is the same on every rank and, as far as the launcher allows,
    /// different for every job.
    pub(crate) job: u64,
    /// The rank that listens, if the endpoint is a server.
    host: Host,
    /// How the launcher tells MPI about the job, or `None` if it does not.
    pub(crate) mpi: Option<MpiProtocol>,
    /// The launcher that MPI would talk to. Usually this is the launcher that `name` describes. If
    /// a wrapper script has copied an outer launcher's rank into `RANK`, this is the outer
    /// launcher.
    pub(crate) origin: Kind,
    /// How the ranks can meet without MPI, or why they cannot.
    pub(crate) endpoint: Result<Endpoint>,
    /// A likely cause, to add to a timeout at the endpoint.
    pub(crate) hint: Option<String>,
    /// The rank that started this process, if this process has inherited that rank's variables.
    pub(crate) parent: Option<ParentRank>,
}

impl Launcher {
    /// Reads the innermost launcher's variables. Usually this opens no connection and waits for
    /// nobody. But if the launcher does not give the job's size, this starts MPI to ask for the
    /// size, under the deadline of `config`.
    ///
    /// # Errors
    /// `Launch`, naming the variable, if one is malformed or missing.
    pub fn detect(config: &Config) -> Result<Self> {
        let env = Environment::of_this_process();
        if Kind::present(&env).is_empty() {
            return Ok(Self::alone(&env));
        }
        let ancestors = ancestry::ancestors();
        let nesting = Nesting::new(&env, &ancestors);
        let parent = ParentRank::find(&env, &ancestors);
        let kind = nesting.innermost().unwrap_or(Kind::None);
        // This rank is only for the text of errors. `read` parses and checks the real one.
        let rank = env.number(kind.names().rank).unwrap_or(0);
        // Each rank gets only one connection to its MPI launcher. If an ancestor holds that
        // connection, this process must not start MPI.
        let ask_mpi = || match parent {
            Some(parent) if parent.has_mpi => Err(Error::launch(parent.describe(rank))),
            _ => ask_mpi(kind, rank, &config.settings()?),
        };
        Ok(Self { parent, ..Self::read(&nesting, &ask_mpi)? })
    }

    /// The job, rank and size that this process presents when it meets the other ranks.
    pub(crate) fn claim(&self) -> Claim {
        Claim { job: self.job, rank: self.place.rank, size: self.place.size, host: self.host }
    }

    /// Works out the launcher and this rank's place from the variables in `nesting`. Then finds the
    /// job's id and endpoint, and prepares a warning and a timeout hint for likely mistakes.
    fn read(nesting: &Nesting<'_>, ask_mpi: AskMpi<'_>) -> Result<Self> {
        let env = nesting.env;
        let Some(kind) = nesting.innermost() else { return Ok(Self::alone(env)) };
        let place = Place::read(kind, env, ask_mpi)?;
        let Place { rank, size, .. } = place;

        // A wrapper script may have copied an outer launcher's rank into `RANK`, as in
        // `RANK=$SLURM_PROCID`. The outer launcher is then the one that MPI can talk to.
        let copied_from =
            if kind == Kind::Variables { nesting.source_of_copied_rank(rank, size) } else { None };
        let origin = copied_from.unwrap_or(kind);
        // A less common launcher may come with a different MPI than the one this program uses. So
        // MPI is not tried if the rank was copied from such a launcher.
        let mpi =
            if copied_from.is_some_and(Kind::is_minor) { None } else { origin.mpi_protocol(env) };

        let job = endpoint::job_id_or_command(nesting, kind, size);
        let mut endpoint = Endpoint::find(nesting, kind, &place, job);
        // If the wrapper script's variables give no endpoint, use the outer launcher's endpoint.
        if endpoint.is_err()
            && let Some(outer) = copied_from
            && !outer.is_minor()
        {
            endpoint = Endpoint::find(nesting, outer, &Place::read(outer, env, ask_mpi)?, job);
        }
        let host = endpoint::host(env, origin, rank);
        let is_in_shared_memory = matches!(endpoint, Ok(Endpoint::SharedMemory(_)));

        // Under `srun --pty` only the first task has the terminal, so the others never run what is
        // typed there.
        let is_pty = origin == Kind::Srun && env.has("SLURM_PTY_PORT") && rank == 0 && size > 1;
        let warning = launch_warning(nesting, kind, size, is_pty)?;
        // The hint is shown only if the ranks then time out while they meet.
        let hint = if is_pty {
            Some(PTY_HINT.into())
        } else if is_in_shared_memory {
            Some(endpoint::shared_memory_hint(nesting, kind))
        } else if host == Host::Other {
            Some(FIRST_HOST_HINT.into())
        } else {
            None
        };

        let used = variables_read(env, kind, origin, is_in_shared_memory);
        Ok(Self {
            name: kind.name(),
            place,
            variables: env.values(&used),
            warning,
            job,
            host,
            mpi,
            origin,
            endpoint,
            hint,
            parent: None,
        })
    }

    /// The result for a process that no launcher has started. It warns if variables suggest that
    /// the user meant to start several ranks.
    fn alone(env: &Environment) -> Self {
        let several = |name| env.number(name).filter(|&count| count > 1);
        let batch = several("SLURM_NTASKS").map(|tasks| {
            format!(
                "SLURM allocated {tasks} tasks, but this process was not started by srun, so it \
                 is a world of one; start it with `srun PROGRAM`"
            )
        });
        let local = several("LOCAL_WORLD_SIZE").map(|ranks| {
            format!(
                "LOCAL_WORLD_SIZE is {ranks}, but with no RANK or WORLD_SIZE this is a world of one"
            )
        });
        Self {
            name: Kind::None.name(),
            place: Place { rank: 0, size: 1, local_rank: Some(0), local_size: Some(1) },
            variables: env.values(&["SLURM_NTASKS"]),
            warning: batch.or(local).or_else(|| unused_pod_ranks(env)),
            job: 0,
            host: Host::Rank(0),
            mpi: None,
            origin: Kind::None,
            endpoint: Ok(Endpoint::alone()),
            hint: None,
            parent: None,
        }
    }
}

/// The names of the variables that have decided this rank's place and endpoint, to show the user.
fn variables_read(
    env: &Environment,
    kind: Kind,
    origin: Kind,
    is_in_shared_memory: bool,
) -> Vec<&'static str> {
    let names = kind.names();
    let mut used = vec![names.rank, names.size, names.local_rank, names.local_size, "COMM_JOB_ID"];
    used.extend(names.job);
    if !is_in_shared_memory {
        used.extend(endpoint::master_variables(kind, env));
        if origin == Kind::Srun {
            used.push("SLURM_STEP_NODELIST");
        }
    }
    used
}

/// The warning to print at once, if the launch is probably not what the user meant. `is_pty` is
/// true in the first of several tasks of `srun --pty`.
fn launch_warning(
    nesting: &Nesting<'_>,
    kind: Kind,
    size: usize,
    is_pty: bool,
) -> Result<Option<String>> {
    if size == 1 {
        warning_for_world_of_one(nesting, kind)
    } else if kind == Kind::Kubeflow {
        Ok(unused_pod_ranks(nesting.env))
    } else if is_pty && nesting.depth(Kind::Srun) > 0 {
        // Another process, such as a shell, stands between srun and this one.
        Ok(Some(PTY_HINT.into()))
    } else {
        Ok(None)
    }
}

/// The warning for a world of one from the launcher `kind`, if the user may have meant a larger
/// one.
fn warning_for_world_of_one(nesting: &Nesting<'_>, kind: Kind) -> Result<Option<String>> {
    if kind.gives_size() {
        return nesting.check_world_of_one(kind);
    }
    Ok(Some(format!(
        "MPI counts one rank under {}, so this is a world of one; if more were started, that \
         launcher is another MPI's",
        kind.describe(nesting.env)
    )))
}

/// Returns a warning if Kubeflow asks for several ranks in each pod. It expects the pod's command
/// to be a launcher that starts them, but here the command is the program itself.
fn unused_pod_ranks(env: &Environment) -> Option<String> {
    let ranks = env.number("PET_NPROC_PER_NODE").filter(|&ranks| ranks > 1)?;
    Some(format!(
        "PET_NPROC_PER_NODE is {ranks}, but this process is its pod's only rank; start it with \
         `commctl run`"
    ))
}

/// Stands in for `mpi::ask_mpi` in a program that is built without MPI. It always fails.
#[cfg(not(has_mpi))]
fn ask_mpi(kind: Kind, _rank: usize, _: &comm_core::base::Settings) -> Result<place::MpiAnswer> {
    crate::os::require_processes(format_args!("{} may have started several ranks", kind.name()))?;
    let cause = "only MPI can tell the size of this job, and this program was built without it; \
                 turn on the `mpi-dynamic` or `mpi` feature, or set RANK, WORLD_SIZE, MASTER_ADDR \
                 and MASTER_PORT";
    Err(Error::launch(cause))
}
