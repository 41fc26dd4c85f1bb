//! Random programs, checked step by step against the sequential model.
//!
//! A program makes calls on groups that it splits and drops as it goes. It starts calls and waits for
//! them later or never, leaves messages unreceived across collectives, and plants disagreements.
//! It also meets each of the `hazards` once.
//! Every rank draws the whole program from the seed, so each knows what all the others do.
//!
//! `reuse` is a program of its own, which only makes and drops groups. `system` and `shim` make the kernel
//! and MPI misbehave.

mod draw;
mod group;
mod hazards;
mod reuse;
mod shim;
mod system;

use std::fmt;

use comm_api::prelude::*;

use crate::harness::job::Job;
use crate::harness::path::Path;
pub use draw::Dice;
use group::{Group, Pending};
pub use hazards::{PLANTED, with_panicking_subscriber};
pub use reuse::duplicate_and_drop;
pub use shim::Shim;
pub use system::in_forked_child;

/// The most splits that are alive at once, and the most started calls that nothing has waited for.
const MAX_SPLITS: usize = 4;
const MAX_PENDING: usize = 6;

/// One program.
#[derive(Clone, Copy, Debug)]
pub struct Program {
    /// Decides everything that it does.
    pub seed: u64,
    /// Its length. A step is at least one call on each rank of some group, or a drop.
    pub steps: usize,
    /// About the most elements in one input.
    pub longest: usize,
}

/// What one rank has done.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    /// Its calls, of all kinds.
    pub calls: u64,
    /// Those that were started.
    pub started: u64,
    /// Those with a planted disagreement.
    pub disagreements: u64,
    /// Its splits.
    pub splits: u64,
    /// The messages that it received only after other calls.
    pub late_messages: u64,
    /// The children that it forked.
    pub forks: u64,
    /// The panics that passed through some rank's call.
    pub panics: u64,
    /// The calls that some rank started when it could have no thread.
    pub thread_shortages: u64,
    /// The groups that it made and used when it could open no descriptor.
    pub descriptor_shortages: u64,
    /// The runs of messages to a rank that fell behind.
    pub slow_consumers: u64,
}

impl Tally {
    /// Each count but that of all calls, with its name.
    pub fn kinds(&self) -> [(u64, &'static str); 9] {
        [
            (self.started, "started"),
            (self.disagreements, "disagreements"),
            (self.splits, "splits"),
            (self.late_messages, "late messages"),
            (self.forks, "forks"),
            (self.panics, "panics"),
            (self.thread_shortages, "thread shortages"),
            (self.descriptor_shortages, "descriptor shortages"),
            (self.slow_consumers, "slow consumers"),
        ]
    }
}

/// Why a program has stopped.
#[derive(Debug)]
pub enum Fault {
    /// A call that should have worked did not.
    Failed(comm_api::Error),
    /// A call gave what the model does not.
    Wrong(String),
}

impl From<comm_api::Error> for Fault {
    fn from(error: comm_api::Error) -> Self {
        Self::Failed(error)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Failed(error) => write!(f, "{error:?}"),
            Self::Wrong(what) => write!(f, "wrong result: {what}"),
        }
    }
}

impl Program {
    /// Sets up a job on `path` to run programs. Over POSIX shared memory, MPICH opens files at any time,
    /// and so fails where a rank has no descriptor left.
    pub fn prepare(job: Job, path: Path) -> Job {
        if path.is_mpi() { job.env("UCX_TLS", "self,sysv") } else { job }
    }

    /// Runs this rank's part, of two or more, and adds it to `tally`. It leaves nothing pending on `world`.
    pub fn run(&self, world: &AnyCommunicator, tally: &mut Tally) -> Result<(), Fault> {
        let mut run = Run::new(self, world, Handles::SomeAreDropped);
        // From a stream of their own, which is the same on every rank.
        let hazard_dice = &mut Dice::new(!self.seed);
        let hazard_steps = [(); 5].map(|()| hazard_dice.below(self.steps.max(1)));
        for step in 0..self.steps {
            run.take_step(tally).map_err(|fault| self.locate(fault, step))?;
            for hazard in (0..hazard_steps.len()).filter(|&hazard| hazard_steps[hazard] == step) {
                match hazard {
                    0 => hazards::fork(&mut run.groups, &mut run.pending, tally),
                    1 => hazards::panic_in_a_call(world, hazard_dice, tally),
                    2 => hazards::lack_threads(world, hazard_dice, tally),
                    3 => hazards::lack_descriptors(world, self.longest, hazard_dice, tally),
                    _ => hazards::consume_slowly(world, self.longest, hazard_dice, tally),
                }
                .map_err(|fault| self.locate(fault, step))?;
            }
        }
        run.finish(tally)
    }

    /// As [`run`](Self::run), for a rank that shares its process with other jobs: it meets no hazard, and
    /// waits for every call that it starts. A fault comes with the world's ranks of its communicator.
    pub fn run_calls_alone(&self, world: &AnyCommunicator) -> Result<(), (Fault, Vec<usize>)> {
        let mut run = Run::new(self, world, Handles::AllAreKept);
        let tally = &mut Tally::default();
        let step = |step| run.take_step(tally).map_err(|fault| self.locate(fault, step));
        let outcome = (0..self.steps).try_for_each(step).and_then(|()| run.finish(tally));
        outcome.map_err(|fault| {
            // Peers may be waiting for this rank on these, and hold up the started calls.
            for group in run.groups[1..].iter().flatten() {
                group.comm.abort("its program has stopped");
            }
            for pending in run.pending {
                _ = pending.check();
            }
            (fault, run.members)
        })
    }

    fn locate(&self, fault: Fault, step: usize) -> Fault {
        match fault {
            Fault::Wrong(what) => Fault::Wrong(format!("{self:?}, step {step}: {what}")),
            failed => failed,
        }
    }
}

/// What a run does with the handles of its started calls.
#[derive(PartialEq)]
enum Handles {
    SomeAreDropped,
    AllAreKept,
}

/// One rank's place in a program.
struct Run {
    dice: Dice,
    /// The world, then this rank's group from each split, if it has joined one.
    groups: Vec<Option<Group>>,
    pending: Vec<Pending>,
    handles: Handles,
    /// The world's ranks of the communicator that it has used last.
    members: Vec<usize>,
}

impl Run {
    fn new(program: &Program, world: &AnyCommunicator, handles: Handles) -> Self {
        Self {
            dice: Dice::new(program.seed),
            groups: vec![Some(Group::new(world.clone(), program.longest))],
            pending: Vec::new(),
            handles,
            members: Vec::new(),
        }
    }

    fn take_step(&mut self, tally: &mut Tally) -> Result<(), Fault> {
        let action = self.dice.below(100);
        let index = self.dice.below(self.groups.len());
        let has_room = self.groups.len() <= MAX_SPLITS;
        let members = self.groups[index].as_ref().map(|group| group.comm.world_ranks());
        self.members = members.unwrap_or(&[0]).to_vec();
        // Ranks outside a group skip its draws, so those come from a stream of their own.
        let dice = &mut Dice::new(self.dice.roll() ^ self.members[0] as u64);
        match (action, &mut self.groups[index]) {
            (0..3, parent) if has_room => {
                let child = parent.as_mut().map(|parent| parent.split(dice, tally)).transpose()?;
                self.groups.push(child.flatten());
            }
            // Its children, its started calls and its unreceived messages outlive it.
            (3..6, _) if index > 0 => drop(self.groups.remove(index)),
            (_, None) => {}
            (6..21, Some(group)) => {
                // Each rank drops the handle, waits at once, or leaves it for later.
                let started = group.start(dice, tally)?;
                match Dice::new(dice.roll() ^ group.comm.rank() as u64).below(5) {
                    0 if self.handles == Handles::SomeAreDropped => {}
                    1 => started.check()?,
                    _ => self.pending.push(started),
                }
            }
            (21..28, Some(group)) => group.disagree(dice, tally)?,
            (28..38, Some(group)) => group.post(dice, tally)?,
            (_, Some(group)) => group.call(dice, tally)?,
        }
        if self.pending.len() > MAX_PENDING
            || (action.is_multiple_of(8) && !self.pending.is_empty())
        {
            self.check_pending(dice.below(self.pending.len()))?;
        }
        Ok(())
    }

    fn check_pending(&mut self, index: usize) -> Result<(), Fault> {
        let pending = self.pending.swap_remove(index);
        self.members.clone_from(&pending.members);
        pending.check()
    }

    fn finish(&mut self, tally: &mut Tally) -> Result<(), Fault> {
        while !self.pending.is_empty() {
            self.check_pending(0)?;
        }
        for group in self.groups.iter_mut().flatten() {
            self.members = group.comm.world_ranks().to_vec();
            group.collect(tally)?;
            group.comm.synchronize()?;
        }
        Ok(())
    }
}
