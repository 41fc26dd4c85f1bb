//! Finds the launcher that started this process, and this rank's place in its job.

mod ancestry;
mod endpoint;
mod environment;
mod kind;
mod slurm;
#[cfg(test)]
mod tests;

use comm_core::base::{hash_bytes, mix};
use comm_core::{Error, ErrorKind, Result};

use ancestry::Ancestor;
pub(crate) use endpoint::Endpoint;
use endpoint::{machine_name, name_of_this_process, network_endpoint};
use environment::Environment;
pub(crate) use kind::Kind;

/// The largest job. It bounds what start-up allocates for a size read from the environment.
const MAX_RANKS: usize = 1 << 17;

/// What started this process, according to its environment. It is public only for `commctl`.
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
    /// The launcher that MPI would hear from: `kind`, or the one whose rank a wrapper script has copied.
    #[cfg_attr(not(feature = "mpi"), allow(dead_code))]
    pub(crate) origin: Kind,
    /// How the ranks can meet without MPI, or why they cannot.
    pub(crate) endpoint: Result<Endpoint>,
}

/// How a launcher tells an MPI library about its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MpiProtocol {
    Pmi,
    Pmix,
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
        let is_copied = |outer: &&Kind| {
            kind == Kind::Variables && place(**outer, env).ok() == Some((rank, size))
        };
        let offers = |outer: &&Kind| mpi_protocol(**outer, env).is_some();
        let origin = present.iter().filter(is_copied).find(offers).copied().unwrap_or(kind);
        let mpi = mpi_protocol(origin, env);
        let job = fingerprint(env, names.job.iter().chain(&["COMM_JOB_ID"]));
        let named_only = kind == Kind::Commctl && !env.has("MASTER_ADDR");
        let endpoint = if size == 1 || local_size == Some(size) || named_only {
            let starter = ancestors.get(depth(kind, env, ancestors));
            machine_name(kind, env, job, size, starter).map(Endpoint::SharedMemory)
        } else {
            network_endpoint(kind, env, job)
        };

        let mut read = vec![names.rank, names.size, names.local_rank, names.local_size];
        read.extend(names.job.iter().chain(&["COMM_JOB_ID"]));
        if !matches!(endpoint, Ok(Endpoint::SharedMemory(_))) {
            read.extend(["MASTER_ADDR", "MASTER_PORT"]);
            read.extend((kind == Kind::Srun).then_some("SLURM_STEP_NODELIST"));
        }
        let variables = values(env, &read);
        Ok(Self {
            kind,
            rank,
            size,
            variables,
            warning: None,
            local_rank,
            job,
            mpi,
            origin,
            endpoint,
        })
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
            origin: Kind::None,
            endpoint: Ok(Endpoint::SharedMemory(name_of_this_process())),
        }
    }
}

fn values(env: &Environment, names: &[&'static str]) -> Vec<(&'static str, String)> {
    names.iter().filter_map(|&name| Some((name, env.get(name)?.to_owned()))).collect()
}

fn fingerprint<'a>(env: &Environment, names: impl IntoIterator<Item = &'a &'a str>) -> u64 {
    names.into_iter().map(|name| hash_bytes(env.get(name).unwrap_or("").as_bytes())).fold(0, mix)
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
