//! The tables of sends and receives.

use super::case;
use super::leads::lead;
use crate::figures::Figures;
use crate::messages::{MICRO_BATCHES, Program, STAGES};
use crate::placement::Placement::Near;
use crate::setup::Case;
use crate::setup::Setup::{self, *};
use crate::table::{MIB, Table, at_least, at_most, micros, size_name};

/// What started calls cost, and the size at which `send_recv` is nearest to MPI's speed.
pub fn costs(figures: &Figures) -> Table {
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
        table.row(&name, [at_least(lead(figures, setup, Near, "send_recv", 64 << 10), 1.0)]);
    }
    table
}

/// The programs that pass messages, on shared memory and over TCP. A lower ratio is better.
pub fn programs(figures: &Figures) -> Table {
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
