//! Finds out which ranks are on the same machine, and which of those can share memory.

use comm_core::base::{RankList, group_ranks, mix, nonce};
use comm_core::wait::{Pace, Wait};
use comm_core::{Error, ErrorKind, Result};

use crate::engine::Engine;
use crate::os::{self, Beacon, Expected, Whereabouts};
use crate::quota::{FRUGAL, Quota};

/// The version of the start-up protocol. Change it whenever the rounds of start-up change.
const VERSION: u64 = 4;

/// What every rank has said about where it runs.
pub struct Survey {
    rank: usize,
    records: Vec<Record>,
    quota: Option<Quota>,
    /// Shows the ranks that are waiting for this one to join their memory that it is still alive.
    _beacon: Beacon,
}

/// What one rank says about where it runs. Each field but the first is a hash or a random number.
struct Record {
    version: u64,
    /// Equal for processes on one machine.
    machine: u64,
    /// Equal for processes that can [`join`](crate::join) each other: same machine, network
    /// namespace and user.
    reach: u64,
    /// Equal for processes that will share memory: same `reach`, and same partition.
    memory: u64,
    /// The name of the rank's liveness socket (`Beacon`), and of the shared memory that it makes.
    nonce: u64,
    /// The control group that limits its CPU time, or 0.
    quota_group: u64,
}

impl Survey {
    /// Takes the survey, in one round of `all_gather`. Ranks will share memory only if they give
    /// the same `partition`. A rank that gives `None` shares with no other.
    pub fn take(
        rank: usize,
        partition: Option<u64>,
        all_gather: impl FnOnce(&[u8]) -> Result<Vec<u8>>,
    ) -> Result<Self> {
        let Whereabouts { machine, reach, is_certain } = os::whereabouts();
        // A rank that cannot tell who else is on its machine shares with no other.
        let partition = match partition {
            Some(partition) if is_certain => partition,
            _ => nonce(),
        };

        let own_nonce = nonce();
        // The socket that shows this rank is alive must exist before a peer learns its name.
        let beacon = Beacon::light(own_nonce).map_err(|cause| {
            Error::launch(format!("cannot open a socket for this machine's ranks: {cause}"))
                .with_source(cause)
        })?;
        let quota = os::own_quota();
        let quota_group = quota.map_or(0, |quota| quota.group);

        let own = [VERSION, machine, reach, mix(reach, partition), own_nonce, quota_group];
        let all = all_gather(own.map(u64::to_le_bytes).as_flattened())?;
        let parse = |words: &[[u8; 8]; 6]| {
            let [version, machine, reach, memory, nonce, quota_group] =
                words.map(u64::from_le_bytes);
            Record { version, machine, reach, memory, nonce, quota_group }
        };
        let (words, _) = all.as_chunks::<8>();
        let (records, _) = words.as_chunks::<6>();
        let records = records.iter().map(parse).collect();
        let survey = Self { rank, records, quota, _beacon: beacon };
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
        let mut leader_of_rank = Vec::new();
        for (rank, record) in self.records.iter().enumerate() {
            leader_of_rank.push(*leaders.entry(record.memory).or_insert(rank));
        }
        leader_of_rank
    }

    /// Whether this rank is to share memory with any other.
    pub fn shares_memory(&self) -> bool {
        self.sharers().len() > 1
    }

    fn sharers(&self) -> Vec<usize> {
        self.ranks_where(|record| record.memory == self.records[self.rank].memory)
    }

    /// Joins shared memory with the other ranks that the survey has grouped with this rank. Each of
    /// those ranks must call `join` once.
    pub fn join(&self, wait: &Wait<'_>) -> Result<Engine> {
        let expect = |rank: usize| Expected { world_rank: rank, beacon: self.records[rank].nonce };
        let expected: Vec<Expected> = self.sharers().into_iter().map(expect).collect();
        let index = expected.iter().take_while(|other| other.world_rank < self.rank).count();
        let leader = expected[0];
        let name = format!("survey-{:016x}", leader.beacon);
        Engine::whole(os::join(&name, index, expected.len(), &expected, wait)?)
    }

    /// Returns a slower pace of waiting if the ranks under this rank's CPU quota could use more
    /// time than it allows.
    pub fn pace_under_quota(&self) -> Option<Pace> {
        let own = &self.records[self.rank];
        let is_alike = |it: &Record| it.machine == own.machine && it.quota_group == own.quota_group;
        let sharing = self.ranks_where(is_alike).len();
        let cores = os::allowed_cpus().len().max(1);
        let usable_cpus = sharing.min(cores) as f64;
        if self.quota?.cpus < usable_cpus { Some(FRUGAL) } else { None }
    }

    /// Why the ranks cannot all join one shared memory.
    pub fn why_not_one_memory(&self) -> Option<String> {
        let distant = self.ranks_where(|record| record.reach != self.records[0].reach);
        if distant.is_empty() {
            return None;
        }
        let ranks = RankList(&distant);
        Some(format!(
            "{ranks} {} not share rank 0's machine, network namespace and user; between machines, \
             use NCCL, MPI or UCX",
            ranks.agree("does", "do")
        ))
    }

    fn ranks_where(&self, holds: impl Fn(&Record) -> bool) -> Vec<usize> {
        (0..self.records.len()).filter(|&rank| holds(&self.records[rank])).collect()
    }
}
