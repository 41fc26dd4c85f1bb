//! Ranks that a test starts one by one, as a user's script would.

use std::net::TcpListener;

use comm_tests::harness::job::{Job, Outcome, Running};
use comm_tests::harness::trials::Skip;

/// `doctor` with these space-separated variables.
pub fn doctor(variables: &str) -> Job {
    Job::commctl("doctor").vars(variables)
}

/// The same, under a host name of its own.
pub fn doctor_elsewhere(variables: &str) -> Result<Job, Skip> {
    Job::shell("hostname elsewhere; exec $COMMCTL doctor").vars(variables).unshared("--uts")
}

pub fn start(ranks: usize, mut rank: impl FnMut(usize) -> Job) -> Vec<Running> {
    (0..ranks).map(|index| rank(index).spawn()).collect()
}

/// Rank 0's output, once all have succeeded.
#[track_caller]
pub fn all_succeed(ranks: Vec<Running>) -> Outcome {
    let mut outcomes: Vec<_> = ranks.into_iter().map(Running::wait).collect();
    for outcome in &outcomes {
        outcome.assert_success();
    }
    outcomes.swap_remove(0)
}

/// Variables for a rendezvous at a loopback address that only one test uses.
pub fn master(host: &str) -> String {
    let listener = TcpListener::bind((host.trim_matches(['[', ']']), 0)).unwrap();
    format!("MASTER_ADDR={host} MASTER_PORT={}", listener.local_addr().unwrap().port())
}

pub fn job_id(test: &str) -> String {
    format!("COMM_JOB_ID={test}-{}", std::process::id())
}

/// The README's program with these space-separated variables.
pub fn hello(variables: &str) -> Job {
    Job::command(crate::programs::HELLO).vars(variables)
}
