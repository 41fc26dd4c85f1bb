//! The front process: the one that the user started. It passes signals to the supervisor, and waits
//! for it.
//!
//! `commctl run` is two processes, so that either can end the job when the other is killed
//! outright. The supervisor learns of our death when the pipe that carries the signals closes.

use std::io::{PipeWriter, Write};
use std::iter::once;

use anyhow::Result;
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, waitpid};

use super::children::{self, Exit};
use super::signals;
use crate::output::complain;

/// Forwards signals through `pipe` until the supervisor ends, and returns the job's exit status. If
/// `adopts` is true, the supervisor's orphans become this process's children, and are killed.
pub fn wait(supervisor: Pid, mut pipe: PipeWriter, adopts: bool) -> Result<u8> {
    let mut signals = signals::handle()?;
    // The supervisor starts no rank before this byte, because until now a signal would have killed
    // this process. The write fails only if the supervisor has ended, which SIGCHLD will report.
    let _ = pipe.write_all(&[0]);
    // The loop starts with a SIGCHLD of its own, in case the supervisor ended before there was a
    // handler.
    for signal in once(Signal::CHILD.as_raw()).chain(signals.forever()) {
        if signal != Signal::CHILD.as_raw() {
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
