//! Each rank sends to a few others, which do not know that it will. This is the "NBX" exchange of
//! Hoefler, Siebert and Lumsdaine, whose cost does not grow with the ranks that have nothing to
//! say.
//!
//! A synchronous send ends only once it has been received. So a rank whose sends have all ended
//! starts a barrier, and when that barrier ends, no message is left anywhere.

use comm_api::prelude::*;
use comm_api::{Result, test_all, wait_all};

const ROUNDS: usize = 6;

/// A message, with the rank that it goes to or comes from.
type Letter = (usize, Vec<usize>);

pub fn run(world: &AnyCommunicator) -> Result<()> {
    for round in 0..ROUNDS {
        // A rank may begin the next round while others still look for this one's messages.
        let comm = world.tagged(10 + round as u32 % 2);
        let mut received = exchange(&comm, letters_from(world.rank(), world.size(), round))?;
        received.sort();

        let mut expected = Vec::new();
        for sender in 0..world.size() {
            for (receiver, data) in letters_from(sender, world.size(), round) {
                if receiver == world.rank() {
                    expected.push((sender, data));
                }
            }
        }
        expected.sort();
        assert_eq!(received, expected);
    }
    Ok(())
}

/// Sends `outgoing`, and returns all that the ranks have sent to this one.
fn exchange(comm: &AnyCommunicator, outgoing: Vec<Letter>) -> Result<Vec<Letter>> {
    let synchronous = comm.synchronous();
    let mut sends = Vec::new();
    for (receiver, data) in outgoing {
        sends.push(synchronous.start_send(data, receiver));
    }

    let mut received = Vec::new();
    while !test_all(&sends) {
        receive_if_any(comm, &mut received)?;
    }
    wait_all(sends)?;

    let barrier = comm.start_barrier();
    while !barrier.is_done() {
        receive_if_any(comm, &mut received)?;
    }
    barrier.wait()?;
    Ok(received)
}

fn receive_if_any(comm: &AnyCommunicator, received: &mut Vec<Letter>) -> Result<()> {
    let Some(message) = comm.probe(None)? else {
        std::thread::yield_now();
        return Ok(());
    };
    let mut data = vec![0; message.shape[0]];
    comm.recv(&mut data, message.src)?;
    received.push((message.src, data));
    Ok(())
}

/// From none to two letters, of different lengths, to ranks that change from round to round.
fn letters_from(sender: usize, ranks: usize, round: usize) -> Vec<Letter> {
    let letter = |number: usize| {
        let receiver = (sender * 7 + round + number * 3) % ranks;
        (receiver, vec![sender * 100 + round; (sender + number * 5) % 8])
    };
    (0..(sender + round) % 3).map(letter).collect()
}
