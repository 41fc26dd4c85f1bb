//! The job's machines and this machine's ranks, from the flags or else from the scheduler's
//! variables.

use std::ops::Range;
use std::path::Path;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use comm_api::{Machines, command_fingerprint};
use comm_core::base::{env_var, mix};

use super::args::{Args, MAX_RANKS};

/// torchrun's default.
pub const MASTER_PORT: u16 = 29500;

pub struct Layout {
    /// How many ranks each machine has.
    pub ranks: usize,
    pub machines: usize,
    /// This machine's number.
    pub machine: usize,
    /// The host of machine 0.
    pub host: String,
    pub port: Option<u16>,
    /// A job id that every machine's `commctl` can work out by itself, without meeting the others.
    pub shared_id: String,
}

impl Layout {
    /// Takes each value from its flag if the user gave the flag, or else from the scheduler, or
    /// else from the default for a single machine.
    pub fn new(args: &Args) -> Result<Self> {
        let ranks = match args.ranks {
            Some(ranks) => usize::from(ranks),
            None => usize::from(ranks_from_kubeflow()?),
        };
        let scheduled = scheduled(args, ranks)?;
        let scheduled = scheduled.as_ref();
        let given_host = args.master_addr.clone().filter(|host| !host.trim().is_empty());

        let machines = match (args.nnodes, scheduled) {
            (Some(given), _) => given.into(),
            (None, Some(scheduled)) => scheduled.count,
            (None, None) => 1,
        };
        let machine = match (args.node_rank, scheduled) {
            (Some(given), _) => given.into(),
            // Machine 0 must be the master host. If the user named that host, the scheduler's
            // numbering is kept. Otherwise the machines are numbered from the scheduler's host.
            (None, Some(scheduled)) if given_host.is_some() => scheduled.index,
            (None, Some(scheduled)) => scheduled.index_from_host,
            (None, None) => 0,
        };
        ensure!(
            machine < machines,
            "--node-rank is {machine}, but must be below --nnodes {machines}"
        );

        let host = given_host.or(scheduled.and_then(|it| it.host.clone()));
        ensure!(
            machines == 1 || host.is_some(),
            "--nnodes {machines} needs --master-addr, the host of --node-rank 0"
        );
        let port = args.master_port.or(scheduled.and_then(|it| it.port));
        let shared_id = shared_id(args, scheduled.map_or(0, |it| it.job));
        let host = host.unwrap_or_else(|| "127.0.0.1".into());
        Ok(Self { ranks, machines, machine, host, port, shared_id })
    }

    /// The ranks of the job that run on this machine.
    pub fn own_ranks(&self) -> Range<usize> {
        let first = self.machine * self.ranks;
        first..first + self.ranks
    }
}

/// Returns the machines on which a scheduler has started this command, if they are to form one job.
/// Returns `None` if there is no scheduler, if it has started only one copy, if `--nnodes` gives
/// another number of machines, or if each task is to be a job of its own.
fn scheduled(args: &Args, ranks: usize) -> Result<Option<Machines>> {
    if args.nnodes == Some(1) {
        return Ok(None);
    }
    let flags_say_everything =
        args.nnodes.is_some() && args.node_rank.is_some() && args.master_addr.is_some();
    let machines = match Machines::detect() {
        // The flags replace the scheduler's layout, and its port is ignored. But the scheduler's
        // job id is still used, to tell this run from another run of the same command.
        Ok(Some(machines)) if flags_say_everything => Machines { port: None, ..machines },
        Ok(Some(machines)) => machines,
        Ok(None) => return Ok(None),
        // Errors in the scheduler's variables do not matter if the flags replace them.
        Err(_) if flags_say_everything => return Ok(None),
        Err(error) => return Err(error.into()),
    };
    if machines.count <= 1 {
        return Ok(None);
    }
    if let Some(given) = args.nnodes {
        return Ok(if usize::from(given) == machines.count { Some(machines) } else { None });
    }
    let Machines { count, nodes, .. } = machines;
    if count == nodes {
        return Ok(Some(machines));
    }
    // With several tasks on a node, `-n 1` is how a user runs each task as a job of its own. `init`
    // warns of the larger job around it.
    ensure!(
        ranks == 1,
        "srun has started {count} tasks on {nodes} {}, but one job needs one commctl on each; add \
         --ntasks-per-node=1 to srun, or pass --nnodes 1 to make each task a job of its own",
        if nodes == 1 { "node" } else { "nodes" }
    );
    Ok(None)
}

/// Returns `COMM_JOB_ID`, or else a hash of the program, its arguments and the scheduler's `job`.
fn shared_id(args: &Args, job: u64) -> String {
    variable("COMM_JOB_ID").unwrap_or_else(|| {
        let command = command_fingerprint(Path::new(&args.command[0]), &args.command[1..]);
        format!("{:016x}", mix(command, job))
    })
}

/// A variable's value, unless it is unset or blank.
pub fn variable(name: &str) -> Option<String> {
    let value = env::var_os(name)?.to_string_lossy().trim().to_owned();
    if value.is_empty() { None } else { Some(value) }
}

/// The cores that the affinity mask and the control group's quota allow.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Reads `PET_NPROC_PER_NODE`. The values `auto`, `cpu` and `gpu` mean the same as in torchrun.
fn ranks_from_kubeflow() -> Result<u16> {
    let expected = format!("a number from 1 to {MAX_RANKS}, `auto`, `cpu` or `gpu`");
    let ranks = env_var("PET_NPROC_PER_NODE", &expected, |text| match text {
        "auto" if gpus() > 0 => Some(gpus()),
        "auto" | "cpu" => Some(cores()),
        "gpu" => Some(gpus()),
        _ => text.parse().ok().filter(|ranks| (1..=MAX_RANKS.into()).contains(ranks)),
    });
    let ranks = ranks?.context("-n is needed, to say how many ranks this machine has")?;
    ensure!(ranks > 0, "PET_NPROC_PER_NODE is \"gpu\", but this machine has no GPU");
    Ok(ranks.min(MAX_RANKS.into()) as u16)
}

/// Counts the visible GPUs by their device files. It does not ask the driver, because that would
/// start threads, and this process has yet to fork.
fn gpus() -> usize {
    let is_gpu = |file: &fs::DirEntry| {
        let name = file.file_name();
        let number = name.to_str().and_then(|name| name.strip_prefix("nvidia"));
        number.is_some_and(|number| number.parse::<u32>().is_ok())
    };
    let Ok(files) = fs::read_dir("/dev") else { return 0 };
    let present = files.flatten().filter(is_gpu).count();
    let Ok(visible) = env::var("CUDA_VISIBLE_DEVICES") else { return present };
    // CUDA ignores everything from the first invalid entry on, such as `-1`.
    let is_valid = |entry: &&str| !entry.is_empty() && !entry.starts_with('-');
    present.min(visible.split(',').map(str::trim).take_while(is_valid).count())
}
