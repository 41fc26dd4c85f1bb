//! The variables that each rank is started with: torchrun's, the job's id, and its share of the
//! cores.

use std::env;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process::{Command, Stdio};

use comm_core::base::nonce;

use super::args::Args;
use super::layout::{Layout, MASTER_PORT, cores, variable};

/// One start of this machine's ranks.
pub struct Attempt<'a> {
    args: &'a Args,
    layout: &'a Layout,
    /// 0 for the first.
    pub number: u32,
    pub job_id: String,
    port: u16,
    threads: usize,
}

impl<'a> Attempt<'a> {
    /// Prepares the attempt with this `number`. `agreed_id` is the job id that the machines have
    /// chosen for it, if they have held a meeting.
    pub fn new(args: &'a Args, layout: &'a Layout, number: u32, agreed_id: Option<String>) -> Self {
        let is_alone = layout.machines == 1;
        let job_id = match agreed_id {
            Some(id) => id,
            None if is_alone => random_id(),
            None => layout.shared_id.clone(),
        };
        let port = if is_alone { layout.port.or_else(free_port) } else { layout.port };
        let threads = (cores() / layout.ranks).max(1);
        Self { args, layout, number, job_id, port: port.unwrap_or(MASTER_PORT), threads }
    }

    /// The command that starts `rank`, with all its variables.
    pub fn command(&self, rank: usize) -> Command {
        let Self { args, layout, number, .. } = *self;
        let mut command = Command::new(&args.command[0]);
        command.args(&args.command[1..]);
        // If `commctl` runs inside a torchrun job, torchrun's variables would make the ranks think
        // that they belong to that job.
        for (name, _) in env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"TORCHELASTIC_") {
                command.env_remove(name);
            }
        }
        let own = layout.own_ranks();
        let numbers = [
            ("RANK", rank),
            ("LOCAL_RANK", rank - own.start),
            ("WORLD_SIZE", own.len() * layout.machines),
            ("LOCAL_WORLD_SIZE", own.len()),
            ("GROUP_RANK", layout.machine),
            ("GROUP_WORLD_SIZE", layout.machines),
            ("MASTER_PORT", self.port.into()),
            ("TORCHELASTIC_RESTART_COUNT", number as usize),
            ("TORCHELASTIC_MAX_RESTARTS", args.max_restarts as usize),
        ];
        command.envs(numbers.map(|(name, number)| (name, number.to_string())));
        command.env("MASTER_ADDR", &layout.host);
        command.env("COMM_JOB_ID", &self.job_id);
        for name in ["OMP_NUM_THREADS", "RAYON_NUM_THREADS"] {
            if variable(name).is_none() {
                command.env(name, self.threads.to_string());
            }
        }
        // Each restart writes its traces to a subfolder, so that it does not overwrite the traces
        // that explain the earlier failure.
        if number > 0
            && let Some(dir) = env::var_os("COMM_TRACE_DIR")
            && !dir.is_empty()
        {
            command.env("COMM_TRACE_DIR", Path::new(&dir).join(format!("restart-{number}")));
        }
        // Only rank 0 reads the job's standard input.
        if rank > 0 {
            command.stdin(Stdio::null());
        }
        if args.prefix {
            command.stdout(Stdio::piped()).stderr(Stdio::piped());
        }
        command
    }
}

pub fn random_id() -> String {
    format!("{:016x}{:016x}", nonce(), nonce())
}

/// Finds a free port for `MASTER_PORT`. In a job on one machine, only other libraries such as torch
/// use that port. So finding no port, as in a sandbox with no loopback interface, is not an error.
fn free_port() -> Option<u16> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).ok()?;
    Some(listener.local_addr().ok()?.port())
}
