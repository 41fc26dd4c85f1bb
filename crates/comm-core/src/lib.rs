//! The layer that every backend shares.
