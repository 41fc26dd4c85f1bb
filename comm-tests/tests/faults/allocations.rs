//! A call in its steady state allocates nothing, even when it has to wait. One that must allocate
//! does not do so by the length of its data.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::Duration;

use comm_api::Result;
use comm_api::prelude::*;
use comm_tests::harness::path::Path;

use crate::scenario::{Rank, Scenario};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("none_in_a_steady_state", 3, steady_state).on(&[
        Path::Threads,
        Path::Local,
        Path::Mpi,
    ]),
    Scenario::new("not_by_the_length", 3, not_by_the_length).on(&[Path::Threads]),
];

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
    static BYTES: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it passes every request on to the system's allocator, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        BYTES.set(BYTES.get() + layout.size());
        // SAFETY: the caller's promises are the ones that `System` needs.
        unsafe { System.alloc(layout) }
    }

    /// The default would write every page.
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        BYTES.set(BYTES.get() + layout.size());
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above, and `pointer` came from `System`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn allocations_in(action: impl FnOnce() -> Result<()>) -> Result<usize> {
    let before = ALLOCATIONS.get();
    action().map(|()| ALLOCATIONS.get() - before)
}

/// All the bytes that this thread allocates in `action`, whether or not it frees them.
pub fn bytes_allocated_in(action: impl FnOnce() -> Result<()>) -> Result<usize> {
    let before = BYTES.get();
    action().map(|()| BYTES.get() - before)
}

fn not_by_the_length(rank: &Rank) -> Result<()> {
    const LEN: usize = 12 << 20;
    // A rank's first call allocates its flight recorder.
    rank.barrier()?;
    let (mut out, input, start) = (vec![0u8; LEN], vec![1u8; LEN], BYTES.get());
    rank.all_to_all_split_into(&mut out, &input, &[LEN / 3; 3])?;
    let moved = BYTES.get();
    rank.scan(&mut out, ReduceOp::Sum)?;
    let (by_all_to_all, by_scan) = (moved - start, BYTES.get() - moved);
    assert!(by_all_to_all < 16 << 10, "all_to_all_split_into allocated {by_all_to_all} bytes");
    assert!((1..2 << 20).contains(&by_scan), "scan allocated {by_scan} bytes");
    assert!(out == vec![rank.rank() as u8 + 1; LEN]);
    rank.conclude(Ok(()))
}

fn steady_state(rank: &Rank) -> Result<()> {
    let (comm, size) = (rank.labeled("step"), rank.size());
    let (before, after) = ((rank.rank() + size - 1) % size, (rank.rank() + 1) % size);
    assert!(allocations_in(|| comm.all_gather_cat(&[0u8], 0).map(drop))? > 0, "nothing counts");
    for (len, repeats) in [(1, 30), (1000, 30), (100_000, 2)] {
        let mut part = Tensor::zeros(DType::F32, &[len])?;
        let (mut whole, input) = (vec![0f32; len * size], vec![1f32; len * size]);
        let mut every_call = || {
            comm.barrier()?;
            comm.all_reduce(&mut part, ReduceOp::Avg)?;
            comm.all_reduce_into(&mut whole, &input, ReduceOp::Sum)?;
            comm.reduce(&mut part, ReduceOp::Max, 1)?;
            comm.broadcast(&mut part, 2)?;
            comm.all_gather_base(&mut whole, &part)?;
            comm.all_gather_in_place(&mut whole)?;
            comm.reduce_scatter_base(&mut part, &input, ReduceOp::Sum)?;
            comm.gather(&mut whole, &part, 0)?;
            comm.scatter(&mut part, &input, 0)?;
            comm.all_to_all(&mut whole, &input)?;
            comm.send_recv(&mut whole, before, &input, after)?;
            match rank.rank() {
                0 => comm.send(&part, 1),
                1 => comm.recv(&mut part, 0),
                _ => Ok(()),
            }
        };
        every_call()?;
        let count = allocations_in(|| {
            if rank.rank() == 0 {
                // The others stall, sleep, and post what they are waiting in.
                std::thread::sleep(Duration::from_millis(50));
            }
            (0..repeats).try_for_each(|_| every_call())
        })?;
        assert_eq!(count, 0, "with {len} elements on rank {}", rank.rank());
    }
    // No rank leaves while another still counts.
    rank.conclude(Ok(()))
}
