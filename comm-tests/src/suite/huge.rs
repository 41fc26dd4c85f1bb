//! Counts and offsets past 2^31, which overflow the `int` that MPI counts in.
//!
//! These keep no second copy of a buffer: element `i` of a pattern is a function of `i`.

use comm_api::prelude::*;
use comm_api::{Device, Result};

use super::case::{Body, Case, Need, Program, Ranks};
use super::cases::Cases;
use super::context::Context;

const COUNT: usize = (1 << 31) + 4099;

/// A prime, so that an offset that wrapped at 2^31 or 2^32 reads the wrong part of a pattern.
const PERIOD: usize = 65_521;

pub(super) fn add(cases: &mut Cases) {
    let programs: [(&str, Program); 7] = [
        ("all_reduce", all_reduce),
        ("broadcast", broadcast),
        ("send", send),
        ("all_gather_in_place", all_gather_in_place),
        ("reduce_scatter_base", reduce_scatter_base),
        ("scatter", scatter),
        ("all_to_all_split", all_to_all_split),
    ];
    for (name, program) in programs {
        let case =
            Case::new(format!("huge/{name}"), Ranks::Groups(2), Body::Program(Box::new(program)));
        cases.add(case.needing(Need::Huge));
    }
}

/// One period of a pattern. Patterns add: `pattern(a) + pattern(b)` is `pattern(a + b)`.
fn pattern(scale: usize) -> Vec<u8> {
    (0..PERIOD)
        .map(|at| (crate::reference::values::mix(at as u64) as u8).wrapping_mul(scale as u8))
        .collect()
}

/// Runs of `(scale, count)`, end to end.
fn filled(cx: &Context, runs: &[(usize, usize)]) -> Result<Tensor> {
    let mut bytes = Vec::with_capacity(runs.iter().map(|(_, count)| count).sum());
    for &(scale, count) in runs {
        let period = pattern(scale);
        for start in (0..count).step_by(PERIOD) {
            bytes.extend_from_slice(&period[..PERIOD.min(count - start)]);
        }
    }
    let shape = [bytes.len()];
    Tensor::from_vec(bytes, &shape)?.into_device(cx.device)
}

fn expect_runs(cx: &mut Context, found: Tensor, runs: &[(usize, usize)]) -> Result<()> {
    let found = found.into_device(Device::Cpu)?.into_vec::<u8>()?;
    cx.expect_eq(found.len(), runs.iter().map(|(_, count)| count).sum());
    let mut at = 0;
    for &(scale, count) in runs {
        let period = pattern(scale);
        for piece in found.get(at..at + count).unwrap_or_default().chunks(PERIOD) {
            if *piece != period[..piece.len()] {
                let wrong = piece.iter().zip(&period).take_while(|(a, b)| a == b).count();
                let (expected, found) = (period[wrong], piece[wrong]);
                cx.fail(format!("element {}: expected {expected}, found {found}", at + wrong));
                return Ok(());
            }
            at += piece.len();
        }
    }
    Ok(())
}

fn all_reduce(cx: &mut Context) -> Result<()> {
    let mut data = filled(cx, &[([1, 6][cx.comm.rank()], COUNT)])?;
    cx.comm.all_reduce(&mut data, ReduceOp::Sum)?;
    expect_runs(cx, data, &[(7, COUNT)])
}

fn broadcast(cx: &mut Context) -> Result<()> {
    let mut data = filled(cx, &[([1, 3][cx.comm.rank()], COUNT)])?;
    cx.comm.broadcast(&mut data, 1)?;
    expect_runs(cx, data, &[(3, COUNT)])
}

fn send(cx: &mut Context) -> Result<()> {
    match cx.comm.rank() {
        0 => cx.comm.send(&filled(cx, &[(5, COUNT)])?, 1),
        _ => expect_runs(cx, cx.comm.recv_tensor(0)?, &[(5, COUNT)]),
    }
}

fn all_gather_in_place(cx: &mut Context) -> Result<()> {
    let scales = [[1, 0], [0, 3]][cx.comm.rank()];
    let mut data = filled(cx, &scales.map(|scale| (scale, COUNT)))?;
    cx.comm.all_gather_in_place(&mut data)?;
    expect_runs(cx, data, &[(1, COUNT), (3, COUNT)])
}

fn reduce_scatter_base(cx: &mut Context) -> Result<()> {
    let rank = cx.comm.rank();
    let input = filled(cx, &[[1, 3], [4, 8]][rank].map(|scale| (scale, COUNT)))?;
    let mut out = filled(cx, &[(0, COUNT)])?;
    cx.comm.reduce_scatter_base(&mut out, &input, ReduceOp::Sum)?;
    expect_runs(cx, out, &[([5, 11][rank], COUNT)])
}

fn scatter(cx: &mut Context) -> Result<()> {
    let rank = cx.comm.rank();
    let input = filled(cx, if rank == 0 { &[(1, COUNT), (3, COUNT)] } else { &[] })?;
    let mut out = filled(cx, &[(0, COUNT)])?;
    cx.comm.scatter(&mut out, &input, 0)?;
    expect_runs(cx, out, &[([1, 3][rank], COUNT)])
}

/// Each rank sends a huge part and keeps a small one.
fn all_to_all_split(cx: &mut Context) -> Result<()> {
    let rank = cx.comm.rank();
    let runs = [[(1, 100), (3, COUNT)], [(5, COUNT), (7, 200)]];
    let input = filled(cx, &runs[rank])?;
    let (out, sizes) = cx.comm.all_to_all_split(&input, &runs[rank].map(|(_, count)| count))?;
    cx.expect_eq(sizes, vec![runs[0][rank].1, runs[1][rank].1]);
    expect_runs(cx, out, &[runs[0][rank], runs[1][rank]])
}
