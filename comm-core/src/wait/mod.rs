//! All waiting: back-off, the stall warning, the answer to a signal, the deadline and abort.
//!
//! A call has a [`Wait`] (`waiting`), with which it polls something that is `awaited`. The wait
//! follows the rules of `deadline` and `sleep`, and asks its `context` whether the communicator has
//! ended. `blame` builds the wait's errors, from what the backend knows of each `peer`.

mod awaited;
mod blame;
mod context;
mod deadline;
mod peer;
mod sleep;
mod waiting;

pub use awaited::{Awaited, Pace, Progress};
pub(crate) use blame::locate;
pub use blame::{peer_lost, retain_fewest_hops};
pub(crate) use context::{WaitContext, wake};
pub(crate) use deadline::{Alarm, LISTEN_AFTER, StallClock, counts_as_lost, tenths};
pub use deadline::{LONGEST_GAP, SHARED_DEADLINE};
pub use peer::{ExitReason, MissingRank};
pub(crate) use sleep::LONGEST_SLEEP;
pub use sleep::sleep_until;
pub use waiting::Wait;
