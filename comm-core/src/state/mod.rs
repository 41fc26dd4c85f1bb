//! What outlasts a call.
//!
//! A communicator's clones have one `shared` state. Its `queue` gives calls their `turn`s, and its
//! `worker` runs the started ones. A rank's communicators have one `member`, which ends them all when
//! the rank leaves, tells peers of its `stalls`, and warns of `unobserved` failures.

mod member;
mod queue;
mod shared;
mod stalls;
mod turn;
mod unobserved;
mod worker;

pub use member::Member;
pub(crate) use queue::Ticket;
pub(crate) use shared::{Options, Shared};
pub(crate) use turn::State;
pub(crate) use unobserved::Unobserved;
pub(crate) use worker::StartedCall;
