//! Jobs on two machines that are made of network namespaces, with no variable that chooses a network.

use std::time::Duration;

use comm_tests::harness::job::{Job, Outcome, Running};
use comm_tests::harness::machines::{Machines, WIRE};
use comm_tests::harness::shard_argument;
use comm_tests::harness::trials::{Skip, Trial, need_program};

use crate::programs::program;
use crate::ranks::{all_succeed, doctor, start};
use crate::unlaunched::need_ucx;

pub fn trials() -> Vec<Trial> {
    comm_tests::trials![
        a_sample_of_the_suite_passes_on_ucx_with_no_variable,
        ucx_passes_over_a_bridge_that_both_hosts_have,
        ucx_passes_over_a_first_interface_that_leads_nowhere,
        ucx_serves_a_master_whose_name_is_loopback_at_home,
        ucx_serves_containers_with_their_own_dev_shm,
        a_first_dial_on_ucx_outlasts_a_link_that_is_down,
        the_survivors_of_a_kill_connect_again_on_ucx,
        two_worlds_on_ucx_overlap_and_200_leave_nothing_behind,
        ucx_ranks_sleep_under_a_cpu_quota,
        mishaps_on_ucx_give_named_errors_and_no_wrong_value,
    ]
}

fn two_machines() -> Result<Machines, Skip> {
    need_ucx()?;
    Machines::new(2)
}

/// Starts `size` ranks by their variables. `machine_of` says where each runs.
fn start_on(
    machines: &Machines,
    size: usize,
    machine_of: fn(usize) -> usize,
    job: impl Fn() -> Job,
) -> Vec<Running> {
    let all = format!("WORLD_SIZE={size} MASTER_ADDR={} MASTER_PORT=29500", Machines::address(0));
    start(size, |rank| {
        let job = job().inside(Job::command("env").vars(&format!("{all} RANK={rank}")));
        machines.on(machine_of(rank), job)
    })
}

#[track_caller]
fn doctor_passes(machines: &Machines, doctor: impl Fn() -> Job) {
    let out = all_succeed(start_on(machines, 4, |rank| rank / 2, doctor));
    let interface = format!("{WIRE} {}\n", Machines::address(0));
    out.assert_prints_all(&["ucx       in use", &interface, "passed on 4 ranks"]);
    assert_is_quiet(&out);
}

/// UCX writes its warnings to the standard output.
#[track_caller]
fn assert_is_quiet(out: &Outcome) {
    assert!(!out.stdout.contains(" UCX  ") && out.stderr.is_empty(), "{out}");
}

fn a_sample_of_the_suite_passes_on_ucx_with_no_variable() -> Result<(), Skip> {
    let machines = two_machines()?;
    let sample = [&shard_argument("two machines", 64), "--exclude=long/"];
    let suite = || Job::command(env!("CARGO_BIN_EXE_conformance")).args(sample);
    let out = all_succeed(start_on(&machines, 4, |rank| rank / 2, suite));
    out.assert_prints_all(&["4 ranks on ucx", " 0 failed"]);
    Ok(())
}

/// Gives a machine an interface that is up, and that leads to no other machine.
fn add_dead_end(machines: &Machines, index: usize, name: &str, address: &str) {
    machines.ip(index, &format!("link add name {name} up type bridge"));
    machines
        .ip(index, &format!("link add name {name}a up master {name} type veth peer name {name}b"));
    machines.ip(index, &format!("link set {name}b up"));
    machines.ip(index, &format!("address add {address} dev {name}"));
}

fn ucx_passes_over_a_bridge_that_both_hosts_have() -> Result<(), Skip> {
    need_ucx()?;
    let machines = Machines::prepared(2, |machines, index| {
        add_dead_end(machines, index, "docker0", "172.17.0.1/16");
        add_dead_end(machines, index, "br-4f1c", "172.18.0.1/16");
    })?;
    doctor_passes(&machines, || doctor(""));
    Ok(())
}

fn with_dead_first_interface() -> Result<Machines, Skip> {
    need_ucx()?;
    Machines::prepared(2, |machines, index| {
        machines.ip(index, "link add name eth0 up type veth peer name stub");
        machines.ip(index, "link set stub up");
        machines.ip(index, &format!("address add 192.168.{index}.5/24 dev eth0"));
    })
}

fn ucx_passes_over_a_first_interface_that_leads_nowhere() -> Result<(), Skip> {
    doctor_passes(&with_dead_first_interface()?, || doctor(""));
    Ok(())
}

/// Debian gives a machine's own name the address 127.0.1.1.
fn ucx_serves_a_master_whose_name_is_loopback_at_home() -> Result<(), Skip> {
    let script = "hosts=$(mktemp); [ $RANK -lt 2 ] && address=127.0.1.1 || address=$MASTER_ADDR
        echo $address head >$hosts; mount --bind $hosts /etc/hosts; rm $hosts
        MASTER_ADDR=head exec $COMMCTL doctor";
    doctor_passes(&with_dead_first_interface()?, || Job::shell(script));
    Ok(())
}

/// They have the host's network, and each has its own name and `/dev/shm`.
fn ucx_serves_containers_with_their_own_dev_shm() -> Result<(), Skip> {
    let machines = two_machines()?;
    let container =
        || Job::shell("hostname pod$RANK; mount -t tmpfs none /dev/shm; exec $COMMCTL doctor");
    let out = all_succeed(start_on(&machines, 3, |_| 0, container));
    out.assert_prints_all(&["ucx       in use", "pod2: rank 2", "passed on 3 ranks"]);
    Ok(())
}

fn a_first_dial_on_ucx_outlasts_a_link_that_is_down() -> Result<(), Skip> {
    let machines = two_machines()?;
    let folder = tempfile::tempdir().unwrap();
    let go = folder.path().join("go");
    let ranks =
        start_on(&machines, 8, |rank| rank % 2, || program("ucx-first-contact").env("GO", &go));
    for rank in &ranks {
        rank.lines(1);
    }
    machines.unplug(1);
    for machine in 0..2 {
        machines.ip(machine, "neighbour flush all");
    }
    std::fs::write(&go, "").unwrap();
    std::thread::sleep(Duration::from_secs(6));
    machines.plug(1);
    all_succeed(ranks);
    Ok(())
}

fn the_survivors_of_a_kill_connect_again_on_ucx() -> Result<(), Skip> {
    let machines = two_machines()?;
    for (victim, port) in [("0", 29500), ("3", 29501)] {
        let store = format!("{}:{port}", Machines::address(0));
        let halves = start(2, |machine| {
            let args = [victim, ["--listen", "--join"][machine], &store];
            machines.on(machine, Job::command(env!("CARGO_BIN_EXE_recovery")).args(args))
        });
        let output: String =
            halves.into_iter().map(|it| it.wait().assert_success().stdout.clone()).collect();
        assert_eq!(output.matches(&format!("lost rank {victim} (")).count(), 3, "{output}");
        assert_eq!(output.matches("the sum is right").count(), 3, "{output}");
    }
    Ok(())
}

fn two_worlds_on_ucx_overlap_and_200_leave_nothing_behind() -> Result<(), Skip> {
    let machines = two_machines()?;
    let store = format!("STORE={}:29500", Machines::address(0));
    let rank =
        |rank| machines.on(rank, program("ucx-worlds").vars(&format!("{store} GUEST={rank}")));
    let out = all_succeed(start(2, |index| rank(index).limit(Duration::from_secs(400))));
    assert_is_quiet(&out);
    Ok(())
}

/// The quota is only shown to the ranks, in a file that stands in for their control group's.
fn ucx_ranks_sleep_under_a_cpu_quota() -> Result<(), Skip> {
    let machines = two_machines()?;
    let script = "mount -t tmpfs none /sys/fs/cgroup; mkdir /sys/fs/cgroup/cpu
        echo 50000 100000 | tee /sys/fs/cgroup/cpu/cpu.max >/sys/fs/cgroup/cpu.max; exec \"$@\"";
    let job = || program("ucx-quota").inside(Job::shell(script).arg("sh"));
    all_succeed(start_on(&machines, 2, |rank| rank, job));
    Ok(())
}

fn mishaps_on_ucx_give_named_errors_and_no_wrong_value() -> Result<(), Skip> {
    drop(two_machines()?);
    need_program("ss")?;
    let mishaps = Job::command(env!("CARGO_BIN_EXE_mishaps")).args(["15", "--untimed"]);
    mishaps.limit(Duration::from_secs(400)).run().assert_success();
    Ok(())
}
