//! The layer that every backend shares. Internal: programs depend on `comm-api`.
//!
//! A call flows one way:
//!
//! 1. [`Communicator`] lends its [`Buffer`]s to a [`Handle`], which takes a ticket in the `queue`.
//! 2. In its turn, a `session` checks the arguments, describes them as a [`Call`] and records it.
//! 3. A [`Backend`] has the ranks agree on the call and moves the bytes. It does arithmetic with a
//!    [`Folder`], and waits only through [`Wait`].
//!
//! `unsafe` is confined to `buffer::{bytes, view}`, `cuda`, `stream`, `kernel`, `record::clock` and `exit`.

#![deny(unsafe_code)]

mod backend;
mod blame;
mod buffer;
mod call;
mod communicator;
#[cfg(feature = "cuda")]
#[allow(unsafe_code)]
pub mod cuda;
mod description;
mod device;
mod dtype;
mod envelope;
mod error;
#[allow(unsafe_code)]
mod exit;
mod fingerprint;
mod handle;
mod hash;
#[allow(unsafe_code)]
mod kernel;
pub mod limits;
mod member;
mod message;
mod queue;
mod ranks;
mod record;
mod reduce_op;
mod refusal;
mod scratch;
mod session;
mod settings;
mod signature;
#[allow(unsafe_code)]
mod stream;
mod sync;
mod wait;
mod warning;
mod work;
mod worker;

pub use backend::{Backend, BackendKind, Monitor, Verdict, gather_records, swap_records};
pub use blame::{Absent, Farewell};
pub use buffer::{Buffer, BufferMut, Snapshot, Tensor, View, ViewMut};
pub use buffer::{Contents, Run, add_at, copy_runs};
pub use call::{Buffers, Call, Parts, Pattern, boundaries};
pub use communicator::{AnyCommunicator, Communicator, Sealed};
pub use description::peer_text;
pub use device::Device;
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use exit::at_exit;
pub use fingerprint::Fingerprint;
pub use handle::Handle;
pub use hash::{hash_bytes, mix, nonce};
pub use kernel::{Folder, Isa, Operand, Reduction};
pub use member::Member;
pub use message::{Incoming, Outgoing, Transfer};
pub use ranks::{RankList, contrast, group_ranks};
pub use record::{Metric, Metrics};
pub use reduce_op::ReduceOp;
pub use scratch::Scratch;
pub use settings::{Settings, env_switch, env_var};
pub use stream::Stream;
pub use sync::lock;
pub use wait::{Awaited, Pace, Progress, Wait, sleep_until};
pub use warning::warn;
pub use work::Work;
