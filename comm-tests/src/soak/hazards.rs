//! The steps in which a rank forks, runs out of threads or descriptors, panics, or falls behind.
//!
//! All ranks of the world take them together. Those that end a communicator work on a duplicate.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use comm_api::prelude::*;
use comm_api::{ErrorKind, Transfer};
use tracing::{Event, Level, Metadata, Subscriber, span};

use super::group::{Group, Pending};
use super::system::{NoDescriptors, in_forked_child, without_threads};
use super::{Dice, Fault, Tally};

/// The label of the calls whose stall warning is part of the program.
pub const PLANTED: &str = "planted";

/// Passes if `outcome` is an error of this kind, with these words. Any other error is passed on.
fn expect<T>(outcome: comm_api::Result<T>, kind: ErrorKind, words: &str) -> Result<(), Fault> {
    match outcome {
        Err(error) if error.kind() == kind && error.to_string().contains(words) => Ok(()),
        Err(error) => Err(error.into()),
        Ok(_) => Err(Fault::Wrong(format!("a call passed that should fail with {words:?}"))),
    }
}

/// After `culprit` has ended `comm`, its calls must fail, and those of the peers that need it.
fn expect_ended(comm: &AnyCommunicator, culprit: usize, words: &str) -> Result<(), Fault> {
    match comm.rank() == culprit {
        true => expect(comm.recv_tensor((culprit + 1) % comm.size()), ErrorKind::Backend, words),
        false => expect(comm.recv_tensor(culprit), ErrorKind::PeerLost, words),
    }
}

/// Each rank's child is refused, drops all that it has inherited, and exits. The rest of the program
/// shows that this has changed nothing.
pub(super) fn fork(
    groups: &mut Vec<Option<Group>>,
    pending: &mut Vec<Pending>,
    tally: &mut Tally,
) -> Result<(), Fault> {
    let is_refused = |Group { comm, .. }: Group| {
        let outcomes = [
            comm.all_reduce(&mut 1000u32, ReduceOp::Sum),
            comm.send(&[1u8], 0),
            comm.start_barrier().wait(),
            comm.duplicate().map(drop),
        ];
        outcomes.into_iter().all(|it| expect(it, ErrorKind::Unsupported, "forked child").is_ok())
    };
    tally.forks += 1;
    let child = || {
        pending.clear();
        groups.drain(..).flatten().all(is_refused)
    };
    in_forked_child(child).map_err(Fault::Wrong)
}

/// One rank starts a call when it can have no thread.
pub(super) fn lack_threads(
    world: &AnyCommunicator,
    dice: &mut Dice,
    tally: &mut Tally,
) -> Result<(), Fault> {
    let (comm, culprit) = (world.duplicate()?, dice.below(world.size()));
    if comm.rank() == culprit {
        expect(without_threads(|| comm.start_barrier()).wait(), ErrorKind::Backend, "thread")?;
    }
    tally.thread_shortages += 1;
    expect_ended(&comm, culprit, "thread")
}

/// A new group must work in ranks that can open nothing.
pub(super) fn lack_descriptors(
    world: &AnyCommunicator,
    longest: usize,
    dice: &mut Dice,
    tally: &mut Tally,
) -> Result<(), Fault> {
    // MPI may open something the first time that a pair of ranks talks.
    let (rank, size, comm) = (world.rank(), world.size(), world.duplicate()?);
    for shift in 1..size {
        comm.send_recv(&mut 0u8, (rank + size - shift) % size, &0u8, (rank + shift) % size)?;
    }
    let shortage = NoDescriptors::begin();
    let mut group = Group::new(world.duplicate()?, longest);
    (0..8).try_for_each(|_| group.call(dice, tally))?;
    drop(shortage);
    tally.descriptor_shortages += 1;
    // Ranks that are threads share their descriptors.
    Ok(world.barrier()?)
}

/// A subscriber or a waker that panics, without the panic hook's message.
struct Panicking;

fn panic_quietly() -> ! {
    resume_unwind(Box::new(Panicking))
}

impl Wake for Panicking {
    fn wake(self: Arc<Self>) {
        panic_quietly()
    }
}

impl Subscriber for Panicking {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() == Level::WARN
    }

    fn event(&self, _: &Event<'_>) {
        panic_quietly()
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

/// Runs `body` with a subscriber that panics at any warning on this thread.
pub fn with_panicking_subscriber<T>(body: impl FnOnce() -> T) -> T {
    tracing::subscriber::with_default(Panicking, body)
}

/// Makes a call that must panic, and catches that.
fn catch(call: impl FnOnce() -> comm_api::Result<()>) -> Result<(), Fault> {
    match catch_unwind(AssertUnwindSafe(call)) {
        Err(payload) if payload.is::<Panicking>() => Ok(()),
        Err(payload) => resume_unwind(payload),
        Ok(outcome) => {
            outcome.map_err(Fault::from).and(Err(Fault::Wrong("a panic was lost".into())))
        }
    }
}

/// A panic passes through one rank's call, in each of five ways in turn.
pub(super) fn panic_in_a_call(
    world: &AnyCommunicator,
    dice: &mut Dice,
    tally: &mut Tally,
) -> Result<(), Fault> {
    let (comm, culprit) = (world.duplicate()?, dice.below(world.size()));
    let (rank, next) = (comm.rank(), (culprit + 1) % comm.size());
    let stalling = comm.labeled(PLANTED).with_warn_after(Duration::from_millis(1));
    let stall = |call: &dyn Fn() -> comm_api::Result<()>| catch(|| with_panicking_subscriber(call));
    let (way, mut started) = (tally.panics % 5, None);
    match way {
        _ if rank != culprit => {}
        0 => stall(&|| stalling.send(&vec![1u8; 8 << 20], next))?,
        1 => stall(&|| stalling.recv(&mut [0u8; 8], next))?,
        2 => stall(&|| stalling.barrier())?,
        3 => catch(|| comm.exchange((0..1).map(|_| -> Transfer<'_> { panic_quietly() })))?,
        _ => {
            let (mut work, waker) =
                (comm.start_recv([0u8], next), Waker::from(Arc::new(Panicking)));
            _ = Pin::new(&mut work).poll(&mut Context::from_waker(&waker))?;
            started = Some(work);
        }
    }
    // Until now the peers have stayed away from the call.
    world.barrier()?;
    if way == 4 && rank == next {
        comm.send(&[1u8], culprit)?;
    }
    tally.panics += 1;
    expect_ended(&comm, culprit, "a panic")?;
    Ok(started.map(Work::wait).transpose().map(drop)?)
}

/// The other ranks send to one faster than it receives. All must arrive, whole and in order.
pub(super) fn consume_slowly(
    world: &AnyCommunicator,
    longest: usize,
    dice: &mut Dice,
    tally: &mut Tally,
) -> Result<(), Fault> {
    const MESSAGES: usize = 64;
    let (comm, consumer) = (world.duplicate()?, dice.below(world.size()));
    let len = dice.pick(&[1, 1 << 10, 10 << 10]).min(longest);
    let message = |src: usize, index: usize| vec![(src * MESSAGES + index) as u64; len];
    tally.slow_consumers += 1;
    for index in 0..MESSAGES {
        if comm.rank() != consumer {
            comm.send(&message(comm.rank(), index), consumer)?;
            continue;
        } else if index % 32 == 0 {
            // Long enough for the senders to fall asleep.
            std::thread::sleep(Duration::from_millis(12));
        }
        for src in (0..comm.size()).filter(|&src| src != consumer) {
            if comm.recv_tensor(src)?.into_vec::<u64>()? != message(src, index) {
                return Err(Fault::Wrong(format!("message {index} from {src} to a slow consumer")));
            }
        }
    }
    Ok(())
}
