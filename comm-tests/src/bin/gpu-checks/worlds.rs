//! Worlds from `connect`, beside the job's own. Three ranks play them.

use std::time::Duration;

use comm_api::prelude::*;
use comm_api::{BackendKind, Config, Rendezvous};

use crate::{Check, LEN, Rank, Result, values};

pub const CHECKS: &[Check] = &[("worlds", worlds)];

const PATIENCE: Duration = Duration::from_secs(20);

/// A call on the world, one on a group of it, and a message: each has its own way into the order of launches.
fn exercise(rank: &Rank, world: &AnyCommunicator) -> Result {
    assert_eq!(world.backend(), BackendKind::Nccl);
    let (world, size) = (world.with_timeout(PATIENCE), world.size());
    for comm in [&world, &world.duplicate()?] {
        let mut data = rank.tensor(LEN, rank.device())?;
        comm.all_reduce(&mut data, ReduceOp::Max)?;
        assert_eq!(data.to_vec::<i32>()?, values(size - 1, LEN));
    }
    let (input, mut out) = (rank.tensor(LEN, rank.device())?, rank.tensor(LEN, rank.device())?);
    let (before, after) = ((rank.index + size - 1) % size, (rank.index + 1) % size);
    world.send_recv(&mut out, before, &input, after)?;
    assert_eq!(out.to_vec::<i32>()?, values(before, LEN));
    Ok(())
}

/// Some ranks make calls that others know nothing of, and one world fails, while the rest go on.
fn worlds(rank: &Rank) -> Result {
    let server = (rank.index == 0).then(|| Rendezvous::listen("127.0.0.1:0")).transpose()?;
    let address = server.as_ref().map(Rendezvous::address);
    let address: String = rank.comm.broadcast_object(address.as_ref(), 0)?;
    let connect = |name: &str, size| {
        let config = Config::new().name(name).device(rank.device());
        comm_api::connect(Rendezvous::connect(&address, PATIENCE)?, rank.index, size, config)
    };
    if rank.index < 2 {
        let pair = connect("pair", 2)?;
        (0..3).try_for_each(|_| exercise(rank, &pair))?;
    }
    exercise(rank, &rank.comm)?;
    let first = connect("first", rank.size)?;
    exercise(rank, &first)?;
    rank.comm.barrier()?;
    first.abort("enough");
    drop(first);
    exercise(rank, &connect("second", rank.size)?)?;
    exercise(rank, &rank.comm)
}
