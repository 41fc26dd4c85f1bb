//! The front process: the one that the user started. It passes signals to the supervisor, and waits
//! for it.
//!
//! `commctl run` is two processes, so that either can end the job when the other is killed
//! outright. The supervisor learns that the front process has died when the pipe that carries the
//! signals closes.

use std::io::{PipeWriter, Write};
use std::iter::once;

use anyhow::Result;
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, waitpid};

use super::children::{self, Exit};
use super::signals;
use crate::output::complain;

/// Forwards signals through `pipe` until the supervisor ends, and returns the job's exit status.
/// `adopts` is true if this process adopts orphans. It then kills any of the job's processes that
/// the supervisor has left behind.
pub fn wait(supervisor: Pid, mut pipe: PipeWriter, adopts: bool) -> Result<u8> {
    let mut signals = signals::handle()?;
    // This byte tells the supervisor that it may start the ranks. It has to wait for the signal
    // handlers above, since without them a signal would kill this process instead of being
    // forwarded. The write fails only if the supervisor has ended, which SIGCHLD will report.
    let _ = pipe.write_all(&[0]);
    // The loop begins as if a SIGCHLD had arrived, in case the supervisor ended before the handler
    // was installed.
    for signal in once(Signal::CHILD.as_raw()).chain(signals.forever()) {
        if signal != Signal::CHILD.as_raw() {
            // This fails only if the supervisor has ended, which SIGCHLD will report.
            let _ = pipe.write_all(&[signal as u8]);
            if signal == Signal::TSTP.as_raw() {
                // The handler has replaced the default action, so this process must stop itself for
                // the shell to see the job as suspended.
                kill_process(getpid(), Signal::STOP)?;
            }
        } else if let Some((_, status)) = waitpid(Some(supervisor), WaitOptions::NOHANG)? {
            let exit = Exit(status);
            if adopts {
                children::kill_all(&[]);
            }
            if status.signaled() {
                complain(format_args!("the job's supervisor process {exit}"));
            }
            return Ok(exit.code());
        }
    }
    unreachable!("nothing closes the signal iterator")
}
