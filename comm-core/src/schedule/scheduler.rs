//! Opens each collective with the agreement, and then runs the schedule for its pattern.

use super::agreement::InputOffsets;
use super::{Execution, Stages, Topology, Wire};
use crate::backend::{Buffers, Call, Pattern, Scratch, Verdict};
use crate::base::Result;
use crate::kernel::Reducer;

/// Runs one rank's collectives, and keeps their scratch memory between calls.
pub struct Scheduler {
    topology: Topology,
    reducer: Reducer,
    offsets: InputOffsets,
    /// Holds parts that are packed or widened before they are sent.
    packed: Scratch,
    /// Holds received operands until they are reduced.
    arriving: Scratch,
    stages: Stages,
}

impl Scheduler {
    /// Makes the scheduler of the rank that `topology` belongs to.
    pub fn new(topology: Topology) -> Self {
        Self {
            topology,
            reducer: Reducer::default(),
            offsets: InputOffsets::default(),
            packed: Scratch::default(),
            arriving: Scratch::default(),
            stages: Stages::default(),
        }
    }

    /// Agrees on `call` and runs it.
    pub fn run(&mut self, wire: &mut dyn Wire, call: &Call, data: Buffers) -> Result<Verdict> {
        let Self { topology, reducer, offsets, packed, arriving, stages } = self;
        let rank = topology.rank;
        let size = topology.all.len();
        let mut run = Execution { wire, call, topology, reducer, arriving, rank, size };
        // `offsets` is `Some` for a small call, whose data travels inside the agreement. For a
        // large call it is `None`, and the data moves in separate transfers afterwards.
        let offsets = offsets.of(&run, &data);
        if offsets.is_none() {
            run.wire.expect_transfers()?;
        }
        if run.agree(offsets, &data)? == Verdict::Differ {
            return Ok(Verdict::Differ);
        }
        if let Some(offsets) = offsets {
            run.finish_small(offsets, data);
            return Ok(Verdict::Done);
        }
        match call.pattern {
            Pattern::Barrier => {}
            Pattern::AllReduce(reduction) => run.reduce(reduction, None, data, packed, stages)?,
            Pattern::Reduce { reduction, root } => {
                run.reduce(reduction, Some(root), data, packed, stages)?
            }
            Pattern::ReduceScatter(reduction, parts) => {
                run.reduce_scatter(reduction, parts, data, packed, stages)?
            }
            Pattern::Broadcast { root } => run.broadcast(root, data.output)?,
            Pattern::AllGather(parts) => run.all_gather(parts, data, stages)?,
            Pattern::Gather { root } => run.gather(root, data, packed)?,
            Pattern::Scatter { root } => run.scatter(root, data, packed)?,
            Pattern::AllToAll { send, recv, longest } => {
                run.all_to_all(data, &|to| send.range(to), &|from| recv.range(from), longest)?;
            }
        }
        Ok(Verdict::Done)
    }
}
