//! Cases whose answers came from torch and Jittor. oracles/recording.py describes the files.

use std::collections::HashMap;

use comm_api::{DType, ReduceOp};
use serde::Deserialize;

use super::case::{Body, Case, Mode, Ranks};
use super::cases::{Cases, call_name};
use super::given::Given;
use super::reproducible;
use crate::reference::array::Array;
use crate::reference::operation::Operation;

macro_rules! recordings {
    ($($ranks:literal)*) => {[$([
        include_str!(concat!("../../oracles/recordings/torch-", $ranks, ".jsonl")),
        include_str!(concat!("../../oracles/recordings/torch-brief-", $ranks, ".jsonl")),
        include_str!(concat!("../../oracles/recordings/jittor-", $ranks, ".jsonl")),
    ]),*]};
}
const RECORDINGS: [[&str; 3]; 5] = recordings!(1 2 3 4 5);

#[derive(Deserialize)]
struct Pool<'a> {
    pool: &'a str,
    dtype: &'a str,
    ranks: Vec<&'a str>,
}

#[derive(Deserialize)]
struct Call<'a> {
    case: &'a str,
    oracle: &'a str,
    dtype: &'a str,
    values: &'a str,
    shapes: Vec<Vec<usize>>,
    op: Option<&'a str>,
    root: Option<usize>,
    dim: Option<usize>,
    sizes: Option<Vec<Vec<usize>>>,
    room: Option<usize>,
    out: Vec<Option<Answer<'a>>>,
}

#[derive(Deserialize)]
struct Answer<'a> {
    dtype: &'a str,
    shape: Vec<usize>,
    hex: &'a str,
}

/// The oracle of one recorded answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Oracle {
    /// torch.distributed, which adds floats in an order of its own.
    Gloo,
    /// torch's left fold in one process, which is what reproducible mode promises.
    Fold,
    /// Jittor, which adds in MPI's order and multiplies by a rounded `1/n` for a mean.
    Jittor,
}

/// Adds every recorded case. A world of over five ranks runs them in groups of five.
pub(super) fn add(cases: &mut Cases) {
    let ranks = cases.ranks.min(RECORDINGS.len());
    let files = [("torch", false), ("torch", true), ("jittor", false)];
    for ((library, is_brief), text) in files.into_iter().zip(RECORDINGS[ranks - 1]) {
        let mut pools = HashMap::new();
        for line in text.lines().skip(1) {
            if line.starts_with(r#"{"pool""#) {
                let Pool { pool, dtype, ranks } = serde_json::from_str(line).expect("a pool");
                let inputs: Vec<_> = ranks.iter().map(|hex| decode(dtype, hex)).collect();
                pools.insert((dtype, pool), inputs);
                continue;
            }
            let call: Call = serde_json::from_str(line).expect("a recorded call");
            let pool = &pools[&(call.dtype, call.values)];
            let inputs: Vec<_> = (pool.iter().zip(call.shapes.iter().cycle()))
                .map(|(pool, shape)| pool.cycled(0, shape))
                .collect();
            let answers = (call.out.iter())
                .map(|out| out.as_ref().map(|out| decode(out.dtype, out.hex).reshaped(&out.shape)))
                .collect();
            let oracle = match call.oracle {
                "gloo" | "bytes" | "coalesced" => Oracle::Gloo,
                "fold" => Oracle::Fold,
                _ => Oracle::Jittor,
            };
            let operation = call.operation();
            let what = call_name(&operation, inputs[0].dtype, &inputs[0].shape);
            let name = format!("{library}/{what}/{}/{}", call.values, call.oracle);
            let given = Given { operation, inputs, answers, oracle: Some(oracle) };
            // The values whose result depends most on the order.
            if let ("fold", "cancelling", _) | ("fold", "rough", Some("prod")) =
                (call.oracle, call.values, call.op)
                && call.shapes[0] == [4, 15]
            {
                reproducible::add(cases, &given);
            }
            let case = Case::new(name, Ranks::Groups(ranks), Body::Given(given));
            match call.oracle {
                "coalesced" => cases.add_in_modes(case, &[Mode::Coalesced]),
                _ if is_brief => cases.add_in_modes(case, &[Mode::Blocking]),
                _ => cases.add_in_every_mode(case),
            }
        }
    }
}

impl Call<'_> {
    fn operation(&self) -> Operation {
        let op = || self.op.and_then(|op| op.parse::<ReduceOp>().ok()).expect("an op");
        let (root, dim) = (self.root.unwrap_or(0), self.dim.unwrap_or(0));
        let sizes = || self.sizes.clone().expect("sizes");
        match self.case {
            "all_reduce" => Operation::AllReduce(op()),
            "reduce" => Operation::Reduce { op: op(), root },
            "reduce_scatter_base" => Operation::ReduceScatterBase(op()),
            "reduce_scatter_split" => {
                Operation::ReduceScatterSplit { op: op(), dim, sizes: sizes().remove(0) }
            }
            "broadcast" => Operation::Broadcast { root },
            "all_gather_base" => Operation::AllGatherBase,
            "all_gather_cat" => Operation::AllGatherCat { dim },
            "gather" => Operation::Gather { root },
            "scatter" => Operation::Scatter { root },
            "all_to_all" => Operation::AllToAll,
            "all_to_all_split" => Operation::AllToAllSplit { sizes: sizes() },
            "all_to_all_split_into" => {
                Operation::AllToAllSplitInto { sizes: sizes(), room: self.room.expect("room") }
            }
            "gather_cat" => Operation::GatherCat { dim, root },
            "scatter_split" => Operation::ScatterSplit { dim, sizes: sizes().remove(0), root },
            "scan" => Operation::Scan(op()),
            "exclusive_scan" => Operation::ExclusiveScan(op()),
            "send" => Operation::Send,
            "send_recv" => Operation::SendRecv { shift: 1 },
            "jittor_all_reduce" => Operation::JittorAllReduce(op()),
            "jittor_reduce" => Operation::JittorReduce { op: op(), root },
            "jittor_broadcast" => Operation::JittorBroadcast { root },
            other => panic!("a recording has the unknown operation {other}"),
        }
    }
}

fn decode(dtype: &str, hex: &str) -> Array {
    let dtype: DType = dtype.parse().expect("a dtype");
    let bytes = hex::decode(hex).expect("hex digits");
    Array { dtype, shape: vec![bytes.len() / dtype.size()], bytes }
}
