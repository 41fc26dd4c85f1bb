//! The pipeline, against one process that has all the layers.

use std::ops::Range;

use candle_core::{DType, Result, Tensor, bail};
use candle_nn::{AdamW, Optimizer};
use comm_candle::comm_api::{ErrorKind, parallel::Mesh};
use comm_candle::{Pipeline, ReduceOp, ShardedAdamW};

use crate::adamw::params;
use crate::data_parallel::variables;
use crate::gradients::loss;
use crate::{assert_close, assert_fails, assert_last_refused, flat, is_last, on_ranks, values};

const LAYERS: [(&str, &[usize]); 4] =
    [("0", &[3, 5]), ("1", &[5, 2]), ("2", &[2, 6]), ("3", &[6, 4])];

/// Runs the layers `range`, and the loss after the last one. Micro-batches differ in their number of rows.
fn stage(
    model: &[Tensor],
    range: Range<usize>,
    batch: usize,
    received: Option<&Tensor>,
) -> Result<Tensor> {
    let mut x = received.cloned().map_or_else(|| values(batch, (1 + batch % 3, 3)), Ok)?;
    for weight in &model[range.clone()] {
        x = x.matmul(weight)?.tanh()?;
    }
    if range.end == LAYERS.len() { loss(&x, batch) } else { Ok(x) }
}

fn mean_loss(model: &[Tensor], batches: Range<usize>) -> Result<Tensor> {
    let losses: Result<Vec<_>> = batches.map(|batch| stage(model, 0..4, batch, None)).collect();
    Tensor::stack(&losses?, 0)?.mean_all()
}

#[test]
fn losses_and_weights_match_one_process() {
    on_ranks(&[1, 2, 3, 4], |comm| {
        let (map, alone) = variables(0, DType::F64, &LAYERS)?;
        let mut plain = AdamW::new(map.all_vars(), params(0.1))?;
        let (map, model) = variables(0, DType::F64, &LAYERS)?;
        let mut optimizer = AdamW::new(map.all_vars(), params(0.1))?;
        let pipeline = Pipeline::new(comm)?;
        let own = comm.share(LAYERS.len());
        for count in [5, 1, 2] {
            let expected = mean_loss(&alone, 0..count)?;
            plain.backward_step(&expected)?;
            let pass = pipeline
                .forward_backward(count, |batch, x| stage(&model, own.clone(), batch, x))?;
            assert!((pass.loss - flat(&expected)[0]).abs() < 1e-11);
            assert_eq!(pass.grads.get_ids().count(), own.len());
            optimizer.step(&pass.grads)?;
            for layer in own.clone() {
                assert_close(&model[layer], &alone[layer]);
            }
        }
        Ok(())
    });
}

#[test]
fn two_replicas_of_a_pipeline_with_a_sharded_optimizer_match_one_process() {
    on_ranks(&[4, 6], |world| {
        let mesh = Mesh::new(world.raw(), &[("dp", 2), ("pp", world.size() / 2)])?;
        let replicas = world.over(mesh.axis("dp")?.comm());
        let stages = world.over(mesh.axis("pp")?.comm());
        let (map, alone) = variables(0, DType::F64, &LAYERS)?;
        let mut plain = AdamW::new(map.all_vars(), params(0.1))?;
        let (map, model) = variables(0, DType::F64, &LAYERS)?;
        let mut sharded = ShardedAdamW::new(&replicas, &map, params(0.1))?;
        let pipeline = Pipeline::new(&stages)?;
        let own = stages.share(LAYERS.len());
        for _ in 0..3 {
            let expected = mean_loss(&alone, 0..6)?;
            plain.backward_step(&expected)?;
            let first = 3 * replicas.rank();
            let pass =
                pipeline.forward_backward(3, |at, x| stage(&model, own.clone(), first + at, x))?;
            sharded.accumulate(&pass.grads)?;
            sharded.step()?;
            let loss = Tensor::new(pass.loss, world.device())?;
            assert_close(&replicas.all_reduce(&loss, ReduceOp::Avg)?, &expected);
        }
        for layer in own {
            assert_close(&model[layer], &alone[layer]);
        }
        Ok(())
    });
}

/// The messages are too long to be sent before they are received.
#[test]
fn a_stage_holds_one_micro_batch_for_each_stage_from_it_on() {
    on_ranks(&[3], |comm| {
        let (_, model) = variables(0, DType::F64, &[("w", &[1])])?;
        let input = Tensor::ones(140_000, DType::F64, comm.device())?;
        // A backward pass through a one-rank all-reduce shows in the metrics.
        let mesh = Mesh::new(comm.raw(), &[("pp", 3), ("alone", 1)])?;
        let alone = comm.over(mesh.axis("alone")?.comm());
        let mut most = 0;
        Pipeline::new(comm)?.forward_backward(5, |index, received| {
            let calls = mesh.metrics().get("probe", "all_reduce").map_or(0, |it| it.calls as usize);
            let backward_passes = calls - index;
            most = most.max(index + 1 - backward_passes);
            let weight = alone.labeled("probe").all_reduce(&model[0], ReduceOp::Sum)?;
            let output = received.unwrap_or(&input).broadcast_mul(&weight)?;
            if is_last(comm) { output.sum_all() } else { Ok(output) }
        })?;
        assert_eq!(most, 3 - comm.rank());
        Ok(())
    });
}

#[test]
fn a_stages_fault_reaches_all_and_leaves_the_communicator_working() {
    on_ranks(&[3], |comm| {
        let (_, model) = variables(0, DType::F64, &LAYERS)?;
        let own = |batch, x: Option<&Tensor>| stage(&model, comm.share(4), batch, x);
        let pipeline = Pipeline::new(comm)?;
        let count = if is_last(comm) { 3 } else { 4 };
        assert_last_refused(comm, pipeline.forward_backward(count, own), "has 3 micro-batches");

        let no_loss = pipeline.forward_backward(4, |_, _| values(0, 2));
        let kind = if is_last(comm) { ErrorKind::InvalidArgument } else { ErrorKind::PeerLost };
        assert_fails(no_loss, kind, "must return a scalar loss");

        for failing in 0..3 {
            let pass = Pipeline::new(comm)?.forward_backward(4, |batch, x| {
                if comm.rank() == failing && batch == 3 {
                    bail!("a bad example");
                }
                own(batch, x)
            });
            let error = pass.unwrap_err().to_string();
            assert!(error.contains("a bad example"), "{error}");
        }
        comm.barrier()
    });
}
