//! A rank's place in its job and on its machine, as its launcher gives it.

use comm_core::{Error, Result};

use super::environment::Environment;
use super::kind::Kind;
use super::slurm;

/// The largest job. It bounds what start-up allocates for a size read from the environment.
pub(crate) const MAX_RANKS: usize = 1 << 17;

/// What MPI says about this rank.
pub(super) struct MpiAnswer {
    pub rank: usize,
    pub size: usize,
    /// What to tell the user if the answer turns out to be wrong.
    pub advice: String,
}

/// A function that starts MPI, and asks it for this rank's place.
pub(super) type AskMpi<'a> = &'a dyn Fn() -> Result<MpiAnswer>;

#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub rank: usize,
    pub size: usize,
    pub local_rank: Option<usize>,
    pub local_size: Option<usize>,
}

impl Place {
    /// Reads this rank's place from the variables of the launcher `kind`, and checks that the
    /// numbers are consistent. Calls `ask_mpi` only if the launcher does not give the size.
    pub(super) fn read(kind: Kind, env: &Environment, ask_mpi: AskMpi<'_>) -> Result<Self> {
        let names = kind.names();
        let (rank, size) = if kind.gives_size() {
            from_variables(kind, env)?
        } else {
            from_mpi(kind, env, ask_mpi)?
        };
        let local_size = local_size(kind, env, size)?;
        let local_rank = env.parse::<usize>(names.local_rank, "a whole number")?;
        // If the local size is unknown, the job's size still bounds the local rank.
        let local_limit = local_size.unwrap_or(size);
        if local_rank.is_some_and(|local| local >= local_limit) {
            let bound = if local_size.is_some() { names.local_size } else { size_name(kind) };
            return Err(env.invalid(names.local_rank, format!("it must be less than {bound}")));
        }
        Ok(Self { rank, size, local_rank, local_size })
    }
}

/// Where the job's size came from, for an error's text.
fn size_name(kind: Kind) -> &'static str {
    if kind.gives_size() { kind.names().size } else { "MPI's size" }
}

/// Gets the rank and the size from MPI. An MPI that does not understand the launcher reports rank 0
/// of 1 with no error, so that answer is checked against the launcher's variables.
fn from_mpi(kind: Kind, env: &Environment, ask_mpi: AskMpi<'_>) -> Result<(usize, usize)> {
    let launcher = kind.describe(env);
    let MpiAnswer { rank, size, advice } =
        ask_mpi().map_err(|error| error.with_note(format!("the launcher is {launcher}")))?;
    if size == 1 && kind.has_several(env) == Some(true) {
        return Err(Error::launch(format!(
            "{launcher} started several ranks, but MPI counts 1: {advice}"
        )));
    }
    Ok((rank, size))
}

/// Reads the rank and the size from the variables of `kind`.
pub(super) fn from_variables(kind: Kind, env: &Environment) -> Result<(usize, usize)> {
    let names = kind.names();
    let required = |name, partner| {
        let cause = format!("{partner} is set but {name} is not; set both or neither");
        env.parse::<usize>(name, "a whole number")?.ok_or_else(|| Error::launch(cause))
    };
    let size = required(names.size, names.rank)?;
    let rank = required(names.rank, names.size)?;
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
    let name = kind.names().local_size;
    let local_size = match env.get(name) {
        Some(list) if kind == Kind::Srun => {
            slurm::tasks_on_each_node(list).map_err(|why| env.invalid(name, why))?
        }
        _ => env.parse::<usize>(name, "a whole number")?,
    };
    if local_size.is_some_and(|local| !(1..=size).contains(&local)) {
        return Err(env.invalid(name, format!("it must be from 1 to {}={size}", size_name(kind))));
    }
    Ok(local_size)
}
