//! A seeded network in memory, which delays packets, fills up, and loses ranks at any point.
//!
//! The seed decides the network's habits and its fault. The threads that use it are still scheduled by
//! the operating system, so two runs of one seed may interleave differently.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::{Duration, Instant};

use comm_api::transport::{Event, Transport};
use comm_core::base::lock;

use crate::soak::Dice;

/// How a network treats packets.
#[derive(Clone, Copy, Debug)]
pub struct Habits {
    /// How many packets may be on their way from one rank to another.
    pub capacity: usize,
    /// Of 100 looks that would find a packet, this many find nothing.
    pub hesitation: usize,
    /// The longest time that a packet takes. Only a network with none wakes its ranks.
    pub delay: Duration,
}

impl Habits {
    /// A network that holds nothing back.
    pub const PROMPT: Self = Self { capacity: 64, hesitation: 0, delay: Duration::ZERO };
}

/// What befalls a rank.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mishap {
    /// It dies. Some of what it has sent is lost, and its connections close.
    Kill,
    /// It neither sends nor receives any more, and its connections stay open.
    Stop,
    /// From now on, some of its packets are changed on their way.
    Garble,
}

/// A mishap, and when it comes.
#[derive(Clone, Copy, Debug)]
pub struct Plot {
    /// What happens.
    pub mishap: Mishap,
    /// To whom.
    pub victim: usize,
    /// How many packets the victim sends before.
    pub after: usize,
}

struct Letter {
    event: Event,
    due: Instant,
}

#[derive(Default)]
struct Inbox {
    /// By sender. No queue is empty.
    queues: BTreeMap<usize, VecDeque<Letter>>,
    /// The ranks that it has sent to or been sent anything by.
    contacts: BTreeSet<usize>,
    /// The ranks that it has been told, or will be told, have gone.
    mourned: BTreeSet<usize>,
    waker: Option<Waker>,
    is_closed: bool,
}

/// The network between some ranks.
pub struct Network {
    habits: Habits,
    plot: Option<Plot>,
    inboxes: Vec<Mutex<Inbox>>,
    has_struck: Mutex<bool>,
}

impl Network {
    /// A network for `size` ranks.
    pub fn new(size: usize, habits: Habits, plot: Option<Plot>) -> Arc<Self> {
        let inboxes = (0..size).map(|_| Mutex::default()).collect();
        Arc::new(Self { habits, plot, inboxes, has_struck: Mutex::new(false) })
    }

    /// The transport of `rank`.
    pub fn port(self: &Arc<Self>, rank: usize, seed: u64) -> Port {
        Port { network: self.clone(), rank, dice: Dice::new(seed ^ rank as u64), sent: 0 }
    }

    /// Whether the plot's mishap has happened.
    pub fn has_struck(&self) -> bool {
        *lock(&self.has_struck)
    }

    /// The most peers that any one rank has exchanged packets with.
    pub fn most_contacts(&self) -> usize {
        self.inboxes.iter().map(|inbox| lock(inbox).contacts.len()).max().unwrap_or(0)
    }

    /// Whether every rank has dropped its transport.
    pub fn is_deserted(&self) -> bool {
        self.inboxes.iter().all(|inbox| lock(inbox).is_closed)
    }

    fn wake(&self, rank: usize) {
        let waker = lock(&self.inboxes[rank]).waker.clone();
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    /// Tells `rank`, once, that `gone` has gone. Of the packets on their way, only `kept` arrive first.
    fn mourn(&self, rank: usize, gone: usize, kept: usize) {
        let mut inbox = lock(&self.inboxes[rank]);
        if inbox.mourned.insert(gone) {
            let queue = inbox.queues.entry(gone).or_default();
            queue.truncate(kept);
            queue.push_back(Letter { event: Event::Closed { peer: gone }, due: Instant::now() });
        }
        drop(inbox);
        self.wake(rank);
    }
}

/// One rank's end of a [`Network`].
pub struct Port {
    network: Arc<Network>,
    rank: usize,
    dice: Dice,
    sent: usize,
}

impl Port {
    /// The mishap that has befallen this rank, if one has.
    fn mishap(&mut self) -> Option<Mishap> {
        let plot =
            self.network.plot.filter(|it| it.victim == self.rank && it.after <= self.sent)?;
        *lock(&self.network.has_struck) = true;
        if plot.mishap == Mishap::Kill {
            self.close(true);
        }
        Some(plot.mishap)
    }

    fn close(&mut self, may_lose_packets: bool) {
        let mut inbox = lock(&self.network.inboxes[self.rank]);
        if std::mem::replace(&mut inbox.is_closed, true) {
            return;
        }
        inbox.queues.clear();
        let contacts = inbox.contacts.clone();
        drop(inbox);
        for peer in contacts {
            let kept = if may_lose_packets { self.dice.below(4) } else { usize::MAX };
            self.network.mourn(peer, self.rank, kept);
        }
    }

    /// Changes a packet a little, so that it is nearly valid, or replaces all but its number.
    fn garble(&mut self, bytes: &mut Vec<u8>) {
        let at = self.dice.below(bytes.len().min(96));
        match self.dice.below(20) {
            0 => bytes.truncate(at),
            1 => bytes[at] ^= 1 << self.dice.below(8),
            2 => bytes[at] = self.dice.below(12) as u8,
            3 => bytes[at..].iter_mut().take(8).for_each(|byte| *byte = u8::MAX),
            4 => bytes[4..].fill_with(|| self.dice.roll() as u8),
            5 => bytes.extend_from_within(at..),
            _ => {}
        }
    }
}

fn dead() -> io::Error {
    io::Error::other("this rank is dead")
}

impl Transport for Port {
    fn try_send(&mut self, peer: usize, packet: &[u8]) -> io::Result<bool> {
        let mut bytes = packet.to_vec();
        match self.mishap() {
            Some(Mishap::Kill) => return Err(dead()),
            Some(Mishap::Stop) => return Ok(true),
            Some(Mishap::Garble) => self.garble(&mut bytes),
            None => {}
        }
        let network = &self.network;
        lock(&network.inboxes[self.rank]).contacts.insert(peer);
        let mut inbox = lock(&network.inboxes[peer]);
        if inbox.is_closed {
            drop(inbox);
            network.mourn(self.rank, peer, usize::MAX);
            return Ok(true);
        }
        inbox.contacts.insert(self.rank);
        let queue = inbox.queues.entry(self.rank).or_default();
        if queue.len() >= network.habits.capacity {
            return Ok(false);
        }
        let due = Instant::now() + network.habits.delay * self.dice.below(101) as u32 / 100;
        queue.push_back(Letter { event: Event::Packet { peer: self.rank, bytes }, due });
        drop(inbox);
        network.wake(peer);
        self.sent += 1;
        Ok(true)
    }

    fn try_recv(&mut self) -> io::Result<Option<Event>> {
        match self.mishap() {
            Some(Mishap::Kill) => return Err(dead()),
            Some(Mishap::Stop) => return Ok(None),
            Some(Mishap::Garble) | None => {}
        }
        let network = &self.network;
        let mut inbox = lock(&network.inboxes[self.rank]);
        let now = Instant::now();
        let ready = inbox.queues.iter().filter(|(_, queue)| queue[0].due <= now);
        let senders: Vec<usize> = ready.map(|(&sender, _)| sender).collect();
        if senders.is_empty() {
            return Ok(None);
        }
        if self.dice.below(100) < network.habits.hesitation {
            drop(inbox);
            network.wake(self.rank);
            return Ok(None);
        }
        let sender = senders[self.dice.below(senders.len())];
        let mut queue = inbox.queues.remove(&sender).unwrap_or_default();
        let was_full = queue.len() >= network.habits.capacity;
        let letter = queue.pop_front();
        if !queue.is_empty() {
            inbox.queues.insert(sender, queue);
        }
        drop(inbox);
        if was_full {
            network.wake(sender);
        }
        Ok(letter.map(|letter| letter.event))
    }

    fn set_waker(&mut self, waker: Waker) -> bool {
        let can_wake = self.network.habits.delay.is_zero();
        lock(&self.network.inboxes[self.rank]).waker = can_wake.then_some(waker);
        can_wake
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        self.close(false);
    }
}
