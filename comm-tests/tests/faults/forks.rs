//! A rank that forks, as Python's data loaders do. Its children are not the rank.

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use comm_api::ErrorKind::{PeerLost, Unsupported};
use comm_api::Result;
use comm_api::prelude::*;
use comm_tests::harness::path::Path;
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, waitpid};

use crate::scenario::{Rank, Scenario, expect};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("a_child_s_drops_and_exit_touch_nothing", 3, drop_in_children),
    Scenario::new("a_child_s_calls_are_refused", 2, |rank| call_in_a_child(rank, fork)),
    Scenario::new("a_raw_fork_is_seen_too", 2, |rank| call_in_a_child(rank, raw_fork))
        .on(&[Path::Local]),
    Scenario::new("ranks_forked_from_one_parent_see_each_other_die", 1, |_| Ok(()))
        .on(&[Path::Local])
        .entered(|_, _| fork_the_ranks()),
    Scenario::new("a_child_does_not_hide_its_parent_s_death", 2, outlive_the_parent)
        .on(&[Path::Local])
        .judged(|stage| {
            let outcome = stage.job().run();
            assert!(stage.marks.read("heard").is_some(), "{outcome}");
        }),
];

pub fn fork() -> i32 {
    // SAFETY: the children here use only the allocator, which glibc keeps usable, and the library.
    unsafe { libc::fork() }
}

/// It runs none of the C library's handlers.
fn raw_fork() -> i32 {
    // SAFETY: as for `fork`; and no other thread is in the allocator, as the only worker is asleep.
    unsafe { libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) as i32 }
}

/// Runs `child` in a forked process that then exits, and waits for it.
pub fn in_a_child(fork: fn() -> i32, child: impl FnOnce()) {
    let Some(pid) = Pid::from_raw(fork()) else {
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(child));
        std::process::exit(outcome.is_err().into());
    };
    let (_, status) = waitpid(Some(pid), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0), "the child failed");
}

fn drop_in_children(rank: &Rank) -> Result<()> {
    let (own, size) = (rank.rank(), rank.size());
    let mut group = Some(rank.duplicate()?);
    for round in 0..4 {
        let comm = group.as_ref().unwrap();
        comm.send(&[round, own as u64], (own + 1) % size)?;
        in_a_child(fork, || drop(group.take()));
        let (comm, before) = (group.as_ref().unwrap(), (own + size - 1) % size);
        let mut data: Vec<u64> = (0..100_000).map(|at| at + own as u64).collect();
        comm.all_reduce(&mut data, ReduceOp::Sum)?;
        assert!(data.iter().zip(0..).all(|(&sum, at)| sum == 3 * at + 3));
        assert_eq!(comm.recv_tensor(before)?.into_vec::<u64>()?, [round, before as u64]);
    }
    rank.barrier()
}

fn call_in_a_child(rank: &Rank, fork: fn() -> i32) -> Result<()> {
    let (side, peer) = (rank.duplicate()?, 1 - rank.rank());
    if rank.rank() == 0 {
        let mut pending = [(); 2].map(|()| Some(side.start_recv([0u8], peer)));
        std::thread::sleep(crate::props::SETTLE);
        in_a_child(fork, || {
            let Poll::Ready(polled) =
                pin!(pending[0].take().unwrap()).poll(&mut Context::from_waker(Waker::noop()))
            else {
                panic!("the parent's call is pending in the child");
            };
            let comm = rank.with_timeout(None);
            let (error, buffer) = comm.start_broadcast([7u8], 0).wait_or_recover().unwrap_err();
            assert_eq!(buffer, Some([7]));
            for outcome in [
                comm.all_reduce(&mut 1000u32, ReduceOp::Sum),
                comm.send(&[9u8], peer),
                comm.duplicate().map(drop),
                comm.synchronize(),
                pending[1].take().unwrap().wait().map(drop),
                polled.map(drop),
                Err(error),
            ] {
                expect(outcome, Unsupported, &[], &["forked child"]);
            }
            if rank.path != Path::Threads {
                expect(comm_api::init(), Unsupported, &[], &["forked child"]);
            }
            comm.abort("the child has no say");
            assert!(comm.metrics().is_empty());
        });
        rank.marks.set("forked");
        assert_eq!(pending.map(|work| work.unwrap().wait().unwrap()), [[1], [2]]);
    } else {
        rank.marks.wait("forked");
        (1..3u8).try_for_each(|message| side.send(&[message], peer))?;
    }
    let mut sum = 1u32;
    rank.all_reduce(&mut sum, ReduceOp::Sum)?;
    assert_eq!(sum, 2);
    Ok(())
}

fn outlive_the_parent(rank: &Rank) -> Result<()> {
    if rank.rank() == 0 {
        expect(rank.with_timeout(None).barrier(), PeerLost, &[1], &["killed"]);
        rank.marks.set("heard");
    } else if fork() == 0 {
        rank.marks.wait("heard");
    } else {
        kill_process(getpid(), Signal::KILL).unwrap();
    }
    Ok(())
}

/// The parent has used the library, so its children inherit whatever it keeps for a process.
fn fork_the_ranks() -> Result<()> {
    comm_api::launch(2, |comm| comm.barrier())?;
    let join = |rank: &str| {
        let names = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"];
        for (name, value) in names.into_iter().zip([rank, rank, "2", "2"]) {
            // SAFETY: a forked child has one thread.
            unsafe { std::env::set_var(name, value) };
        }
        comm_api::init().unwrap().with_timeout(crate::scenario::DEADLINE * 5)
    };
    if fork() == 0 {
        join("1");
        kill_process(getpid(), Signal::KILL).unwrap();
    }
    in_a_child(fork, || drop(expect(join("0").barrier(), PeerLost, &[1], &["killed"])));
    Ok(())
}
