//! Sends and receives, over any backend's [`Link`](crate::backend::Link).
//!
//! `communicator/messages.rs` checks and records a call, and everything else happens here. Each
//! communicator has one `mailbox`, which is an `endpoint` under a lock. The endpoint is a state
//! machine that never waits. A thread that waits for a message polls the endpoint, and so moves all
//! of the communicator's messages. When no thread is waiting, the rank's `progress` thread polls.
//!
//! # The protocol
//!
//! A short message is *eager*: its data follows its header at once. A long or synchronous one is a
//! *rendezvous*: its header goes alone, as an offer, and its data goes when a receive has matched
//! and sent a clear-to-send. `endpoint/flow.rs` sets the eager limit, and the windows that bound
//! what a receiver holds.
//!
//! # The states
//!
//! A *call* is the sends and receives that the user makes together. Each of them that cannot end at
//! once becomes a *request*, which passes through these stages (`endpoint/request.rs`):
//!
//! ```text
//! send ──┬─ eager, and the link takes all of it ──────────────────────────▶ no request
//!        └▶ Queued ─┬─ eager ──────────────────────────────▶ Moving ──────▶ Done
//!                   └▶ Offered ── clear-to-send ───────────▶ Moving ──────▶ Done
//!
//! recv ──┬─ blocking, and the next frame is all of its message ───────────▶ no request
//!        ├▶ Posted ─┬─ an eager message comes ─────────────▶ Moving ──────▶ Done
//!        │          ├─ it is cancelled or dropped ────────────────────────▶ Done
//!        │          ▼  an offer comes
//!        └───────▶ Matched ─┬─ the data is here, and is copied ───────────▶ Done
//!                           └─ it sends a clear-to-send ───▶ Moving ──────▶ Done
//! ```
//!
//! If a message does not fit its receive, the receive is `Refused`, and the message stays first in
//! line for the next receive. A message between GPUs passes through `Voting` or `Proposed`, and
//! then `Launching`, in place of `Moving`.
//!
//! # The invariants
//!
//! 1. Headers leave in the order of the calls, and match in MPI's order (`endpoint/matching.rs`).
//! 2. A rank can always read the next frame from a peer, since the peer sends no more than its
//!    window. So a message that waits for its receive holds up no other.
//! 3. A request uses its buffer only until it is `Done`, and a call ends only when all its requests
//!    are. Whoever lent the buffers keeps them until then: the thread of a blocking call, or the
//!    `task` of a nonblocking one.
//! 4. A send ends only when its data will arrive even if this rank makes no further call.
//! 5. No message is lost while the communicator works. A receive that fails, or is cancelled or
//!    dropped, leaves its message for the next one (`endpoint/returns.rs`).
//! 6. An error from the endpoint ends the communicator, and with it every request.
//! 7. The user's code, such as a waker or a subscriber, never runs under the mailbox's lock.
//!
//! # The way of a call
//!
//! Every call posts its sends (`endpoint/sending.rs`) and then its receives
//! (`endpoint/receiving.rs`). If all of them end at once, that is all. Otherwise:
//!
//! - A `blocking` call polls until it has ended. Its own wait keeps its deadline.
//! - A call that is `start`ed returns a `task`. The thread whose poll ends the call hands it to
//!   that task. A thread that wants the result `drive`s the mailbox, and `supervision` keeps the
//!   deadline.
//!
//! `transfer` has the arguments of a call, and `on_gpu` prepares one that has buffers on a GPU.
//! `probe` looks at messages without taking them, and `unreceived` counts those left at the end.

#[allow(unsafe_code)]
mod blocking;
mod drive;
mod endpoint;
mod mailbox;
mod on_gpu;
mod probe;
mod progress;
#[allow(unsafe_code)]
mod start;
mod supervision;
#[allow(unsafe_code)]
mod task;
mod transfer;
mod unreceived;

pub(crate) use blocking::BlockingCall;
pub(crate) use drive::{Drive, Wakeup};
pub(crate) use endpoint::{EndpointSettings, Outcome};
pub(crate) use mailbox::{Mailbox, MessageContext, Messenger, Urgency};
pub(crate) use progress::{ProgressThread, finish_started_calls};
pub(crate) use start::Starting;
pub(crate) use task::{Destination, MessageTask, ResultForm};
pub(crate) use transfer::{Lent, LentList, volume};
pub use transfer::{OpaqueByte, Transfer};
pub(crate) use unreceived::Unreceived;
