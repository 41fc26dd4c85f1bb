//! The one survey of which ranks are on the same machine, and which of those can share memory.

use std::fs;

use comm_core::base::{RankList, group_ranks, hash_bytes, mix, nonce};
use comm_core::{Error, ErrorKind, Result};

/// Changes whenever start-up's rounds do.
const VERSION: u64 = 3;

/// What every rank has said about where it runs.
pub struct Survey {
    rank: usize,
    records: Vec<Record>,
}

struct Record {
    version: u64,
    /// Equal for processes on one machine.
    machine: u64,
    /// Equal for those of them that can [`join`](crate::join) each other.
    reach: u64,
    /// Equal for those of them that will: they also have the same partition.
    memory: u64,
    nonce: u64,
}

impl Survey {
    /// Takes one round of `all_gather`. Ranks will share memory only if they give the same
    /// `partition`, and one that gives `None` shares with no other.
    pub fn take(
        rank: usize,
        partition: Option<u64>,
        all_gather: impl FnOnce(&[u8]) -> Result<Vec<u8>>,
    ) -> Result<Self> {
        // Containers may share a boot id but not a host name, and cloned machines the reverse.
        let [host, boot] =
            ["hostname", "random/boot_id"].map(|name| fs::read(format!("/proc/sys/kernel/{name}")));
        // Without /proc there is no telling who else is here.
        let partition = partition.filter(|_| boot.is_ok()).unwrap_or_else(nonce);
        let machine = hash_bytes(&[host.unwrap_or_default(), boot.unwrap_or_default()].concat());
        // Ranks meet at an abstract socket, which belongs to a network namespace and admits one user.
        let network = fs::read_link("/proc/self/ns/net").unwrap_or_default();
        let user = rustix::process::geteuid().as_raw();
        let reach = hash_bytes(format!("{machine} {} {user}", network.display()).as_bytes());

        let own = [VERSION, machine, reach, mix(reach, partition), nonce()];
        let all = all_gather(own.map(u64::to_le_bytes).as_flattened())?;
        let parse = |words: &[[u8; 8]; 5]| {
            let [version, machine, reach, memory, nonce] = words.map(u64::from_le_bytes);
            Record { version, machine, reach, memory, nonce }
        };
        let records = all.as_chunks().0.as_chunks().0.iter().map(parse).collect();
        let survey = Self { rank, records };
        let foreign = survey.ranks_where(|record| record.version != VERSION);
        if !foreign.is_empty() {
            let cause = format!("another release of the library runs on {}", RankList(&foreign));
            return Err(Error::new(ErrorKind::Mismatch, cause).with_ranks(foreign));
        }
        Ok(survey)
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.records.len()
    }

    /// The ranks on each machine.
    pub fn machines(&self) -> Vec<Vec<usize>> {
        let machines = group_ranks(self.records.iter().map(|record| record.machine).enumerate());
        machines.into_iter().map(|(ranks, _)| ranks).collect()
    }

    /// How many lower ranks are on this rank's machine, whether or not they share memory.
    pub fn local_rank(&self) -> usize {
        let own = self.records[self.rank].machine;
        self.records[..self.rank].iter().filter(|record| record.machine == own).count()
    }

    /// For each rank, the lowest rank with which it is to share memory.
    pub fn leaders(&self) -> Vec<usize> {
        let mut leaders = std::collections::HashMap::new();
        let records = self.records.iter().enumerate();
        records.map(|(rank, record)| *leaders.entry(record.memory).or_insert(rank)).collect()
    }

    /// A name that no other job has, for the memory that `leader` makes for a `backend`.
    pub fn memory_name(&self, backend: &str, leader: usize) -> String {
        format!("{backend}-{:016x}", self.records[leader].nonce)
    }

    /// Why the ranks cannot all join one shared memory.
    pub fn why_not_one_memory(&self) -> Option<String> {
        let distant = self.ranks_where(|record| record.reach != self.records[0].reach);
        let ranks = RankList(&distant);
        (!distant.is_empty()).then(|| {
            format!(
                "{ranks} {} not share rank 0's machine, network namespace and user; between \
                 machines, use MPI or NCCL",
                ranks.agree("does", "do")
            )
        })
    }

    fn ranks_where(&self, holds: impl Fn(&Record) -> bool) -> Vec<usize> {
        (0..self.records.len()).filter(|&rank| holds(&self.records[rank])).collect()
    }
}
