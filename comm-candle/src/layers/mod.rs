//! Layers whose weights are split among the ranks, as in Megatron.
//!
//! Every rank must make each layer, and the ranks then check that their parts cover it. A layer's
//! `load` reads this rank's part from a [`Checkpoint`](crate::Checkpoint), and labels the layer's
//! calls with its name. Its `new` takes the part as tensors, which must come from `Var`s if the
//! layer is to be trained.
//!
//! ```
//! use candle_core::{Module, Result, Tensor};
//! use comm_candle::layers::{ColumnParallelLinear, RowParallelLinear};
//! use comm_candle::{Checkpoint, Comm};
//!
//! fn mlp(comm: &Comm, checkpoint: &Checkpoint, hidden: usize, x: &Tensor) -> Result<Tensor> {
//!     let up = ColumnParallelLinear::load(comm, checkpoint, "mlp.up", comm.share(hidden))?;
//!     let down = RowParallelLinear::load(comm, checkpoint, "mlp.down", comm.share(hidden))?;
//!     down.forward(&up.forward(x)?.silu()?) // one all-reduce
//! }
//! ```

mod embedding;
mod heads;
mod linear;
mod partition;

pub use embedding::VocabParallelEmbedding;
pub use heads::Heads;
pub use linear::{ColumnParallelLinear, RowParallelLinear};
