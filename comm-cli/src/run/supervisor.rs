//! The supervisor is the ranks' parent process. It forwards signals to the ranks, stops the other
//! ranks when one fails, and restarts the job. With a [`Cluster`], it does so in step with the
//! other machines.
//!
//! After a failure, the other ranks get the grace period to report what they saw and write their
//! traces. Then they get `SIGTERM`, the grace period again, and `SIGKILL`. The main thread never
//! writes output itself, so a slow reader of that output cannot keep the job alive.

use std::collections::{HashMap, HashSet};
use std::io::{BufReader, ErrorKind, PipeReader, Read};
use std::process::Command;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use comm_core::base::RankList;
use comm_local::ExitNotice;
use rustix::process::{Pid, Signal, getpgid, setsid};
use signal_hook::low_level::signal_name;

use super::args::Args;
use super::children::{self, Exit, signal_code};
use super::cluster::{self, Cluster, Failure};
use super::environment::Attempt;
use super::layout::Layout;
use super::limits::{spawn_thread, with_limit};
use super::process::as_rank;
use super::relay::Relays;
use super::signals::{self, TERMINATING};
use crate::output::{describe, printable};

/// If a terminating signal arrives after the ranks have ended, the remaining output gets this long
/// to be written.
const LAST_OUTPUT: Duration = Duration::from_secs(1);
/// The pause before a restart. A scheduler that signals every process may kill the ranks just
/// before it signals the supervisor. The pause lets that signal arrive and cancel the restart.
const RESTART_DELAY: Duration = Duration::from_millis(100);

enum Event {
    Signal(Signal),
    /// The front process, which the user started, has been killed.
    FrontKilled,
    /// It is time to poll the cluster.
    Tick,
    /// The relays have finished. `lost` is true if some output could not be written.
    OutputEnded {
        lost: bool,
    },
}

/// Owns the job's processes. Dropping it kills whatever is left of them.
pub struct Supervisor<'a> {
    args: &'a Args,
    layout: &'a Layout,
    cluster: Option<Cluster>,
    attempt: AttemptStatus,
    relays: Relays,
    events: Receiver<Event>,
    sender: Sender<Event>,
    /// True once something has ruled out a restart, such as a signal from the user.
    is_final: bool,
}

/// What has become of one attempt's ranks.
#[derive(Default)]
struct AttemptStatus {
    /// The rank of each process that has not been reaped.
    running: HashMap<Pid, usize>,
    /// The job's id and size, which the exit notice needs. This is `None` if the job spans several
    /// machines, or once the notice has been posted.
    job: Option<(String, usize)>,
    /// The exit notice, which tells ranks that are still in `init` that another rank has ended. The
    /// notice stays posted until this value is dropped.
    notice: Option<ExitNotice>,
    /// The first rank to end, which the exit notice names. The world cannot form without that rank,
    /// so later exits need no notice.
    first_exit: Option<(usize, Exit)>,
    /// The status of the first failure.
    failure: Option<u8>,
    /// `None` until the ranks are asked to stop.
    stopping: Option<Stopping>,
}

/// A request to the job's processes to end.
struct Stopping {
    signal: Signal,
    /// The processes that have been sent the signal. If such a process leads a process group, the
    /// whole group was sent the signal.
    sent: HashSet<Pid>,
}

impl Stopping {
    fn with(signal: Signal) -> Self {
        Self { signal, sent: HashSet::new() }
    }
}

impl<'a> Supervisor<'a> {
    /// Sets the supervisor up, and starts the threads that turn signals into events. `front` is the
    /// pipe from the front process. That process writes one byte when it is ready, and then the
    /// number of each signal that it gets.
    pub fn new(
        args: &'a Args,
        layout: &'a Layout,
        cluster: Option<Cluster>,
        mut front: PipeReader,
    ) -> Result<Self> {
        // In a session of its own, this process survives a kill of its parent's whole process
        // group, and can clean up.
        setsid().context("cannot start a session")?;
        // Adopt the ranks' orphans, so that `kill_all` can find every process of the job.
        children::adopt_orphans();
        front.read_exact(&mut [0]).context("ended before any rank had started")?;
        let (sender, events) = mpsc::channel();
        let mut signals = signals::handle()?;
        let own_signals = sender.clone();
        spawn_thread(move || {
            for raw in signals.forever() {
                send_signal(&own_signals, raw);
            }
        })?;
        let front_signals = sender.clone();
        spawn_thread(move || {
            for raw in BufReader::new(front).bytes().map_while(Result::ok) {
                send_signal(&front_signals, raw.into());
            }
            // The pipe has closed, so the front process is gone.
            _ = front_signals.send(Event::FrontKilled);
        })?;
        let relays = Relays::new()?;
        let attempt = AttemptStatus::default();
        Ok(Self { args, layout, cluster, attempt, relays, events, sender, is_final: false })
    }

    /// Runs attempts until one succeeds or no restart is allowed, and returns the job's exit
    /// status. Call this from the main thread, because the kernel kills the ranks when the thread
    /// that started them ends.
    pub fn run(mut self) -> u8 {
        let max_restarts = self.args.max_restarts;
        let mut next = 0;
        while let Some(attempt) = self.prepare(next) {
            if attempt.number > 0 {
                self.relays.complain(format!("restart {} of {max_restarts}", attempt.number));
            }
            self.run_attempt(&attempt);
            let has_failed = self.attempt.failure.is_some();
            let has_restarts_left = attempt.number < max_restarts && !self.is_final;
            if !has_failed || !has_restarts_left || !self.pause_before_restart() {
                break;
            }
            next = attempt.number + 1;
        }
        if children::exist() {
            let left =
                "some of the job's processes live on: they are another user's, or /proc hides them";
            self.relays.complain(left.into());
        }
        let lost = self.finish_output();
        match self.attempt.failure {
            Some(status) => status,
            None if lost => 1,
            None => 0,
        }
    }

    /// Prepares the attempt with this `number`. In a cluster, this first waits to meet the other
    /// machines, which may be at a later attempt already. Returns `None` if the meeting fails or a
    /// signal ends the job.
    fn prepare(&mut self, number: u32) -> Option<Attempt<'a>> {
        let Some(cluster) = &mut self.cluster else {
            return Some(Attempt::new(self.args, self.layout, number, None));
        };
        let mut meeting = cluster.meet(number);
        loop {
            match meeting.poll(cluster) {
                Ok(Some(start)) => {
                    let job_id = Some(start.job_id);
                    return Some(Attempt::new(self.args, self.layout, start.attempt, job_id));
                }
                Ok(None) => {}
                Err(failure) => {
                    self.relays.complain(printable(&failure.cause));
                    self.attempt.failure = Some(failure.status);
                    return None;
                }
            }
            if let Some(warning) = meeting.warning(cluster) {
                self.relays.complain(printable(&warning));
            }
            match self.events.recv_timeout(cluster::TICK) {
                Ok(Event::Signal(signal)) if TERMINATING.contains(&signal) => {
                    self.relays.complain(printable(&meeting.absence(cluster)));
                    // Clear the last attempt's failure, so that the exit status is the signal's.
                    self.attempt.failure = None;
                    self.note_signal(signal);
                    return None;
                }
                // SIGURG asks what the job is waiting for.
                Ok(Event::Signal(Signal::URG)) => {
                    self.relays.complain(printable(&meeting.absence(cluster)));
                }
                Ok(Event::FrontKilled) => std::process::exit(1),
                _ => {}
            }
        }
    }

    /// Runs one attempt: starts the ranks, watches them, and kills whatever is left. In a cluster,
    /// it then waits to hear whether the other machines have succeeded.
    fn run_attempt(&mut self, attempt: &Attempt<'_>) {
        self.attempt = AttemptStatus::default();
        if self.layout.machines == 1 {
            self.attempt.job = Some((attempt.job_id.clone(), self.layout.ranks));
        }
        match self.start_ranks(attempt) {
            Ok(()) => self.watch(),
            Err(error) => {
                let cause = describe(&error);
                self.relays.complain(cause.clone());
                // If the program could not be executed, `start` has stored the status to use.
                let status = self.attempt.failure.unwrap_or(1);
                self.fail(Failure { cause, status, is_final: true });
            }
        }
        self.kill_all();
        if self.attempt.failure.is_none() {
            self.await_other_machines();
        }
    }

    /// Waits until the other machines' ranks have succeeded too, or the attempt has failed.
    fn await_other_machines(&mut self) {
        let Some(cluster) = &mut self.cluster else { return };
        cluster.report_success();
        while self.attempt.failure.is_none()
            && self.cluster.as_ref().is_some_and(|cluster| !cluster.has_succeeded())
        {
            match self.next_event(None) {
                Some(Event::Signal(signal)) if TERMINATING.contains(&signal) => {
                    self.note_signal(signal);
                }
                Some(Event::FrontKilled) => std::process::exit(1),
                _ => self.poll_cluster(),
            }
        }
    }

    /// Pauses before a restart, and for as long as the job is suspended. Returns false if a signal
    /// or another machine has ended the job meanwhile.
    fn pause_before_restart(&mut self) -> bool {
        let mut deadline = Some(Instant::now() + RESTART_DELAY);
        while let Some(event) = self.next_event(deadline) {
            match event {
                Event::Signal(signal) if TERMINATING.contains(&signal) => self.note_signal(signal),
                Event::Signal(Signal::TSTP) => deadline = None,
                Event::Signal(Signal::CONT) => deadline = Some(Instant::now()),
                Event::FrontKilled => std::process::exit(1),
                _ => self.poll_cluster(),
            }
            if self.is_final {
                return false;
            }
        }
        true
    }

    /// Records a failure on this machine. The other machines are told only of the attempt's first
    /// failure, and of the first failure that rules out a restart.
    fn fail(&mut self, failure: Failure) {
        let is_news = self.is_news(&failure);
        self.record(&failure);
        if is_news && let Some(cluster) = &mut self.cluster {
            cluster.report_failure(failure);
        }
    }

    /// Returns true if `failure` is the attempt's first, or the first that rules out a restart.
    fn is_news(&self, failure: &Failure) -> bool {
        self.attempt.failure.is_none() || (failure.is_final && !self.is_final)
    }

    /// Stores the exit status if this is the attempt's first failure. Also notes whether the
    /// failure rules out a restart.
    fn record(&mut self, failure: &Failure) {
        self.attempt.failure.get_or_insert(failure.status);
        self.is_final |= failure.is_final;
    }

    /// Notes a signal that ends the job.
    fn note_signal(&mut self, signal: Signal) {
        let cause = format!("commctl got {}", signal_name(signal.as_raw()).unwrap_or("a signal"));
        self.fail(Failure { cause, status: signal_code(signal.as_raw()), is_final: true });
    }

    /// Records the failures that other machines have reported. Prints only the attempt's first
    /// failure, and the first failure that rules out a restart.
    fn poll_cluster(&mut self) {
        let Some(cluster) = &mut self.cluster else { return };
        for failure in cluster.poll() {
            if self.is_news(&failure) {
                self.relays.complain(printable(&failure.cause));
            }
            self.record(&failure);
        }
    }

    fn start_ranks(&mut self, attempt: &Attempt<'_>) -> Result<()> {
        for rank in self.layout.own_ranks() {
            self.start(rank, attempt.command(rank))?;
        }
        Ok(())
    }

    /// Starts one rank, and relays its output. If the process cannot be started, this also stores
    /// the exit status for the attempt.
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

    /// Handles events until all ranks have ended, or their last grace period has run out. The
    /// caller then kills whatever is left.
    ///
    /// A rank's failure begins a grace period, after which the other ranks are sent `SIGTERM`. A
    /// terminating signal from outside is forwarded at once instead. Either request to stop begins
    /// the last grace period.
    fn watch(&mut self) {
        // When the current grace period ends, or `None` if no grace period is running. Once the
        // attempt has failed, the bottom of the loop begins a new grace period whenever this is
        // `None`. So a match arm restarts the grace period by setting this to `None`.
        let mut deadline = None;
        // While the job is stopping, the loop also waits for orphans. A wrapper script may die of
        // the signal at once, and the program that the script started must still get its grace
        // period.
        while !self.attempt.running.is_empty()
            || (self.attempt.stopping.is_some() && children::exist())
        {
            match self.next_event(deadline) {
                Some(Event::Signal(Signal::CHILD)) => self.reap(),
                Some(Event::Signal(signal)) if TERMINATING.contains(&signal) => {
                    self.note_signal(signal);
                    let was_stopping = self.attempt.stopping.is_some();
                    self.attempt.stopping = Some(Stopping::with(signal));
                    if !was_stopping {
                        deadline = None;
                    }
                }
                // The ranks get SIGSTOP instead, because the kernel discards SIGTSTP in a process
                // group with no parent in its session.
                Some(Event::Signal(Signal::TSTP)) => self.signal_ranks(Signal::STOP),
                Some(Event::Signal(signal)) => self.signal_ranks(signal),
                Some(Event::Tick) => {
                    self.poll_cluster();
                    // The grace period is already running, and a tick brings no new orphan to
                    // signal. So skip the bottom of the loop, which may scan `/proc`.
                    if deadline.is_some() {
                        continue;
                    }
                }
                // The grace after a failure has run out.
                None if self.attempt.stopping.is_none() => {
                    let mut left: Vec<_> = self.attempt.running.values().copied().collect();
                    left.sort_unstable();
                    self.relays.complain(format!("stopping {}, still running", RankList(&left)));
                    self.attempt.stopping = Some(Stopping::with(Signal::TERM));
                    deadline = None;
                }
                Some(Event::FrontKilled) => {
                    self.kill_all();
                    std::process::exit(1);
                }
                // The grace after the request to stop has run out.
                None | Some(Event::OutputEnded { .. }) => return,
            }
            self.ask_to_stop();
            if self.attempt.failure.is_some() && deadline.is_none() {
                deadline = Instant::now().checked_add(self.args.grace);
            }
        }
    }

    /// Waits for the next event. Returns `None` once the deadline has passed and no event is
    /// queued. In a cluster, returns [`Event::Tick`] if nothing else happens within one tick.
    fn next_event(&self, deadline: Option<Instant>) -> Option<Event> {
        let left = match deadline {
            Some(deadline) => deadline.saturating_duration_since(Instant::now()),
            None => Duration::MAX,
        };
        if self.cluster.is_some() && left > cluster::TICK {
            return Some(self.events.recv_timeout(cluster::TICK).unwrap_or(Event::Tick));
        }
        self.events.recv_timeout(left).ok()
    }

    /// Reaps the children that have ended. A rank's bad status is a failure, unless the ranks have
    /// been asked to stop.
    fn reap(&mut self) {
        while let Some((pid, exit)) = children::reap() {
            let Some(rank) = self.attempt.running.remove(&pid) else { continue };
            self.attempt.first_exit.get_or_insert((rank, exit));
            if exit.code() != 0 && self.attempt.stopping.is_none() {
                let cause = format!("rank {rank} {exit}");
                self.relays.complain(cause.clone());
                self.fail(Failure { cause, status: exit.code(), is_final: false });
            }
        }
        self.post_exit_notice();
    }

    /// If a rank has ended while others still run, posts a notice for the ranks that are waiting in
    /// `init`, so that they fail without waiting for their deadline. This is done at most once in
    /// an attempt, and only for a job on one machine.
    fn post_exit_notice(&mut self) {
        let Some((rank, exit)) = self.attempt.first_exit else { return };
        let Some((job, size)) = &self.attempt.job else { return };
        if self.attempt.running.is_empty() {
            return;
        }
        // A child that is not a rank is an adopted orphan. The process that ended may have been a
        // wrapper script that left the real program running in the background. That program may
        // still join, so post no notice yet.
        let has_orphans =
            children::list().iter().any(|child| !self.attempt.running.contains_key(child));
        if has_orphans {
            return;
        }
        let reason = format!("it {exit} before it joined this world");
        // If posting fails, the waiting ranks still time out at their deadline.
        self.attempt.notice = ExitNotice::post(job, *size, rank, &reason).ok();
        self.attempt.job = None;
    }

    /// Does nothing unless the attempt is stopping. Sends the stop signal to each rank's process
    /// group, and to each adopted orphan outside those groups, since an orphan has no parent left
    /// to pass the signal on. A repeated call signals only the processes that have not had the
    /// signal yet.
    fn ask_to_stop(&mut self) {
        let Some(Stopping { signal, sent }) = &mut self.attempt.stopping else { return };
        for child in self.attempt.running.keys().copied().chain(children::list()) {
            let has_group_had_it = getpgid(Some(child)).is_ok_and(|group| sent.contains(&group));
            if !has_group_had_it && sent.insert(child) {
                children::signal(child, *signal);
                // A stopped process handles nothing until it is continued.
                children::signal(child, Signal::CONT);
            }
        }
    }

    fn signal_ranks(&self, signal: Signal) {
        for &pid in self.attempt.running.keys() {
            children::signal(pid, signal);
        }
    }

    fn kill_all(&mut self) {
        let ranks: Vec<Pid> = self.attempt.running.drain().map(|(pid, _)| pid).collect();
        children::kill_all(&ranks);
    }

    /// Waits until all output has been written. A terminating signal limits the remaining wait to
    /// [`LAST_OUTPUT`]. Returns true if any output was lost.
    fn finish_output(&mut self) -> bool {
        // This closes the links to the other machines, and stops the ticks.
        self.cluster = None;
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
                Some(Event::OutputEnded { lost }) => return lost,
                // The deadline has passed, or the front process is gone, before the output ended.
                None | Some(Event::FrontKilled | Event::Tick) => return true,
            }
        }
    }
}

fn send_signal(events: &Sender<Event>, raw: i32) {
    if let Some(signal) = Signal::from_named_raw(raw) {
        // This fails only if the supervisor has been dropped, and then the job is over.
        _ = events.send(Event::Signal(signal));
    }
}

impl Drop for Supervisor<'_> {
    fn drop(&mut self) {
        self.kill_all();
    }
}
