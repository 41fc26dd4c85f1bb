//! The user's side of a call.
//!
//! `interface` has the trait. Each method gives its buffers to a `handle`, which waits for the call's
//! turn and then runs a session; a started call is a `work` that does so in the background. `world`
//! makes a job's first handle. `copy`, `snapshot` and `refusal` serve the operations that `comm-api`
//! composes out of calls.

mod copy;
mod handle;
mod interface;
#[allow(unsafe_code)]
mod messages;
mod refusal;
#[allow(unsafe_code)]
mod scope;
mod snapshot;
mod starts;
#[allow(unsafe_code)]
mod task;
mod work;
mod world;

pub use copy::{CopyRange, add_into, copy_ranges};
pub use handle::Handle;
pub use interface::{AnyCommunicator, Communicator, Sealed};
pub use messages::MessageInfo;
pub use refusal::refuse;
pub use scope::Scope;
pub use snapshot::Snapshot;
pub use work::{Work, wait_any};
