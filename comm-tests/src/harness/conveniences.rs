//! Calls that do extra work for the user, each beside the plain calls that it stands for, for the benchmarks.

use std::time::{Duration, Instant};

use comm_api::Result;
use comm_api::parallel::{GradientBuckets, Parameter};
use comm_api::prelude::*;
use ndarray::{Array2, ArrayViewMut2, s};

/// What is timed, on f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[clap(rename_all = "snake_case")]
pub enum Convenience {
    /// An all-reduce of a square array's transpose, or of a copy that is made and put back by hand.
    Transposed,
    /// Likewise of the left half of an array's columns.
    Columns,
    /// `all_to_all_split_into` with equal sizes, or `all_to_all`.
    Split,
    /// A step of eight gradients that are pushed and read, or one all-reduce of a `Vec`.
    Buckets,
    /// Likewise, where they are written and read in their bucket.
    BucketsInPlace,
}

/// Makes its inputs anew, and times one call.
pub type Sampler = Box<dyn FnMut() -> Result<Duration>>;

fn timed(comm: &AnyCommunicator, call: impl FnOnce() -> Result<()>) -> Result<Duration> {
    comm.barrier()?;
    let start = Instant::now();
    call().map(|()| start.elapsed())
}

impl Convenience {
    /// A sampler panics at a wrong result.
    pub fn sampler(self, comm: &AnyCommunicator, bytes: usize, is_plain: bool) -> Result<Sampler> {
        let (comm, count) = (comm.clone(), bytes / 4);
        Ok(match self {
            Self::Transposed | Self::Columns => strided(comm, self, count.isqrt(), is_plain),
            Self::Split => split(comm, count, is_plain),
            _ if is_plain => {
                let mut flat = vec![0f32; count];
                Box::new(move || {
                    flat.fill(2.0 * comm.rank() as f32);
                    let time = timed(&comm, || comm.all_reduce(&mut flat, ReduceOp::Avg));
                    assert_eq!(flat[count - 1], (comm.size() - 1) as f32);
                    time
                })
            }
            _ => buckets(comm, count, self == Self::BucketsInPlace)?,
        })
    }
}

fn strided(comm: AnyCommunicator, kind: Convenience, side: usize, by_hand: bool) -> Sampler {
    let is_transposed = kind == Convenience::Transposed;
    let mut array = Array2::<f32>::zeros((side, if is_transposed { side } else { 2 * side }));
    Box::new(move || {
        array.fill(1.0);
        let mut view: ArrayViewMut2<f32> = match is_transposed {
            true => array.view_mut().reversed_axes(),
            false => array.slice_mut(s![.., ..side]),
        };
        let time = timed(&comm, || {
            if !by_hand {
                return comm.all_reduce(&mut view, ReduceOp::Sum);
            }
            let mut copy = Array2::zeros(view.raw_dim());
            copy.assign(&view);
            comm.all_reduce(&mut copy, ReduceOp::Sum).map(|()| view.assign(&copy))
        });
        assert_eq!(view[(side - 1, 1)], comm.size() as f32);
        time
    })
}

fn split(comm: AnyCommunicator, count: usize, is_even: bool) -> Sampler {
    let sizes = vec![count / comm.size(); comm.size()];
    let [mut input, mut out] = [(); 2].map(|()| vec![0f32; sizes.iter().sum()]);
    Box::new(move || {
        input.fill(comm.rank() as f32 + 1.0);
        let time = timed(&comm, || match is_even {
            true => comm.all_to_all(&mut out, &input),
            false => comm.all_to_all_split_into(&mut out, &input, &sizes).map(drop),
        });
        assert_eq!(out.last(), Some(&(comm.size() as f32)));
        time
    })
}

fn buckets(comm: AnyCommunicator, count: usize, is_in_place: bool) -> Result<Sampler> {
    const NAMES: [&str; 8] = ["a", "b", "c", "d", "e", "f", "g", "h"];
    let (each, own) = (count / NAMES.len(), 2.0 * comm.rank() as f32);
    let parameters = NAMES.map(|name| Parameter::new(name, DType::F32, &[each]));
    let mut buckets = GradientBuckets::new(&comm, &parameters, usize::MAX)?;
    let mut gradients = NAMES.map(|name| (name, vec![0f32; each]));
    Ok(Box::new(move || {
        for (name, gradient) in &mut gradients {
            if is_in_place { buckets.gradient_mut(name)? } else { &mut gradient[..] }.fill(own);
        }
        let time = timed(&comm, || {
            if is_in_place {
                NAMES.iter().try_for_each(|name| buckets.push_in_place(name))?;
                return buckets.finish();
            }
            gradients.iter().try_for_each(|(name, gradient)| buckets.push(name, gradient))?;
            buckets.finish()?;
            gradients.iter_mut().try_for_each(|(name, average)| buckets.read(name, average))
        });
        assert_eq!(buckets.average::<f32>("c")?[0], (comm.size() - 1) as f32);
        time
    }))
}
