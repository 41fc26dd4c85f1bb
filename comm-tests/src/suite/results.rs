//! Bugs that users of torch, NCCL, MPI and Jittor have met, each with its right result.

use comm_api::ErrorKind::{InvalidArgument, Mismatch};
use comm_api::prelude::*;
use comm_api::{Element, Result, bf16, f16};

use super::case::Ranks::{AtLeast, Groups};
use super::case::{Body, Case, Need};
use super::cases::Cases;
use super::context::Context;
use super::given::Given;
use crate::reference::array::Array;
use crate::reference::operation::Operation;

pub(super) fn add(cases: &mut Cases) {
    arithmetic(cases);
    shapes(cases);
    cases.add_program("results/lengths_differ", AtLeast(2), lengths_differ);
    cases.add_program("results/dtypes_differ", AtLeast(2), dtypes_differ);
    cases.add_program("results/every_rank_is_root", AtLeast(2), every_rank_is_root);
    cases.add_program("results/operations_differ", AtLeast(2), operations_differ);
    cases.add_program("results/labels_swapped", AtLeast(2), labels_swapped);
    cases.add_program("results/one_output_too_short", AtLeast(1), one_output_too_short);
    cases.add_program("results/root_has_no_tensor", AtLeast(1), root_has_no_tensor);
    cases.add_program("results/wrong_receives", Groups(2), wrong_receives);
    cases.add_program("results/scatter_of_a_scalar", AtLeast(1), scatter_of_a_scalar);
    cases.add_program("results/concatenated_or_stacked", AtLeast(1), concatenated_or_stacked);
    cases.add_program("results/group_broadcast", Groups(4), group_broadcast);
    cases.add_program("results/running_sum", Groups(2), running_sum);
    cases.add_program("results/transpose", AtLeast(1), transpose);
}

/// A call with one input for each rank, after which every rank has `answer`.
fn row(name: &str, operation: Operation, inputs: Vec<Array>, answer: Array) -> Case {
    let ranks = Groups(inputs.len());
    let given = Given { operation, inputs, answers: vec![Some(answer)], oracle: None };
    Case::new(format!("results/{name}"), ranks, Body::Given(given))
}

/// An all-reduce of one value from each rank, at lengths around a vector's width and at a long one.
fn everywhere<T: Element>(name: &str, op: ReduceOp, values: &[T], answer: T) -> [Case; 6] {
    [1, 15, 16, 17, 67, 1000].map(|length| {
        let filled = |value: &T| Array::of(&vec![*value; length]);
        let name = format!("{name}/{}/{op}/{length}", T::DTYPE);
        row(&name, Operation::AllReduce(op), values.iter().map(filled).collect(), filled(&answer))
    })
}

fn arithmetic(cases: &mut Cases) {
    use ReduceOp::{Avg, Max, Min, Prod, Sum};
    const BIG: i64 = (1 << 53) + 1;
    let (half, brain) = (f16::from_f32, bf16::from_f32);
    let mut rows = vec![
        everywhere("wraps", Sum, &[200u8, 100], 44),
        everywhere("wraps", Sum, &[120i8, 100], -36),
        everywhere("wraps", Sum, &[16384i16, 16384], -32768),
        everywhere("unsigned", Min, &[0, u8::MAX], 0),
        everywhere("unsigned", Max, &[0, u8::MAX], u8::MAX),
        everywhere("unsigned", Min, &[0, u32::MAX], 0),
        everywhere("unsigned", Max, &[0, u32::MAX], u32::MAX),
        everywhere("unsigned", Min, &[0, u64::MAX], 0),
        everywhere("unsigned", Max, &[0, u64::MAX], u64::MAX),
        everywhere("past_2^53", Sum, &[BIG, BIG + 1], 18_014_398_509_481_987),
        everywhere("past_2^53", Avg, &[BIG, BIG + 4], 9_007_199_254_740_995),
        everywhere("no_overflow", Avg, &[half(40000.0); 2], half(40000.0)),
        everywhere("rounds_once", Sum, &[256.0, 1.0, 1.0].map(brain), brain(258.0))
            .map(|case| case.needing(Need::CpuRounding)),
    ];
    for at in 0..4 {
        let (name, mut values) = (format!("nan_on_rank{at}"), vec![1.0f32, 3.0, 4.0]);
        values.insert(at, f32::NAN);
        rows.push(everywhere(&name, Min, &values, 1.0));
        rows.push(everywhere(&name, Max, &values, 4.0));
    }

    let halves = || vec![Array::of(&[1i32, -1]), Array::of(&[2i32, -2])];
    let (t, f) = (true, false);
    let flags = || vec![Array::of(&[t, t, f, f]), Array::of(&[t, f, t, f])];
    let others = [
        row("avg_truncates", Operation::AllReduce(Avg), halves(), Array::of(&[1i32, -1])),
        row("jittor_mean", Operation::JittorAllReduce(Avg), halves(), Array::of(&[1.5f32, -1.5])),
        row("bool_sum", Operation::AllReduce(Sum), flags(), Array::of(&[t, t, t, f])),
        row("bool_prod", Operation::AllReduce(Prod), flags(), Array::of(&[t, f, f, f])),
    ];
    rows.into_iter().flatten().chain(others).for_each(|case| cases.add_in_every_mode(case));
}

fn shapes(cases: &mut Cases) {
    let sum = || Operation::AllReduce(ReduceOp::Sum);
    let empty = Array::of::<f32>(&[]).reshaped(&[1, 0, 2]);
    let scalar = |value: f32| Array::of(&[value]).reshaped(&[]);
    let parts = vec![Array::of(&[1, 2, 3]), Array::of::<i32>(&[]), Array::of(&[4, 5])];
    for case in [
        row("empty", sum(), vec![empty.clone(); 3], empty),
        row("scalar", sum(), [1.0, 2.0, 4.0].map(scalar).into(), scalar(7.0)),
        row("empty_part", Operation::AllGatherCat { dim: 0 }, parts, Array::of(&[1, 2, 3, 4, 5])),
    ] {
        cases.add_in_every_mode(case);
    }
}

fn lengths_differ(cx: &mut Context) -> Result<()> {
    let (comm, rank, _) = cx.parts();
    let values = &[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0][..if rank == 0 { 4 } else { 6 }];
    let mut data = cx.tensor(values)?;
    cx.expect_error(
        comm.all_reduce(&mut data, ReduceOp::Sum),
        Mismatch,
        &["length", "has 4", " 6"],
    );
    cx.expect(&data, values)?;
    cx.expect_usable()
}

fn dtypes_differ(cx: &mut Context) -> Result<()> {
    let (comm, rank, _) = cx.parts();
    let mut data = cx.blank(if rank == 0 { DType::F32 } else { DType::I32 }, &[1])?;
    cx.expect_error(comm.all_reduce(&mut data, ReduceOp::Sum), Mismatch, &["dtype", "f32", "i32"]);
    cx.expect_blank(&data)?;
    cx.expect_usable()
}

fn every_rank_is_root(cx: &mut Context) -> Result<()> {
    let (comm, rank, _) = cx.parts();
    let mut data = cx.blank(DType::I32, &[3])?;
    cx.expect_error(comm.reduce(&mut data, ReduceOp::Sum, rank), Mismatch, &["root"]);
    cx.expect_blank(&data)?;
    cx.expect_usable()
}

fn operations_differ(cx: &mut Context) -> Result<()> {
    let (comm, rank, _) = cx.parts();
    let values = [rank as i32, 7];
    let mut data = cx.tensor(&values)?;
    let result = match rank {
        0 => comm.broadcast(&mut data, 0),
        _ => comm.all_reduce(&mut data, ReduceOp::Sum),
    };
    cx.expect_error(result, Mismatch, &["broadcast", "all_reduce"]);
    cx.expect(&data, &values)?;
    cx.expect_usable()
}

/// As when ranks walk a `HashMap` of gradients.
fn labels_swapped(cx: &mut Context) -> Result<()> {
    let (comm, rank, _) = cx.parts();
    for label in if rank == 0 { ["a", "b"] } else { ["b", "a"] } {
        let mut data = cx.blank(DType::I32, &[2, 2])?;
        let result = comm.labeled(label).all_reduce(&mut data, ReduceOp::Sum);
        cx.expect_error(result, Mismatch, &["label", "\"a\"", "\"b\""]);
        cx.expect_blank(&data)?;
    }
    cx.expect_usable()
}

fn one_output_too_short(cx: &mut Context) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    let mut out = cx.blank(DType::I32, &[3 * ranks - usize::from(rank == 0)])?;
    let result = comm.all_gather_base(&mut out, &cx.tensor(&[1, 2, 3])?);
    let kind = if rank == 0 { InvalidArgument } else { Mismatch };
    cx.expect_error(result, kind, &["rank 0", &format!("{} i32", 3 * ranks - 1)]);
    cx.expect_blank(&out)?;
    cx.expect_usable()
}

fn root_has_no_tensor(cx: &mut Context) -> Result<()> {
    let (comm, rank, _) = cx.parts();
    let kind = if rank == 0 { InvalidArgument } else { Mismatch };
    cx.expect_error(comm.broadcast_tensor(None, 0), kind, &["rank 0", "None"]);
    cx.expect_error(comm.start_broadcast_tensor(None, 0).wait(), kind, &["rank 0", "None"]);
    cx.expect_usable()
}

fn wrong_receives(cx: &mut Context) -> Result<()> {
    let (comm, rank, _) = cx.parts();
    let message = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0].map(bf16::from_f32);
    if rank == 0 {
        return comm.send(&cx.tensor(&message)?, 1);
    }
    for length in [4, 16] {
        let mut out = cx.blank(DType::BF16, &[length])?;
        cx.expect_error(comm.recv(&mut out, 0), Mismatch, &["8 bf16", &format!("{length} bf16")]);
        cx.expect_blank(&out)?;
    }
    cx.expect(&comm.recv_tensor(0)?, &message)
}

fn scatter_of_a_scalar(cx: &mut Context) -> Result<()> {
    let (mut out, input) = (cx.blank(DType::F32, &[])?, cx.shaped(&[1.0f32], &[])?);
    let result = cx.comm.reduce_scatter_base(&mut out, &input, ReduceOp::Sum);
    cx.expect_error(result, InvalidArgument, &["shape []"]);
    cx.expect_blank(&out)?;
    cx.expect_usable()
}

fn concatenated_or_stacked(cx: &mut Context) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    let all: Vec<u32> = (0..3 * ranks as u32).collect();
    let own = &all[3 * rank..][..3];
    for shape in [&[3 * ranks][..], &[ranks, 3]] {
        let mut whole = cx.blank(DType::U32, shape)?;
        comm.all_gather_base(&mut whole, &cx.tensor(own)?)?;
        cx.expect_array(&whole, Array::of(&all).reshaped(shape))?;

        let mut part = cx.blank(DType::U32, &[3])?;
        comm.reduce_scatter_base(&mut part, &whole, ReduceOp::Max)?;
        cx.expect(&part, own)?;
    }
    Ok(())
}

fn group_broadcast(cx: &mut Context) -> Result<()> {
    let (comm, rank, _) = cx.parts();
    let values = |rank: usize| [rank as i32, 10 * rank as i32 + 1];
    let mut data = cx.tensor(&values(rank))?;
    if let Some(group) = comm.split((rank % 2 == 1).then_some(0), rank)? {
        group.broadcast(&mut data, 1)?;
    }
    cx.expect(&data, &values(if rank % 2 == 1 { 3 } else { rank }))
}

/// Jittor hangs here, since a rank that does not read a result never makes the call.
fn running_sum(cx: &mut Context) -> Result<()> {
    let (comm, rank, _) = cx.parts();
    let (mut sum, mut totals) = (0, Vec::new());
    for row in (rank as i32..=9).step_by(2).map(|i| [i; 3]) {
        sum += row.iter().sum::<i32>();
        let mut total = cx.blank(DType::I32, &[1])?;
        comm.all_reduce_into(&mut total, &cx.tensor(&[sum])?, ReduceOp::Sum)?;
        if rank == 0 {
            totals.extend(total.to_vec::<i32>()?);
        }
    }
    if rank == 0 {
        cx.expect_eq(totals, vec![3, 18, 45, 84, 135]);
    }
    Ok(())
}

/// An `ndarray` is host memory, whatever the device under test.
fn transpose(cx: &mut Context) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    let matrix =
        |scale| ndarray::Array::from_shape_fn((2, 5), |(i, j)| (scale * (5 * i + j)) as u32);
    let logical = [0u32, 5, 1, 6, 2, 7, 3, 8, 4, 9];

    let mut out = cx.blank(DType::U32, &[5, 2])?;
    comm.all_reduce_into(&mut out, &matrix(usize::from(rank == 0)).t(), ReduceOp::Sum)?;
    cx.expect_array(&out, Array::of(&logical).reshaped(&[5, 2]))?;

    let mut written = matrix(0);
    comm.all_reduce_into(&mut written.view_mut().reversed_axes(), &out, ReduceOp::Sum)?;
    cx.expect_eq(written, matrix(ranks));
    Ok(())
}
