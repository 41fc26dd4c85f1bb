//! The user's code, run by the library: subscribers, wakers and iterators that panic or call back.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use comm_api::ErrorKind::{Backend, PeerLost};
use comm_api::prelude::*;
use comm_api::{Result, Transfer};
use comm_tests::harness::path::Path;
use tracing::subscriber::with_default;
use tracing::{Level, Metadata, Subscriber};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::{Layer, SubscriberExt};

use crate::marks::eventually;
use crate::props::{SETTLE, assert_further_calls_fail};
use crate::scenario::{Rank, Scenario, Stage, expect};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("a_subscriber_panics_in_a_long_send", 2, panic_in_a_send).judged(warn_early),
    Scenario::new("a_subscriber_panics_in_a_collective", 3, |rank| {
        interrupt(rank, |comm| with_default(on(Level::WARN, || panic!("no")), || comm.barrier()))
    })
    .judged(warn_early),
    Scenario::new("a_subscriber_panics_on_a_span", 3, |rank| {
        interrupt(rank, |comm| with_default(on(Level::TRACE, || panic!("no")), || comm.barrier()))
    }),
    Scenario::new("an_iterator_panics", 3, |rank| {
        interrupt(rank, |comm| comm.exchange((0..1).map(|_| -> Transfer { panic!("no") })))
    }),
    Scenario::new("a_waker_panics", 2, panic_in_a_waker),
    Scenario::new("a_waker_aborts", 2, abort_in_a_waker),
    Scenario::new("a_waker_waits_behind_a_queued_call", 2, |rank| call_in_a_waker(rank, true)),
    Scenario::new("a_waker_calls_with_none_queued", 2, |rank| call_in_a_waker(rank, false)),
    Scenario::new("a_subscriber_calls_in_a_stall", 2, |rank| {
        call_in_a_subscriber(rank, Level::WARN)
    })
    .judged(warn_early),
    Scenario::new("a_subscriber_calls_in_a_span", 2, |rank| {
        call_in_a_subscriber(rank, Level::TRACE)
    }),
    Scenario::new("a_list_s_closure_calls", 2, |rank| call_in_a_list(rank, |comm| comm.barrier())),
    Scenario::new("a_list_s_closure_waits_for_a_later_call", 2, |rank| {
        call_in_a_list(rank, |comm| {
            let work = comm.start_barrier();
            // The worker takes the call, if this is not the worker.
            std::thread::sleep(SETTLE);
            comm_api::wait_any([&work]);
            work.wait()
        })
    }),
    Scenario::new("a_panic_s_payload_panics", 1, panic_with_a_bomb).on(&[Path::Threads]),
];

fn warn_early(stage: &Stage) {
    stage.job().env("COMM_WARN_AFTER", "1").run().assert_success();
}

/// A subscriber that runs `action` at each event and span of `level`.
fn on(level: Level, action: impl Fn() + Send + Sync + 'static) -> impl Subscriber {
    struct Action<F>(F);
    type Within<'a, S> = tracing_subscriber::layer::Context<'a, S>;
    impl<S: Subscriber, F: Fn() + 'static> Layer<S> for Action<F> {
        fn on_event(&self, _: &tracing::Event<'_>, _: Within<'_, S>) {
            self.0();
        }

        fn on_enter(&self, _: &tracing::Id, _: Within<'_, S>) {
            self.0();
        }
    }
    let filter = filter_fn(move |about: &Metadata<'_>| *about.level() == level);
    tracing_subscriber::registry().with(Action(action).with_filter(filter))
}

#[track_caller]
fn assert_ended_by_a_panic(comm: &AnyCommunicator) {
    let error =
        expect(comm.with_timeout(Duration::from_secs(5)).barrier(), Backend, &[], &["a panic"]);
    assert_further_calls_fail(comm, &error);
}

/// Rank 0's `call` panics, and it catches that. The others then need it.
fn interrupt(rank: &Rank, call: fn(&AnyCommunicator) -> Result<()>) -> Result<()> {
    let comm = rank.duplicate()?.with_timeout(None);
    if rank.rank() == 0 {
        assert!(catch_unwind(AssertUnwindSafe(|| call(&comm))).is_err());
        assert_ended_by_a_panic(&comm);
        rank.marks.set("panicked in a call");
    } else {
        rank.marks.wait("panicked in a call");
        expect(comm.recv(&mut [0u8], 0), PeerLost, &[0], &["a panic"]);
    }
    rank.barrier()
}

fn panic_in_a_send(rank: &Rank) -> Result<()> {
    let comm = rank.duplicate()?;
    if rank.rank() == 0 {
        let send =
            || with_default(on(Level::WARN, || panic!("no")), || comm.send(&vec![1u8; 1 << 20], 1));
        assert!(catch_unwind(AssertUnwindSafe(send)).is_err());
        rank.marks.set("caught");
        expect(comm.send(&vec![2u8; 1 << 20], 1), Backend, &[], &["send to rank 1", "a panic"]);
    } else {
        rank.marks.wait("caught");
        expect(comm.recv(&mut vec![0u8; 1 << 20], 0), PeerLost, &[0], &["a panic"]);
    }
    rank.barrier()
}

/// Has `work` run `action` when it ends.
fn when_done<T: Send + 'static>(work: &mut Work<T>, action: impl Fn() + Send + Sync + 'static) {
    struct Action<F>(F);
    impl<F: Fn()> Wake for Action<F> {
        fn wake(self: Arc<Self>) {
            self.0();
        }
    }
    let waker = Waker::from(Arc::new(Action(action)));
    assert!(Pin::new(work).poll(&mut Context::from_waker(&waker)).is_pending());
}

fn panic_in_a_waker(rank: &Rank) -> Result<()> {
    let comm = rank.duplicate()?.with_timeout(None);
    if rank.rank() == 1 {
        rank.marks.wait("polled");
        comm.barrier()?;
        expect(comm.barrier(), PeerLost, &[0], &["waker", "a panic"]);
        rank.marks.set("heard");
        return rank.barrier();
    }
    let (mut first, second) = (comm.start_barrier(), comm.start_barrier());
    when_done(&mut first, || panic!("the executor has gone"));
    rank.marks.set("polled");
    rank.marks.wait("heard");
    first.wait()?;
    expect(second.wait(), Backend, &[], &["waker", "a panic"]);
    rank.barrier()
}

/// The waker holds up the progress thread until the peer has heard of the abort and left. The thread
/// then looks for lost peers, and must not blame that peer.
fn abort_in_a_waker(rank: &Rank) -> Result<()> {
    let comm = rank.duplicate()?.with_timeout(None);
    if rank.rank() == 1 {
        rank.marks.wait("polled");
        comm.send(&0u8, 0)?;
        expect(comm.recv(&mut 0u8, 0), PeerLost, &[0], &["enough"]);
        rank.marks.set("left");
        return rank.barrier();
    }
    let mut first = comm.start_recv(0u8, 1);
    let second = comm.start_recv(0u8, 1);
    let marks = rank.marks.clone();
    when_done(&mut first, move || {
        comm.abort("enough");
        marks.wait("left");
        std::thread::sleep(SETTLE);
        marks.set("woken");
    });
    rank.marks.set("polled");
    rank.marks.wait("woken");
    // Waiting for `second` would poll it, and so end it before the progress thread could.
    std::thread::sleep(SETTLE);
    expect(second.wait(), Backend, &[0], &["enough"]);
    first.wait()?;
    rank.barrier()
}

fn call_in_a_waker(rank: &Rank, is_one_queued: bool) -> Result<()> {
    let comm = rank.duplicate()?.with_timeout(None);
    if rank.rank() == 1 {
        rank.marks.wait("polled");
        comm.barrier()?;
        match is_one_queued {
            true => drop(expect(comm.barrier(), PeerLost, &[0], &["a waker is waiting"])),
            false => comm.barrier()?,
        }
        return rank.barrier();
    }
    let (mut first, second) = (comm.start_barrier(), is_one_queued.then(|| comm.start_barrier()));
    let marks = rank.marks.clone();
    when_done(&mut first, move || marks.write("woken", format!("{:?}", comm.barrier())));
    rank.marks.set("polled");
    let outcome = rank.marks.wait("woken");
    match second {
        Some(second) => {
            assert!(outcome.starts_with("Err(Backend") && outcome.contains("a waker"), "{outcome}");
            expect(second.wait(), Backend, &[], &["a waker is waiting"]);
        }
        None => assert_eq!(outcome, "Ok(())"),
    }
    rank.barrier()
}

fn call_in_a_subscriber(rank: &Rank, level: Level) -> Result<()> {
    let comm = rank.duplicate()?.with_timeout(None);
    if rank.rank() == 0 {
        let (inner, words) = (comm.clone(), ["a tracing subscriber is waiting"]);
        let subscriber = on(level, move || drop(expect(inner.barrier(), Backend, &[], &words)));
        expect(with_default(subscriber, || comm.barrier()), Backend, &[], &words);
    }
    rank.meet("over");
    Ok(())
}

/// The closure of `start_coalesce` runs in its call's turn, so no later call can have one.
fn call_in_a_list(rank: &Rank, call: fn(&AnyCommunicator) -> Result<()>) -> Result<()> {
    let comm = rank.duplicate()?.with_timeout(None);
    let words = ["the closure of `start_coalesce` is waiting"];
    if rank.rank() == 0 {
        let inner = comm.clone();
        let work = comm.start_coalesce((), move |()| {
            expect(call(&inner), Backend, &[], &words);
            Vec::new()
        });
        expect(work.wait(), Backend, &[], &words);
    } else {
        expect(comm.recv(&mut 0u8, 0), PeerLost, &[0], &words);
    }
    rank.barrier()
}

fn panic_with_a_bomb(rank: &Rank) -> Result<()> {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            std::panic::panic_any(Bomb);
        }
    }
    let first = rank.start_coalesce((), |()| std::panic::panic_any(Bomb));
    let second = rank.start_barrier();
    eventually(|| second.is_done().then_some(())).expect("the worker goes on");
    assert!(first.is_done());
    expect(first.wait(), Backend, &[], &["a panic interrupted it"]);
    expect(second.wait(), Backend, &[], &["a panic interrupted it"]);
    Ok(())
}
