//! The gradient of each differentiable call, against the same computation in one process.

use candle_core::{Result, Tensor, Var};
use comm_candle::Comm;
use comm_candle::ReduceOp::{Avg, Max, Sum};
use comm_candle::comm_api::{ErrorKind, parallel::shares};

use crate::{assert_close, assert_fails, flat, is_last, on_ranks, values};

/// A loss that differs by `seed`, and whose gradient depends on every element of `output`.
pub fn loss(output: &Tensor, seed: usize) -> Result<Tensor> {
    (output.sin()? * values(50 + seed, output.shape())?)?.sum_all()
}

#[derive(Clone, Copy, PartialEq)]
enum Loss {
    SumOfEachRanks,
    OneOnAllRanks,
}

/// `alone` makes a rank's output of all ranks' inputs, with candle's own ops.
#[track_caller]
fn check(
    kind: Loss,
    shape: impl Fn(usize) -> (usize, usize) + Sync,
    together: impl Fn(&Comm, &Tensor) -> Result<Tensor> + Sync,
    alone: impl Fn(&Comm, &[Tensor], usize) -> Result<Tensor> + Sync,
) {
    on_ranks(&[1, 2, 3], |comm| {
        let variable = |rank| Ok(Var::from_tensor(&values(rank, shape(rank))?)?.into_inner());
        let all = (0..comm.size()).map(variable).collect::<Result<Vec<_>>>()?;
        let (losses, seed) = match kind {
            Loss::SumOfEachRanks => (comm.size(), comm.rank()),
            Loss::OneOnAllRanks => (1, 0),
        };
        let losses = (0..losses).map(|rank| loss(&alone(comm, &all, rank)?, rank));
        let expected =
            Tensor::stack(&losses.collect::<Result<Vec<_>>>()?, 0)?.sum_all()?.backward()?;

        let own = &all[comm.rank()];
        let output = together(comm, own)?;
        assert_close(&output, &alone(comm, &all, comm.rank())?);
        let found = loss(&output, seed)?.backward()?;
        assert_close(found.get(own).unwrap(), expected.get(own).unwrap());
        Ok(())
    });
}

fn sum(all: &[Tensor]) -> Result<Tensor> {
    Tensor::stack(all, 0)?.sum(0)
}

fn share(comm: &Comm, of: &Tensor, dim: usize, rank: usize) -> Result<Tensor> {
    let range = shares(comm.raw(), of.dim(dim)?).swap_remove(rank);
    of.narrow(dim, range.start, range.len())
}

#[test]
fn all_reduce() {
    for op in [Sum, Avg] {
        let alone = |_: &Comm, all: &[Tensor], _| {
            sum(all)? / if op == Avg { all.len() as f64 } else { 1.0 }
        };
        check(Loss::SumOfEachRanks, |_| (2, 3), |comm, x| comm.all_reduce(x, op), alone);
    }
}

#[test]
fn all_gather() {
    let uneven = |rank: usize| [3, 1, 2][rank];
    let each = Loss::SumOfEachRanks;
    check(
        each,
        |rank| (uneven(rank), 2),
        |comm, x| comm.all_gather(x, 0),
        |_, all, _| Tensor::cat(all, 0),
    );
    check(
        each,
        |rank| (2, uneven(rank)),
        |comm, x| comm.all_gather(x, 1),
        |_, all, _| Tensor::cat(all, 1),
    );
    check(
        each,
        |_| (2, 3),
        |comm, x| comm.all_gather(&x.t()?, 0),
        |_, all, _| Tensor::cat(all, 1)?.t(),
    );
    check(each, |_| (2, 3), |comm, x| comm.all_gather_stack(x), |_, all, _| Tensor::stack(all, 0));
}

#[test]
fn a_rank_with_no_rows_still_gives_its_losss_gradient() {
    on_ranks(&[3], |comm| {
        let own = Var::from_tensor(&values(comm.rank(), ([2, 0, 1][comm.rank()], 2))?)?;
        let grads =
            (comm.all_gather(&own, 0)? * (1 + comm.rank()) as f64)?.sum_all()?.backward()?;
        assert_close(grads.get(&own).unwrap(), &(own.ones_like()? * 6.0)?);
        Ok(())
    });
}

#[test]
fn reduce_scatter() {
    for (dim, op) in [(0, Sum), (0, Avg), (1, Sum), (1, Avg)] {
        let alone = |comm: &Comm, all: &[Tensor], rank| {
            share(comm, &sum(all)?, dim, rank)? / if op == Avg { all.len() as f64 } else { 1.0 }
        };
        check(Loss::SumOfEachRanks, |_| (6, 5), |comm, x| comm.reduce_scatter(x, dim, op), alone);
    }
}

#[test]
fn all_to_all() {
    let alone = |comm: &Comm, all: &[Tensor], rank| {
        let parts = all.iter().map(|it| share(comm, it, 0, rank));
        Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 0)
    };
    check(Loss::SumOfEachRanks, |_| (6, 2), |comm, x| comm.all_to_all(x), alone);
    let uneven = |comm: &Comm, x: &Tensor| {
        let sizes: Vec<_> = shares(comm.raw(), x.dim(0)?).iter().map(|it| it.len()).collect();
        Ok(comm.all_to_all_split(x, &sizes)?.0)
    };
    check(Loss::SumOfEachRanks, |rank| ([7, 4, 11][rank], 2), uneven, alone);
}

#[test]
fn reduce_from_and_gather_from() {
    let one = Loss::OneOnAllRanks;
    check(one, |_| (2, 3), |comm, x| comm.reduce_from(x), |_, all, _| sum(all));
    check(
        one,
        |rank| (2, 3 - rank),
        |comm, x| comm.gather_from(x, 1),
        |_, all, _| Tensor::cat(all, 1),
    );
}

#[test]
fn copy_to() {
    on_ranks(&[1, 2, 3], |comm| {
        let same = Var::from_tensor(&values(0, (2, 3))?)?;
        let found = loss(&comm.copy_to(&same.t()?)?, comm.rank())?.backward()?;
        let losses = (0..comm.size()).map(|rank| loss(&same.t()?, rank));
        let expected = sum(&losses.collect::<Result<Vec<_>>>()?)?.backward()?;
        assert_close(found.get(&same).unwrap(), expected.get(&same).unwrap());
        Ok(())
    });
}

#[test]
fn a_call_with_no_gradient_fails_a_backward_pass() {
    on_ranks(&[2], |comm| {
        let x = Var::from_tensor(&values(comm.rank(), 4)?)?;
        let outputs = [
            comm.all_reduce(&x, Max)?,
            comm.reduce_scatter(&x, 0, Max)?,
            comm.scan(&x, Sum)?,
            comm.start_all_reduce(&x, Sum)?.wait()?,
            comm.send_recv(comm.rank(), &x, comm.rank())?,
        ];
        for output in outputs {
            assert_fails(
                output.sum_all()?.backward(),
                ErrorKind::InvalidArgument,
                "has no gradient",
            );
        }
        Ok(())
    });
}

/// The loss is `a + b`, but `b + a` on the last rank if `is_swapped`. Returns the gradients of the two inputs.
fn two_terms(
    comm: &Comm,
    is_swapped: bool,
    call: impl Fn(&str, &Tensor) -> Result<Tensor>,
) -> Result<[Vec<f64>; 2]> {
    let x = Var::from_tensor(&values(1, 6)?)?;
    let y = Var::from_tensor(&values(2, 6)?)?;
    let a = call("a", &x)?.sum_all()?;
    let b = (call("b", &y)?.sum_all()? * 100.0)?;
    let loss = if is_swapped && is_last(comm) { b + a } else { a + b };
    let grads = loss?.backward()?;
    Ok([x, y].map(|input| flat(grads.get(&input).unwrap())))
}

#[test]
fn backward_passes_in_different_orders_are_a_mismatch() {
    type Call = fn(&Comm, &Tensor) -> Result<Tensor>;
    let calls: [(&str, Call); 7] = [
        ("all_gather", |comm, x| comm.all_gather(x, 0)),
        ("all_gather_stack", Comm::all_gather_stack),
        ("all_reduce", |comm, x| comm.all_reduce(x, Sum)),
        ("reduce_scatter", |comm, x| comm.reduce_scatter(x, 0, Sum)),
        ("all_to_all", Comm::all_to_all),
        ("all_to_all_split", |comm, x| {
            Ok(comm.all_to_all_split(x, &vec![6 / comm.size(); comm.size()])?.0)
        }),
        ("copy_to", Comm::copy_to),
    ];
    for (name, call) in calls {
        on_ranks(&[2, 3], |comm| {
            // Each call has a `Comm` of its own, so the numbers must come from the communicator.
            let unlabeled = |_: &str, x: &Tensor| call(&Comm::new(comm.raw())?, x);
            let last = comm.size() - 1;
            let both =
                format!("that of call 2, {name}, and rank {last} in that of call 1, {name}.");
            assert_fails(two_terms(comm, true, unlabeled), ErrorKind::Mismatch, &both);

            let labeled = |label: &str, x: &Tensor| call(&comm.labeled(label), x);
            let first = format!("call 3, {name} \"a\"");
            assert_fails(two_terms(comm, true, labeled), ErrorKind::Mismatch, &first);
            Ok(())
        });
    }
    on_ranks(&[2], |comm| {
        let found = two_terms(comm, false, |_, x| comm.all_gather(x, 0))?;
        assert_eq!(found, [[2.0; 6], [200.0; 6]]);
        Ok(())
    });
}
