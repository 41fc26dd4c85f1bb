//! How far this library leads MPI, for each operation and size.

use super::{OPERATIONS, SIZES, case};
use crate::figures::Figures;
use crate::placement::Placement;
use crate::setup::Setup;
use crate::table::{Table, at_least, size_name};

/// For each of the `OPERATIONS`, the targets for the geometric mean and the worst size, on any CPU.
fn targets(ours: Setup) -> [[f64; 2]; 5] {
    match ours {
        Setup::OursShared => [[2.1, 1.2], [2.2, 1.3], [1.3, 0.95], [1.25, 1.0], [1.3, 0.5]],
        Setup::OursUcx(..) => [[1.4, 0.95], [1.9, 0.95], [1.1, 0.9], [1.1, 0.9], [0.95, 0.6]],
        Setup::OursTcp => [[1.0, 0.8], [1.0, 0.8], [0.85, 0.6], [0.85, 0.6], [0.75, 0.45]],
        Setup::OursSpanning => [[1.5, 0.9], [1.0, 0.8], [0.85, 0.6], [0.85, 0.6], [0.75, 0.45]],
        _ => [[1.6, 1.05], [1.8, 1.2], [1.15, 0.95], [1.0, 0.85], [1.0, 0.5]],
    }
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
        Setup::OursTcp => &[Setup::OpenMpiTcp],
        Setup::OursUcx(_, link) => &[Setup::OpenMpiPair(link)],
        Setup::OursSpanning => &[Setup::OpenMpiSpanning],
        _ => &figures.mpis[..],
    };
    let of = |setup| case(setup, operation, bytes);
    least(peers.iter().map(|&peer| figures.ratio(placement, of(peer), of(ours))))
}

/// Unlike `f64::min`, it is NaN if any figure is missing.
fn least(figures: impl IntoIterator<Item = f64>) -> f64 {
    figures.into_iter().fold(f64::MAX, |least, x| if x < least || x.is_nan() { x } else { least })
}

/// A row of leads for each operation.
pub fn table(figures: &Figures, ours: Setup, placement: Placement) -> Table {
    let summaries = ["mean", "worst"].map(String::from);
    let mut table =
        Table::new("MPI's time over ours", SIZES.map(size_name).into_iter().chain(summaries));
    for (operation, [mean_target, worst_target]) in OPERATIONS.into_iter().zip(targets(ours)) {
        let leads = SIZES.map(|bytes| lead(figures, ours, placement, operation, bytes));
        let mean = leads.iter().product::<f64>().powf(1.0 / leads.len() as f64);
        let cells = leads.iter().map(|lead| format!("{lead:.2}"));
        let summaries = [at_least(mean, mean_target), at_least(least(leads), worst_target)];
        table.row(operation, cells.chain(summaries));
    }
    table
}
