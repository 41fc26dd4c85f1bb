//! What a seed means to the run of failed GPU work on a 2 x 2 mesh. The ranks and their test both need it.

use comm_core::base::mix;

/// Ranks 0 and 1 are one machine's, and 2 and 3 the other's.
pub const RANKS: usize = 4;

/// What goes wrong on one rank.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// A kernel stalls until its deadline.
    Stall,
    /// A kernel stalls, and NCCL reports an error.
    NetworkError,
    /// A kernel stalls, and the program aborts its communicator.
    Abort,
    /// A kernel stalls, and the process is killed.
    Kill,
}

/// What a rank's buffers are, and how it reads them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reader {
    /// With `Tensor::to_vec`.
    Tensor,
    /// With cudarc, after a `synchronize` of both communicators.
    SliceAfterSynchronize,
    /// With cudarc alone.
    Slice,
    /// With cudarc, from `Tensor::as_cuda_view`.
    ViewOfTensor,
}

/// One call of every rank's, with its peer along an axis.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    /// 0 is across the machines, and 1 within each.
    pub axis: usize,
    /// Whether the two swap their inputs in messages. Otherwise they sum them.
    pub is_swap: bool,
}

impl Call {
    /// The output of `rank`, given every rank's input.
    pub fn result(&self, rank: usize, inputs: &[Vec<i32>]) -> Vec<i32> {
        let theirs = &inputs[rank ^ (2 >> self.axis)];
        if self.is_swap {
            return theirs.clone();
        }
        inputs[rank].iter().zip(theirs).map(|(own, their)| own + their).collect()
    }
}

/// One run.
#[derive(Clone, Debug)]
pub struct Plan {
    /// Each takes the last one's output.
    pub calls: Vec<Call>,
    /// By rank.
    pub readers: [Reader; RANKS],
    /// What goes wrong.
    pub fault: Fault,
    /// The rank that has the fault.
    pub victim: usize,
    /// The index of the call that has the fault, which strikes its first kernel.
    pub faulty_call: usize,
    /// For how many milliseconds no news passes between the machines.
    pub delay_millis: u64,
}

impl Plan {
    /// The plan for `seed`.
    pub fn new(seed: u64) -> Self {
        let mut state = seed;
        let mut below = |limit: usize| {
            state = mix(state, 0x9e37_79b9_7f4a_7c15);
            (state >> 32) as usize % limit
        };
        let count = 2 + below(5);
        let calls: Vec<_> =
            (0..count).map(|_| Call { axis: below(2), is_swap: below(4) == 0 }).collect();
        let readers =
            [Reader::Tensor, Reader::SliceAfterSynchronize, Reader::Slice, Reader::ViewOfTensor];
        // In half of the runs every rank reads in a way that gives it the error.
        let kinds = [2, 4][below(2)];
        let faulty_call = below(count);
        Self {
            readers: std::array::from_fn(|_| readers[below(kinds)]),
            fault: [Fault::Stall, Fault::NetworkError, Fault::Abort, Fault::Kill][below(4)],
            victim: below(RANKS),
            faulty_call,
            delay_millis: below(5001) as u64,
            calls,
        }
    }

    /// Whether every rank that is not killed must outlive the fault, since none reads without asking.
    pub fn lets_all_recover(&self) -> bool {
        let asks = |reader| matches!(reader, &Reader::Tensor | &Reader::SliceAfterSynchronize);
        self.readers.iter().all(asks)
    }
}
