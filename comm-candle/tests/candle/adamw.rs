//! The sharded optimizer, against candle's own in one process that sees every batch.

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Tensor, Var};
use candle_nn::{AdamW, Optimizer, ParamsAdamW, VarMap};
use comm_candle::ShardedAdamW;
use comm_candle::comm_api::ErrorKind;

use crate::data_parallel::{MODEL, batch_loss, variables};
use crate::{assert_close, assert_fails, assert_last_refused, flat, is_last, on_ranks, values};

pub fn params(lr: f64) -> ParamsAdamW {
    ParamsAdamW { lr, weight_decay: 0.3, ..ParamsAdamW::default() }
}

fn plain(tensors: &[Tensor], params: ParamsAdamW) -> Result<AdamW> {
    AdamW::new(tensors.iter().map(Var::from_tensor).collect::<Result<_>>()?, params)
}

pub fn gradients(variable: &Tensor, gradient: Tensor) -> GradStore {
    let mut grads = GradStore::default();
    grads.insert(variable, gradient);
    grads
}

/// Each step has two micro-batches, and only rank 0 has data for the second. On 5 ranks some shares are empty.
#[test]
fn groups_accumulation_clipping_and_a_schedule_match_one_process() {
    on_ranks(&[1, 2, 3, 5], |comm| {
        let other = ParamsAdamW { lr: 0.02, beta1: 0.5, beta2: 0.9, eps: 1e-3, weight_decay: 0.0 };
        let (_, alone) = variables(0, DType::F64, &MODEL)?;
        let mut first = plain(&alone[..1], params(0.1))?;
        let mut second = plain(&alone[1..], other.clone())?;

        let (map, model) = variables(comm.rank(), DType::F64, &MODEL)?;
        let group_of = |name: &str| Some(usize::from(name != "w"));
        let mut sharded =
            ShardedAdamW::with_groups(comm, &map, vec![params(0.1), other], group_of)?;

        for (step, max_norm) in [0.1, 100.0, 0.2, 100.0].into_iter().enumerate() {
            let mut sum = batch_loss(&alone, 0, step + 50)?;
            for rank in 0..comm.size() {
                sum = (sum + batch_loss(&alone, rank, step)?)?;
            }
            let mean = (sum / comm.size() as f64)?;
            let grads = mean.backward()?;
            let elements = alone.iter().filter_map(|it| grads.get(it)).flat_map(flat);
            let norm = elements.map(|it| it * it).sum::<f64>().sqrt();
            assert!((0.2..100.0).contains(&norm));
            let clipped = (mean * (max_norm / norm).min(1.0))?.backward()?;
            let own_loss = batch_loss(&model, comm.rank(), step)?;
            assert_close(&own_loss, &batch_loss(&alone, comm.rank(), step)?);
            first.step(&clipped)?;
            second.step(&clipped)?;

            sharded.accumulate(&own_loss.backward()?)?;
            match comm.rank() {
                0 => sharded.accumulate(&batch_loss(&model, 0, step + 50)?.backward()?)?,
                _ => sharded.accumulate(&GradStore::default())?,
            }
            assert!((sharded.clip_grad_norm(max_norm)? - norm).abs() < 1e-11);
            sharded.step()?;
            for (found, expected) in model.iter().zip(&alone) {
                assert_close(found, expected);
            }
            first.set_learning_rate(first.learning_rate() / 2.0);
            sharded.groups_mut()[0].lr /= 2.0;
        }
        Ok(())
    });
}

#[test]
fn variables_that_fill_several_buckets_match_one_process() {
    let shapes: [(&str, &[usize]); 4] =
        [("a", &[]), ("b", &[1 << 20]), ("c", &[7]), ("d", &[0, 2])];
    on_ranks(&[3], |comm| {
        let (map, model) = variables(0, DType::F64, &shapes)?;
        let mut sharded = ShardedAdamW::new(comm, &map, params(0.1))?;
        let mut grads = GradStore::default();
        let mut expected = Vec::new();
        for variable in &model {
            // The mean gradient is the weight itself, so the first step is 0.1 against the weight's sign.
            let weights = variable.detach();
            grads.insert(variable, (&weights * comm.rank() as f64)?);
            let step = |it: f64| it * 0.97 - 0.1 * it / (it.abs() + 1e-8);
            expected.push(Tensor::from_iter(flat(&weights).into_iter().map(step), &Device::Cpu)?);
        }
        sharded.accumulate(&grads)?;
        sharded.step()?;
        for (found, expected) in model.iter().zip(&expected) {
            assert_close(&found.flatten_all()?, expected);
        }
        Ok(())
    });
}

/// Each step is far below bf16's resolution at 1, so without master weights nothing would move.
#[test]
fn bf16_weights_follow_f32_masters() {
    on_ranks(&[2, 3], |comm| {
        let start = Tensor::new(&[1f32, -1.5, 1.25, 1.75, -1.0], &Device::Cpu)?;
        let alone = Var::from_tensor(&start)?;
        let mut plain = AdamW::new(vec![alone.clone()], params(3e-4))?;
        let weight = Var::from_tensor(&start.to_dtype(DType::BF16)?)?;
        let map = VarMap::new();
        map.data().lock().unwrap().insert("w".into(), weight.clone());
        let mut sharded = ShardedAdamW::new(comm, &map, params(3e-4))?;
        for _ in 0..40 {
            plain.step(&gradients(&alone, start.clone()))?;
            sharded.accumulate(&gradients(&weight, start.to_dtype(DType::BF16)?))?;
            sharded.step()?;
        }
        assert_close(&weight, &alone.to_dtype(DType::BF16)?);
        assert_ne!(flat(&weight), flat(&start));

        // A value that the program sets is not lost to the master's.
        weight.set(&(&start * 4.0)?.to_dtype(DType::BF16)?)?;
        sharded.backward_step(&weight.sum_all()?)?;
        assert_eq!(flat(&weight), flat(&(&start * 4.0)?));
        Ok(())
    });
}

#[test]
fn a_frozen_variable_stays_and_a_tied_one_moves_once() {
    on_ranks(&[2], |comm| {
        let (_, alone) = variables(0, DType::F64, &MODEL)?;
        plain(&alone[..1], params(0.1))?.backward_step(&batch_loss(&alone, 0, 0)?)?;

        let (map, model) = variables(comm.rank(), DType::F64, &MODEL)?;
        map.data().lock().unwrap().insert("x".into(), Var::from_tensor(&model[0])?);
        let group_of = |name: &str| (name != "b").then_some(0);
        let mut sharded = ShardedAdamW::with_groups(comm, &map, vec![params(0.1)], group_of)?;
        sharded.backward_step(&batch_loss(&model, 0, 0)?)?;
        assert_close(&model[0], &alone[0]);
        assert_close(&model[1], &alone[1]);
        Ok(())
    });
}

#[test]
fn faults_reach_every_rank_and_change_no_weight() {
    on_ranks(&[3], |comm| {
        let length = if is_last(comm) { 5 } else { 4 };
        let (map, model) = variables(comm.rank(), DType::F64, &[("w", &[length])])?;
        let differing =
            "rank 2 has \"w\" of F64 [5], in group 0, where rank 0 has \"w\" of F64 [4]";
        assert_last_refused(comm, ShardedAdamW::new(comm, &map, params(0.1)), differing);
        assert_close(&model[0], &values(10 * comm.rank(), length)?);

        let (map, model) = variables(0, DType::F64, &[("w", &[4])])?;
        let group_of = |_: &str| Some(usize::from(is_last(comm)));
        let made = ShardedAdamW::with_groups(comm, &map, vec![params(0.1)], group_of);
        assert_last_refused(comm, made, "is in group 1, but there are 1");

        let mut sharded = ShardedAdamW::new(comm, &map, params(0.1))?;
        let grads = gradients(&model[0], values(0, length)?);
        assert_last_refused(comm, sharded.accumulate(&grads), "its gradient is F64 [5]");

        let own = if is_last(comm) { f64::NAN } else { 1.0 };
        sharded
            .accumulate(&gradients(&model[0], Tensor::new(&[own, 1.0, 1.0, 1.0], &Device::Cpu)?))?;
        assert_fails(
            sharded.clip_grad_norm(1.0),
            ErrorKind::InvalidArgument,
            "NaN, from that of \"w\"",
        );
        sharded.set_learning_rate(own);
        assert_last_refused(comm, sharded.step(), "lr is NaN");
        sharded.set_learning_rate(0.1);
        sharded.discard();
        sharded.step()?;
        assert_close(&model[0], &values(0, 4)?);
        Ok(())
    });
}
