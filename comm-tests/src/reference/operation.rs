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
    Scan(ReduceOp),
    ExclusiveScan(ReduceOp),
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
    /// As `AllToAllSplit`, into an output of `room` rows.
    AllToAllSplitInto {
        sizes: Vec<Vec<usize>>,
        room: usize,
    },
    GatherCat {
        dim: usize,
        root: usize,
    },
    ScatterSplit {
        dim: usize,
        sizes: Vec<usize>,
        root: usize,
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
            Self::AllToAllSplitInto { .. } => "all_to_all_split_into",
            Self::GatherCat { .. } => "gather_cat",
            Self::ScatterSplit { .. } => "scatter_split",
            Self::Scan(_) => "scan",
            Self::ExclusiveScan(_) => "exclusive_scan",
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
            | Self::Scan(op)
            | Self::ExclusiveScan(op)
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
        !matches!(self, Self::SendRecv { .. } | Self::Exchange)
            && !self.name().starts_with("jittor")
    }

    /// Whether it can be an entry of a coalesced list.
    pub fn can_coalesce(&self) -> bool {
        use Operation::*;
        matches!(self, AllReduce(_) | AllReduceInto(_) | Reduce { .. } | ReduceScatterBase(_))
            || matches!(self, Broadcast { .. } | AllGatherBase | AllGatherInPlace)
            || matches!(self, Gather { .. } | Scatter { .. } | AllToAll)
    }

    /// Whether each of its cases is also run started. All started calls share one mechanism, so to save
    /// time the others are started in only a few cases.
    pub fn is_tried_in_every_mode(&self) -> bool {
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
            Self::Scan(_) | Self::ExclusiveScan(_) => return input.clone(),
            Self::AllToAllSplitInto { room, .. } => shape[0] = *room,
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
