//! A shared library with its own copy of `comm-api`, as a Python extension has.

use comm_api::prelude::*;

/// Joins the job and returns its size, or 0 after an error.
#[unsafe(no_mangle)]
pub extern "C" fn count_ranks() -> u32 {
    let mut count = 1;
    let counted = comm_api::init().and_then(|world| world.all_reduce(&mut count, ReduceOp::Sum));
    counted.inspect_err(|error| eprintln!("{error}")).map_or(0, |()| count)
}
