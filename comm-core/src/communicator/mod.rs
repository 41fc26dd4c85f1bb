//! The user's side of a call.
//!
//! `interface` has the `Communicator` trait. Each method gives its buffers to a `handle`. The
//! handle runs a collective as a session when its turn comes, and passes `messages` to the mailbox.
//!
//! `starts` has the `start_*` methods, which belong to a `scope`. Each nonblocking call has a task:
//! a `collective_task`, or a `MessageTask` from `crate::message`. The user holds a `work` for the
//! call, and the work's `claim` decides what dropping it does. `completion` waits for several
//! works.
//!
//! `world` makes a job's first handle, and `alloc` its fastest buffers. The other files serve the
//! operations that `comm-api` composes out of calls.

mod alloc;
mod arithmetic;
mod claim;
#[allow(unsafe_code)]
mod collective_task;
mod completion;
mod copy;
mod handle;
mod interface;
#[allow(unsafe_code)]
mod messages;
mod opaque;
mod refusal;
#[allow(unsafe_code)]
mod scope;
mod serial;
mod snapshot;
mod starts;
mod work;
mod world;

pub use arithmetic::{add_into, convert_range};
pub use completion::{test_all, test_any, test_some, wait_all, wait_any, wait_some};
pub use copy::{CopyRange, copy_ranges};
pub use handle::Handle;
pub use interface::{AnyCommunicator, Communicator, Sealed};
pub use messages::MessageInfo;
pub use opaque::{Opaque, recv_opaque, send_opaque};
pub use refusal::refuse;
pub use scope::Scope;
pub use serial::next_serial;
pub use snapshot::Snapshot;
pub use work::Work;
