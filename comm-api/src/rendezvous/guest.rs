//! The other ranks' side of the rendezvous.

use comm_core::{Error, ErrorKind, Result};

use super::link::Link;
use super::protocol::{self, ABSENT, Admission, GATHERED, GIVE_UP, LOST, MAGIC, PART};
use super::{Address, Channel, Patience, Seat};

pub(super) struct Guest {
    link: Link,
    size: usize,
    patience: Patience,
}

impl Guest {
    /// Keeps trying, since rank 0 may not have started, nor its name be in DNS yet.
    pub fn join(address: &Address, seat: Seat, patience: Patience) -> Result<Self> {
        let mut last_failure = None;
        let knock = |held: &mut Option<Link>| {
            let mut link = match held.take() {
                Some(link) => link,
                None => match address.connect().and_then(Link::new) {
                    Ok(mut link) => {
                        // A failure shows when we read.
                        _ = link.write(&protocol::hello(seat), &patience);
                        link
                    }
                    Err(error) => {
                        last_failure = Some(error);
                        return Ok(None);
                    }
                },
            };
            match link.take(MAGIC.len() + 1) {
                Ok(Some(answer)) => return Ok(Some((link, answer))),
                Ok(None) => (*held, last_failure) = (Some(link), None),
                Err(error) => last_failure = Some(error),
            }
            Ok(None)
        };
        let (link, answer) =
            patience.until(&mut None, knock, |_| vec![0]).map_err(|error| match last_failure {
                Some(failure) => {
                    error.with_note(format!("the last try to connect gave: {failure}"))
                }
                None => error.with_note("something listens there, but does not answer"),
            })?;
        let admission = answer.strip_prefix(&MAGIC).and_then(|rest| Admission::from_byte(rest[0]));
        match admission.ok_or_else(|| stranger(&patience))?.refusal(seat) {
            Some(refusal) => Err(patience.error(ErrorKind::Launch, refusal)),
            None => Ok(Self { link, size: seat.size, patience }),
        }
    }

    /// Reads from the hub, which is to blame for any failure.
    fn read(&mut self, len: usize, patience: &Patience) -> Result<Vec<u8>> {
        self.link.read(len, patience).map_err(|error| match error.kind() {
            ErrorKind::Timeout => error.with_ranks([0]),
            _ => patience.lost(0),
        })
    }
}

impl Channel for Guest {
    fn all_gather(&mut self, part: &[u8]) -> Result<Vec<u8>> {
        let (size, patience) = (self.size, &self.patience.clone());
        // If the hub has failed and gone, its last words may still be waiting to be read.
        _ = self.link.write(&[&[PART], part].concat(), patience);
        let tag = match self.read(1, patience) {
            Err(error) if error.kind() == ErrorKind::Timeout => {
                _ = self.link.write(&[GIVE_UP], patience);
                self.read(1, &patience.brief()).map_err(|_| error)?
            }
            tag => tag?,
        };
        match tag[0] {
            GATHERED => self.read(size * part.len(), patience),
            ABSENT => {
                let marks = self.read(size, patience)?;
                Err(patience.missing((0..size).filter(|&rank| marks[rank] != 0).collect()))
            }
            LOST => {
                let named = self.read(8, patience)?;
                let rank = (0..size).find(|&rank| named == (rank as u64).to_le_bytes());
                Err(rank.map_or_else(|| stranger(patience), |rank| patience.lost(rank)))
            }
            _ => Err(stranger(patience)),
        }
    }
}

fn stranger(patience: &Patience) -> Error {
    patience.error(
        ErrorKind::Launch,
        "what answers there is not this job's rank 0; check MASTER_ADDR and MASTER_PORT",
    )
}
