//! The stages through which a rank leaves its world. `ending` moves a rank through them.

use std::time::{Duration, Instant};

/// How far a rank has got in leaving its world.
pub enum Stage {
    Running,
    /// The last packets on the fabric have been sent, and the rank waits for them to arrive.
    Delivering(Farewell),
    /// The rank has told its contacts on the transport that it has ended, and waits for the
    /// transport to flush.
    Announcing(Farewell),
    Closed,
}

/// The packet that says that this rank has ended, and the time limit for delivering it.
#[derive(Clone)]
pub struct Farewell {
    pub packet: Vec<u8>,
    /// When the current stage began.
    pub since: Instant,
    /// How long each stage may wait for a peer that does not answer. `None` means no limit.
    pub limit: Option<Duration>,
}
