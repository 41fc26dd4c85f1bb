//! Keeps the machines of a job in step, so that all restart together. Nothing here waits: the
//! supervisor polls it.
//!
//! Before each attempt, the machines hold a `meeting` at the job's port on machine 0. Once all
//! machines have arrived, machine 0 stops listening, so that rank 0 can have the port, and gives
//! the attempt a new id. Each other machine keeps its `link` to machine 0 for the whole attempt. A
//! failure is reported to machine 0, which passes it on to all machines. A lost link counts as a
//! failure too. The job has succeeded only when machine 0 says that every machine's ranks have
//! succeeded.

mod link;
mod meeting;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result};
use comm_api::Address;
use comm_core::base::Settings;

use super::args::Args;
use super::layout::{Layout, MASTER_PORT};
pub use link::{Failure, Start};
use link::{Hello, Link, Message};

/// How often the supervisor polls.
pub const TICK: Duration = Duration::from_millis(50);

/// The machine at which the others meet.
const FIRST_MACHINE: usize = 0;

pub struct Cluster {
    address: Address,
    /// The `Hello` that describes this machine.
    own: Hello,
    machines: usize,
    /// How long a meeting may last before it fails.
    timeout: Option<Duration>,
    /// How long a meeting may last before a warning is printed.
    warn_after: Option<Duration>,
    /// The host name of each machine that this one has heard from.
    hosts: BTreeMap<usize, String>,
    /// This attempt's links, keyed by the machine at the other end. Machine 0 has a link to every
    /// other machine. The other machines have only a link to machine 0.
    links: BTreeMap<usize, Link>,
    /// The machines whose ranks are known to have succeeded in this attempt.
    succeeded: BTreeSet<usize>,
    /// True once every machine's ranks are known to have succeeded.
    has_succeeded: bool,
    /// True once this machine has sent a failure to the others in this attempt.
    has_told_of_failure: bool,
}

impl Cluster {
    /// Returns `None` if the job has one machine or allows no restarts, since there is then nothing
    /// to coordinate.
    pub fn new(args: &Args, layout: &Layout) -> Result<Option<Self>> {
        let Layout { machines, machine, ranks, .. } = *layout;
        if machines == 1 || args.max_restarts == 0 {
            return Ok(None);
        }
        let address = Address::new(layout.host.trim(), layout.port.unwrap_or(MASTER_PORT));
        let address = address.with_context(|| {
            format!("--master-addr {:?} is not a host name or an IP address", layout.host)
        })?;
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let own = Hello {
            job: layout.shared_id.clone(),
            options: format!("-n {ranks} --nnodes {machines} --max-restarts {}", args.max_restarts),
            machine,
            host: host.clone(),
            attempt: 0,
        };
        let settings = Settings::from_env()?;
        // Another machine's ranks may take two grace periods longer to end than ours.
        let stopping = args.grace.saturating_mul(2);
        Ok(Some(Self {
            address,
            own,
            machines,
            timeout: settings.timeout.map(|timeout| timeout.saturating_add(stopping)),
            warn_after: settings.warn_after,
            hosts: BTreeMap::from([(machine, host)]),
            links: BTreeMap::new(),
            succeeded: BTreeSet::new(),
            has_succeeded: false,
            has_told_of_failure: false,
        }))
    }

    /// Tells the other machines of a failure on this one.
    pub fn report_failure(&mut self, mut failure: Failure) {
        failure.cause = format!("on {}, {}", self.name(self.own.machine), failure.cause);
        self.tell_all(&Message::Failed(failure));
    }

    /// Notes that this machine's ranks have all succeeded.
    pub fn report_success(&mut self) {
        self.succeeded.insert(self.own.machine);
        if !self.is_first() {
            self.tell_all(&Message::Succeeded);
        }
    }

    /// Whether every machine's ranks have succeeded, as of the last poll.
    pub fn has_succeeded(&self) -> bool {
        self.has_succeeded
    }

    /// Reads the other machines' messages, and returns the failures that they report, and a failure
    /// for each lost link. On machine 0, this also announces the outcome to all machines.
    pub fn poll(&mut self) -> Vec<Failure> {
        let mut failures = Vec::new();
        for (machine, mut link) in std::mem::take(&mut self.links) {
            match self.read(machine, &mut link, &mut failures) {
                Ok(()) => {
                    self.links.insert(machine, link);
                }
                // Losing a machine whose ranks have succeeded is not a failure. If another attempt
                // is needed, the next meeting will report that machine as absent.
                Err(_) if self.succeeded.contains(&machine) => {}
                Err(error) => {
                    let cause = format!("lost {}: {error}", self.name(machine));
                    failures.push(Failure { cause, status: 1, is_final: false });
                }
            }
        }
        if self.is_first() {
            self.announce_outcome(&failures);
        }
        failures
    }

    /// On machine 0: passes one of `failures` on to all machines, or tells them that the job has
    /// succeeded. A failure is passed on only if it is the attempt's first, or if it ends the job.
    fn announce_outcome(&mut self, failures: &[Failure]) {
        if let Some(fatal) = failures.iter().find(|failure| failure.is_final) {
            self.tell_all(&Message::Failed(fatal.clone()));
            return;
        }
        if self.has_told_of_failure {
            return;
        }
        if let Some(first) = failures.first() {
            self.tell_all(&Message::Failed(first.clone()));
        } else if self.succeeded.len() == self.machines {
            self.has_succeeded = true;
            self.tell_all(&Message::Succeeded);
        }
    }

    /// Reads all that `machine` has sent, and adds its failures to `failures`. An error means that
    /// the link is lost.
    fn read(
        &mut self,
        machine: usize,
        link: &mut Link,
        failures: &mut Vec<Failure>,
    ) -> std::io::Result<()> {
        while let Some(message) = link.receive()? {
            match message {
                Message::Failed(failure) => failures.push(failure),
                Message::Succeeded => {
                    self.succeeded.insert(machine);
                    // From machine 0, the message speaks for the whole job. To machine 0, it speaks
                    // only for its sender.
                    self.has_succeeded = !self.is_first();
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn tell_all(&mut self, message: &Message) {
        if matches!(message, Message::Failed(_)) {
            self.has_told_of_failure = true;
        }
        for link in self.links.values_mut() {
            link.send(message);
        }
    }

    fn is_first(&self) -> bool {
        self.own.machine == FIRST_MACHINE
    }

    /// A machine's number and, if it is known, its host.
    fn name(&self, machine: usize) -> String {
        match self.hosts.get(&machine) {
            Some(host) => format!("machine {machine} ({host})"),
            None => format!("machine {machine}"),
        }
    }
}
