//! Checks `comm_api::parallel` and started calls, under any launcher, with buffers on any device:
//!
//! ```text
//! commctl run -n 3 -- parallel-checks [--device cpu|cuda] [FILTER]
//! ```

mod buckets;
mod gather;
mod join;
mod sharded;
mod started;
mod widening;

use std::fmt::Debug;

use clap::Parser;
use comm_api::prelude::*;
use comm_api::{Device, Error, ErrorKind, Result};
use comm_tests::harness::{Place, expect_error};

#[derive(Parser)]
struct Arguments {
    /// Where the buffers are. `cuda` is the communicator's GPU, if it has one.
    #[arg(long, default_value = "cpu")]
    device: Place,
    /// Runs only the checks whose names contain this.
    #[arg(default_value = "")]
    filter: String,
}

/// A check's name, the fewest ranks that it needs, and its code.
type Check = (&'static str, usize, fn(&Rank) -> Result<()>);

/// What a check runs on.
struct Rank {
    /// A communicator that no other check uses.
    comm: AnyCommunicator,
    /// The job's, for what must not wait behind `comm`'s calls.
    world: AnyCommunicator,
    device: Device,
    index: usize,
    size: usize,
}

impl Rank {
    fn tensor<T: Element>(
        &self,
        values: impl IntoIterator<Item = T>,
        shape: &[usize],
    ) -> Result<Tensor> {
        Tensor::from_vec(values.into_iter().collect(), shape)?.to_device(self.device)
    }

    fn is_last(&self) -> bool {
        self.index + 1 == self.size
    }

    #[track_caller]
    fn assert_holds<T: Element>(&self, tensor: &Tensor, values: &[T], shape: &[usize]) {
        assert_eq!((tensor.shape(), tensor.device()), (shape, self.device));
        assert_eq!(tensor.to_vec::<T>().expect("the dtype"), values);
    }

    /// For a fault of the last rank's: it has `InvalidArgument`, and its peers are told why.
    #[track_caller]
    fn assert_last_refused(&self, result: Result<impl Debug>, text: &str) {
        let kind = if self.is_last() { ErrorKind::InvalidArgument } else { ErrorKind::Mismatch };
        assert_fails(result, kind, text);
    }
}

#[track_caller]
fn assert_fails(result: Result<impl Debug>, kind: ErrorKind, text: &str) -> Error {
    expect_error(result, kind, &[text])
}

fn main() -> Result<()> {
    let Arguments { device, filter } = Arguments::parse();
    let world = comm_api::init()?;
    let device = device.on(&world);
    let (index, size) = (world.rank(), world.size());

    let checks = [
        started::CHECKS,
        buckets::CHECKS,
        widening::CHECKS,
        join::CHECKS,
        gather::CHECKS,
        sharded::CHECKS,
    ]
    .concat();
    let chosen = checks.into_iter().filter(|(name, ..)| name.contains(&filter));
    let (runnable, skipped): (Vec<_>, Vec<_>) = chosen.partition(|check| check.1 <= size);
    assert!(!runnable.is_empty(), "no check on {size} ranks matches {filter:?}");
    for (name, _, check) in &runnable {
        let rank = Rank { comm: world.duplicate()?, world: world.clone(), device, index, size };
        check(&rank).map_err(|error| error.with_note(format_args!("in the check {name}")))?;
        world.barrier()?;
    }
    if index == 0 {
        let (passed, skipped, backend) = (runnable.len(), skipped.len(), world.backend());
        println!("{passed} checks passed on {size} ranks of {backend} with buffers on {device}");
        println!("{skipped} need more ranks");
    }
    Ok(())
}
