//! Watches a job's processes: forwards signals, and stops the rest when one fails.
//!
//! After a failure the others get the grace period to report what they saw and write their
//! traces, then `SIGTERM`, the grace period again, and `SIGKILL`.

use std::io;
use std::process::{Child, Command};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyhow::{Context, Result};
use comm_core::base::RankList;
use rustix::io::retry_on_intr;
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, getpid, kill_process, kill_process_group, waitid,
};
use signal_hook::iterator::Signals;
use signal_hook::low_level::signal_name;

use super::guardian::Guardian;
use super::process::{dying_with_us, in_own_session, is_ignored};

/// Forwarded, and the job ends.
const ENDING: [Signal; 4] = [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT];
/// Forwarded, and the job goes on.
const PASSING: [Signal; 4] = [Signal::USR1, Signal::USR2, Signal::TSTP, Signal::CONT];

enum Event {
    Ended { rank: usize, how: Ending },
    Received(Signal),
}

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Exited(i32),
    Killed(i32),
}

impl Ending {
    /// The status that a shell would report.
    fn code(self) -> u8 {
        match self {
            Self::Exited(code) => code as u8,
            Self::Killed(signal) => 128 + signal as u8,
        }
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Exited(code) => write!(f, "exited with status {code}"),
            Self::Killed(signal) => match signal_name(signal) {
                Some(name) => write!(f, "was killed by {name}"),
                None => write!(f, "was killed by signal {signal}"),
            },
        }
    }
}

/// Owns the ranks. Dropping it kills whatever is left of them.
pub struct Supervisor {
    /// Never reaped while we may signal them, so that their ids cannot pass to other processes.
    ranks: Vec<Child>,
    guardian: Guardian,
    events: Receiver<Event>,
    sender: Sender<Event>,
    grace: Duration,
}

impl Supervisor {
    pub fn new(grace: Duration) -> Result<Self> {
        let (sender, events) = mpsc::channel();
        let forwarded = ENDING.into_iter().chain(PASSING);
        let forwarded = forwarded.filter(|&signal| signal != Signal::HUP || !is_ignored(signal));
        // Handling SIGCHLD undoes an inherited "ignore", under which exit statuses are lost.
        let mut signals = Signals::new(forwarded.chain([Signal::CHILD]).map(Signal::as_raw))?;
        let to_main = sender.clone();
        thread::Builder::new().spawn(move || {
            let received = signals.forever().filter_map(Signal::from_named_raw);
            for signal in received.filter(|&signal| signal != Signal::CHILD) {
                if to_main.send(Event::Received(signal)).is_err() {
                    // The job is over, and we were only passing on the last of its output.
                    let _ = signal_hook::low_level::emulate_default_handler(signal.as_raw());
                }
            }
        })?;
        let guardian = Guardian::start().context("cannot start the job's guardian process")?;
        Ok(Self { ranks: Vec::new(), guardian, events, sender, grace })
    }

    /// Starts the next rank. Call it from the main thread, whose end kills the rank.
    pub fn start(&mut self, command: &mut Command) -> io::Result<&mut Child> {
        let rank = self.ranks.len();
        let child = dying_with_us(in_own_session(command)).spawn()?;
        let pid = Pid::from_child(&child);
        self.ranks.push(child);
        self.guardian.watch(pid)?;
        let sender = self.sender.clone();
        thread::Builder::new()
            .spawn(move || sender.send(Event::Ended { rank, how: ending(pid) }))?;
        Ok(&mut self.ranks[rank])
    }

    /// Waits for every rank. Returns the status of the first failure, or 0.
    pub fn wait(self) -> u8 {
        let mut running = vec![true; self.ranks.len()];
        let mut code = None;
        let mut signalled = false;
        let mut deadline: Option<Instant> = None;
        while running.contains(&true) {
            let event = match deadline {
                Some(at) => {
                    self.events.recv_timeout(at.saturating_duration_since(Instant::now())).ok()
                }
                None => self.events.recv().ok(),
            };
            match event {
                Some(Event::Ended { rank, how }) => {
                    running[rank] = false;
                    if how != Ending::Exited(0) && !signalled {
                        crate::complain(format_args!("rank {rank} {how}"));
                        code = code.or(Some(how.code()));
                        deadline = deadline.or(self.after_grace());
                    }
                }
                Some(Event::Received(signal)) if PASSING.contains(&signal) => self.pass_on(signal),
                Some(Event::Received(signal)) => {
                    code = code.or(Some(Ending::Killed(signal.as_raw()).code()));
                    self.ask_to_end(signal);
                    if !std::mem::replace(&mut signalled, true) {
                        deadline = self.after_grace();
                    }
                }
                None if signalled => {
                    self.signal_all(Signal::KILL);
                    deadline = None;
                }
                None => {
                    let left: Vec<_> = (0..running.len()).filter(|&rank| running[rank]).collect();
                    crate::complain(format_args!("stopping {}, still running", RankList(&left)));
                    self.ask_to_end(Signal::TERM);
                    signalled = true;
                    deadline = self.after_grace();
                }
            }
        }
        code.unwrap_or(0)
    }

    fn after_grace(&self) -> Option<Instant> {
        Instant::now().checked_add(self.grace)
    }

    fn ask_to_end(&self, signal: Signal) {
        self.signal_all(signal);
        // A stopped process handles nothing until it is continued.
        self.signal_all(Signal::CONT);
    }

    fn pass_on(&self, signal: Signal) {
        if signal == Signal::TSTP {
            // The kernel discards SIGTSTP in a group with no parent in its session.
            self.signal_all(Signal::STOP);
            let _ = kill_process(getpid(), Signal::STOP);
        } else {
            self.signal_all(signal);
        }
    }

    fn signal_all(&self, signal: Signal) {
        for rank in &self.ranks {
            // It fails only if the group has ended already.
            let _ = kill_process_group(Pid::from_child(rank), signal);
        }
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.signal_all(Signal::KILL);
        for rank in &mut self.ranks {
            let _ = rank.wait();
        }
    }
}

/// Waits for a child to end, without reaping it.
fn ending(pid: Pid) -> Ending {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    let status = retry_on_intr(|| waitid(WaitId::Pid(pid), options)).ok().flatten();
    let killed = status.and_then(|status| status.terminating_signal()).map(Ending::Killed);
    killed.unwrap_or(Ending::Exited(status.and_then(|status| status.exit_status()).unwrap_or(1)))
}
