//! What is kept about calls: the flight recorder, its file, and metrics.

#[allow(unsafe_code)]
mod clock;
mod metrics;
mod options;
mod recorder;
mod signature;
pub(crate) mod trace_file;

pub(crate) use clock::Tick;
pub(crate) use metrics::Totals;
pub use metrics::{Metric, Metrics};
pub(crate) use options::Options;
pub(crate) use recorder::{Group, Record, Recorder, Volume};
pub(crate) use signature::{Intent, Label, Operation, Signature, Subject};
pub(crate) use trace_file::Writer;
