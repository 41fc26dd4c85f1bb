//! Keeps ranks in step when they run out of data at different times.

use std::iter::{Fuse, FusedIterator};

use crate::{AnyCommunicator, Communicator, ReduceOp, Result};

/// The steps of a loop in which ranks have different numbers of batches, as under torch's `Join`.
///
/// Every rank gets as many [`Step`]s as the rank with the most batches. A rank that has run out of
/// batches still makes each step's collectives, with zeros for gradients. If that rank also applies
/// the averaged gradients, its weights and optimizer state stay equal to the other ranks', so
/// nothing needs to be broadcast at the end.
///
/// Each step, and the end, is a small all-reduce labeled `join`. After an error there are no more
/// steps.
///
/// ```
/// # use comm_api::{parallel::{GradientBuckets, Join, Parameter}, prelude::*};
/// let weights = comm_api::launch(2, |comm| {
///     let mut buckets = GradientBuckets::new(&comm, &[Parameter::new("w", DType::F64, &[])], 1024)?;
///     let mut weight = 0.0;
///     for step in Join::new(&comm, [vec![1.0, 5.0], vec![3.0]][comm.rank()].clone()) {
///         let step = step?;
///         match step.batch {
///             Some(gradient) => buckets.push("w", &gradient)?,
///             None => buckets.push_rest()?,
///         }
///         buckets.finish()?;
///         weight -= step.scale() * buckets.average::<f64>("w")?[0];
///     }
///     Ok(weight)
/// })?;
/// assert_eq!(weights, [-7.0, -7.0]);
/// # comm_api::Result::Ok(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Join<I> {
    comm: AnyCommunicator,
    batches: Fuse<I>,
    /// The loop ends when fewer than this many ranks have a batch.
    quorum: usize,
    ended: bool,
}

/// One step of a [`Join`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Step<T> {
    /// This rank's batch, or `None` if it has run out.
    pub batch: Option<T>,
    /// How many ranks have a batch. It is at least 1.
    pub active: usize,
    ranks: usize,
}

impl<T> Step<T> {
    /// The factor that turns an average over all ranks into one over those that have a batch.
    #[doc(alias = "divide_by_initial_world_size")]
    pub fn scale(&self) -> f64 {
        self.ranks as f64 / self.active as f64
    }
}

impl<I: Iterator> Join<I> {
    /// Steps through this rank's `batches`. Every rank must run the loop to its end.
    pub fn new(comm: &impl Communicator, batches: impl IntoIterator<IntoIter = I>) -> Self {
        let comm = comm.to_any().labeled("join");
        Self { comm, batches: batches.into_iter().fuse(), quorum: 1, ended: false }
    }

    /// Ends the loop on all ranks as soon as one has run out, so that every step has a batch. It is
    /// for models whose forward pass communicates. The other ranks drop the batch that they had
    /// just drawn.
    #[doc(alias = "throw_on_early_termination")]
    pub fn until_first_ends(self) -> Self {
        // Ranks compare the labels of their calls. With a different label here, the ranks get a
        // `Mismatch` unless all of them have called this method.
        Self { quorum: self.comm.size(), comm: self.comm.labeled("join/first"), ..self }
    }
}

impl<I: Iterator> Iterator for Join<I> {
    type Item = Result<Step<I::Item>>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.ended {
            return None;
        }
        let batch = self.batches.next();
        let mut active = if batch.is_some() { 1usize } else { 0 };
        if let Err(error) = self.comm.all_reduce(&mut active, ReduceOp::Sum) {
            self.ended = true;
            return Some(Err(error));
        }
        if active < self.quorum {
            self.ended = true;
            return None;
        }
        Some(Ok(Step { batch, active, ranks: self.comm.size() }))
    }
}

impl<I: Iterator> FusedIterator for Join<I> {}
