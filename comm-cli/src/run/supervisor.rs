//! The ranks' parent process: forwards signals, stops the rest when one fails, and starts all again.
//!
//! After a failure the others get the grace period to report what they saw and write their
//! traces, then `SIGTERM`, the grace period again, and `SIGKILL`. The main thread never writes, so
//! a slow reader of our output cannot keep the job alive.

use std::collections::{HashMap, HashSet};
use std::io::{BufReader, ErrorKind, PipeReader, Read};
use std::process::Command;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use comm_core::base::RankList;
use comm_local::ExitNotice;
use rustix::process::{Pid, Signal, getpgid, setsid};

use super::children::{self, Exit, signal_code};
use super::environment::Attempt;
use super::process::as_rank;
use super::relay::Relays;
use super::signals::{self, TERMINATING};
use super::{Args, spawn_thread, with_limit};
use crate::output::describe;

/// How long the last output may still take, after a signal that comes once the ranks have ended.
const LAST_OUTPUT: Duration = Duration::from_secs(1);
/// The pause before a restart. A scheduler that signals every process may reach the ranks before us.
const RESTART_DELAY: Duration = Duration::from_millis(100);

enum Event {
    Signal(Signal),
    /// The front process, which the user started, has been killed.
    FrontKilled,
    /// All output has been passed on, or some of it could not be.
    OutputEnded {
        lost: bool,
    },
}

/// Owns the job's processes. Dropping it kills whatever is left of them.
pub struct Supervisor {
    attempt: State,
    relays: Relays,
    events: Receiver<Event>,
    sender: Sender<Event>,
    grace: Duration,
    /// Whether the user has sent a signal that ends the job.
    is_signalled: bool,
}

/// What has become of one attempt's ranks.
#[derive(Default)]
struct State {
    /// The rank of each process that has not been reaped.
    running: HashMap<Pid, usize>,
    /// The id and size of a job on one machine, until its exit notice has been posted.
    job: Option<(String, usize)>,
    notice: Option<ExitNotice>,
    /// The first rank to end. No world can form without it, so later ones add nothing to the notice.
    first_exit: Option<(usize, Exit)>,
    /// The status of the first failure.
    failure: Option<u8>,
    /// The signal that is ending the job, and the processes and groups that have been sent it.
    stopping: Option<(Signal, HashSet<Pid>)>,
}

impl Supervisor {
    /// The `front` process writes a byte when it is ready, and then one for each signal it gets.
    pub fn new(args: &Args, mut front: PipeReader) -> Result<Self> {
        // Whatever kills the front's whole process group must leave us to clean up.
        setsid().context("cannot start a session")?;
        children::adopt_orphans();
        front.read_exact(&mut [0]).context("ended before any rank had started")?;
        let (sender, events) = mpsc::channel();
        let send =
            |to: &Sender<_>, raw| Signal::from_named_raw(raw).map(|it| to.send(Event::Signal(it)));
        let (mut signals, to) = (signals::handle()?, sender.clone());
        spawn_thread(move || signals.forever().for_each(|raw| _ = send(&to, raw)))?;
        let to = sender.clone();
        spawn_thread(move || {
            for raw in BufReader::new(front).bytes().map_while(Result::ok) {
                send(&to, raw.into());
            }
            to.send(Event::FrontKilled)
        })?;
        let (grace, relays) = (args.grace, Relays::new()?);
        Ok(Self { attempt: State::default(), relays, events, sender, grace, is_signalled: false })
    }

    /// Runs the job, and returns its exit status. Call it from the main thread, whose end kills
    /// the ranks.
    pub fn run(mut self, args: &Args) -> u8 {
        let mut restarts = 0;
        while self.run_attempt(args, restarts) && restarts < args.max_restarts && self.may_restart()
        {
            restarts += 1;
            self.relays.complain(format!("restart {restarts} of {}", args.max_restarts));
        }
        if children::exist() {
            let left =
                "some of the job's processes live on: they are another user's, or /proc hides them";
            self.relays.complain(left.into());
        }
        let lost = self.finish_output();
        self.attempt.failure.unwrap_or(lost.into())
    }

    /// Starts the ranks, and leaves none running. Returns whether they failed of their own accord.
    fn run_attempt(&mut self, args: &Args, number: u32) -> bool {
        let attempt = Attempt::new(args, number);
        let job = (args.nnodes == 1).then(|| (attempt.job_id.clone(), args.ranks.into()));
        self.attempt = State { job, ..State::default() };
        let started = args.own_ranks().try_for_each(|rank| self.start(rank, attempt.command(rank)));
        match &started {
            Ok(()) => self.watch(),
            Err(error) => {
                self.attempt.failure.get_or_insert(1);
                self.relays.complain(describe(error));
            }
        }
        self.kill_all();
        started.is_ok() && self.attempt.failure.is_some() && !self.is_signalled
    }

    /// Pauses, for as long as the job is suspended too. Returns false if it is to end.
    fn may_restart(&mut self) -> bool {
        let mut deadline = Some(Instant::now() + RESTART_DELAY);
        while let Some(event) = self.next_event(deadline) {
            match event {
                Event::Signal(signal) if TERMINATING.contains(&signal) => return false,
                Event::Signal(Signal::TSTP) => deadline = None,
                Event::Signal(Signal::CONT) => deadline = Some(Instant::now()),
                Event::FrontKilled => std::process::exit(1),
                _ => {}
            }
        }
        true
    }

    fn start(&mut self, rank: usize, mut command: Command) -> Result<()> {
        let child = as_rank(&mut command).spawn().map_err(|error| {
            // The shell's codes for "not found" and "cannot execute".
            self.attempt.failure =
                Some(if error.kind() == ErrorKind::NotFound { 127 } else { 126 });
            let program = command.get_program().display();
            with_limit(error).context(format!("cannot start {program} as rank {rank}"))
        })?;
        self.attempt.running.insert(Pid::from_child(&child), rank);
        self.relays.attach(rank, child)
    }

    /// Returns when whatever is left of the job is to be killed.
    fn watch(&mut self) {
        let mut deadline = None;
        // A wrapper script may die of the signal at once. What it started still gets its grace.
        while !self.attempt.running.is_empty()
            || (self.attempt.stopping.is_some() && children::exist())
        {
            match self.next_event(deadline) {
                Some(Event::Signal(Signal::CHILD)) => self.reap(),
                Some(Event::Signal(signal)) if TERMINATING.contains(&signal) => {
                    self.attempt.failure.get_or_insert(signal_code(signal.as_raw()));
                    self.is_signalled = true;
                    if self.attempt.stopping.replace((signal, HashSet::new())).is_none() {
                        deadline = None;
                    }
                }
                // The kernel discards SIGTSTP in a group with no parent in its session.
                Some(Event::Signal(Signal::TSTP)) => self.signal_ranks(Signal::STOP),
                Some(Event::Signal(signal)) => self.signal_ranks(signal),
                None if self.attempt.stopping.is_none() => {
                    let mut left: Vec<_> = self.attempt.running.values().copied().collect();
                    left.sort_unstable();
                    self.relays.complain(format!("stopping {}, still running", RankList(&left)));
                    (self.attempt.stopping, deadline) =
                        (Some((Signal::TERM, HashSet::new())), None);
                }
                Some(Event::FrontKilled) => {
                    self.kill_all();
                    std::process::exit(1);
                }
                None | Some(Event::OutputEnded { .. }) => return,
            }
            self.ask_to_stop();
            if self.attempt.failure.is_some() {
                deadline = deadline.or(Instant::now().checked_add(self.grace));
            }
        }
    }

    /// `None` once the deadline has passed and every earlier event has been seen.
    fn next_event(&self, deadline: Option<Instant>) -> Option<Event> {
        let left =
            deadline.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
        self.events.recv_timeout(left).ok()
    }

    fn reap(&mut self) {
        while let Some((pid, exit)) = children::reap() {
            let Some(rank) = self.attempt.running.remove(&pid) else { continue };
            self.attempt.first_exit.get_or_insert((rank, exit));
            if exit.code() != 0 && self.attempt.stopping.is_none() {
                self.relays.complain(format!("rank {rank} {exit}"));
                self.attempt.failure.get_or_insert(exit.code());
            }
        }
        self.post_exit_notice();
    }

    /// Tells the ranks that wait in `init` that another has ended, so that they need not wait for their
    /// deadline. It holds back while a wrapper script may have left that rank's program in the
    /// background, which would be a child of ours that is not among the running ranks.
    fn post_exit_notice(&mut self) {
        let Some((rank, exit)) =
            self.attempt.first_exit.filter(|_| !self.attempt.running.is_empty())
        else {
            return;
        };
        let running = &self.attempt.running;
        let no_orphans = || children::list().iter().all(|child| running.contains_key(child));
        if let Some((job, size)) = self.attempt.job.take_if(|_| no_orphans()) {
            let reason = format!("it {exit} before it joined this world");
            // If this fails, the ranks still have their deadline.
            self.attempt.notice = ExitNotice::post(&job, size, rank, &reason).ok();
        }
    }

    /// Sends the signal that ends the job, once, to each rank's process group. An orphan in another
    /// group gets it too, since it has no parent left to pass the signal on.
    fn ask_to_stop(&mut self) {
        let Some((signal, sent)) = &mut self.attempt.stopping else { return };
        for child in self.attempt.running.keys().copied().chain(children::list()) {
            if !getpgid(Some(child)).is_ok_and(|group| sent.contains(&group)) && sent.insert(child)
            {
                children::signal(child, *signal);
                // A stopped process handles nothing until it is continued.
                children::signal(child, Signal::CONT);
            }
        }
    }

    fn signal_ranks(&self, signal: Signal) {
        self.attempt.running.keys().for_each(|&rank| children::signal(rank, signal));
    }

    fn kill_all(&mut self) {
        children::kill_all(&self.attempt.running.drain().map(|(pid, _)| pid).collect::<Vec<_>>());
    }

    /// Waits until the output has been passed on, or the user gives up on it. Returns whether any
    /// was lost.
    fn finish_output(&mut self) -> bool {
        let sender = self.sender.clone();
        self.relays.finish(move |lost| _ = sender.send(Event::OutputEnded { lost }));
        let mut deadline = None;
        loop {
            match self.next_event(deadline) {
                Some(Event::Signal(signal)) if TERMINATING.contains(&signal) => {
                    self.attempt.failure.get_or_insert(signal_code(signal.as_raw()));
                    deadline.get_or_insert(Instant::now() + LAST_OUTPUT);
                }
                Some(Event::Signal(_)) => {}
                Some(Event::OutputEnded { lost: false }) => return false,
                _ => return true,
            }
        }
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.kill_all();
    }
}
