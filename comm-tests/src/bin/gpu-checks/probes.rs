//! Asks the driver and NCCL what they do in each case where the simulator has to guess. Two ranks play these.
//!
//! The answers are printed. Whatever they are, the library should be right, since the simulator takes the
//! harshest guess. A harsher answer than the simulator's is a reason to change it.

use std::ffi::CString;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::{ScopedJoinHandle, scope, sleep};
use std::time::Duration;

use comm_api::prelude::*;
use comm_core::wait::sleep_until;
use cudarc::driver::{CudaStream, DevicePtr, result, sys};

use crate::failures::hold;
use crate::graphs::{capture, untracked_streams};
use crate::raw_nccl::Raw;
use crate::{Check, LEN, Rank, Result, values};

pub const CHECKS: &[Check] = &[
    ("probe-driver-waits", driver_waits),
    ("probe-nccl-waits", nccl_waits),
    ("probe-launch-queue", launch_queue),
    ("probe-captures", captures),
    ("probe-memory", memory),
    ("probe-abort", abort),
];

/// A call that takes this long is taken to be waiting.
const PATIENCE: Duration = Duration::from_secs(1);

const PTX: &str = include_str!("../../../../comm-core/src/gpu/cuda/kernels/kernels.ptx");

fn answer(rank: &Rank, question: &str, answer: impl std::fmt::Display) {
    if rank.index == 0 {
        println!("figure: probe: {question}: {answer}");
    }
}

fn ends_soon<T>(thread: &ScopedJoinHandle<'_, T>) -> bool {
    sleep_until(Some(PATIENCE), || thread.is_finished())
}

/// Makes `call` on another thread while a stream is held. Says whether it waits for that stream, and whether it
/// holds up a third thread's query meanwhile.
fn beside_a_held_stream(rank: &Rank, call: impl FnOnce() -> Result + Send) -> Result<&'static str> {
    let context = rank.context()?;
    let [held, _] = untracked_streams(rank)?;
    let event = context.new_event(None)?;
    let key = hold(&held)?;
    let verdict = scope(|scope| {
        let caller = scope.spawn(|| {
            context.bind_to_thread().expect("the context is there");
            call().expect("the call succeeds");
        });
        let verdict = if ends_soon(&caller) {
            "does not wait"
        } else if ends_soon(&scope.spawn(|| context.bind_to_thread().map(|()| event.is_complete())))
        {
            "waits"
        } else {
            "waits, and blocks other threads"
        };
        drop(key);
        verdict
    });
    Ok(verdict)
}

fn pinned_block() -> Result<usize> {
    // SAFETY: the memory is never read.
    Ok(unsafe { result::malloc_host(1 << 20, 0) }?.expose_provenance())
}

fn driver_waits(rank: &Rank) -> Result {
    rank.context()?.bind_to_thread()?;
    let block = pinned_block()?;
    // SAFETY: the block is freed once, and nothing uses it.
    let free = || Ok(unsafe { result::free_host(std::ptr::with_exposed_provenance_mut(block)) }?);
    answer(rank, "a free of pinned memory", beside_a_held_stream(rank, free)?);
    let allocate = || pinned_block().map(drop);
    answer(rank, "an allocation of pinned memory", beside_a_held_stream(rank, allocate)?);

    // A comment makes it a module of its own.
    let ptx = CString::new(format!("{PTX}// again\n"))?;
    let load = || -> Result {
        // SAFETY: the text is PTX, and the module is never unloaded.
        unsafe {
            result::module::get_function(
                result::module::load_data(ptx.as_ptr().cast())?,
                c"fold_u8".into(),
            )
        }?;
        Ok(())
    };
    // The first load fills the driver's cache, so that compiling does not pass for waiting.
    load()?;
    answer(rank, "loading a kernel", beside_a_held_stream(rank, load)?);
    Ok(())
}

fn nccl_waits(rank: &Rank) -> Result {
    let [stream, _] = untracked_streams(rank)?;
    let mut data = stream.clone_htod(&rank.values())?;
    let (first, second) = (Raw::new(rank)?, Raw::new(rank)?);
    second.all_reduce(&stream, &mut data)?;
    stream.synchronize()?;
    rank.comm.barrier()?;
    let connect = || first.all_reduce(&stream, &mut data);
    answer(rank, "NCCL's first connection", beside_a_held_stream(rank, connect)?);
    stream.synchronize()?;

    let [held, _] = untracked_streams(rank)?;
    let mut earlier = held.clone_htod(&rank.values())?;
    rank.comm.barrier()?;
    let key = hold(&held)?;
    first.all_reduce(&held, &mut earlier)?;
    second.all_reduce(&stream, &mut data)?;
    let overtakes = ends_in_time(&stream, PATIENCE)?;
    rank.comm.barrier()?;
    drop(key);
    held.synchronize()?;
    stream.synchronize()?;
    answer(rank, "a kernel overtakes another communicator's earlier one", overtakes);

    rank.comm.barrier()?;
    answer(rank, "NCCL's destroy", beside_a_held_stream(rank, || first.destroy())?);
    second.destroy()
}

/// Whether the work that is on `stream` now ends within `limit`.
fn ends_in_time(stream: &Arc<CudaStream>, limit: Duration) -> Result<bool> {
    let end = stream.record_event(None)?;
    Ok(sleep_until(Some(limit), || end.is_complete()))
}

fn launch_queue(rank: &Rank) -> Result {
    const MOST: usize = 5000;
    let [stream, _] = untracked_streams(rank)?;
    let mut data = stream.alloc_zeros::<u8>(LEN)?;
    let queued = AtomicUsize::new(0);
    let key = hold(&stream)?;
    let depth = scope(|scope| {
        scope.spawn(|| {
            for _ in 0..MOST {
                stream.memset_zeros(&mut data).expect("the fill is queued");
                queued.fetch_add(1, SeqCst);
            }
        });
        sleep(PATIENCE);
        let depth = queued.load(SeqCst);
        drop(key);
        depth
    });
    answer(rank, &format!("launches that a held stream takes, of {MOST}"), depth);
    Ok(stream.synchronize()?)
}

/// Which of another thread's calls spoil a capture in the global mode.
fn captures(rank: &Rank) -> Result {
    let context = rank.context()?;
    let ([capturing, _], [other, _]) = (untracked_streams(rank)?, untracked_streams(rank)?);
    let mut data = capturing.alloc_zeros::<u8>(LEN)?;
    let event = other.record_event(None)?;
    let raw = Raw::new(rank)?;
    type Call<'a> = Box<dyn FnOnce() + Send + 'a>;
    // These fail where they spoil the capture. They go round cudarc, which would keep that error for later.
    // SAFETY: the event and the stream are live, and the memory is never used.
    let calls: [(&str, Call<'_>); 5] = unsafe {
        [
            ("an event query", Box::new(|| _ = result::event::query(event.cu_event()))),
            ("a synchronize", Box::new(|| _ = result::stream::synchronize(other.cu_stream()))),
            ("a pool's allocation", Box::new(|| _ = result::malloc_async(other.cu_stream(), LEN))),
            ("a pinned allocation", Box::new(|| _ = pinned_block())),
            ("NCCL's destroy", Box::new(|| _ = raw.destroy())),
        ]
    };
    let mut spoilers = Vec::new();
    for (name, call) in calls {
        let graph = capture(&capturing, || {
            capturing.memset_zeros(&mut data)?;
            scope(|scope| {
                scope.spawn(|| {
                    context.bind_to_thread().expect("the context is there");
                    call();
                });
            });
            Ok(())
        });
        if graph.is_err() {
            spoilers.push(name);
        }
    }
    answer(rank, "another thread spoils a capture with", spoilers.join(", "));
    Ok(())
}

fn memory(rank: &Rank) -> Result {
    let ([stream, _], [other, _]) = (untracked_streams(rank)?, untracked_streams(rank)?);
    let address_on = |stream: &Arc<CudaStream>| -> Result<u64> {
        Ok(stream.alloc_zeros::<u8>(64 << 20)?.device_ptr(stream).0)
    };
    // The pool maps its memory first, which might wait.
    drop([stream.alloc_zeros::<u8>(64 << 20)?, stream.alloc_zeros(64 << 20)?]);
    let key = hold(&stream)?;
    let freed = address_on(&stream)?;
    answer(
        rank,
        "a queued free's address is reused on its own stream",
        address_on(&stream)? == freed,
    );
    answer(rank, "and by the default pool on another stream", address_on(&other)? == freed);
    drop(key);

    let data = stream.alloc_zeros::<u8>(LEN)?;
    let (start, _use) = data.device_ptr(&stream);
    let device = sys::CUmemorytype::CU_MEMORYTYPE_DEVICE;
    let odd_pitch = sys::CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: device,
        srcHost: std::ptr::null(),
        srcDevice: start,
        srcArray: std::ptr::null_mut(),
        srcPitch: 7,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: device,
        dstHost: std::ptr::null_mut(),
        dstDevice: start + 500,
        dstArray: std::ptr::null_mut(),
        dstPitch: 3,
        WidthInBytes: 3,
        Height: 10,
    };
    // SAFETY: all rows are within `data`, which is freed in this stream's order.
    let code = unsafe { sys::cuMemcpy2DAsync_v2(&odd_pitch, stream.cu_stream()) };
    answer(rank, "a strided copy takes an odd pitch", code.result().is_ok());
    Ok(stream.synchronize()?)
}

/// Rank 1 aborts an all-reduce while rank 0's stream is held before it. What does rank 0's kernel do then?
fn abort(rank: &Rank) -> Result {
    let [stream, _] = untracked_streams(rank)?;
    let raw = Raw::new(rank)?;
    let mut data = stream.clone_htod(&rank.values())?;
    raw.all_reduce(&stream, &mut data)?;
    stream.memcpy_htod(&rank.values(), &mut data)?;
    stream.synchronize()?;
    let key = (rank.index == 0).then(|| hold(&stream)).transpose()?;
    raw.all_reduce(&stream, &mut data)?;
    rank.comm.barrier()?;
    if rank.index != 0 {
        return raw.abort();
    }
    sleep(PATIENCE);
    drop(key);
    let outcome = if !ends_in_time(&stream, 2 * PATIENCE)? {
        "waits"
    } else if stream.clone_dtoh(&data)? == values(rank.size - 1, LEN) {
        "ends with the right result"
    } else {
        "ends with a wrong result"
    };
    answer(rank, "a kernel whose peer has aborted", outcome);
    raw.abort()
}
