//! Messages that wait for their receives: in great numbers, of great size, and after one that did not fit.

use std::time::{Duration, Instant};

use comm_api::ErrorKind::Mismatch;
use comm_api::prelude::*;
use comm_api::{Result, Transfer};
use comm_tests::harness::path::Path;

use crate::scenario::{Rank, Scenario, Stage, expect};

/// One path for each kind of link, for the scenarios that take long.
const BOTH_LINKS: &[Path] = &[Path::Local, Path::MpiAlone];

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("an_exchange_that_does_not_fit_keeps_the_order", 2, exchange_out_of_step),
    Scenario::new("a_message_too_large_to_hold_waits", 2, refuse_a_huge_message).on(BOTH_LINKS),
    Scenario::new("waiting_messages_block_no_other_tag", 2, pass_a_backlog).on(BOTH_LINKS),
    Scenario::new("an_exchange_of_40_000_messages", 2, exchange_many),
    Scenario::new("100_000_pending_receives", 2, post_many).on(BOTH_LINKS),
    Scenario::new("a_flood_of_blocking_sends_over_tcp", 2, |rank| {
        flood(rank, |comm, data| (0..FLOOD).try_for_each(|at| comm.send(piece(data, at), 0)))
    })
    .on(&[Path::MpiAlone])
    .judged(over_tcp),
    Scenario::new("a_flood_of_started_sends_over_tcp", 2, |rank| {
        flood(rank, |comm, data| {
            comm.scope(|scope| {
                (0..FLOOD).for_each(|at| drop(scope.start_send(piece(data, at), 0)));
                Ok(())
            })
        })
    })
    .on(&[Path::MpiAlone])
    .judged(over_tcp),
];

/// What a rank may gain in private memory for messages that it has not asked for.
const MOST_GROWTH: usize = 32 << 20;

fn private_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<usize>().unwrap() << 10
}

#[track_caller]
fn assert_flat(before: usize) {
    let growth = private_bytes().saturating_sub(before);
    assert!(growth < MOST_GROWTH, "the receiver has grown by {} MiB", growth >> 20);
}

fn exchange_out_of_step(rank: &Rank) -> Result<()> {
    for len in [2, 300_000] {
        if rank.rank() == 1 {
            (1..=3u32).try_for_each(|number| rank.send(&vec![number; len], 0))?;
            continue;
        }
        let (mut short, mut out) = (vec![0u32; len - 1], vec![0u32; len]);
        let outcome = rank.exchange([Transfer::recv(&mut short, 1), Transfer::recv(&mut out, 1)]);
        expect(outcome, Mismatch, &[1], &["the message waits"]);
        assert!(short == vec![0; len - 1] && out == vec![0; len], "a buffer was written");
        for number in 1..=3 {
            rank.recv(&mut out, 1)?;
            assert!(out == vec![number; len], "message {} came in place of {number}", out[0]);
        }
    }
    Ok(())
}

/// The sender writes only two of its pages, so the others take no memory.
fn refuse_a_huge_message(rank: &Rank) -> Result<()> {
    const LEN: usize = 512 << 20;
    if rank.rank() == 1 {
        let mut data = vec![0u8; LEN];
        (data[0], data[LEN - 1]) = (3, 4);
        let work = rank.start_send(data, 0);
        rank.send(&[5u8; 4], 0)?;
        return rank.barrier().and_then(|()| work.wait().map(drop));
    }
    let (before, mut out) = (private_bytes(), [0u8; 4]);
    for _ in 0..2 {
        expect(rank.recv(&mut out, 1), Mismatch, &[1], &[&LEN.to_string(), "the message waits"]);
    }
    rank.barrier()?;
    assert_flat(before);
    let whole = rank.recv_tensor(1)?.into_vec::<u8>()?;
    assert_eq!((out, whole.len(), whole[0], whole[LEN - 1]), ([0; 4], LEN, 3, 4));
    rank.recv(&mut out, 1)?;
    assert_eq!(out, [5; 4]);
    Ok(())
}

/// There are more messages, and more bytes, than a ring of shared memory or a pair's eager window holds.
fn pass_a_backlog(rank: &Rank) -> Result<()> {
    let backlog = (0..10_000u32).map(|at| vec![at; if at % 100 == 99 { 16_000 } else { 10 }]);
    if rank.rank() == 1 {
        backlog.for_each(|message| drop(rank.start_send(message, 0)));
        rank.tagged(1).send(&vec![7u8; 2 << 20], 0)?;
        rank.tagged(2).send(&8u8, 0)?;
        return rank.synchronize();
    }
    assert!(rank.tagged(1).recv_tensor(1)?.as_slice::<u8>()? == vec![7; 2 << 20]);
    assert_eq!(rank.tagged(2).start_recv(0u8, 1).wait()?, 8);
    for message in backlog {
        assert!(rank.recv_tensor(1)?.as_slice::<u32>()? == message, "message {}", message[0]);
    }
    Ok(())
}

fn exchange_many(rank: &Rank) -> Result<()> {
    let of = |rank: usize| Vec::from_iter((0..20_000).map(|at| 2 * at + rank));
    let (peer, sent) = (1 - rank.rank(), of(rank.rank()));
    let mut received = vec![0; sent.len()];
    let sends = sent.iter().map(|value| Transfer::send(value, peer));
    rank.exchange(sends.chain(received.iter_mut().map(|out| Transfer::recv(out, peer))))?;
    assert!(received == of(peer));
    Ok(())
}

/// Each tag has two receives, one of them from any rank. The last tag's messages come first.
fn post_many(rank: &Rank) -> Result<()> {
    const TAGS: u32 = 50_000;
    if rank.rank() == 1 {
        rank.barrier()?;
        let send = |tag| (0..2).try_for_each(|at| rank.tagged(tag).send(&(2 * tag + at), 0));
        return (0..TAGS).rev().try_for_each(send);
    }
    let post =
        |comm: AnyCommunicator| (comm.start_recv(u32::MAX, 1), comm.start_recv_any(u32::MAX));
    let works: Vec<_> = (0..TAGS).map(|tag| post(rank.tagged(tag))).collect();
    rank.barrier()?;
    for (tag, (named, any)) in (0..).zip(works) {
        assert_eq!((named.wait()?, any.wait()?), (2 * tag, (2 * tag + 1, 1)));
    }
    Ok(())
}

/// Of 8 KiB each, so three times what the receiver may gain.
const FLOOD: usize = 12_500;
const PIECE: usize = 2 << 10;

fn piece(data: &[u32], at: usize) -> &[u32] {
    &data[at..][..PIECE]
}

/// The receiver keeps MPI at work by looking for another tag, at first without receiving at all.
fn flood(rank: &Rank, send_all: fn(&AnyCommunicator, &[u32]) -> Result<()>) -> Result<()> {
    let (data, mut out) = (Vec::from_iter(0..(FLOOD + PIECE) as u32), vec![0u32; PIECE]);
    let (before, other) = (private_bytes(), rank.tagged(1));
    rank.barrier()?;
    if rank.rank() == 1 {
        return send_all(rank, &data);
    }
    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(1) {
        assert_eq!(other.probe(1)?, None);
        std::thread::sleep(Duration::from_micros(200));
    }
    for at in 0..FLOOD {
        if at % 100 == 0 {
            assert_eq!(other.probe(1)?, None);
            assert_flat(before);
        }
        rank.recv(&mut out, 1)?;
        assert!(out == piece(&data, at), "message {} came in place of {at}", out[0]);
    }
    Ok(())
}

/// MPICH keeps its shared memory, since on a busy machine it can hang in `MPI_Finalize` over TCP.
fn over_tcp(stage: &Stage) {
    let job = stage.job().vars("OMPI_MCA_btl=self,tcp");
    job.run().assert_success();
}
