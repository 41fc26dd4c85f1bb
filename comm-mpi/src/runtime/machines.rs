//! Joins the ranks that can share memory, as far as `COMM_MPI_SHM` and `COMM_MPI_MACHINES` allow.

use comm_core::backend::{Backend, gather_records};
use comm_core::base::{env_switch, env_var};
use comm_core::wait::Wait;
use comm_core::{Error, ErrorKind, Result};
use comm_local::{Engine, Node, Survey};

pub(super) fn survey(everyone: &mut dyn Backend, wait: &Wait<'_>) -> Result<Survey> {
    let (rank, size) = (everyone.rank(), everyone.size());
    let expected = format!("{size} machine numbers, one for each rank, such as 0,0,1,1");
    let simulated = env_var("COMM_MPI_MACHINES", &expected, |text| {
        let numbers: Vec<u32> =
            text.split(',').map(|n| n.trim().parse().ok()).collect::<Option<_>>()?;
        (numbers.len() == size).then(|| numbers[rank])
    })?;
    let partition = env_switch("COMM_MPI_SHM")?.then(|| simulated.map_or(u64::MAX, u64::from));
    Survey::take(rank, partition, |record| gather_records(everyone, record, wait))
}

/// The engine of the ranks that share memory with `rank`, unless it is alone.
pub(super) fn join(survey: &Survey, rank: usize, wait: &Wait<'_>) -> Result<Option<Engine>> {
    let leaders = survey.leaders();
    let here = |ranks: &[usize]| ranks.iter().filter(|&&leader| leader == leaders[rank]).count();
    let (index, count) = (here(&leaders[..rank]), here(&leaders));
    if count == 1 {
        return Ok(None);
    }
    let advise = |error: Error| match error.kind() {
        ErrorKind::Timeout => error,
        _ => error.with_note("COMM_MPI_SHM=0 does without shared memory"),
    };
    let name = survey.memory_name("mpi", leaders[rank]);
    Node::join(&name, index, count, wait).and_then(Engine::whole).map(Some).map_err(advise)
}
