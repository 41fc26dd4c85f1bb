//! The sends and receives that the user has made in one call, and that end together.

use std::time::Duration;

use super::frame::Header;
use super::{HeadStart, Lent, Owned, Receipt};
use crate::backend::DeviceLink;
use crate::base::{Error, Result};
use crate::buffer::{Placement, Tensor};
use crate::gpu::{CallBuffers, DeviceBuffer, Ready, Stream};
use crate::record::{Intent, Options};

/// Hands a started call's outcome to its `Work`. It may run the user's code.
pub(crate) type Finish = Box<dyn FnOnce(Outcome) + Send>;

/// Stays unique after the call has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CallId {
    pub(super) serial: u64,
    pub(super) index: usize,
}

#[derive(Default)]
pub(crate) struct Outcome {
    /// The first.
    pub error: Option<Error>,
    /// The sender of the last message that matched.
    pub source: Option<usize>,
    pub tensor: Option<Owned<Tensor>>,
    /// Whether it was one receive, which never matched.
    pub is_withdrawn: bool,
    /// Whether that was at the user's wish.
    pub is_cancelled: bool,
    /// Whether a message had another label than the call.
    pub labels_differ: bool,
    /// Whether one of its sends has failed, so that a message is lost.
    pub has_failed_send: bool,
    /// The length of an opaque message that was over its receive's limit.
    pub discarded: Option<usize>,
    /// One for each message that it has matched, if the call `keeps_receipts`.
    pub receipts: Vec<Receipt>,
}

pub(crate) struct Call {
    pub(super) serial: u64,
    pub(super) intent: Intent,
    pub(super) options: Options,
    pub(super) header: Header,
    /// Where a tensor goes that comes from a GPU.
    pub(super) placement: Placement,
    /// Whether its messages may go from GPU to GPU.
    pub(super) may_go_direct: bool,
    pub head_start: HeadStart,
    /// Whether it may have to give its messages back.
    pub keeps_receipts: bool,
    pub(super) has_receives: bool,
    pub(super) has_sends: bool,
    /// Passes once no stream is using its buffers.
    ready: Option<Ready>,
    /// The last of its requests, each of which has the one before.
    pub(super) last: Option<usize>,
    pub(super) unfinished: usize,
    pub(super) has_moved: bool,
    pub(super) outcome: Outcome,
    pub(super) started: Option<Started>,
}

/// What a call that nobody may be waiting for needs, to keep its deadline.
pub(super) struct Started {
    pub finish: Finish,
    pub stalled: Option<Duration>,
    pub mark: u64,
    pub has_warned: bool,
}

impl Call {
    /// Notes what is queued on the buffers' streams, and fails if the call cannot use those.
    pub fn new(
        (intent, options): (&Intent, &Options),
        transfers: &[Lent<'_>],
        placement: Placement,
        may_go_direct: bool,
    ) -> Result<Self> {
        let on_device = || transfers.iter().filter_map(Lent::on_device);
        let mark = || {
            let on_gpu = CallBuffers::new(options.stream.as_ref(), on_device())?;
            on_gpu.refuse_capture("a message, which is matched on the host,")?;
            on_gpu.ready(&on_gpu.stream()?)
        };
        let ready = on_device().next().map(|_| mark()).transpose()?;
        let (serial, last, unfinished, has_moved, outcome, started) = Default::default();
        Ok(Self {
            serial,
            intent: *intent,
            options: Options {
                stream: options.stream.as_ref().map(Stream::for_any_thread),
                ..options.clone()
            },
            header: Header::new(intent, options.label.as_ref()),
            placement,
            may_go_direct,
            head_start: HeadStart::default(),
            keeps_receipts: false,
            has_receives: !transfers.iter().all(Lent::is_send),
            has_sends: transfers.iter().any(Lent::is_send),
            ready,
            last,
            unfinished,
            has_moved,
            outcome,
            started,
        })
    }

    /// Whether the host may copy to and from its buffers on a GPU.
    pub(super) fn is_ready(&mut self) -> Result<bool> {
        if self.ready.as_ref().map_or(Ok(false), Ready::has_passed)? {
            self.ready = None;
        }
        Ok(self.ready.is_none())
    }

    /// Whether a buffer's message can go through `device`, and if so whether it needs no scratch memory.
    pub fn direct(
        &self,
        device: Option<&dyn DeviceLink>,
        buffer: Option<&DeviceBuffer>,
    ) -> Option<bool> {
        let device = device.filter(|_| self.may_go_direct)?;
        let is_whole = buffer.is_some_and(|buffer| buffer.gpu().device() == device.device());
        (is_whole || device.carries_host_memory()).then_some(is_whole)
    }

    /// The event that a send waits for before the host reads its buffer, unless it has passed.
    pub fn take_ready(&mut self) -> Option<Ready> {
        self.ready.take()
    }
}
