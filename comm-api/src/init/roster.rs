//! Start-up's first round, in which the ranks learn which of them share a machine.

use comm_core::base::{RankList, nonce};
use comm_core::{Error, ErrorKind, Result};
use comm_local::Identity;

use crate::rendezvous::Channel;

/// Changes whenever start-up's rounds do.
const VERSION: u64 = 1;

pub(super) struct Roster {
    /// How many lower ranks are on this rank's machine.
    pub local_rank: usize,
    /// The ranks that cannot share memory with rank 0.
    distant: Vec<usize>,
    /// Drawn by rank 0, so no other job has it.
    pub job: u64,
}

impl Roster {
    pub fn call(channel: &mut dyn Channel, rank: usize) -> Result<Self> {
        let Identity { machine, reach, .. } = Identity::find();
        let mine = [VERSION, machine, reach, nonce()].map(u64::to_le_bytes);
        let all = channel.all_gather(mine.as_flattened())?;
        let entries: &[[[u8; 8]; 4]] = all.as_chunks().0.as_chunks().0;
        let unlike = |field: usize, value: [u8; 8]| -> Vec<usize> {
            (0..entries.len()).filter(|&peer| entries[peer][field] != value).collect()
        };
        let foreign = unlike(0, mine[0]);
        if !foreign.is_empty() {
            let cause = format!("another release of the library runs on {}", RankList(&foreign));
            return Err(Error::new(ErrorKind::Mismatch, cause).with_ranks(foreign));
        }
        let [_, _, first_reach, job] = entries[0];
        Ok(Self {
            local_rank: entries[..rank].iter().filter(|entry| entry[1] == mine[1]).count(),
            distant: unlike(2, first_reach),
            job: u64::from_le_bytes(job),
        })
    }

    /// Why the local backend cannot span the job.
    pub fn objection_to_local(&self) -> Option<String> {
        let ranks = RankList(&self.distant);
        (!self.distant.is_empty()).then(|| {
            format!(
                "{ranks} {} not share rank 0's machine, network namespace and user; between \
                 machines, use MPI or NCCL",
                ranks.agree("does", "do")
            )
        })
    }
}
