//! Counts primes in a task farm. Tasks differ in length, so rank 0 gives the next to whichever rank answers
//! first. A tag keeps the order to stop apart from the tasks.

use comm_api::prelude::*;
use comm_api::{Result, wait_any};

/// Task `i` counts the primes from `i * WIDTH` up to the next task's.
const TASKS: usize = 50;
const WIDTH: usize = 2_000;
const PRIMES_BELOW_100_000: usize = 9_592;

const TASK: u32 = 1;
const RESULT: u32 = 2;
const STOP: u32 = 3;

pub fn run(world: &AnyCommunicator) -> Result<()> {
    let counts = match world.rank() {
        0 if world.size() == 1 => (0..TASKS).map(count_primes).collect(),
        0 => deal(world)?,
        _ => return work(world),
    };
    assert_eq!(counts.iter().sum::<usize>(), PRIMES_BELOW_100_000);
    Ok(())
}

fn deal(world: &AnyCommunicator) -> Result<Vec<usize>> {
    let mut tasks = 0..TASKS;
    let mut give = |worker| match tasks.next() {
        Some(task) => world.tagged(TASK).send(&task, worker),
        None => world.tagged(STOP).send(&0usize, worker),
    };
    (1..world.size()).try_for_each(&mut give)?;

    let mut counts = vec![0; TASKS];
    for _ in 0..TASKS {
        let mut result = [0usize; 2];
        let worker = world.tagged(RESULT).recv_any(&mut result)?;
        let [task, count] = result;
        counts[task] = count;
        give(worker)?;
    }
    Ok(counts)
}

/// A receive takes one tag, so a worker waits on two.
fn work(world: &AnyCommunicator) -> Result<()> {
    let stop = world.tagged(STOP).start_recv(0usize, 0);
    loop {
        let task = world.tagged(TASK).start_recv(0usize, 0);
        if wait_any([&task, &stop]) == Some(1) {
            assert!(task.cancel().is_ok(), "a task came after the order to stop");
            return stop.wait().map(drop);
        }
        let task = task.wait()?;
        world.tagged(RESULT).send(&[task, count_primes(task)], 0)?;
    }
}

fn count_primes(task: usize) -> usize {
    let is_prime = |&n: &usize| n > 1 && (2..=n.isqrt()).all(|divisor| n % divisor != 0);
    (task * WIDTH..(task + 1) * WIDTH).filter(is_prime).count()
}
