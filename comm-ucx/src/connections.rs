//! A worker's connections, which are made on first use.
//!
//! If the network is down, UCX gives up on a dial within seconds, and drops what was sent
//! meanwhile. A connection that is already open would survive such an outage. So a new connection
//! first carries only an empty greeting, and the peer is dialed again until it has received a
//! greeting. Only then is the connection open for data. If an open connection fails, it is broken
//! for good, since data may have been lost.

use std::collections::{BTreeMap, VecDeque};
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use crate::worker::{Endpoint, Failure, Operation, Until, Worker};

/// How long a rank keeps trying to connect to a peer. This is a little longer than the control link
/// waits for a silent machine.
const DIAL_LIMIT: Duration = Duration::from_secs(35);

/// The shortest pause between two dials. The pause grows to a quarter of the time since the first
/// dial.
const LEAST_PAUSE: Duration = Duration::from_millis(100);

/// The state of the connection to one peer.
enum Connection {
    /// The greeting, an empty message that tests the connection, is on its way.
    Greeting {
        endpoint: Endpoint,
        greeting: Operation,
        first_dialed: Instant,
    },
    /// A dial has failed, and the next is due at `until`.
    Pausing {
        until: Instant,
        first_dialed: Instant,
    },
    Open(Endpoint),
    Broken,
}

pub struct Connections {
    /// The address of each rank's worker.
    addresses: Vec<Vec<u8>>,
    greeting_tag: u64,
    by_peer: BTreeMap<usize, Connection>,
    /// The peers that are being dialed.
    dialing: Vec<usize>,
    /// The peers whose connections have broken and have not been reported, each with the reason.
    pub unreported: VecDeque<(usize, String)>,
}

impl Connections {
    pub fn new(addresses: Vec<Vec<u8>>, greeting_tag: u64) -> Self {
        Self {
            addresses,
            greeting_tag,
            by_peer: BTreeMap::new(),
            dialing: Vec::new(),
            unreported: VecDeque::new(),
        }
    }

    pub fn size(&self) -> usize {
        self.addresses.len()
    }

    /// Returns the connection to `peer` if it is open. The first call for a peer starts to dial it.
    pub fn open(&mut self, worker: &mut Worker, peer: usize) -> Option<&Endpoint> {
        if !self.by_peer.contains_key(&peer) {
            let connection = self.dial(worker, peer, Instant::now());
            self.by_peer.insert(peer, connection);
            self.dialing.push(peer);
        }
        match self.by_peer.get(&peer)? {
            Connection::Open(endpoint) => Some(endpoint),
            _ => None,
        }
    }

    /// Makes one attempt to connect to `peer`, and sends it the greeting: an empty message whose
    /// arrival shows that the connection works. `first_dialed` is the time of the first attempt.
    fn dial(&mut self, worker: &mut Worker, peer: usize, first_dialed: Instant) -> Connection {
        // SAFETY: the address came from the peer's worker, over the control link.
        let endpoint = match unsafe { worker.connect(&self.addresses[peer]) } {
            Ok(endpoint) => endpoint,
            Err(failure) => return self.after_failed_dial(worker, peer, failure, first_dialed),
        };
        let nothing = NonNull::from(&[][..]);
        // SAFETY: the message is empty, so there is no memory to keep alive.
        match unsafe { worker.send(&endpoint, self.greeting_tag, nothing, Until::Matched) } {
            Ok(Some(greeting)) => Connection::Greeting { endpoint, greeting, first_dialed },
            Ok(None) => Connection::Open(endpoint),
            Err(failure) => {
                worker.close(endpoint);
                self.after_failed_dial(worker, peer, failure, first_dialed)
            }
        }
    }

    /// Schedules the next attempt to connect to `peer`, or gives up if [`DIAL_LIMIT`] has passed.
    fn after_failed_dial(
        &mut self,
        worker: &Worker,
        peer: usize,
        failure: Failure,
        first_dialed: Instant,
    ) -> Connection {
        let elapsed = first_dialed.elapsed();
        if elapsed < DIAL_LIMIT {
            let until = Instant::now() + LEAST_PAUSE.max(elapsed / 4);
            return Connection::Pausing { until, first_dialed };
        }
        let why = format!("UCX cannot connect the two ranks: {}", worker.describe(failure));
        self.unreported.push_back((peer, why));
        Connection::Broken
    }

    /// Advances every connection that is being dialed. Returns the peers whose connections have
    /// opened since the last call.
    pub fn advance_dials(&mut self, worker: &mut Worker) -> Vec<usize> {
        let mut opened = Vec::new();
        for peer in std::mem::take(&mut self.dialing) {
            let Some(old_state) = self.by_peer.remove(&peer) else { continue };
            let new_state = self.advance_dial(worker, peer, old_state);
            match new_state {
                Connection::Greeting { .. } | Connection::Pausing { .. } => self.dialing.push(peer),
                Connection::Open(_) => opened.push(peer),
                Connection::Broken => {}
            }
            self.by_peer.insert(peer, new_state);
        }
        opened
    }

    /// Returns the next state of a connection that is being dialed. After a pause it dials again. A
    /// delivered greeting opens the connection, and a failed greeting counts as a failed dial.
    fn advance_dial(
        &mut self,
        worker: &mut Worker,
        peer: usize,
        connection: Connection,
    ) -> Connection {
        match connection {
            Connection::Pausing { until, first_dialed } if until <= Instant::now() => {
                self.dial(worker, peer, first_dialed)
            }
            Connection::Greeting { endpoint, greeting, first_dialed } => {
                let mut outcome = worker.outcome(&greeting);
                // UCX may report a failed dial on the endpoint before it ends the greeting.
                if outcome.is_none()
                    && let Some(failure) = endpoint.failure()
                {
                    outcome = Some(Err(failure));
                }
                match outcome {
                    None => Connection::Greeting { endpoint, greeting, first_dialed },
                    Some(Ok(())) => {
                        worker.free(greeting);
                        Connection::Open(endpoint)
                    }
                    Some(Err(failure)) => {
                        worker.close(endpoint);
                        worker.free(greeting);
                        self.after_failed_dial(worker, peer, failure, first_dialed)
                    }
                }
            }
            unchanged => unchanged,
        }
    }

    /// Breaks off the open connections on which UCX has reported a failure.
    pub fn find_failures(&mut self, worker: &mut Worker) {
        while let Some((peer, failure)) = self.first_failure() {
            self.fail(worker, peer, failure);
        }
    }

    /// Returns the first peer whose open connection has failed, and that failure.
    fn first_failure(&self) -> Option<(usize, Failure)> {
        for (&peer, connection) in &self.by_peer {
            if let Connection::Open(endpoint) = connection
                && let Some(failure) = endpoint.failure()
            {
                return Some((peer, failure));
            }
        }
        None
    }

    /// As [`break_off`](Self::break_off), for a failure that UCX has reported.
    pub fn fail(&mut self, worker: &mut Worker, peer: usize, failure: Failure) {
        let why = format!("the connection on UCX has failed: {}", worker.describe(failure));
        self.break_off(worker, peer, why);
    }

    /// Closes the connection to `peer` for good, and queues `why` in `unreported`. Does nothing if
    /// the connection is already broken.
    pub fn break_off(&mut self, worker: &mut Worker, peer: usize, why: String) {
        match self.by_peer.insert(peer, Connection::Broken) {
            Some(Connection::Broken) => return,
            Some(connection) => close(worker, connection),
            None => {}
        }
        self.unreported.push_back((peer, why));
    }

    /// Gives up on `peer`, unless its connection is open.
    pub fn stop_dialing(&mut self, worker: &mut Worker, peer: usize) {
        if !matches!(self.by_peer.get(&peer), Some(Connection::Open(_))) {
            self.break_off(worker, peer, "it has gone".to_owned());
        }
    }

    pub fn close_all(&mut self, worker: &mut Worker) {
        for connection in std::mem::take(&mut self.by_peer).into_values() {
            close(worker, connection);
        }
    }
}

fn close(worker: &mut Worker, connection: Connection) {
    match connection {
        Connection::Greeting { endpoint, greeting, .. } => {
            worker.close(endpoint);
            worker.free(greeting);
        }
        Connection::Open(endpoint) => worker.close(endpoint),
        Connection::Pausing { .. } | Connection::Broken => {}
    }
}
