//! A nonblocking call's error, until the program takes it or drops it.

use std::sync::Arc;

use super::failures::{Failure, Unseen, Witness};
use super::unobserved::Unobserved;
use crate::base::Error;
use crate::process::warn;

/// How a nonblocking call has ended: with its buffers, or with an error and any buffers that it has
/// to give back.
pub(crate) type Ended<B> = std::result::Result<B, (Error, Option<B>)>;

pub(crate) fn already_taken() -> Error {
    Error::invalid("this work's result was already taken")
}

/// What happens if the program never comes to know of an error.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stakes {
    /// Peers may lack data because of the error, so the exit status becomes 1.
    FailsTheJob,
    OnlyWarns,
}

/// The error of a nonblocking call. It ends in `into_seen` if the program takes the error, and in
/// `discard` if the program never will.
pub(crate) struct FailedCall(Box<Inner>);

struct Inner {
    error: Error,
    /// Set if the error fails the job.
    failure: Option<Arc<Failure>>,
    /// `witness` and `unobserved` are `None` in a forked child, which has no part in the job.
    witness: Option<Arc<Witness>>,
    unobserved: Option<Arc<Unobserved>>,
}

impl FailedCall {
    /// `witness` belongs to the call's communicator, and `unseen` to the call's rank.
    #[cold]
    pub fn new(error: Error, stakes: Stakes, witness: &Arc<Witness>, unseen: &Unseen) -> Self {
        let failure = match stakes {
            Stakes::FailsTheJob => Some(unseen.add(witness.clone(), error.clone())),
            Stakes::OnlyWarns => None,
        };
        let unobserved = Some(unseen.unobserved.clone());
        Self(Box::new(Inner { error, failure, witness: Some(witness.clone()), unobserved }))
    }

    /// For a call that was made in a forked child.
    #[cold]
    pub fn outside_the_job(error: Error) -> Self {
        Self(Box::new(Inner { error, failure: None, witness: None, unobserved: None }))
    }

    pub fn error(&self) -> &Error {
        &self.0.error
    }

    /// Marks the error as seen, and returns it for the caller to give to the program.
    pub fn into_seen(self) -> Error {
        let Inner { error, failure, witness, .. } = *self.0;
        if let Some(failure) = failure {
            failure.note_taken();
        }
        if let Some(witness) = witness {
            witness.note_seen(&error);
        }
        error
    }

    /// Schedules a warning about the error, since the program will never take it.
    pub fn discard(self) {
        let Inner { error, unobserved, .. } = *self.0;
        match unobserved {
            Some(unobserved) => unobserved.add(error),
            // A forked child has no exit hook that would give a delayed warning, so warn now.
            None => warn(&Unobserved::describe(&error)),
        }
    }
}
