//! The signals that `commctl run` forwards to its ranks.

use anyhow::{Context, Result};
use rustix::process::Signal;
use signal_hook::iterator::Signals;

use super::process::is_ignored;

/// The signals that are forwarded to the ranks, and that end the job.
pub const TERMINATING: [Signal; 4] = [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT];
/// The signals that are forwarded to the ranks while the job goes on.
const OTHERS: [Signal; 5] = [Signal::USR1, Signal::USR2, Signal::URG, Signal::TSTP, Signal::CONT];

/// Starts to handle the forwarded signals and `SIGCHLD`. Under `nohup`, `SIGHUP` stays ignored.
pub fn handle() -> Result<Signals> {
    let all = TERMINATING.into_iter().chain(OTHERS).chain([Signal::CHILD]);
    let handled = all.filter(|&signal| signal != Signal::HUP || !is_ignored(signal));
    Signals::new(handled.map(Signal::as_raw)).context("cannot handle signals")
}
