//! A rank leaves while another is late. Those that wait must hear of the first, and not blame the second.

use std::thread::sleep;

use comm_api::ErrorKind::PeerLost;
use comm_api::Result;
use comm_api::prelude::*;
use comm_tests::harness::path::Path;

use crate::props::SETTLE;
use crate::scenario::{Rank, Scenario, expect};

pub const SCENARIOS: &[Scenario] =
    &[
        Scenario::new("an_abort_is_heard_past_a_late_rank", 3, |rank| leave(rank, 0, 2, true)),
        // Rank 3 is no neighbour of rank 6 in any step, and the late rank 0 has to pass the news on.
        Scenario::new("a_drop_is_heard_past_6_late_ranks", 8, |rank| leave(rank, 6, 3, false))
            .on(&[Path::Threads, Path::MpiAlone, Path::MpiMachines]),
        #[cfg(feature = "mpi")]
        crate::wrapped::single_threaded("an_abort_needs_no_help_from_the_late", 3, |rank| {
            leave(rank, 2, 1, true)
        }),
    ];

/// All other ranks stay away until `waiter` has its error. It has no deadline and no warning, so only the
/// news of the leaver can end its wait.
fn leave(rank: &Rank, waiter: usize, leaver: usize, aborts: bool) -> Result<()> {
    let group = rank.duplicate()?.with_timeout(None).with_warn_after(None);
    rank.meet("start");
    if rank.rank() == waiter {
        let reason = if aborts { "loss is NaN" } else { "has dropped" };
        expect(group.barrier(), PeerLost, &[leaver], &[reason]);
        rank.marks.set("heard");
    } else if rank.rank() == leaver {
        sleep(SETTLE);
        if aborts { group.abort("loss is NaN") } else { drop(group) }
    }
    rank.marks.wait("heard");
    rank.barrier()
}
