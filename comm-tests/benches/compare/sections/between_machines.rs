//! The tables of two machines with one rank each, other than the leads over MPI.

use super::{OPERATIONS, SIZES, case};
use crate::figures::Figures;
use crate::placement::Placement::Near;
use crate::setup::{Link, Setup, Ucx};
use crate::table::{MIB, Table, at_least, at_most, micros, size_name};

/// The slow link, as `scripts/namespaces` makes it.
const BYTES_PER_SECOND: f64 = 1e9 / 8.0;
const ROUND_TRIP_SECONDS: f64 = 1e-3;

/// On the slow link, these sizes show the delay, and these the rate.
const SHORT_SIZES: [usize; 3] = [8, 64 << 10, 256 << 10];
const LONG_SIZES: [usize; 2] = [4 * MIB, 16 * MIB];

const UCXS: [(&str, Ucx); 2] = [("Debian's UCX", Ucx::Debian), ("the newest UCX", Ucx::Newest)];

/// Each library's time for an all-reduce.
pub fn all_reduce(figures: &Figures, link: Link) -> Table {
    let sizes = match link {
        Link::Fast => SIZES.to_vec(),
        Link::Slow => [&SHORT_SIZES[..], &LONG_SIZES].concat(),
    };
    let mut table = Table::new("µs", sizes.iter().map(|&bytes| size_name(bytes)));
    let mut row = |name: &str, setup| {
        let time = |&bytes: &usize| micros(figures.get(Near, case(setup, "all_reduce", bytes)));
        table.row(name, sizes.iter().map(time));
    };
    for (name, ucx) in UCXS {
        row(&format!("this library, on {name}"), Setup::OursUcx(ucx, link));
    }
    row("Open MPI", Setup::OpenMpiPair(link));
    if figures.has_gloo {
        row("torch with Gloo", Setup::GlooPair(link));
    }
    table
}

/// How near each operation comes to what the slow link allows.
pub fn slow_link(figures: &Figures) -> Table {
    let short_titles = SHORT_SIZES.map(|bytes| format!("round trips, {}", size_name(bytes)));
    let long_titles = LONG_SIZES.map(|bytes| format!("share of the rate, {}", size_name(bytes)));
    let mut table = Table::new("operation", short_titles.into_iter().chain(long_titles));
    for operation in OPERATIONS {
        let ours = Setup::OursUcx(Ucx::Debian, Link::Slow);
        let time = |bytes| figures.get(Near, case(ours, operation, bytes));
        // In these two, only one rank's part crosses the link in each direction.
        let parts = if matches!(operation, "reduce_scatter" | "all_gather") { 2 } else { 1 };
        let on_the_wire = |bytes: usize| (bytes / parts) as f64 / BYTES_PER_SECOND;
        let round_trips = SHORT_SIZES
            .map(|bytes| format!("{:.1}", (time(bytes) - on_the_wire(bytes)) / ROUND_TRIP_SECONDS));
        let shares = LONG_SIZES.map(|bytes| at_least(on_the_wire(bytes) / time(bytes), 0.9));
        table.row(operation, round_trips.into_iter().chain(shares));
    }
    table
}

/// What a long wait costs, and how soon it ends.
pub fn waking(figures: &Figures) -> Table {
    let mut table = Table::new("after a silence", UCXS.map(|(name, _)| name));
    let get =
        |ucx, operation| figures.get(Near, case(Setup::OursUcx(ucx, Link::Fast), operation, 1));
    for (name, operation) in [
        ("ms until a blocking receive has answered", "wake_caller"),
        ("ms until a started receive has answered", "wake_thread"),
    ] {
        table.row(name, UCXS.map(|(_, ucx)| at_most(1e3 * get(ucx, operation), 1.0)));
    }
    let idle = UCXS.map(|(_, ucx)| at_most(100.0 * get(ucx, "pending_idle"), 1.0));
    table.row("% of a core that a waiting rank uses", idle);
    table
}
