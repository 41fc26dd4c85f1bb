//! The sampler's order, its shares, and its resumption.

use candle_core::Result;
use comm_candle::comm_api::{Communicator, ErrorKind};
use comm_candle::{Comm, Sampler};

use crate::{assert_fails, assert_last_refused, is_last, on_ranks};

/// All ranks' examples, up to the end of the epoch.
fn rest_of_epoch(comm: &Comm, sampler: &mut Sampler) -> Result<Vec<usize>> {
    let epoch = sampler.epoch();
    let mut order = Vec::new();
    while sampler.epoch() == epoch {
        let batch = sampler.next_batch();
        let (all, _) = comm.raw().all_gather_cat(&batch.examples, 0)?;
        assert_eq!(all.shape(), [batch.total]);
        let share = batch.examples.len() as f64 / batch.total as f64;
        assert!((batch.weight / comm.size() as f64 - share).abs() < 1e-15);
        order.extend(all.to_vec::<usize>()?);
    }
    Ok(order)
}

#[test]
fn an_epoch_has_each_example_once() {
    on_ranks(&[3], |comm| {
        for examples in [1, 2, 17, 255, 256, 257, 1025] {
            let mut order = rest_of_epoch(comm, &mut Sampler::new(comm, examples, 16, 0)?)?;
            order.sort_unstable();
            assert_eq!(order, Vec::from_iter(0..examples));
        }
        Ok(())
    });
}

/// Saved positions depend on these orders, so they must never change.
#[test]
fn the_order_depends_on_the_seed_and_the_epoch_alone() {
    on_ranks(&[1, 2, 3], |comm| {
        let mut sampler = Sampler::new(comm, 10, 1 + comm.size(), 7)?;
        let mut orders =
            vec![rest_of_epoch(comm, &mut sampler)?, rest_of_epoch(comm, &mut sampler)?];
        orders.push(rest_of_epoch(comm, &mut Sampler::new(comm, 10, 4, 8)?)?);
        let expected = [
            [9, 2, 0, 4, 7, 3, 6, 5, 8, 1],
            [2, 7, 6, 0, 4, 1, 5, 9, 3, 8],
            [0, 8, 6, 9, 5, 7, 2, 1, 4, 3],
        ];
        assert_eq!(orders, expected);
        Ok(())
    });
}

#[test]
fn all_orders_are_about_equally_likely() {
    on_ranks(&[1], |comm| {
        let mut sampler = Sampler::new(comm, 4, 4, 0)?;
        let mut counts = std::collections::HashMap::<_, f64>::new();
        for _ in 0..2400 {
            *counts.entry(sampler.next_batch().examples).or_default() += 1.0;
        }
        assert_eq!(counts.len(), 24);
        // With 23 degrees of freedom, chance passes 50 once in a thousand times.
        let chi_squared: f64 = counts.values().map(|count| (count - 100.0).powi(2) / 100.0).sum();
        assert!(chi_squared < 50.0, "{chi_squared}");
        Ok(())
    });
}

#[test]
fn it_resumes_within_an_epoch_and_refuses_another_order() {
    on_ranks(&[3], |comm| {
        let mut first = Sampler::new(comm, 23, 5, 1)?;
        for _ in 0..7 {
            first.next_batch();
        }
        let position = first.position();
        let mut second = Sampler::new(comm, 23, 4, 1)?;
        second.resume(position)?;
        let rest = rest_of_epoch(comm, &mut second)?;
        assert_eq!(rest.len(), 13);
        assert_eq!(rest, rest_of_epoch(comm, &mut first)?);

        let invalid = ErrorKind::InvalidArgument;
        assert_fails(Sampler::new(comm, 24, 5, 1)?.resume(position), invalid, "after 10 of 23");
        assert_fails(Sampler::new(comm, 23, 5, 2)?.resume(position), invalid, "with seed 1");
        assert_fails(Sampler::new(comm, 23, 0, 1), invalid, "nothing to sample");
        assert_last_refused(comm, Sampler::new(comm, 23, 5, is_last(comm).into()), "with seed 1");
        Ok(())
    });
}
