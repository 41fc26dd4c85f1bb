//! The conformance suite, and what the workspace's multi-process tests share.
//!
//! - [`job`] starts a program under a launcher, with a time limit.

pub mod job;
