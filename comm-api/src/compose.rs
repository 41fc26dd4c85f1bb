//! What it takes to build an operation out of collectives, for any buffer on any device.
//!
//! [`parallel`](crate::parallel) is built from these items and the rest of the public API. An
//! adapter for a framework can be built in the same way.
//!
//! ```
//! use comm_api::compose::{BufferInfo, refuse};
//! use comm_api::{Error, ErrorKind, Result, prelude::*};
//!
//! /// Stacks every rank's matrix.
//! fn stack(comm: &impl Communicator, matrix: &impl Buffer) -> Result<Tensor> {
//!     let room = BufferInfo::of(matrix).and_then(|info| match *info.shape() {
//!         [rows, columns] => info.allocate(&[comm.size(), rows, columns]),
//!         _ => Err(Error::new(ErrorKind::InvalidArgument, format!("{info} is no matrix"))),
//!     });
//!     // With a plain `?`, the other ranks would wait for this one.
//!     let mut all = room.map_err(|error| refuse(comm, "stack", error))?;
//!     comm.all_gather_base(&mut all, matrix)?;
//!     Ok(all)
//! }
//!
//! comm_api::launch(2, |comm| {
//!     let own = Tensor::from_vec(vec![comm.rank() as u8; 2], &[1, 2])?;
//!     assert_eq!(stack(&comm, &own)?.as_slice::<u8>()?, [0, 0, 1, 1]);
//!     Result::Ok(())
//! })?;
//! # Result::Ok(())
//! ```

pub use comm_core::BufferInfo;
pub use comm_core::communicator::{
    CopyRange, add_into, convert_range, copy_ranges, next_serial, refuse,
};
