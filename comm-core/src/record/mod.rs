//! What is kept about calls: the flight recorder, its file, and metrics.

#[allow(unsafe_code)]
mod clock;
mod metrics;
mod recorder;
pub(crate) mod trace_file;

pub(crate) use clock::Tick;
pub(crate) use metrics::Tally;
pub use metrics::{Metric, Metrics};
pub(crate) use recorder::{Group, Recorder, Volume};
