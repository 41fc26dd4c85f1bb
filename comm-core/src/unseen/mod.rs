//! What becomes of a started call's error if the program never takes it.
//!
//! The error is kept as a `failed_call`. If its `Work` is dropped, `unobserved` warns of it. A send
//! or a collective that has failed is also one of the `failures` that make the job fail, for as
//! long as the program does not know.

mod failed_call;
mod failures;
mod unobserved;

pub(crate) use failed_call::{Ended, FailedCall, Stakes, already_taken};
pub(crate) use failures::{Unseen, Witness};
