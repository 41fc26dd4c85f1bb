//! The conformance suite: cases as data, written once against [`Communicator`].
//!
//! | cases | module | expected values |
//! |---|---|---|
//! | `torch/`, `jittor/` | `recorded` | the real libraries' answers |
//! | `grid/` | `grid`, `composed` | the reference, for each operation, dtype, op and shape |
//! | `length/`, `long/` | `lengths`, `composed` | the reference, on both sides of each chunk and algorithm boundary |
//! | `forms/` | `composed` | the reference, for started and coalesced calls |
//! | `reproducible/` | `reproducible` | torch's left fold, repeated to several lengths |
//! | `results/` | `results` | written out, for bugs that other libraries have had |
//! | `refuse/` | `refusals` | an error on every rank, and no buffer changed |
//! | `groups/`, `usage/` | `groups`, `usage`, `lists`, `reduce_with`, `objects`, `elements` | short programs |
//! | `/overlap/`, `/messages/` | `messages` | the bytes sent, and a model of MPI's matching rules |
//! | `huge/` | `huge` | buffers past 2^31 elements, on request |

mod case;
mod cases;
mod composed;
mod context;
mod defects;
pub(crate) mod driver;
mod elements;
mod given;
mod grid;
mod groups;
mod huge;
mod lengths;
mod lists;
mod messages;
mod objects;
mod recorded;
mod reduce_with;
mod refusals;
mod report;
mod reproducible;
mod results;
mod usage;

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};

use comm_api::prelude::*;
use comm_api::{Device, Result};

pub use report::{Failure, Report};

use crate::reference::Rounding;
use crate::reference::values::mix;
use case::{Case, Ranks};
use cases::Cases;
use context::Context;

/// Which buffers of the messages, and of the cases that make one call, come from `alloc`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Sharing {
    /// None.
    #[default]
    Ordinary,
    /// All.
    Shared,
    /// About two in three, by case, rank and buffer.
    Mixed,
}

/// Which cases to run, and how. Every rank must pass the same.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Where the buffers live.
    pub device: Device,
    /// Which of them come from `alloc`.
    pub sharing: Sharing,
    /// Whether the communicator is in reproducible mode, which fixes every bit of every result.
    pub reproducible: bool,
    /// Keep the cases whose name contains one of these, or all if there are none. `*` matches
    /// any run of characters.
    pub filters: Vec<String>,
    /// Leave out the cases whose name contains one of these.
    pub excludes: Vec<String>,
    /// `(i, n)` keeps the `i`th of `n` scattered, disjoint shards of the cases.
    pub shard: Option<(u64, u64)>,
    /// Run the cases past 2^31 elements, which need about 7 GiB on each of two ranks.
    pub huge: bool,
}

impl Options {
    fn selects(&self, case: &Case) -> bool {
        let matches = |pattern: &String| {
            let mut pieces = pattern.split('*');
            pieces.try_fold(&*case.name, |rest, piece| Some(rest.split_once(piece)?.1)).is_some()
        };
        (self.filters.is_empty() || self.filters.iter().any(matches))
            && !self.excludes.iter().any(matches)
    }
}

fn cases(ranks: usize, options: &Options) -> Vec<Case> {
    let mut cases = Cases::new(ranks, options.reproducible);
    results::add(&mut cases);
    recorded::add(&mut cases);
    grid::add(&mut cases);
    lengths::add(&mut cases);
    composed::add(&mut cases);
    refusals::add(&mut cases);
    groups::add(&mut cases);
    usage::add(&mut cases);
    elements::add(&mut cases);
    lists::add(&mut cases);
    messages::add(&mut cases);
    reduce_with::add(&mut cases);
    objects::add(&mut cases);
    huge::add(&mut cases);
    let selected = cases.into_vec().into_iter().filter(|case| options.selects(case)).collect();
    match options.shard {
        Some((index, count)) => shard(selected, index, count),
        None => selected,
    }
}

/// Shuffles the cases, deals them out to `count` shards, and returns the one at `index` in the suite's order.
/// Shards differ in size by at most one case, so none is empty by chance.
fn shard(cases: Vec<Case>, index: u64, count: u64) -> Vec<Case> {
    let mut shuffled: Vec<(usize, Case)> = cases.into_iter().enumerate().collect();
    shuffled.sort_by_cached_key(|(_, case)| mix(case.seed()));
    let dealt = shuffled.into_iter().zip(0u64..).filter(|(_, turn)| turn % count == index);
    let in_order: BTreeMap<usize, Case> = dealt.map(|(placed_case, _)| placed_case).collect();
    in_order.into_values().collect()
}

/// The names of the cases that `options` selects on `ranks` ranks.
pub fn list(ranks: usize, options: &Options) -> Vec<String> {
    cases(ranks, options).into_iter().map(|case| case.name).collect()
}

/// Runs the conformance suite on any communicator, all of whose ranks call this with the same `options`.
///
/// Each rank prints its failures to stderr as it finds them, and all return the same verdict.
///
/// ```
/// use comm_tests::suite::Options;
///
/// // `Options::default()` runs every case, which takes minutes.
/// let options = Options { filters: vec!["torch/all_reduce".into()], ..Options::default() };
/// comm_api::launch(2, |comm| {
///     let report = comm_tests::check_conformance(&comm, &options)?;
///     assert!(report.passed(), "{report}");
///     comm_api::Result::Ok(())
/// })?;
/// # comm_api::Result::Ok(())
/// ```
///
/// A rank that meets an error which its case did not expect may be out of step with the others. It aborts
/// the communicator, and its report has [stopped](Report::stopped) and has not passed.
///
/// # Errors
///
/// Those of the last calls, in which the ranks combine their reports.
pub fn check_conformance(comm: &impl Communicator, options: &Options) -> Result<Report> {
    // One write, so that the lines of different ranks do not mix.
    let print = |failure: &Failure| _ = io::stderr().write_all(format!("{failure}\n").as_bytes());
    let mut report = run(comm, options, print);
    if report.stopped {
        comm.abort("the conformance suite has stopped");
    } else {
        report.combine(comm)?;
    }
    Ok(report)
}

/// Runs the suite on this rank, and tells `on_failure` of each failure as it is found.
///
/// The suite goes on after a wrong result. It stops at an error that it did not expect, since the
/// ranks may then be out of step.
pub fn run(
    comm: &impl Communicator,
    options: &Options,
    mut on_failure: impl FnMut(&Failure),
) -> Report {
    let world = comm.to_any();
    let rounding = Rounding::of(world.backend(), options.reproducible);
    let mut context = Context::new(world.clone(), options, rounding);
    let mut groups = HashMap::new();
    let cases = cases(world.size(), options);
    let mut report = Report::new(cases.len());

    for (index, case) in cases.iter().enumerate() {
        if let Some(reason) = case.reason_to_skip(world.size(), rounding, options) {
            report.skip(reason);
            continue;
        }
        let outcome = communicator_for(case, &world, &mut groups).and_then(|comm| {
            let Some(comm) = comm else { return Ok(()) };
            context.comm = comm;
            case.run(&mut context)
        });
        let stop = outcome.as_ref().err().map(|error| format!("stopped by {error:?}"));
        for what in context.take_failure().into_iter().chain(stop) {
            let failure = Failure { case: case.name.clone(), rank: world.rank(), what };
            on_failure(&failure);
            report.fail(index, failure);
        }
        report.count_run();
        if outcome.is_err() {
            report.stopped = true;
            break;
        }
    }
    report
}

/// The world, or this rank's group of the size that `case` is written for, if it is in one.
fn communicator_for(
    case: &Case,
    world: &AnyCommunicator,
    groups: &mut HashMap<usize, Option<AnyCommunicator>>,
) -> Result<Option<AnyCommunicator>> {
    let size = match case.ranks {
        Ranks::Groups(size) if size != world.size() => size,
        _ => return Ok(Some(world.clone())),
    };
    if let Some(group) = groups.get(&size) {
        return Ok(group.clone());
    }
    // Members are spread over the world, so that groups span its machines.
    let (rank, count) = (world.rank(), world.size() / size);
    let group = world.split((rank < count * size).then_some(rank % count), rank)?;
    groups.insert(size, group.clone());
    Ok(group)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::reference;
    use crate::suite::driver::Output;

    #[test]
    fn every_case_has_a_name_of_its_own() {
        for ranks in [1, 2, 3, 7] {
            let mut seen = HashSet::new();
            for name in list(ranks, &Options::default()) {
                assert!(seen.insert(name.clone()), "{name} on {ranks} ranks");
            }
        }
    }

    /// Where no oracle was recorded the reference stands in, so it must agree with all that were.
    #[test]
    fn the_reference_agrees_with_torch_and_jittor() {
        for ranks in 1..=5 {
            let filters = ["torch/*/blocking", "torch/*/coalesced", "jittor/*/blocking"]
                .map(String::from)
                .into();
            let recorded = cases(ranks, &Options { filters, ..Options::default() });
            assert!(recorded.len() > 500);
            for (case, rank) in recorded.iter().flat_map(|c| (0..ranks).map(move |rank| (c, rank)))
            {
                let (given, how) = (case.given().expect("a recording"), Rounding::Reproducible);
                let ours = reference::expected(&given.operation, &given.inputs, rank, how);
                let ours = Output { array: ours.array, sizes: ours.sizes };
                assert_eq!(given.expected(rank, how).check(&ours), Ok(()), "{}", case.name);
            }
        }
    }
}
