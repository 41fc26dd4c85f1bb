//! A rank's connections, which are made on first use.
//!
//! Two ranks have one connection in each direction. A rank writes packets only to a connection that
//! it has dialed, and it dials back any rank that dials it. This has two benefits. Two ranks that
//! dial at the same time have no conflict to resolve. And a socket that sends data never has unread
//! data, which at an exit would make the kernel reset the connection and discard what was sent.
//!
//! No packet is written until the receiver has completed the handshake. So when a peer has ended,
//! all its packets have been read once its connection closes. If it has no connection to this rank,
//! it has sent none.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use comm_engine::Event;
use rustix::io::Errno;

use super::frame::{Decoder, prefix};
use super::handshake::{Acceptor, Credentials, Dialer, Secret};
use super::socket::{Listener, Poller, Socket, Token};

/// The thresholds that tests lower.
#[derive(Clone, Copy)]
pub struct Tuning {
    /// How long another machine may fail to answer at the level of TCP. A stopped process does not
    /// count, since its kernel still answers.
    pub silence: Duration,
    /// How long an accepted connection has to complete its handshake.
    pub handshake: Duration,
}

/// The limit on accepted connections whose handshakes are unfinished. Beyond this limit, the oldest
/// such connection is dropped.
pub const MAX_STRANGERS: usize = 128;

/// How many times to dial a rank that drops the connection during the handshake. A rank does that
/// when too many handshakes are under way, or when one takes too long.
const MAX_DIALS: u32 = 30;

/// `try_send` refuses packets for a peer while at least this many bytes are queued for that peer.
const QUEUE_BYTES: usize = 256 << 10;

/// When the connection to a peer fails, the connection from that peer gets this long to deliver its
/// last packets.
const LAST_PACKETS: Duration = Duration::from_millis(300);

const READ_BYTES: usize = 256 << 10;

/// The state of this rank's connection to a peer.
enum Outgoing {
    /// The peer will be dialed at the next tick. Holds the error of the last attempt, if that error
    /// is worth showing in a timeout's message.
    Due(Option<Errno>),
    /// The handshake is under way.
    Proving(Socket, Box<Dialer>),
    Open(Socket),
    /// The connection has failed for this cause, and the peer has not yet been reported as closed.
    Failed(Errno),
    /// The peer has been reported as closed, for this reason if one is known.
    Closed(Option<String>),
}

struct Peer {
    outgoing: Outgoing,
    first_dialed: Instant,
    /// How many times the peer has dropped this rank's connection during the handshake.
    dropped_dials: u32,
    /// Bytes that the kernel has yet to take.
    queue: VecDeque<u8>,
    /// The key in `Mesh::incoming` of the peer's connection to this rank. It stays set after that
    /// connection has closed.
    incoming: Option<u64>,
    /// When the peer last sent bytes, or when the connection to it failed, whichever is later.
    /// `LAST_PACKETS` counts from this time.
    last_change: Instant,
}

/// An accepted connection whose handshake is unfinished, so that its rank is not known yet.
struct Stranger {
    socket: Socket,
    acceptor: Acceptor,
    since: Instant,
}

/// An accepted connection that has completed its handshake. It carries the packets from `rank`.
struct Incoming {
    socket: Socket,
    rank: usize,
    decoder: Decoder,
}

/// All of one rank's sockets.
pub struct Mesh {
    pub addresses: Vec<SocketAddr>,
    pub poller: Poller,
    pub identity: Credentials,
    pub events: VecDeque<Event>,
    tuning: Tuning,
    /// `None` once the mesh has been shut.
    listener: Option<Listener>,
    peers: HashMap<usize, Peer>,
    /// A counter that gives each accepted connection a unique number. That number is the
    /// connection's key in `strangers`, and later in `incoming`.
    accepted: u64,
    strangers: BTreeMap<u64, Stranger>,
    incoming: HashMap<u64, Incoming>,
    buffer: Vec<u8>,
}

impl Mesh {
    pub fn new(
        listener: Listener,
        rank: usize,
        addresses: Vec<SocketAddr>,
        secret: Secret,
        tuning: Tuning,
    ) -> Self {
        Self {
            addresses,
            poller: listener.poller().clone(),
            identity: Credentials::new(rank, secret),
            events: VecDeque::new(),
            tuning,
            listener: Some(listener),
            peers: HashMap::new(),
            accepted: 0,
            strangers: BTreeMap::new(),
            incoming: HashMap::new(),
            buffer: vec![0; READ_BYTES],
        }
    }

    fn peer(&mut self, rank: usize) -> &mut Peer {
        self.peers.entry(rank).or_insert_with(|| Peer {
            outgoing: Outgoing::Due(None),
            first_dialed: Instant::now(),
            dropped_dials: 0,
            queue: VecDeque::new(),
            incoming: None,
            last_change: Instant::now(),
        })
    }

    #[cfg(test)]
    pub fn dialed(&self) -> Vec<usize> {
        std::collections::BTreeSet::from_iter(self.peers.keys().copied()).into_iter().collect()
    }

    /// Dials `rank`, unless that has been done.
    fn open(&mut self, rank: usize) {
        if !self.peers.contains_key(&rank) {
            self.dial(rank);
        }
    }

    /// Queues a packet for `rank`, which is dialed first if necessary. Returns false if the queue
    /// is full. If `rank` is gone or the mesh is shut, it drops the packet and returns true.
    pub fn try_send(&mut self, rank: usize, packet: &[u8]) -> bool {
        if self.is_shut() {
            return true;
        }
        self.open(rank);
        let peer = self.peer(rank);
        if matches!(peer.outgoing, Outgoing::Failed(_) | Outgoing::Closed(_)) {
            return true;
        } else if peer.queue.len() >= QUEUE_BYTES {
            return false;
        }
        let was_empty = peer.queue.is_empty();
        peer.queue.extend(prefix(packet));
        peer.queue.extend(packet);
        // Write now only if the queue was empty. Otherwise the socket is full or not open yet, and
        // `poll` writes the whole queue once the socket is ready.
        if was_empty && let Err(cause) = peer.flush() {
            self.fail(rank, cause);
        }
        true
    }

    /// Returns true if the kernel has taken all that was sent to `rank`. After the connection has
    /// failed, it returns false until `rank` has been reported as closed.
    pub fn is_flushed(&self, rank: usize) -> bool {
        let Some(peer) = self.peers.get(&rank) else { return true };
        peer.queue.is_empty() && !matches!(peer.outgoing, Outgoing::Failed(_))
    }

    /// Describes where `rank` listens and, if the last dial failed, why.
    pub fn describe(&self, rank: usize) -> String {
        let address = self.addresses[rank];
        match self.peers.get(&rank).map(|peer| &peer.outgoing) {
            Some(Outgoing::Due(Some(cause))) => {
                format!("{address}, which cannot be dialed: {cause}")
            }
            _ => address.to_string(),
        }
    }

    pub fn why_closed(&self, rank: usize) -> Option<String> {
        match &self.peers.get(&rank)?.outgoing {
            Outgoing::Closed(why) => why.clone(),
            _ => None,
        }
    }

    /// Closes every socket.
    pub fn shut(&mut self) {
        self.listener = None;
        self.strangers.clear();
        self.peers.clear();
        self.incoming.clear();
    }

    pub fn is_shut(&self) -> bool {
        self.listener.is_none()
    }

    /// Serves the sockets that are ready, and says whether there were any.
    pub fn poll(&mut self) -> bool {
        let mut any_was_ready = false;
        for token in self.poller.ready() {
            any_was_ready = true;
            match token {
                Token::Listener => self.accept(),
                Token::Dialed(rank) => {
                    if let Err(cause) = self.advance(rank) {
                        self.fail(rank, cause);
                    }
                }
                Token::Accepted(number) if self.strangers.contains_key(&number) => {
                    self.admit(number);
                }
                Token::Accepted(number) => self.read(number),
            }
        }
        any_was_ready
    }

    /// Does the work that depends on time: it drops accepted connections whose handshakes are slow,
    /// dials again, and reports failed connections.
    pub fn tick(&mut self) {
        let Tuning { silence, handshake } = self.tuning;
        self.strangers.retain(|_, stranger| stranger.since.elapsed() < handshake);
        // An earlier `accept` may have stopped at its limit, or for lack of a descriptor.
        self.accept();
        for rank in self.peers.keys().copied().collect::<Vec<_>>() {
            let peer = self.peer(rank);
            match &peer.outgoing {
                Outgoing::Due(_) => self.dial(rank),
                Outgoing::Proving(socket, _)
                    if peer.first_dialed.elapsed() >= silence && !socket.is_connected() =>
                {
                    self.fail(rank, Errno::TIMEDOUT);
                }
                &Outgoing::Failed(cause) if peer.last_change.elapsed() >= LAST_PACKETS => {
                    self.close(rank, Some(self.why_unreachable(rank, cause)));
                }
                _ => {}
            }
        }
    }

    /// Makes one attempt to connect to `rank`. If the process is short of descriptors or memory,
    /// the next tick tries again.
    fn dial(&mut self, rank: usize) {
        match self.poller.dial(self.addresses[rank], rank, self.tuning.silence) {
            Ok(socket) => self.peer(rank).outgoing = Outgoing::Proving(socket, Box::default()),
            Err(cause) if is_shortage(cause) => {
                self.peer(rank).outgoing = Outgoing::Due(Some(cause))
            }
            Err(cause) => self.fail(rank, cause),
        }
    }

    /// Continues the handshake of the connection to `rank`, and then writes its queue.
    fn advance(&mut self, rank: usize) -> rustix::io::Result<()> {
        let Some(peer) = self.peers.get_mut(&rank) else { return Ok(()) };
        let handshake_is_done = match &mut peer.outgoing {
            Outgoing::Proving(socket, dialer) => {
                dialer.advance(socket, &mut self.identity, rank)?
            }
            _ => false,
        };
        // The placeholder `Due` only lets the socket move from one state to the next.
        if handshake_is_done
            && let Outgoing::Proving(socket, _) =
                std::mem::replace(&mut peer.outgoing, Outgoing::Due(None))
        {
            peer.outgoing = Outgoing::Open(socket);
        }
        // A peer never writes to this connection. Reading only shows whether it has closed.
        if let Outgoing::Open(socket) = &peer.outgoing
            && socket.read(&mut [0])? > 0
        {
            return Err(Errno::PROTO);
        }
        peer.flush()
    }

    /// Handles a failure of the connection to `rank`, or of an attempt to make one.
    ///
    /// If the peer's machine does not answer, this rank dials again until `silence` has passed, and
    /// then gives up on that machine. If the peer has dropped the connection during the handshake,
    /// this rank dials again, up to `MAX_DIALS` times. Any other failure is final, and `tick`
    /// reports it once the peer's last packets have had time to arrive.
    fn fail(&mut self, rank: usize, cause: Errno) {
        let silence = self.tuning.silence;
        let peer = self.peer(rank);
        let was_open = matches!(peer.outgoing, Outgoing::Open(_));
        if is_silence(cause) {
            // On a network that is down, a dial fails within seconds, while an open connection
            // lasts for the whole `silence`. So dials are repeated until that time has passed.
            if was_open || peer.first_dialed.elapsed() >= silence {
                self.close_machine_of(rank);
            } else {
                peer.outgoing = Outgoing::Due(Some(cause));
            }
            return;
        }
        let was_dropped = !was_open && matches!(cause, Errno::PIPE | Errno::CONNRESET);
        if was_dropped && peer.dropped_dials < MAX_DIALS {
            peer.dropped_dials += 1;
            peer.outgoing = Outgoing::Due(None);
        } else {
            peer.outgoing = Outgoing::Failed(cause);
            peer.queue = VecDeque::new();
            peer.last_change = Instant::now();
        }
    }

    fn why_unreachable(&self, rank: usize, cause: Errno) -> String {
        let address = self.addresses[rank];
        match cause {
            Errno::ACCESS => format!("what listens at {address} is not part of this job"),
            _ => format!("it has ended, or cannot be reached at {address}: {cause}"),
        }
    }

    /// Gives up on `rank`: closes the connections in both directions, and queues an
    /// `Event::Closed`. Does nothing if `rank` is already closed.
    fn close(&mut self, rank: usize, why: Option<String>) {
        let peer = self.peer(rank);
        if matches!(peer.outgoing, Outgoing::Closed(_)) {
            return;
        }
        peer.outgoing = Outgoing::Closed(why);
        peer.queue = VecDeque::new();
        if let Some(number) = peer.incoming {
            self.incoming.remove(&number);
        }
        self.events.push_back(Event::Closed { peer: rank });
    }

    /// Gives up on `rank`, whose machine does not answer, and on all other ranks with its IP
    /// address.
    fn close_machine_of(&mut self, rank: usize) {
        let ip = self.addresses[rank].ip();
        // If that address is this rank's own, the machine is up, and only `rank` is given up.
        let is_elsewhere = ip != self.addresses[self.identity.rank].ip();
        for other in 0..self.addresses.len() {
            if other == rank || (is_elsewhere && self.addresses[other].ip() == ip) {
                self.close(other, Some(format!("its machine, at {ip}, does not answer")));
            }
        }
    }

    /// Accepts the connections that are waiting. It takes only a limited number at a time, so that
    /// a flood of them cannot hold up other work.
    fn accept(&mut self) {
        let Some(listener) = &self.listener else { return };
        for _ in 0..MAX_STRANGERS / 2 {
            self.accepted += 1;
            // An error usually means that no connection is waiting. Whatever the cause, the next
            // `tick` tries again.
            let Ok(socket) = listener.accept(self.accepted, self.tuning.silence) else { return };
            let Ok(acceptor) = Acceptor::begin(&socket, &mut self.identity) else { continue };
            self.strangers
                .insert(self.accepted, Stranger { socket, acceptor, since: Instant::now() });
            if self.strangers.len() > MAX_STRANGERS {
                self.strangers.pop_first();
            }
        }
    }

    /// Continues the handshake of the accepted connection `number`. Once the handshake succeeds,
    /// the connection becomes the dialer's incoming connection, and this rank dials back.
    fn admit(&mut self, number: u64) {
        let Some(mut stranger) = self.strangers.remove(&number) else { return };
        // Each other rank may connect once, unless it has already been given up.
        let is_new =
            |peer: &Peer| peer.incoming.is_none() && !matches!(peer.outgoing, Outgoing::Closed(_));
        let is_expected = |rank| {
            rank < self.addresses.len()
                && rank != self.identity.rank
                && self.peers.get(&rank).is_none_or(is_new)
        };
        match stranger.acceptor.advance(&stranger.socket, &self.identity, is_expected) {
            Ok(None) => {
                self.strangers.insert(number, stranger);
            }
            Ok(Some(rank)) => {
                let incoming =
                    Incoming { socket: stranger.socket, rank, decoder: Decoder::default() };
                self.incoming.insert(number, incoming);
                self.open(rank);
                self.peer(rank).incoming = Some(number);
            }
            // The handshake has failed. Dropping `stranger` closes its connection.
            Err(_) => {}
        }
    }

    /// Reads from the accepted connection `number`, and queues the packets that are complete.
    fn read(&mut self, number: u64) {
        let Some(incoming) = self.incoming.get_mut(&number) else { return };
        let rank = incoming.rank;
        match incoming.socket.read(&mut self.buffer) {
            Ok(len) => {
                let deliver = |bytes| self.events.push_back(Event::Packet { peer: rank, bytes });
                let is_well_formed = incoming.decoder.feed(&self.buffer[..len], deliver);
                if is_well_formed {
                    self.peer(rank).last_change = Instant::now();
                } else {
                    let why = "it sent a malformed frame: do all ranks run the same build?";
                    self.close(rank, Some(why.to_owned()));
                }
            }
            // `PIPE` is how `Socket::read` reports the normal end of the stream.
            Err(Errno::PIPE) => self.close(rank, None),
            Err(cause) if is_silence(cause) => self.close_machine_of(rank),
            Err(cause) => self.close(rank, Some(format!("its connection has failed: {cause}"))),
        }
    }
}

/// Whether TCP has given up on the other machine.
fn is_silence(cause: Errno) -> bool {
    matches!(
        cause,
        Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::HOSTDOWN | Errno::NETUNREACH | Errno::NETDOWN
    )
}

/// Whether this process lacks the means to open a socket, for now.
fn is_shortage(cause: Errno) -> bool {
    matches!(cause, Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM | Errno::NOSPC)
}

impl Peer {
    /// Writes until the queue is empty, or the kernel takes no more.
    fn flush(&mut self) -> rustix::io::Result<()> {
        let Outgoing::Open(socket) = &self.outgoing else { return Ok(()) };
        while !self.queue.is_empty() {
            let (front, _) = self.queue.as_slices();
            let len = socket.write(front)?;
            if len == 0 {
                break;
            }
            self.queue.drain(..len);
        }
        Ok(())
    }
}
