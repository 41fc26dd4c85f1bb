//! What outlasts a call.
//!
//! A communicator's clones have one `shared` state. Its `queue` gives collectives their `turn`s, and
//! its `worker` runs the started ones. Its `mailbox` has the messages, `blocking` and `started`.
//! A rank's communicators have one `member`, which ends them all when
//! the rank leaves, has the `progress` thread, tells peers of its `stalls`, and warns of `unobserved`
//! failures and `unreceived` messages. A failure that stays `unseen` fails the job.

#[allow(unsafe_code)]
mod blocking;
mod mailbox;
mod member;
mod progress;
mod queue;
mod shared;
mod stalls;
mod started;
mod turn;
mod unobserved;
mod unreceived;
mod unseen;
mod worker;

pub(crate) use blocking::nothing_from_self;
pub use member::Member;
pub(crate) use progress::Urgency;
pub(crate) use queue::Ticket;
pub(crate) use shared::Shared;
pub(crate) use turn::State;
pub(crate) use unobserved::Unobserved;
pub(crate) use unseen::{Failure, Witness};
pub(crate) use worker::StartedCall;
