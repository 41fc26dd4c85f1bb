//! Which receive takes which message: tags, any source, probes, cancellation, and messages that do not fit.

use comm_api::ErrorKind::{InvalidArgument, Mismatch};
use comm_api::prelude::*;
use comm_api::{Result, Transfer, wait_any};

use super::{LONG, SHORT, add_program, arrival, payload};
use crate::reference::array::Array;
use crate::suite::case::Ranks::{AtLeast, Groups};
use crate::suite::cases::Cases;
use crate::suite::context::Context;

pub(super) fn add(cases: &mut Cases) {
    let mut add = |name, ranks, program| add_program(cases, name, ranks, program);
    add("tags/out_of_order", AtLeast(1), tags_out_of_order);
    add("tags/collectives_ignore_them", AtLeast(1), collectives_ignore_tags);
    add("any_source/each_in_order", AtLeast(1), each_source_in_order);
    add("any_source/earliest_message", AtLeast(3), earliest_message);
    add("any_source/earliest_receive", AtLeast(1), earliest_receive);
    add("probe", AtLeast(1), probe);
    add("cancel/in_time", AtLeast(1), cancel_in_time);
    add("cancel/too_late", AtLeast(1), cancel_too_late);
    add("wait_any/each_in_turn", Groups(2), wait_for_each_in_turn);
    add("wait_any/across_communicators", Groups(2), wait_across_communicators);
    add("start_exchange", AtLeast(1), start_exchange);
    add("to_self", AtLeast(1), to_self);
    add("synchronize", AtLeast(1), synchronize);
    add("misfit/stays_first", AtLeast(1), misfit_stays_first);
    add("misfit/goes_to_the_next_receive", AtLeast(1), misfit_goes_to_the_next_receive);
    add("misfit/in_an_exchange", AtLeast(1), misfit_in_an_exchange);
}

fn wait_all<B: Send>(works: impl IntoIterator<Item = Work<B>>) -> Result<()> {
    works.into_iter().try_for_each(|work| work.wait().map(drop))
}

/// Starts a message of each length, numbered from 0.
fn start_sends(
    cx: &Context,
    comm: &AnyCommunicator,
    lengths: &[usize],
    dst: usize,
) -> Result<Vec<Work<Tensor>>> {
    let start = |(number, &len)| Ok(comm.start_send(cx.message(number, len)?, dst));
    lengths.iter().enumerate().map(start).collect()
}

/// The last tag is received first, past long messages that wait. Within a tag the order holds.
fn tags_out_of_order(cx: &mut Context) -> Result<()> {
    let (comm, (before, after)) = (cx.comm.clone(), cx.neighbours());
    let sent = [(0, LONG), (7, SHORT), (0, 0), (u32::MAX, 70_000), (7, 5000), (1 << 31, SHORT)];
    let mut works = Vec::new();
    for (number, (tag, len)) in sent.into_iter().enumerate() {
        works.push(comm.tagged(tag).start_send(cx.message(number, len)?, after));
    }
    for number in [5, 3, 1, 4, 0, 2] {
        let (tag, len) = sent[number];
        cx.expect_array(&comm.tagged(tag).recv_tensor(before)?, payload(before, number, len))?;
    }
    wait_all(works)
}

fn collectives_ignore_tags(cx: &mut Context) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    let mut data = cx.tensor(&[rank as u32])?;
    comm.tagged(rank as u32 + 1).all_reduce(&mut data, ReduceOp::Max)?;
    cx.expect(&data, &[ranks as u32 - 1])
}

/// Every rank sends to the last, which uses each form of receive in turn.
fn each_source_in_order(cx: &mut Context) -> Result<()> {
    const LEN: usize = 70_000;
    let (comm, rank, ranks) = cx.parts();
    let other_tag = comm.start_send(cx.message(9, LEN)?, ranks - 1);
    let (tagged, mut taken) = (comm.tagged(3), vec![0; ranks]);
    let works = start_sends(cx, &tagged, &[LEN; 4], ranks - 1)?;
    if rank == ranks - 1 {
        for turn in 0..4 * ranks {
            let mut out = cx.room(LEN)?;
            let (out, src) = match turn % 4 {
                0 => tagged.recv_any(&mut out).map(|src| (out, src))?,
                1 => tagged.recv_tensor_any()?,
                2 => tagged.start_recv_any(out).wait()?,
                _ => tagged.start_recv_tensor_any().wait()?,
            };
            cx.expect_array(&out, payload(src, taken[src], LEN))?;
            taken[src] += 1;
        }
        cx.expect_eq(taken, vec![4; ranks]);
        for src in 0..ranks {
            cx.expect_array(&comm.recv_tensor(src)?, payload(src, 9, LEN))?;
        }
    }
    wait_all(works.into_iter().chain([other_tag]))
}

/// Rank 0 has the others send one after another, in an order that is not their ranks'.
fn earliest_message(cx: &mut Context) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    if rank > 0 {
        comm.tagged(1).recv(&mut 0u8, 0)?;
        return comm.start_send(cx.message(0, SHORT)?, 0).wait().map(drop);
    }
    let order: Vec<usize> = (2..ranks).chain([1]).collect();
    for &src in &order {
        comm.tagged(1).send(&0u8, src)?;
        arrival(&comm, Some(src))?;
    }
    for src in order {
        cx.expect_eq(comm.probe(None)?.map(|message| message.src), Some(src));
        let (out, found) = comm.recv_tensor_any()?;
        cx.expect_eq(found, src);
        cx.expect_array(&out, payload(src, 0, SHORT))?;
    }
    Ok(())
}

/// A receive from any rank has its place in line among those that name the sender.
fn earliest_receive(cx: &mut Context) -> Result<()> {
    let (comm, (before, after)) = (cx.comm.clone(), cx.neighbours());
    let first = comm.start_recv_tensor(before);
    let second = comm.start_recv_tensor_any();
    let third = comm.start_recv_tensor(before);
    comm.barrier()?;
    let works = start_sends(cx, &comm, &[SHORT; 4], after)?;
    let (fourth, src) = comm.recv_tensor_any()?;
    let (second, second_src) = second.wait()?;
    cx.expect_eq((src, second_src), (before, before));
    for (number, out) in [first.wait()?, second, third.wait()?, fourth].iter().enumerate() {
        cx.expect_array(out, payload(before, number, SHORT))?;
    }
    wait_all(works)
}

fn probe(cx: &mut Context) -> Result<()> {
    let (comm, (before, after)) = (cx.comm.clone(), cx.neighbours());
    cx.expect_eq((comm.probe(None)?, comm.probe(before)?), (None, None));
    cx.expect_error(comm.probe(comm.size()), InvalidArgument, &[comm.size().to_string()]);
    comm.barrier()?;
    let (tagged, matrix) = (comm.tagged(5), Array::of(&[1i16, 2, 3, 4, 5, 6]).reshaped(&[2, 3]));
    let works = [matrix.to_tensor(cx.device)?, cx.message(0, LONG)?, cx.message(1, 0)?]
        .map(|message| tagged.start_send(message, after));
    for sent in [matrix, payload(before, 0, LONG), payload(before, 1, 0)] {
        let found = arrival(&tagged, None)?;
        cx.expect_eq((found.src, found.dtype, &found.shape), (before, sent.dtype, &sent.shape));
        cx.expect_eq((tagged.probe(before)?, comm.probe(None)?), (Some(found), None));
        cx.expect_array(&tagged.recv_tensor(before)?, sent)?;
    }
    cx.expect_eq(tagged.probe(None)?, None);
    wait_all(works)
}

/// The receives behind a cancelled one move up.
fn cancel_in_time(cx: &mut Context) -> Result<()> {
    let (comm, (before, after)) = (cx.comm.clone(), cx.neighbours());
    let named = comm.start_recv(cx.room(SHORT)?, before);
    let first = comm.start_recv(cx.room(SHORT)?, before);
    let any = comm.start_recv_any(cx.room(SHORT)?);
    let tensor = comm.start_recv_tensor(before);
    let second = comm.start_recv(cx.room(SHORT)?, before);
    match (named.cancel(), any.cancel(), tensor.cancel()) {
        (Ok(named), Ok((any, src)), Ok(_)) => {
            cx.expect_eq(src, usize::MAX);
            [named, any].iter().try_for_each(|out| cx.expect_blank(out))?;
        }
        _ => cx.fail("a receive could not be cancelled before any send"),
    }
    comm.barrier()?;
    let works = start_sends(cx, &comm, &[SHORT; 2], after)?;
    cx.expect_array(&second.wait()?, payload(before, 1, SHORT))?;
    cx.expect_array(&first.wait()?, payload(before, 0, SHORT))?;
    wait_all(works)
}

/// A receive that has matched goes on, even if its data has yet to move. So does any other call.
fn cancel_too_late(cx: &mut Context) -> Result<()> {
    fn finish<B: Send>(cx: &mut Context, work: Work<B>) -> Result<B> {
        work.cancel().inspect(|_| cx.fail("a call was cancelled too late")).or_else(Work::wait)
    }
    let (comm, (before, after)) = (cx.comm.clone(), cx.neighbours());
    for len in [0, SHORT, LONG] {
        let Err(send) = comm.start_send(cx.message(0, len)?, after).cancel() else {
            cx.fail("a send was cancelled");
            return Ok(());
        };
        arrival(&comm, Some(before))?;
        let out = finish(cx, comm.start_recv(cx.room(len)?, before))?;
        cx.expect_array(&out, payload(before, 0, len))?;
        send.wait()?;
    }
    let both = comm.start_send_recv(cx.room(SHORT)?, before, cx.message(1, SHORT)?, after);
    let (out, _) = finish(cx, both)?;
    cx.expect_array(&out, payload(before, 1, SHORT))?;
    finish(cx, comm.start_barrier())
}

/// Rank 1 sends each message only when rank 0 has seen the one before.
fn wait_for_each_in_turn(cx: &mut Context) -> Result<()> {
    let (comm, rank, _) = cx.parts();
    let (order, len) = ([2, 0, 3, 1], |tag: usize| [SHORT, 0, LONG, 5000][tag]);
    if rank == 1 {
        return order.into_iter().try_for_each(|tag| {
            comm.tagged(tag as u32).send(&cx.message(tag, len(tag))?, 0)?;
            comm.recv(&mut 0u8, 0)
        });
    }
    let mut works = Vec::new();
    for tag in 0..order.len() {
        works.push((tag, comm.tagged(tag as u32).start_recv(cx.room(len(tag))?, 1)));
    }
    for expected in order {
        let first = wait_any(works.iter().map(|(_, work)| work));
        let (tag, work) = works.swap_remove(first.unwrap_or_default());
        cx.expect_eq((first.is_some(), tag, work.is_done()), (true, expected, true));
        cx.expect_array(&work.wait()?, payload(1, tag, len(tag)))?;
        comm.send(&0u8, 1)?;
    }
    cx.expect_eq(wait_any(works.iter().map(|(_, work)| work)), None);
    Ok(())
}

/// A message on a duplicate ends first, then a collective, and a message on the parent last.
fn wait_across_communicators(cx: &mut Context) -> Result<()> {
    let (comm, rank, _) = cx.parts();
    let twin = comm.duplicate()?;
    if rank == 1 {
        twin.send(&cx.message(2, SHORT)?, 0)?;
        comm.recv(&mut 0u8, 0)?;
        comm.broadcast(&mut cx.message(1, SHORT)?, 1)?;
        comm.recv(&mut 0u8, 0)?;
        return comm.send(&cx.message(0, SHORT)?, 0);
    }
    let mut works = vec![
        comm.start_recv(cx.room(SHORT)?, 1),
        comm.start_broadcast(cx.room(SHORT)?, 1),
        twin.start_recv(cx.room(SHORT)?, 1),
    ];
    for last in (0..works.len()).rev() {
        cx.expect_eq(wait_any(&works), Some(last));
        cx.expect_array(&works.remove(last).wait()?, payload(1, last, SHORT))?;
        if last > 0 {
            comm.send(&0u8, 1)?;
        }
    }
    Ok(())
}

/// Two messages to and from every rank, with a collective before the wait.
fn start_exchange(cx: &mut Context) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    let (mut receives, mut sends, lengths) = (Vec::new(), Vec::new(), [70_000, SHORT]);
    for (at, len) in lengths.into_iter().enumerate() {
        for peer in 0..ranks {
            receives.push((cx.room(len)?, peer));
            sends.push((cx.message(2 * peer + at, len)?, peer));
        }
    }
    let work = comm.tagged(4).start_exchange(receives, sends);
    cx.expect_usable()?;
    let (receives, sends) = work.wait()?;
    cx.expect_eq((receives.len(), sends.len()), (2 * ranks, 2 * ranks));
    for (index, (out, src)) in receives.iter().enumerate() {
        let at = index / ranks;
        cx.expect_array(out, payload(*src, 2 * rank + at, lengths[at]))?;
    }
    comm.start_exchange::<u8, u8>(vec![], vec![]).wait().map(drop)
}

/// A send to this rank never waits, and a receive that nothing could answer is refused.
fn to_self(cx: &mut Context) -> Result<()> {
    let (comm, rank, _) = cx.parts();
    let posted = comm.tagged(1).start_recv(cx.room(LONG)?, rank);
    for (number, len) in [LONG, 0, SHORT].into_iter().enumerate() {
        comm.send(&cx.message(number, len)?, rank)?;
    }
    comm.tagged(1).send(&cx.message(3, LONG)?, rank)?;
    cx.expect_array(&posted.wait()?, payload(rank, 3, LONG))?;
    let mut on_host = vec![0u8; LONG];
    cx.expect_eq(comm.recv_any(&mut on_host)?, rank);
    cx.expect_eq(on_host == payload(rank, 0, LONG).bytes, true);
    cx.expect_array(&comm.recv_tensor(rank)?, payload(rank, 1, 0))?;
    cx.expect_array(&comm.start_recv_tensor(rank).wait()?, payload(rank, 2, SHORT))?;
    cx.expect_error(comm.recv(&mut cx.room(1)?, rank), InvalidArgument, &["itself"]);
    cx.expect_error(comm.start_recv(cx.room(1)?, rank).wait(), InvalidArgument, &["itself"]);
    Ok(())
}

fn synchronize(cx: &mut Context) -> Result<()> {
    let (comm, (before, after)) = (cx.comm.clone(), cx.neighbours());
    let receive = comm.start_recv(cx.room(LONG)?, before);
    let send = comm.start_send(cx.message(0, LONG)?, after);
    comm.synchronize()?;
    cx.expect_eq((receive.is_done(), send.is_done()), (true, true));
    cx.expect_array(&receive.wait()?, payload(before, 0, LONG))
}

/// The second message would fit each receive that the first does not.
fn misfit_stays_first(cx: &mut Context) -> Result<()> {
    let (comm, (before, after)) = (cx.comm.clone(), cx.neighbours());
    for len in [SHORT, LONG] {
        let (works, mut out) = (start_sends(cx, &comm, &[len, 4], after)?, cx.room(4)?);
        let words = [len.to_string(), "the message waits".into()];
        cx.expect_error(comm.recv(&mut out, before), Mismatch, &words);
        cx.expect_error(comm.recv_any(&mut out), Mismatch, &words);
        match comm.start_recv(out, before).wait_or_recover() {
            Err((error, Some(out))) if error.kind() == Mismatch => cx.expect_blank(&out)?,
            other => cx.fail(format!("expected Mismatch and the buffer, found {other:?}")),
        }
        cx.expect_eq(comm.probe(before)?.map(|message| message.shape), Some(vec![len]));
        cx.expect_array(&comm.recv_tensor(before)?, payload(before, 0, len))?;
        cx.expect_array(&comm.recv_tensor(before)?, payload(before, 1, 4))?;
        wait_all(works)?;
    }
    Ok(())
}

/// All three receives are posted before the messages come.
fn misfit_goes_to_the_next_receive(cx: &mut Context) -> Result<()> {
    let (comm, (before, after)) = (cx.comm.clone(), cx.neighbours());
    for len in [SHORT, LONG] {
        let [wrong, first, second] =
            [cx.room(4)?, cx.room(len)?, cx.room(4)?].map(|out| comm.start_recv(out, before));
        comm.barrier()?;
        let works = start_sends(cx, &comm, &[len, 4], after)?;
        cx.expect_error(wrong.wait(), Mismatch, &["the message waits"]);
        cx.expect_array(&first.wait()?, payload(before, 0, len))?;
        cx.expect_array(&second.wait()?, payload(before, 1, 4))?;
        wait_all(works)?;
    }
    Ok(())
}

/// The later receives from that peer stay untouched, though the first message fits one and the second
/// another. The exchange's receive from another rank completes.
fn misfit_in_an_exchange(cx: &mut Context) -> Result<()> {
    let (comm, (before, after)) = (cx.comm.clone(), cx.neighbours());
    for (len, is_early) in [(SHORT, true), (SHORT, false), (LONG, true), (LONG, false)] {
        let lengths = [len, 8, 8];
        let mut works = start_sends(cx, &comm, &lengths, after)?;
        let (mut outs, mut other) = ([cx.room(4)?, cx.room(8)?, cx.room(len)?], cx.room(SHORT)?);
        let mut transfers: Vec<_> =
            outs.iter_mut().map(|out| Transfer::recv(out, before)).collect();
        if before != after {
            works.push(comm.start_send(cx.message(3, SHORT)?, before));
            transfers.push(Transfer::recv(&mut other, after));
        }
        if is_early {
            arrival(&comm, Some(before))?;
        }
        cx.expect_error(comm.exchange(transfers), Mismatch, &["the message waits"]);
        outs.iter().try_for_each(|out| cx.expect_blank(out))?;
        if before != after {
            cx.expect_array(&other, payload(after, 3, SHORT))?;
        }
        for (number, len) in lengths.into_iter().enumerate() {
            cx.expect_array(&comm.recv_tensor(before)?, payload(before, number, len))?;
        }
        wait_all(works)?;
    }
    Ok(())
}
