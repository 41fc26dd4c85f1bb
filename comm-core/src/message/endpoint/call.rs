//! A call: the sends and receives that the user has made together, and that end together.

use std::sync::Arc;

use super::borrowed::LentTensor;
use super::frame::Header;
use super::request::{CallIndex, RequestId};
use super::table::{Id, Small};
use super::unexpected::MessageId;
use crate::backend::DeviceLink;
use crate::base::{Error, Result};
use crate::buffer::{Placement, Tensor};
use crate::gpu::{DeviceBuffer, Ready, Stream};
use crate::message::transfer::Lent;
use crate::record::{Intent, Label, Operation, Options, Record, Tick, Volume};
use crate::unseen::FailedCall;

/// Identifies a call. Unlike a [`CallIndex`], an id is not reused after its call has ended. Ids
/// sort in the order in which the calls were made.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CallId {
    pub(super) serial: u64,
    pub index: CallIndex,
}

/// A call that is being posted. It gets a place in the ledger only once one of its transfers has to
/// wait, so a call that ends at once costs the ledger nothing.
pub(crate) struct NewCall<'a> {
    pub intent: &'a Intent,
    pub options: &'a Options,
    pub header: Header,
    pub has_sends: bool,
    pub has_receives: bool,
    /// Whether the call's messages may go from GPU to GPU.
    pub may_go_direct: bool,
    /// Whether the call keeps a `Receipt` for each message, so that it can put the messages back.
    pub keeps_receipts: bool,
    /// For a call with buffers on a GPU, tells when the streams have finished with those buffers.
    pub ready: Option<Ready>,
    /// `None` for a blocking call.
    pub started: Option<Started>,
    /// Set once the call is in the ledger.
    pub id: Option<CallId>,
    /// The sender of the last message that the call received at once, with no request.
    pub source: Option<usize>,
}

impl<'a> NewCall<'a> {
    #[inline(always)]
    pub fn new(intent: &'a Intent, options: &'a Options, transfers: &[Lent<'_>]) -> Self {
        Self {
            intent,
            options,
            header: Header::new(intent, options),
            has_sends: transfers.iter().any(Lent::is_send),
            has_receives: !transfers.iter().all(Lent::is_send),
            may_go_direct: false,
            keeps_receipts: false,
            ready: None,
            started: None,
            id: None,
            source: None,
        }
    }
}

/// The fields that only a nonblocking call has.
pub(crate) struct Started {
    pub task: Arc<dyn Finish>,
    pub record: Record,
}

/// The task of a nonblocking call, whatever its buffers are.
pub(crate) trait Finish: Send + Sync {
    /// Gives the task its outcome. This may run the user's code, so the endpoint must not be
    /// locked.
    fn finish(&self, outcome: Outcome, ended_at: Tick);
}

/// A nonblocking call that has ended, on its way from the endpoint to its task.
pub(crate) struct Finished {
    pub started: Started,
    pub intent: Intent,
    pub label: Option<Label>,
    pub outcome: Outcome,
}

/// A call in the ledger.
pub(super) struct OpenCall {
    pub serial: u64,
    pub header: Header,
    pub operation: Operation,
    pub src: Option<Small>,
    pub dst: Option<Small>,
    pub terms: Id<Terms>,
    pub has_sends: bool,
    pub has_receives: bool,
    /// The call's newest request. Each request links to the one before, through `earlier`.
    pub last: Option<RequestId>,
    /// The number of unfinished requests, plus 1 until the call is sealed.
    pub unfinished: u32,
    /// Whether any of the call's requests has moved since its deadline was last checked.
    pub has_moved: bool,
    pub details: Option<Box<Details>>,
    pub started: Option<Started>,
}

impl OpenCall {
    #[inline]
    pub fn intent(&self) -> Intent {
        Intent {
            operation: self.operation,
            src: self.src.map(Small::get),
            dst: self.dst.map(Small::get),
            tag: self.header.user_tag,
            is_started: self.started.is_some(),
            ..Intent::default()
        }
    }

    /// The call's details, which are allocated on first use.
    #[cold]
    pub fn details(&mut self) -> &mut Details {
        self.details.get_or_insert_default()
    }
}

/// The options of a call. Consecutive calls usually have equal options, and then share one `Terms`.
pub(super) struct Terms {
    /// Ignore `tag` and `is_synchronous` here. Each call has its own values in its header.
    pub options: Options,
    /// Where a received tensor goes if it was sent from a GPU.
    pub placement: Placement,
    pub may_go_direct: bool,
    pub keeps_receipts: bool,
    /// As in [`NewCall`]. This becomes `None` once the streams have finished with the buffers.
    pub ready: Option<Ready>,
    /// How many calls have these terms.
    pub calls: usize,
}

impl Terms {
    /// Whether `call` can share these terms. Calls that use a stream never share.
    #[inline]
    pub fn suit(&self, call: &NewCall<'_>) -> bool {
        let label_hash = |options: &Options| options.label.as_ref().map(|label| label.hash);
        let own = &self.options;
        let theirs = call.options;
        let uses_a_stream = self.ready.is_some()
            || call.ready.is_some()
            || own.stream.is_some()
            || theirs.stream.is_some();
        !uses_a_stream
            && self.may_go_direct == call.may_go_direct
            && self.keeps_receipts == call.keeps_receipts
            && own.timeout == theirs.timeout
            && own.warn_after == theirs.warn_after
            && label_hash(own) == label_hash(theirs)
    }

    /// Whether the host may copy to and from the call's buffers on a GPU.
    pub fn is_ready(&mut self) -> Result<bool> {
        if let Some(ready) = &self.ready
            && ready.has_passed()?
        {
            self.ready = None;
        }
        Ok(self.ready.is_none())
    }
}

/// How one end of a message can use the link between GPUs.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum DirectAccess {
    /// The buffer is on the link's GPU.
    Whole,
    /// The buffer is elsewhere, and would pass through scratch memory on that GPU.
    ThroughScratch,
    Unavailable,
}

impl DirectAccess {
    /// `link` is `None` if the call may not use the link between GPUs. `buffer` is `None` if the
    /// buffer is in host memory.
    pub fn of(link: Option<&dyn DeviceLink>, buffer: Option<&DeviceBuffer<'_>>) -> Self {
        let Some(link) = link else { return Self::Unavailable };
        if buffer.is_some_and(|buffer| buffer.gpu().device() == link.device()) {
            Self::Whole
        } else if link.carries_host_memory() {
            Self::ThroughScratch
        } else {
            Self::Unavailable
        }
    }
}

/// How a call ended.
#[derive(Default)]
pub(crate) struct Outcome {
    /// The sender of the call's last message, if the call has succeeded.
    pub source: Option<usize>,
    /// How much data the call moved. For a blocking call, this covers only the last transfer that
    /// had to wait.
    pub volume: Volume,
    /// `None` after a plain success, which keeps the record of a call small.
    pub details: Option<Box<Details>>,
}

impl Outcome {
    /// The tensor that a receive with no buffer has allocated.
    #[inline]
    pub fn take_tensor(&mut self) -> Option<Tensor> {
        self.details.as_mut()?.tensor.take().map(LentTensor::into_tensor)
    }

    /// The length of an opaque message that was over its receive's limit.
    pub fn discarded(&self) -> Option<usize> {
        self.details.as_ref()?.discarded
    }
}

#[derive(Default)]
pub(crate) struct Details {
    /// The first error of any of the call's transfers.
    pub error: Option<Error>,
    /// Takes the place of `error` when a nonblocking call is handed to its task.
    pub failed: Option<FailedCall>,
    /// The tensor that a receive with no buffer has allocated.
    pub tensor: Option<LentTensor>,
    /// The volume of a nonblocking call that has several transfers.
    pub volume: Option<Volume>,
    /// Whether the call was a single receive, and ended before it had matched.
    pub is_withdrawn: bool,
    /// Whether the user ended the call, by cancelling or dropping it.
    pub is_cancelled: bool,
    /// Whether a received message had a different label from the call's.
    pub labels_differ: bool,
    /// Whether one of the call's sends has failed, so that a message is lost.
    pub has_failed_send: bool,
    /// The length of an opaque message that was over its receive's limit.
    pub discarded: Option<usize>,
    /// A receipt for each message that the call has matched, if the call keeps receipts.
    pub receipts: Vec<Receipt>,
    /// The call's id, if the endpoint is keeping the call's error for `synchronize` to report.
    pub orphan: Option<CallId>,
}

/// Everything needed to put a matched message back for a later receive, except the message's data.
pub(crate) struct Receipt {
    /// The position of the message's receive among the call's transfers.
    pub position: usize,
    /// The request of that receive. The id is valid only while the call is in the ledger.
    pub(super) request: RequestId,
    pub(super) stream: Option<Stream>,
    pub(super) source: usize,
    pub(super) header: Header,
    pub(super) envelope: Vec<u8>,
    pub(super) order: u64,
    pub(super) total: usize,
    /// The placeholder that holds the message's place in line until the data can be copied back.
    pub(super) stand_in: Option<MessageId>,
}
