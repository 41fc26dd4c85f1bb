//! How soon a rank that has heard nothing for a long time answers a message.

use std::time::{Duration, Instant};

use comm_api::Result;
use comm_api::prelude::*;

const SILENCE: Duration = Duration::from_millis(400);

/// Which of rank 1's threads must wake.
#[derive(Clone, Copy)]
pub enum Sleeper {
    /// The program's own, in a blocking receive.
    Caller,
    /// The progress thread, while the program is busy elsewhere.
    ProgressThread,
}

/// On rank 0, the time of a synchronous send after the silence. That ends when rank 1 has answered.
pub fn answer_time(world: &AnyCommunicator, sleeper: Sleeper) -> Result<Duration> {
    world.barrier()?;
    if world.rank() == 0 {
        std::thread::sleep(SILENCE);
        let start = Instant::now();
        world.synchronous().send(&0u8, 1)?;
        return Ok(start.elapsed());
    }
    match sleeper {
        Sleeper::Caller => _ = world.recv(&mut 0u8, 0)?,
        Sleeper::ProgressThread => {
            let receive = world.start_recv(0u8, 0);
            std::thread::sleep(SILENCE + SILENCE / 4);
            receive.wait()?;
        }
    }
    Ok(Duration::ZERO)
}
