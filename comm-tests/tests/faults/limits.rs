//! Ranks that run into the system's limits, or that go through their own descriptors.

use std::fs;

use comm_api::ErrorKind::{Backend, PeerLost};
use comm_api::prelude::*;
use comm_api::{Config, Result};
use comm_tests::harness::path::Path;
use comm_tests::harness::process::{descriptors_of, is_shared_memory};
use rustix::process::{Resource, Rlimit, getpid, getrlimit, setrlimit};

use crate::props::SETTLE;
use crate::scenario::{Rank, Scenario, expect};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("no_thread_can_be_started", 2, start_with_no_thread)
        .on(&[Path::Local])
        // No stack of a petabyte can be mapped.
        .prepared(|_, _| {
            // SAFETY: this process has one thread so far.
            unsafe { std::env::set_var("RUST_MIN_STACK", (1u64 << 50).to_string()) };
            Config::new()
        }),
    Scenario::new("offsets_are_reused_under_a_file_size_limit", 3, make_and_drop_groups)
        .on(&[Path::Threads, Path::Local])
        .prepared(|_, _| {
            let limit = Rlimit { current: Some(256 << 20), ..getrlimit(Resource::Fsize) };
            setrlimit(Resource::Fsize, limit).unwrap();
            Config::new()
        }),
    Scenario::new("alloc_works_under_an_address_space_limit", 3, reduce_with_few_addresses)
        .on(&[Path::Local]),
    Scenario::new("a_rank_reopens_its_own_descriptors", 2, reopen_descriptors)
        .on(&[Path::Local, Path::Mpi]),
];

/// Each rank starts its receive first, which would wait for ever if it ran on the caller's thread.
fn start_with_no_thread(rank: &Rank) -> Result<()> {
    let (comm, words) =
        (rank.duplicate()?.with_timeout(None), ["cannot start the thread", "ulimit -u"]);
    if rank.rank() == 0 {
        let (error, buffer) = comm.start_recv([5u8], 1).wait_or_recover().unwrap_err();
        expect::<()>(Err(error), Backend, &[], &words);
        assert_eq!(buffer, Some([5]));
    } else {
        expect(comm.recv(&mut [0u8], 0), PeerLost, &[0], &words);
    }
    rank.barrier()
}

/// Groups of each size and leader, whose ranks drop them at different times and leave a message behind.
fn make_and_drop_groups(rank: &Rank) -> Result<()> {
    let mut late = None;
    for cycle in 0..1500 {
        let color = usize::from(cycle % 4 == rank.rank());
        let group = rank.split(Some(color), (rank.rank() + cycle) % 3)?.unwrap();
        let (own, size) = (group.rank(), group.size());
        let mut heard = 0u64;
        group.send_recv(&mut heard, (own + size - 1) % size, &(cycle as u64), (own + 1) % size)?;
        group.send(&u64::MAX, (own + 1) % size)?;
        group.all_reduce(&mut heard, ReduceOp::Sum)?;
        assert_eq!(heard as usize, cycle * size);
        if cycle % 7 == rank.rank() {
            late = Some(group);
        }
    }
    drop(late);
    Ok(())
}

/// Closing any descriptor of a file drops the process's record locks on it.
fn reopen_descriptors(rank: &Rank) -> Result<()> {
    if rank.rank() == 1 {
        let files = descriptors_of(getpid());
        let ours = files.iter().filter(|(_, target)| is_shared_memory(target));
        let reopened: Vec<_> = ours.map(|(path, _)| fs::File::open(path).unwrap()).collect();
        assert!(!reopened.is_empty());
        drop(reopened);
        std::thread::sleep(SETTLE * 2);
    }
    rank.barrier()
}

/// There is room for this rank's buffer, but not for its peers' too.
fn reduce_with_few_addresses(rank: &Rank) -> Result<()> {
    const BYTES: usize = 65 << 20;
    let sizes = fs::read_to_string("/proc/self/statm").unwrap();
    let pages: usize = sizes.split(' ').next().unwrap().parse().unwrap();
    let current = Some((pages * rustix::param::page_size() + 3 * BYTES) as u64);
    setrlimit(Resource::As, Rlimit { current, ..getrlimit(Resource::As) }).unwrap();

    let mut data = rank.alloc(DType::U8, &[BYTES])?;
    data.as_mut_slice::<u8>()?[BYTES - 1] = 1 << rank.rank();
    rank.all_reduce(&mut data, ReduceOp::Sum)?;
    assert_eq!(data.as_slice::<u8>()?[BYTES - 2..], [0, 7]);
    Ok(())
}
