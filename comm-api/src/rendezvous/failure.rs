//! Why a start has failed, as one rank tells the others through the store.

use comm_core::base::RankList;
use comm_core::{Error, ErrorKind};

pub(super) enum Failure {
    /// A deadline has passed without these ranks.
    Missing(Vec<usize>),
    /// This rank had arrived, and has left.
    Lost(usize),
    /// Two processes claim this rank, and nothing tells which of them belongs to the job.
    ClaimedTwice(usize),
}

impl Failure {
    /// Encodes the failure as a letter for its kind, followed by its ranks as little-endian `u32`s.
    pub fn encode(&self) -> Vec<u8> {
        let (letter, ranks) = match self {
            Self::Missing(ranks) => (b'M', &ranks[..]),
            Self::Lost(rank) => (b'L', std::slice::from_ref(rank)),
            Self::ClaimedTwice(rank) => (b'T', std::slice::from_ref(rank)),
        };
        let ranks = ranks.iter().flat_map(|&rank| (rank as u32).to_le_bytes());
        std::iter::once(letter).chain(ranks).collect()
    }

    /// Returns `None` unless `bytes` are a failure of a world of `size` ranks.
    pub fn decode(bytes: &[u8], size: usize) -> Option<Self> {
        let (letter, ranks) = bytes.split_first()?;
        let (words, _) = ranks.as_chunks();
        let ranks: Vec<_> = words.iter().map(|&word| u32::from_le_bytes(word) as usize).collect();
        if ranks.iter().any(|&rank| rank >= size) {
            return None;
        }
        match (letter, &ranks[..]) {
            (b'M', [_, ..]) => Some(Self::Missing(ranks)),
            (b'L', &[rank]) => Some(Self::Lost(rank)),
            (b'T', &[rank]) => Some(Self::ClaimedTwice(rank)),
            _ => None,
        }
    }

    /// Converts the failure to an error. This is not a `From` impl, because one more `From` impl
    /// for `Error` would stop programs from inferring the error type of `launch`.
    pub fn into_error(self) -> Error {
        match self {
            Self::Missing(ranks) => {
                let list = RankList(&ranks);
                let cause = format!("{list} {} not arrived in time", list.agree("has", "have"));
                Error::new(ErrorKind::Timeout, cause).with_ranks(ranks)
            }
            Self::Lost(rank) => {
                let cause = format!("rank {rank} came and then left");
                Error::new(ErrorKind::PeerLost, cause).with_ranks([rank])
            }
            Self::ClaimedTwice(rank) => Error::launch(format!(
                "two processes claim to be rank {rank}; give each job its own MASTER_PORT or \
                 COMM_JOB_ID, or with `connect` its own name"
            ))
            .with_ranks([rank]),
        }
    }
}
