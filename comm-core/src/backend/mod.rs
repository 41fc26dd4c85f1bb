//! What a backend implements. It gets checked calls, and never checks arguments again.

mod call;
mod device_call;
pub(crate) mod envelope;
mod fingerprint;
mod gathered;
#[allow(unsafe_code)]
mod link;
mod operands;
mod scratch;
mod staging;
mod subgroup;

use std::sync::Arc;

pub use call::{Buffers, Call, Parts, Pattern, boundaries};
pub use device_call::{DeviceCall, DeviceSupport};
pub use fingerprint::{Fingerprint, Mark};
pub(crate) use gathered::Gathered;
pub use link::{
    DeviceLink, DeviceTransfer, Enqueue, Launch, Limits, Link, Medium, Place, Presence, Take,
    Timestamp, Transport,
};
pub(crate) use operands::Operands;
pub use scratch::Scratch;
pub use staging::Stager;
pub use subgroup::{Meeting, Subgroup};

use crate::base::{BackendKind, Device, Error, Result};
use crate::buffer::SharedBytes;
use crate::gpu::{DeviceSpans, DeviceStream, WorkLog};
use crate::wait::{ExitReason, Wait};

/// How a collective's agreement round ended. It is the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Verdict {
    /// The fingerprints agreed, and the collective has run.
    Done,
    /// The fingerprints differed. No buffer was written, and the backend is ready for the next
    /// call.
    Differ,
}

impl Verdict {
    /// Turns `Differ` into an error. This is for the library's own calls, on which ranks can differ
    /// only if they are out of step.
    pub fn expect_done(self) -> Result<()> {
        match self {
            Self::Done => Ok(()),
            Self::Differ => {
                Err(Error::backend("the ranks are out of step: do they all run the same build?"))
            }
        }
    }
}

/// Allocates this many zeroed bytes in memory that the machine's other ranks can reach. Returns
/// `None` if it cannot.
pub type Allocator = Box<dyn Fn(usize) -> Option<Box<dyn SharedBytes>> + Send + Sync>;

/// One rank's end of a group. Any error is final: after an error, the core makes no further call on
/// the backend.
///
/// Dropping the backend leaves the group. The drop must not wait for peers, and must not lose data
/// that has been sent.
pub trait Backend: Send {
    /// Which backend this is.
    fn kind(&self) -> BackendKind;

    /// This rank's index in the group.
    fn rank(&self) -> usize;

    /// The number of ranks in the group.
    fn size(&self) -> usize;

    /// Identifies this rank's machine. Two ranks of the group get the same number if and only if
    /// they are on the same machine.
    fn machine(&self) -> usize;

    /// Where the backend works.
    fn device(&self) -> Device {
        Device::Cpu
    }

    /// Compares the ranks' fingerprints, and runs the collective if they agree. The steps of the
    /// comparison must depend only on the group and not on `call`, since the ranks' calls may
    /// differ. No rank writes `buffers` or returns before it knows the verdict.
    fn collective(
        &mut self,
        call: &Call<'_>,
        buffers: Buffers<'_>,
        wait: &Wait<'_>,
    ) -> Result<Verdict>;

    /// Returns what carries the group's point-to-point messages. The core calls this once.
    fn transport(&mut self) -> Result<Transport>;

    /// Returns an allocator of host memory that this backend moves faster than ordinary memory, if
    /// it has one. The core calls this once.
    fn allocator(&self) -> Option<Allocator> {
        None
    }

    /// Whether collectives open with the agreement round, which `Config::check` may turn off.
    fn checks(&self) -> bool {
        true
    }

    /// Whether the backend can run `call` on the memory of its [`device`](Self::device). If not,
    /// the core stages the call through host memory. The answer must be the same on every rank.
    fn device_support(&self, _call: &DeviceCall<'_>) -> DeviceSupport {
        DeviceSupport::None
    }

    /// As [`collective`](Self::collective), for calls on GPU memory that the backend
    /// [supports](Self::device_support). All the `calls` have the same fingerprint, and share one
    /// agreement round. Returns once all of them are queued on `stream`.
    fn collective_on_device(
        &mut self,
        _calls: &[(DeviceCall<'_>, DeviceSpans<'_>)],
        _stream: &DeviceStream,
        _wait: &Wait<'_>,
    ) -> Result<Verdict> {
        Err(Error::backend(format!("the {} backend cannot reach device memory", self.kind())))
    }

    /// The log of the GPU work that this backend queues, or `None` if it never queues work.
    fn work_log(&self) -> Option<&Arc<WorkLog>> {
        None
    }

    /// Makes this rank's new group, if it joins one.
    fn split(&mut self, group: &Subgroup<'_>, wait: &Wait<'_>) -> Result<Option<Box<dyn Backend>>>;

    /// Waits for work that earlier calls have only queued.
    fn synchronize(&mut self, _wait: &Wait<'_>) -> Result<()> {
        Ok(())
    }

    /// The part of this backend that other threads may use during a call.
    fn monitor(&self) -> Arc<dyn Monitor>;
}

/// Tells the peers what this rank is doing and why it leaves, so that their errors can say so. The
/// monitor also reports which peers have left or died. Only `finish` may block.
pub trait Monitor: Send + Sync {
    /// Publishes what this rank is doing, such as `in barrier`, or `None` if no call has stalled.
    fn report(&self, activity: Option<&str>);

    /// Returns a peer whose process has ended without giving an exit reason, if such a peer is
    /// known. Work on a GPU would wait for that peer for ever.
    fn killed(&self) -> Option<usize> {
        None
    }

    /// The peers that are known to have left and [aborted work](ExitReason::aborts_work).
    fn aborted(&self) -> Vec<(usize, ExitReason)> {
        Vec::new()
    }

    /// Sends `facts` to every rank of the group. A *fact* is a 64-bit word of the caller's, which
    /// the backend carries without interpreting it.
    ///
    /// This must work after [`fail`](Self::fail) too. If a backend fails to deliver a fact, it must
    /// not deliver any fact that this rank shares later.
    fn share(&self, _facts: &[u64]) {}

    /// Returns the words that ranks have passed to [`share`](Self::share) and that have reached
    /// this rank, including its own. A word may appear more than once. If the list has a word, it
    /// also has every word that the same rank shared earlier.
    fn facts(&self) -> Vec<u64> {
        Vec::new()
    }

    /// Returns true if `peer` is known to be done with the group: its process has ended, or it has
    /// dropped its backend, transport and monitor.
    ///
    /// Calling this also asks the backend to watch `peer`. From then on, the backend must notice
    /// when the peer is done, and must bring the peer's [`facts`](Self::facts) to this rank.
    fn has_let_go(&self, _peer: usize) -> bool {
        false
    }

    /// Called before `fail` when this rank is leaving with success. It waits for the work that this
    /// rank has queued on a GPU, within that work's deadlines, so that `fail` aborts none of it.
    fn finish(&self) {}

    /// Tells the peers that this rank will take no further part. Peers that need this rank get
    /// `PeerLost`.
    fn fail(&self, exit_reason: &ExitReason);
}

/// Gathers every rank's `record`, in rank order. All records must have the same length.
pub fn gather_records(
    backend: &mut (impl Backend + ?Sized),
    record: &[u8],
    wait: &Wait<'_>,
) -> Result<Vec<u8>> {
    let mut records = vec![0; record.len() * backend.size()];
    let pattern = Pattern::AllGather(Parts::Even(record.len()));
    let call = Call::internal(pattern, Fingerprint::internal("records", record.len()));
    backend.collective(&call, Buffers::apart(&mut records, record), wait)?.expect_done()?;
    Ok(records)
}
