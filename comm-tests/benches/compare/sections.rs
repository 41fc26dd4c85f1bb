//! The comparison's tables, in Markdown.
//!
//! On the terminal a figure has its target beside it, in brackets. One more target is read by eye:
//! all-reduce within 1.3 times `a += b` at 64 MiB.

use std::fmt::Write;

use crate::figures::Figures;
use crate::messages::{MICRO_BATCHES, Program, STAGES};
use crate::placement::Placement::{self, *};
use crate::setup::Case;
use crate::setup::Setup::{self, *};
use crate::worker::PLAIN;

const MIB: usize = 1 << 20;
pub const SIZES: [usize; 6] = [8, 4 << 10, 64 << 10, MIB, 16 * MIB, 64 * MIB];

/// Each operation's targets for the geometric mean and the worst size, on any CPU: on one machine, there with
/// buffers from `alloc`, over TCP, and on two machines.
pub const OPERATIONS: [(&str, [[f64; 2]; 4]); 5] = [
    ("all_reduce", [[1.6, 1.05], [2.1, 1.2], [1.0, 0.8], [1.25, 0.9]]),
    ("reduce_scatter", [[1.8, 1.2], [2.2, 1.3], [1.0, 0.8], [1.0, 0.8]]),
    ("all_gather", [[1.15, 0.95], [1.3, 0.95], [0.85, 0.6], [0.85, 0.6]]),
    ("send_recv", [[1.0, 0.85], [1.25, 1.0], [0.85, 0.6], [0.85, 0.6]]),
    ("broadcast", [[1.0, 0.5], [1.3, 0.5], [0.75, 0.45], [0.75, 0.45]]),
];

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Section {
    OneMachine,
    Shared,
    FarCores,
    TwoMachines,
    Conveniences,
    AllReduce,
    Tcp,
    Halves,
    Crowded,
    Started,
    Messages,
    MessageCosts,
    Scale,
}

fn case(setup: Setup, operation: &'static str, bytes: usize) -> Case {
    let ranks = if matches!(setup, OursSpanning | OpenMpiSpanning) { 4 } else { 2 };
    Case { setup, ranks, operation, dtype: "f32", bytes }
}

/// The time of the fastest MPI that is run as `ours` is, over ours.
pub fn lead(
    figures: &Figures,
    ours: Setup,
    placement: Placement,
    operation: &'static str,
    bytes: usize,
) -> f64 {
    let peers = match ours {
        OursTcp => &[OpenMpiTcp],
        OursSpanning => &[OpenMpiSpanning],
        _ => &figures.mpis[..],
    };
    let of = |setup| case(setup, operation, bytes);
    least(peers.iter().map(|&peer| figures.ratio(placement, of(peer), of(ours))))
}

/// Unlike `f64::min`, it is NaN if any figure is missing.
fn least(figures: impl IntoIterator<Item = f64>) -> f64 {
    figures.into_iter().fold(f64::MAX, |least, x| if x < least || x.is_nan() { x } else { least })
}

pub fn size_name(bytes: usize) -> String {
    match bytes {
        0..1024 => format!("{bytes} B"),
        1024..MIB => format!("{} KiB", bytes >> 10),
        _ => format!("{} MiB", bytes >> 20),
    }
}

fn micros(seconds: f64) -> String {
    let micros = seconds * 1e6;
    format!("{micros:.*}", if micros < 10.0 { 2 } else { usize::from(micros < 100.0) })
}

fn judged(figure: f64, target: f64) -> String {
    format!("{figure:.2} [target {target}{}]", if figure < target { ", MISSED" } else { "" })
}

fn at_most(figure: f64, target: f64) -> String {
    format!(
        "{figure:.2} [target {target} at most{}]",
        if figure > target { ", MISSED" } else { "" }
    )
}

/// A table as the manual shows it.
pub fn without_targets(table: &str) -> String {
    table.split(" [target").map(|part| part.split_once(']').map_or(part, |it| it.1)).collect()
}

struct Table(String);

impl Table {
    fn new(first: &str, rest: impl IntoIterator<Item = impl ToString>) -> Self {
        let rest: Vec<String> = rest.into_iter().map(|title| title.to_string()).collect();
        Self(format!("| {first} | {} |\n|---|{}\n", rest.join(" | "), "--:|".repeat(rest.len())))
    }

    fn row(&mut self, first: &str, rest: impl IntoIterator<Item = String>) {
        let shown = |cell: String| if cell.contains("NaN") { "none".to_owned() } else { cell };
        let cells: Vec<String> = rest.into_iter().map(shown).collect();
        _ = writeln!(self.0, "| {first} | {} |", cells.join(" | "));
    }
}

/// A row of ratios for each operation, with our time beside each.
fn ratios(figures: &Figures, ours: Setup, placement: Placement) -> Table {
    let summaries = ["mean", "worst"].map(String::from);
    let mut table = Table::new("ratio (our µs)", SIZES.map(size_name).into_iter().chain(summaries));
    let column = [Ours, OursShared, OursTcp, OursSpanning].iter().position(|&setup| setup == ours);
    for (operation, targets) in OPERATIONS {
        let [mean, worst] = targets[column.unwrap_or(0)];
        let all = SIZES.map(|bytes| lead(figures, ours, placement, operation, bytes));
        let time = |bytes| micros(figures.get(placement, case(ours, operation, bytes)));
        let cells =
            SIZES.iter().zip(all).map(|(&bytes, ratio)| format!("{ratio:.2} ({})", time(bytes)));
        let mean = judged(all.iter().product::<f64>().powf(1.0 / all.len() as f64), mean);
        table.row(operation, cells.chain([mean, judged(least(all), worst)]));
    }
    table
}

/// What started calls cost, and the size at which `send_recv` is nearest to MPI's speed.
fn message_costs(figures: &Figures) -> Table {
    let mut table = Table::new("2 ranks", ["figure"]);
    let ours = |operation, size| figures.get(Near, case(Ours, operation, size));
    let pending = |setup| case(setup, Program::Pending.name(), 20_000);
    let each = "each of 20,000 started receives of 8 bytes, with its send";
    table.row(&format!("{each}, µs"), [format!("{:.3}", 1e6 * figures.get(Near, pending(Ours)))]);
    let plain = figures.get(Near, pending(OpenMpi));
    table.row("the same in C on Open MPI, µs", [format!("{:.3}", 1e6 * plain)]);
    let ratio = figures.ratio(Near, pending(Ours), pending(OpenMpi));
    table.row("the first over the second", [at_most(ratio, 4.0)]);
    table.row("bytes for each pending receive", [at_most(ours("pending_memory", 100_000), 300.0)]);
    let percent = 100.0 * ours("pending_idle", 100_000);
    table.row("% of a core, waiting with 100,000 receives pending", [at_most(percent, 1.0)]);
    for bytes in [64 << 10, MIB] {
        let name = format!("µs added by `start_all_reduce` with `wait`, at {}", size_name(bytes));
        table.row(&name, [at_most(1e6 * ours("start_cost", bytes), 2.0)]);
    }
    for (setup, buffers) in [(Ours, "any buffer"), (OursShared, "buffers from `alloc`")] {
        let name = format!("speed of `send_recv` at 64 KiB over the fastest MPI, {buffers}");
        table.row(&name, [judged(lead(figures, setup, Near, "send_recv", 64 << 10), 1.0)]);
    }
    table
}

/// The programs that pass messages, on shared memory and over TCP. A lower ratio is better.
fn messages(figures: &Figures) -> Table {
    const TARGET: f64 = 1.1;
    // Linear cost gives 1 and quadratic 10. The longer list may fall out of a cache that held the shorter.
    const GROWTH_TARGET: f64 = 2.0;
    const STAGE_MICROS: usize = 5_000;

    let titles = ["shared memory: ours", "plain MPI", "ratio", "TCP: ours", "plain MPI", "ratio"];
    let mut table = Table::new("µs", titles);
    let mut row = |name: &str, cells: &dyn Fn([Setup; 2]) -> [String; 3]| {
        table.row(name, [[Ours, Rsmpi], [OursTcp, RsmpiTcp]].into_iter().flat_map(cells));
    };
    let of =
        |setup, program: Program, ranks, size| Case { ranks, ..case(setup, program.name(), size) };
    let beside = |program, ranks, size| {
        move |setups: [Setup; 2]| {
            let [ours, plain] = setups.map(|setup| of(setup, program, ranks, size));
            let ratio = match (program, figures.ratio(Near, ours, plain)) {
                (Program::Solver | Program::Farm, ratio) => at_most(ratio, TARGET),
                (_, ratio) => format!("{ratio:.2}"),
            };
            [micros(figures.get(Near, ours)), micros(figures.get(Near, plain)), ratio]
        }
    };

    for edge in [16, 64] {
        row(
            &format!("an iteration of the solver, {edge}³ points a rank"),
            &beside(Program::Solver, 2, edge),
        );
    }
    for (ranks, length) in [(2, 20), (2, 1_000), (4, 20), (4, 1_000)] {
        row(
            &format!("a task of {length} µs, in a farm of {ranks} ranks"),
            &beside(Program::Farm, ranks, length),
        );
    }
    row("the pipeline", &beside(Program::Pipeline, STAGES, STAGE_MICROS));
    row("its time over the ideal", &|setups| {
        let ideal = 1e-6 * ((MICRO_BATCHES + STAGES - 1) * STAGE_MICROS) as f64;
        let time = |setup| figures.get(Near, of(setup, Program::Pipeline, STAGES, STAGE_MICROS));
        let [ours, plain] = setups.map(|setup| time(setup) / ideal);
        [at_most(ours, TARGET), format!("{plain:.2}"), String::new()]
    });
    for (program, what, few) in [
        (Program::Pending, "pending receives", 10_000),
        (Program::Exchange, "messages each way in an exchange", 4_000),
    ] {
        for count in [few, 10 * few] {
            row(&format!("each of {count} {what}"), &beside(program, 2, count));
        }
        row("the second over the first", &|setups| {
            let time = |setup, count| figures.get(Near, of(setup, program, 2, count));
            let [ours, plain] = setups.map(|setup| time(setup, 10 * few) / time(setup, few));
            [at_most(ours, GROWTH_TARGET), format!("{plain:.2}"), String::new()]
        });
    }
    table
}

impl Section {
    pub(crate) fn table(self, figures: &Figures) -> String {
        let get = |setup, operation, bytes| figures.get(Near, case(setup, operation, bytes));
        let over_ours =
            |other: Case| figures.ratio(Near, other, case(Ours, "all_reduce", other.bytes));
        let by_size = |title| Table::new(title, SIZES.map(size_name));
        let table = match self {
            Self::OneMachine => ratios(figures, Ours, Near),
            Self::Shared => ratios(figures, OursShared, Near),
            Self::FarCores => {
                let (table, [near, far]) = (
                    ratios(figures, Ours, Far).0,
                    [Near, Far].map(|it| 1e9 * figures.round_trip(it)),
                );
                let trip = format!("A cache line's round trip between the cores took {near:.0} ns");
                return match far.is_nan() || table.matches("none").count() == 8 * OPERATIONS.len() {
                    true => format!("{trip}, and never twice that for a whole round.\n"),
                    false => {
                        format!("{trip}. While it took {far:.0} ns, on any buffer:\n\n{table}")
                    }
                };
            }
            Self::TwoMachines => ratios(figures, OursSpanning, Near),
            Self::Tcp => ratios(figures, OursTcp, Near),
            Self::Conveniences => {
                let sizes = &SIZES[2..5];
                let mut table =
                    Table::new("time over the plain calls'", sizes.iter().map(|&b| size_name(b)));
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
            Self::AllReduce => {
                let mut table = by_size("µs");
                let rows = [
                    ("this library", Ours, "all_reduce"),
                    ("this library, with `alloc`", OursShared, "all_reduce"),
                    ("Open MPI", OpenMpi, "all_reduce"),
                    ("MPICH", Mpich, "all_reduce"),
                    ("Intel MPI", IntelMpi, "all_reduce"),
                    ("torch with Gloo", Gloo, "all_reduce"),
                    ("limit: a local `a += b`", Ours, "add"),
                    ("limit: a local copy", Ours, "copy"),
                ];
                let is_there = |who| match who {
                    Gloo => figures.has_gloo,
                    IntelMpi => figures.mpis.contains(&who),
                    _ => true,
                };
                for (name, who, operation) in rows.into_iter().filter(|row| is_there(row.1)) {
                    table.row(name, SIZES.map(|bytes| micros(get(who, operation, bytes))));
                }
                if figures.has_gloo {
                    let gloo =
                        SIZES.map(|bytes| judged(over_ours(case(Gloo, "all_reduce", bytes)), 5.0));
                    table.row("Gloo over ours", gloo);
                }
                let over =
                    SIZES.map(|bytes| format!("{:.2}", 1.0 / over_ours(case(Ours, "add", bytes))));
                table.row("ours over `a += b`", over);
                table
            }
            Self::Halves => {
                let mut table =
                    Table::new("share of f32's bytes/s", SIZES[3..].iter().map(|&b| size_name(b)));
                for dtype in ["bf16", "f16"] {
                    let half = |bytes| Case { dtype, ..case(Ours, "all_reduce", bytes) };
                    table.row(
                        dtype,
                        SIZES[3..].iter().map(|&b| judged(1.0 / over_ours(half(b)), 0.7)),
                    );
                }
                table
            }
            Self::Crowded => {
                let mut table = by_size("Open MPI over ours");
                for ranks in [4, 8] {
                    let of = |who, bytes| Case { ranks, ..case(who, "all_reduce", bytes) };
                    let ratios = SIZES
                        .map(|b| judged(figures.ratio(Near, of(OpenMpi, b), of(Ours, b)), 1.0));
                    table.row(&format!("{ranks} ranks"), ratios);
                }
                table
            }
            Self::Started => {
                let mut table = by_size("µs");
                let added = |bytes| {
                    if bytes > MIB { String::new() } else { micros(get(Ours, "start_cost", bytes)) }
                };
                table.row("added by `start_all_reduce` with `wait`", SIZES.map(added));
                let late = |bytes| {
                    if bytes < MIB { String::new() } else { micros(get(Ours, "late_wait", bytes)) }
                };
                table.row("the `wait` alone, 50 ms after the start", SIZES.map(late));
                table
            }
            Self::Messages => messages(figures),
            Self::MessageCosts => message_costs(figures),
            Self::Scale => {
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
                    let get = |operation| {
                        figures.get(Near, Case { ranks, ..case(who, operation, mib * MIB) })
                    };
                    table.row(
                        name,
                        [
                            format!("{:.1}", 1e3 * get("all_reduce")),
                            format!("{:.0}", get("memory") / 1024.0),
                        ],
                    );
                }
                table
            }
        };
        table.0
    }
}
