//! The slot array, the region and the channel under loom, which tries their interleavings and
//! weak-memory outcomes. Only the memory is a stand-in. A race on a payload is a causality
//! violation, and a lost wake-up is a deadlock, since sleeps here have no time limit.

use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering::{self, AcqRel, Relaxed, SeqCst};
use std::time::Duration;

use comm_core::backend::{Fingerprint, Verdict};
use comm_core::base::Settings;
use comm_core::wait::{ExitReason, Pace, Wait};
use comm_core::{ErrorKind, Result};
use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU32, AtomicU64};
use loom::sync::{Condvar, Mutex};

use crate::Node;
use crate::channel::{Channel, FrameLen};
use crate::direct::Access;
use crate::mapping::Memory;
use crate::protocol::{MessageBell, Round, Word};
use crate::region::Region;
use crate::slots::SlotArray;

/// An atomic with the kernel's side of a futex.
#[derive(Default)]
struct Futex {
    value: AtomicU32,
    queue: Mutex<()>,
    woken: Condvar,
}

impl Word for Futex {
    fn get(&self, order: Ordering) -> u32 {
        self.value.load(order)
    }

    fn set(&self, value: u32, order: Ordering) {
        self.value.store(value, order);
    }

    fn swap(&self, value: u32) -> u32 {
        self.value.swap(value, Relaxed)
    }

    fn increment(&self) -> u32 {
        self.value.fetch_add(1, AcqRel) + 1
    }

    fn fence() {
        loom::sync::atomic::fence(SeqCst);
    }

    fn sleep(&self, value: u32, _limit: Duration) {
        let queue = self.queue.lock().unwrap();
        if self.value.load(Relaxed) == value {
            drop(self.woken.wait(queue).unwrap());
        }
    }

    fn wake(&self) {
        let _queue = self.queue.lock().unwrap();
        self.woken.notify_all();
    }
}

/// Loom's objects must exist before its threads do, so each offset is given one of these on first
/// use.
struct Pool<T> {
    cells: Vec<T>,
    by_offset: std::sync::Mutex<HashMap<usize, usize>>,
}

impl<T> Pool<T> {
    fn new(len: usize, make: impl FnMut() -> T) -> Self {
        Self { cells: std::iter::repeat_with(make).take(len).collect(), by_offset: <_>::default() }
    }

    fn at(&self, offset: usize) -> &T {
        let mut by_offset = self.by_offset.lock().unwrap();
        let next = by_offset.len();
        &self.cells[*by_offset.entry(offset).or_insert(next)]
    }
}

const LONGEST: usize = 1024;

struct Model {
    words: Pool<Futex>,
    longs: Pool<AtomicU64>,
    payloads: Pool<UnsafeCell<[u8; LONGEST]>>,
}

impl Memory for Model {
    type Word = Futex;

    fn word(&self, at: usize) -> &Futex {
        self.words.at(at)
    }

    fn get_u64(&self, at: usize) -> u64 {
        self.longs.at(at).load(Relaxed)
    }

    fn set_u64(&self, at: usize, value: u64) {
        self.longs.at(at).store(value, Relaxed);
    }

    unsafe fn bytes(&self, at: usize, len: usize) -> &[u8] {
        // SAFETY: loom fails the test before this runs if a write may be concurrent.
        self.payloads.at(at).with(|bytes| unsafe { &(&*bytes)[..len] })
    }

    unsafe fn bytes_mut(&self, at: usize, len: usize) -> &mut [u8] {
        // SAFETY: likewise, for any other access.
        self.payloads.at(at).with_mut(|bytes| unsafe { &mut (&mut *bytes)[..len] })
    }

    // An exit reason would take a hundred atomics, and decides nothing.
    fn write_text(&self, _: usize, _: usize, _: &str) {}

    fn read_text(&self, _: usize, _: usize) -> String {
        String::new()
    }
}

/// Runs `body` on each rank of a group, in every order with up to this many preemptions.
fn check(size: usize, preemptions: usize, body: fn(&Arc<Region<Model>>)) {
    check_with_tree((size, size), preemptions, body);
}

#[expect(clippy::arc_with_non_send_sync, reason = "loom's threads are coroutines")]
fn check_with_tree(
    (size, fan_in): (usize, usize),
    preemptions: usize,
    body: fn(&Arc<Region<Model>>),
) {
    let nodes: Vec<_> = Node::for_threads(size).unwrap().into_iter().map(Arc::new).collect();
    let mut model = loom::model::Builder::new();
    (model.preemption_bound, model.max_branches) = (Some(preemptions), 10_000);
    model.check(move || {
        let memory = Arc::new(Model {
            words: Pool::new(96, Futex::default),
            longs: Pool::new(16, AtomicU64::default),
            payloads: Pool::new(24, || UnsafeCell::new([0; LONGEST])),
        });
        let offset = nodes[0].reserve(size).unwrap();
        let attach = |(rank, node): (usize, &Arc<Node>)| {
            let (local_ranks, pace) = ((0..size).collect(), Pace::default());
            let region =
                Region::over(memory.clone(), node.clone(), offset, local_ranks, rank, pace);
            let mut region = region.unwrap();
            region.geometry.fan_in = fan_in;
            Arc::new(region)
        };
        // Leaked by a failure, after which loom must not be called.
        let regions = ManuallyDrop::new(Vec::from_iter(nodes.iter().enumerate().map(attach)));
        let spawn = |region: &Arc<Region<Model>>| {
            let region = SameThread(region.clone());
            loom::thread::Builder::new()
                .stack_size(1 << 15)
                .spawn(move || body(region.get()))
                .unwrap()
        };
        let threads: Vec<_> = regions.iter().map(spawn).collect();
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        drop(ManuallyDrop::into_inner(regions));
    });
}

struct SameThread<T>(T);

// SAFETY: loom's threads are coroutines of the test's own.
unsafe impl<T> Send for SameThread<T> {}

impl<T> SameThread<T> {
    fn get(&self) -> &T {
        &self.0
    }
}

/// One call of `rounds` rounds, in each of which every rank reads what every other wrote.
fn call(
    slots: &mut SlotArray<Model>,
    region: &Region<Model>,
    call: u64,
    rounds: usize,
) -> Result<Verdict> {
    let settings = Settings { timeout: None, warn_after: None, ..Settings::default() };
    let (wait, byte) =
        (Wait::new(&"a call", region.rank, &settings), |index, rank| (10 * index + rank) as u8);
    // Too long to share the header's line, so that two ranks trade their payload areas.
    slots.run(
        Fingerprint { call, shape: 0 },
        crate::slots::Plan { rounds, slot_bytes: 64 },
        &wait,
        |step| {
            for peer in (0..region.geometry.size).filter(|_| step.index > 0) {
                assert_eq!(step.inbox.read(peer, 63, 1), [byte(step.index - 1, peer)]);
            }
            step.outbox.fill(byte(step.index, region.rank));
        },
    )
}

#[test]
fn two_ranks_reuse_their_slots() {
    check(2, 3, |region| {
        assert_eq!(call(&mut SlotArray::new(region.clone()), region, 1, 3).unwrap(), Verdict::Done);
    });
}

#[test]
fn a_disagreement_is_seen_by_both_and_the_next_call_works() {
    check(2, 2, |region| {
        let mut slots = SlotArray::new(region.clone());
        assert_eq!(call(&mut slots, region, region.rank as u64, 2).unwrap(), Verdict::Differ);
        assert_eq!(call(&mut slots, region, 7, 1).unwrap(), Verdict::Done);
    });
}

#[test]
fn the_last_of_three_ranks_wakes_the_others() {
    check(3, 2, |region| {
        assert_eq!(call(&mut SlotArray::new(region.clone()), region, 1, 1).unwrap(), Verdict::Done);
    });
}

#[test]
fn a_tree_of_two_levels_ends_each_round_and_gives_its_verdict() {
    check_with_tree((3, 2), 1, |region| {
        let mut slots = SlotArray::new(region.clone());
        assert_eq!(call(&mut slots, region, region.rank as u64 % 2, 1).unwrap(), Verdict::Differ);
        assert_eq!(call(&mut slots, region, 7, 2).unwrap(), Verdict::Done);
    });
}

#[test]
fn a_rank_that_leaves_after_a_call_is_not_lost_to_it() {
    check(2, 2, |region| {
        assert_eq!(call(&mut SlotArray::new(region.clone()), region, 1, 1).unwrap(), Verdict::Done);
        region.leave(&ExitReason::new("done"));
    });
}

#[test]
fn a_rank_that_leaves_before_a_call_wakes_its_peer() {
    check(2, 3, |region| match region.rank {
        0 => region.leave(&ExitReason::new("done")),
        _ => {
            let error = call(&mut SlotArray::new(region.clone()), region, 1, 1).unwrap_err();
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::PeerLost, &[0][..]));
        }
    });
}

#[test]
fn an_owner_that_revokes_has_its_buffer_to_itself() {
    const BUFFER: usize = usize::MAX / 2;
    check(2, 4, |region| {
        let access = Access::offer(region, Round::default());
        // SAFETY: this is what is checked: loom fails if the two borrows can race.
        let write = || unsafe { region.memory.bytes_mut(BUFFER, 1).fill(1) };
        if region.rank == 1 {
            access.within(write);
            return;
        }
        access.revoke();
        if access.accessors().next().is_none() {
            write();
        }
    });
}

#[test]
fn a_channel_that_fills_up_loses_nothing() {
    // One more than its cells, each too long for a cell, so that buffers are handed back and used
    // again.
    const FRAMES: u8 = 9;
    check(2, 1, |region| {
        let mut channel = Channel::new(region.memory.clone(), region.rank == 1);
        let (own, other) = (bell(region, region.rank), bell(region, 1 - region.rank));
        for frame in 0..FRAMES {
            let fill = |head: &mut [u8], body: &mut [u8]| {
                [head, body].into_iter().for_each(|bytes| bytes.fill(frame))
            };
            let take = |head: &[u8], body: &[u8]| {
                assert_eq!((head, body), (&[frame; 8][..], &[frame; LONGEST][..]));
                Ok(true)
            };
            sleep_until(&own, || match region.rank {
                0 => channel.try_send(FrameLen { head: 8, body: LONGEST }, fill),
                _ => channel.try_recv(take).unwrap().is_some(),
            });
            other.ring();
        }
    });
}

/// The channel has the low offsets.
fn bell(region: &Region<Model>, rank: usize) -> MessageBell<'_, Futex> {
    let [armed, rung] = [0, 1].map(|word| region.memory.word(usize::MAX - 2 * rank - word));
    MessageBell { armed, rung }
}

fn sleep_until(bell: &MessageBell<'_, Futex>, mut attempt: impl FnMut() -> bool) {
    let mut is_done = attempt();
    while !is_done {
        bell.sleep_unless(Duration::MAX, || {
            is_done = attempt();
            is_done
        });
    }
}

#[test]
fn two_threads_on_one_bell_both_wake() {
    check(3, 2, |region| {
        let (bell, flag) = (bell(region, 0), |rank| region.memory.word(usize::MAX / 2 + rank));
        match region.rank {
            0 => [1, 2].into_iter().for_each(|rank| {
                flag(rank).set(1, Relaxed);
                bell.ring();
            }),
            rank => sleep_until(&bell, || flag(rank).get(Relaxed) == 1),
        }
    });
}

#[test]
#[should_panic(expected = "Causality violation")]
fn the_model_catches_a_slot_that_is_refilled_too_soon() {
    check(2, 2, |region| {
        // A second slot array starts again at the first round's slot, which the peer may be
        // reading.
        (0..2).for_each(|_| _ = call(&mut SlotArray::new(region.clone()), region, 1, 1));
    });
}
