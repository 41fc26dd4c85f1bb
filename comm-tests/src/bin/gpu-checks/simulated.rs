//! Checks that count the simulator's calls, hold up its streams or inject faults. Two ranks play them.

use comm_api::prelude::*;
use comm_api::{Collective, ErrorKind, NcclCommunicator, Transfer};
use comm_tests::harness::simulator::{count, inject, own_calls};
use cudarc::driver::{CudaStream, DevicePtr, result};
use rustix::process::{Signal, getpid, kill_process};

use crate::failures::{SHORT, apart, connect, connected_group, expect, hold};
use crate::graphs::untracked_streams;
use crate::{Check, LEN, Rank, Result, streams, values};

pub const CHECKS: &[Check] = &[
    ("only-queued", only_queued),
    ("unchecked", only_queued),
    ("steady-call", steady_call),
    ("coalesced", coalesced),
    ("one-group", one_group),
    ("fp8", fp8),
    ("bounded-staging", bounded_staging),
    ("nothing-leaks", nothing_leaks),
    ("skipped-wait", skipped_wait),
    ("out-of-memory", out_of_memory),
    ("staging-out-of-memory", staging_out_of_memory),
    ("another-gpu", another_gpu),
    ("fault", fault),
    ("watchdog", watchdog),
    ("killed-peer", killed_peer),
    ("receiver-killed-after-its-answer", receiver_killed_after_its_answer),
    ("abort", abort),
    ("misuse", misuse),
];

/// What the test that started this job asks for.
pub fn wish() -> Result<String> {
    Ok(std::env::var("COMM_TEST_WISH")?)
}

#[track_caller]
fn eventually(holds: impl FnMut() -> bool) {
    assert!(comm_core::wait::sleep_until(Some(60 * SHORT), holds), "it never happened");
}

/// Calls return while their stream is stopped, copy nothing, and leave the buffer's own stream free.
fn only_queued(rank: &Rank) -> Result {
    let (context, (before, after)) = (rank.context()?, rank.neighbours());
    let (own, side) = (context.new_stream()?, context.new_stream()?);
    let comm =
        NcclCommunicator::try_from(rank.comm.labeled("held").on_stream(side.clone().into()))?;
    let (mut data, mut out) = (own.clone_htod(&rank.values())?, side.alloc_zeros::<i32>(LEN)?);
    let copies = || ["HtoD", "DtoH", "DtoD"].map(|way| count(&format!("cuMemcpy{way}Async_v2")));
    connect(&rank.comm, rank.device())?;
    let reductions = count("ncclAllReduce");
    let (key, copied) = (hold(&side)?, copies());
    comm.all_reduce(&mut data, ReduceOp::Sum)?;
    own.synchronize()?;
    comm.send_recv(&mut out, before, &data, after)?;
    assert_eq!((copies(), count("ncclAllReduce")), (copied, reductions + 1));
    let timed = || comm.metrics().get("held", "all_reduce").map(|m| (m.calls, m.timed_calls));
    assert_eq!(timed(), Some((1, 0)));
    drop(key);
    comm.synchronize()?;
    assert_eq!(own.clone_dtoh(&data)?, rank.sums(LEN));
    assert_eq!(timed(), Some((1, 1)));
    assert_eq!(count("in-progress") > 0, std::env::var_os("NCCL_COMM_BLOCKING").is_some());
    Ok(())
}

/// Prints what the calling thread asks of the driver and NCCL for a steady all-reduce, on the world and on a
/// group, with and without cudarc's events. The calls are too few to fill the queue, and come after those that metrics time.
fn steady_call(rank: &Rank) -> Result {
    const CALLS: usize = 12;
    connect(&rank.comm, rank.device())?;
    let (group, [untracked, _]) = (connected_group(rank)?, untracked_streams(rank)?);
    let streams = [("tracked", rank.context()?.new_stream()?), ("untracked", untracked)];
    for (comm, (kind, stream)) in
        [&rank.comm, &group].into_iter().flat_map(|comm| streams.clone().map(|it| (comm, it)))
    {
        let (comm, mut data) = (comm.labeled(kind), stream.clone_htod(&rank.values())?);
        let mut run =
            |calls| (0..calls).try_for_each(|_| comm.all_reduce(&mut data, ReduceOp::Max));
        // With the stream stopped, these make every event that the later ones need.
        let key = hold(&stream)?;
        run(17)?;
        drop(key);
        comm.synchronize()?;
        let before = own_calls();
        run(CALLS)?;
        let made = own_calls().into_iter().filter_map(|(name, count)| {
            let count = count - before.get(&name).unwrap_or(&0);
            (count > 0).then(|| format!("{name} {}", count as f64 / CALLS as f64))
        });
        println!("each {kind} call makes: {}.", made.collect::<Vec<_>>().join(", "));
        run(2 * CALLS)?;
        comm.synchronize()?;
        let metrics = comm.metrics();
        let metric = metrics.get(kind, "all_reduce").ok_or("no metric")?;
        assert_eq!((metric.calls, metric.bytes, metric.timed_calls), (53, 53 * 4000, 17 + 2));
    }
    assert_eq!(count("in-progress"), 0);
    Ok(())
}

/// Prints which reductions of fp8 NCCL has run, of those that are right.
fn fp8(rank: &Rank) -> Result {
    use comm_api::{F8E4M3, F8E5M2};
    let mut on_nccl = Vec::new();
    let mut reduce = |name, mut data: Tensor, op| {
        let before = count("ncclAllReduce");
        data = data.to_device(rank.device())?;
        rank.comm.all_reduce(&mut data, op)?;
        on_nccl.extend((count("ncclAllReduce") > before).then(|| format!("{name} {op:?}")));
        Result::Ok(data)
    };
    // 1, NaN, -448 and NaN on rank 0; 2, 448, -1 and NaN on rank 1.
    let bits = [[0x38, 0x7f, 0xfe, 0x7f], [0x40, 0x7e, 0xb8, 0x7f]][rank.index];
    for (op, right) in [
        (ReduceOp::Max, [0x40, 0x7e, 0xb8]),
        (ReduceOp::Min, [0x38, 0x7e, 0xfe]),
        (ReduceOp::Sum, [0x44, 0x7f, 0xfe]),
    ] {
        let data = Tensor::from_vec(bits.map(F8E4M3::from_bits).into(), &[4])?;
        let got = reduce("E4M3", data, op)?.to_vec::<F8E4M3>()?;
        let got: Vec<_> =
            got.iter().map(|it| if it.to_bits() == 0xff { 0x7f } else { it.to_bits() }).collect();
        assert_eq!((&got[..3], got[3]), (&right[..], 0x7f));
    }
    // NCCL would turn this infinity into the greatest finite number.
    let data = Tensor::from_vec(vec![F8E5M2::from_bits([0x7c, 0x3c][rank.index])], &[1])?;
    assert_eq!(reduce("E5M2", data, ReduceOp::Max)?.to_vec::<F8E5M2>()?[0].to_bits(), 0x7c);
    println!("NCCL ran {on_nccl:?}");
    Ok(())
}

/// A shift round the ring is one NCCL group on every rank, and so is an exchange with both neighbours.
fn one_group(rank: &Rank) -> Result {
    let (before, after) = rank.neighbours();
    let long = rank.tensor(100 * LEN, rank.device())?;
    let short = rank.tensor(LEN, rank.device())?;
    let mut from_before = long.clone();
    let mut from_after = short.clone();
    let names = ["ncclGroupEnd", "ncclSend", "ncclRecv"];
    let calls_since = |was: [i64; 3]| [0, 1, 2].map(|index| count(names[index]) - was[index]);

    let was = names.map(count);
    rank.comm.send_recv(&mut from_before, before, &long, after)?;
    assert_eq!(calls_since(was), [1, 1, 1]);
    assert!(from_before.to_vec::<i32>()? == values(before, 100 * LEN));

    let was = names.map(count);
    rank.comm.exchange([
        Transfer::send(&long, after),
        Transfer::recv(&mut from_before, before),
        Transfer::send(&short, before),
        Transfer::recv(&mut from_after, after),
    ])?;
    assert_eq!(calls_since(was), [1, 2, 2]);
    assert_eq!(from_after.to_vec::<i32>()?, values(after, LEN));
    Ok(())
}

/// Rank 0 is stopped while rank 1 answers its offer and dies. So it reads that answer only when its own
/// can no longer be delivered.
fn receiver_killed_after_its_answer(rank: &Rank) -> Result {
    let comm = &rank.comm;
    connect(comm, rank.device())?;
    let mut sender = std::process::id();
    comm.broadcast(&mut sender, 0)?;
    let data = rank.tensor(100 * LEN, rank.device())?;
    if rank.index == 0 {
        let send = comm.start_send(data, 1);
        kill_process(getpid(), Signal::STOP)?;
        expect(send.wait().and_then(|_| comm.synchronize()), ErrorKind::PeerLost, "rank 1");
        return Ok(());
    }
    let status = format!("/proc/{sender}/status");
    eventually(|| std::fs::read_to_string(&status).is_ok_and(|text| text.contains("(stopped)")));
    let receive = comm.start_recv(data, 0);
    std::thread::sleep(SHORT);
    assert!(!receive.is_done());
    let resume = format!("sleep 0.2; kill -CONT {sender}");
    std::process::Command::new("setsid").args(["--fork", "sh", "-c", &resume]).status()?;
    Ok(kill_process(getpid(), Signal::KILL)?)
}

/// A list of five is one NCCL group.
fn coalesced(rank: &Rank) -> Result {
    let tensor = |len| rank.tensor(len, rank.device());
    let mut sums = [tensor(3)?, tensor(LEN)?, tensor(1)?];
    let (mut copy, mut all, own) = (tensor(5)?, tensor(2 * rank.size)?, tensor(2)?);
    let names = ["ncclGroupEnd", "ncclAllGather", "ncclAllReduce", "ncclBroadcast"];
    let before = names.map(count);
    let list = sums.iter_mut().map(|data| Collective::all_reduce(data, ReduceOp::Sum));
    let others = [Collective::broadcast(&mut copy, 1), Collective::all_gather_base(&mut all, &own)];
    rank.comm.coalesce(list.chain(others))?;
    rank.comm.synchronize()?;
    let made: Vec<_> = names.iter().zip(before).map(|(name, was)| count(name) - was).collect();
    assert_eq!(made, [1, 1, 3, 1]);
    for (sum, len) in sums.iter().zip([3, LEN, 1]) {
        assert_eq!(sum.to_vec::<i32>()?, rank.sums(len));
    }
    assert_eq!((copy.to_vec::<i32>()?, all.to_vec::<i32>()?), (values(1, 5), rank.gathered(2)));

    // Short entries in host memory share the round that is their agreement.
    let (mut a, mut b, before) = (values(rank.index, 3), values(rank.index, 4), count(names[0]));
    rank.comm.all_reduce(&mut a.clone(), ReduceOp::Sum)?;
    let one_call = count(names[0]) - before;
    rank.comm.coalesce([
        Collective::all_reduce(&mut a, ReduceOp::Sum),
        Collective::broadcast(&mut b, 0),
    ])?;
    assert_eq!((count(names[0]) - before, a, b), (2 * one_call, rank.sums(3), values(0, 4)));
    Ok(())
}

fn bounded_staging(rank: &Rank) -> Result {
    let (len, (before, after)) = (24 << 20, rank.neighbours());
    let bytes = |rank: usize| [rank as u8 + 1, 16, 32].repeat(len / 3);
    let mut data = Tensor::from_vec(bytes(rank.index), &[len])?.to_device(rank.device())?;
    let mut out = data.clone();
    rank.comm.send_recv(&mut out, before, &data, after)?;
    rank.comm.all_reduce(&mut data, ReduceOp::BitXor)?;
    assert!(out.into_vec::<u8>()? == bytes(before));
    assert!(data.into_vec::<u8>()? == [3, 0, 0].repeat(len / 3));
    assert!((1..=16 << 20).contains(&count("pinned-bytes")), "{}", count("pinned-bytes"));
    Ok(())
}

/// The ranks drop their groups in opposite orders.
fn nothing_leaks(rank: &Rank) -> Result {
    let held = || ["communicators", "streams", "device-bytes"].map(count);
    let before = held();
    for _ in 0..3 {
        let mut groups = [rank.comm.duplicate()?, rank.comm.duplicate()?];
        for group in &groups {
            group.all_gather_cat(&rank.tensor(LEN, rank.device())?, 0)?;
        }
        groups.rotate_left(rank.index);
    }
    eventually(|| held() == before);
    // Events are pooled, so there may be more than before, but not one for each call.
    let (events, mut data) = (count("events"), rank.tensor(LEN, rank.device())?);
    for _ in 0..100 {
        rank.comm.all_reduce(&mut data, ReduceOp::Max)?;
        rank.comm.synchronize()?;
    }
    assert!(count("events") < events + 20, "{events} events became {}", count("events"));
    Ok(())
}

/// The wish is which of the call's waits to leave out, from 1. It prints how many there are.
fn skipped_wait(rank: &Rank) -> Result {
    streams::untracked_around(rank, |call| {
        inject(&format!("skip-wait@{}", wish()?));
        let before = count("cuStreamWaitEvent");
        call()?;
        println!("the call made {} waits", count("cuStreamWaitEvent") - before);
        Ok(())
    })
}

/// A receiver that cannot allocate fails its peers at once, and the communicator still works.
fn out_of_memory(rank: &Rank) -> Result {
    let given = (rank.index == 0).then(|| rank.tensor(LEN, rank.device())).transpose()?;
    let kind = if rank.index == 0 { ErrorKind::Mismatch } else { ErrorKind::InvalidArgument };
    if rank.index == 1 {
        inject("cuMemAllocFromPoolAsync");
    }
    expect(rank.comm.broadcast_tensor(given.clone(), 0), kind, "not enough memory for 4000 bytes");
    // An allocation is tried twice, so one more failure does no harm.
    inject("cuMemAllocFromPoolAsync@1");
    assert_eq!(rank.comm.broadcast_tensor(given, 0)?.to_vec::<i32>()?, values(0, LEN));
    Ok(())
}

/// The backend's own memory runs out after the agreement, which is final, and must not pass for a refusal.
fn staging_out_of_memory(rank: &Rank) -> Result {
    apart(rank, |comm, _| {
        inject("cuMemAllocFromPoolAsync");
        // Too long for the control link.
        let outcome = comm.all_reduce(&mut values(0, 64 * LEN), ReduceOp::Sum);
        expect(outcome, ErrorKind::Backend, "not enough memory");
        Ok(())
    })
}

/// Memory that NCCL cannot reach is staged, but one call cannot be on two GPUs.
fn another_gpu(rank: &Rank) -> Result {
    let (before, after) = rank.neighbours();
    let far = || rank.tensor(LEN, comm_api::Device::Cuda(7));
    let (mut data, mut out, near) = (far()?, far()?, rank.tensor(LEN, rank.device())?);
    rank.comm.send_recv(&mut out, before, &data, after)?;
    rank.comm.all_reduce(&mut data, ReduceOp::Sum)?;
    assert_eq!((out.to_vec()?, data.to_vec()?), (values(before, LEN), rank.sums(LEN)));
    assert_eq!(near.to_device(data.device())?.to_vec::<i32>()?, rank.values());
    let mixed = rank.comm.all_reduce_into(&mut data, &near, ReduceOp::Sum);
    expect(mixed, ErrorKind::InvalidArgument, "but another is on cuda:7");
    expect(near.to_device(comm_api::Device::Cuda(8)), ErrorKind::Unsupported, "no cuda:8");
    Ok(())
}

/// The wish is a fault for rank 1, which must get an error that has the cause. Rank 0 must not hang.
fn fault(rank: &Rank) -> Result {
    apart(rank, |comm, data| {
        let comm = comm.with_timeout(if rank.index == 0 { SHORT } else { 60 * SHORT });
        if rank.index == 1 {
            wish()?.split(',').for_each(inject);
        }
        let mut play = || {
            comm.all_reduce(data, ReduceOp::Sum)?;
            comm.all_reduce(data, ReduceOp::BitOr)?;
            comm.synchronize()
        };
        let error = play().err().ok_or("the fault went unnoticed")?;
        println!("rank {}: {error:?}", rank.index);
        expect(comm.barrier(), error.kind(), "can no longer be used");
        Ok(())
    })
}

/// With no call in progress, a kernel that never ends is aborted, and its stream goes on.
fn watchdog(rank: &Rank) -> Result {
    apart(rank, |comm, data| {
        inject("stall@1");
        rank.comm.barrier()?;
        comm.labeled("grad").with_timeout(SHORT).all_reduce(data, ReduceOp::Sum)?;
        let words = "all_reduce \"grad\" did not finish on the GPU within 1 s";
        rank.context()?.default_stream().synchronize()?;
        expect(data.to_vec::<i32>(), ErrorKind::Timeout, words);
        expect(comm.synchronize(), ErrorKind::Timeout, words);
        Ok(())
    })
}

/// Rank 1 dies after the agreement, so rank 0's kernel would wait for ever.
fn killed_peer(rank: &Rank) -> Result {
    let mut data = rank.tensor(LEN, rank.device())?;
    inject("stall@1");
    rank.comm.all_reduce(&mut data, ReduceOp::Sum)?;
    rank.comm.barrier()?;
    if rank.index == 1 {
        kill_process(getpid(), Signal::KILL)?;
    }
    assert_eq!(expect(rank.comm.synchronize(), ErrorKind::PeerLost, "rank 1").ranks(), [1]);
    Ok(())
}

/// `abort` from another thread ends a wait that has no deadline.
fn abort(rank: &Rank) -> Result {
    apart(rank, |comm, data| {
        let comm = comm.with_timeout(None);
        inject("stall@1");
        comm.all_reduce(data, ReduceOp::Sum)?;
        rank.comm.barrier()?;
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| comm.synchronize());
            comm.abort("enough");
            expect(waiter.join().unwrap(), ErrorKind::Backend, "enough");
        });
        expect(data.to_vec::<i32>(), ErrorKind::Backend, "enough");
        eventually(|| count("communicators") == 1);
        Ok(())
    })
}

/// Shows that the simulator catches the mistake that is wished for.
fn misuse(rank: &Rank) -> Result {
    let stream = rank.context()?.default_stream();
    let slice = stream.alloc_zeros::<u8>(16)?;
    let address = slice.device_ptr(&stream).0;
    // SAFETY: these are wrong on purpose, and the simulator ends the process before any harm.
    unsafe {
        let fill = |len, on: &CudaStream| result::memset_d8_async(address, 0, len, on.cu_stream());
        match wish()?.as_str() {
            "overrun" => fill(17, &stream)?,
            "race" => {
                let own = rank.context()?.per_thread_stream();
                fill(16, &own)?;
                std::thread::scope(|scope| {
                    _ = scope.spawn(|| own.context().bind_to_thread().and_then(|()| fill(16, &own)))
                });
            }
            "use after free" => {
                drop(slice);
                fill(16, &stream)?;
            }
            _ => _ = (address as *const u8).read_volatile(),
        }
    }
    Ok(())
}
