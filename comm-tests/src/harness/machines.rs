//! Machines made of network namespaces, which veth pairs join to a bridge. Making them needs root.

use std::path::Path;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::harness::eventually;
use crate::harness::job::Job;
use crate::harness::trials::{Skip, need, need_program};

/// The name of each machine's interface to the others.
pub const WIRE: &str = "wire";

/// Some machines on one network. Dropping it deletes them, once their processes have ended.
pub struct Machines {
    prefix: String,
    count: usize,
}

fn ip(args: &str) -> String {
    Job::command("ip").args(args.split_whitespace()).run().assert_success().stdout.clone()
}

impl Machines {
    /// `count` machines, each with loopback and one interface.
    pub fn new(count: usize) -> Result<Self, Skip> {
        Self::prepared(count, |_, _| {})
    }

    /// As [`new`](Self::new). `prepare` is given each machine before that gets its interface, so that
    /// it can add others which come first.
    pub fn prepared(count: usize, prepare: impl Fn(&Self, usize)) -> Result<Self, Skip> {
        static MADE: AtomicUsize = AtomicUsize::new(0);
        need_program("ip")?;
        let prefix = format!("comm{}-{}-", std::process::id(), MADE.fetch_add(1, Relaxed));
        let probe = Job::command("ip").args(["netns", "add", &format!("{prefix}switch")]).run();
        need(
            probe.code() == Some(0),
            format!("no namespace can be made: {}", probe.stderr.trim()),
        )?;

        let mut machines = Self { prefix, count: 0 };
        machines.on_switch("link add name bridge up type bridge");
        for index in 0..count {
            let name = machines.name(index);
            ip(&format!("netns add {name}"));
            machines.count += 1;
            machines.ip(index, "link set lo up");
            prepare(&machines, index);
            let peer = format!("peer name {WIRE} netns {name}");
            machines
                .on_switch(&format!("link add name port{index} up master bridge type veth {peer}"));
            machines.ip(index, &format!("address add {}/24 dev {WIRE}", Self::address(index)));
            machines.ip(index, &format!("link set {WIRE} up"));
        }
        machines.wait_until_up();
        Ok(machines)
    }

    fn wait_until_up(&self) {
        let is_up = || {
            let ports = self.on_switch("-details link show master bridge");
            let has_carrier =
                |index| self.ip(index, &format!("link show {WIRE}")).contains("state UP");
            ports.matches("state forwarding").count() == self.count
                && (0..self.count).all(has_carrier)
        };
        eventually("the network to come up", || is_up().then_some(()));
    }

    /// The address of machine `index`.
    pub fn address(index: usize) -> String {
        format!("10.77.0.{}", index + 1)
    }

    /// The namespace of machine `index`, which is also its host name.
    pub fn name(&self, index: usize) -> String {
        format!("{}{index}", self.prefix)
    }

    /// Runs `ip` with these space-separated arguments on machine `index`.
    pub fn ip(&self, index: usize, args: &str) -> String {
        ip(&format!("-n {} {args}", self.name(index)))
    }

    fn on_switch(&self, args: &str) -> String {
        ip(&format!("-n {}switch {args}", self.prefix))
    }

    /// Takes machine `index` off the network, which its own interface does not notice.
    pub fn unplug(&self, index: usize) {
        self.on_switch(&format!("link set port{index} nomaster"));
    }

    /// Undoes [`unplug`](Self::unplug).
    pub fn plug(&self, index: usize) {
        self.on_switch(&format!("link set port{index} master bridge"));
        self.wait_until_up();
    }

    /// `job` on machine `index`, under that machine's host name, and with no variable that chooses a network.
    pub fn on(&self, index: usize, job: Job) -> Job {
        let name = self.name(index);
        let enter =
            Job::command("ip").args(["netns", "exec", &name, "unshare", "--uts", "sh", "-ec"]);
        let enter = enter.args([format!("hostname {name}; exec \"$@\""), "sh".to_owned()]);
        job.inside(enter).env_remove("COMM_SOCKET_IFNAME").env_remove("UCX_NET_DEVICES")
    }

    /// A shell script that stands in for ssh. Its arguments are a machine's address and a command.
    ///
    /// The command sees a boot id from a file in `folder`, or MPI's UCX would take the launcher's machine
    /// for its own, and reach it through shared memory.
    pub fn remote_shell(&self, folder: &Path) -> String {
        let prefix = &self.prefix;
        let folder = folder.display();
        format!(
            "#!/bin/sh
            machine={prefix}$((${{1##*.}} - 1))
            shift
            cp /proc/sys/kernel/random/uuid {folder}/$machine
            own=\"hostname $machine; mount --bind {folder}/$machine /proc/sys/kernel/random/boot_id\"
            exec ip netns exec $machine unshare --uts sh -ec \"$own; $*\"\n"
        )
    }

    /// The processes on machine `index`.
    pub fn processes(&self, index: usize) -> Vec<i32> {
        let list = ip(&format!("netns pids {}", self.name(index)));
        list.lines().filter_map(|line| line.parse().ok()).collect()
    }
}

impl Drop for Machines {
    fn drop(&mut self) {
        let names = (0..self.count).map(|index| self.name(index));
        for name in names.chain([format!("{}switch", self.prefix)]) {
            Job::command("ip").args(["netns", "delete", &name]).run();
        }
    }
}
