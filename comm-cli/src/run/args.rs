//! The command line of `commctl run`.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::Result;
use clap::value_parser;

/// More ranks than this on one machine is a typing error, and would be a fork bomb.
pub(super) const MAX_RANKS: u16 = 4096;
const DEFAULT_GRACE: &str = "2";

#[derive(clap::Args, Default)]
pub struct Args {
    /// How many ranks to start on this machine [default: Kubeflow's PET_NPROC_PER_NODE]
    #[arg(short = 'n', long, value_name = "N", value_parser = rank_count())]
    #[arg(visible_alias = "nproc-per-node", alias = "nproc_per_node")]
    pub(super) ranks: Option<u16>,
    /// How many machines the job has. Each runs this command [default: srun's or Kubeflow's, or 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    pub(super) nnodes: Option<u16>,
    /// This machine's number, from 0 [default: srun's or Kubeflow's, or 0]
    #[arg(long, alias = "node_rank", value_name = "INDEX")]
    pub(super) node_rank: Option<u16>,
    /// The name or address of machine 0 [default: srun's or Kubeflow's]
    #[arg(long, alias = "master_addr", value_name = "HOST")]
    pub(super) master_addr: Option<String>,
    /// A free port on machine 0 [default: srun's or Kubeflow's, or 29500, or on one machine any]
    #[arg(long, alias = "master_port", value_name = "PORT")]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    pub(super) master_port: Option<u16>,
    /// Start all ranks of all machines again after a failure, up to this many times
    #[arg(long, alias = "max_restarts", value_name = "N", default_value = "0")]
    pub(super) max_restarts: u32,
    /// Start each line of output with its rank
    #[arg(long)]
    pub(super) prefix: bool,
    /// Seconds that ranks get to end by themselves, after a failure and again after a signal
    #[arg(long, value_name = "SECONDS", default_value = DEFAULT_GRACE, value_parser = seconds)]
    pub(super) grace: Duration,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    pub(super) command: Vec<OsString>,
}

impl Args {
    /// The arguments of `commctl run -n RANKS --nnodes 1 COMMAND`.
    pub(super) fn on_this_machine(ranks: u16, command: Vec<OsString>) -> Result<Self> {
        let grace = seconds(DEFAULT_GRACE)?;
        Ok(Self { ranks: Some(ranks), nnodes: Some(1), grace, command, ..Self::default() })
    }
}

/// The parser of every `-n`.
pub fn rank_count() -> clap::builder::RangedI64ValueParser<u16> {
    value_parser!(u16).range(1..=i64::from(MAX_RANKS))
}

fn seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}
