//! Point-to-point messages: the same matching and flow control over every backend's
//! [`Link`](crate::backend::Link).
//!
//! A short message is eager: its data follows its header at once. A long one is a rendezvous: the header
//! goes alone, and the data once a receive has matched and sent a clear-to-send. A sender has a window of
//! headers and of eager bytes for each peer, which the receiver refills as receives take them. So a rank
//! can always read on past a message that waits, and holds no more than the windows.
//!
//! An `endpoint` is one rank's state for one communicator, and never waits. It is given a `call` of
//! `transfer`s, keeps a `request` for each and a `pair` for each peer, and moves `frame`s in `outbound`
//! and `inbound`, by the rules of `matching`. `segments` and `direct` are the routes with no copy,
//! `own` is that from a rank to itself, and `immediate` that of a lone blocking call. `stall` says what a
//! call is waiting for, and `returns` gives back the messages of a receive whose handle is dropped. Requests
//! point into their callers' buffers, through `borrowed`.

#[allow(unsafe_code)]
mod borrowed;
mod call;
mod direct;
#[allow(unsafe_code)]
mod endpoint;
mod frame;
mod immediate;
mod inbound;
mod matching;
mod outbound;
mod own;
mod pair;
mod request;
mod returns;
#[allow(unsafe_code)]
mod segments;
mod stall;
#[cfg(test)]
#[allow(unsafe_code)]
mod tests;
mod transfer;

pub(crate) use borrowed::Owned;
pub(crate) use call::{Call, CallId, Finish, Outcome};
pub(crate) use endpoint::Endpoint;
pub(crate) use frame::Header;
pub(crate) use immediate::HeadStart;
pub(crate) use returns::Receipt;
pub(crate) use stall::{Departed, Stalled};
pub(crate) use transfer::{Lent, handoff, volume};
pub use transfer::{OpaqueByte, Transfer};
