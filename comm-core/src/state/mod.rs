//! What outlasts a call.
//!
//! A communicator's clones have one `shared` state. Its `queue` gives collectives their `turn`s,
//! and its `worker` runs the started ones. `recording` puts its calls in the flight recorder, and
//! `messaging` is what it does for its messages.
//!
//! A rank's communicators have one `member`, which ends them all when the rank leaves, and tells
//! the peers of the rank's `stalls`.

mod member;
mod messaging;
mod queue;
mod recording;
mod shared;
mod stalls;
mod turn;
mod worker;

pub use member::Member;
pub(crate) use queue::Ticket;
pub(crate) use shared::Shared;
pub(crate) use turn::TurnState;
pub(crate) use worker::StartedCollective;
