//! How ranks on different machines learn that a peer has left, or what it is doing instead.
//!
//! Nothing is sent until a wait stalls. Then the rank asks the peers that it needs, which answer from
//! their own waits, their watchdog or their wind-down, and write once more when they leave. An answer
//! counts what its sender has completed, so a peer that has left is lost only if it owes something.

use std::collections::{HashMap, HashSet};
use std::ffi::c_int;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use comm_core::base::lock;
use comm_core::wait::ExitReason;
use comm_core::{Error, Result};

use super::ffi::{Address, Comm, Parcel};
use super::note::{Counts, NOTE_BYTES, Note, Status};

/// The tag of notes. A group has [`TAGS`] more, which each rank picks for itself and gives its peers.
const NOTE_TAG: c_int = 0;
const TAGS: c_int = 3;

/// This rank's counts in one group. They are read for an exit reason only after the roster's lock has
/// ordered them, and otherwise only to word an error, so they need no ordering of their own.
pub(super) struct Ledger {
    pub collectives: AtomicU64,
    /// By peer: sent, then received.
    pub messages: Vec<[AtomicU64; 2]>,
}

impl Ledger {
    pub fn counts(&self, peer: usize) -> Counts {
        let messages = |which: usize| self.messages.get(peer).map_or(0, |m| m[which].load(Relaxed));
        Counts {
            collectives: self.collectives.load(Relaxed),
            sent: messages(0),
            received: messages(1),
        }
    }
}

struct Group {
    ledger: Arc<Ledger>,
    exit_reason: Option<ExitReason>,
    /// Who has asked, and is told when this rank leaves: their MPI rank, tag and rank in the group.
    askers: HashSet<(usize, c_int, usize)>,
    /// By MPI rank.
    heard: HashMap<usize, Status>,
}

/// How many groups that this rank has left are remembered, for peers that are still finishing.
const REMEMBERED: usize = 256;

#[derive(Default)]
struct State {
    groups: HashMap<c_int, Group>,
    left: std::collections::VecDeque<c_int>,
    last_tag: c_int,
    activity: String,
    sending: Vec<Parcel>,
    receiving: Vec<(usize, Parcel)>,
}

/// A private MPI communicator, and the groups that share it.
pub(super) struct Roster {
    pub comm: Comm,
    tag_limit: c_int,
    state: Mutex<State>,
}

impl Roster {
    pub fn new(comm: Comm) -> Result<Self> {
        Ok(Self { comm, tag_limit: Comm::last_tag()?, state: Mutex::default() })
    }

    /// Enters a group of `size`, and returns the first of this rank's tags in it.
    pub fn enter(&self, size: usize) -> Result<(c_int, Arc<Ledger>)> {
        let mut state = lock(&self.state);
        if state.last_tag > self.tag_limit - TAGS {
            let most = self.tag_limit / TAGS;
            return Err(Error::backend(format!("this MPI has tags for only {most} communicators")));
        }
        let tag = state.last_tag + 1;
        state.last_tag += TAGS;
        let messages = (0..size).map(|_| Default::default()).collect();
        let ledger = Arc::new(Ledger { collectives: AtomicU64::new(0), messages });
        let (askers, heard) = Default::default();
        state
            .groups
            .insert(tag, Group { ledger: ledger.clone(), exit_reason: None, askers, heard });
        Ok((tag, ledger))
    }

    /// Leaves a group, and tells those that have asked.
    pub fn leave(&self, tag: c_int, exit_reason: &ExitReason) {
        let mut state = lock(&self.state);
        let Some(group) = state.groups.get_mut(&tag).filter(|group| group.exit_reason.is_none())
        else {
            return;
        };
        group.exit_reason = Some(exit_reason.clone());
        for (rank, to_tag, asker) in std::mem::take(&mut group.askers) {
            _ = self.write(&mut state, false, (tag, Address { rank, tag: to_tag }), asker, asker);
        }
        state.left.push_back(tag);
        if state.left.len() > REMEMBERED
            && let Some(oldest) = state.left.pop_front()
        {
            state.groups.remove(&oldest);
            (oldest..oldest + TAGS).for_each(|tag| self.comm.discard(Some(tag)));
        }
    }

    /// Forgets every message that was never received, once all ranks have left.
    pub fn sweep(&self) {
        let _no_note_is_read = lock(&self.state);
        self.comm.discard(None);
    }

    pub fn report(&self, activity: &str) {
        activity.clone_into(&mut lock(&self.state).activity);
    }

    /// Asks a group's `peer`, at `address`, for news. What was heard before is forgotten, unless final.
    pub fn ask(&self, (tag, rank): (c_int, usize), peer: usize, address: Address) -> Result<()> {
        let mut state = lock(&self.state);
        if let Some(group) = state.groups.get_mut(&tag) {
            group
                .heard
                .retain(|&from, status| from != address.rank || status.exit_reason.is_some());
        }
        self.write(&mut state, true, (tag, address), rank, peer)
    }

    /// The latest from the peer with this MPI rank.
    pub fn heard(&self, tag: c_int, rank: usize) -> Option<Status> {
        lock(&self.state).groups.get(&tag)?.heard.get(&rank).cloned()
    }

    fn write(
        &self,
        state: &mut State,
        asks: bool,
        (from_tag, to): (c_int, Address),
        asker: usize,
        peer: usize,
    ) -> Result<()> {
        let (counts, exit_reason) = match state.groups.get(&from_tag) {
            Some(group) => (group.ledger.counts(peer), group.exit_reason.clone()),
            None => {
                (Counts::default(), Some(ExitReason::new("it dropped this communicator long ago")))
            }
        };
        let status = Status { counts, exit_reason, activity: state.activity.clone() };
        let mut parcel =
            Parcel::new(Note { asks, to_tag: to.tag, from_tag, asker, status }.encode());
        parcel.send(self.comm, 0..NOTE_BYTES, Address { rank: to.rank, tag: NOTE_TAG })?;
        if !parcel.test()? {
            state.sending.push(parcel);
        }
        Ok(())
    }

    /// Reads the notes that have come, and answers those that ask.
    pub fn serve(&self) -> Result<()> {
        let mut state = lock(&self.state);
        // A probe looks before it makes progress, so it takes two to find what has just come.
        let probe = || {
            self.comm.probe(NOTE_TAG)?.map_or_else(|| self.comm.probe(NOTE_TAG), |r| Ok(Some(r)))
        };
        while let Some(rank) = probe()? {
            let mut parcel = Parcel::new(vec![0; NOTE_BYTES]);
            parcel.recv(self.comm, 0, Address { rank, tag: NOTE_TAG })?;
            state.receiving.push((rank, parcel));
        }
        for (rank, mut parcel) in std::mem::take(&mut state.receiving) {
            if !parcel.test()? {
                state.receiving.push((rank, parcel));
            } else if let Some(note) = Note::decode(parcel.bytes()) {
                self.read(&mut state, rank, note)?;
            }
        }
        state.sending.retain_mut(|parcel| matches!(parcel.test(), Ok(false)));
        Ok(())
    }

    fn read(&self, state: &mut State, rank: usize, note: Note) -> Result<()> {
        let Note { asks, to_tag, from_tag, asker, status } = note;
        if let Some(group) = state.groups.get_mut(&to_tag) {
            if group.heard.get(&rank).is_none_or(|known| known.exit_reason.is_none()) {
                group.heard.insert(rank, status);
            }
            if asks {
                group.askers.insert((rank, from_tag, asker));
            }
        }
        match asks {
            true => {
                self.write(state, false, (to_tag, Address { rank, tag: from_tag }), asker, asker)
            }
            false => Ok(()),
        }
    }
}
