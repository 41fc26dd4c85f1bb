//! Synchronous sends, which end only once a receive has matched them.

use comm_api::ErrorKind::{InvalidArgument, Mismatch};
use comm_api::prelude::*;
use comm_api::{Result, Transfer};

use super::{LONG, SHORT, add_program, arrival, payload};
use crate::suite::case::Ranks::AtLeast;
use crate::suite::cases::Cases;
use crate::suite::context::Context;

const LENGTHS: [usize; 3] = [0, SHORT, LONG];

pub(super) fn add(cases: &mut Cases) {
    add_program(cases, "synchronous/ends_only_when_matched", AtLeast(1), ends_only_when_matched);
    add_program(cases, "synchronous/blocking", AtLeast(1), blocking);
    add_program(cases, "synchronous/keeps_the_order", AtLeast(1), keeps_the_order);
    add_program(cases, "synchronous/to_itself", AtLeast(1), to_itself);
}

/// Neither a probe nor a receive that does not fit is a match.
fn ends_only_when_matched(cx: &mut Context) -> Result<()> {
    let (before, after) = cx.neighbours();
    let comm = cx.comm.clone();
    for (number, len) in LENGTHS.into_iter().enumerate() {
        let sending = comm.synchronous().start_send(cx.message(number, len)?, after);
        arrival(&comm, Some(before))?;
        let too_long = comm.recv(&mut cx.room(len + 1)?, before);
        cx.expect_error(too_long, Mismatch, &["the message waits"]);
        // Any answer to the offer would come ahead of this message.
        comm.tagged(1).send_recv(&mut 0u8, after, &0u8, before)?;
        cx.expect_eq(sending.is_done(), false);
        comm.barrier()?;

        let mut out = cx.room(len)?;
        comm.recv(&mut out, before)?;
        cx.expect_array(&out, payload(before, number, len))?;
        sending.wait()?;
    }
    Ok(())
}

fn blocking(cx: &mut Context) -> Result<()> {
    let (before, after) = cx.neighbours();
    let comm = cx.comm.synchronous();
    for (number, len) in LENGTHS.into_iter().enumerate() {
        let message = cx.message(number, len)?;
        let receiving = comm.start_recv_any(cx.room(len)?);
        comm.send(&message, after)?;
        let (mut out, sender) = receiving.wait()?;
        cx.expect_eq(sender, before);
        cx.expect_array(&out, payload(before, number, len))?;

        out = cx.room(len)?;
        comm.send_recv(&mut out, before, &message, after)?;
        cx.expect_array(&out, payload(before, number, len))?;
    }
    Ok(())
}

/// An eager message does not overtake a synchronous one that was sent before it.
fn keeps_the_order(cx: &mut Context) -> Result<()> {
    let (before, after) = cx.neighbours();
    let comm = cx.comm.clone();
    let first = comm.synchronous().start_send(cx.message(0, SHORT)?, after);
    let second = comm.start_send(cx.message(1, SHORT)?, after);
    for number in 0..2 {
        cx.expect_array(&comm.recv_tensor(before)?, payload(before, number, SHORT))?;
    }
    comm_api::wait_all([first, second]).map(drop)
}

/// With no receive, such a send could only wait for its deadline.
fn to_itself(cx: &mut Context) -> Result<()> {
    let (comm, rank, _) = cx.parts();
    let synchronous = comm.synchronous();
    cx.expect_error(synchronous.send(&1u8, rank), InvalidArgument, &["has started no receive"]);
    cx.expect_eq(comm.probe(rank)?, None);
    let mut out = 0u8;
    synchronous.exchange([Transfer::send(&2u8, rank), Transfer::recv(&mut out, rank)])?;
    cx.expect_eq(out, 2);
    Ok(())
}
