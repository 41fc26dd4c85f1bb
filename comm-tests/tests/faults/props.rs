//! What the scenarios of several topics share.

use std::thread::sleep;
use std::time::Duration;

use comm_api::prelude::*;
use comm_api::{Config, Result};
use comm_tests::harness::process::state_of;
use rustix::time::{ClockId, clock_gettime};

use crate::marks::{Marks, eventually};
use crate::scenario::{Rank, expect};

/// Gives peers the time to fall asleep in their call. No test fails if they have not.
pub const SETTLE: Duration = Duration::from_millis(200);

#[track_caller]
pub fn assert_gone(marks: &Marks, rank: usize) {
    let pid = marks.pid(rank);
    assert!(eventually(|| state_of(pid).is_none().then_some(())).is_some(), "rank {rank} lives");
}

pub fn bad_send(comm: &AnyCommunicator) -> Result<()> {
    comm.send(&[0u8], 9)
}

/// The others wait with no deadline, and rank 1 leaves behind a started call that can never end.
pub fn fail_in_a_barrier(rank: &Rank, fail: fn(&AnyCommunicator) -> Result<()>) -> Result<()> {
    let (comm, side) = (rank.with_timeout(None), rank.duplicate()?.with_timeout(None));
    if rank.rank() != 1 {
        return comm.barrier();
    }
    let _pending = side.start_recv([0u8], 0);
    sleep(SETTLE);
    fail(&comm)
}

/// Once a call has failed for good, no other may wait: these have no deadline, and no peer.
pub fn assert_further_calls_fail(comm: &AnyCommunicator, first: &comm_api::Error) {
    let (comm, peer) = (comm.with_timeout(None), (comm.rank() + 1) % comm.size());
    let further = [
        comm.barrier(),
        comm.recv(&mut [0u8], peer),
        comm.send(&[0u8], peer),
        comm.duplicate().map(drop),
        comm.start_barrier().wait(),
    ];
    for outcome in further {
        expect(outcome, first.kind(), first.ranks(), &["can no longer be used"]);
    }
}

/// Fails unless this process, once it has settled, uses under 1% of a core. It calls `release` in any case, to
/// end the wait that is being measured.
pub fn assert_idle(rank: &Rank, release: impl FnOnce()) {
    const WINDOW: Duration = Duration::from_secs(3);
    let used = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
    sleep(Duration::from_secs(1));
    let before = used();
    sleep(WINDOW);
    let spent = used() - before;
    release();
    assert!(spent < WINDOW / 100, "rank {} used {spent:?} in {WINDOW:?}", rank.rank());
}

/// Sends `tracing`'s events to the standard output.
pub fn subscribe(_: &Marks, _: usize) -> Config {
    tracing_subscriber::fmt().with_ansi(false).init();
    Config::new()
}
