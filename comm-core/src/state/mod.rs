//! The state that lasts longer than one call.
//!
//! The clones of a communicator have one `shared` state. Its `queue` gives each collective a
//! `turn`, and its `worker` thread runs the nonblocking collectives. `recording` puts calls in the
//! flight recorder, and `messaging` connects the communicator to its mailbox.
//!
//! All the communicators of a rank have one `member`. The member ends them when the rank leaves,
//! and tells the peers about the rank's `stalls`.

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
