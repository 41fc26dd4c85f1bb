//! A communicator, paired with this rank's candle device.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use candle_core::{Device, Result};
use comm_api::compose::refuse;
use comm_api::{AnyCommunicator, Communicator};

use crate::error::{Wrap, invalid, to_comm_error};

/// Joins the job that a launcher started, as [`comm_api::init`] does, and opens this rank's device.
pub fn init() -> Result<Comm> {
    Comm::new(&comm_api::init()?)
}

/// One rank's end of a group, with [`Communicator`]'s calls on candle's tensors.
///
/// **Results** are new tensors on the input's device or, where there is no input, on
/// [`device`](Self::device).
///
/// **Gradients** flow back through the calls whose documentation says so. They are the gradients of
/// the sum of all ranks' losses. Such a backward pass is collective: every rank must run it, with a
/// graph that has the same calls in the same places, or the pass fails with `Mismatch`. A backward
/// pass that reaches a call with no gradient fails with an error that names the call.
///
/// **Errors** are as [`Communicator`]'s, and [`cause`](crate::cause) gives their kind.
#[derive(Clone, Debug)]
pub struct Comm {
    raw: AnyCommunicator,
    device: Device,
    /// What [`labeled`](Self::labeled) was given, for the errors of a backward pass.
    pub(crate) label: Option<Arc<str>>,
}

impl Comm {
    /// Pairs `comm` with a newly opened candle device for its [own device](Communicator::device).
    /// That is this rank's GPU on NCCL, and otherwise the CPU.
    ///
    /// candle treats each opening of a GPU as a different device, so use [`over`](Self::over) for
    /// further groups.
    pub fn new(comm: &impl Communicator) -> Result<Self> {
        let device = match comm.device() {
            comm_api::Device::Cuda(ordinal) if cfg!(feature = "cuda") => Device::new_cuda(ordinal)?,
            _ => Device::Cpu,
        };
        Ok(Self::with_device(comm, &device))
    }

    /// Pairs `comm` with a device that is already open.
    pub fn with_device(comm: &impl Communicator, device: &Device) -> Self {
        Self { raw: comm.to_any(), device: device.clone(), label: None }
    }

    /// Another group, such as an axis of a [`Mesh`](comm_api::parallel::Mesh), with this one's
    /// device.
    pub fn over(&self, group: &impl Communicator) -> Self {
        Self::with_device(group, &self.device)
    }

    /// Where this rank should keep its tensors.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The communicator underneath, for groups, metrics, and data that is no tensor.
    pub fn raw(&self) -> &AnyCommunicator {
        &self.raw
    }

    /// This rank's index, from 0 to `size() - 1`.
    pub fn rank(&self) -> usize {
        self.raw.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.raw.size()
    }

    /// This rank's even share of `total` rows or samples. If they do not divide, the first ranks
    /// get one more.
    pub fn share(&self, total: usize) -> Range<usize> {
        comm_api::parallel::shares(&self.raw, total).swap_remove(self.rank())
    }

    /// As [`Communicator::labeled`]. A call's backward pass has the call's label.
    pub fn labeled(&self, label: &str) -> Self {
        Self { raw: self.raw.labeled(label), label: Some(label.into()), ..self.clone() }
    }

    /// As [`Communicator::tagged`].
    pub fn tagged(&self, tag: u32) -> Self {
        Self { raw: self.raw.tagged(tag), ..self.clone() }
    }

    /// As [`Communicator::with_timeout`].
    pub fn with_timeout(&self, timeout: impl Into<Option<Duration>>) -> Self {
        Self { raw: self.raw.with_timeout(timeout), ..self.clone() }
    }

    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.raw.barrier().wrap()
    }

    /// Waits for this rank's calls to finish, and fails if any of them has failed. NCCL's calls
    /// return once they are queued, and candle does not learn if they fail later. So call this
    /// before results leave the process.
    pub fn synchronize(&self) -> Result<()> {
        self.raw.synchronize().wrap()
    }

    /// The communicator whose calls are ordered with candle's kernels on `device`.
    pub(crate) fn on(&self, device: &Device) -> AnyCommunicator {
        match device {
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => self.raw.on_stream(device.cuda_stream().into()),
            _ => self.raw.clone(),
        }
    }

    /// Returns `result`, which comes from preparing a collective. If it is an error, this rank also
    /// refuses the collective, so that the peers fail too.
    pub(crate) fn or_refuse<T>(&self, call: &str, result: Result<T>) -> Result<T> {
        result.map_err(|error| refuse(&self.raw, call, to_comm_error(&error)).into())
    }

    /// Returns `result`, which comes from work that each rank does by itself. If that work has
    /// failed on any rank, this fails on all.
    pub(crate) fn together<T>(&self, call: &str, result: Result<T>) -> Result<T> {
        let comm = self.labeled(call);
        let value = comm.or_refuse(call, result)?;
        comm.barrier()?;
        Ok(value)
    }

    /// Checks that all ranks have the same `lines` as rank 0. If not, it fails on all ranks, with
    /// an error that shows the first line that differs.
    pub(crate) fn agree(&self, call: &str, lines: &[String]) -> Result<()> {
        let own = lines.join("\n");
        let mut root_text = own.clone().into_bytes();
        self.raw.labeled(call).broadcast_vec(&mut root_text, 0)?;
        let root_text = String::from_utf8_lossy(&root_text);

        // Without the extra line, a list that merely ends early would compare as equal.
        let own_lines = own.lines().chain(["nothing more"]);
        let root_lines = root_text.lines().chain(["nothing more"]);
        let checked = match own_lines.zip(root_lines).find(|(own, root)| own != root) {
            None => Ok(()),
            Some((own, root)) => {
                Err(invalid(format!("rank {} has {own}, where rank 0 has {root}", self.rank())))
            }
        };
        self.together(call, checked)
    }
}
