//! What many pending receives cost the rank that has started them, besides time.

use std::time::{Duration, Instant};

use comm_api::Result;
use comm_api::prelude::*;
use rustix::time::{ClockId, clock_gettime};

/// How long rank 1 keeps rank 0 waiting, in [`idle_share`].
const IDLE_TIME: Duration = Duration::from_secs(2);

/// The bytes of resident memory that rank 0 gains for each of `count` receives in a scope. It must
/// be the first such call of its process.
pub fn bytes_for_each(world: &AnyCommunicator, count: usize) -> Result<f64> {
    let resident_bytes = || {
        let status = std::fs::read_to_string("/proc/self/status").expect("a /proc file");
        let field = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).expect("a field");
        1024.0 * field.trim_end_matches("kB").trim().parse::<f64>().expect("a size")
    };
    let mut values = vec![u64::MAX; count];
    let before = resident_bytes();
    with_pending(world, &mut values, || Ok((resident_bytes() - before) / count as f64))
}

/// The share of a core that rank 0 uses while it waits with `count` receives pending.
pub fn idle_share(world: &AnyCommunicator, count: usize) -> Result<f64> {
    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).expect("a time");
    with_pending(world, &mut vec![u64::MAX; count], || {
        if world.rank() == 1 {
            std::thread::sleep(IDLE_TIME);
            return world.tagged(1).send(&0u8, 0).map(|()| 0.0);
        }
        let start = Instant::now();
        let used_before = cpu_time();
        world.tagged(1).start_recv(0u8, 1).wait()?;
        Ok((cpu_time() - used_before).div_duration_f64(start.elapsed()))
    })
}

/// Runs `measure` on both ranks, while rank 0 has a receive pending for each of `values`.
fn with_pending(
    world: &AnyCommunicator,
    values: &mut [u64],
    measure: impl FnOnce() -> Result<f64>,
) -> Result<f64> {
    let count = values.len() as u64;
    let figure = world.scope(|scope| {
        if world.rank() == 0 {
            for value in &mut *values {
                scope.start_recv(value, 1);
            }
        }
        world.barrier()?;
        let figure = measure()?;
        world.barrier()?;
        if world.rank() == 1 {
            for value in 0..count {
                world.send(&value, 0)?;
            }
        }
        Ok(figure)
    })?;
    assert!(world.rank() == 1 || values.iter().copied().eq(0..count), "a wrong message");
    Ok(figure)
}
