//! Runs the engine for groups that span machines on a simulated [`Network`], with threads as ranks.
//!
//! A [`Run`] is a random program, a network and perhaps a mishap, all drawn from one seed. Every result is
//! checked against the sequential model, and every error against the mishap.

mod network;

use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use comm_api::prelude::*;
use comm_api::{Config, Error, ErrorKind, Result};

use crate::harness::within;
use crate::soak::{Dice, Fault, Program};
pub use network::{Habits, Mishap, Network, Plot, Port};

/// No run should come near this, however busy the machine is.
const PATIENCE: Duration = Duration::from_secs(120);

/// The deadline of a run whose mishap only a deadline can end.
const DEADLINE: Duration = Duration::from_secs(2);

const MOST_RANKS: usize = 33;

/// Runs `body` on a thread for each rank of `network`, with what `connect_over` has given that rank.
pub fn on_each_rank<T: Send>(
    network: &Arc<Network>,
    size: usize,
    config: &Config,
    seed: u64,
    body: impl Fn(usize, Result<AnyCommunicator>) -> T + Sync,
) -> Vec<T> {
    let run = |rank| {
        body(rank, comm_api::connect_over(network.port(rank, seed), rank, size, config.clone()))
    };
    thread::scope(|scope| {
        let ranks: Vec<_> = (0..size).map(|rank| scope.spawn(move || run(rank))).collect();
        ranks.into_iter().map(|rank| rank.join().expect("a rank has panicked")).collect()
    })
}

/// One simulated job.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    /// The number of ranks.
    pub size: usize,
    /// What goes wrong, unless the program ends first.
    pub plot: Option<Plot>,
    habits: Habits,
    program: Program,
}

/// How one rank's part of a run has ended.
struct Ending {
    /// What stopped its program, and the world's ranks of the communicator on which that was.
    fault: Option<(Fault, Vec<usize>)>,
    /// The outcome of one more call on the world, if the rank had joined.
    last: Option<Result<()>>,
}

impl Run {
    /// The run of `seed`. In half of them a rank is killed, and in one of 50 a rank is stopped.
    pub fn draw(seed: u64) -> Self {
        let mishap = match Dice::new(!seed).below(50) {
            0 => Some(Mishap::Stop),
            1..26 => Some(Mishap::Kill),
            _ => None,
        };
        Self::with(seed, mishap)
    }

    /// The run of `seed`, with this mishap.
    pub fn with(seed: u64, mishap: Option<Mishap>) -> Self {
        let mut dice = Dice::new(seed);
        let most = dice.pick(&[4, 4, 8, 8, 17, MOST_RANKS]);
        let size = 2 + dice.below(most - 1);
        let habits = Habits {
            capacity: dice.pick(&[1, 2, 8, 1000]),
            hesitation: dice.pick(&[0, 10, 50]),
            // Ranks that must poll take much CPU time, so only small jobs do.
            delay: Duration::from_micros(if size <= 4 { dice.pick(&[0, 0, 0, 200]) } else { 0 }),
        };
        let longest = dice.pick(&[100, 100, 2000, 80_000 / size]);
        let program = Program { seed, steps: 4 + dice.below(30), longest };
        let plot = mishap.map(|mishap| {
            let packets = (8 + program.steps) * size.next_power_of_two().ilog2() as usize;
            Plot { mishap, victim: dice.below(size), after: dice.below(packets) }
        });
        Self { size, plot, habits, program }
    }

    /// Runs it. Returns the mishap, if that came before the end, or what was wrong.
    pub fn check(&self) -> std::result::Result<Option<Mishap>, String> {
        let network = Network::new(self.size, self.habits, self.plot);
        let needs_deadline = self.plot.is_some_and(|plot| plot.mishap != Mishap::Kill);
        let config = Config::new().timeout(if needs_deadline { DEADLINE } else { PATIENCE });
        // No rank leaves the world before all have their errors, as if each were a long-lived process.
        let all_done = Barrier::new(self.size);
        let endings = on_each_rank(&network, self.size, &config, self.program.seed, |_, world| {
            let ending = self.play(&world);
            all_done.wait();
            ending
        });

        let plot = self.plot.filter(|_| network.has_struck());
        for (rank, ending) in endings.iter().enumerate() {
            judge(rank, ending, plot).map_err(|what| format!("{self:?}: rank {rank}: {what}"))?;
        }
        if within(PATIENCE, || network.is_deserted().then_some(())).is_none() {
            return Err(format!("{self:?}: a transport was never dropped"));
        }
        Ok(plot.map(|plot| plot.mishap))
    }

    fn play(&self, world: &Result<AnyCommunicator>) -> Ending {
        let world = match world {
            Ok(world) => world,
            Err(error) => {
                let fault = Some((Fault::Failed(error.clone()), (0..self.size).collect()));
                return Ending { fault, last: None };
            }
        };
        let fault = self.program.run_calls_alone(world).err();
        // After a fault in a group, the others may be in any call on the world. A message with a tag of
        // its own meets none of those, and waits for the victim without making the ranks disagree.
        let last = match (&fault, self.plot) {
            (Some(_), Some(plot)) if plot.victim != world.rank() => {
                world.tagged(1).recv(&mut 0u8, plot.victim)
            }
            (Some(_), _) => Ok(()),
            (None, _) => world.barrier(),
        };
        Ending { fault, last: Some(last) }
    }
}

fn judge(rank: usize, ending: &Ending, plot: Option<Plot>) -> std::result::Result<(), String> {
    // Changed packets may carry any value, or cause any error. They must only not cause a panic or a hang.
    if plot.is_some_and(|plot| plot.mishap == Mishap::Garble) {
        return Ok(());
    }
    match &ending.fault {
        Some((Fault::Failed(error), members)) => check_blame(error, members, rank, plot)?,
        Some((wrong, _)) => return Err(wrong.to_string()),
        None => {}
    }
    match &ending.last {
        Some(Err(error)) => check_blame(error, &Vec::from_iter(0..MOST_RANKS), rank, plot),
        _ => Ok(()),
    }
}

/// Checks an error of `rank`'s, on the communicator of the world's ranks `members`.
fn check_blame(
    error: &Error,
    members: &[usize],
    rank: usize,
    plot: Option<Plot>,
) -> std::result::Result<(), String> {
    let is_right = match plot {
        None => false,
        Some(plot) if plot.victim == rank => true,
        // A stop has no news. A rank may time out on another that is itself waiting for the victim.
        Some(Plot { mishap: Mishap::Stop, .. }) => {
            matches!(error.kind(), ErrorKind::Timeout | ErrorKind::PeerLost)
                && !error.ranks().is_empty()
        }
        // A group without the victim fails when its members leave, and can name only them.
        Some(Plot { victim, .. }) => {
            let named: Vec<usize> = error.ranks().iter().map(|&rank| members[rank]).collect();
            error.kind() == ErrorKind::PeerLost && (named == [victim] || !members.contains(&victim))
        }
    };
    if is_right { Ok(()) } else { Err(format!("on the group of {members:?}: {error:?}")) }
}

/// A job of `size` ranks starts and reduces, and then all but one of them enter a barrier. Returns the most
/// peers that any rank has had, or what was wrong.
pub fn name_an_absent_rank(size: usize, deadline: Duration) -> std::result::Result<usize, String> {
    let absent = size / 3;
    let network = Network::new(size, Habits::PROMPT, None);
    let in_step = Barrier::new(size);
    let config = Config::new().timeout(PATIENCE);
    let verdicts = on_each_rank(&network, size, &config, 0, |rank, world| {
        let world = world.expect("the job starts").with_warn_after(None);
        let mut short = rank;
        let mut long = vec![rank as u32; 50_000];
        world.all_reduce(&mut short, ReduceOp::Sum).expect("a short sum");
        world.all_reduce(&mut long, ReduceOp::Sum).expect("a long sum");
        let sum = size * (size - 1) / 2;
        let are_sums_right = short == sum && long.iter().all(|&it| it as usize == sum);

        in_step.wait();
        let outcome = (rank != absent).then(|| world.with_timeout(deadline).barrier());
        in_step.wait();
        match outcome {
            _ if !are_sums_right => Err(format!("rank {rank} has a wrong sum")),
            None => Ok(()),
            Some(Err(error))
                if (error.kind(), error.ranks()) == (ErrorKind::Timeout, &[absent]) =>
            {
                Ok(())
            }
            Some(other) => Err(format!("with rank {absent} absent, rank {rank} got {other:?}")),
        }
    });
    verdicts.into_iter().collect::<std::result::Result<(), _>>()?;
    Ok(network.most_contacts())
}
