//! Messages in flight: who moves them, what they cost, and what errors, warnings and traces say of them.

use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake};
use std::thread::{self, Thread, sleep};
use std::time::Duration;

use comm_api::ErrorKind::Timeout;
use comm_api::prelude::*;
use comm_api::{Result, Transfer};
use comm_tests::harness::path::Path;
use serde_json::Value;

use crate::marks::{Marks, eventually};
use crate::props::{SETTLE, assert_idle};
use crate::scenario::{DEADLINE, Rank, Scenario, expect};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("a_receive_that_times_out_names_the_waiting_tags", 3, |rank| {
        time_out(rank, |comm, src| comm.recv(&mut 0u8, src))
    }),
    Scenario::new("a_started_receive_that_times_out_names_the_waiting_tags", 3, |rank| {
        time_out(rank, |comm, src| comm.start_recv(0u8, src).wait().map(drop))
    }),
    Scenario::new("a_pending_receive_uses_under_1_percent_of_a_core", 3, idle).on(Path::PROCESSES),
    Scenario::new("differing_labels_warn_once", 2, mislabel).judged(|stage| {
        let outcome = stage.job().run();
        outcome.assert_success().assert_prints_all(&["recv \"bias\" from rank 1", "`tagged`"]);
        assert_eq!(outcome.stderr.matches("warning").count(), 1, "{outcome}");
    }),
    Scenario::new("traces_and_metrics_cover_messages_in_flight", 2, trace_in_flight).judged(
        |stage| {
            let job = stage.job().env("COMM_TRACE_DIR", &stage.marks.0);
            job.run().assert_success().assert_prints("recv \"slow\" from rank 1 with tag 7 has");
        },
    ),
    Scenario::new(
        "traces_keep_old_messages_that_are_pending_or_have_failed",
        1,
        trace_old_messages,
    )
    .on(&[Path::Local])
    .judged(|stage| _ = stage.job().env("COMM_TRACE_DIR", &stage.marks.0).run().assert_success()),
    Scenario::new("a_collective_runs_unattended_after_many_prompt_waits", 2, stop_waiting_at_once)
        .on(&[Path::Threads]),
    Scenario::new("a_message_moves_while_its_ranks_make_no_call", 2, move_unattended),
    Scenario::new("an_awaited_message_wakes_its_task", 2, await_alone),
    Scenario::new("a_waker_waits_for_a_message_that_ended_with_its_own", 1, wait_in_a_waker)
        .on(&[Path::Threads]),
    Scenario::new("threads_message_on_clones_of_one_communicator", 3, message_from_threads),
];

/// One poll ends both receives, and the second one's waker waits for the first.
fn wait_in_a_waker(rank: &Rank) -> Result<()> {
    struct Waits(Mutex<Option<Work<u8>>>, Mutex<Vec<u8>>);
    impl Wake for Waits {
        fn wake(self: Arc<Self>) {
            let work = self.0.lock().unwrap().take().unwrap();
            self.1.lock().unwrap().push(work.wait().unwrap());
        }
    }
    let (first, mut second) = (rank.start_recv(0u8, 0), rank.start_recv(0u8, 0));
    let waits = Arc::new(Waits(Mutex::new(Some(first)), Mutex::default()));
    assert!(
        Pin::new(&mut second).poll(&mut Context::from_waker(&waits.clone().into())).is_pending()
    );
    rank.exchange([Transfer::send(&1u8, 0), Transfer::send(&2u8, 0)])?;
    assert_eq!(second.wait()?, 2);
    assert_eq!(eventually(|| waits.1.lock().unwrap().pop()), Some(1));
    Ok(())
}

/// The calls with this label in a rank's trace, if it has been written to the folder of the marks.
pub fn calls(marks: &Marks, rank: usize, label: &str) -> Vec<Value> {
    let text = marks.read(format!("rank-{rank}.jsonl")).unwrap_or_default();
    let lines = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    lines.filter(|line| line["label"] == label).collect()
}

/// Rank 1 has sent two other tags, and waits for rank 2. Rank 2's tag is none of rank 0's concern.
fn time_out(rank: &Rank, receive: fn(&AnyCommunicator, usize) -> Result<()>) -> Result<()> {
    let comm = rank.duplicate()?;
    for &tag in [&[][..], &[9, 5, 9], &[4]][rank.rank()] {
        comm.tagged(tag).send(&0u8, 0)?;
    }
    rank.meet("start");
    match rank.rank() {
        0 => {
            let words = [
                "recv from rank 1 with tag 3 timed out after 2 s",
                "rank 1 has not arrived (it is in recv \"batch\" from rank 2)",
                "messages are waiting with tags 5, 9",
            ];
            expect(receive(&comm.tagged(3).with_timeout(DEADLINE), 1), Timeout, &[1], &words);
            rank.marks.set("timed out");
        }
        1 => receive(&rank.labeled("batch"), 2)?,
        _ => {
            rank.marks.wait("timed out");
            rank.send(&0u8, 1)?;
        }
    }
    rank.conclude(Ok(()))
}

/// Rank 0 leaves its receive to the progress thread, and rank 1 waits for one from any rank.
fn idle(rank: &Rank) -> Result<()> {
    let comm = rank.with_timeout(None);
    let measure = || assert_idle(rank, || rank.meet("measured"));
    match rank.rank() {
        0 => {
            let work = comm.start_recv(0u8, 2);
            measure();
            work.wait().map(drop)
        }
        1 => thread::scope(|scope| {
            scope.spawn(measure);
            comm.start_recv_any(0u8).wait().map(drop)
        }),
        _ => {
            rank.meet("measured");
            (0..2).try_for_each(|dst| comm.send(&1u8, dst))
        }
    }
}

/// Only the last three pairs of labels differ. Every message arrives all the same.
fn mislabel(rank: &Rank) -> Result<()> {
    let pairs = [["", "a"], ["a", ""], ["a", "a"], ["bias", "weight"], ["b", "c"], ["c", "d"]];
    for (number, labels) in pairs.into_iter().enumerate() {
        let (comm, mut out) = (rank.labeled(labels[rank.rank()]), usize::MAX);
        match (rank.rank(), number) {
            (1, _) => comm.send(&number, 0)?,
            (_, 5) => assert_eq!(comm.start_recv(out, 1).wait()?, number),
            _ => comm.recv(&mut out, 1).map(|()| assert_eq!(out, number))?,
        }
    }
    Ok(())
}

/// The stall of a receive that nobody waits for writes the trace.
fn trace_in_flight(rank: &Rank) -> Result<()> {
    let (slow, metric) = (rank.labeled("slow").tagged(7), |label, operation| {
        rank.metrics().get(label, operation).map(|metric| (metric.calls, metric.bytes))
    });
    if rank.rank() == 1 {
        rank.marks.wait("traced");
        slow.start_send([1u32; 5], 0).wait()?;
        assert_eq!(metric("slow", "send"), Some((1, 20)));
        return Ok(());
    }
    rank.labeled("stop").tagged(8).start_recv_any([0u8; 3]).cancel().unwrap();
    let work = slow.with_warn_after(SETTLE).start_recv([0u32; 5], 1);
    let running = eventually(|| calls(&rank.marks, 0, "slow").pop()).expect("a trace");
    assert!(running["tag"] == 7 && running["src"] == 1, "{running}");
    assert!(running["end_ns"].is_null() && running["cancelled"].is_null(), "{running}");
    let stop = calls(&rank.marks, 0, "stop").pop().unwrap();
    assert!(stop["tag"] == 8 && stop["cancelled"] == true && stop["end_ns"].is_u64(), "{stop}");
    assert!(stop["error"].is_null() && stop["src"].is_null(), "{stop}");
    rank.marks.set("traced");
    work.wait()?;
    assert_eq!((metric("slow", "recv"), metric("stop", "recv")), (Some((1, 20)), None));
    Ok(())
}

/// Both receives leave the flight recorder's ring while they are pending. The mismatch writes the trace.
fn trace_old_messages(rank: &Rank) -> Result<()> {
    let pending = rank.labeled("pending").tagged(1).start_recv(0u8, 0);
    let failing = rank.labeled("failing").tagged(2).start_recv(0u8, 0);
    for _ in 0..1000 {
        rank.barrier()?;
    }
    rank.tagged(2).send(&0u16, 0)?;
    assert!(failing.wait().is_err());
    let [running] = &calls(&rank.marks, 0, "pending")[..] else { panic!("not traced once") };
    assert!(running["tag"] == 1 && running["end_ns"].is_null(), "{running}");
    let [failed] = &calls(&rank.marks, 0, "failing")[..] else { panic!("not traced once") };
    assert!(failed["tag"] == 2 && failed["error_kind"] == "Mismatch", "{failed}");

    pending.cancel().unwrap();
    assert!(rank.tagged(2).recv(&mut 0u8, 0).is_err());
    assert!(calls(&rank.marks, 0, "pending").is_empty(), "it is still traced as running");
    rank.tagged(2).recv(&mut 0u16, 0)
}

/// Rank 0's worker has learnt not to expect work, and must still run a call that nobody waits for.
fn stop_waiting_at_once(rank: &Rank) -> Result<()> {
    for round in 0..5 {
        for _ in 0..50 {
            rank.start_barrier().wait()?;
        }
        let work = rank.start_barrier();
        if rank.rank() == 0 {
            rank.marks.wait(format!("passed {round}"));
        }
        work.wait()?;
        if rank.rank() == 1 {
            rank.marks.set(format!("passed {round}"));
        }
    }
    Ok(())
}

const LONG: usize = 5 << 20;

/// Each rank in turn starts its end and then only watches the marks, while the other blocks in its own.
fn move_unattended(rank: &Rank) -> Result<()> {
    if rank.rank() == 0 {
        let send = rank.start_send(vec![1u8; LONG], 1);
        rank.marks.wait("received");
        let receive = rank.start_recv(send.wait()?, 1);
        rank.marks.wait("sent");
        assert!(receive.wait()? == vec![2; LONG]);
        return Ok(());
    }
    sleep(SETTLE);
    assert!(rank.recv_tensor(0)?.as_slice::<u8>()? == vec![1; LONG]);
    rank.marks.set("received");
    sleep(SETTLE);
    rank.send(&vec![2u8; LONG], 0)?;
    rank.marks.set("sent");
    Ok(())
}

/// Polls only when it has been woken.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (waker, mut future) = (Arc::new(Unpark(thread::current())).into(), pin!(future));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}

/// The last pause outlasts the progress thread of the rank that makes it.
fn await_alone(rank: &Rank) -> Result<()> {
    let (own, peer) = (rank.rank(), 1 - rank.rank());
    let quick = (0..200).map(|at| (at, Duration::ZERO));
    let rounds = quick.chain([(LONG, SETTLE), (1, SETTLE), (LONG, SETTLE * 7)]);
    block_on(async {
        for (round, (len, pause)) in rounds.enumerate() {
            let data = vec![round as u8; len];
            if round % 2 == own {
                sleep(pause);
                rank.start_send(data, peer).await?;
            } else {
                assert!(rank.start_recv_any(vec![255u8; len]).await? == (data, peer));
            }
        }
        Ok(())
    })
}

/// Each thread has a ring with its own tag, and all compete for the messages of a shared one. Collectives
/// run meanwhile.
fn message_from_threads(rank: &Rank) -> Result<()> {
    const THREADS: usize = 4;
    const ROUNDS: usize = 60;
    let (own, before, after) = (rank.rank(), (rank.rank() + 2) % 3, (rank.rank() + 1) % 3);
    let lane = |lane: usize| {
        let (comm, mut drawn) = (rank.tagged(lane as u32 + 1), Vec::new());
        for round in 0..ROUNDS {
            let len = if round % 20 == lane { 150_000 } else { [1, 0, 700, 9000][round % 4] };
            let of = |rank: usize| vec![(round * THREADS + lane) * 3 + rank; len];
            let (mut out, mut number) = (vec![0; len], 0);
            if (round + lane).is_multiple_of(2) {
                comm.send_recv(&mut out, before, &of(own), after)?;
            } else {
                let work = comm.start_recv(out, before);
                comm.send(&of(own), after)?;
                out = work.wait()?;
            }
            assert!(out == of(before), "round {round} of thread {lane}");
            let work = rank.start_send(round * THREADS + lane, after);
            assert_eq!(rank.recv_any(&mut number)?, before);
            drawn.push(work.wait().map(|_| number)?);
        }
        Result::Ok(drawn)
    };
    let mut drawn = thread::scope(|scope| {
        let threads: Vec<_> = (0..THREADS).map(|at| scope.spawn(move || lane(at))).collect();
        for round in 0..ROUNDS {
            let mut sum = round + own;
            rank.all_reduce(&mut sum, ReduceOp::Sum)?;
            assert_eq!(sum, 3 * round + 3);
        }
        threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Result<Vec<_>>>()
    })?
    .concat();
    drawn.sort_unstable();
    assert_eq!(drawn, Vec::from_iter(0..THREADS * ROUNDS));
    Ok(())
}
