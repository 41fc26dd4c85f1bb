//! Tests of `commctl run`, `bench` and `trace`, as a user runs them.

mod bench;
mod run;
mod trace;

use std::process::{ExitCode, Termination};

use comm_tests::harness::trials;

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["--plant", fault] => trace::faulty_rank(fault).report(),
        _ => trials::run([bench::trials(), run::trials(), trace::trials()].into_iter().flatten()),
    }
}
