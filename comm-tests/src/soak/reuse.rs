//! Duplicates and drops for as long as it is asked to, leaving behind all that could confuse a later
//! group that is given the same MPI tags or shared memory.

use std::collections::VecDeque;

use comm_api::ErrorKind;
use comm_api::prelude::*;

use super::{Dice, Fault};

/// How many dropped groups a rank goes on holding, and sending on.
const HELD: usize = 8;

/// Makes `cycles` duplicates of `world`. Every message holds its cycle's number, so a late one shows.
pub fn duplicate_and_drop(world: &AnyCommunicator, seed: u64, cycles: u64) -> Result<(), Fault> {
    let (rank, size, mut dice) = (world.rank(), world.size(), Dice::new(seed));
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    // Rank 0 holds this one throughout.
    let oldest = Some(world.duplicate()?).filter(|_| rank == 0);
    let mut held = VecDeque::new();
    for cycle in 0..cycles {
        let (group, mut received, mut sum) = (world.duplicate()?, u64::MAX, cycle);
        group.send_recv(&mut received, previous, &cycle, next)?;
        group.all_reduce(&mut sum, ReduceOp::Sum)?;
        if (received, sum) != (cycle, cycle * size as u64) {
            return Err(Fault::Wrong(format!("cycle {cycle} got {received} and a sum of {sum}")));
        }
        let (action, actor) = (dice.below(512), dice.below(size));
        match action {
            _ if actor != rank => {}
            0..32 => send_unreceived(&group, next)?,
            32..64 => held.push_back(group),
            64..96 => held.iter().take(2).try_for_each(|old| send_unreceived(old, next))?,
            // This sends the first message of a collective that nobody else makes.
            96 => expect_dropped(group.all_reduce(&mut [u64::MAX; 4096], ReduceOp::Sum))?,
            _ => {}
        }
        if held.len() > HELD {
            held.pop_front();
        }
    }
    oldest.map_or(Ok(()), |oldest| expect_dropped(oldest.recv(&mut 0u64, previous)))?;
    Ok(world.barrier()?)
}

/// The receiver drops the group, or has, so the sender may or may not be told.
fn send_unreceived(group: &AnyCommunicator, to: usize) -> Result<(), Fault> {
    group.send(&u64::MAX, to).or_else(|error| expect_dropped(Err(error)))
}

fn expect_dropped(outcome: comm_api::Result<()>) -> Result<(), Fault> {
    match outcome {
        Err(error)
            if error.kind() == ErrorKind::PeerLost && error.to_string().contains("has dropped") =>
        {
            Ok(())
        }
        other => Err(Fault::Wrong(format!("a call on a group that peers dropped gave {other:?}"))),
    }
}
