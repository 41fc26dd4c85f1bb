//! The state that lasts longer than one call.
//!
//! All clones of a communicator share one `Shared` (in `shared`), which these modules serve:
//!
//! - `queue` runs the collectives one at a time, in call order. A call's *turn* is the time for
//!   which it has the communicator to itself.
//! - `turn` has the state that only the running call may use, such as the backend.
//! - `worker` is the thread that runs the nonblocking collectives.
//! - `recording` puts calls in the flight recorder.
//! - `messaging` connects the communicator to its mailbox, which handles point-to-point messages.
//!
//! All communicators of a rank share one `Member` (in `member`). It ends them when the rank leaves
//! the job, and tells the peers which calls the rank is stalled in (`stalls`).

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
