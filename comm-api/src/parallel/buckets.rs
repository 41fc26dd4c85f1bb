//! Averages gradients in flat buckets, while the backward pass goes on.
//!
//! In each step, every rank makes exactly one collective call for each bucket, in bucket order. The
//! call is an all-reduce if the rank has all the bucket's gradients. Otherwise the rank calls
//! [`refuse`], which makes that all-reduce fail on every rank. So a bucket is averaged on all ranks
//! or on none.

use std::collections::HashMap;

use super::bucket::{Bucket, Holds, Slot};
use super::invalid;
use super::packing::{Parameter, compare, pack};
use crate::compose::refuse;
use crate::{AnyCommunicator, Buffer, BufferMut, Communicator, Element, Error, ErrorKind, Result};

/// Averages a model's gradients over the ranks, as torch's DDP does.
///
/// Parameters are packed in reverse order into flat buckets, each of one dtype and device. A
/// bucket's all-reduce starts in the background once it and all buckets before it are full, so the
/// ranks start them in one order whatever order gradients arrive in.
///
/// A step is a [`push`](Self::push) of each gradient, [`finish`](Self::finish), and a
/// [`read`](Self::read) of each average. If the backward pass makes other calls on the same ranks,
/// give the buckets a [`duplicate`](Communicator::duplicate), so that neither waits for the other.
///
/// ```
/// # use comm_api::{parallel::{GradientBuckets, Parameter}, prelude::*};
/// comm_api::launch(2, |comm| {
///     let parameters = [
///         Parameter::new("embedding", DType::F32, &[100, 2]).frozen(true),
///         Parameter::new("weight", DType::F32, &[2]),
///         Parameter::new("bias", DType::F64, &[]),
///     ];
///     let mut buckets = GradientBuckets::new(&comm, &parameters, 25 << 20)?;
///
///     let mut weight = [comm.rank() as f32, 4.0];
///     buckets.push("bias", &1f64)?;
///     buckets.push("weight", &weight)?;
///     buckets.finish()?;
///     buckets.read("weight", &mut weight)?;
///     assert_eq!(weight, [0.5, 4.0]);
///     comm_api::Result::Ok(())
/// })?;
/// # comm_api::Result::Ok(())
/// ```
#[doc(alias("DistributedDataParallel", "DDP"))]
#[derive(Debug)]
pub struct GradientBuckets {
    comm: AnyCommunicator,
    buckets: Vec<Bucket>,
    /// Each parameter's bucket and slot, or `None` if it is frozen.
    places: HashMap<String, Option<(usize, usize)>>,
    /// The first bucket that this step has not started.
    next: usize,
}

impl GradientBuckets {
    /// Plans buckets of at most `bucket_bytes` (torch's default is 25 MiB). A larger parameter gets
    /// a bucket to itself. List `parameters` in the order of the forward pass.
    ///
    /// Every rank must call this, and the ranks check that their parameters are the same. The
    /// all-reduces carry `comm`'s label.
    pub fn new(
        comm: &impl Communicator,
        parameters: &[Parameter],
        bucket_bytes: usize,
    ) -> Result<Self> {
        let comm = comm.to_any();
        // An error on this rank alone must reach the peers, which would otherwise wait in
        // `compare`.
        let refused = |error| refuse(&comm, "GradientBuckets::new", error);
        let plan = pack(parameters, bucket_bytes).map_err(refused)?;
        let buckets: Result<Vec<_>> =
            plan.iter().map(|members| Bucket::new(&comm, members)).collect();
        let buckets = buckets.map_err(refused)?;
        compare(&comm, &plan)?;

        // Frozen parameters are in no bucket, so their entries stay `None`.
        let mut places: HashMap<_, _> = parameters.iter().map(|p| (p.name.clone(), None)).collect();
        for (index, bucket) in buckets.iter().enumerate() {
            for (slot_index, slot) in bucket.slots.iter().enumerate() {
                places.insert(slot.name.clone(), Some((index, slot_index)));
            }
        }
        Ok(Self { comm, buckets, places, next: 0 })
    }

    /// Takes the step's last gradient of the parameter `name`, added to any that were
    /// [accumulated](Self::accumulate), and starts the buckets that are now ready. It does not wait
    /// for other ranks, and on an error nothing has changed.
    pub fn push(&mut self, name: &str, gradient: &(impl Buffer + ?Sized)) -> Result<()> {
        let (index, slot) = self.place(name)?;
        self.buckets[index].store(&self.comm, slot, gradient, Holds::Pushed)?;
        self.start_full_buckets();
        Ok(())
    }

    /// Returns the elements of the parameter `name` in its bucket, so that a backward pass can
    /// write the gradient there with no copy. They hold what this step has accumulated or written
    /// so far. Before the step's first gradient, their values are arbitrary. Fails unless the
    /// bucket has `T`s in host memory.
    ///
    /// ```
    /// # use comm_api::{parallel::{GradientBuckets, Parameter}, prelude::*};
    /// # comm_api::launch(2, |comm| {
    /// let mut buckets = GradientBuckets::new(&comm, &[Parameter::new("w", DType::F32, &[3])], 1024)?;
    /// buckets.gradient_mut("w")?.fill(comm.rank() as f32);
    /// buckets.push_in_place("w")?;
    /// buckets.finish()?;
    /// assert_eq!(buckets.average::<f32>("w")?, [0.5; 3]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    #[doc(alias = "gradient_as_bucket_view")]
    pub fn gradient_mut<T: Element>(&mut self, name: &str) -> Result<&mut [T]> {
        let (index, slot) = self.place(name)?;
        self.buckets[index].elements_mut(slot)
    }

    /// As [`push`](Self::push), for a gradient that is in [its place](Self::gradient_mut) already.
    pub fn push_in_place(&mut self, name: &str) -> Result<()> {
        let (index, slot) = self.place(name)?;
        self.buckets[index].seal(slot)?;
        self.start_full_buckets();
        Ok(())
    }

    /// Pushes every parameter that has not been pushed yet, with its accumulated gradient or else
    /// with zeros. Use this for parameters that went unused, and on a rank that has [no more
    /// data](super::Join).
    #[doc(alias = "find_unused_parameters")]
    pub fn push_rest(&mut self) -> Result<()> {
        for bucket in &mut self.buckets {
            bucket.seal_all(&self.comm)?;
        }
        self.start_full_buckets();
        Ok(())
    }

    /// Starts the all-reduces of the full buckets, in order. Stops at the first bucket that is not
    /// full, because all ranks must start the buckets in the same order.
    fn start_full_buckets(&mut self) {
        while let Some(bucket) = self.buckets.get_mut(self.next)
            && bucket.is_full()
        {
            bucket.start(&self.comm);
            self.next += 1;
        }
    }

    /// Adds a micro-batch's gradient to the step's, and starts nothing: torch's `no_sync`. The sum
    /// is in the bucket's dtype.
    ///
    /// ```
    /// # use comm_api::{parallel::{GradientBuckets, Parameter}, prelude::*};
    /// # comm_api::launch(2, |comm| {
    /// let mut buckets = GradientBuckets::new(&comm, &[Parameter::new("w", DType::F32, &[])], 1024)?;
    /// buckets.accumulate("w", &10f32)?;
    /// buckets.push("w", &(comm.rank() as f32))?;
    /// buckets.finish()?;
    /// let mut average = 0f32;
    /// buckets.read("w", &mut average)?;
    /// assert_eq!(average, 10.5);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    #[doc(alias = "no_sync")]
    pub fn accumulate(&mut self, name: &str, gradient: &(impl Buffer + ?Sized)) -> Result<()> {
        let (index, slot) = self.place(name)?;
        self.buckets[index].store(&self.comm, slot, gradient, Holds::Accumulated)
    }

    /// Ends the step: starts the buckets that are left, and waits for all. Every rank must call it.
    ///
    /// If a parameter got no gradient on some rank, that rank gets `InvalidArgument` and its peers
    /// get `Mismatch`. Both errors name the parameter. The step is then still open. Either supply
    /// the missing gradients, with `push` or [`push_rest`](Self::push_rest), and call `finish`
    /// again on all ranks, or call [`discard`](Self::discard) on all ranks.
    pub fn finish(&mut self) -> Result<()> {
        self.complete()?;
        for bucket in &mut self.buckets {
            bucket.close_step(Holds::Average);
        }
        Ok(())
    }

    /// Ends the step and forgets its gradients, however many have arrived. Every rank must call it.
    pub fn discard(&mut self) -> Result<()> {
        // Peers may have started some buckets already, so this rank must still make its call for
        // every bucket. Missing gradients are expected here, and are not an error.
        let outcome = self.complete();
        for bucket in &mut self.buckets {
            bucket.close_step(Holds::Nothing);
        }
        match outcome {
            Err(error) if is_about_gradients(&error) => Ok(()),
            outcome => outcome,
        }
    }

    /// Copies the averaged gradient of `name` to `out`. It is there from [`finish`](Self::finish)
    /// until that parameter's next gradient arrives.
    pub fn read(&self, name: &str, out: &mut (impl BufferMut + ?Sized)) -> Result<()> {
        let (index, slot) = self.place(name)?;
        self.buckets[index].read(&self.comm, slot, out)
    }

    /// As [`read`](Self::read), with no copy. Fails unless the bucket has `T`s in host memory.
    pub fn average<T: Element>(&self, name: &str) -> Result<&[T]> {
        let (index, slot) = self.place(name)?;
        self.buckets[index].average(slot)
    }

    /// The index of the bucket that has the parameter `name`, and of its slot there.
    fn place(&self, name: &str) -> Result<(usize, usize)> {
        match self.places.get(name) {
            Some(Some(place)) => Ok(*place),
            Some(None) => Err(invalid(format!("{name:?} is frozen, so has no gradient"))),
            None => Err(invalid(format!("the buckets have no parameter {name:?}"))),
        }
    }

    /// Starts each all-reduce that this step has not started, or makes it fail on all ranks if its
    /// bucket lacks a gradient. Then waits for all buckets. If there are several errors, a failure
    /// of the communicator is returned in preference to an error about missing gradients.
    fn complete(&mut self) -> Result<()> {
        let missing = self.missing_gradients_error();
        // This also resets `next` to 0, for the next step or for a retry of this step.
        let first_unstarted = std::mem::take(&mut self.next);
        let mut errors = Vec::new();
        for bucket in &mut self.buckets[first_unstarted..] {
            if let Some(error) = &missing
                && bucket.slots.iter().any(Slot::lacks_gradient)
            {
                errors.push(refuse(&self.comm, "GradientBuckets::finish", error.clone()));
            } else {
                bucket.start(&self.comm);
            }
        }
        for bucket in &mut self.buckets {
            if let Err(error) = bucket.wait() {
                errors.push(error);
            }
        }
        if errors.is_empty() {
            return Ok(());
        }
        let first_serious = errors.iter().position(|error| !is_about_gradients(error));
        Err(errors.swap_remove(first_serious.unwrap_or(0)))
    }

    /// An error that names the parameters with no gradient, if there are any.
    fn missing_gradients_error(&self) -> Option<Error> {
        const SHOWN: usize = 8;
        let slots = self.buckets.iter().flat_map(|bucket| &bucket.slots);
        let lacking: Vec<_> = slots.filter(|slot| slot.lacks_gradient()).collect();
        if lacking.is_empty() {
            return None;
        }
        let names: Vec<_> =
            lacking.iter().take(SHOWN).map(|slot| format!("{:?}", slot.name)).collect();
        let mut cause = format!("no gradient arrived for {}", names.join(", "));
        if lacking.len() > SHOWN {
            cause += &format!(" and {} more", lacking.len() - SHOWN);
        }
        Some(invalid(cause))
    }
}

/// Whether `error` says only that this rank or a peer lacks a gradient. The communicator still
/// works.
fn is_about_gradients(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::Mismatch)
}
