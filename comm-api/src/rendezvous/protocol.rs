//! The messages between a client and the server. Numbers are little-endian.
//!
//! A client opens with a hello, and the server answers `MAGIC` and its verdict. In each round
//! the client sends `PART` and its part, and the server answers all clients alike: `GATHERED` and
//! every part, `MISSING` and a byte for each rank, or `LOST` or `CLAIMED_TWICE` and a rank. A client
//! whose own deadline passes sends `GIVE_UP`, so that it too learns who is missing.

use comm_core::base::RankList;
use comm_core::{Error, ErrorKind, Result};

use super::Claim;

/// Its last byte is the version of this protocol.
pub const MAGIC: [u8; 8] = *b"commrdv2";
/// `MAGIC`, then the job, the rank and the size, as `u64`s.
pub const HELLO_BYTES: usize = 32;
/// `MAGIC`, then one of the four verdicts below.
pub const ANSWER_BYTES: usize = 9;

pub const ACCEPTED: u8 = 0;
pub const OTHER_JOB: u8 = 1;
pub const OTHER_SIZE: u8 = 2;
pub const RANK_TAKEN: u8 = 3;

pub const PART: u8 = b'P';
pub const GIVE_UP: u8 = b'Q';
pub const GATHERED: u8 = b'G';
pub const MISSING: u8 = b'A';
pub const LOST: u8 = b'L';
pub const CLAIMED_TWICE: u8 = b'T';

pub fn hello(claim: Claim) -> Vec<u8> {
    let [job, rank, size] = [claim.job, claim.rank as u64, claim.size as u64].map(u64::to_le_bytes);
    [MAGIC, job, rank, size].concat()
}

pub fn parse_hello(bytes: &[u8]) -> Option<Claim> {
    let (&[MAGIC, job, rank, size], []) = bytes.as_chunks() else { return None };
    let [job, rank, size] = [job, rank, size].map(u64::from_le_bytes);
    let claim = Claim { job, rank: rank.try_into().ok()?, size: size.try_into().ok()? };
    (claim.rank < claim.size).then_some(claim)
}

/// The error that goes with `MISSING`.
pub fn missing(ranks: Vec<usize>) -> Error {
    let list = RankList(&ranks);
    let cause = format!("{list} {} not arrived in time", list.agree("has", "have"));
    Error::new(ErrorKind::Timeout, cause).with_ranks(ranks)
}

/// The error that goes with `LOST`.
pub fn lost(rank: usize) -> Error {
    Error::new(ErrorKind::PeerLost, format!("rank {rank} came and then left")).with_ranks([rank])
}

/// The error that goes with `CLAIMED_TWICE`. Nothing tells which of the two belongs to this job.
pub fn claimed_twice(rank: usize) -> Error {
    let cause = format!(
        "two processes claim to be rank {rank}; give each job its own MASTER_PORT or COMM_JOB_ID"
    );
    Error::launch(cause).with_ranks([rank])
}

/// Reads the server's answer to a client that made this claim. Fails unless it was accepted.
pub fn check_answer(answer: &[u8], Claim { rank, size, .. }: Claim) -> Result<()> {
    let why = match answer.strip_prefix(&MAGIC) {
        Some([ACCEPTED]) => return Ok(()),
        Some([OTHER_JOB]) => {
            "it belongs to another job than rank 0, or is another program; give each job its own \
             MASTER_PORT, and the programs of one job the same COMM_JOB_ID"
        }
        Some([OTHER_SIZE]) => &format!("its world size of {size} is not rank 0's"),
        Some([RANK_TAKEN]) => return Err(claimed_twice(rank)),
        _ => return Err(not_our_server()),
    };
    Err(Error::launch(format!("a process that came as rank {rank} was turned away: {why}")))
}

pub fn not_our_server() -> Error {
    let cause = "what answers there is not this job's rank 0; check MASTER_ADDR and MASTER_PORT";
    Error::launch(cause)
}
