//! The other ranks' side of the rendezvous.

use std::time::Duration;

use comm_core::base::Settings;
use comm_core::wait::Wait;
use comm_core::{ErrorKind, Result};

use super::connection::Connection;
use super::protocol::{self, ANSWER_BYTES, CLAIMED_TWICE, GATHERED, GIVE_UP, LOST, MISSING, PART};
use super::{Address, AllGather, Claim};

/// How long the server gets to answer `GIVE_UP`.
const GIVE_UP_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Client<'a> {
    server: Connection,
    claim: Claim,
    wait: Wait<'a>,
}

impl<'a> Client<'a> {
    /// Keeps trying, since rank 0 may not have started, nor its name be in DNS yet.
    pub fn join(address: &Address, claim: Claim, wait: Wait<'a>) -> Result<Self> {
        let hello = protocol::hello(claim);
        let (server, answer) = address.dial(&hello, ANSWER_BYTES, &[0], wait)?;
        protocol::check_answer(&answer, claim).map(|()| Self { server, claim, wait })
    }

    /// Reads from the server, which is to blame for any failure.
    fn read(&mut self, len: usize) -> Result<Vec<u8>> {
        self.server.read(len, self.wait).map_err(|error| match error.kind() {
            ErrorKind::Timeout => error.with_ranks([0]),
            _ => protocol::lost(0).with_source(error),
        })
    }
}

impl AllGather for Client<'_> {
    fn all_gather(&mut self, part: &[u8]) -> Result<Vec<u8>> {
        let Claim { rank, size, .. } = self.claim;
        // If the server has failed and gone, its last message may still be there to read.
        _ = self.server.write(&[&[PART], part].concat(), self.wait);
        let tag = match self.read(1) {
            Err(error) if error.kind() == ErrorKind::Timeout => {
                _ = self.server.write(&[GIVE_UP], self.wait);
                let brief = Settings { timeout: Some(GIVE_UP_TIMEOUT), ..Settings::default() };
                self.server.read(1, Wait::new(&"init", rank, &brief)).map_err(|_| error)?
            }
            tag => tag?,
        };
        match tag[0] {
            GATHERED => self.read(size * part.len()),
            MISSING => {
                let marks = self.read(size)?;
                Err(protocol::missing((0..size).filter(|&rank| marks[rank] != 0).collect()))
            }
            tag @ (LOST | CLAIMED_TWICE) => {
                let error = if tag == LOST { protocol::lost } else { protocol::claimed_twice };
                let named = self.read(8)?;
                let rank = (0..size).find(|&rank| named == (rank as u64).to_le_bytes());
                Err(rank.map_or_else(protocol::not_our_server, error))
            }
            _ => Err(protocol::not_our_server()),
        }
    }
}
