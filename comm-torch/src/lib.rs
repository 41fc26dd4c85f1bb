//! `comm_torch._native`: `comm-api` for the Python package, which holds all that knows of torch.
//!
//! A `group` runs the `collective`s and messages that Python describes, on the `memory` of its tensors. A
//! started one is a `work`. Ranks meet through torch's `store`.

mod collective;
mod error;
mod group;
#[allow(unsafe_code)]
mod memory;
mod store;
mod work;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::group::Group;
    #[pymodule_export]
    use crate::work::{Completions, Work};
}
