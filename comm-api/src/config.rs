//! The options of a job.

use std::time::Duration;

use comm_core::base::{Settings, env_var};

use crate::{BackendKind, Device, Error, Result};

/// Options for [`init_with`](crate::init_with), [`connect`](crate::connect) and
/// [`launch_with`](crate::launch_with). What is set here overrides the `COMM_*` variables.
///
/// ```
/// # use std::time::Duration;
/// # use comm_api::{Config, prelude::*};
/// let config = Config::new().timeout(Duration::from_secs(30)).reproducible(true);
/// comm_api::launch_with(config, 2, |comm| comm.barrier())?;
/// # comm_api::Result::Ok(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
#[must_use]
pub struct Config {
    pub(crate) backend: Option<BackendKind>,
    pub(crate) device: Option<Device>,
    /// `None` leaves the timeout to the environment, and `Some(None)` means no limit.
    timeout: Option<Option<Duration>>,
    /// `None` leaves the grace period to the environment, and `Some(None)` means no limit.
    gpu_grace: Option<Option<Duration>>,
    linger: Duration,
    reproducible: Option<bool>,
    check: Option<bool>,
    sample_every: Option<u64>,
    pub(crate) name: Option<String>,
    pub(crate) allows_shared_gpus: bool,
    pub(crate) follows_gloo: bool,
}

impl Config {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses this backend or fails, with no fallback. The default is `COMM_BACKEND`, or else the
    /// first of NCCL, MPI, local and UCX that every rank can use.
    pub fn backend(self, backend: BackendKind) -> Self {
        Self { backend: Some(backend), ..self }
    }

    /// The GPU for NCCL and, on any backend, for tensors that come from a peer's GPU. By default it
    /// follows the local rank. [`Device::Cpu`] rules NCCL out.
    pub fn device(self, device: Device) -> Self {
        Self { device: Some(device), ..self }
    }

    /// How long a call may wait with no progress, or `None` for no deadline. The default is
    /// `COMM_TIMEOUT`, or else 10 minutes.
    pub fn timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        Self { timeout: Some(timeout.into()), ..self }
    }

    /// If NCCL's work on a cudarc buffer or a view fails, this is how long the program has to make
    /// another call, which returns the error. The library cannot make a read of such a buffer fail,
    /// so it keeps the buffer's stream blocked until that call. If no call comes in time, the
    /// process prints the error and ends with status 1. The process also ends if a peer does not
    /// answer within twice this time. With `None` the process waits for ever.
    ///
    /// The default is `COMM_GPU_GRACE`, or else 30 seconds. Give all ranks the same value.
    pub fn gpu_grace(self, grace: impl Into<Option<Duration>>) -> Self {
        Self { gpu_grace: Some(grace.into()), ..self }
    }

    /// How long dropping the last handle of a world from [`connect`](crate::connect) may wait for
    /// other machines to take what this rank has sent. By default the drop does not wait: a
    /// background thread delivers the remaining data, and a normal exit waits for that thread. Set
    /// this limit in a process that may end by `_exit`, which runs no exit handlers.
    pub fn linger(self, limit: Duration) -> Self {
        Self { linger: limit, ..self }
    }

    /// Makes every reduction a left fold in rank order, so that its bits are the same on every
    /// backend, layout and buffer length. It is off by default, and slower between machines and on
    /// NCCL.
    pub fn reproducible(self, reproducible: bool) -> Self {
        Self { reproducible: Some(reproducible), ..self }
    }

    /// Whether NCCL's collectives first check that all ranks are making the same call. The check is
    /// on by default. Without it, mismatched calls hang until the deadline or corrupt data. Other
    /// backends always check.
    pub fn check(self, check: bool) -> Self {
        Self { check: Some(check), ..self }
    }

    /// Makes [`metrics`](crate::Communicator::metrics) measure the duration of only one call in
    /// every `calls`, starting with the first. Each label and operation is sampled separately. The
    /// numbers of calls and of bytes always include every call. A value of 0 is treated as 1.
    ///
    /// By default every call is timed, except the calls that NCCL queues, where timing costs
    /// microseconds. Of those, the first 17 are timed and then one in 17.
    pub fn sample_every(self, calls: u64) -> Self {
        Self { sample_every: Some(calls.max(1)), ..self }
    }

    /// The name of a world that [`connect`](crate::connect) makes, which tells it from the others
    /// in its store. The default is `world`. A name has up to 64 ASCII letters, digits, `-`, `_`
    /// and `.`, and begins with a letter or digit.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Makes ranks that share a GPU fall back from NCCL instead of failing. `commctl` uses this,
    /// since it prints which backend it runs on.
    #[doc(hidden)]
    pub fn allow_shared_gpus(self) -> Self {
        Self { allows_shared_gpus: true, ..self }
    }

    /// Lets `GLOO_SOCKET_IFNAME` choose the network interface, unless `COMM_SOCKET_IFNAME` is set.
    /// This is for programs that use this library in place of Gloo.
    pub fn follow_gloo_interface(self) -> Self {
        Self { follows_gloo: true, ..self }
    }

    /// The backend that was asked for, here or in the environment.
    pub(crate) fn forced_backend(&self) -> Result<Option<BackendKind>> {
        match self.backend {
            Some(BackendKind::Custom) => {
                Err(Error::invalid("only `connect_over` gives the custom backend"))
            }
            Some(backend) => Ok(Some(backend)),
            None => env_var("COMM_BACKEND", "nccl, mpi, local or ucx", |text| text.parse().ok()),
        }
    }

    /// The settings from the environment, overridden by those that are set here.
    pub(crate) fn settings(&self) -> Result<Settings> {
        let defaults = Settings::from_env()?;
        Ok(Settings {
            timeout: self.timeout.unwrap_or(defaults.timeout),
            gpu_grace: self.gpu_grace.unwrap_or(defaults.gpu_grace),
            linger: self.linger,
            reproducible: self.reproducible.unwrap_or(defaults.reproducible),
            check: self.check.unwrap_or(defaults.check),
            sample_every: self.sample_every.unwrap_or(defaults.sample_every),
            sample_queued_every: self.sample_every.unwrap_or(defaults.sample_queued_every),
            device: self.device.unwrap_or_default(),
            ..defaults
        })
    }
}
