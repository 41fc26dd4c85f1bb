//! The rendezvous on networks that are set up unusually, each in a namespace of its own.

use comm_tests::harness::job::Job;
use comm_tests::harness::trials::{Skip, Trial, need_ipv6, need_program};

use crate::programs::program;
use crate::ranks::all_succeed;

pub fn trials() -> Vec<Trial> {
    comm_tests::trials![
        a_silent_name_server_does_not_put_off_the_deadline,
        ipv4_ranks_connect_where_ipv6_sockets_are_ipv6_only,
    ]
}

/// Runs `setup` and then `job` in a new network, which has only loopback, and with its own mounts.
fn in_own_network(setup: &str, job: Job) -> Result<Job, Skip> {
    need_program("ip")?;
    let script = format!(
        "ip link set lo up; own=$(mktemp -d); trap 'rm -r $own' EXIT
        replace() {{ printf \"$2\\n\" >$own/$1; mount --bind $own/$1 /etc/$1; }}
        [ ! -d /var/run/nscd ] || mount -t tmpfs none /var/run/nscd
        replace nsswitch.conf 'hosts: files dns'; replace resolv.conf 'nameserver 127.0.0.1'
        {setup}; \"$@\""
    );
    job.inside(Job::shell(&script).arg("sh")).unshared("--net --mount")
}

fn a_silent_name_server_does_not_put_off_the_deadline() -> Result<(), Skip> {
    let job = "RANK=1 WORLD_SIZE=2 MASTER_ADDR=rank-0.invalid MASTER_PORT=29500 COMM_TIMEOUT=2";
    // A lookup now takes 150 s, so a rank that waited for one would pass the job's time limit.
    let setup = "echo 'options timeout:30 attempts:5' >>$own/resolv.conf";
    let out = in_own_network(setup, program("silent-name-server").vars(job))?.run();
    out.assert_error(&["Timeout: "]);
    assert!(out.stdout.trim().parse::<f64>().unwrap() >= 2.0, "it gave up early: {out}");
    out.assert_prints("the name server has not answered");
    Ok(())
}

fn ipv4_ranks_connect_where_ipv6_sockets_are_ipv6_only() -> Result<(), Skip> {
    need_ipv6()?;
    let setup = "echo 1 >/proc/sys/net/ipv6/bindv6only; replace hosts '127.0.0.2 head'";
    let ranks = Job::shell("RANK=1 $COMMCTL doctor & RANK=0 $COMMCTL doctor; wait $!")
        .vars("WORLD_SIZE=2 MASTER_ADDR=head MASTER_PORT=29500 COMM_TIMEOUT=10");
    all_succeed(vec![in_own_network(setup, ranks)?.spawn()]).assert_prints("passed on 2 ranks");
    Ok(())
}
