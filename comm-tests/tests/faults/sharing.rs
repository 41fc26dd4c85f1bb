//! Collectives on buffers that peers reach directly: those from `alloc`, and any of a thread's.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use comm_api::ErrorKind::{InvalidArgument, PeerLost, Timeout, Unsupported};
use comm_api::Result;
use comm_api::prelude::*;
use comm_tests::harness::path::Path;
use comm_tests::harness::process::state_of;
use rustix::process::Signal;

use crate::forks::{fork, in_a_child};
use crate::marks::eventually;
use crate::props::SETTLE;
use crate::scenario::{DEADLINE, Rank, Scenario, Stage, expect};

const LOCAL: &[Path] = &[Path::Local];

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("slices_at_any_offset_change_only_their_own_elements", 3, use_slices),
    Scenario::new("a_stopped_writer_changes_nothing_later", 3, |rank| outlast(rank, true))
        .on(LOCAL)
        .judged(resume_after_the_timeout),
    Scenario::new("a_stopped_reader_returns_nothing_stale", 3, |rank| outlast(rank, false))
        .on(LOCAL)
        .judged(resume_after_the_timeout),
    Scenario::new("a_stopped_receiver_returns_nothing_stale", 2, outlast_the_sender)
        .on(LOCAL)
        .judged(resume_after_the_timeout),
    Scenario::new("a_failed_sender_s_buffer_is_not_read", 2, fail_while_lending)
        .on(&[Path::Threads, Path::Local]),
    Scenario::new("long_messages_go_round_a_ring", 3, pass_messages),
    Scenario::new("all_pairs_of_64_ranks_hold_a_few_mib_each", 64, message_all_pairs)
        .on(&[Path::Threads]),
    Scenario::new("a_late_rank_touches_nothing", 2, come_late).on(&[Path::Threads, Path::Local]),
    Scenario::new("a_child_s_writes_and_drop_reach_no_rank", 2, write_in_a_child).on(LOCAL),
    Scenario::new("a_tensor_outlives_its_group", 2, outlive_the_group),
];

fn numbered(comm: &AnyCommunicator, len: usize) -> Result<Tensor> {
    let mut tensor = comm.alloc(DType::U32, &[len])?;
    let own = (0..).map(|at| at * (comm.rank() as u32 + 1));
    tensor.as_mut_slice()?.iter_mut().zip(own).for_each(|(to, value)| *to = value);
    Ok(tensor)
}

fn use_slices(rank: &Rank) -> Result<()> {
    const ALL: usize = 100_000;
    let own = rank.rank();
    for (starts, len) in [([0, 1024, 2048], 65_536), ([0, 1, 1023], 70_001), ([5, 0, 0], 2000)] {
        let value = |of: usize, at: usize| ((starts[of] + at) * (of + 1)) as u32;
        let sum = |at| (0..3).map(|of| value(of, at)).sum();
        let check = |call: &dyn Fn(&mut [u32]) -> Result<()>, expected: &dyn Fn(usize) -> u32| {
            let mut tensor = numbered(rank, ALL)?;
            let (mut right, part) = (tensor.to_vec::<u32>()?, starts[own]..starts[own] + len);
            right[part.clone()].iter_mut().zip(0..).for_each(|(to, at)| *to = expected(at));
            call(&mut tensor.as_mut_slice()?[part])?;
            assert!(tensor.as_slice::<u32>()? == right, "{len} from {starts:?}");
            Result::Ok(())
        };
        check(&|data| rank.all_reduce(data, ReduceOp::Sum), &sum)?;
        check(&|data| rank.broadcast(data, 1), &|at| value(1, at))?;
        let reduced = |at| if own == 2 { sum(at) } else { value(own, at) };
        check(&|data| rank.reduce(data, ReduceOp::Sum, 2), &reduced)?;
    }
    Ok(())
}

static GUARDED: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

/// Has this process get `SIGSTOP` at its first touch of `page`, and then go on.
fn stop_at(page: &[u32]) {
    extern "C" fn stop(_: libc::c_int) {
        let [address, len] = [0, 1].map(|index| GUARDED[index].load(SeqCst));
        // SAFETY: both calls are allowed in a handler, and the range is the one that was protected.
        unsafe {
            libc::raise(libc::SIGSTOP);
            libc::mprotect(address as *mut _, len, libc::PROT_READ | libc::PROT_WRITE);
        }
    }
    GUARDED[0].store(page.as_ptr().addr(), SeqCst);
    GUARDED[1].store(size_of_val(page), SeqCst);
    // SAFETY: the range is whole pages of a live tensor, and the handler makes them usable again.
    unsafe {
        libc::signal(libc::SIGSEGV, stop as *const () as _);
        assert_eq!(libc::mprotect(page.as_ptr() as *mut _, size_of_val(page), libc::PROT_NONE), 0);
    }
}

/// Rank 1 is stopped with most of its work on the others' buffers ahead of it. Rank 0 times out and uses its
/// buffer for other things. Rank 2 has no deadline, and must not get a result.
fn outlast(rank: &Rank, writes: bool) -> Result<()> {
    const PART: usize = 1 << 18;
    let (mut data, mut out) = (numbered(rank, 3 * PART)?, rank.alloc(DType::U32, &[PART])?);
    if rank.rank() == 1 {
        stop_at(&data.as_slice()?[PART + PART / 8..][..PART / 8]);
    }
    let comm = rank.with_timeout((rank.rank() == 0).then_some(DEADLINE));
    let outcome = match writes {
        true => comm.all_reduce(&mut data, ReduceOp::Sum),
        false => comm.reduce_scatter_base(&mut out, &data, ReduceOp::Sum),
    };
    if rank.rank() == 0 {
        expect(outcome, Timeout, &[1], &["rank 1 has not arrived"]);
        // Its own slice of the sum shows that the ranks were working on each other's buffers.
        assert_eq!(
            if writes { &data } else { &out }.as_slice::<u32>()?[PART - 1],
            6 * (PART as u32 - 1)
        );
        data.as_mut_slice()?.fill(7u32);
        rank.marks.set("reused");
    } else {
        assert_eq!(outcome.unwrap_err().kind(), PeerLost);
    }
    rank.meet("returned");
    assert!(rank.rank() != 0 || data.as_slice::<u32>()?.iter().all(|&value| value == 7));
    Ok(())
}

fn outlast_the_sender(rank: &Rank) -> Result<()> {
    let mut data = numbered(rank, 1 << 17)?;
    if rank.rank() == 1 {
        stop_at(&data.as_slice()?[1 << 16..][..1 << 15]);
        expect(rank.recv(&mut data, 0), PeerLost, &[0], &["timed out"]);
    } else {
        expect(rank.with_timeout(DEADLINE).send(&data, 1), Timeout, &[1], &[]);
        data.as_mut_slice()?.fill(7u32);
        rank.marks.set("reused");
    }
    rank.meet("returned");
    Ok(())
}

/// The sender frees its buffer after each abort, which comes at another point of the transfer.
fn fail_while_lending(rank: &Rank) -> Result<()> {
    const LEN: usize = 10 << 20;
    let mut out = vec![0u32; LEN];
    for micros in (0..8).map(|step| 300 * step) {
        let comm = rank.duplicate()?;
        let data = (rank.rank() == 0).then(|| numbered(&comm, LEN)).transpose()?;
        rank.barrier()?;
        if let Some(data) = data {
            let work = comm.start_send(data, 1);
            std::thread::sleep(std::time::Duration::from_micros(micros));
            comm.abort("on purpose");
            drop(work.wait_or_recover());
        } else if let Err(error) = comm.recv(&mut out, 0) {
            assert_eq!(error.kind(), PeerLost, "{error}");
        } else {
            assert!(out.iter().copied().eq(0..LEN as u32));
        }
    }
    Ok(())
}

fn pass_messages(rank: &Rank) -> Result<()> {
    let (next, before) = ((rank.rank() + 1) % 3, (rank.rank() + 2) % 3);
    let data = numbered(rank, 3 << 20)?;
    for part in [0..8192, 5..70_001, 1..(3 << 20)] {
        let mut out = vec![0u32; part.len()];
        rank.send_recv(&mut out, before, &data.as_slice::<u32>()?[part.clone()], next)?;
        assert!(out.into_iter().eq(part.map(|at| (at * (before + 1)) as u32)));
    }
    Ok(())
}

/// Each message fills its channel.
fn message_all_pairs(rank: &Rank) -> Result<()> {
    const LEN: usize = 32 << 10;
    let (own, size, mut out) = (rank.rank(), rank.size(), vec![0; LEN]);
    let data: Vec<usize> = (own..).take(LEN).collect();
    for distance in 1..size {
        let from = (own + size - distance) % size;
        rank.send_recv(&mut out, from, &data, (own + distance) % size)?;
        assert!(out.iter().step_by(61).copied().eq((from..from + LEN).step_by(61)));
    }
    rank.barrier()?;
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let kib = status.lines().find_map(|line| line.strip_prefix("RssShmem:")).unwrap();
    let each = kib.trim_end_matches("kB").trim().parse::<usize>().unwrap() / size;
    assert!((1 << 10..4 << 10).contains(&each), "a rank holds {each} KiB");
    rank.barrier()
}

fn resume_after_the_timeout(stage: &Stage) {
    let running = stage.job().spawn();
    let has_reused = eventually(|| stage.marks.read("reused")).is_some();
    assert!(has_reused && state_of(stage.marks.pid(1)) == Some('T'), "{}", running.stderr());
    stage.signal(1, Signal::CONT);
    running.wait().assert_success();
}

fn come_late(rank: &Rank) -> Result<()> {
    let mut data = numbered(rank, 1 << 18)?;
    let before = data.clone();
    if rank.rank() == 0 {
        let outcome = rank.with_timeout(SETTLE).all_reduce(&mut data, ReduceOp::Sum);
        expect(outcome, Timeout, &[1], &[]);
    }
    rank.meet("timed out");
    if rank.rank() == 1 {
        expect(rank.all_reduce(&mut data, ReduceOp::Sum), PeerLost, &[0], &["timed out"]);
    }
    rank.meet("returned");
    assert!(data.as_slice::<u32>()? == before.as_slice::<u32>()?);
    Ok(())
}

fn write_in_a_child(rank: &Rank) -> Result<()> {
    let mut data = Some(numbered(rank, 50_000)?);
    in_a_child(fork, || {
        let mut data = data.take().unwrap();
        assert_eq!(data.as_slice::<u32>().unwrap()[9], 9 * (rank.rank() as u32 + 1));
        data.as_mut_slice().unwrap().fill(1u32);
        expect(rank.alloc(DType::U32, &[9]), Unsupported, &[], &["forked child"]);
    });
    let mut data = data.unwrap();
    rank.all_reduce(&mut data, ReduceOp::Sum)?;
    assert!(data.into_vec::<u32>()?.into_iter().eq((0..50_000).map(|at| 3 * at)));
    Ok(())
}

fn outlive_the_group(rank: &Rank) -> Result<()> {
    expect(rank.alloc(DType::F64, &[1 << 50]), InvalidArgument, &[], &["not enough memory"]);
    expect(rank.alloc(DType::Struct, &[1]), InvalidArgument, &[], &["how large"]);
    assert_eq!(rank.alloc(DType::Bool, &[2, 5000])?.as_slice::<bool>()?, [false; 10_000]);
    let mut data = numbered(&rank.duplicate()?, 50_000)?;
    rank.all_reduce(&mut data, ReduceOp::Sum)?;
    assert!(data.as_slice::<u32>()?.iter().copied().eq((0..50_000).map(|at| 3 * at)));
    Ok(())
}
