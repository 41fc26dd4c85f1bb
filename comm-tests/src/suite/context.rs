//! What a case runs with: a communicator, a way to make buffers, and checks.
//!
//! A check records a failure and returns, so that a rank that saw one stays in step with the others.

use std::fmt::{Debug, Display};
use std::panic::Location;

use comm_api::compose::{CopyRange, copy_ranges};
use comm_api::prelude::*;
use comm_api::{Device, Element, ErrorKind, Result};

use super::driver::Buffers;
use super::grid::Tiles;
use super::{Options, Sharing};
use crate::reference::array::Array;
use crate::reference::values::mix;
use crate::reference::{Expected, Rounding};

pub(super) struct Context {
    pub comm: AnyCommunicator,
    pub device: Device,
    sharing: Sharing,
    pub rounding: Rounding,
    pub tiles: Tiles,
    failure: Option<String>,
}

impl Context {
    pub fn new(comm: AnyCommunicator, options: &Options, rounding: Rounding) -> Self {
        let Options { device, sharing, .. } = *options;
        Self { comm, device, sharing, rounding, tiles: Tiles::default(), failure: None }
    }

    /// Moves those of a call's buffers that are to be shared into memory from `alloc`.
    pub fn share(&self, buffers: &mut Buffers, seed: u64) -> Result<()> {
        self.share_one(&mut buffers.input, seed)?;
        self.share_one(&mut buffers.out, !seed)
    }

    pub fn share_one(&self, tensor: &mut Tensor, seed: u64) -> Result<()> {
        let draw = mix(seed.wrapping_add(self.comm.rank() as u64));
        let is_chosen = self.sharing == Sharing::Shared
            || self.sharing == Sharing::Mixed && !draw.is_multiple_of(3);
        if is_chosen && tensor.dtype() != DType::Struct {
            let mut shared = self.comm.alloc(tensor.dtype(), tensor.shape())?;
            let all = CopyRange { to: 0, from: 0, count: tensor.shape().iter().product() };
            copy_ranges(Some(&self.comm), &mut shared, tensor, &[all])?;
            *tensor = shared;
        }
        Ok(())
    }

    /// The communicator, this rank, and the number of ranks.
    pub fn parts(&self) -> (AnyCommunicator, usize, usize) {
        (self.comm.clone(), self.comm.rank(), self.comm.size())
    }

    /// A one-dimensional buffer on the device under test.
    pub fn tensor<T: Element>(&self, elements: &[T]) -> Result<Tensor> {
        self.shaped(elements, &[elements.len()])
    }

    pub fn shaped<T: Element>(&self, elements: &[T], shape: &[usize]) -> Result<Tensor> {
        Array::of(elements).reshaped(shape).to_tensor(self.device)
    }

    pub fn blank(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        Array::blank(dtype, shape).to_tensor(self.device)
    }

    /// Records a failure, unless the case has one already.
    pub fn fail(&mut self, what: impl Display) {
        self.failure.get_or_insert_with(|| what.to_string());
    }

    pub fn take_failure(&mut self) -> Option<String> {
        self.failure.take()
    }

    /// Records a failure with the place of the check, since a program has several.
    #[track_caller]
    fn fail_here(&mut self, what: impl Display) {
        self.fail(format_args!("{what}, at {}", Location::caller()));
    }

    /// Checks a buffer's dtype, shape and bits.
    #[track_caller]
    pub fn expect_array(&mut self, found: &Tensor, expected: Array) -> Result<()> {
        if let Err(what) = Expected::from(expected).check(&Array::from_tensor(found)?.into()) {
            self.fail_here(what);
        }
        Ok(())
    }

    /// Checks a one-dimensional buffer.
    #[track_caller]
    pub fn expect<T: Element>(&mut self, found: &Tensor, expected: &[T]) -> Result<()> {
        self.expect_array(found, Array::of(expected))
    }

    /// Checks that nothing has written to a [blank](Self::blank) buffer.
    #[track_caller]
    pub fn expect_blank(&mut self, found: &Tensor) -> Result<()> {
        self.expect_array(found, Array::blank(found.dtype(), found.shape()))
    }

    #[track_caller]
    pub fn expect_eq<T: Debug + PartialEq>(&mut self, found: T, expected: T) {
        if found != expected {
            self.fail_here(format_args!("expected {expected:?}, found {found:?}"));
        }
    }

    /// Checks that a call failed with `kind`, and with all of `words` in its message.
    #[track_caller]
    pub fn expect_error<T>(
        &mut self,
        result: Result<T>,
        kind: ErrorKind,
        words: &[impl AsRef<str>],
    ) {
        let words: Vec<&str> = words.iter().map(AsRef::as_ref).collect();
        let found = match result {
            Ok(_) => "success".to_owned(),
            Err(error) => {
                let message = error.to_string();
                if error.kind() == kind && words.iter().all(|word| message.contains(word)) {
                    return;
                }
                format!("{error:?}")
            }
        };
        self.fail_here(format_args!("expected {kind:?} that says {words:?}, found {found}"));
    }

    /// Checks that the ranks are in step and that the communicator works, as after a refused call.
    #[track_caller]
    pub fn expect_usable(&mut self) -> Result<()> {
        let (comm, rank, ranks) = self.parts();
        let mut data = self.tensor(&[rank as u64 + 1, 1])?;
        comm.all_reduce(&mut data, ReduceOp::Sum)?;
        self.expect(&data, &[(ranks * (ranks + 1) / 2) as u64, ranks as u64])
    }
}
