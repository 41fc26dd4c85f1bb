//! A job's settings, and the environment variables that give their defaults.

use std::path::PathBuf;
use std::time::Duration;

use super::{Device, Error, ErrorKind, Result};

/// The settings of a communicator. Communicators that are split from it inherit them.
#[derive(Clone, Debug)]
pub struct Settings {
    /// How long any one wait may last without progress.
    pub timeout: Option<Duration>,
    /// How long a wait lasts before a warning.
    pub warn_after: Option<Duration>,
    /// How long failed GPU work may block a stream before the process ends.
    pub gpu_grace: Option<Duration>,
    /// How long the drop of a world waits for its last packets to be delivered.
    pub linger: Duration,
    /// Whether every reduction is the left fold in rank order.
    pub reproducible: bool,
    /// Whether the ranks compare their arguments at the start of each collective. This setting only
    /// matters on a backend that can skip that agreement round.
    pub check: bool,
    /// Metrics time one call in this many, for each label and operation.
    pub sample_every: u64,
    /// Replaces `sample_every` for calls that are queued on a GPU, except for the first few such
    /// calls.
    pub sample_queued_every: u64,
    /// The longest chunk that a transfer is cut into, in bytes. Tests lower this limit to a
    /// multiple of 64. The default is `usize::MAX`, which limits nothing.
    pub chunk_limit: usize,
    /// The GPU that was asked for, if one was.
    pub device: Device,
    /// Where the flight recorder is written.
    pub trace_dir: Option<PathBuf>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            timeout: Some(Duration::from_secs(600)),
            warn_after: Some(Duration::from_secs(60)),
            gpu_grace: Some(Duration::from_secs(30)),
            linger: Duration::ZERO,
            reproducible: false,
            check: true,
            sample_every: 1,
            // The interval is a prime so that, in a loop of several calls, the samples do not keep
            // landing on the same call.
            sample_queued_every: 17,
            chunk_limit: usize::MAX,
            device: Device::Cpu,
            trace_dir: None,
        }
    }
}

impl Settings {
    /// The defaults, as changed by `COMM_TIMEOUT`, `COMM_WARN_AFTER`, `COMM_GPU_GRACE`,
    /// `COMM_CHUNK_BYTES` and `COMM_TRACE_DIR`.
    pub fn from_env() -> Result<Self> {
        let default = Self::default();
        let duration = |name| env_var(name, "a number of seconds above 0, or `none`", seconds);
        let chunk = env_var("COMM_CHUNK_BYTES", "a number of bytes, 64 or more", |text| {
            let bytes: usize = text.parse().ok()?;
            let rounded_down = bytes - bytes % 64;
            if rounded_down > 0 { Some(rounded_down) } else { None }
        })?;
        // The path is made absolute now, since the program may change its working directory.
        let trace_dir = std::env::var_os("COMM_TRACE_DIR").filter(|dir| !dir.is_empty());
        let trace_dir = trace_dir.map(|dir| std::path::absolute(&dir).unwrap_or(dir.into()));
        Ok(Self {
            timeout: duration("COMM_TIMEOUT")?.unwrap_or(default.timeout),
            warn_after: duration("COMM_WARN_AFTER")?.unwrap_or(default.warn_after),
            gpu_grace: duration("COMM_GPU_GRACE")?.unwrap_or(default.gpu_grace),
            chunk_limit: chunk.unwrap_or(default.chunk_limit),
            trace_dir,
            ..default
        })
    }
}

/// Parses a time limit. Returns `Some(None)` for the word `none`, and `None` if the text is
/// invalid.
fn seconds(text: &str) -> Option<Option<Duration>> {
    if text.eq_ignore_ascii_case("none") {
        return Some(None);
    }
    let duration = Duration::try_from_secs_f64(text.parse().ok()?).ok()?;
    if duration.is_zero() { None } else { Some(Some(duration)) }
}

/// Reads the environment variable `name`, trims it and parses it. Returns `None` if it is unset or
/// blank. If `parse` returns `None`, the error says what was `expected`.
pub fn env_var<T>(
    name: &str,
    expected: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<Option<T>> {
    let value = std::env::var_os(name).unwrap_or_default();
    let value = value.to_string_lossy();
    let text = value.trim();
    if text.is_empty() {
        return Ok(None);
    }
    match parse(text) {
        Some(parsed) => Ok(Some(parsed)),
        None => {
            Err(Error::new(ErrorKind::Launch, format!("{name} is {text:?}: expected {expected}")))
        }
    }
}

/// Reads a variable that turns something off with `0`, and that is on by default.
pub fn env_switch(name: &str) -> Result<bool> {
    let switch = env_var(name, "0 or 1", |text| match &*text.to_ascii_lowercase() {
        "0" | "false" | "off" | "no" => Some(false),
        "1" | "true" | "on" | "yes" => Some(true),
        _ => None,
    });
    Ok(switch?.unwrap_or(true))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn seconds_are_positive_and_finite_or_none() {
        assert_eq!(seconds("1.5"), Some(Some(Duration::from_millis(1500))));
        assert_eq!(seconds("None"), Some(None));
        for bad in ["0", "-1", "nan", "inf", "1e30", "5s"] {
            assert_eq!(seconds(bad), None, "{bad}");
        }
    }
}
