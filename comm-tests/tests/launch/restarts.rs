//! `commctl run --max-restarts` on two machines, which are network namespaces joined by veth.

use std::fs;

use comm_api::Result;
use comm_api::prelude::*;
use comm_tests::harness::job::Job;
use comm_tests::harness::trials::{Skip, Trial, need_program};
use rustix::process::{Signal, getpid, kill_process};

use crate::programs::program;
use crate::unlaunched::need_ucx;

pub fn trials() -> Vec<Trial> {
    comm_tests::trials![a_job_that_is_killed_three_times_ends_with_the_right_result]
}

const RANKS: usize = 4;
const STEPS: u64 = 40;
/// The rank that dies in each attempt but the last, and the step at which it does.
const KILLS: [(usize, u64); 3] = [(3, 7), (0, 19), (2, 33)];

/// Makes the machines `m0` and `m1`, and runs its arguments under `commctl run` on each.
const TWO_MACHINES: &str = r#"
    unset COMM_SOCKET_IFNAME UCX_NET_DEVICES
    mount -t tmpfs none /run; ip netns add m0; ip netns add m1
    ip -n m0 link add wire type veth peer name wire netns m1
    for node in 0 1; do
        ip -n m$node address add 10.77.0.$((node + 1))/24 dev wire
        ip -n m$node link set lo up; ip -n m$node link set wire up
    done
    for node in 0 1; do
        until ip -n m$node link show wire | grep -q 'state UP'; do sleep 0.1; done
    done
    on() {
        node=$1; shift
        ip netns exec m$node unshare --uts sh -c 'hostname $0; exec "$@"' m$node $COMMCTL run -n 2 \
            --nnodes 2 --node-rank $node --master-addr 10.77.0.1 --max-restarts 3 -- "$@"
    }
    on 1 "$@" & on 0 "$@"; wait $!"#;

/// What a rank adds to the state in a step.
fn contribution(state: u64, step: u64, rank: usize) -> u64 {
    (state * (rank as u64 + 2) + step) % 1_000_003
}

fn a_job_that_is_killed_three_times_ends_with_the_right_result() -> std::result::Result<(), Skip> {
    need_program("ip")?;
    need_ucx()?;
    let folder = tempfile::tempdir().unwrap();
    let job = program("train").current_dir(folder.path()).vars("COMM_TIMEOUT=60");
    let out = job.inside(Job::shell(TWO_MACHINES).arg("sh")).unshared("--net --mount")?.run();
    out.assert_success();

    let mut expected = 1;
    for step in 0..STEPS {
        expected = (0..RANKS).map(|rank| contribution(expected, step, rank)).sum();
    }
    let result = format!("attempt 3 on 2 machines went from step 33 to {expected}");
    let results: Vec<_> = out.stdout.lines().filter(|line| line.starts_with("attempt")).collect();
    assert_eq!(results, [&result; RANKS], "{out}");
    assert_eq!(out.stderr.matches("restart 3 of 3").count(), 2, "{out}");
    Ok(())
}

/// Goes on from rank 0's checkpoint, which it writes before each step.
pub fn train() -> Result<()> {
    let world = comm_api::init()?;
    let attempt: usize = std::env::var("TORCHELASTIC_RESTART_COUNT").unwrap().parse().unwrap();
    let mut checkpoint = [0, 1u64];
    if world.rank() == 0
        && let Ok(saved) = fs::read("checkpoint")
    {
        checkpoint = bytemuck::pod_read_unaligned(&saved);
    }
    world.broadcast(&mut checkpoint[..], 0)?;
    let [first_step, mut state] = checkpoint;
    for step in first_step..STEPS {
        if world.rank() == 0 {
            fs::write("draft", bytemuck::bytes_of(&[step, state])).unwrap();
            fs::rename("draft", "checkpoint").unwrap();
        }
        world.barrier()?;
        if KILLS.get(attempt) == Some(&(world.rank(), step)) {
            kill_process(getpid(), Signal::KILL).unwrap();
        }
        state = contribution(state, step, world.rank());
        world.all_reduce(&mut state, ReduceOp::Sum)?;
    }
    let machines = comm_api::selection().unwrap().machines.len();
    println!("attempt {attempt} on {machines} machines went from step {first_step} to {state}");
    Ok(())
}
