//! Receives whose handles are dropped. Every message still arrives, once and in order.

use std::time::Duration;

use comm_api::ErrorKind::InvalidArgument;
use comm_api::Result;
use comm_api::prelude::*;

use super::{LONG, SHORT, add_program, arrival, payload};
use crate::harness::eventually;
use crate::soak::Dice;
use crate::suite::case::Ranks::AtLeast;
use crate::suite::cases::Cases;
use crate::suite::context::Context;

/// Each random program sends every one of these lengths. They lie on both sides of each path's thresholds.
const LENGTHS: [usize; 14] =
    [0, 0, 1, SHORT, SHORT, SHORT, 4096, 4097, 32 << 10, 65_537, 1 << 20, LONG, 3 << 20, 8 << 20];

pub(super) fn add(cases: &mut Cases) {
    add_program(cases, "dropped/shape", AtLeast(1), keeps_the_shape);
    add_program(cases, "dropped/pending_receive", AtLeast(1), goes_to_a_pending_receive);
    add_program(cases, "dropped/exchange", AtLeast(1), exchange_sends_and_gives_back);
    add_program(cases, "dropped/scope", AtLeast(1), scope_gives_a_tensor_back);
    add_program(cases, "dropped/failed_wait_all", AtLeast(1), failed_wait_all_gives_back);
    for (family, seeds) in [("usage", 0..1), ("long", 1..16)] {
        for seed in seeds {
            let name = format!("{family}/messages/dropped/random/{seed}");
            cases.add_closure(name, AtLeast(1), move |cx| random_program(cx, seed));
        }
    }
}

/// The buffer of the dropped receive has no shape, and the message has one.
fn keeps_the_shape(cx: &mut Context) -> Result<()> {
    let (before, after) = cx.neighbours();
    let comm = cx.comm.clone();
    let sending = comm.start_send(cx.shaped(&[1u16, 2, 3, 4, 5, 6], &[2, 3])?, after);
    let receiving = comm.start_recv([0u16; 6], before);
    eventually("a started receive", || receiving.is_done().then_some(()));
    drop(receiving);
    cx.expect_eq(arrival(&comm, Some(before))?.shape, vec![2, 3]);
    let received = comm.recv_tensor(before)?;
    cx.expect_eq(received.shape(), &[2, 3]);
    cx.expect_eq(received.to_vec::<u16>()?, vec![1, 2, 3, 4, 5, 6]);
    sending.wait().map(drop)
}

/// `wait_all` returns only the error, so what the other receives have got must not be lost.
fn failed_wait_all_gives_back(cx: &mut Context) -> Result<()> {
    let (before, after) = cx.neighbours();
    let comm = cx.comm.clone();
    let lengths = [SHORT, LONG];
    let mut sends = Vec::new();
    let mut receives = Vec::new();
    for (number, len) in lengths.into_iter().enumerate() {
        sends.push(comm.start_send(cx.message(number, len)?, after));
        receives.push(comm.start_recv(cx.room(len)?, before));
    }
    receives.insert(1, comm.start_recv(cx.room(SHORT)?, 1001));
    cx.expect_error(comm_api::wait_all(receives), InvalidArgument, &["1001"]);
    for (number, len) in lengths.into_iter().enumerate() {
        cx.expect_array(&comm.recv_tensor(before)?, payload(before, number, len))?;
    }
    comm_api::wait_all(sends).map(drop)
}

fn goes_to_a_pending_receive(cx: &mut Context) -> Result<()> {
    let (before, after) = cx.neighbours();
    let comm = cx.comm.clone();
    let sending = comm.start_send(cx.message(0, LONG)?, after);
    arrival(&comm, Some(before))?;
    let first = comm.start_recv(cx.room(LONG)?, before);
    let second = comm.start_recv(cx.room(LONG)?, before);
    drop(first);
    cx.expect_array(&second.wait()?, payload(before, 0, LONG))?;
    sending.wait().map(drop)
}

/// The exchange has one receive more than it is sent messages.
fn exchange_sends_and_gives_back(cx: &mut Context) -> Result<()> {
    let (before, after) = cx.neighbours();
    let comm = cx.comm.clone();
    let lengths = [SHORT, LONG];
    let receives = vec![(cx.room(SHORT)?, before), (cx.room(LONG)?, before), (cx.room(1)?, before)];
    let sends = vec![(cx.message(0, SHORT)?, after), (cx.message(1, LONG)?, after)];
    let exchange = comm.start_exchange(receives, sends);
    comm.barrier()?;
    drop(exchange);
    for (number, len) in lengths.into_iter().enumerate() {
        cx.expect_array(&comm.recv_tensor(before)?, payload(before, number, len))?;
    }
    comm.synchronize()
}

/// A scope waits for a dropped receive. If that has no buffer of the caller's, nobody has the message.
fn scope_gives_a_tensor_back(cx: &mut Context) -> Result<()> {
    let (before, after) = cx.neighbours();
    let comm = cx.comm.clone();
    let input = cx.message(0, SHORT)?;
    comm.scope(|scope| {
        scope.start_recv_tensor(before);
        scope.start_send(&input, after);
        Ok(())
    })?;
    cx.expect_array(&comm.recv_tensor(before)?, payload(before, 0, SHORT))
}

/// Each rank sends bursts to the next. Before it takes a message, it starts receives and drops them.
fn random_program(cx: &mut Context, seed: u64) -> Result<()> {
    let (before, after) = cx.neighbours();
    let comm = cx.comm.clone();
    let mut common = Dice::new(seed);
    let mut own = Dice::new(common.roll() ^ comm.rank() as u64);
    let mut lengths = LENGTHS;
    for at in 1..lengths.len() {
        lengths.swap(at, common.below(at + 1));
    }
    let mut sends = Vec::new();
    for (number, &len) in lengths.iter().enumerate() {
        if own.below(2) == 0 {
            start_and_drop(cx, &mut own, len)?;
        }
        let burst_end = lengths.len().min(number + 1 + own.below(3));
        while sends.len() < burst_end {
            sends.push(comm.start_send(cx.message(sends.len(), lengths[sends.len()])?, after));
        }
        for _ in 0..=own.below(3) {
            start_and_drop(cx, &mut own, len)?;
        }
        let received = match own.below(3) {
            0 => comm.recv_tensor(before)?,
            1 => comm.start_recv_tensor_any().wait()?.0,
            _ => comm.start_recv(cx.room(len)?, before).wait()?,
        };
        cx.expect_array(&received, payload(before, number, len))?;
    }
    comm_api::wait_all(sends)?;
    comm.barrier()?;
    cx.expect_eq(comm.probe(None)?, None);
    comm.barrier()
}

/// A started receive of any form.
trait Started {
    fn is_done(&self) -> bool;
}

impl<B: Send> Started for Work<B> {
    fn is_done(&self) -> bool {
        Work::is_done(self)
    }
}

/// Starts up to three receives, and drops them in any order and at any point of their messages. The next
/// message has `len` bytes, and those behind it may not fit.
fn start_and_drop(cx: &Context, dice: &mut Dice, len: usize) -> Result<()> {
    let (before, _) = cx.neighbours();
    let comm = &cx.comm;
    let mut works: Vec<Box<dyn Started>> = Vec::new();
    for _ in 0..=dice.below(3) {
        works.push(match dice.below(4) {
            0 => Box::new(comm.start_recv(cx.room(len)?, before)),
            1 => Box::new(comm.start_recv_any(vec![0u8; len])),
            2 => Box::new(comm.start_recv_tensor(before)),
            _ => Box::new(comm.start_recv_tensor_any()),
        });
    }
    while !works.is_empty() {
        let work = works.swap_remove(dice.below(works.len()));
        // Each look moves a few frames.
        let looks = [0, 1, 3, 30, 300][dice.below(5)];
        for _ in 0..looks {
            if work.is_done() {
                break;
            }
        }
        if dice.below(4) == 0 {
            std::thread::sleep(Duration::from_micros(dice.below(1000) as u64));
        }
        drop(work);
    }
    Ok(())
}
