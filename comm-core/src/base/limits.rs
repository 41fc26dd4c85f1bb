//! The bounds that arguments, and headers from peers, are checked against.

/// The most dimensions that a shape may have.
pub const MAX_DIMS: usize = 64;

/// The longest label, in bytes.
pub const MAX_LABEL_BYTES: usize = 1024;

/// The largest tensor that a rank allocates for a size sent by a peer: 1 TiB.
pub const MAX_NEGOTIATED_BYTES: usize = 1 << 40;

/// The longest encoded dtype and shape, which opens every point-to-point message.
pub const MAX_ENVELOPE_BYTES: usize = 16 + 8 * MAX_DIMS;

/// The longest head of a message's frame, which is one word and then an envelope.
pub const MAX_HEAD_BYTES: usize = 8 + MAX_ENVELOPE_BYTES;

/// The longest piece of a point-to-point message that a backend may ask for at once.
pub const MAX_SEGMENT_BYTES: usize = 4 << 20;
