//! Data and tensor parallelism for [candle](candle_core), on NCCL, MPI or shared memory.
//!
//! | for | use |
//! |---|---|
//! | collectives and messages on candle's tensors, with their gradients | [`Comm`] |
//! | a copy of the model on each rank | [`DataParallel`] |
//! | a model that is split among the ranks | [`layers`], read from a [`Checkpoint`] |
//! | the norm of gradients that are split | [`clip_grad_norm`] |
//!
//! ```
#![doc = include_str!("../examples/data_parallel.rs")]
//! ```

// `storage` lends candle's memory to `comm-api`, and `backward` joins a result to candle's graph. The rest is
// built on those two.

mod backward;
mod checkpoint;
mod collectives;
mod comm;
#[cfg(feature = "cuda")]
#[allow(unsafe_code)]
mod cuda;
mod data_parallel;
mod error;
pub mod layers;
mod megatron;
mod messages;
mod norm;
mod pending;
mod storage;

pub use checkpoint::Checkpoint;
pub use comm::{Comm, init};
pub use comm_api::{self, ReduceOp};
pub use data_parallel::{Buckets, DataParallel};
pub use error::cause;
pub use norm::{Shard, clip_grad_norm, grad_norm};
pub use pending::Pending;
