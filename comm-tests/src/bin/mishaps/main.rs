//! Kills, stops and disconnects the ranks of jobs that span two network namespaces. It needs root.
//!
//! Each job runs `until-failure`, which checks every result. `job` starts one, and `verdict` says what
//! must be seen of it.

mod job;
mod verdict;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Mutex;
use std::time::Duration;

use clap::{Parser, ValueEnum};
use comm_tests::harness::machines::Machines;
use comm_tests::soak::Dice;

#[derive(Parser)]
struct Arguments {
    /// How many jobs to run, each with one mishap
    count: u64,
    /// The first job's seed
    #[arg(long, default_value = "0")]
    from: u64,
    /// How many jobs run at once
    #[arg(long, default_value = "2")]
    jobs: usize,
    /// Start the ranks with this MPI launcher, and not by their variables
    #[arg(long, value_name = "PROGRAM")]
    launcher: Option<PathBuf>,
    /// The UCX to load, if not the one that the library finds
    #[arg(long, value_name = "LIBRARY")]
    ucx: Option<PathBuf>,
    /// Inflict only this
    #[arg(long)]
    only: Option<Mishap>,
    /// Do not require a kill to be known within a second, as on a busy machine
    #[arg(long)]
    untimed: bool,
    /// The ranks' program, if not the `until-failure` beside this one
    #[arg(long)]
    program: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
enum Mishap {
    /// The victim is killed.
    Kill,
    /// Another rank is stopped, the victim is killed, and 10 ms later the other goes on.
    KillUnseen,
    /// The victim is stopped until the others have passed their deadlines.
    Stop,
    /// All the connections between the machines are reset, on the victim's.
    ResetAll,
    /// The victim's busiest connection is reset.
    ResetBusiest,
}

/// One job, and what befalls it.
#[derive(Debug)]
struct Trial {
    seed: u64,
    mishap: Mishap,
    ranks: usize,
    victim: usize,
    /// For `until-failure`.
    arguments: String,
    /// How long the job runs before the mishap.
    calm: Duration,
}

impl Trial {
    fn draw(seed: u64, only: Option<Mishap>) -> Self {
        let mut dice = Dice::new(seed);
        let mishap = only.unwrap_or(dice.pick(Mishap::value_variants()));
        let ranks = dice.pick(&[2, 4]);
        let elements = dice.pick(&[1, 8 << 10, 100_000, 1_000_000]);
        let calls = dice.pick(&["", "--ring", "--broadcast"]);
        let timeout = if matches!(mishap, Mishap::Kill | Mishap::KillUnseen) { 10 } else { 1 };
        let arguments = format!("--elements {elements} {calls} --timeout {timeout} --watch 0.2");
        let calm = Duration::from_micros(dice.below(50_000) as u64);
        Self { seed, mishap, ranks, victim: dice.below(ranks), arguments, calm }
    }
}

#[derive(Default)]
struct Totals {
    passed: BTreeMap<Mishap, u64>,
    failed: u64,
    /// For each kill, how long the last survivor took to know.
    delays: Vec<Duration>,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let seeds = Mutex::new(arguments.from..arguments.from + arguments.count);
    let next_seed = || seeds.lock().unwrap().next();
    let totals = Mutex::new(Totals::default());
    let work = || {
        let machines = Machines::new(2).unwrap_or_else(|skip| panic!("{}", skip.0));
        while let Some(seed) = next_seed() {
            let trial = Trial::draw(seed, arguments.only);
            let record = job::run(&trial, &machines, &arguments);
            let mut totals = totals.lock().unwrap();
            match verdict::judge(&trial, &record, &arguments) {
                Ok(delay) => {
                    *totals.passed.entry(trial.mishap).or_default() += 1;
                    totals.delays.extend(delay);
                }
                Err(what) => {
                    println!("FAILED: {what}\n{trial:?}\n{}", record.output);
                    totals.failed += 1;
                }
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..arguments.jobs {
            scope.spawn(work);
        }
    });

    let mut totals = totals.into_inner().unwrap();
    println!("passed: {:?}; failed: {}", totals.passed, totals.failed);
    totals.delays.sort();
    if let Some(longest) = totals.delays.last() {
        let median = totals.delays[totals.delays.len() / 2];
        println!(
            "after a kill, every survivor knew within {median:?} at the median, {longest:?} at most"
        );
    }
    if totals.failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
