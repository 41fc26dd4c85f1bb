//! Which machine this process runs on, and which of its CPUs it may use.

use std::fs;

use comm_core::base::hash_bytes;
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::os::Whereabouts;

pub(crate) fn whereabouts() -> Whereabouts {
    // Both values are needed: containers may share a boot id but have different host names, and
    // cloned machines may share a host name but have different boot ids.
    let host = fs::read("/proc/sys/kernel/hostname");
    let boot = fs::read("/proc/sys/kernel/random/boot_id");
    let is_certain = boot.is_ok();
    let machine = hash_bytes(&[host.unwrap_or_default(), boot.unwrap_or_default()].concat());

    // Ranks meet at an abstract socket, which belongs to a network namespace and admits one user.
    let network = fs::read_link("/proc/self/ns/net").unwrap_or_default();
    let user = rustix::process::geteuid().as_raw();
    let reach = hash_bytes(format!("{machine} {} {user}", network.display()).as_bytes());
    Whereabouts { machine, reach, is_certain }
}

/// The numbers of the CPUs on which this thread may run.
pub(crate) fn allowed_cpus() -> Vec<usize> {
    let cpus = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|&cpu| cpus.is_set(cpu)).collect()
}
