//! Building blocks for distributed training, free of any framework.
//!
//! | for | use |
//! |---|---|
//! | data, pipeline and tensor groups | [`Mesh`] |
//! | averaging gradients during the backward pass, as torch's DDP does | [`GradientBuckets`] |
//! | ranks that run out of data at different steps | [`Join`] |
//! | contrastive losses and batch statistics | [`SyncGather`] |
//! | parameters and optimizer state that are split among ranks, as in ZeRO | [`ShardedParameters`] |
//!
//! They take any [`Buffer`](crate::Buffer), on the host or a device. As with a collective, a rank
//! whose arguments are wrong still takes part, so its peers fail at once and the communicator stays
//! usable. They are built on the public API alone: see [`compose`](crate::compose) to write
//! another.

mod bucket;
mod buckets;
mod gather;
mod join;
mod mesh;
mod packing;
mod sharded;

use std::ops::Range;

pub use buckets::GradientBuckets;
pub use gather::SyncGather;
pub use join::{Join, Step};
pub use mesh::{Axis, Mesh};
pub use packing::Parameter;
pub use sharded::ShardedParameters;

use crate::compose::BufferInfo;
use crate::{AnyCommunicator, Communicator, Error, ErrorKind, Result, Tensor};

/// Divides `total` things evenly among the ranks, and returns each rank's range, in rank order. If
/// there is a remainder, the first ranks get one more each. This does not communicate.
///
/// ```
/// comm_api::launch(3, |comm| Ok(assert_eq!(comm_api::parallel::shares(&comm, 8), [0..3, 3..6, 6..8])))?;
/// # comm_api::Result::Ok(())
/// ```
pub fn shares(comm: &impl Communicator, total: usize) -> Vec<Range<usize>> {
    (0..comm.size()).map(|rank| even_part(total, comm.size(), rank)).collect()
}

/// Allocates a flat tensor with the dtype and device of `like`. If that device is `comm`'s own, the
/// tensor is in the kind of memory that `comm` moves fastest.
fn allocate(comm: &AnyCommunicator, like: &BufferInfo, count: usize) -> Result<Tensor> {
    if like.device() == comm.device() {
        comm.alloc(like.dtype(), &[count])
    } else {
        like.allocate(&[count])
    }
}

fn invalid(cause: String) -> Error {
    Error::new(ErrorKind::InvalidArgument, cause)
}

/// Cuts `total` things into `parts` ranges, and returns the range at `index`. If there is a
/// remainder, the first ranges get one more each.
fn even_part(total: usize, parts: usize, index: usize) -> Range<usize> {
    let base_len = total / parts;
    let longer_parts = total % parts;
    let start = |index: usize| index * base_len + index.min(longer_parts);
    start(index)..start(index + 1)
}
