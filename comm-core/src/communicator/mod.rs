//! The user's side of a call.
//!
//! `interface` has the trait. Each method gives its buffers to a `handle`, which waits for the call's
//! turn in the `queue` and then runs a session. A started call is a `work` that the `worker` runs. A
//! `member` is what one rank's communicators share. `copy`, `snapshot` and `refusal` serve the
//! operations that `comm-api` composes out of calls.

mod copy;
pub(crate) mod handle;
mod interface;
mod member;
mod queue;
mod refusal;
mod snapshot;
mod work;
mod worker;

pub use copy::{Contents, Run, add_at, copy_runs};
pub use handle::Handle;
pub use interface::{AnyCommunicator, Communicator, Sealed};
pub use member::Member;
pub use snapshot::Snapshot;
pub use work::Work;
