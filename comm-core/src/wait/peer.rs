//! What a backend can say of a peer that holds up a wait.

use std::time::SystemTime;

use crate::base::{Error, ErrorKind};

/// A rank that a wait has timed out on.
#[derive(Clone, Debug)]
pub struct MissingRank {
    /// The rank's number in the communicator.
    pub rank: usize,
    /// What the rank is doing instead, such as `in recv from rank 4`, if that is known.
    pub doing: Option<String>,
}

impl MissingRank {
    /// A missing rank that has [reported](crate::backend::Monitor::report) `activity`. An empty
    /// `activity` means that the rank is not waiting in any call.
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
    /// Whether the rank left because one of its own calls timed out.
    pub timed_out: bool,
    /// Whether the rank left by choice, with nothing wrong.
    pub is_orderly: bool,
    /// Whether the rank aborts its work on a GPU. Its peers' work may then receive stale data.
    pub aborts_work: bool,
    /// The length of the chain of lost peers from this rank to the first fault. It is 0 for the
    /// rank at fault, 1 for a rank that left because it lost that rank, and so on.
    pub hops: u8,
    /// When the rank left or, if that is not known, when the news arrived here.
    pub at: SystemTime,
    /// The killed ranks whose loss made the rank leave, if any are known here. Errors name the
    /// killed ranks instead.
    pub culprits: Vec<(usize, ExitReason)>,
}

impl PartialEq for ExitReason {
    fn eq(&self, other: &Self) -> bool {
        self.reason == other.reason && self.code() == other.code()
    }
}

impl ExitReason {
    /// The reason for a rank that ended without being able to give a reason.
    pub const KILLED: &str = "its process was killed, or crashed";
    /// The reason of a rank whose exit status is not 0.
    pub const FAILED: &str = "it has exited with a failure";

    /// The reason for a rank whose communicator has ended with `error`.
    pub fn of(error: &Error) -> Self {
        let timed_out = error.kind() == ErrorKind::Timeout;
        Self { timed_out, hops: error.hops(), ..Self::new(error.to_string()) }
    }

    /// The reason for a rank that leaves after any fault other than a timeout.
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

    /// The inverse of [`code`](Self::code). Returns `None` if `code` is 0.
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
