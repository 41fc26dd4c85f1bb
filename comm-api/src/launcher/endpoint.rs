//! Where a job's ranks can find each other without MPI.

use std::fmt;

use comm_core::base::nonce;
use comm_core::{Error, ErrorKind, Result};

use super::{Ancestor, Environment, Kind, fingerprint, slurm};
use crate::rendezvous::Address;

/// Ports that a SLURM step picks from. They lie below Linux's ephemeral range.
const SLURM_PORTS: std::ops::Range<u16> = 20000..29000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Endpoint {
    /// All ranks are on this machine, and join the shared memory of this name.
    SharedMemory(String),
    /// torchrun's store is at this address.
    Store(Address),
    /// Rank 0 listens at this address.
    Server(Address),
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SharedMemory(_) => f.write_str("shared memory"),
            Self::Store(address) => write!(f, "torchrun's store at {address}"),
            Self::Server(address) => write!(f, "the rendezvous at {address}"),
        }
    }
}

/// Process ids repeat across containers, which may share a network namespace and so our names.
pub(super) fn name_of_this_process() -> String {
    format!("alone-{:016x}", nonce())
}

/// A name that no other job running on this machine has. `starter` is the launcher's process.
pub(super) fn machine_name(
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

pub(super) fn network_endpoint(kind: Kind, env: &Environment, job: u64) -> Result<Endpoint> {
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
        Endpoint::Store(address)
    } else {
        Endpoint::Server(address)
    })
}
