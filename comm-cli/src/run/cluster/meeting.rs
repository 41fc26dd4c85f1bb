//! The machines' meeting before an attempt. If a machine's `commctl` has been lost, a newly started
//! `commctl` can take its place at the meeting.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use comm_core::wait::LONGEST_GAP;
use rustix::io::Errno;

use super::super::environment::random_id;
use super::link::{Hello, Link, Message};
use super::{Cluster, FIRST_MACHINE, Failure, Start};

/// The limit on strays, which are connections to machine 0 that have not yet sent a `Hello`. Beyond
/// the limit, the oldest stray is closed. If that stray was a machine of this job, the machine
/// connects again.
const MAX_STRAYS: usize = 64;
/// How many absent machines an error names.
const MAX_NAMED: usize = 16;
/// How much longer the other machines wait than machine 0, so that machine 0 times out first and
/// tells them which machines are absent.
const VERDICT_DELAY: Duration = Duration::from_secs(5);
/// How long machine 0 keeps trying to listen on a port that is in use. The processes of an earlier
/// `commctl` on this machine may still be ending.
const PORT_PATIENCE: Duration = Duration::from_secs(2);

pub struct Meeting {
    role: Role,
    /// How long the meeting has lasted, without any time for which this process was suspended.
    waited: Duration,
    polled: Instant,
    has_warned: bool,
}

enum Role {
    Host(Host),
    Guest(Guest),
}

/// Machine 0's part in a meeting. The machines that have arrived are in the cluster's `links`.
#[derive(Default)]
struct Host {
    listeners: Vec<TcpListener>,
    /// The connections that have not yet said who they are, oldest first.
    strays: VecDeque<Link>,
}

/// Any other machine's part.
struct Guest {
    connect: Box<dyn FnMut() -> io::Result<TcpStream>>,
    /// How long the meeting had lasted when machine 0 accepted this machine, if it has.
    welcomed: Option<Duration>,
    last_error: Option<io::Error>,
}

impl Cluster {
    /// Drops the last attempt's links and state, and begins a meeting for the attempt number
    /// `attempt`. The meeting may settle on a later number, if another machine is further on.
    pub fn meet(&mut self, attempt: u32) -> Meeting {
        self.own.attempt = attempt;
        self.links.clear();
        self.succeeded.clear();
        self.has_told_of_failure = false;
        Meeting::new(self)
    }
}

impl Meeting {
    fn new(cluster: &Cluster) -> Self {
        let role = if cluster.is_first() {
            Role::Host(Host::default())
        } else {
            let connect = Box::new(cluster.address.connector());
            Role::Guest(Guest { connect, welcomed: None, last_error: None })
        };
        Self { role, waited: Duration::ZERO, polled: Instant::now(), has_warned: false }
    }

    /// Advances the meeting, and returns the attempt to start once all machines have arrived. Fails
    /// at the deadline. If the meeting fails on machine 0, the machines that have arrived are told
    /// why.
    pub fn poll(&mut self, cluster: &mut Cluster) -> Result<Option<Start>, Failure> {
        // A longer gap between polls means that this process was suspended, and does not count in
        // full.
        self.waited += self.polled.elapsed().min(LONGEST_GAP);
        self.polled = Instant::now();
        let mut outcome = match &mut self.role {
            Role::Host(host) => host.poll(cluster, self.waited),
            Role::Guest(guest) => guest.poll(cluster, self.waited),
        };
        if matches!(outcome, Ok(None)) && self.is_overdue(cluster) {
            outcome = Err(Failure::fatal(self.absence(cluster)));
        }
        if let Err(failure) = &outcome
            && cluster.is_first()
        {
            cluster.tell_all(&Message::Failed(failure.clone()));
        }
        outcome
    }

    fn is_overdue(&self, cluster: &Cluster) -> bool {
        let Some(timeout) = cluster.timeout else { return false };
        // A machine that machine 0 has accepted counts its timeout from that moment, and adds
        // `VERDICT_DELAY`. So machine 0 times out first, and can tell this machine which machines
        // are absent.
        let overtime = match &self.role {
            Role::Guest(Guest { welcomed: Some(at), .. }) => *at + VERDICT_DELAY,
            _ => Duration::ZERO,
        };
        self.waited >= timeout.saturating_add(overtime)
    }

    /// Returns a warning that names the absent machines, the first time that this is called after
    /// the meeting has lasted for `warn_after`. Otherwise returns `None`.
    pub fn warning(&mut self, cluster: &Cluster) -> Option<String> {
        let warn_after = cluster.warn_after?;
        if self.has_warned || self.waited < warn_after {
            return None;
        }
        self.has_warned = true;
        Some(self.absence(cluster))
    }

    /// Says which machines have not come, and how long they have been waited for.
    pub fn absence(&self, cluster: &Cluster) -> String {
        let verb = if cluster.own.attempt == 0 { "arrived" } else { "come back" };
        let in_time = format!("{verb} after {} s", self.waited.as_secs());
        let address = &cluster.address;
        match &self.role {
            Role::Host(_) => {
                let absent: Vec<_> =
                    (1..cluster.machines).filter(|it| !cluster.links.contains_key(it)).collect();
                let mut names: Vec<_> =
                    absent.iter().take(MAX_NAMED).map(|&machine| cluster.name(machine)).collect();
                if absent.len() > MAX_NAMED {
                    names.push(format!("and {} more", absent.len() - MAX_NAMED));
                }
                let has = if absent.len() == 1 { "has" } else { "have" };
                format!("{} {has} not {in_time}; the machines meet at {address}", names.join(", "))
            }
            Role::Guest(Guest { welcomed: Some(_), .. }) => {
                format!(
                    "{} says that other machines have not {in_time}",
                    cluster.name(FIRST_MACHINE)
                )
            }
            Role::Guest(Guest { last_error, .. }) => {
                let why = last_error.as_ref().map_or("no answer".into(), ToString::to_string);
                format!(
                    "{} has not {in_time}; connecting to {address} gave: {why}",
                    cluster.name(FIRST_MACHINE)
                )
            }
        }
    }
}

impl Host {
    /// Listens, admits the machines that have arrived, and starts the attempt once all have.
    fn poll(&mut self, cluster: &mut Cluster, waited: Duration) -> Result<Option<Start>, Failure> {
        let address = cluster.address.clone();
        let cannot = |what: &str, error: io::Error, advice: &str| {
            Failure::fatal(format!("machine 0 cannot {what} at {address}: {error}; {advice}"))
        };
        if self.listeners.is_empty() {
            match cluster.address.listen() {
                Ok(listeners) => self.listeners = listeners,
                Err(error) if error.kind() == ErrorKind::AddrInUse && waited < PORT_PATIENCE => {}
                Err(error) => return Err(cannot("listen", error, "give a free --master-port")),
            }
        }
        let advice = "it needs a descriptor for each machine, so raise `ulimit -n`";
        self.accept().map_err(|error| cannot("accept connections", error, advice))?;

        // Check the machines that have already arrived. A machine whose link has closed may come
        // back, so it just counts as absent again. But if a machine reports a failure, the job is
        // over.
        let mut reported = None;
        cluster.links.retain(|_, link| match link.receive() {
            Ok(Some(Message::Failed(failure))) => {
                reported = Some(failure);
                false
            }
            Ok(_) => true,
            Err(_) => false,
        });
        if let Some(failure) = reported {
            return Err(failure);
        }
        self.read_strays(cluster);

        let other_machines = cluster.machines - 1;
        if cluster.links.len() < other_machines {
            return Ok(None);
        }
        // Stop listening, because rank 0 needs this port next.
        self.listeners.clear();
        let start = Start { attempt: cluster.own.attempt, job_id: random_id() };
        cluster.tell_all(&Message::Start(start.clone()));
        Ok(Some(start))
    }

    /// Reads from the connections that have not yet identified themselves. Passes each that has
    /// sent a `Hello` to `admit`. Closes those that have failed or sent any other message, and the
    /// oldest silent ones beyond [`MAX_STRAYS`].
    fn read_strays(&mut self, cluster: &mut Cluster) {
        for mut link in std::mem::take(&mut self.strays) {
            match link.receive() {
                Ok(None) => self.strays.push_back(link),
                Ok(Some(Message::Hello(hello))) => admit(cluster, hello, link),
                Ok(Some(_)) | Err(_) => {}
            }
        }
        let excess = self.strays.len().saturating_sub(MAX_STRAYS);
        self.strays.drain(..excess);
    }

    /// Accepts the waiting connections, which are unidentified until they send a `Hello`. Fails
    /// only if there are no descriptors left.
    fn accept(&mut self) -> io::Result<()> {
        for listener in &self.listeners {
            for accepted in listener.incoming().take(MAX_STRAYS) {
                match accepted.and_then(Link::new) {
                    Ok(link) => self.strays.push_back(link),
                    Err(error) if Errno::from_io_error(&error) == Some(Errno::MFILE) => {
                        return Err(error);
                    }
                    Err(_) => break,
                }
            }
        }
        Ok(())
    }
}

/// Counts a machine as arrived, or tells it why it is turned away.
fn admit(cluster: &mut Cluster, hello: Hello, mut link: Link) {
    if let Some(why) = why_refused(cluster, &hello) {
        let cause = format!("machine {} was turned away: {why}", hello.machine);
        link.send(&Message::Failed(Failure::fatal(cause)));
        return;
    }
    link.send(&Message::Welcome { host: cluster.own.host.clone() });
    // Machine 0 may have been started afresh, and then learns the attempt's number from the others.
    cluster.own.attempt = cluster.own.attempt.max(hello.attempt);
    cluster.links.insert(hello.machine, link);
    cluster.hosts.insert(hello.machine, hello.host);
}

fn why_refused(cluster: &Cluster, hello: &Hello) -> Option<String> {
    let Hello { machine, options, .. } = hello;
    if hello.job != cluster.own.job {
        let why = "it belongs to another job, or its command differs; give each job its own \
                   --master-port, and set one COMM_JOB_ID for machines whose commands differ on purpose";
        Some(why.to_owned())
    } else if *options != cluster.own.options || !(1..cluster.machines).contains(machine) {
        Some(format!("it has `{options}`, but machine 0 has `{}`", cluster.own.options))
    } else if cluster.links.contains_key(machine) {
        Some(format!("{} has that --node-rank already", cluster.name(*machine)))
    } else {
        None
    }
}

impl Guest {
    /// Reads machine 0's messages, and returns the attempt once machine 0 has started it. A
    /// connection error is not fatal, since the last attempt's rank 0 may still hold the port. The
    /// next poll connects again.
    fn poll(&mut self, cluster: &mut Cluster, waited: Duration) -> Result<Option<Start>, Failure> {
        loop {
            match self.next_message(cluster) {
                Ok(Some(Message::Start(start))) => return Ok(Some(start)),
                Ok(Some(Message::Failed(failure))) => return Err(failure),
                Ok(Some(Message::Welcome { host })) => {
                    self.welcomed = Some(waited);
                    cluster.hosts.insert(FIRST_MACHINE, host);
                }
                Ok(_) => return Ok(None),
                Err(error) => {
                    cluster.links.clear();
                    self.welcomed = None;
                    self.last_error = Some(error);
                    return Ok(None);
                }
            }
        }
    }

    /// Reads machine 0's next message. If there is no link yet, it connects and says hello instead.
    fn next_message(&mut self, cluster: &mut Cluster) -> io::Result<Option<Message>> {
        if let Some(link) = cluster.links.get_mut(&FIRST_MACHINE) {
            return link.receive();
        }
        let mut link = Link::new((self.connect)()?)?;
        link.send(&Message::Hello(cluster.own.clone()));
        cluster.links.insert(FIRST_MACHINE, link);
        self.last_error = None;
        Ok(None)
    }
}
