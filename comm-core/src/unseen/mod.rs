//! What becomes of a nonblocking call's error if the program never takes it.
//!
//! The error is kept as a `failed_call`. If the call's `Work` is dropped, `unobserved` warns of the
//! error. A failed send or collective is also added to `failures`, and makes the job fail unless
//! the program learns of it.

mod failed_call;
mod failures;
mod unobserved;

pub(crate) use failed_call::{Ended, FailedCall, Stakes, already_taken};
pub(crate) use failures::{Unseen, Witness};
