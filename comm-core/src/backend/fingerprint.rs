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

/// A way to run a call that works only if every rank takes it. All are listed here, so that no two of them
/// change a fingerprint alike.
#[derive(Clone, Copy, Debug)]
pub enum Mark {
    /// The ranks read and write each other's buffers, in shared memory.
    Direct,
    /// The backend queues the call on the GPU.
    Queued,
    /// It is queued on a stream that is capturing a graph.
    Captured,
    /// It is staged through host memory, and is too long for one window.
    InWindows,
}

impl Fingerprint {
    /// A fingerprint that agrees only with those that have the same `mark`.
    #[inline]
    pub fn marked(self, mark: Mark) -> Self {
        Self { call: mix(self.call, mark as u64), ..self }
    }

    /// The fingerprint of an internal call with this purpose and length.
    pub fn internal(purpose: &str, len: usize) -> Self {
        Self { call: mix(hash_bytes(purpose.as_bytes()), len as u64), shape: 0 }
    }

    /// Its form on a wire: `call`, then `shape`, little-endian.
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
        // The shapes are equal or one is 0, so this keeps the one that is not 0.
        Some(Self { call: self.call, shape: self.shape | other.shape })
    }
}
