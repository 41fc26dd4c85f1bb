//! A backend of your own: for a mock, a test, or a network that the library does not know.
//!
//! Implement [`Transport`], which has two methods, and give one end of it to
//! [`connect_over`](crate::connect_over) on each rank. The library adds the collectives, the
//! checks, the deadlines and the errors that name a lost rank.

pub use comm_engine::{Event, MAX_PACKET_BYTES, Transport};
