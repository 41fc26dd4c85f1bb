//! A test in two parts: what the ranks do, and what must be seen of their job from outside.

use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::time::Duration;

use comm_api::prelude::*;
use comm_api::{Config, Error, ErrorKind, Result};
use comm_tests::harness::job::{Job, Outcome, Running};
use comm_tests::harness::path::Path;
use libtest_mimic::Completion;
use rustix::process::{PidfdFlags, Signal, geteuid, kill_process, pidfd_open};

use crate::marks::{Marks, PANICKED, PATIENCE, eventually};

/// Long enough that the ranks which do make a call all arrive within it.
pub const DEADLINE: Duration = Duration::from_secs(2);

/// Plays a scenario on a world communicator.
pub type Play<'a> = &'a dyn Fn(AnyCommunicator) -> Result<()>;

pub struct Scenario {
    pub name: &'static str,
    pub paths: &'static [Path],
    ranks: usize,
    needs_root: bool,
    /// Whether a rank is meant to panic. Otherwise a panic is a failed check, however the job ends.
    panics: bool,
    /// Runs in each process before it joins, with the rank that its launcher gave it.
    prepare: fn(&Marks, usize) -> Config,
    /// Joins the job, and plays.
    enter: fn(Config, Play<'_>) -> Result<()>,
    play: fn(&Rank) -> Result<()>,
    judge: fn(&Stage),
}

impl Scenario {
    /// On every path, `ranks` must play to the end and their job must succeed.
    pub const fn new(name: &'static str, ranks: usize, play: fn(&Rank) -> Result<()>) -> Self {
        Self {
            name,
            paths: Path::ALL,
            ranks,
            needs_root: false,
            panics: false,
            prepare: |_, _| Config::new(),
            enter: |config, play| play(comm_api::init_with(config)?),
            play,
            judge: |stage| _ = stage.job().run().assert_success(),
        }
    }

    pub const fn on(self, paths: &'static [Path]) -> Self {
        Self { paths, ..self }
    }

    pub const fn prepared(self, prepare: fn(&Marks, usize) -> Config) -> Self {
        Self { prepare, ..self }
    }

    pub const fn entered(self, enter: fn(Config, Play<'_>) -> Result<()>) -> Self {
        Self { enter, ..self }
    }

    pub const fn judged(self, judge: fn(&Stage)) -> Self {
        Self { judge, ..self }
    }

    pub const fn panicking(self) -> Self {
        Self { panics: true, ..self }
    }

    pub const fn needing_root(self) -> Self {
        Self { needs_root: true, ..self }
    }

    /// The test's side.
    pub fn test(&'static self, path: Path) -> Completion {
        if self.needs_root && !geteuid().is_root() {
            return Completion::ignored_with("only root can start a process as another user");
        }
        let folder = tempfile::tempdir().unwrap();
        let stage = Stage { scenario: self, path, marks: Marks(folder.path().to_owned()) };
        (self.judge)(&stage);
        assert_eq!(stage.marks.read(PANICKED).is_some(), self.panics, "whether a rank panicked");
        Completion::Completed
    }

    /// The job's side: the `main` of one of its processes.
    pub fn play(&self, path: Path, marks: &str) -> Result<()> {
        let marks = Marks(marks.into());
        let play = |comm| (self.play)(&Rank { comm, path, marks: marks.clone() });
        if path == Path::Threads {
            return comm_api::launch_with((self.prepare)(&marks, 0), self.ranks, play).map(drop);
        }
        let rank = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "RANK"].map(std::env::var);
        let rank = rank.into_iter().flatten().next().expect("a launcher").parse().unwrap();
        marks.write(format!("pid.{rank}"), std::process::id());
        (self.enter)((self.prepare)(&marks, rank), &play)
    }
}

/// One rank of a scenario. It stands for its world communicator.
pub struct Rank {
    comm: AnyCommunicator,
    pub path: Path,
    pub marks: Marks,
}

impl Deref for Rank {
    type Target = AnyCommunicator;

    fn deref(&self) -> &AnyCommunicator {
        &self.comm
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.marks.set(PANICKED);
        }
    }
}

impl Rank {
    /// Waits until every rank has come to the meeting of this name.
    pub fn meet(&self, name: &str) {
        self.marks.set(format!("{name}.{}", self.rank()));
        (0..self.size()).for_each(|rank| _ = self.marks.wait(format!("{name}.{rank}")));
    }

    /// Stays until every rank's checks have passed, since one that left early would be the cause of
    /// other errors. Then fails as a program would, for [`Stage::all_pass_and_the_job_fails`].
    pub fn conclude(&self, outcome: Result<()>) -> Result<()> {
        self.meet("passed");
        outcome
    }
}

/// Checks an error's kind, the ranks that it points to, and its words; and gives it back.
#[track_caller]
pub fn expect<T>(outcome: Result<T>, kind: ErrorKind, ranks: &[usize], words: &[&str]) -> Error {
    let error = comm_tests::harness::expect_error(outcome, kind, words);
    assert_eq!(error.ranks(), ranks, "{error}");
    error
}

/// A scenario on one path, as its test sees it.
pub struct Stage {
    scenario: &'static Scenario,
    pub path: Path,
    pub marks: Marks,
}

impl Stage {
    pub fn ranks(&self) -> usize {
        self.scenario.ranks
    }

    pub fn job(&self) -> Job {
        let job = self.path.job(self.ranks(), std::env::current_exe().unwrap());
        let job = job.args(["--play", self.scenario.name, self.path.name()]).args([&self.marks.0]);
        job.env("RUST_BACKTRACE", "0").limit(PATIENCE + Duration::from_secs(10))
    }

    /// Waits until every rank has [come to](Rank::meet) the meeting of this name.
    #[track_caller]
    pub fn await_meeting(&self, running: &Running, name: &str) {
        let all =
            || (0..self.ranks()).try_for_each(|r| self.marks.read(format!("{name}.{r}")).map(drop));
        assert!(eventually(all).is_some(), "no meeting `{name}`: {}", running.stderr());
    }

    /// Runs the job with `COMM_WARN_AFTER` at `seconds`, and sets the mark `warned` once `warning` is out.
    /// A rank that waits for that mark is late enough, however busy the machine is.
    #[track_caller]
    pub fn run_past_warning(&self, seconds: &str, warning: &str) -> Outcome {
        let running = self.job().env("COMM_WARN_AFTER", seconds).spawn();
        eventually(|| (running.stdout() + &running.stderr()).find(warning));
        self.marks.set("warned");
        let outcome = running.wait();
        outcome.assert_success().assert_prints(warning);
        outcome
    }

    pub fn signal(&self, rank: usize, signal: Signal) {
        kill_process(self.marks.pid(rank), signal).unwrap();
    }

    /// For a rank that may have ended by the time it is signalled, when its id could be another's.
    pub fn handle(&self, rank: usize) -> OwnedFd {
        pidfd_open(self.marks.pid(rank), PidfdFlags::empty()).unwrap()
    }

    #[track_caller]
    pub fn assert_passed(&self, outcome: &Outcome) {
        for rank in 0..self.ranks() {
            assert!(self.marks.read(format!("passed.{rank}")).is_some(), "rank {rank}: {outcome}");
        }
    }

    /// The judge of ranks that [conclude](Rank::conclude) with an error.
    pub fn all_pass_and_the_job_fails(&self) {
        self.assert_passed(self.job().run().assert_failure());
    }
}
