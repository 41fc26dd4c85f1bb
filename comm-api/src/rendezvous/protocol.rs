//! What a guest and the hub say to each other. Numbers are little-endian.
//!
//! A guest opens with a hello, and the hub answers `MAGIC` and an [`Admission`]. In each round
//! the guest sends `PART` and its part, and the hub answers all guests alike: `GATHERED` and
//! every part, `ABSENT` and a byte for each rank, or `LOST` and a rank. A guest whose own
//! deadline passes sends `GIVE_UP`, so that it too learns who is missing.

use super::Seat;

/// Its last byte is the version of this protocol.
pub const MAGIC: [u8; 8] = *b"commrdv1";
/// `MAGIC`, then the job, the rank and the size, as `u64`s.
pub const HELLO_BYTES: usize = 32;

pub const PART: u8 = b'P';
pub const GIVE_UP: u8 = b'Q';
pub const GATHERED: u8 = b'G';
pub const ABSENT: u8 = b'A';
pub const LOST: u8 = b'L';

pub fn hello(seat: Seat) -> Vec<u8> {
    let [job, rank, size] = [seat.job, seat.rank as u64, seat.size as u64].map(u64::to_le_bytes);
    [MAGIC, job, rank, size].concat()
}

pub fn parse_hello(bytes: &[u8]) -> Option<Seat> {
    let (&[MAGIC, job, rank, size], []) = bytes.as_chunks() else { return None };
    let [job, rank, size] = [job, rank, size].map(u64::from_le_bytes);
    let seat = Seat { job, rank: rank.try_into().ok()?, size: size.try_into().ok()? };
    (seat.rank < seat.size).then_some(seat)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    Welcome,
    OtherJob,
    OtherSize,
    RankTaken,
}

impl Admission {
    pub fn from_byte(byte: u8) -> Option<Self> {
        [Self::Welcome, Self::OtherJob, Self::OtherSize, Self::RankTaken]
            .into_iter()
            .find(|&it| it as u8 == byte)
    }

    /// Why a guest that asked for `seat` was turned away, if it was.
    pub fn refusal(self, Seat { rank, size, .. }: Seat) -> Option<String> {
        let why = match self {
            Self::Welcome => return None,
            Self::OtherJob => {
                "it belongs to another job than rank 0; give each job its own MASTER_PORT".into()
            }
            Self::OtherSize => format!("its world size of {size} is not rank 0's"),
            Self::RankTaken => format!("another process is rank {rank} already"),
        };
        Some(format!("a process that came as rank {rank} was turned away: {why}"))
    }
}
