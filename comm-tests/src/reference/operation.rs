//! A call as data, which the [`driver`](crate::suite::driver) makes and the
//! [`reference`](crate::reference) predicts.

use comm_api::ReduceOp;

use crate::reference::array::Array;

/// What every rank of a communicator does with its one input.
///
/// Where an operation scatters equal parts, the ranks must divide the input's first dimension.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "variants and fields are named after methods and their arguments")]
pub enum Operation {
    Barrier,
    AllReduce(ReduceOp),
    AllReduceInto(ReduceOp),
    Reduce {
        op: ReduceOp,
        root: usize,
    },
    ReduceScatterBase(ReduceOp),
    ReduceScatterSplit {
        op: ReduceOp,
        dim: usize,
        sizes: Vec<usize>,
    },
    Broadcast {
        root: usize,
    },
    BroadcastTensor {
        root: usize,
    },
    BroadcastVec {
        root: usize,
    },
    AllGatherBase,
    AllGatherInPlace,
    AllGatherCat {
        dim: usize,
    },
    Gather {
        root: usize,
    },
    Scatter {
        root: usize,
    },
    AllToAll,
    /// `sizes[src][dst]` rows go from `src` to `dst`.
    AllToAllSplit {
        sizes: Vec<Vec<usize>>,
    },
    /// Each rank receives from the one before it with `recv`, then sends to the one after it.
    Send,
    /// As `Send`, with `recv_tensor`.
    RecvTensor,
    /// Each rank sends to the one `shift` after it, in a ring.
    SendRecv {
        shift: usize,
    },
    /// An all-to-all, made of sends and receives in one `exchange`.
    Exchange,
    JittorAllReduce(ReduceOp),
    JittorReduce {
        op: ReduceOp,
        root: usize,
    },
    JittorBroadcast {
        root: usize,
    },
}

impl Operation {
    /// The method's name.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Barrier => "barrier",
            Self::AllReduce(_) => "all_reduce",
            Self::AllReduceInto(_) => "all_reduce_into",
            Self::Reduce { .. } => "reduce",
            Self::ReduceScatterBase(_) => "reduce_scatter_base",
            Self::ReduceScatterSplit { .. } => "reduce_scatter_split",
            Self::Broadcast { .. } => "broadcast",
            Self::BroadcastTensor { .. } => "broadcast_tensor",
            Self::BroadcastVec { .. } => "broadcast_vec",
            Self::AllGatherBase => "all_gather_base",
            Self::AllGatherInPlace => "all_gather_in_place",
            Self::AllGatherCat { .. } => "all_gather_cat",
            Self::Gather { .. } => "gather",
            Self::Scatter { .. } => "scatter",
            Self::AllToAll => "all_to_all",
            Self::AllToAllSplit { .. } => "all_to_all_split",
            Self::Send => "send",
            Self::RecvTensor => "recv_tensor",
            Self::SendRecv { .. } => "send_recv",
            Self::Exchange => "exchange",
            Self::JittorAllReduce(_) => "jittor_all_reduce",
            Self::JittorReduce { .. } => "jittor_reduce",
            Self::JittorBroadcast { .. } => "jittor_broadcast",
        }
    }

    /// The operator, if this is a reduction.
    pub fn op(&self) -> Option<ReduceOp> {
        match *self {
            Self::AllReduce(op)
            | Self::AllReduceInto(op)
            | Self::Reduce { op, .. }
            | Self::ReduceScatterBase(op)
            | Self::ReduceScatterSplit { op, .. }
            | Self::JittorAllReduce(op)
            | Self::JittorReduce { op, .. } => Some(op),
            _ => None,
        }
    }

    /// Whether all ranks agree on it before it runs, unlike on sends and receives.
    pub fn is_collective(&self) -> bool {
        !matches!(self, Self::Send | Self::RecvTensor | Self::SendRecv { .. } | Self::Exchange)
    }

    /// Whether there is a `start_*` form.
    pub fn can_start(&self) -> bool {
        matches!(
            self,
            Self::Barrier
                | Self::AllReduce(_)
                | Self::Broadcast { .. }
                | Self::BroadcastTensor { .. }
                | Self::AllGatherBase
                | Self::ReduceScatterBase(_)
                | Self::Send
                | Self::RecvTensor
        )
    }

    /// What a rank's output buffer holds before the call: the input, for one that works in place.
    pub fn initial_output(&self, input: &Array, rank: usize, ranks: usize) -> Array {
        let mut shape = input.shape.clone();
        match self {
            Self::AllReduce(_) | Self::Reduce { .. } | Self::Broadcast { .. } => {
                return input.clone();
            }
            Self::BroadcastVec { root } if rank == *root => return input.clone(),
            Self::AllGatherInPlace => {
                let mut parts = vec![Array::blank(input.dtype, &shape); ranks];
                parts[rank] = input.clone();
                return Array::concat(&parts, 0);
            }
            Self::AllGatherBase | Self::Gather { .. } if shape.is_empty() => shape.push(ranks),
            Self::AllGatherBase | Self::Gather { .. } => shape[0] *= ranks,
            Self::ReduceScatterBase(_) | Self::Scatter { .. } => shape[0] /= ranks,
            Self::AllReduceInto(_)
            | Self::AllToAll
            | Self::Send
            | Self::SendRecv { .. }
            | Self::Exchange => {}
            // The call makes or resizes its output.
            _ => shape = vec![rank + 1],
        }
        Array::blank(input.dtype, &shape)
    }
}
