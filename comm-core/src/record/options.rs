//! What each clone of a communicator gives its calls, besides their arguments.

use std::time::Duration;

use super::Label;
use crate::gpu::Stream;

#[derive(Clone, Default)]
pub(crate) struct Options {
    pub label: Option<Label>,
    pub tag: u32,
    /// Whether a send ends only once a receive has matched it, as with `MPI_Ssend`.
    pub is_synchronous: bool,
    pub timeout: Option<Duration>,
    pub warn_after: Option<Duration>,
    pub stream: Option<Stream>,
}
