//! A rank's connections, which are made on first use.
//!
//! Two ranks have one connection each way: a rank writes frames only where it has dialed, and dials back
//! whoever dials it. So two that dial at once have nothing to resolve. And a socket with data to send
//! never has any to read, which at an exit would make the kernel reset it and discard that data.
//!
//! No frame is written until the receiver has ended the handshake. So once a peer has ended, all that it
//! wrote has been read when its connection closes, or at once if there is none.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::Tuning;
use super::frame::{Decoder, Frame, Header, MAX_PAYLOAD_BYTES};
use super::handshake::{Acceptor, Dialer, Identity, Secret};
use super::socket::{Listener, Poller, Socket, Token};

/// With more connections that have yet to prove themselves, the oldest is dropped.
pub const MAX_STRANGERS: usize = 128;

/// How often to dial a rank that drops the handshake, as it does for a dialer that it takes for a stray.
const MAX_DIALS: u32 = 30;

/// How long a refusal is held back, for the news of why the rank has ended.
const REFUSAL_GRACE: Duration = Duration::from_millis(200);

pub enum Event {
    Frame(Frame),
    /// The rank's connection to this one has closed.
    Closed,
    Malformed,
    /// The rank cannot be dialed, for this reason, and has no connection to this one.
    Refused(String),
    /// The rank's machine does not answer.
    Silent,
}

enum Outgoing {
    /// To be dialed at the next tick. This rank may have lacked the means last time.
    Due(Option<Errno>),
    Proving(Socket, Box<Dialer>, Instant),
    Open(Socket),
    Failed(Errno, Instant),
    /// The peer has ended.
    Closed,
}

struct Peer {
    outgoing: Outgoing,
    dials: u32,
    /// Frames that the kernel has yet to take.
    queue: VecDeque<u8>,
    /// The bytes ever sent, and how many of them the kernel has taken.
    sent: u64,
    written: u64,
    /// The number of its connection to this rank, which may have closed since.
    incoming: Option<u64>,
}

/// An accepted connection that has yet to prove itself.
struct Stranger {
    socket: Socket,
    acceptor: Acceptor,
    since: Instant,
}

struct Incoming {
    socket: Socket,
    rank: usize,
    decoder: Decoder,
}

pub struct Mesh {
    pub addresses: Vec<SocketAddr>,
    pub poller: Poller,
    pub tuning: Tuning,
    identity: Identity,
    /// `None` once this rank has ended.
    listener: Option<Listener>,
    peers: HashMap<usize, Peer>,
    accepted: u64,
    strangers: BTreeMap<u64, Stranger>,
    incoming: HashMap<u64, Incoming>,
    buffer: Vec<u8>,
    events: VecDeque<(usize, Event)>,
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
            tuning,
            identity: Identity::new(rank, secret),
            listener: Some(listener),
            peers: HashMap::new(),
            accepted: 0,
            strangers: BTreeMap::new(),
            incoming: HashMap::new(),
            buffer: vec![0; MAX_PAYLOAD_BYTES],
            events: VecDeque::new(),
        }
    }

    pub fn rank(&self) -> usize {
        self.identity.rank
    }

    /// The ranks that this one has dialed, and that are not known to have ended.
    pub fn dialed(&self) -> Vec<usize> {
        let live = self.peers.iter().filter(|(_, peer)| !matches!(peer.outgoing, Outgoing::Closed));
        live.map(|(&rank, _)| rank).collect()
    }

    fn peer(&mut self, rank: usize) -> &mut Peer {
        self.peers.entry(rank).or_insert_with(|| {
            let (outgoing, queue) = (Outgoing::Due(None), VecDeque::new());
            Peer { outgoing, dials: 0, queue, sent: 0, written: 0, incoming: None }
        })
    }

    /// Dials `rank`, unless that has been done.
    pub fn open(&mut self, rank: usize) {
        if self.listener.is_some() && !self.peers.contains_key(&rank) {
            self.dial(rank);
        }
    }

    /// Queues a frame, and returns what [`written`](Self::written) will be once it has gone, or `None`
    /// if it never can.
    pub fn send(&mut self, rank: usize, header: Header, payload: [&[u8]; 2]) -> Option<u64> {
        self.open(rank);
        let peer = self.peers.get_mut(&rank).filter(|peer| !peer.is_unreachable());
        let peer = peer.filter(|_| self.listener.is_some())?;
        let was_empty = peer.queue.is_empty();
        for part in [&header.encode(payload[0].len() + payload[1].len()), payload[0], payload[1]] {
            peer.queue.extend(part);
            peer.sent += part.len() as u64;
        }
        let end = peer.sent;
        if was_empty && let Err(cause) = peer.flush() {
            self.fail(rank, cause);
        }
        Some(end)
    }

    /// How many bytes for `rank` the kernel has ever taken.
    pub fn written(&self, rank: usize) -> u64 {
        self.peers.get(&rank).map_or(0, |peer| peer.written)
    }

    pub fn is_flushed(&self) -> bool {
        self.peers.values().all(|peer| peer.queue.is_empty())
    }

    /// Whether frames from `rank` may be on their way.
    pub fn hears(&self, rank: usize) -> bool {
        let number = self.peers.get(&rank).and_then(|peer| peer.incoming);
        number.is_some_and(|number| self.incoming.contains_key(&number))
    }

    /// Whether `rank` has connected to this one, and has since been reached or has ended.
    pub fn has_joined(&self, rank: usize) -> bool {
        self.peers.get(&rank).is_some_and(|peer| {
            peer.incoming.is_some() && matches!(peer.outgoing, Outgoing::Open(_) | Outgoing::Closed)
        })
    }

    /// Why `rank` cannot be dialed, if that has been so for a while.
    pub fn refusal(&self, rank: usize) -> Option<String> {
        let Outgoing::Failed(cause, since) = self.peers.get(&rank)?.outgoing else { return None };
        let address = self.addresses[rank];
        (since.elapsed() >= REFUSAL_GRACE).then(|| match cause {
            Errno::ACCESS => format!("what listens at {address} is not part of this job"),
            _ => format!("it has ended, or cannot be reached at {address}: {cause}"),
        })
    }

    /// What follows "it is" for a rank that has not answered.
    pub fn not_answering(&self, rank: usize) -> String {
        let address = self.addresses[rank];
        match self.peers.get(&rank).map(|peer| &peer.outgoing) {
            Some(Outgoing::Due(Some(cause))) => {
                format!("out of reach, as no socket can be opened here: {cause}")
            }
            _ => format!("not answering at {address}"),
        }
    }

    /// `rank` has ended. What it has sent is still read, unless it `is_cut_off`.
    pub fn close(&mut self, rank: usize, is_cut_off: bool) {
        let peer = self.peer(rank);
        (peer.outgoing, peer.queue) = (Outgoing::Closed, VecDeque::new());
        if let Some(number) = peer.incoming.filter(|_| is_cut_off) {
            self.incoming.remove(&number);
        }
    }

    /// This rank has ended. Only what is queued is still sent.
    pub fn stop(&mut self) {
        self.listener = None;
        self.strangers.clear();
    }

    /// Closes every connection.
    pub fn disconnect(&mut self) {
        self.peers.clear();
        self.incoming.clear();
    }

    pub fn next_event(&mut self) -> Option<(usize, Event)> {
        self.events.pop_front()
    }

    /// Serves the sockets that are ready, and says whether there were any.
    pub fn poll(&mut self) -> bool {
        let ready = self.poller.ready();
        let serve = |token| match token {
            Token::Listener => self.accept(),
            Token::Dialed(rank) => {
                self.advance(rank).unwrap_or_else(|cause| self.fail(rank, cause))
            }
            Token::Accepted(number) if self.strangers.contains_key(&number) => self.admit(number),
            Token::Accepted(number) => self.read(number),
        };
        ready.map(serve).count() > 0
    }

    /// Does what is due with time.
    pub fn tick(&mut self) {
        let Tuning { silence, handshake, .. } = self.tuning;
        self.strangers.retain(|_, stranger| stranger.since.elapsed() < handshake);
        // The last try may have stopped early, or lacked a descriptor.
        self.accept();
        for rank in self.dialed() {
            match &self.peer(rank).outgoing {
                Outgoing::Due(_) => self.dial(rank),
                Outgoing::Proving(socket, _, since)
                    if since.elapsed() >= silence && !socket.is_connected() =>
                {
                    self.fail(rank, Errno::TIMEDOUT);
                }
                Outgoing::Failed(..) => {
                    let refusal = self.refusal(rank).filter(|_| !self.hears(rank));
                    self.events.extend(refusal.map(|cause| (rank, Event::Refused(cause))));
                }
                _ => {}
            }
        }
    }

    fn dial(&mut self, rank: usize) {
        self.peer(rank).outgoing =
            match self.poller.dial(self.addresses[rank], rank, self.tuning.silence) {
                Ok(socket) => Outgoing::Proving(socket, Box::new(Dialer::new()), Instant::now()),
                Err(
                    cause @ (Errno::MFILE
                    | Errno::NFILE
                    | Errno::NOBUFS
                    | Errno::NOMEM
                    | Errno::NOSPC),
                ) => Outgoing::Due(Some(cause)),
                Err(cause) => Outgoing::Failed(cause, Instant::now()),
            };
        self.peer(rank).discard_if_unreachable();
    }

    /// Goes on with the handshake of the connection to `rank`, and then with its queue.
    fn advance(&mut self, rank: usize) -> rustix::io::Result<()> {
        let Some(peer) = self.peers.get_mut(&rank) else { return Ok(()) };
        if let Outgoing::Proving(socket, dialer, _) = &mut peer.outgoing
            && dialer.advance(socket, &mut self.identity, rank)?
            && let Outgoing::Proving(socket, ..) =
                std::mem::replace(&mut peer.outgoing, Outgoing::Closed)
        {
            peer.outgoing = Outgoing::Open(socket);
        }
        match &peer.outgoing {
            Outgoing::Open(socket) if socket.read(&mut [0])? > 0 => Err(Errno::PROTO),
            _ => peer.flush(),
        }
    }

    /// The connection to `rank` has failed.
    fn fail(&mut self, rank: usize, cause: Errno) {
        let peer = self.peer(rank);
        peer.dials += 1;
        let was_dropped = matches!(
            (&peer.outgoing, cause),
            (Outgoing::Proving(..), Errno::PIPE | Errno::CONNRESET)
        );
        peer.outgoing = match was_dropped && peer.dials < MAX_DIALS {
            true => Outgoing::Due(None),
            false => Outgoing::Failed(cause, Instant::now()),
        };
        peer.discard_if_unreachable();
        if is_silence(cause) {
            self.events.push_back((rank, Event::Silent));
        }
    }

    /// It takes only so many at a time, so that a flood of connections holds up nothing else.
    fn accept(&mut self) {
        let Some(listener) = &self.listener else { return };
        for _ in 0..MAX_STRANGERS / 2 {
            self.accepted += 1;
            let Ok(socket) = listener.accept(self.accepted, self.tuning.silence) else { return };
            let Ok(acceptor) = Acceptor::begin(&socket, &mut self.identity) else { continue };
            self.strangers
                .insert(self.accepted, Stranger { socket, acceptor, since: Instant::now() });
            if self.strangers.len() > MAX_STRANGERS {
                self.strangers.pop_first();
            }
        }
    }

    /// Goes on with a stranger's handshake.
    fn admit(&mut self, number: u64) {
        let Some(mut stranger) = self.strangers.remove(&number) else { return };
        let is_new =
            |peer: &Peer| peer.incoming.is_none() && !matches!(peer.outgoing, Outgoing::Closed);
        let is_expected =
            |rank| rank < self.addresses.len() && self.peers.get(&rank).is_none_or(is_new);
        match stranger.acceptor.advance(&stranger.socket, &self.identity, is_expected) {
            Ok(None) => _ = self.strangers.insert(number, stranger),
            Ok(Some(rank)) => {
                let (socket, decoder) = (stranger.socket, Decoder::default());
                self.incoming.insert(number, Incoming { socket, rank, decoder });
                self.open(rank);
                self.peer(rank).incoming = Some(number);
            }
            Err(_) => {}
        }
    }

    fn read(&mut self, number: u64) {
        let Some(Incoming { socket, rank, decoder }) = self.incoming.get_mut(&number) else {
            return;
        };
        let outcome = socket.read(&mut self.buffer);
        let deliver = |frame| self.events.push_back((*rank, Event::Frame(frame)));
        let ending = match outcome {
            Ok(len) if decoder.feed(&self.buffer[..len], deliver) => return,
            Ok(_) => Event::Malformed,
            Err(cause) if is_silence(cause) => Event::Silent,
            Err(_) => Event::Closed,
        };
        self.events.push_back((*rank, ending));
        self.incoming.remove(&number);
    }
}

/// Whether TCP has given up on the other machine.
fn is_silence(cause: Errno) -> bool {
    matches!(cause, Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::HOSTDOWN | Errno::NETUNREACH)
}

impl Peer {
    fn is_unreachable(&self) -> bool {
        matches!(self.outgoing, Outgoing::Failed(..) | Outgoing::Closed)
    }

    fn discard_if_unreachable(&mut self) {
        if self.is_unreachable() {
            self.queue = VecDeque::new();
        }
    }

    /// Writes until the queue is empty, or the kernel takes no more.
    fn flush(&mut self) -> rustix::io::Result<()> {
        let Outgoing::Open(socket) = &self.outgoing else { return Ok(()) };
        while !self.queue.is_empty() {
            let len = socket.write(self.queue.as_slices().0)?;
            if len == 0 {
                break;
            }
            self.queue.drain(..len);
            self.written += len as u64;
        }
        Ok(())
    }
}
