//! One rank's messages on one communicator, as a state machine that never waits.
//!
//! The [parent module](super) gives the states and the invariants. An [`Endpoint`] is a link and a
//! `ledger` of what is in flight. It is only ever used under its mailbox's lock.
//!
//! | data | what it holds |
//! |---|---|
//! | `ledger` | the endpoint's tables, and how a request and its call end |
//! | `call` | the transfers that the user made together, and their outcome |
//! | `request` | one send or receive in flight, and its stage |
//! | `cursor`, `borrowed` | a request's place in its buffer, and its pointer to that buffer |
//! | `unexpected` | a message that no receive has taken |
//! | `pair` | the queues for one peer |
//! | `ballot` | the votes on whether messages between GPUs are queued together |
//! | `frame` | the wire format |
//! | `table` | storage with small ids |
//!
//! | rule or step | what it decides |
//! |---|---|
//! | `flow` | the eager limit, the windows and their credits |
//! | `matching` | which receive gets which message |
//! | `polling` | what one poll does |
//! | `sending`, `receiving` | a message's way out and its way in |
//! | `segments`, `direct`, `to_self` | data that is not copied through frames |
//! | `grouping`, `launch` | which messages between GPUs are queued together, and how |
//! | `returns` | what cancelling or dropping a receive does |
//! | `stalls`, `losses`, `closing` | what a call is waiting for, and whether that can still come |

mod ballot;
#[allow(unsafe_code)]
mod borrowed;
mod call;
mod closing;
mod cursor;
mod direct;
mod flow;
mod frame;
mod grouping;
mod launch;
mod ledger;
mod losses;
mod matching;
mod pair;
mod polling;
#[allow(unsafe_code)]
mod receiving;
mod request;
mod returns;
#[allow(unsafe_code)]
mod segments;
#[allow(unsafe_code)]
mod sending;
mod stalls;
mod table;
#[cfg(test)]
#[allow(unsafe_code)]
mod tests;
mod to_self;
mod unexpected;

pub(crate) use call::Outcome;
pub(super) use call::{CallId, Details, DirectAccess, Finish, Finished, NewCall, Receipt, Started};
pub(super) use frame::Header;
pub(super) use ledger::Endpoint;
pub(crate) use ledger::EndpointSettings;
pub(super) use losses::Departed;
pub(super) use request::CallIndex;
pub(super) use stalls::{Clocks, StalledCall};
