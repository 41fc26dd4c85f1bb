//! The tables of collectives on one machine, other than the leads over MPI.

use super::{OPERATIONS, SIZES, case, leads};
use crate::figures::Figures;
use crate::placement::Placement::{Far, Near};
use crate::setup::Case;
use crate::setup::Setup::*;
use crate::table::{MIB, Table, at_least, at_most, micros, size_name};
use crate::worker::PLAIN;

/// Each library's time for an all-reduce, and what the memory allows.
pub fn all_reduce(figures: &Figures) -> Table {
    let mut rows = vec![
        ("this library", Ours, "all_reduce"),
        ("this library, with `alloc`", OursShared, "all_reduce"),
        ("Open MPI", OpenMpi, "all_reduce"),
        ("MPICH", Mpich, "all_reduce"),
    ];
    if figures.mpis.contains(&IntelMpi) {
        rows.push(("Intel MPI", IntelMpi, "all_reduce"));
    }
    if figures.has_gloo {
        rows.push(("torch with Gloo", Gloo, "all_reduce"));
    }
    rows.push(("for scale: a local `a += b`", Ours, "add"));
    rows.push(("for scale: a local copy", Ours, "copy"));
    let mut table = Table::new("µs", SIZES.map(size_name));
    for (name, setup, operation) in rows {
        table
            .row(name, SIZES.map(|bytes| micros(figures.get(Near, case(setup, operation, bytes)))));
    }
    table
}

/// The leads while the hypervisor had moved the cores apart, if it ever did.
pub fn far_cores(figures: &Figures) -> String {
    let table = leads::table(figures, Ours, Far).0;
    let [near, far] = [Near, Far].map(|placement| 1e9 * figures.round_trip(placement));
    let trip = format!("A cache line's round trip between the cores took {near:.0} ns");
    let is_empty = table.matches("none").count() == (SIZES.len() + 2) * OPERATIONS.len();
    if far.is_nan() || is_empty {
        format!("{trip}, and never twice that for a whole round.\n")
    } else {
        format!("{trip}. While it took {far:.0} ns, on any buffer:\n\n{table}")
    }
}

/// An all-reduce of 16-bit floats, beside one of as many bytes of f32.
pub fn halves(figures: &Figures) -> Table {
    let sizes = &SIZES[3..];
    let mut table =
        Table::new("share of f32's bytes/s", sizes.iter().map(|&bytes| size_name(bytes)));
    for dtype in ["bf16", "f16"] {
        let cell = |&bytes: &usize| {
            let f32 = case(Ours, "all_reduce", bytes);
            at_least(figures.ratio(Near, f32, Case { dtype, ..f32 }), 0.7)
        };
        table.row(dtype, sizes.iter().map(cell));
    }
    table
}

/// An all-reduce on more ranks than cores.
pub fn crowded(figures: &Figures) -> Table {
    let mut table = Table::new("Open MPI's time over ours", SIZES.map(size_name));
    for ranks in [4, 8] {
        let cell = |bytes| {
            let of = |setup| Case { ranks, ..case(setup, "all_reduce", bytes) };
            at_least(figures.ratio(Near, of(OpenMpi), of(Ours)), 1.0)
        };
        table.row(&format!("{ranks} ranks"), SIZES.map(cell));
    }
    table
}

pub fn conveniences(figures: &Figures) -> Table {
    let sizes = &SIZES[2..5];
    let mut table = Table::new("time over the plain calls'", sizes.iter().map(|&b| size_name(b)));
    for (name, operation, target) in [
        ("a transposed `ndarray`, over copying it by hand", "transposed", Some(1.0)),
        ("some of its columns, likewise", "columns", Some(1.0)),
        ("`all_to_all_split_into`, over `all_to_all`", "split", Some(1.2)),
        ("a step of `push` and `read`, over all-reduce of a `Vec`", "buckets", None),
        ("a step in place, likewise", "buckets_in_place", None),
    ] {
        let cell = |&bytes: &usize| {
            let ours = case(Ours, operation, bytes);
            let ratio = figures.ratio(Near, ours, Case { dtype: PLAIN, ..ours });
            target.map_or(format!("{ratio:.2}"), |target| at_most(ratio, target))
        };
        table.row(name, sizes.iter().map(cell));
    }
    table
}

pub fn started(figures: &Figures) -> Table {
    let time = |operation, bytes| micros(figures.get(Near, case(Ours, operation, bytes)));
    let added = |bytes| if bytes > MIB { String::new() } else { time("start_cost", bytes) };
    let late = |bytes| if bytes < MIB { String::new() } else { time("late_wait", bytes) };
    let mut table = Table::new("µs", SIZES.map(size_name));
    table.row("added by `start_all_reduce` with `wait`", SIZES.map(added));
    table.row("the `wait` alone, 50 ms after the start", SIZES.map(late));
    table
}

/// How time and memory grow with the tensor and with the ranks.
pub fn scale(figures: &Figures) -> Table {
    let mut table = Table::new("all-reduce", ["ms", "library's KiB a rank"]);
    let rows = [
        ("2 ranks, 64 MiB", OursLocal, 2, 64),
        ("2 ranks, 640 MiB", OursLocal, 2, 640),
        ("2 ranks over TCP, 64 MiB", OursTcp, 2, 64),
        ("2 ranks over TCP, 640 MiB", OursTcp, 2, 640),
        ("4 ranks, 8 MiB", OursLocal, 4, 8),
        ("16 ranks, 8 MiB", OursLocal, 16, 8),
        ("64 ranks, 8 MiB", OursLocal, 64, 8),
    ];
    for (name, who, ranks, mib) in rows {
        let get = |operation| figures.get(Near, Case { ranks, ..case(who, operation, mib * MIB) });
        table.row(
            name,
            [format!("{:.1}", 1e3 * get("all_reduce")), format!("{:.0}", get("memory") / 1024.0)],
        );
    }
    table
}
