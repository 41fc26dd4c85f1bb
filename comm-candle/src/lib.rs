//! Data, tensor and pipeline parallelism for [candle](candle_core), on NCCL, MPI or shared memory.
//!
//! | for | use |
//! |---|---|
//! | collectives and messages on candle's tensors, with their gradients | [`Comm`] |
//! | a copy of the model on each rank | [`DataParallel`] |
//! | the same, with the optimizer's state split among the ranks | [`ShardedAdamW`] |
//! | saving a run, and resuming it on any number of ranks | [`Checkpoints`] |
//! | sharing out the examples | [`Sampler`] |
//! | consecutive layers on consecutive ranks | [`Pipeline`] |
//! | a model that is split among the ranks | [`layers`], read from a [`Checkpoint`] |
//! | the norm of gradients that are split | [`clip_grad_norm`] |
//!
//! ```
#![doc = include_str!("../examples/data_parallel.rs")]
//! ```

// `storage` lends candle's memory to `comm-api`, and `backward` joins a result to candle's graph.
// The rest is built on those two.

mod adamw;
mod backward;
mod checkpoint;
mod checkpoints;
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
mod pairing;
mod pending;
mod pipeline;
mod sampler;
mod storage;
mod tensor_file;
mod variables;

pub use adamw::ShardedAdamW;
pub use checkpoint::Checkpoint;
pub use checkpoints::Checkpoints;
pub use comm::{Comm, init};
pub use comm_api::{self, ReduceOp};
pub use data_parallel::{Buckets, DataParallel};
pub use error::cause;
pub use norm::{Shard, clip_grad_norm, grad_norm};
pub use pending::Pending;
pub use pipeline::{Pass, Pipeline};
pub use sampler::{Batch, Position, Sampler};

/// Compiles the manual's code.
#[cfg(doctest)]
#[doc = include_str!("../../docs/candle.md")]
struct Manual;
