//! The short jobs: a rank is killed at a random moment, and the others must hear of it in time.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use comm_api::ErrorKind;
use comm_api::prelude::*;
use comm_tests::harness::process::state_of;
use comm_tests::harness::within;
use comm_tests::soak::{Dice, Fault, Program, Tally};
use rustix::process::{Signal, kill_process};

use crate::remains;
use crate::{Options, Verdict};

const PROMISE: Duration = Duration::from_secs(1);
const LIMIT: Duration = Duration::from_secs(60);

pub fn run(options: &Options) -> Verdict {
    let (mut dice, mut delays, mut told) = (Dice::new(options.seed), Vec::new(), 0);
    for round in 0..options.kills {
        let (delay, heard) =
            kill_one(options, &mut dice).map_err(|cause| format!("kill {round}: {cause}"))?;
        delays.push(delay);
        told += heard;
    }
    delays.sort();
    let Some(&longest) = delays.last() else { return Ok(()) };
    let (kills, median) = (delays.len(), delays[delays.len() / 2]);
    let ended = kills * (usize::from(options.ranks) - 1) - told;
    println!(
        "{kills} kills: {told} survivors got PeerLost and the launcher ended {ended}; the last of a \
         job after {median:.0?} (median) and {longest:.0?} (longest); nothing left over"
    );
    if longest > PROMISE {
        return Err(format!("a survivor waited over {PROMISE:?}").into());
    }
    Ok(())
}

/// Returns how long it took until no survivor was still waiting, and how many got `PeerLost`.
fn kill_one(
    options: &Options,
    dice: &mut Dice,
) -> Result<(Duration, usize), Box<dyn std::error::Error>> {
    let folder = tempfile::tempdir()?;
    let running = options.job("await-kill", folder.path(), dice.roll())?.limit(LIMIT).spawn();
    let Some(ranks) = within(LIMIT, || remains::registered(folder.path(), options.ranks)) else {
        return Err(format!("the ranks did not start: {}", running.wait()).into());
    };
    let victim = dice.below(ranks.len());
    std::thread::sleep(Duration::from_micros(dice.below(200_000) as u64));

    let survivors = || (0..ranks.len()).filter(|&rank| rank != victim);
    let has_heard = |rank: usize| folder.path().join(format!("heard.{rank}")).exists();
    let is_free = |rank: usize| has_heard(rank) || state_of(ranks[rank].pid).is_none();
    if (0..ranks.len()).any(is_free) {
        return Err(format!("a rank ended before the kill: {}", running.wait()).into());
    }
    let start = Instant::now();
    kill_process(ranks[victim].pid, Signal::KILL)?;
    within(LIMIT, || survivors().all(is_free).then_some(()));
    let (delay, outcome) = (start.elapsed(), running.wait());

    let heard = survivors().filter(|&rank| has_heard(rank)).count();
    // Only an MPI launcher ends survivors before they can speak.
    let all_heard = options.path.is_mpi() || heard == survivors().count();
    let has_failed = outcome.status.is_some_and(|status| !status.success());
    let is_faulty = ["soak: ", "panicked"].iter().any(|word| outcome.stderr.contains(word));
    if !all_heard || !has_failed || is_faulty {
        return Err(outcome.to_string().into());
    }
    remains::check_gone(&ranks)?;
    Ok((delay, heard))
}

/// One rank of a short job. It runs programs until it is killed, or loses a peer.
pub fn play(folder: &Path, seed: u64) -> Verdict {
    let world = comm_api::init()?;
    remains::register(folder, world.rank())?;
    let mut dice = Dice::new(seed);
    loop {
        let program = Program { seed: dice.roll(), steps: 1000, longest: 200_000 };
        match program.run(&world, &mut Tally::default()) {
            Ok(()) => {}
            Err(Fault::Failed(error)) if error.kind() == ErrorKind::PeerLost => {
                fs::write(folder.join(format!("heard.{}", world.rank())), "")?;
                std::process::exit(1);
            }
            Err(fault) => return Err(fault.to_string().into()),
        }
    }
}
