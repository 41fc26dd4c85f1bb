//! A collective on GPU memory, as a backend that queues work there sees it.

use super::Call;
use crate::kernel::Prefix;

/// A collective on GPU memory.
#[derive(Clone, Copy, Debug)]
pub struct DeviceCall<'a> {
    /// The same collective, as it would be described on host memory.
    pub call: Call<'a>,
    /// Set for a scan, whose pattern is that of an all-reduce in place. On host memory the core makes a
    /// scan out of other patterns, so only a `DeviceCall` has this.
    pub scan: Option<Prefix>,
}

impl<'a> From<Call<'a>> for DeviceCall<'a> {
    fn from(call: Call<'a>) -> Self {
        Self { call, scan: None }
    }
}

/// Whether a backend can queue a [`DeviceCall`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceSupport {
    /// It cannot, so the call is staged through host memory.
    None,
    /// It can, but it allocates scratch memory, which a CUDA graph cannot capture.
    Uncaptured,
    /// It can, in a CUDA graph too.
    Full,
}
