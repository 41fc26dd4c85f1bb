//! What a backend can say of a peer that holds up a wait.

use std::time::SystemTime;

use crate::base::{Error, ErrorKind};

/// A rank that a wait has timed out on.
#[derive(Clone, Debug)]
pub struct MissingRank {
    /// Its rank in the communicator.
    pub rank: usize,
    /// What it is doing instead, such as `in recv from rank 4`, if that is known.
    pub doing: Option<String>,
}

impl MissingRank {
    /// A rank that has [reported](crate::backend::Monitor::report) this activity, which is empty
    /// for none.
    pub fn stalled_in(rank: usize, activity: &str) -> Self {
        let doing = if activity.is_empty() { "not waiting in any call" } else { activity };
        Self { rank, doing: Some(doing.to_owned()) }
    }
}

/// Why a rank takes no further part in a communicator.
#[derive(Clone, Debug)]
pub struct ExitReason {
    /// Words for the peers' errors, such as `it has exited`.
    pub reason: String,
    /// Whether its own deadline was the cause.
    pub timed_out: bool,
    /// Whether it has left by choice, with nothing wrong.
    pub is_orderly: bool,
    /// Whether it aborts work on a GPU, which may then feed its peers' work with stale data.
    pub aborts_work: bool,
    /// How many lost ranks lie between it and the first fault. That is 0 unless it has left because
    /// it lost a peer itself.
    pub hops: u8,
    /// When it left or, if that is not known, when this rank heard.
    pub at: SystemTime,
    /// The killed ranks that it has left because of, if this rank knows of any. Errors name those
    /// instead.
    pub culprits: Vec<(usize, ExitReason)>,
}

impl PartialEq for ExitReason {
    fn eq(&self, other: &Self) -> bool {
        self.reason == other.reason && self.code() == other.code()
    }
}

impl ExitReason {
    /// The reason of a rank that could give none.
    pub const KILLED: &str = "its process was killed, or crashed";
    /// The reason of a rank whose exit status is not 0.
    pub const FAILED: &str = "it has exited with a failure";

    /// For a rank that `error` has ended.
    pub fn of(error: &Error) -> Self {
        let timed_out = error.kind() == ErrorKind::Timeout;
        Self { timed_out, hops: error.hops(), ..Self::new(error.to_string()) }
    }

    /// For any fault but a deadline.
    pub fn new(reason: impl Into<String>) -> Self {
        Self {
            reason: reason.into(),
            timed_out: false,
            is_orderly: false,
            aborts_work: false,
            hops: 0,
            at: SystemTime::now(),
            culprits: Vec::new(),
        }
    }

    /// For a rank that leaves with nothing wrong.
    pub fn orderly(reason: &str) -> Self {
        Self { is_orderly: true, ..Self::new(reason) }
    }

    /// For a rank that goes on without this communicator.
    pub fn dropped() -> Self {
        Self::orderly("it has dropped this communicator")
    }

    /// Packs the flags and `hops` into a number that is never 0.
    pub fn code(&self) -> u32 {
        1 | u32::from(self.timed_out) << 1
            | u32::from(self.aborts_work) << 2
            | u32::from(self.is_orderly) << 3
            | u32::from(self.hops) << 8
    }

    /// The inverse of [`code`](Self::code), which is `None` for 0.
    pub fn from_code(code: u32, reason: impl FnOnce() -> String) -> Option<Self> {
        (code != 0).then(|| Self {
            reason: reason(),
            timed_out: code & 2 != 0,
            aborts_work: code & 4 != 0,
            is_orderly: code & 8 != 0,
            hops: (code >> 8) as u8,
            at: SystemTime::now(),
            culprits: Vec::new(),
        })
    }
}
