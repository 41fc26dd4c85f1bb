//! Four ranks on two machines, whose host channel is the control link. The simulator's NCCL does not use
//! their network, so cutting that delays the ranks' news while stale data travels at once.

use std::io::{Write, stderr};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use comm_tests::harness::job::{Job, Outcome, Running};
use comm_tests::harness::machines::{Machines, WIRE};
use comm_tests::harness::simulator::with_gpus;
use comm_tests::harness::within;
use comm_tests::mesh_plan::{Fault, Plan, RANKS};
use tempfile::TempDir;

use crate::CHECKS;

const LIMIT: Duration = Duration::from_secs(120);

fn two_machines() -> Option<Machines> {
    // The test runner would hide what `eprintln!` writes in a test that passes.
    Machines::new(2).inspect_err(|skip| _ = writeln!(stderr(), "SKIPPED: {}", skip.0)).ok()
}

/// With no launcher, which would end the others when one rank fails.
fn start(machines: &Machines, sockets: &TempDir, job: impl Fn() -> Job) -> Vec<Running> {
    let master = format!("MASTER_ADDR={} MASTER_PORT=29500", Machines::address(0));
    let start_rank = |rank: usize| {
        let place = format!("RANK={rank} LOCAL_RANK={rank} WORLD_SIZE={RANKS} COMM_BACKEND=nccl");
        let job =
            with_gpus(job()).vars(&master).vars(&place).env("GPU_SIM_SOCKETS", sockets.path());
        machines.on(rank / 2, job).limit(LIMIT).spawn()
    };
    (0..RANKS).map(start_rank).collect()
}

#[test]
fn a_group_within_one_machine_agrees_in_shared_memory() {
    let Some(machines) = two_machines() else { return };
    let sockets = TempDir::new().unwrap();
    for rank in start(&machines, &sockets, || Job::command(CHECKS).arg("group-within-a-machine")) {
        rank.wait().assert_success();
    }
}

/// A dormant link carries packets but is not reported as running, as a new link is for a moment.
#[test]
fn ranks_use_the_link_to_the_store_before_it_is_reported_as_running() {
    let Some(machines) = two_machines() else { return };
    machines.ip(1, &format!("link set {WIRE} mode dormant state dormant"));
    assert!(machines.ip(1, &format!("link show {WIRE}")).contains("state DORMANT"));
    let sockets = TempDir::new().unwrap();
    for rank in start(&machines, &sockets, || Job::command(CHECKS).arg("group-within-a-machine")) {
        rank.wait().assert_success();
    }
}

/// Runs the plan of `seed`, and returns how each rank has ended.
fn run(machines: &Machines, seed: u64, plan: &Plan) -> Vec<Outcome> {
    let sockets = TempDir::new().unwrap();
    // Where a rank must end itself, it does so sooner than some of the news comes.
    let grace = if plan.lets_all_recover() { "30" } else { "2" };
    let job = || {
        let job = Job::command(CHECKS).arg("mesh").env("COMM_TEST_WISH", seed.to_string());
        job.env("COMM_GPU_GRACE", grace)
    };
    let mut ranks = start(machines, &sockets, job);
    let has_queued = |rank: &mut Running| rank.stdout().contains("queued") || rank.has_ended();
    within(LIMIT, || ranks.iter_mut().all(has_queued).then_some(()));
    // A stall, an abort or a kill takes effect a second after that.
    machines.unplug(1);
    std::thread::sleep(Duration::from_millis(1000 + plan.delay_millis));
    machines.plug(1);
    ranks.into_iter().map(Running::wait).collect()
}

/// What is amiss with how a rank has ended, if anything is.
fn complaint(plan: &Plan, rank: usize, outcome: &Outcome) -> Option<&'static str> {
    let has_recovered = outcome.stdout.contains("the streams go on");
    let has_ended_itself =
        outcome.code() == Some(1) && outcome.stderr.contains("exiting with status 1, as");
    if outcome.stdout.contains("WRONG") {
        Some("it has read a wrong value")
    } else if outcome.status.is_none() {
        Some("it has hung")
    } else if rank == plan.victim && plan.fault == Fault::Kill {
        None
    } else if rank == plan.victim && outcome.stdout.contains("read every output") {
        Some("its fault has not struck")
    } else if has_recovered && outcome.code() == Some(0) {
        None
    } else if plan.lets_all_recover() {
        Some("it has not recovered")
    } else {
        (!has_ended_itself).then_some("it has ended with no word of why")
    }
}

/// `COMM_TEST_MESH_RUNS=500` runs that many, and takes a few minutes.
#[test]
fn no_rank_of_a_mesh_reads_a_wrong_value_however_late_the_news_comes() {
    let seeds: u64 = std::env::var("COMM_TEST_MESH_RUNS").map_or(6, |text| text.parse().unwrap());
    let next = AtomicU64::new(0);
    let run_some = || {
        let mut outcomes = Vec::new();
        let Some(machines) = two_machines() else { return outcomes };
        loop {
            let seed = next.fetch_add(1, Relaxed);
            if seed >= seeds {
                return outcomes;
            }
            let plan = Plan::new(seed);
            let ranks = run(&machines, seed, &plan);
            for (rank, outcome) in ranks.iter().enumerate() {
                if let Some(complaint) = complaint(&plan, rank, outcome) {
                    let all: Vec<_> = ranks.iter().map(Outcome::to_string).collect();
                    panic!("seed {seed}, rank {rank}: {complaint}\n{plan:?}\n{}", all.join("\n"));
                }
            }
            outcomes.extend(ranks);
        }
    };
    // The runs mostly sleep, so they go side by side.
    let outcomes: Vec<Outcome> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..seeds.min(24)).map(|_| scope.spawn(run_some)).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    let saying = |words| {
        outcomes.iter().filter(|it| it.stdout.contains(words) || it.stderr.contains(words)).count()
    };
    println!(
        "of {} ranks, {} were told, {} read every output, {} ended unasked and {} unanswered",
        outcomes.len(),
        saying("told "),
        saying("read every output"),
        saying("no call has returned this error"),
        saying("has not answered"),
    );
}
