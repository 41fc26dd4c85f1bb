//! Rank 0's side of the rendezvous: admits the other ranks, and relays each round.

use std::collections::VecDeque;
use std::io;
use std::net::TcpListener;

use comm_core::{Error, ErrorKind, Result};
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::link::Link;
use super::protocol::{self, ABSENT, Admission, GATHERED, GIVE_UP, HELLO_BYTES, LOST, MAGIC, PART};
use super::{Address, Channel, Patience, Seat};

/// How many connections may be held that have not said hello. Beyond it the oldest is closed,
/// and if that was a slow rank it connects again.
const MAX_STRANGERS: usize = 64;

pub(super) struct Hub {
    seat: Seat,
    patience: Patience,
    listeners: Vec<TcpListener>,
    strangers: VecDeque<Link>,
    /// By rank. Ours stays empty.
    guests: Vec<Option<Link>>,
    /// This round's, by rank.
    parts: Vec<Option<Vec<u8>>>,
    /// The latest, which may explain why a rank is missing.
    refusal: Option<String>,
}

impl Hub {
    pub fn open(address: &Address, seat: Seat, patience: Patience) -> Result<Self> {
        let listeners = address.listen().map_err(|error| {
            patience.error(
                ErrorKind::Launch,
                format!("cannot listen: {error}; set MASTER_PORT to a free port"),
            )
        })?;
        allow_descriptors(seat.size);
        let guests = std::iter::repeat_with(|| None).take(seat.size).collect();
        Ok(Self {
            seat,
            patience,
            listeners,
            strangers: VecDeque::new(),
            guests,
            parts: Vec::new(),
            refusal: None,
        })
    }

    /// Takes new connections, and seats those whose hello has come.
    fn admit(&mut self) -> Result<()> {
        for listener in &self.listeners {
            for accepted in listener.incoming().take(MAX_STRANGERS) {
                match accepted.and_then(Link::new) {
                    Ok(link) => self.strangers.push_back(link),
                    Err(error) if Errno::from_io_error(&error) == Some(Errno::MFILE) => {
                        let cause = format!(
                            "{error}; rank 0 needs one for each rank, so raise `ulimit -n`"
                        );
                        return Err(self.patience.error(ErrorKind::Launch, cause));
                    }
                    // There is none waiting, or one that was reset as it waited.
                    Err(_) => break,
                }
            }
        }
        for mut link in std::mem::take(&mut self.strangers) {
            match link
                .take(HELLO_BYTES)
                .map(|hello| hello.map(|bytes| protocol::parse_hello(&bytes)))
            {
                Ok(Some(Some(seat))) => self.answer(link, seat),
                Ok(None) => self.strangers.push_back(link),
                Ok(Some(None)) | Err(_) => {}
            }
        }
        self.strangers.drain(..self.strangers.len().saturating_sub(MAX_STRANGERS));
        Ok(())
    }

    fn answer(&mut self, mut link: Link, seat: Seat) {
        let admission = if seat.job != self.seat.job {
            Admission::OtherJob
        } else if seat.size != self.seat.size {
            Admission::OtherSize
        } else if seat.rank == 0 || self.guests[seat.rank].is_some() {
            Admission::RankTaken
        } else {
            Admission::Welcome
        };
        let told = link.write(&[&MAGIC[..], &[admission as u8]].concat(), &self.patience);
        if admission != Admission::Welcome {
            self.refusal = admission.refusal(seat);
        } else if told.is_ok() {
            self.guests[seat.rank] = Some(link);
        }
    }

    fn tell_all(&mut self, tag: u8, body: &[u8]) {
        let message = [&[tag], body].concat();
        for guest in self.guests.iter_mut().flatten() {
            // A guest that has gone is noticed by whatever needs it next.
            let _ = guest.write(&message, &self.patience);
        }
    }

    /// Every rank's part, if all have come.
    fn poll(&mut self, len: usize) -> Result<Option<Vec<u8>>> {
        self.admit()?;
        let mut impatient = false;
        for rank in 1..self.seat.size {
            let Some(guest) = &mut self.guests[rank] else { continue };
            let Ok(gave_up) = hear(guest, &mut self.parts[rank], len) else {
                self.tell_all(LOST, &(rank as u64).to_le_bytes());
                return Err(self.patience.lost(rank));
            };
            impatient |= gave_up;
        }
        match self.missing() {
            missing if missing.is_empty() => {
                Ok(Some(self.parts.drain(..).flatten().flatten().collect()))
            }
            missing if impatient => Err(self.patience.missing(missing)),
            _ => Ok(None),
        }
    }

    fn missing(&mut self) -> Vec<usize> {
        (0..self.seat.size).filter(|&rank| self.parts[rank].is_none()).collect()
    }
}

impl Channel for Hub {
    fn all_gather(&mut self, part: &[u8]) -> Result<Vec<u8>> {
        self.parts = vec![None; self.seat.size];
        self.parts[0] = Some(part.to_vec());
        match self.patience.clone().until(self, |hub| hub.poll(part.len()), Self::missing) {
            Ok(all) => {
                self.tell_all(GATHERED, &all);
                Ok(all)
            }
            Err(error) if error.kind() == ErrorKind::Timeout => {
                let marks: Vec<u8> = self.parts.iter().map(|part| part.is_none().into()).collect();
                self.tell_all(ABSENT, &marks);
                Err(self.refusal.iter().fold(error, Error::with_note))
            }
            Err(error) => Err(error),
        }
    }
}

/// Reads a guest's part into `slot`, if it has come. Returns whether the guest has given up.
fn hear(guest: &mut Link, slot: &mut Option<Vec<u8>>, len: usize) -> io::Result<bool> {
    match guest.peek(1)? {
        None => {}
        Some([PART]) if slot.is_none() => {
            *slot = guest.take(1 + len)?.map(|tagged| tagged[1..].to_vec())
        }
        Some([GIVE_UP]) => return guest.take(1).map(|_| true),
        Some(_) => return Err(io::ErrorKind::InvalidData.into()),
    }
    Ok(false)
}

/// Raises the soft limit on open files, often 1024, if this many guests might reach it.
fn allow_descriptors(guests: usize) {
    let limit = getrlimit(Resource::Nofile);
    if limit.current.is_some_and(|current| current / 2 < guests as u64) {
        // If this fails, `accept` does too, and that error says what to do.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    }
}
