//! The layers' outputs and gradients, and the norm of those, against one process.

use std::ops::Range;

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_nn::{Embedding, Linear, loss::cross_entropy};
use comm_candle::comm_api::ErrorKind;
use comm_candle::layers::{ColumnParallelLinear, Heads, RowParallelLinear, VocabParallelEmbedding};
use comm_candle::{Shard, clip_grad_norm, grad_norm};

use crate::gradients::loss;
use crate::{assert_close, assert_fails, assert_last_refused, flat, is_last, on_ranks, values};

fn variable(of: &Tensor) -> Result<Tensor> {
    Ok(Var::from_tensor(&of.detach().force_contiguous()?)?.into_inner())
}

fn cut(whole: &Tensor, dim: usize, range: &Range<usize>) -> Result<Tensor> {
    whole.narrow(dim, range.start, range.len())
}

/// Nine query heads and three key-value heads of size 2, a vocabulary of 11, and a tied head. The product of each
/// query head with its key-value head stands in for attention.
#[test]
fn a_model_of_all_the_layers_matches_one_process() {
    on_ranks(&[1, 2, 3, 4, 5], |comm| {
        let heads = Heads::new(comm, 9, 3, 2)?;
        let (queries, shared, tokens) =
            (heads.query_features(), heads.key_value_features(), comm.share(11));
        let cuts: [(&[usize], usize, Range<usize>); 7] = [
            (&[11, 4], 0, tokens.clone()),
            (&[18, 4], 0, queries.clone()),
            (&[18], 0, queries.clone()),
            (&[6, 4], 0, shared.clone()),
            (&[6], 0, shared.clone()),
            (&[4, 18], 1, queries.clone()),
            (&[4], 0, 0..4),
        ];
        let (mut whole, mut own) = (Vec::new(), Vec::new());
        for (seed, (shape, dim, range)) in cuts.iter().enumerate() {
            whole.push(variable(&values(seed, *shape)?)?);
            own.push(variable(&cut(&whole[seed], *dim, range)?)?);
        }
        let ids = Tensor::new(&[[3u32, 10, 0], [7, 3, 5]], &Device::Cpu)?;
        let mix = |q: Tensor, kv: Tensor, of_query: Vec<u32>| {
            let kv = kv
                .reshape((2, 3, (), 2))?
                .index_select(&Tensor::new(of_query, &Device::Cpu)?, 2)?;
            (q * kv.flatten_from(2)?)?.tanh()
        };

        let linear = |at: usize| Linear::new(whole[at].clone(), Some(whole[at + 1].clone()));
        let x = Embedding::new(whole[0].clone(), 4).forward(&ids)?;
        let mixed =
            mix(linear(1).forward(&x)?, linear(3).forward(&x)?, (0..9).map(|it| it / 3).collect())?;
        let logits =
            Linear::new(whole[0].clone(), None).forward(&(linear(5).forward(&mixed)? + x)?)?;
        let expected = loss(&logits, 0)?.backward()?;

        let embedding = VocabParallelEmbedding::new(comm, own[0].clone(), tokens)?;
        let q =
            ColumnParallelLinear::new(comm, own[1].clone(), Some(own[2].clone()), queries.clone())?;
        let kv = ColumnParallelLinear::new(comm, own[3].clone(), Some(own[4].clone()), shared)?;
        let out = RowParallelLinear::new(comm, own[5].clone(), Some(own[6].clone()), queries)?;
        let x = embedding.forward(&ids)?;
        let of_query = heads.groups().zip(0..).flat_map(|(group, at)| group.map(move |_| at));
        let mixed = mix(q.forward(&x)?, kv.forward(&x)?, of_query.collect())?;
        let own_logits = embedding.logits(&(out.forward(&mixed)? + x)?)?;
        assert_close(&embedding.argmax(&own_logits)?, &logits.argmax(2)?);
        let gathered = comm.gather_from(&own_logits, 2)?;
        assert_close(&gathered, &logits);
        let mut found = loss(&gathered, 0)?.backward()?;

        let compare = |found: &GradStore, scale: f64| {
            for ((whole, own), (_, dim, range)) in whole.iter().zip(&own).zip(&cuts) {
                let expected = (cut(expected.get(whole).unwrap(), *dim, range)? * scale)?;
                assert_close(found.get(own).unwrap(), &expected);
            }
            Result::Ok(())
        };
        compare(&found, 1.0)?;

        let elements = whole.iter().flat_map(|it| flat(expected.get(it).unwrap()));
        let norm = elements.map(|it| it * it).sum::<f64>().sqrt();
        let shards =
            [embedding.shards(), q.shards(), kv.shards(), out.shards(), embedding.shards()]
                .concat();
        assert!((clip_grad_norm(comm, &mut found, &shards, 2.0 * norm)? - norm).abs() < 1e-11);
        compare(&found, 1.0)?;
        clip_grad_norm(comm, &mut found, &shards, norm / 4.0)?;
        compare(&found, 0.25)
    });
}

#[test]
fn one_ranks_nan_or_infinity_reaches_all_and_changes_no_gradient() {
    on_ranks(&[3], |comm| {
        let weight = variable(&values(0, 2)?)?;
        for shard in [Shard::split(&weight), Shard::replicated(comm, &weight)] {
            for bad in [f64::NAN, f64::INFINITY] {
                let (mut grads, shards) = (GradStore::default(), [shard.clone()]);
                let own = [100.0, if comm.rank() == 1 { bad } else { 1.0 }];
                grads.insert(&weight, Tensor::new(&own, &Device::Cpu)?);
                assert!(!grad_norm(comm, &grads, &shards)?.is_finite());
                let clipped = clip_grad_norm(comm, &mut grads, &shards, 1.0);
                assert_fails(clipped, ErrorKind::InvalidArgument, "from those of ranks [1]");
                assert_eq!(flat(grads.get(&weight).unwrap())[0], 100.0);
            }
        }
        Ok(())
    });
}

#[test]
fn argmax_takes_the_first_of_equals_and_the_first_nan() {
    const LEAST: f32 = f32::NEG_INFINITY;
    let rows = [
        [1.0, 5.0, 5.0, 5.0, 0.0, 5.0, 2.0],
        [9.0, 1.0, f32::INFINITY, 1.0, f32::NAN, 1.0, f32::NAN],
        [LEAST; 7],
        [-3.0, -2.0, -4.0, -5.0, LEAST, -7.0, -1.0],
    ];
    on_ranks(&[1, 2, 3, 5], |comm| {
        let tokens = comm.share(7);
        let head =
            VocabParallelEmbedding::new(comm, values(0, (tokens.len(), 1))?, tokens.clone())?;
        let logits = cut(&Tensor::new(&rows, &Device::Cpu)?, 1, &tokens)?;
        assert_eq!(head.argmax(&logits)?.to_vec1::<u32>()?, [1, 4, 0, 6]);
        assert_eq!(head.argmax(&logits.get(3)?)?.to_scalar::<u32>()?, 6);
        Ok(())
    });
}

#[test]
fn parts_that_do_not_fit_fail_on_every_rank() {
    on_ranks(&[3], |comm| {
        let (own, invalid) = (comm.share(6), ErrorKind::InvalidArgument);
        let on_last = |range: Range<usize>| if is_last(comm) { range } else { own.clone() };
        let column = |range| ColumnParallelLinear::new(comm, values(0, (2, 2))?, None, range);
        let row = |range| RowParallelLinear::new(comm, values(0, (2, 2))?, None, range);
        assert_fails(
            column(on_last(5..7)),
            invalid,
            "[0..2, 2..4, 5..7] of a ColumnParallelLinear",
        );
        assert_fails(row(on_last(3..5)), invalid, "do not cover 0..5 once");
        assert_last_refused(comm, column(on_last(4..7)), "needs a matrix with 3 along dim 0");
        assert_last_refused(comm, row(on_last(4..4)), "use fewer ranks");
        let input = values(0, (1, if is_last(comm) { 3 } else { 2 }))?;
        assert_last_refused(comm, row(own.clone())?.forward(&input), "shape mismatch");
        assert_fails(Heads::new(comm, 2, 1, 8), invalid, "at most 2 ranks, but there are 3");
        assert_fails(Heads::new(comm, 9, 0, 8), invalid, "cannot share 0");

        let embedding = VocabParallelEmbedding::new(comm, values(0, (2, 2))?, own)?;
        for id in [-1i64, 6] {
            let ids = Tensor::new(&[if is_last(comm) { id } else { 0 }], &Device::Cpu)?;
            assert_last_refused(comm, embedding.forward(&ids), "not in a vocabulary of 6");
        }
        Ok(())
    });
}

#[test]
fn cross_entropy_matches_one_process() {
    on_ranks(&[1, 2, 3], |comm| {
        let tokens = comm.share(11);
        let head =
            VocabParallelEmbedding::new(comm, values(0, (tokens.len(), 4))?, tokens.clone())?;
        let targets = Tensor::new(&[[3u32, 10, 0], [7, 4, 5]], &Device::Cpu)?;
        // Without a shift, the exponentials of the second kind would overflow.
        for offset in [0.0, 800.0] {
            let whole = variable(&values(1, (2, 3, 11))?.affine(5.0, offset)?)?;
            let expected = cross_entropy(&whole.flatten_to(1)?, &targets.flatten_all()?)?;
            let own = variable(&cut(&whole, 2, &tokens)?)?;
            let losses = head.cross_entropy(&own, &targets)?;
            assert_eq!(losses.dims(), targets.dims());
            let found = losses.mean_all()?;
            assert_close(&found, &expected);
            let expected = cut(expected.backward()?.get(&whole).unwrap(), 2, &tokens)?;
            assert_close(found.backward()?.get(&own).unwrap(), &expected);
        }

        let logits = values(1, (2, 3, tokens.len()))?;
        let halved = head.cross_entropy(&logits.to_dtype(DType::BF16)?, &targets)?;
        assert_eq!(halved.dtype(), DType::F32);
        let given = if is_last(comm) { (&targets + 1.0)? } else { targets.clone() };
        assert_last_refused(comm, head.cross_entropy(&logits, &given), "token 11 is not in");
        let given = if is_last(comm) { targets.t()? } else { targets };
        assert_last_refused(comm, head.cross_entropy(&logits, &given), "do not fit targets");
        Ok(())
    });
}
