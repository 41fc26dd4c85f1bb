//! Metrics, and their sampling.

use std::time::{Duration, Instant};

use comm_api::prelude::*;

use crate::{config, on_threads};

fn totals(comm: &AnyCommunicator) -> Vec<String> {
    let line =
        |m: &comm_api::Metric| format!("{}:{} {} {}", m.label, m.operation, m.calls, m.bytes);
    comm.metrics().iter().map(line).collect()
}

#[test]
fn calls_and_bytes_add_up_by_label_and_operation() {
    on_threads(3, |comm| {
        let (a, b) = (comm.labeled("a"), comm.labeled("b"));
        b.all_reduce(&mut [0f32; 5], ReduceOp::Sum)?;
        drop(b.start_all_reduce([0f64; 2], ReduceOp::Max));
        a.all_reduce(&mut 0u8, ReduceOp::Sum)?;
        a.all_gather_base(&mut [0i16; 6], &[0i16; 2])?;
        a.broadcast(&mut 0u8, 3).unwrap_err();
        comm.barrier()?;
        let expected =
            [":barrier 1 0", "a:all_gather_base 1 12", "a:all_reduce 1 1", "b:all_reduce 2 36"];
        assert_eq!(totals(&comm), expected);

        let table = a.metrics().to_string();
        let rows: Vec<Vec<_>> = table.lines().map(|row| row.split_whitespace().collect()).collect();
        assert_eq!(rows[0], ["label", "operation", "calls", "bytes", "timed", "time", "mean"]);
        assert_eq!(rows[4][..5], ["b", "all_reduce", "2", "36", "2"]);
        Ok(())
    });
}

#[test]
fn a_reset_reaches_clones_but_not_other_communicators() {
    on_threads(2, |comm| {
        let other = comm.duplicate()?;
        other.barrier()?;
        comm.labeled("a").reset_metrics();
        assert!(comm.metrics().is_empty());
        assert_eq!(totals(&other), [":barrier 1 0"]);
        comm.barrier()?;
        assert_eq!(totals(&comm), [":barrier 1 0"]);
        Ok(())
    });
}

#[test]
fn time_is_that_of_the_call() {
    const DELAY: Duration = Duration::from_millis(200);
    let times = on_threads(2, |comm| {
        let start = Instant::now();
        // Rank 1 sleeps only once it knows that rank 0 is in its call.
        match comm.rank() {
            0 => comm.send_recv(&mut 0u8, 1, &0u8, 1)?,
            _ => {
                comm.recv(&mut 0u8, 0)?;
                std::thread::sleep(DELAY);
                comm.send(&0u8, 0)?;
            }
        }
        Ok((comm.metrics()[0].time, start.elapsed()))
    });
    // Loose only by the calibration of the cycle counter: load cannot break either bound.
    let (time, elapsed) = times[0];
    assert!(DELAY / 2 <= time && time <= elapsed * 2, "{time:?} of {elapsed:?}");
}

#[test]
fn sampling_times_every_nth_call_and_counts_all() {
    for (every, timed) in [(0, 7), (1, 7), (3, 3), (7, 1), (u64::MAX, 1)] {
        let results = comm_api::launch_with(config().sample_every(every), 2, |world| {
            let comm = world.duplicate()?; // which inherits the setting
            for _ in 0..7 {
                comm.labeled("a").all_reduce(&mut 0u32, ReduceOp::Sum)?;
                comm.labeled("b").all_reduce(&mut 0u32, ReduceOp::Sum)?;
            }
            let counts = comm.metrics().iter().map(|m| (m.calls, m.bytes, m.timed_calls)).collect();
            comm_api::Result::<Vec<_>>::Ok(counts)
        });
        assert_eq!(results.unwrap(), [[(7, 28, timed); 2]; 2], "every {every}");
    }
}
