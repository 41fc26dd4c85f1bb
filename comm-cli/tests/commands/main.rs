//! Tests of `commctl run`, `bench` and `trace`, as a user runs them.

mod bench;
mod cleanup;
mod machines;
mod output;
mod restarts;
mod run;
mod trace;
mod trace_limits;
mod verdict;

use std::process::{ExitCode, Termination};

use comm_tests::harness::trials::{self, Trial};

const TOPICS: &[fn() -> Vec<Trial>] = &[
    bench::trials,
    cleanup::trials,
    machines::trials,
    output::trials,
    restarts::trials,
    run::trials,
    trace::trials,
    trace_limits::trials,
    verdict::trials,
];

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["--plant", fault] => trace::faulty_rank(fault).report(),
        ["--fail", fault] => verdict::fail_quietly(fault).report(),
        ["--stall"] => verdict::stall_and_go_on().report(),
        _ => trials::run(TOPICS.iter().flat_map(|topic| topic())),
    }
}
