//! What a rank knows of one group: the frames that have come, and what has become of the members.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use comm_core::base::peer_text;
use comm_core::wait::ExitReason;

use super::frame::{Frame, Header, Kind};
use super::mesh::Mesh;

/// The most that a rank sends of one [`Traffic`] before the receiver has consumed it, not counting heads.
/// It is more than the core sends unasked, so that a message which waits for its receive stops no other.
pub const WINDOW: u64 = 8 << 20;

/// A receiver returns credit in steps of at least this.
const CREDIT_STEP: u64 = WINDOW / 8;

/// A sender waits while its last frame is further than this from the front of the connection's queue.
/// So the queue stays short, and each group gets its turn.
const QUEUE_BYTES: u64 = 256 << 10;

/// The longest activity or exit reason that is sent.
const TEXT_BYTES: usize = 4 << 10;

/// The ranks that `rank` meets in a collective's agreement round. News spreads along the same edges.
pub fn neighbours(rank: usize, size: usize) -> Vec<usize> {
    let distances = (0..size.next_power_of_two().ilog2()).map(|step| size.div_ceil(2 << step));
    let ranks =
        distances.flat_map(|distance| [(rank + distance) % size, (rank + size - distance) % size]);
    ranks.collect::<BTreeSet<_>>().into_iter().collect()
}

/// `text` as a frame's payload.
pub fn text_payload(text: &str) -> [&[u8]; 2] {
    [&text.as_bytes()[..text.floor_char_boundary(TEXT_BYTES)], &[]]
}

#[derive(Clone, Copy, PartialEq)]
pub enum Traffic {
    Collectives,
    Messages,
}

/// One kind of traffic with one peer.
#[derive(Default)]
struct Channel {
    arrived: VecDeque<Frame>,
    /// The bytes consumed for which no credit has been returned yet.
    consumed: u64,
    /// The bytes sent for which none has come back.
    outstanding: u64,
    /// Where the last frame sent ends in the connection's stream.
    end: u64,
}

/// A member's answer to a query.
#[derive(Clone, Default)]
pub struct Status {
    /// Twice the collectives that it has completed, and one more while it is in one.
    pub collectives: u64,
    /// A rank that it waits for, if it is in a collective.
    pub awaited: usize,
    /// What it is stalled in, or empty.
    pub activity: String,
}

/// How a member has left.
#[derive(Clone)]
pub struct Exit {
    pub reason: ExitReason,
    /// As in [`Status`].
    pub collectives: u64,
    /// Whether it has told this rank itself, and so after all its frames.
    pub is_direct: bool,
}

impl Exit {
    /// The first count of collectives at which it is to blame. One that timed out in a collective was
    /// waiting for a rank that is more to blame for that one.
    pub fn blamed_from(&self) -> u64 {
        self.collectives.saturating_add(self.reason.timed_out.into())
    }

    /// Tells the job's rank `to` that this is how `rank` has left `group`.
    pub fn send(&self, mesh: &mut Mesh, to: usize, group: u64, rank: usize) {
        let (count, code) = (self.collectives, self.reason.code().into());
        let header = Header { kind: Kind::Left, group, rank, count, code };
        mesh.send(to, header, text_payload(&self.reason.reason));
    }
}

#[derive(Default)]
struct Member {
    channels: [Channel; 2],
    /// Whether this rank has queried it, and so will be told when it leaves.
    is_watched: bool,
    /// Whether it has queried this rank.
    is_watcher: bool,
    /// Its answer to the last query.
    status: Option<Status>,
}

/// Ranks count within the group, but for those in `members`.
pub struct Group {
    id: u64,
    pub rank: usize,
    /// Each member's rank in the job.
    pub members: Vec<usize>,
    pub status: Status,
    pub exits: BTreeMap<usize, Exit>,
    /// Only the members that this rank has dealt with.
    known: HashMap<usize, Member>,
    /// The members whose messages have arrived.
    senders: BTreeSet<usize>,
    /// Of the exits that the neighbours have been told, the least `blamed_from` and then hops.
    spread: Option<(u64, u8)>,
    has_spread_an_abort: bool,
}

impl Group {
    pub fn new(id: u64, rank: usize, members: Vec<usize>) -> Self {
        let (status, exits, known, senders, spread, has_spread_an_abort) = Default::default();
        Self { id, rank, members, status, exits, known, senders, spread, has_spread_an_abort }
    }

    fn member(&mut self, peer: usize) -> &mut Member {
        self.known.entry(peer).or_default()
    }

    fn channel(&mut self, peer: usize, traffic: Traffic) -> &mut Channel {
        &mut self.member(peer).channels[traffic as usize]
    }

    fn header(&self, kind: Kind, count: u64, code: u64) -> Header {
        Header { kind, group: self.id, rank: self.rank, count, code }
    }

    /// Asks for `peer`'s status, and forgets its last answer.
    pub fn query(&mut self, mesh: &mut Mesh, peer: usize) {
        let member = self.member(peer);
        (member.is_watched, member.status) = (true, None);
        mesh.send(self.members[peer], self.header(Kind::Query, peer as u64, 0), [&[], &[]]);
    }

    /// Makes sure that this rank is told when `peer` leaves.
    pub fn watch(&mut self, mesh: &mut Mesh, peer: usize) {
        if peer != self.rank && !self.member(peer).is_watched {
            self.query(mesh, peer);
        }
    }

    pub fn status_of(&self, peer: usize) -> Option<&Status> {
        self.known.get(&peer)?.status.as_ref()
    }

    /// Sends a frame, or returns false if there is no room yet. There never is for a rank that has ended.
    pub fn try_send(
        &mut self,
        mesh: &mut Mesh,
        peer: usize,
        traffic: Traffic,
        [head, body]: [&[u8]; 2],
    ) -> bool {
        self.watch(mesh, peer);
        let kind = if traffic == Traffic::Messages { Kind::Message } else { Kind::Collective };
        let (header, to) = (self.header(kind, head.len() as u64, 0), self.members[peer]);
        let channel = self.channel(peer, traffic);
        let outstanding = channel.outstanding + body.len() as u64;
        if outstanding > WINDOW || channel.end > mesh.written(to) + QUEUE_BYTES {
            return false;
        }
        let Some(end) = mesh.send(to, header, [head, body]) else { return false };
        (channel.outstanding, channel.end) = (outstanding, end);
        true
    }

    /// Whether the kernel has taken all that was sent.
    pub fn is_flushed(&mut self, mesh: &Mesh, peer: usize, traffic: Traffic) -> bool {
        self.channel(peer, traffic).end <= mesh.written(self.members[peer])
    }

    /// The first member from `start` on, and round again, whose messages have arrived.
    pub fn next_sender(&self, start: usize) -> Option<usize> {
        self.senders.range(start..).next().or(self.senders.first()).copied()
    }

    /// The next frame from `peer`, which must then be [consumed](Self::consume) or [put back](Self::put_back).
    pub fn take(&mut self, peer: usize, traffic: Traffic) -> Option<Frame> {
        let arrived = &mut self.known.get_mut(&peer)?.channels[traffic as usize].arrived;
        let frame = arrived.pop_front();
        if traffic == Traffic::Messages && arrived.is_empty() {
            self.senders.remove(&peer);
        }
        frame
    }

    pub fn put_back(&mut self, message: Frame) {
        self.senders.insert(message.header.rank);
        self.channel(message.header.rank, Traffic::Messages).arrived.push_front(message);
    }

    pub fn consume(&mut self, mesh: &mut Mesh, frame: &Frame, traffic: Traffic) {
        let channel = self.channel(frame.header.rank, traffic);
        channel.consumed += frame.parts().1.len() as u64;
        if channel.consumed >= CREDIT_STEP {
            let count = std::mem::take(&mut channel.consumed);
            let header = self.header(Kind::Credit, count, traffic as u64);
            mesh.send(self.members[frame.header.rank], header, [&[], &[]]);
        }
    }

    /// Takes in a frame from the job's rank `from`. `None` means that it is malformed.
    pub fn receive(&mut self, mesh: &mut Mesh, from: usize, frame: Frame) -> Option<()> {
        let Header { kind, rank, count, code, .. } = frame.header;
        let is_direct = *self.members.get(rank)? == from;
        let own_exit = self.exits.get(&self.rank);
        match kind {
            Kind::Left if rank == self.rank => {}
            Kind::Left => {
                let reason = ExitReason::from_code(code as u32, || peer_text(&frame.payload))?;
                self.note_exit(mesh, rank, Exit { reason, collectives: count, is_direct });
            }
            _ if !is_direct => return None,
            Kind::Ended => return None,
            Kind::Collective | Kind::Message if own_exit.is_some() => {}
            Kind::Collective => self.channel(rank, Traffic::Collectives).arrived.push_back(frame),
            Kind::Message => {
                self.senders.insert(rank);
                self.channel(rank, Traffic::Messages).arrived.push_back(frame);
            }
            Kind::Credit => {
                let channel = self.member(rank).channels.get_mut(code as usize)?;
                channel.outstanding = channel.outstanding.checked_sub(count)?;
            }
            Kind::Query => {
                let Status { collectives, awaited, activity } = &self.status;
                let header = self.header(Kind::Status, *collectives, *awaited as u64);
                match own_exit {
                    Some(exit) => exit.send(mesh, from, self.id, self.rank),
                    None => _ = mesh.send(from, header, text_payload(activity)),
                }
                self.member(rank).is_watcher = true;
            }
            Kind::Status => {
                let awaited =
                    Some(code as usize).filter(|&awaited| awaited < self.members.len())?;
                let activity = peer_text(&frame.payload);
                self.member(rank).status = Some(Status { collectives: count, awaited, activity });
            }
        }
        Some(())
    }

    /// This rank takes no further part. Its first reason holds, but a later one may add that it aborts work.
    pub fn leave(&mut self, mesh: &mut Mesh, reason: &ExitReason) {
        let exit =
            Exit { reason: reason.clone(), collectives: self.status.collectives, is_direct: true };
        if self
            .exits
            .get(&self.rank)
            .is_some_and(|old| old.reason.aborts_work || !reason.aborts_work)
        {
            return;
        }
        let exit = self.note_exit(mesh, self.rank, exit);
        for (&peer, _) in self.known.iter().filter(|(_, member)| member.is_watcher) {
            exit.send(mesh, self.members[peer], self.id, self.rank);
        }
    }

    /// Records an exit, and passes it on if it tells the neighbours more than the earlier ones. So when
    /// all the ranks leave, each sends O(log n) frames.
    fn note_exit(&mut self, mesh: &mut Mesh, rank: usize, new: Exit) -> Exit {
        let (is_direct, aborts_work) = (new.is_direct, new.reason.aborts_work);
        let exit = self.exits.entry(rank).or_insert(new);
        exit.is_direct |= is_direct;
        exit.reason.aborts_work |= aborts_work;
        let order = (exit.blamed_from(), exit.reason.hops);
        if self.spread.is_none_or(|spread| order < spread)
            || aborts_work && !self.has_spread_an_abort
        {
            self.spread = Some(self.spread.map_or(order, |spread| spread.min(order)));
            self.has_spread_an_abort |= aborts_work;
            let neighbours = neighbours(self.rank, self.members.len());
            for peer in neighbours.into_iter().filter(|&peer| peer != rank) {
                exit.send(mesh, self.members[peer], self.id, rank);
            }
        }
        exit.clone()
    }
}
