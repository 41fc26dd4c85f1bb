//! Finds out which ranks can share memory, and joins them.

use comm_core::backend::{Backend, gather_records};
use comm_core::base::{env_switch, env_var, mix, nonce};
use comm_core::wait::Wait;
use comm_core::{Error, ErrorKind, Result};
use comm_local::{Engine, Identity, Node};

pub(super) struct Layout {
    /// For each rank, the lowest rank with which it shares memory.
    pub machine_of: Vec<usize>,
    /// This rank's index on its machine, whether or not memory is shared there.
    pub local_rank: usize,
    rank: usize,
    /// Names this machine's shared memory.
    job: String,
}

/// What ranks that can share memory have in common.
fn identity(rank: usize, size: usize) -> Result<u64> {
    let expected = format!("{size} machine numbers, one for each rank, such as 0,0,1,1");
    let pretended = env_var("COMM_MPI_MACHINES", &expected, |text| {
        let numbers: Vec<u32> =
            text.split(',').map(|n| n.trim().parse().ok()).collect::<Option<_>>()?;
        (numbers.len() == size).then(|| numbers[rank])
    })?;
    let Identity { reach, is_known, .. } = Identity::find();
    // With no way to tell, a rank shares with none.
    Ok(if is_known { mix(reach, pretended.map_or(u64::MAX, u64::from)) } else { nonce() })
}

pub(super) fn survey(everyone: &mut dyn Backend, wait: &Wait<'_>) -> Result<Layout> {
    let (rank, size) = (everyone.rank(), everyone.size());
    let own = [identity(rank, size)?, env_switch("COMM_MPI_SHM")?.into(), nonce()];
    let records = gather_records(everyone, own.map(u64::to_le_bytes).as_flattened(), wait)?;
    let records: &[[[u8; 8]; 3]] = records.as_chunks::<8>().0.as_chunks().0;

    let mut leaders = std::collections::HashMap::new();
    let leader = |(peer, [identity, shares, _]): (usize, &[[u8; 8]; 3])| match shares[0] {
        0 => peer,
        _ => *leaders.entry(*identity).or_insert(peer),
    };
    let machine_of: Vec<usize> = records.iter().enumerate().map(leader).collect();
    let local_rank = records[..rank].iter().filter(|record| record[0] == records[rank][0]).count();
    let job = format!("mpi-{:x}", u64::from_le_bytes(records[machine_of[rank]][2]));
    Ok(Layout { machine_of, local_rank, rank, job })
}

impl Layout {
    /// The engine of the ranks that share memory with this one, unless it is alone.
    pub fn join(&self, wait: &Wait<'_>) -> Result<Option<Engine>> {
        let here =
            |ranks: &[usize]| ranks.iter().filter(|&&m| m == self.machine_of[self.rank]).count();
        let (seat, seats) = (here(&self.machine_of[..self.rank]), here(&self.machine_of));
        if seats == 1 {
            return Ok(None);
        }
        let advise = |error: Error| match error.kind() {
            ErrorKind::Timeout => error,
            _ => error.with_note("COMM_MPI_SHM=0 does without shared memory"),
        };
        Node::join(&self.job, seat, seats, wait).and_then(Engine::whole).map(Some).map_err(advise)
    }
}
