//! Started calls on borrowed buffers, and each way in which their scope can end.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use comm_api::ErrorKind::{InvalidArgument, Mismatch};
use comm_api::Result;
use comm_api::prelude::*;

use super::{LONG, SHORT, add_program, arrival, payload};
use crate::suite::case::Ranks::AtLeast;
use crate::suite::cases::Cases;
use crate::suite::context::Context;

pub(super) fn add(cases: &mut Cases) {
    let mut add = |name, program| add_program(cases, name, AtLeast(1), program);
    add("scope/borrowed_slices", borrowed_slices);
    add("scope/collectives", collectives);
    add("scope/forgotten_handles", forgotten_handles);
    add("scope/unobserved_error", unobserved_error);
    add("scope/failing_closure", |cx| end_early(cx, false));
    add("scope/panicking_closure", |cx| end_early(cx, true));
}

/// One array is the halo on both sides, and the interior that is sent and read meanwhile.
fn borrowed_slices(cx: &mut Context) -> Result<()> {
    let ((comm, rank, _), (before, after)) = (cx.parts(), cx.neighbours());
    let own = |rank: usize| [1, 2, 3, 4, 5].map(|at| 10 * rank + at);
    let mut cells = [&[0; 2][..], &own(rank), &[0; 2]].concat();
    let [left, interior, right] = cells.get_disjoint_mut([0..2, 2..7, 7..9]).expect("disjoint");
    let sum = comm.scope(|scope| {
        scope.tagged(1).start_recv(right, after);
        scope.start_recv(left, before);
        scope.start_send(&interior[3..], after);
        scope.tagged(1).start_send(&interior[..2], before);
        Ok(interior.iter().sum::<usize>())
    })?;
    cx.expect_eq(sum, 50 * rank + 15);
    cx.expect_eq(cells, [&own(before)[3..], &own(rank), &own(after)[..2]].concat());
    Ok(())
}

/// Started ones, a blocking one, and one on another communicator, while a long message is in flight.
fn collectives(cx: &mut Context) -> Result<()> {
    let ((comm, rank, ranks), (before, after)) = (cx.parts(), cx.neighbours());
    let (twin, own) = (comm.duplicate()?, cx.tensor(&[rank as u32])?);
    let (mut largest, mut copy) = (cx.tensor(&[rank as u32])?, cx.message(1, SHORT)?);
    let (mut all, mut out, input) =
        (cx.blank(DType::U32, &[ranks])?, cx.room(LONG)?, cx.message(0, LONG)?);
    comm.scope(|scope| {
        scope.start_recv(&mut out, before);
        let reduced = scope.start_all_reduce(&mut largest, ReduceOp::Max);
        scope.on(&twin).start_broadcast(&mut copy, ranks - 1);
        cx.expect_usable()?;
        scope.start_all_gather_base(&mut all, &own);
        scope.start_send(&input, after);
        cx.expect(reduced.wait()?, &[ranks as u32 - 1])
    })?;
    cx.expect(&all, &Vec::from_iter(0..ranks as u32))?;
    cx.expect_array(&copy, payload(ranks - 1, 1, SHORT))?;
    cx.expect_array(&out, payload(before, 0, LONG))
}

fn forgotten_handles(cx: &mut Context) -> Result<()> {
    let ((comm, rank, ranks), (before, after)) = (cx.parts(), cx.neighbours());
    let (mut out, input, mut sum) = (cx.room(LONG)?, cx.message(0, LONG)?, cx.tensor(&[rank])?);
    comm.scope(|scope| {
        std::mem::forget(scope.start_recv(&mut out, before));
        std::mem::forget(scope.start_all_reduce(&mut sum, ReduceOp::Sum));
        std::mem::forget(scope.start_send(&input, after));
        Ok(())
    })?;
    drop(input);
    cx.expect(&sum, &[ranks * (ranks - 1) / 2])?;
    cx.expect_array(&out, payload(before, 0, LONG))
}

/// The scope returns the first error that its closure has not seen, and still finishes the other calls.
fn unobserved_error(cx: &mut Context) -> Result<()> {
    let (comm, (before, after)) = (cx.comm.clone(), cx.neighbours());
    let (mut small, mut out, input) = (cx.room(4)?, cx.room(SHORT)?, cx.message(0, SHORT)?);
    let ended = comm.scope(|scope| {
        cx.expect_error(scope.start_send(&input, 1001).wait(), InvalidArgument, &["1001"]);
        scope.start_recv(&mut small, before);
        scope.start_recv(&mut out, before);
        scope.start_send(&input, after);
        Ok(())
    });
    cx.expect_error(ended, Mismatch, &["the message waits"]);
    cx.expect_blank(&small)?;
    cx.expect_array(&out, payload(before, 0, SHORT))?;

    let ended = comm.scope(|scope| {
        std::mem::forget(scope.start_send(&input, 1002));
        scope.start_send(&input, 1003);
        Ok(())
    });
    cx.expect_error(ended, InvalidArgument, &["1002"]);
    let seen = comm.scope(|scope| Ok(scope.start_send(&input, 1004).wait().is_err()))?;
    cx.expect_eq(seen, true);
    Ok(())
}

/// Unmatched receives are cancelled. A matched one and a collective finish, and the communicator works on.
fn end_early(cx: &mut Context, panics: bool) -> Result<()> {
    let ((comm, rank, ranks), (before, after)) = (cx.parts(), cx.neighbours());
    let (mut matched, mut unmatched) = (cx.room(LONG)?, [cx.room(SHORT)?, cx.room(SHORT)?]);
    let (input, mut largest) = (cx.message(0, LONG)?, cx.tensor(&[rank])?);
    let [named, any] = &mut unmatched;
    let ended = catch_unwind(AssertUnwindSafe(|| {
        comm.scope(|scope| {
            scope.tagged(1).start_recv(named, before);
            std::mem::forget(scope.tagged(1).start_recv_any(any));
            scope.start_send(&input, after);
            arrival(&comm, Some(before))?;
            scope.start_recv(&mut matched, before);
            scope.start_all_reduce(&mut largest, ReduceOp::Max);
            if panics {
                // Unlike `panic!`, this prints nothing.
                resume_unwind(Box::new("the cause"));
            }
            comm.send(&input, 1001)
        })
    }));
    cx.expect_eq(ended.is_err(), panics);
    match ended {
        Ok(outcome) => cx.expect_error(outcome, InvalidArgument, &["1001"]),
        Err(panic) => cx.expect_eq(panic.downcast_ref(), Some(&"the cause")),
    }
    cx.expect_array(&matched, payload(before, 0, LONG))?;
    cx.expect(&largest, &[ranks - 1])?;
    cx.expect_usable()?;
    let mut out = cx.room(SHORT)?;
    comm.tagged(1).send_recv(&mut out, before, &cx.message(1, SHORT)?, after)?;
    cx.expect_array(&out, payload(before, 1, SHORT))?;
    unmatched.iter().try_for_each(|out| cx.expect_blank(out))
}
