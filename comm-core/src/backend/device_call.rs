//! A collective on GPU memory, as a backend that queues work there sees it.

use super::Call;
use crate::kernel::Prefix;

/// A collective on GPU memory.
#[derive(Clone, Copy, Debug)]
pub struct DeviceCall<'a> {
    /// The same collective, as it would be described on host memory.
    pub call: Call<'a>,
    /// `Some` if the call is a scan. The pattern in `call` is then an all-reduce in place. `Call`
    /// needs no such field, because on host memory the core builds a scan out of other patterns.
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
    /// The backend cannot queue the call, so the core stages the call through host memory.
    None,
    /// The backend can queue the call, but not in a CUDA graph, because the call allocates scratch
    /// memory.
    Uncaptured,
    /// The backend can queue the call, even on a stream that is capturing a CUDA graph.
    Full,
}
