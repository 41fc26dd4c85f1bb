//! Where a job's ranks can find each other without MPI.

use std::ffi::OsString;
use std::path::Path;
use std::{fmt, fs};

use comm_core::base::{hash_bytes, mix, nonce};
use comm_core::{Error, Result};

use super::ancestry::{self, Ancestor};
use super::environment::Environment;
use super::kind::Kind;
use super::nesting::Nesting;
use super::place::Place;
use super::slurm;
use crate::rendezvous::{Address, Host};

/// torchrun's default.
const DEFAULT_PORT: u16 = 29500;
/// Ports that a SLURM step picks from. They lie below Linux's ephemeral range.
const SLURM_PORTS: std::ops::Range<u16> = 20000..29000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Endpoint {
    /// All ranks are on this machine, and join the shared memory of this name.
    SharedMemory(String),
    /// torchrun's store is at this address.
    Store(Address),
    /// A rank listens at this address: see [`host`].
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

impl Endpoint {
    /// The endpoint of a world of one. Its name is random, because process ids repeat across
    /// containers that may share a network namespace.
    pub(super) fn alone() -> Self {
        Self::SharedMemory(format!("alone-{:016x}", nonce()))
    }

    /// Finds where the ranks of a job from the launcher `kind` can meet.
    pub(super) fn find(nesting: &Nesting<'_>, kind: Kind, place: &Place, job: u64) -> Result<Self> {
        // `COMM_JOB_ID` with no `MASTER_ADDR` means that all ranks are on this machine.
        let is_local_commctl_job = kind == Kind::Commctl && !nesting.env.has("MASTER_ADDR");
        if place.size == 1 {
            Ok(Self::alone())
        } else if place.local_size == Some(place.size) || is_local_commctl_job {
            // If no variable gives an id, `job` is a hash of this process's command. Under an MPI
            // launcher or srun, the ranks may run different commands and still need the same name.
            // So for those launchers, the name depends only on the variables.
            let job = if kind.is_torch_style() { job } else { job_id(nesting, kind, place.size) };
            memory_name(nesting, kind, job).map(Self::SharedMemory)
        } else {
            network_endpoint(kind, nesting.env, job)
        }
    }
}

/// A hash of the id that the launcher or the user has given the job.
fn job_id(nesting: &Nesting<'_>, kind: Kind, size: usize) -> u64 {
    nesting.env.fingerprint(id_variables(nesting, kind, size))
}

/// The names of the variables that may hold the job's id.
fn id_variables(nesting: &Nesting<'_>, kind: Kind, size: usize) -> Vec<&'static str> {
    // Plain `RANK` and `WORLD_SIZE` come with no id. If a launcher such as srun or mpirun has
    // started the script that set them, that outer launcher's id can serve. But the outer launcher
    // must have started all the ranks, or else the job spans several launches with different ids.
    let has_started_all = |outer: &Kind| {
        !outer.is_torch_style() && nesting.env.number(outer.names().size) == Some(size)
    };
    let mut source = kind;
    if kind == Kind::Variables {
        source = nesting.present.iter().copied().find(has_started_all).unwrap_or(kind);
    }
    [source.names().job, &["COMM_JOB_ID"]].concat()
}

/// Returns a number that identifies the job. All ranks of the job get the same number, and
/// different jobs get different numbers as far as possible. If no variable gives an id, the number
/// is a hash of this process's command.
pub(super) fn job_id_or_command(nesting: &Nesting<'_>, kind: Kind, size: usize) -> u64 {
    if id_variables(nesting, kind, size).iter().any(|name| nesting.env.has(name)) {
        return job_id(nesting, kind, size);
    }
    // If the program's path cannot be read, only the arguments are hashed.
    let program = std::env::current_exe().unwrap_or_default();
    let program = program.to_string_lossy();
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    // Linux adds " (deleted)" to the path if the program has been rebuilt since it started.
    command_fingerprint(program.trim_end_matches(" (deleted)").as_ref(), &arguments)
}

/// A hash of a command. It leaves out the program's folder, which may differ between machines. It
/// is public only for `commctl`.
pub fn command_fingerprint(program: &Path, arguments: &[OsString]) -> u64 {
    let name = program.file_name().unwrap_or_default();
    let words = std::iter::once(name).chain(arguments.iter().map(OsString::as_os_str));
    words.map(|word| hash_bytes(word.as_encoded_bytes())).fold(0, mix)
}

/// The variables that tell the job from others on its machine, in addition to its id.
fn local_variables(kind: Kind) -> &'static [&'static str] {
    match kind {
        // With torchrun's `static` rendezvous backend, the job's id is always "none". The port
        // still tells jobs apart, because only one torchrun agent can listen on it.
        Kind::Torchrun => &["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT"],
        Kind::Variables => &["MASTER_ADDR", "MASTER_PORT"],
        // Open MPI 4's job id, `PMIX_NAMESPACE`, has only 16 bits that vary, so two jobs may share
        // it. The path in this variable includes mpirun's pid.
        Kind::OpenMpi => &["PMIX_SERVER_TMPDIR"],
        Kind::Srun => &["SLURM_CLUSTER_NAME"],
        _ => &[],
    }
}

/// Returns a name for the job's shared memory that no other job on this machine uses. Fails if the
/// variables cannot tell this job from others.
fn memory_name(nesting: &Nesting<'_>, kind: Kind, job: u64) -> Result<String> {
    let env = nesting.env;
    let has_given_id = env.has("COMM_JOB_ID");
    // The name must be the id itself. If a rank ends early, `commctl run` posts an `ExitNotice`
    // under that id, and ranks that are still joining look for the notice under this name.
    if kind == Kind::Commctl
        && let Some(id) = env.get("COMM_JOB_ID")
    {
        return Ok(id.into());
    }
    // `job` alone may be the same for two jobs on this machine. `detail` tells them apart, and is
    // `None` if nothing does.
    let detail = match kind {
        Kind::Variables if !has_given_id && !env.has("MASTER_PORT") => None,
        Kind::Hydra if !has_given_id => hydra_proxy_id(nesting),
        Kind::Minor(names) if !has_given_id && !names.job.iter().any(|name| env.has(name)) => None,
        _ => Some(env.fingerprint(local_variables(kind).iter().copied())),
    };
    let Some(detail) = detail else {
        let cause = "nothing tells this job from others on the machine; set COMM_JOB_ID to a name of its own";
        return Err(Error::launch(cause));
    };
    Ok(format!("{job:016x}{detail:016x}"))
}

/// Identifies a Hydra job on this machine. Hydra gives jobs no id, but one proxy process starts all
/// of a job's ranks on a machine, so the proxy's process id can serve as the job's id.
fn hydra_proxy_id(nesting: &Nesting<'_>) -> Option<u64> {
    if let Some(proxy) = ancestry::hydra_proxy(nesting.ancestors) {
        return Some(proxy.pid.into());
    }
    // A PID namespace may hide the proxy. The ranks have still inherited its socket to `mpiexec`.
    if let Some(socket) = hydra_socket_id(nesting.env) {
        return Some(socket);
    }
    // As a last resort, use the process that set Hydra's variables, whatever its name.
    Some(nesting.starter(Kind::Hydra)?.pid.into())
}

/// A hash of the inode of the socket between Hydra's proxy and `mpiexec`.
fn hydra_socket_id(env: &Environment) -> Option<u64> {
    let descriptor = env.number("HYDI_CONTROL_FD")?;
    let target = fs::read_link(format!("/proc/self/fd/{descriptor}")).ok()?;
    // The link of a socket's descriptor reads `socket:[INODE]`.
    let inode = target.to_str()?.strip_prefix("socket:")?;
    Some(hash_bytes(inode.as_bytes()))
}

/// A hint for a timeout in shared memory. It says what the ranks must have in common to find each
/// other, and gives this rank's values.
pub(super) fn shared_memory_hint(nesting: &Nesting<'_>, kind: Kind) -> String {
    let namespace = fs::read_link("/proc/self/ns/net").unwrap_or("an unknown one".into());
    let differs_from_launcher = nesting.starter(kind).is_some_and(Ancestor::is_in_other_network);
    let own = if differs_from_launcher {
        format!("a network namespace of its own, {}, not its launcher's", namespace.display())
    } else {
        namespace.display().to_string()
    };
    let network =
        format!("ranks on one machine must share a network namespace, and this rank has {own}");
    let values = nesting.env.show(local_variables(kind).iter().copied());
    match kind {
        Kind::Torchrun => format!("{network}; they must agree on {values}"),
        Kind::Variables if !values.is_empty() => {
            format!(
                "{network}; they must agree on {values}, and be one program with the same \
                 arguments or set COMM_JOB_ID"
            )
        }
        _ => network,
    }
}

/// Returns which rank runs the rendezvous server. Usually that is rank 0.
///
/// A SLURM step with no `MASTER_ADDR` meets at the first host in the step's list, so the first task
/// on that host runs the server. In a heterogeneous SLURM job, that task need not be rank 0.
pub(super) fn host(env: &Environment, origin: Kind, rank: usize) -> Host {
    if origin == Kind::Srun
        && !env.has("MASTER_ADDR")
        && let Some(list) = env.get("SLURM_STEP_NODELIST")
        && let Ok(first_host) = slurm::first_host(list)
        && let Some(own_host) = env.get("SLURMD_NODENAME")
        && let Some(local_rank) = env.number("SLURM_LOCALID")
    {
        let is_first_task = own_host == first_host && local_rank == 0;
        return if is_first_task { Host::Rank(rank) } else { Host::Other };
    }
    Host::Rank(0)
}

/// The names of the variables that give the job's first host and its port. Kubeflow's own variables
/// take precedence if Kubeflow is the launcher and has set them.
pub(super) fn master_variables(kind: Kind, env: &Environment) -> [&'static str; 2] {
    let pick = |kubeflows, usual| {
        if kind == Kind::Kubeflow && env.has(kubeflows) { kubeflows } else { usual }
    };
    [pick("PET_MASTER_ADDR", "MASTER_ADDR"), pick("PET_MASTER_PORT", "MASTER_PORT")]
}

/// The host at which the job meets, if the variables give one. Under srun, the default is the first
/// host of the step.
pub(super) fn master_host(kind: Kind, env: &Environment) -> Result<Option<String>> {
    let [name, _] = master_variables(kind, env);
    match (env.get(name), env.get("SLURM_STEP_NODELIST")) {
        (Some(host), _) => Ok(Some(host.to_owned())),
        (None, Some(list)) if kind == Kind::Srun => {
            slurm::first_host(list).map(Some).map_err(|why| env.invalid("SLURM_STEP_NODELIST", why))
        }
        _ => Ok(None),
    }
}

/// The port at which the job meets, if the variables or the launcher give one.
pub(super) fn master_port(kind: Kind, env: &Environment, job: u64) -> Result<Option<u16>> {
    let [_, name] = master_variables(kind, env);
    Ok(match env.parse::<std::num::NonZeroU16>(name, "a port from 1 to 65535")? {
        Some(port) => Some(port.get()),
        None if kind == Kind::Srun => {
            // Every rank of the step derives the same port from the job's id.
            let offset = job % SLURM_PORTS.len() as u64;
            Some(SLURM_PORTS.start + offset as u16)
        }
        None if kind == Kind::Kubeflow => Some(DEFAULT_PORT),
        None => None,
    })
}

/// The endpoint of a job that may span machines: torchrun's store if its agent shares one, and
/// otherwise a server that one of the ranks runs.
fn network_endpoint(kind: Kind, env: &Environment, job: u64) -> Result<Endpoint> {
    let unset = |name| {
        Error::launch(format!(
            "{name} is not set, so the ranks cannot find each other; set MASTER_ADDR and \
             MASTER_PORT to rank 0's host and a free port, or start the job with `commctl run`"
        ))
    };
    let host = master_host(kind, env)?.ok_or_else(|| unset("MASTER_ADDR"))?;
    let port = master_port(kind, env, job)?.ok_or_else(|| unset("MASTER_PORT"))?;
    let address = Address::new(&host, port).ok_or_else(|| {
        let [name, _] = master_variables(kind, env);
        env.invalid(name, "it must be a host name or an IP address, with no port")
    })?;
    let agent_store =
        env.get("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|v| v.eq_ignore_ascii_case("true"));
    Ok(if kind == Kind::Torchrun && agent_store {
        Endpoint::Store(address)
    } else {
        Endpoint::Server(address)
    })
}
