//! Finds the launcher that started this process, and this rank's place in its job.

mod ancestry;
mod environment;
mod kind;
mod slurm;
#[cfg(test)]
mod tests;

use comm_core::{Error, ErrorKind, Result};

use crate::rendezvous::{Address, digest, nonce};
use ancestry::Ancestor;
pub(crate) use environment::Environment;
pub(crate) use kind::Kind;

/// The largest job. It bounds what start-up allocates for a size read from the environment.
const MAX_RANKS: usize = 1 << 17;
/// Ports that a SLURM step picks from. They lie below Linux's ephemeral range.
const SLURM_PORTS: std::ops::Range<u16> = 20000..29000;

/// What started this process, according to its environment.
///
/// ```
/// let launcher = comm_api::Launcher::detect()?;
/// println!("{}: rank {} of {}", launcher.name(), launcher.rank(), launcher.size());
/// # Ok::<(), comm_api::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Launcher {
    pub(crate) kind: Kind,
    rank: usize,
    size: usize,
    variables: Vec<(&'static str, String)>,
    warning: Option<String>,
    pub(crate) local_rank: Option<usize>,
    /// The same on every rank, and where the launcher allows, different for every job.
    pub(crate) job: u64,
    pub(crate) mpi: Option<MpiProtocol>,
    /// How the ranks can meet without MPI, or why they cannot.
    pub(crate) meeting: Result<Meeting>,
}

/// How a launcher tells an MPI library about its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MpiProtocol {
    Pmi,
    Pmix,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Meeting {
    /// All ranks are on this machine, and join the shared memory of this name.
    Machine(String),
    /// torchrun's store is at this address.
    Store(Address),
    /// Rank 0 listens at this address.
    Rendezvous(Address),
}

impl Launcher {
    /// Reads the innermost launcher's variables. It opens no connection and waits for nobody.
    ///
    /// # Errors
    /// [`ErrorKind::Launch`], naming the variable, if one is malformed or missing.
    pub fn detect() -> Result<Self> {
        let env = Environment::of_this_process();
        // Other processes' variables are read only when ours are not enough.
        let ancestors = match Kind::present(&env)[..] {
            [Kind::Hydra] | [_, _, ..] => ancestry::ancestors(),
            _ => Vec::new(),
        };
        Self::read(&env, &ancestors)
    }

    /// The launcher's name, for people to read; `"none"` for a process started by itself.
    pub fn name(&self) -> &str {
        self.kind.name()
    }

    /// This process's rank in the job.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many ranks the job has.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The names and values of the variables that were read.
    pub fn variables(&self) -> impl Iterator<Item = (&str, &str)> {
        self.variables.iter().map(|(name, value)| (*name, value.as_str()))
    }

    /// What looks unintended about the launch, such as a batch job that never called `srun`.
    pub fn warning(&self) -> Option<&str> {
        self.warning.as_deref()
    }

    fn read(env: &Environment, ancestors: &[Ancestor]) -> Result<Self> {
        let present = Kind::present(env);
        // Of launchers at the same depth the first is taken, which is the usual order.
        let Some(&kind) = present.iter().min_by_key(|&&kind| depth(kind, env, ancestors)) else {
            return Ok(Self::alone(env));
        };
        let (rank, size) = place(kind, env)?;
        let names = kind.names();
        let local_size = local_size(kind, env, size)?;
        let local_rank = env.parse::<usize>(names.local_rank, "a whole number")?;
        if local_rank.is_some_and(|local| local >= local_size.unwrap_or(size)) {
            let bound = if local_size.is_some() { names.local_size } else { names.size };
            return Err(env.invalid(names.local_rank, format!("it must be less than {bound}")));
        }

        // A wrapper script under an MPI launcher often copies its rank into RANK.
        let mpi = present.iter().find_map(|&outer| {
            let copied = kind == Kind::Variables && place(outer, env).ok() == Some((rank, size));
            mpi_protocol(outer, env).filter(|_| outer == kind || copied)
        });
        let job = fingerprint(env, names.job.iter().chain(&["COMM_JOB_ID"]));
        let named_only = kind == Kind::Commctl && !env.has("MASTER_ADDR");
        let meeting = if size == 1 || local_size == Some(size) || named_only {
            let starter = ancestors.get(depth(kind, env, ancestors));
            machine_name(kind, env, job, size, starter).map(Meeting::Machine)
        } else {
            network_meeting(kind, env, job)
        };

        let mut read = vec![names.rank, names.size, names.local_rank, names.local_size];
        read.extend(names.job.iter().chain(&["COMM_JOB_ID"]));
        if !matches!(meeting, Ok(Meeting::Machine(_))) {
            read.extend(["MASTER_ADDR", "MASTER_PORT"]);
            read.extend((kind == Kind::Srun).then_some("SLURM_STEP_NODELIST"));
        }
        let variables = values(env, &read);
        Ok(Self { kind, rank, size, variables, warning: None, local_rank, job, mpi, meeting })
    }

    fn alone(env: &Environment) -> Self {
        let tasks = env.get("SLURM_NTASKS").and_then(|tasks| tasks.parse::<usize>().ok());
        let warning = tasks.filter(|&tasks| tasks > 1).map(|tasks| {
            format!(
                "SLURM allocated {tasks} tasks, but this process was not started by srun, so it \
                 is a world of one; start it with `srun PROGRAM`"
            )
        });
        Self {
            kind: Kind::None,
            rank: 0,
            size: 1,
            variables: values(env, &["SLURM_NTASKS"]),
            warning,
            local_rank: Some(0),
            job: 0,
            mpi: None,
            meeting: Ok(Meeting::Machine(name_of_this_process())),
        }
    }
}

fn values(env: &Environment, names: &[&'static str]) -> Vec<(&'static str, String)> {
    names.iter().filter_map(|&name| Some((name, env.get(name)?.to_owned()))).collect()
}

fn fingerprint<'a>(env: &Environment, names: impl IntoIterator<Item = &'a &'a str>) -> u64 {
    digest(names.into_iter().map(|name| env.get(name).unwrap_or("").as_bytes()))
}

/// How many ancestors share this rank's variables from `kind`. The next one up set them.
fn depth(kind: Kind, env: &Environment, ancestors: &[Ancestor]) -> usize {
    let names = kind.names();
    let marks = || [&names.rank, &names.size].into_iter().chain(names.job);
    let shares =
        |ancestor: &&Ancestor| marks().all(|name| ancestor.environment.get(name) == env.get(name));
    ancestors.iter().take_while(shares).count()
}

/// The rank and the size.
fn place(kind: Kind, env: &Environment) -> Result<(usize, usize)> {
    let names = kind.names();
    let number = |name, other| {
        env.parse::<usize>(name, "a whole number")?.ok_or_else(|| {
            Error::new(
                ErrorKind::Launch,
                format!("{other} is set but {name} is not; set both or neither"),
            )
        })
    };
    let (rank, size) = (number(names.rank, names.size)?, number(names.size, names.rank)?);
    if !(1..=MAX_RANKS).contains(&size) {
        return Err(env.invalid(names.size, format!("it must be from 1 to {MAX_RANKS}")));
    }
    if rank >= size {
        return Err(env.invalid(names.rank, format!("it must be less than {}={size}", names.size)));
    }
    Ok((rank, size))
}

/// How many ranks are on this machine, if the launcher says.
fn local_size(kind: Kind, env: &Environment, size: usize) -> Result<Option<usize>> {
    let names = kind.names();
    let name = names.local_size;
    let local_size = match env.get(name) {
        Some(list) if kind == Kind::Srun => {
            let counts = slurm::tasks_per_node(list).map_err(|why| env.invalid(name, why))?;
            counts.get(env.parse("SLURM_NODEID", "a whole number")?.unwrap_or(0usize)).copied()
        }
        _ => env.parse(name, "a whole number")?,
    };
    if local_size.is_some_and(|local| !(1..=size).contains(&local)) {
        return Err(env.invalid(name, format!("it must be from 1 to {}={size}", names.size)));
    }
    Ok(local_size)
}

fn mpi_protocol(kind: Kind, env: &Environment) -> Option<MpiProtocol> {
    match kind {
        Kind::OpenMpi => Some(MpiProtocol::Pmix),
        Kind::Hydra => Some(MpiProtocol::Pmi),
        Kind::Srun if env.has("PMIX_RANK") => Some(MpiProtocol::Pmix),
        Kind::Srun if env.has("PMI_RANK") => Some(MpiProtocol::Pmi),
        _ => None,
    }
}

/// Process ids repeat across containers, which may share a network namespace and so our names.
fn name_of_this_process() -> String {
    format!("alone-{:016x}", nonce())
}

/// A name that no other job running on this machine has. `starter` is the launcher's process.
fn machine_name(
    kind: Kind,
    env: &Environment,
    job: u64,
    size: usize,
    starter: Option<&Ancestor>,
) -> Result<String> {
    let detail = match kind {
        _ if size == 1 => return Ok(name_of_this_process()),
        Kind::Commctl => 0,
        // A static torchrun's id is "none", but its agent holds the port.
        Kind::Torchrun => fingerprint(env, &["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT"]),
        Kind::Variables if env.has("MASTER_PORT") => fingerprint(env, &["MASTER_ADDR", "MASTER_PORT"]),
        // Open MPI 4's namespace has only 16 bits of its own, but the directory has mpirun's pid.
        Kind::OpenMpi => fingerprint(env, &["PMIX_SERVER_TMPDIR"]),
        Kind::Srun => fingerprint(env, &["SLURM_CLUSTER_NAME"]),
        _ if env.has("COMM_JOB_ID") => 0,
        // Hydra gives a job no id, but one proxy process starts all its ranks on a machine.
        _ => starter.filter(|_| kind == Kind::Hydra).map(|proxy| proxy.pid.into()).ok_or_else(|| {
            let message = "nothing tells this job from others on the machine; set COMM_JOB_ID to a name of its own";
            Error::new(ErrorKind::Launch, message)
        })?,
    };
    Ok(format!("{job:016x}{detail:016x}"))
}

fn network_meeting(kind: Kind, env: &Environment, job: u64) -> Result<Meeting> {
    let unset = |name| {
        let message = format!(
            "{name} is not set, so the ranks cannot find each other; set MASTER_ADDR and \
             MASTER_PORT to rank 0's host and a free port, or start the job with `commctl run`"
        );
        Error::new(ErrorKind::Launch, message)
    };
    let host = match (env.get("MASTER_ADDR"), env.get("SLURM_STEP_NODELIST")) {
        (Some(host), _) => host.to_owned(),
        (None, Some(list)) if kind == Kind::Srun => slurm::hosts(list)
            .map_err(|why| env.invalid("SLURM_STEP_NODELIST", why))?
            .swap_remove(0),
        _ => return Err(unset("MASTER_ADDR")),
    };
    let port = match env.parse::<std::num::NonZeroU16>("MASTER_PORT", "a port from 1 to 65535")? {
        Some(port) => port.get(),
        None if kind == Kind::Srun => SLURM_PORTS.start + (job % SLURM_PORTS.len() as u64) as u16,
        None => return Err(unset("MASTER_PORT")),
    };
    let address = Address::new(&host, port).ok_or_else(|| {
        env.invalid("MASTER_ADDR", "it must be a host name or an IP address, with no port")
    })?;
    let agent_store =
        env.get("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|v| v.eq_ignore_ascii_case("true"));
    Ok(if kind == Kind::Torchrun && agent_store {
        Meeting::Store(address)
    } else {
        Meeting::Rendezvous(address)
    })
}
