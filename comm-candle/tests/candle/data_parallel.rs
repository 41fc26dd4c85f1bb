//! Data-parallel training, against one process that sees every batch.

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_nn::{AdamW, Init, Linear, Optimizer, ParamsAdamW, VarMap};
use comm_candle::comm_api::{Communicator, ErrorKind, parallel::Join};
use comm_candle::{Buckets, DataParallel, ShardedAdamW};

use crate::gradients::loss;
use crate::{assert_close, assert_fails, assert_last_refused, flat, is_last, on_ranks, values};

/// The variables, and their tensors in the order given.
pub fn variables(
    seed: usize,
    dtype: DType,
    shapes: &[(&str, &[usize])],
) -> Result<(VarMap, Vec<Tensor>)> {
    let (mut map, mut tensors) = (VarMap::new(), Vec::new());
    for (at, &(name, shape)) in shapes.iter().enumerate() {
        tensors.push(map.get(shape, name, Init::Const(0.0), dtype, &Device::Cpu)?);
        map.set_one(name, values(10 * seed + at, shape)?.to_dtype(dtype)?)?;
    }
    Ok((map, tensors))
}

pub const MODEL: [(&str, &[usize]); 4] =
    [("w", &[3, 4]), ("b", &[3]), ("rare", &[3]), ("unused", &[2])];

/// Only rank 1's batches use `rare`.
pub fn batch_loss(model: &[Tensor], rank: usize, step: usize) -> Result<Tensor> {
    let layer = Linear::new(model[0].clone(), Some(model[1].clone()));
    let output = layer.forward(&values(100 + 10 * step + rank, (2, 4))?)?;
    loss(&if rank == 1 { output.broadcast_mul(&model[2])? } else { output }, rank)
}

#[test]
fn training_with_uneven_data_and_clipping_matches_one_process() {
    let batches = |rank: usize| [3, 2, 5][rank];
    on_ranks(&[1, 2, 3], |comm| {
        let (map, alone) = variables(0, DType::F64, &MODEL)?;
        let mut optimizer = AdamW::new_lr(map.all_vars(), 0.1)?;
        let mut norms = Vec::new();
        for step in 0..(0..comm.size()).map(batches).max().unwrap() {
            let active = (0..comm.size()).filter(|&rank| step < batches(rank));
            let losses =
                active.map(|rank| batch_loss(&alone, rank, step)).collect::<Result<Vec<_>>>()?;
            let mean = (Tensor::stack(&losses, 0)?.sum_all()? / comm.size() as f64)?;
            let grads = mean.backward()?;
            let elements = alone.iter().filter_map(|it| grads.get(it)).flat_map(flat);
            norms.push(elements.map(|it| it * it).sum::<f64>().sqrt());
            optimizer.backward_step(&(mean * (0.7 / norms[step]).min(1.0))?)?;
        }
        assert!(norms.iter().any(|&norm| norm > 0.7));

        let (map, model) = variables(comm.rank(), DType::F64, &MODEL)?;
        let mut optimizer = AdamW::new_lr(map.all_vars(), 0.1)?;
        let mut parallel =
            DataParallel::with_buckets(comm, &map, Buckets { bytes: 50, in_f32: true })?;
        for (step, norm) in Join::new(comm.raw(), 0..batches(comm.rank())).zip(norms) {
            let mut grads = match step.unwrap().batch {
                Some(step) => batch_loss(&model, comm.rank(), step)?.backward()?,
                None => GradStore::default(),
            };
            parallel.average(&mut grads)?;
            assert!((parallel.clip_grad_norm(&mut grads, 0.7)? - norm).abs() < 1e-11);
            optimizer.step(&grads)?;
        }
        model.iter().zip(&alone).for_each(|(found, expected)| assert_close(found, expected));
        Ok(())
    });
}

#[test]
fn half_precision_gradients_come_back_in_their_dtype() {
    on_ranks(&[3], |comm| {
        for (in_f32, bytes) in [(false, 4), (true, 8)] {
            let (map, model) = variables(0, DType::BF16, &[("w", &[2])])?;
            let labeled = comm.labeled(&in_f32.to_string());
            let mut parallel = DataParallel::with_buckets(
                &labeled,
                &map,
                Buckets { in_f32, ..Buckets::default() },
            )?;
            let bf16 =
                |first: f32| Tensor::new(&[first, -8.0], &Device::Cpu)?.to_dtype(DType::BF16);
            let mut grads = GradStore::default();
            grads.insert(&model[0], bf16(3.0 * comm.rank() as f32)?);
            parallel.average(&mut grads)?;
            assert_close(grads.get(&model[0]).unwrap(), &bf16(3.0)?);
            let metrics = comm.raw().metrics();
            assert_eq!(metrics.get(&in_f32.to_string(), "all_reduce").unwrap().bytes, 1 + bytes);
        }
        Ok(())
    });
}

#[test]
fn faults_reach_every_rank_and_lose_nothing() {
    on_ranks(&[3], |comm| {
        let renamed = if is_last(comm) { "v" } else { "w" };
        let (map, model) = variables(comm.rank(), DType::F64, &[("b", &[2]), (renamed, &[2])])?;
        assert_fails(DataParallel::new(comm, &map), ErrorKind::Mismatch, "rank 2 has \"v\"");
        assert_close(&model[0], &values(10 * comm.rank(), 2)?);

        let (map, model) = variables(0, DType::F64, &[("b", &[2]), ("w", &[2])])?;
        let given = if is_last(comm) { VarMap::new() } else { map.clone() };
        assert_last_refused(comm, DataParallel::new(comm, &given), "build the model first");

        let (mut parallel, mut grads) = (DataParallel::new(comm, &map)?, GradStore::default());
        grads.insert(&model[0], Tensor::new(&[comm.rank() as f64, 50.0], &Device::Cpu)?);
        grads.insert(&model[1], values(0, if is_last(comm) { 3 } else { 2 })?);
        assert_last_refused(comm, parallel.average(&mut grads), "its gradient is F64 [3]");

        let own = if is_last(comm) { f64::NAN } else { 1.0 };
        grads.insert(&model[1], Tensor::new(&[own, 1.0], &Device::Cpu)?);
        parallel.average(&mut grads)?;
        let invalid = ErrorKind::InvalidArgument;
        assert_fails(parallel.clip_grad_norm(&mut grads, 1.0), invalid, "NaN, from that of \"w\"");
        assert_fails(parallel.clip_grad_norm(&mut grads, f64::NAN), invalid, "max_norm is NaN");
        assert_eq!(flat(grads.get(&model[0]).unwrap()), [1.0, 50.0]);
        Ok(())
    });
}

#[test]
fn a_variable_that_is_added_or_replaced_later_is_an_error() {
    on_ranks(&[3], |comm| {
        for name in ["late", "w"] {
            let (map, _) = variables(0, DType::F64, &MODEL)?;
            let mut parallel = DataParallel::new(comm, &map)?;
            let mut sharded = ShardedAdamW::new(comm, &map, ParamsAdamW::default())?;
            if is_last(comm) {
                map.data().lock().unwrap().insert(name.into(), Var::from_tensor(&values(0, 2)?)?);
            }
            let expected = format!("{name:?} was put in the VarMap after `new`");
            assert_last_refused(comm, parallel.average(&mut GradStore::default()), &expected);
            assert_last_refused(comm, sharded.accumulate(&GradStore::default()), &expected);
        }
        Ok(())
    });
}
