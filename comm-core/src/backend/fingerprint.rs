//! What the ranks compare in a call's agreement round.

use crate::base::{hash_bytes, mix};

/// A digest of all that the ranks of one call must agree on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fingerprint {
    /// Everything but the shape.
    pub call: u64,
    /// The shape, or 0 for a buffer that has none and so matches any.
    pub shape: u32,
}

/// A way of running a call that works only if every rank chooses it. A rank mixes the mark into its
/// fingerprint, so that the agreement round finds any rank that chose differently. All marks are in
/// this one enum, so that each changes a fingerprint in a different way.
#[derive(Clone, Copy, Debug)]
pub enum Mark {
    /// The ranks read and write each other's buffers, in shared memory.
    Direct,
    /// The backend queues the call on the GPU.
    Queued,
    /// The call is queued on a stream that is capturing a graph.
    Captured,
    /// The call is staged through host memory, and is too long for one window.
    InWindows,
}

impl Fingerprint {
    /// Returns this fingerprint with `mark` mixed in. The result agrees only with fingerprints that
    /// have the same mark.
    #[inline]
    pub fn marked(self, mark: Mark) -> Self {
        Self { call: mix(self.call, mark as u64), ..self }
    }

    /// The fingerprint of an internal call with this purpose and length.
    pub fn internal(purpose: &str, len: usize) -> Self {
        Self { call: mix(hash_bytes(purpose.as_bytes()), len as u64), shape: 0 }
    }

    /// The bytes that are sent to peers: `call`, then `shape`, little-endian.
    pub fn to_bytes(self) -> [u8; 12] {
        let low = self.call as u32;
        let high = (self.call >> 32) as u32;
        bytemuck::cast([low, high, self.shape].map(u32::to_le))
    }

    /// The inverse of [`to_bytes`](Self::to_bytes).
    pub fn from_bytes(bytes: [u8; 12]) -> Self {
        let [low, high, shape] = bytemuck::cast::<_, [u32; 3]>(bytes).map(u32::from_le);
        Self { call: u64::from(high) << 32 | u64::from(low), shape }
    }

    /// Combines two fingerprints, or returns `None` if they disagree. If only one of them has a
    /// shape, the result has that shape.
    #[inline]
    pub fn merge(self, other: Self) -> Option<Self> {
        let shapes_fit = self.shape == other.shape || self.shape == 0 || other.shape == 0;
        if self.call != other.call || !shapes_fit {
            return None;
        }
        // Either the two shapes are equal, or one of them is 0. In both cases, OR gives the shape
        // to keep.
        Some(Self { call: self.call, shape: self.shape | other.shape })
    }
}
