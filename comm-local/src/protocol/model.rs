//! The protocol under loom, which tries the interleavings and weak-memory outcomes. It reports a race
//! on a slot, and a lost wake-up as a deadlock, since sleeps here have no time limit.

use std::sync::Arc;
use std::sync::atomic::Ordering::{self, Relaxed, SeqCst};
use std::time::Duration;

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU32;
use loom::sync::{Condvar, Mutex};

use super::{Bell, Consumer, Producer, Round, SLOTS, Word};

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
        self.woken.notify_one();
    }
}

#[derive(Default)]
struct Slot {
    stamp: Futex,
    data: UnsafeCell<usize>,
}

impl Slot {
    fn write(&self, value: usize) {
        // SAFETY: loom fails the test before this runs if another access may be concurrent.
        self.data.with_mut(|data| unsafe { *data = value });
    }

    fn read(&self) -> usize {
        // SAFETY: as for `write`.
        self.data.with(|data| unsafe { *data })
    }
}

#[derive(Default)]
struct Rank {
    bell: Futex,
    taken: Futex,
    slots: [Slot; SLOTS],
}

fn sleep_until<T>(bell: &Futex, mut look: impl FnMut() -> Option<T>) -> T {
    loop {
        if let Some(found) = look().or_else(|| Bell(bell).sleep_unless(Duration::MAX, &mut look)) {
            return found;
        }
    }
}

fn check(
    size: usize,
    preemptions: usize,
    body: impl Fn(&[Rank], usize) + Copy + Send + Sync + 'static,
) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(move || {
        #[expect(clippy::arc_with_non_send_sync, reason = "loom's threads are coroutines")]
        let ranks: Arc<Vec<Rank>> = Arc::new((0..size).map(|_| Rank::default()).collect());
        let spawn = |rank| {
            let ranks = ranks.clone();
            loom::thread::spawn(move || body(&ranks, rank))
        };
        let threads: Vec<_> = (1..size).map(spawn).collect();
        body(&ranks, 0);
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

fn rounds(ranks: &[Rank], rank: usize, count: usize) {
    let mut round = Round::default();
    for number in 0..count {
        let payload = |round: Round, of| &ranks[round.home(of, ranks.len())].slots[round.slot()];
        payload(round.next(), rank).write(10 * number + rank);
        round.enter(&ranks[rank].slots[round.next().slot()].stamp);
        let complete = || ranks.iter().all(|peer| round.has(&peer.slots[round.slot()].stamp));
        if complete() {
            ranks.iter().for_each(|peer| Bell(&peer.bell).ring());
        } else {
            sleep_until(&ranks[rank].bell, || complete().then_some(()));
        }
        for peer in 0..ranks.len() {
            assert_eq!(payload(round, peer).read(), 10 * number + peer);
        }
    }
}

#[test]
fn two_ranks_reuse_their_slots() {
    check(2, 3, |ranks, rank| rounds(ranks, rank, SLOTS + 1));
}

#[test]
fn the_last_of_three_ranks_wakes_the_others() {
    check(3, 2, |ranks, rank| rounds(ranks, rank, 1));
}

#[test]
fn a_ring_that_fills_up_loses_nothing() {
    check(2, 3, |ranks, rank| {
        let (cells, taken) = (&ranks[0].slots, &ranks[1].taken);
        let (own, other) = (&ranks[rank].bell, Bell(&ranks[1 - rank].bell));
        let (mut producer, mut consumer) = (Producer::<2>::default(), Consumer::<2>::default());
        for message in 0..4 {
            if rank == 0 {
                let cell = &cells[sleep_until(own, || producer.vacant(taken, drop))];
                cell.write(message);
                producer.publish(&cell.stamp, &other);
            } else {
                let cell = &cells[consumer.cell()];
                sleep_until(own, || consumer.is_filled(&cell.stamp).then_some(()));
                assert_eq!(cell.read(), message);
                consumer.release(taken, &other);
            }
        }
    });
}

#[test]
#[should_panic(expected = "Causality violation")]
fn the_model_catches_a_slot_that_is_refilled_too_soon() {
    check(2, 2, |ranks, rank| {
        rounds(ranks, rank, 1);
        ranks[rank].slots[1].write(0);
    });
}
