//! The user's side of a call.
//!
//! `interface` has the trait. Each method gives its buffers to a `handle`, which waits for a collective's
//! turn and then runs a session, or hands `messages` to the mailbox. A started call is one of the `starts`
//! of a `scope`: a `task`, for which the user holds a `work`; `completion` waits for several, and `claim` says
//! what dropping one does. `world` makes a job's first handle. `copy`, `arithmetic`, `snapshot`, `opaque`, `serial` and
//! `refusal` serve the operations that `comm-api` composes out of calls.

mod alloc;
mod arithmetic;
mod claim;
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
#[allow(unsafe_code)]
mod task;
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
