//! Things going wrong, with real processes and real signals, on every path.
//!
//! Each test starts a job of this same program, whose ranks play a [`scenario`]. They keep in step
//! through [`marks`] rather than sleeps; only the deadline tests need each rank to run within `DEADLINE`.

mod allocations;
mod backlogs;
mod callbacks;
mod deadlines;
mod departures;
mod dropped;
mod endings;
mod footprint;
mod forks;
mod heap;
mod isolation;
mod limits;
mod losses;
mod marks;
mod mpi_exits;
mod mpi_habits;
mod objects;
mod pending;
mod programs;
mod props;
mod reports;
mod reuse;
mod scenario;
mod sharing;
mod stragglers;
mod unwinding;
#[cfg(feature = "mpi")]
mod wrapped;

use std::process::{ExitCode, Termination};

use comm_tests::harness::HAS_MPI;
use comm_tests::harness::path::Path;
use libtest_mimic::{Arguments, Trial};

use scenario::Scenario;

const TOPICS: &[(&str, &[Scenario])] = &[
    ("allocations", allocations::SCENARIOS),
    ("backlogs", backlogs::SCENARIOS),
    ("callbacks", callbacks::SCENARIOS),
    ("deadlines", deadlines::SCENARIOS),
    ("departures", departures::SCENARIOS),
    ("dropped", dropped::SCENARIOS),
    ("endings", endings::SCENARIOS),
    ("footprint", footprint::SCENARIOS),
    ("forks", forks::SCENARIOS),
    ("heap", heap::SCENARIOS),
    ("isolation", isolation::SCENARIOS),
    ("limits", limits::SCENARIOS),
    ("losses", losses::SCENARIOS),
    ("mpi_exits", mpi_exits::SCENARIOS),
    ("mpi_habits", mpi_habits::SCENARIOS),
    ("objects", objects::SCENARIOS),
    ("pending", pending::SCENARIOS),
    ("programs", programs::SCENARIOS),
    ("reports", reports::SCENARIOS),
    ("reuse", reuse::SCENARIOS),
    ("sharing", sharing::SCENARIOS),
    ("stragglers", stragglers::SCENARIOS),
    ("unwinding", unwinding::SCENARIOS),
    #[cfg(feature = "mpi")]
    ("wrapped", wrapped::SCENARIOS),
];

fn main() -> ExitCode {
    let scenarios = || TOPICS.iter().flat_map(|(topic, all)| all.iter().map(move |s| (topic, s)));
    let args: Vec<String> = std::env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["--play", name, path, marks] => {
            let (_, scenario) = scenarios().find(|(_, s)| s.name == name).expect("a scenario");
            return scenario.play(Path::named(path).expect("a path"), marks).report();
        }
        ["--outsider", user, action, target] => return isolation::outsider(user, action, target),
        _ => {}
    }
    let trials = scenarios().flat_map(|(topic, scenario)| {
        let built = scenario.paths.iter().filter(|path| HAS_MPI || !path.needs_a_library());
        built.map(move |&path| {
            let name = format!("{}::{topic}::{}", path.name(), scenario.name);
            // A build that loads its libraries may be on a machine that has none.
            Trial::ignorable_test(name, move || Ok(scenario.test(path)))
                .with_ignored_flag(path.needs_a_library() && !cfg!(feature = "mpi"))
        })
    });
    let mut arguments = Arguments::from_args();
    // Most of a test's time goes in waiting for a deadline.
    arguments.test_threads.get_or_insert(6);
    libtest_mimic::run(&arguments, trials.collect()).exit_code()
}
