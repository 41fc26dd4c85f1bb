//! The ways in which `refusals` spoils a good call.

use comm_api::{DType, ReduceOp};

use crate::reference::array::Array;
use crate::reference::is_defined;
use crate::reference::operation::Operation;

/// A call on one rank.
#[derive(Clone)]
pub(super) struct Attempt {
    pub operation: Operation,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub label: String,
    /// Spoils the output buffer, after it is made to fit.
    pub spoil_out: Option<fn(Array) -> Array>,
}

/// One way to spoil a call. `change` returns `None` if it does not apply to the call, or else the
/// words that the error must have.
pub(super) struct Defect {
    pub name: &'static str,
    pub change: fn(&mut Attempt, usize) -> Option<Vec<String>>,
}

fn words<const N: usize>(words: [&dyn ToString; N]) -> Option<Vec<String>> {
    Some(words.map(ToString::to_string).into())
}

pub(super) fn root_of(operation: &mut Operation) -> Option<&mut usize> {
    use Operation::*;
    match operation {
        Reduce { root, .. } | Gather { root } | Scatter { root } | Broadcast { root } => Some(root),
        BroadcastTensor { root } | BroadcastVec { root } => Some(root),
        GatherCat { root, .. } | ScatterSplit { root, .. } => Some(root),
        JittorReduce { root, .. } | JittorBroadcast { root } => Some(root),
        _ => None,
    }
}

fn op_of(operation: &mut Operation) -> Option<&mut ReduceOp> {
    use Operation::*;
    match operation {
        AllReduce(op) | AllReduceInto(op) | ReduceScatterBase(op) | JittorAllReduce(op) => Some(op),
        Scan(op) | ExclusiveScan(op) => Some(op),
        Reduce { op, .. } | ReduceScatterSplit { op, .. } | JittorReduce { op, .. } => Some(op),
        _ => None,
    }
}

fn dim_of(operation: &mut Operation) -> Option<&mut usize> {
    match operation {
        Operation::AllGatherCat { dim } | Operation::ReduceScatterSplit { dim, .. } => Some(dim),
        Operation::GatherCat { dim, .. } | Operation::ScatterSplit { dim, .. } => Some(dim),
        _ => None,
    }
}

/// Changes every rank's list of sizes.
fn change_sizes(operation: &mut Operation, change: fn(&mut Vec<usize>)) -> Option<()> {
    match operation {
        Operation::ReduceScatterSplit { sizes, .. } | Operation::ScatterSplit { sizes, .. } => {
            change(sizes)
        }
        Operation::AllToAllSplit { sizes } | Operation::AllToAllSplitInto { sizes, .. } => {
            sizes.iter_mut().for_each(change)
        }
        _ => return None,
    }
    Some(())
}

fn spoil_out(call: &mut Attempt, spoil: fn(Array) -> Array, word: &str) -> Option<Vec<String>> {
    use Operation::*;
    call.spoil_out = Some(spoil);
    match call.operation {
        AllReduceInto(_) | ReduceScatterBase(_) | AllGatherBase | AllToAll => {}
        Gather { .. } | Scatter { .. } | AllToAllSplitInto { .. } => {}
        _ => return None,
    }
    words([&"`out`", &word])
}

/// Whether the ranks' shapes may differ.
fn any_shape_will_do(call: &Attempt) -> bool {
    use Operation::*;
    matches!(
        call.operation,
        BroadcastTensor { .. } | BroadcastVec { .. } | ScatterSplit { .. } | Barrier
    )
}

/// Arguments that are wrong whatever the other ranks pass.
pub(super) const INVALID: &[Defect] = &[
    Defect {
        name: "root_past_the_end",
        change: |call, ranks| {
            *root_of(&mut call.operation)? = ranks;
            words([&format!("root {ranks}")])
        },
    },
    Defect {
        name: "root_of_minus_1",
        change: |call, _| {
            *root_of(&mut call.operation)? = usize::MAX;
            words([&"root", &usize::MAX])
        },
    },
    Defect {
        name: "short_out",
        change: |call, _| spoil_out(call, |out| out.cycled(0, &[out.count() - 1]), "of shape"),
    },
    Defect {
        name: "long_out",
        change: |call, _| spoil_out(call, |out| out.cycled(0, &[out.count() + 1]), "of shape"),
    },
    Defect {
        name: "flattened_out",
        change: |call, _| spoil_out(call, |out| out.cycled(0, &[out.count()]), "of shape"),
    },
    Defect {
        name: "dtype_of_out",
        change: |call, _| spoil_out(call, |out| Array { dtype: DType::U32, ..out }, "u32"),
    },
    Defect {
        name: "indivisible",
        change: |call, ranks| {
            match call.operation {
                Operation::AllToAll if ranks > 1 => call.shape = vec![ranks + 1],
                Operation::AllGatherInPlace if ranks > 1 => {
                    call.spoil_out = Some(|data| data.cycled(0, &[data.count() + 1]));
                }
                _ => return None,
            }
            words([&format!("{ranks} ranks")])
        },
    },
    Defect {
        name: "no_such_dim",
        change: |call, _| {
            *dim_of(&mut call.operation)? = 2;
            words([&"dim 2"])
        },
    },
    Defect {
        name: "too_many_sizes",
        change: |call, ranks| {
            change_sizes(&mut call.operation, |sizes| sizes.push(0))?;
            words([&format!("{} sizes", ranks + 1)])
        },
    },
    Defect {
        name: "sizes_do_not_add_up",
        change: |call, _| {
            change_sizes(&mut call.operation, |sizes| sizes[0] += 1).and(words([&"sizes"]))
        },
    },
    Defect {
        name: "sizes_overflow",
        change: |call, _| {
            // With two ranks or more, these wrap around to the right sum.
            let spoil =
                |sizes: &mut Vec<usize>| sizes.iter_mut().take(2).for_each(|s| *s += 1 << 63);
            change_sizes(&mut call.operation, spoil).and(words([&"sizes"]))
        },
    },
    Defect {
        name: "long_label",
        change: |call, _| {
            call.label = "x".repeat(comm_core::base::limits::MAX_LABEL_BYTES + 1);
            words([&"label"])
        },
    },
];

/// Operators that some dtypes do not have.
pub(super) const UNDEFINED: &[Defect] = &[
    Defect { name: "avg", change: |call, _| undefined(call, ReduceOp::Avg) },
    Defect { name: "band", change: |call, _| undefined(call, ReduceOp::BitAnd) },
    Defect { name: "bor", change: |call, _| undefined(call, ReduceOp::BitOr) },
    Defect { name: "bxor", change: |call, _| undefined(call, ReduceOp::BitXor) },
];

fn undefined(call: &mut Attempt, op: ReduceOp) -> Option<Vec<String>> {
    *op_of(&mut call.operation)? = op;
    words([&op, &call.dtype]).filter(|_| !is_defined(call.dtype, op))
}

/// Calls that are valid, but not the one that the other ranks make.
pub(super) const MISMATCHED: &[Defect] = &[
    Defect {
        name: "operation",
        change: |call, _| {
            let name = call.operation.name().trim_start_matches("jittor_");
            let name = name.trim_end_matches("_into").trim_end_matches("_in_place");
            call.operation = Operation::Barrier;
            words([&"operation", &"barrier", &name]).filter(|_| name != "barrier")
        },
    },
    Defect {
        name: "label",
        change: |call, _| {
            call.label = "grad/w1".into();
            words([&"label", &"\"grad/w1\""])
        },
    },
    Defect {
        name: "dtype",
        change: |call, _| {
            call.dtype = DType::U32;
            let has_one = !any_shape_will_do(call)
                || matches!(call.operation, Operation::BroadcastVec { .. });
            words([&"dtype", &"u32", &"i32"]).filter(|_| has_one)
        },
    },
    Defect {
        name: "op",
        change: |call, _| {
            *op_of(&mut call.operation)? = ReduceOp::Max;
            words([&"op", &"max", &"sum"])
        },
    },
    Defect {
        name: "root",
        change: |call, _| {
            *root_of(&mut call.operation)? = 0;
            words([&"root"])
        },
    },
    // Ranks whose lengths differ would choose different algorithms.
    Defect { name: "one_longer", change: |call, _| resize(call, |columns| columns + 1) },
    Defect { name: "far_longer", change: |call, _| resize(call, |columns| columns + 20_000) },
    Defect { name: "empty", change: |call, _| resize(call, |_| 0) },
    Defect {
        name: "shape",
        change: |call, _| {
            call.shape.push(1);
            // This one looks only at the count.
            let is_flat = call.operation == Operation::AllGatherInPlace;
            words([&"shape", &", 1]"]).filter(|_| !any_shape_will_do(call) && !is_flat)
        },
    },
    Defect {
        name: "sizes",
        change: |call, _| {
            let Operation::ReduceScatterSplit { sizes, .. } = &mut call.operation else {
                return None;
            };
            sizes.swap(0, 1);
            words([&"sizes"])
        },
    },
    Defect {
        name: "dim",
        change: |call, _| {
            let (Operation::AllGatherCat { dim } | Operation::GatherCat { dim, .. }) =
                &mut call.operation
            else {
                return None;
            };
            *dim = 1;
            words([&"dim"])
        },
    },
];

fn resize(call: &mut Attempt, change: fn(usize) -> usize) -> Option<Vec<String>> {
    let columns = call.shape.get_mut(1)?;
    *columns = change(*columns);
    words([&"disagree"]).filter(|_| !any_shape_will_do(call))
}
