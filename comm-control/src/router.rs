//! Delivers a rank's frames to its groups, and keeps track of the ranks that have ended.
//!
//! Every member enters a group before any sends to it, so a frame for an unknown group is for one that
//! this rank has dropped. Whoever first learns that a rank has ended tells all that it is connected to.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::Instant;

use comm_core::base::peer_text;
use comm_core::wait::ExitReason;

use super::frame::{Frame, Header, Kind};
use super::group::{Exit, Group, text_payload};
use super::mesh::{Event, Mesh};

/// How many dropped groups a rank can still give its exit reason for. For older ones it is `dropped`.
const REMEMBERED_GROUPS: usize = 256;

/// Ranks are the job's.
pub struct Router {
    pub mesh: Mesh,
    pub groups: HashMap<u64, Group>,
    /// The ranks that have ended with no reason of their own.
    pub killed: BTreeSet<usize>,
    /// When this rank ended, if it has.
    pub ended_at: Option<Instant>,
    endings: HashMap<usize, ExitReason>,
    /// For ranks that cannot be dialed. They may yet turn out to have ended well, so this is not spread.
    refusals: HashMap<usize, ExitReason>,
    dropped: VecDeque<(u64, Exit)>,
}

impl Router {
    /// It is in the world from the start, since a peer may send as soon as the hub's thread has let it connect.
    pub fn new(mesh: Mesh) -> Self {
        let world = Group::new(super::WORLD, mesh.rank(), (0..mesh.addresses.len()).collect());
        let groups = HashMap::from([(super::WORLD, world)]);
        let (killed, ended_at, endings, refusals, dropped) = Default::default();
        Self { mesh, groups, killed, ended_at, endings, refusals, dropped }
    }

    /// Why `rank` has ended, if it has.
    pub fn ending(&self, rank: usize) -> Option<&ExitReason> {
        self.endings.get(&rank).or_else(|| self.refusals.get(&rank))
    }

    /// Does what can be done without waiting, and says whether there was anything.
    pub fn poll(&mut self) -> bool {
        let mut moved = self.mesh.poll();
        while let Some((rank, event)) = self.mesh.next_event() {
            moved = true;
            match event {
                Event::Frame(frame) => {
                    self.receive(rank, frame).unwrap_or_else(|| self.reject(rank))
                }
                Event::Malformed => self.reject(rank),
                Event::Closed => self.note_ending(rank, ExitReason::new(ExitReason::KILLED), true),
                Event::Refused(cause) => {
                    self.refusals.insert(rank, ExitReason::new(cause));
                    self.mesh.close(rank, false);
                }
                Event::Silent => self.note_silence(rank),
            }
        }
        moved
    }

    /// `None` means that the frame is malformed.
    fn receive(&mut self, from: usize, frame: Frame) -> Option<()> {
        let Header { kind, group: id, rank, count, code } = frame.header;
        match (kind, self.groups.get_mut(&id)) {
            // A rank that has been given up on may be alive, and takes the others for dead.
            (Kind::Ended, _) if self.killed.contains(&from) => {}
            (Kind::Ended, _) => {
                self.mesh.addresses.get(rank)?;
                let reason = ExitReason::from_code(code as u32, || peer_text(&frame.payload))?;
                self.note_ending(rank, reason, count != 0);
            }
            (_, Some(group)) => group.receive(&mut self.mesh, from, frame)?,
            (Kind::Query, None) => {
                // With no count to give, it must not seem to have missed a collective that it completed.
                let forgotten =
                    Exit { reason: ExitReason::dropped(), collectives: u64::MAX, is_direct: true };
                let remembered = self.dropped.iter().rev().find(|(dropped, _)| *dropped == id);
                let exit = remembered.map_or(&forgotten, |(_, exit)| exit);
                exit.send(&mut self.mesh, from, id, count as usize);
            }
            (_, None) => {}
        }
        Some(())
    }

    fn reject(&mut self, rank: usize) {
        let reason = "it sent a malformed frame: do all ranks run the same build?";
        self.note_ending(rank, ExitReason::new(reason), true);
        self.mesh.close(rank, true);
    }

    /// Gives up on `rank`, and on the others at its address.
    fn note_silence(&mut self, rank: usize) {
        let ip_of = |rank: usize| self.mesh.addresses[rank].ip();
        let (ip, own) = (ip_of(rank), ip_of(self.mesh.rank()));
        let is_silent = |&other: &usize| other == rank || (ip != own && ip_of(other) == ip);
        let silent: Vec<usize> = (0..self.mesh.addresses.len()).filter(is_silent).collect();
        for rank in silent {
            let reason = format!("its machine, at {ip}, does not answer");
            self.note_ending(rank, ExitReason::new(reason), true);
        }
    }

    fn note_ending(&mut self, rank: usize, reason: ExitReason, was_killed: bool) {
        if rank == self.mesh.rank() || self.endings.contains_key(&rank) {
            return;
        }
        self.mesh.close(rank, false);
        self.announce(rank, &reason, was_killed);
        // Peers close their connections to a rank that has ended.
        self.killed.extend((was_killed && self.ended_at.is_none()).then_some(rank));
        self.endings.insert(rank, reason);
    }

    fn announce(&mut self, rank: usize, reason: &ExitReason, was_killed: bool) {
        let (count, code) = (was_killed.into(), reason.code().into());
        let header = Header { kind: Kind::Ended, group: 0, rank, count, code };
        for peer in self.mesh.dialed() {
            self.mesh.send(peer, header, text_payload(&reason.reason));
        }
    }

    /// Leaves a group, and forgets all of it but how.
    pub fn drop_group(&mut self, id: u64) {
        let Some(mut group) = self.groups.remove(&id) else { return };
        group.leave(&mut self.mesh, &ExitReason::dropped());
        if self.dropped.len() == REMEMBERED_GROUPS {
            self.dropped.pop_front();
        }
        self.dropped.extend(group.exits.remove(&group.rank).map(|exit| (id, exit)));
    }

    /// This rank leaves all its groups, and sends nothing more.
    pub fn end(&mut self, reason: &ExitReason) {
        self.groups.values_mut().for_each(|group| group.leave(&mut self.mesh, reason));
        // How it left the world says more than that it has ended.
        let world = self.groups.get(&super::WORLD).and_then(|world| world.exits.get(&world.rank));
        let dropped = self.dropped.iter().find(|(id, _)| *id == super::WORLD).map(|(_, exit)| exit);
        let exit = world.or(dropped).filter(|exit| exit.reason != ExitReason::dropped());
        let reason = exit.map_or(reason, |exit| &exit.reason);
        let reason = ExitReason { aborts_work: false, ..reason.clone() };
        self.announce(self.mesh.rank(), &reason, false);
        self.mesh.stop();
        self.ended_at.get_or_insert_with(Instant::now);
    }
}
