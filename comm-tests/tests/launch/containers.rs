//! Ranks that are confined as a container confines them, by real namespaces and filters.

use comm_tests::harness::job::Job;
use comm_tests::harness::trials::{Skip, Trial};

use crate::ranks::{doctor, doctor_elsewhere, master};

pub fn trials() -> Vec<Trial> {
    comm_tests::trials![
        a_small_dev_shm_and_no_network_are_enough,
        ranks_on_two_machines_are_told_what_they_need,
        forbidden_cross_process_reads_are_no_obstacle,
    ]
}

fn a_small_dev_shm_and_no_network_are_enough() -> Result<(), Skip> {
    let script = "mount -t tmpfs -o size=64m tmpfs /dev/shm; $COMMCTL doctor
        $COMMCTL bench -n 3 --op all_reduce,all_gather --shape 6291456x3 --iters 1
        echo left: $(ls /dev/shm).";
    let out = Job::shell(script).unshared("--mount --net")?.run();
    out.assert_success().assert_prints_all(&["/dev/shm: 64.00 MiB", "75497472", "left: ."]);
    Ok(())
}

fn ranks_on_two_machines_are_told_what_they_need() -> Result<(), Skip> {
    let master = master("127.0.0.5");
    let variables = |rank| format!("RANK={rank} WORLD_SIZE=2 {master}");
    for job in [doctor(&variables(0)), doctor_elsewhere(&variables(1))?].map(Job::spawn) {
        job.wait()
            .assert_error(&["no backend can serve", "rank 1 does not share rank 0's machine"]);
    }
    Ok(())
}

fn forbidden_cross_process_reads_are_no_obstacle() {
    use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

    let calls = [
        libc::SYS_process_vm_readv,
        libc::SYS_process_vm_writev,
        libc::SYS_ptrace,
        libc::SYS_pidfd_getfd,
    ];
    let rules = calls.into_iter().map(|call| (call, Vec::new())).collect();
    let (refuse, arch) =
        (SeccompAction::Errno(libc::EPERM as u32), std::env::consts::ARCH.try_into().unwrap());
    let filter: BpfProgram =
        SeccompFilter::new(rules, SeccompAction::Allow, refuse, arch).unwrap().try_into().unwrap();
    // A filter binds one thread and what it starts, as Docker's binds a container.
    let confined = std::thread::spawn(move || {
        seccompiler::apply_filter(&filter).unwrap();
        Job::commctl("bench -n 3 --shape 3x1048576 --iters 1").run()
    });
    assert_eq!(confined.join().unwrap().assert_success().stdout.matches(" ok\n").count(), 9);
}
