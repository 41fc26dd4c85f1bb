//! The operations that can be timed: what each rank holds before and after, and how to call it.

use std::fmt;

use comm_api::Result;
use comm_api::prelude::*;

use super::values::{Origin, Segment};

const ROOT: usize = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[value(rename_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    #[value(aliases = ["allreduce", "all_reduce_perf"])]
    AllReduce,
    #[value(aliases = ["allgather", "all_gather_perf"])]
    AllGather,
    #[value(aliases = ["reducescatter", "reduce_scatter_perf"])]
    ReduceScatter,
    #[value(alias = "broadcast_perf")]
    Broadcast,
    #[value(alias = "reduce_perf")]
    Reduce,
    #[value(alias = "gather_perf")]
    Gather,
    #[value(alias = "scatter_perf")]
    Scatter,
    #[value(aliases = ["alltoall", "alltoall_perf"])]
    AllToAll,
    /// Relays a buffer from each rank to the next
    P2p,
}

/// What one rank's buffers hold, as consecutive segments.
pub struct Contents {
    pub input: Vec<Segment>,
    /// What the output holds before the call, if the operation works in place.
    pub in_place: Option<Vec<Segment>>,
    pub expected: Vec<Segment>,
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(clap::ValueEnum::to_possible_value(self).ok_or(fmt::Error)?.get_name())
    }
}

impl Operation {
    /// Whether the tensor is cut into one equal part for each rank.
    pub fn is_sharded(self) -> bool {
        !matches!(self, Self::AllReduce | Self::Broadcast | Self::Reduce | Self::P2p)
    }

    /// Bus bandwidth over algorithm bandwidth, as nccl-tests defines it.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::AllReduce => 2.0 * others,
            _ if self.is_sharded() => others,
            _ => 1.0,
        }
    }

    /// The buffers of `rank`, for a whole tensor of `count` elements.
    pub fn contents(self, count: usize, rank: usize, ranks: usize) -> Contents {
        let part = count / ranks;
        let whole = |origin| vec![Segment { origin, start: 0, len: count }];
        let shard = |origin, index| Segment { origin, start: index * part, len: part };
        // The shard `index` of every rank's values, in rank order.
        let from_each = |index| (0..ranks).map(|from| shard(Origin::Rank(from), index)).collect();
        let on_root = |segments| if rank == ROOT { segments } else { Vec::new() };
        let own = Origin::Rank(rank);
        let from_root = Origin::Rank(ROOT);
        let in_place = |after| Contents {
            input: Vec::new(),
            in_place: Some(whole(own)),
            expected: whole(after),
        };
        let out_of_place = |input, expected| Contents { input, in_place: None, expected };
        match self {
            Self::AllReduce => in_place(Origin::Sum),
            Self::Reduce => in_place(if rank == ROOT { Origin::Sum } else { own }),
            Self::P2p if ranks == 1 => out_of_place(whole(own), whole(own)),
            Self::Broadcast | Self::P2p => in_place(from_root),
            Self::AllGather => out_of_place(vec![shard(own, 0)], from_each(0)),
            Self::Gather => out_of_place(vec![shard(own, 0)], on_root(from_each(0))),
            Self::ReduceScatter => out_of_place(whole(own), vec![shard(Origin::Sum, rank)]),
            Self::Scatter => out_of_place(on_root(whole(own)), vec![shard(from_root, rank)]),
            Self::AllToAll => out_of_place(whole(own), from_each(rank)),
        }
    }

    /// Runs the operation once. An operation that works in place uses only `out`.
    pub fn call(self, comm: &AnyCommunicator, out: &mut Tensor, input: &Tensor) -> Result<()> {
        match self {
            Self::AllReduce => comm.all_reduce(out, ReduceOp::Sum),
            Self::AllGather => comm.all_gather_base(out, input),
            Self::ReduceScatter => comm.reduce_scatter_base(out, input, ReduceOp::Sum),
            Self::Broadcast => comm.broadcast(out, ROOT),
            Self::Reduce => comm.reduce(out, ReduceOp::Sum, ROOT),
            Self::Gather => comm.gather(out, input, ROOT),
            Self::Scatter => comm.scatter(out, input, ROOT),
            Self::AllToAll => comm.all_to_all(out, input),
            Self::P2p if comm.size() == 1 => comm.send_recv(out, 0, input, 0),
            Self::P2p => {
                let rank = comm.rank();
                if rank > 0 {
                    comm.recv(out, rank - 1)?;
                }
                if rank + 1 < comm.size() { comm.send(out, rank + 1) } else { Ok(()) }
            }
        }
    }
}
