//! The variables that each rank is started with: torchrun's, the job's id, and its share of the cores.

use std::env;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process::{Command, Stdio};

use comm_core::base::nonce;

use super::Args;

/// torchrun's default.
const MASTER_PORT: u16 = 29500;

/// One start of this machine's ranks.
pub struct Attempt<'a> {
    args: &'a Args,
    /// 0 for the first.
    number: u32,
    pub job_id: String,
    port: u16,
    threads: usize,
}

impl<'a> Attempt<'a> {
    pub fn new(args: &'a Args, number: u32) -> Self {
        // It heeds the affinity mask and the control group's quota.
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = (cores / usize::from(args.ranks)).max(1);
        let (job_id, port) = if args.nnodes == 1 {
            (format!("{:016x}{:016x}", nonce(), nonce()), args.master_port.or_else(free_port))
        } else {
            (shared_job_id(args), args.master_port)
        };
        Self { args, number, job_id, port: port.unwrap_or(MASTER_PORT), threads }
    }

    pub fn command(&self, rank: usize) -> Command {
        let Self { args, number, .. } = *self;
        let mut command = Command::new(&args.command[0]);
        command.args(&args.command[1..]);
        // An enclosing torchrun's variables would pass this job off as that one.
        for (name, _) in env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"TORCHELASTIC_") {
                command.env_remove(name);
            }
        }
        let own = args.own_ranks();
        let numbers = [
            ("RANK", rank),
            ("LOCAL_RANK", rank - own.start),
            ("WORLD_SIZE", own.len() * usize::from(args.nnodes)),
            ("LOCAL_WORLD_SIZE", own.len()),
            ("GROUP_RANK", args.node_rank.into()),
            ("GROUP_WORLD_SIZE", args.nnodes.into()),
            ("MASTER_PORT", self.port.into()),
            ("TORCHELASTIC_RESTART_COUNT", number as usize),
            ("TORCHELASTIC_MAX_RESTARTS", args.max_restarts as usize),
        ];
        command.envs(numbers.map(|(name, number)| (name, number.to_string())));
        command.env("MASTER_ADDR", args.master_addr.as_deref().unwrap_or("127.0.0.1"));
        command.env("COMM_JOB_ID", &self.job_id);
        for name in ["OMP_NUM_THREADS", "RAYON_NUM_THREADS"] {
            if variable(name).is_none() {
                command.env(name, self.threads.to_string());
            }
        }
        // The traces that say why the job was restarted must not be overwritten.
        if let Some(dir) = env::var_os("COMM_TRACE_DIR").filter(|dir| number > 0 && !dir.is_empty())
        {
            command.env("COMM_TRACE_DIR", Path::new(&dir).join(format!("restart-{number}")));
        }
        if rank > 0 {
            command.stdin(Stdio::null());
        }
        if args.prefix {
            command.stdout(Stdio::piped()).stderr(Stdio::piped());
        }
        command
    }
}

fn variable(name: &str) -> Option<String> {
    Some(env::var_os(name)?.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
}

/// The port is for other programs, such as torch. Ours open none on one machine, so a sandbox with no
/// loopback is not an error.
fn free_port() -> Option<u16> {
    Some(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).ok()?.local_addr().ok()?.port())
}

/// The machines' launchers never talk to each other, so each must come to the same id by itself.
fn shared_job_id(args: &Args) -> String {
    variable("COMM_JOB_ID").unwrap_or_else(|| {
        let program = Path::new(&args.command[0]).file_name().unwrap_or_default();
        format!("{}-{}", program.display(), args.master_port.unwrap_or(MASTER_PORT))
    })
}
