//! The engine's worlds on MPI. Each runs until MPI is finalized, even once its communicators have been
//! dropped: MPI tells nobody that a rank has gone, so the rank itself must go on answering.

use std::sync::Mutex;

use comm_core::base::lock;
use comm_core::wait::sleep_until;
use comm_engine::World;

use crate::ffi::{self, Private, Sum};

/// At exit, how often the ranks look for messages that are still on their way.
const DRAIN_ROUNDS: usize = 32;

static RUNNING: Mutex<Vec<(World, Private)>> = Mutex::new(Vec::new());

pub fn keep(world: World, comm: Private) {
    lock(&RUNNING).push((world, comm));
}

/// Runs the worlds until every rank has called this. Then it discards every message that was never
/// received, since MPI may complain of those when it is finalized, or wait for them.
pub fn stop_all() {
    let (worlds, mut comms): (Vec<World>, Vec<Private>) = lock(&RUNNING).drain(..).unzip();
    let barriers = comms.iter().map(|&comm| Sum::start(comm, [0; 2]).ok()).collect();
    finish_sums(barriers, &worlds);
    for world in &worlds {
        world.close();
    }

    for _ in 0..DRAIN_ROUNDS {
        let count_leftovers = |&comm: &Private| {
            comm.discard_unexpected();
            Sum::start(comm, [comm.unmatched(), ffi::test_abandoned() as i64]).ok()
        };
        let mut leftovers =
            finish_sums(comms.iter().map(count_leftovers).collect(), &[]).into_iter();
        comms.retain(|_| leftovers.next().flatten().is_some_and(|left| left != [0; 2]));
    }
}

/// Waits for `sums`, asleep and with no deadline, and polls `worlds` meanwhile. A sum is `None` if MPI
/// has failed.
fn finish_sums(mut sums: Vec<Option<Sum>>, worlds: &[World]) -> Vec<Option<[i64; 2]>> {
    let result = |sum: &mut Option<Sum>| sum.as_mut().map(Sum::test);
    sleep_until(None, || {
        for world in worlds {
            world.poll();
        }
        !sums.iter_mut().any(|sum| matches!(result(sum), Some(Ok(None))))
    });
    sums.iter_mut().map(|sum| result(sum)?.ok()?).collect()
}
