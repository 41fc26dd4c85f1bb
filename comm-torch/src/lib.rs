//! `comm_torch._native`, which exposes `comm-api` to the Python package. All code that knows about
//! torch is in that package.
//!
//! Python turns each torch call into a `plan`: a list of the library's collectives, on the `memory`
//! of the tensors. A `group` runs plans and messages. A call that has been started is a `work`, and
//! `completions` tells Python's threads when such a call ends. Ranks meet through torch's `store`.

mod completions;
mod error;
mod group;
#[allow(unsafe_code)]
mod memory;
mod plan;
mod store;
mod work;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::completions::Completions;
    #[pymodule_export]
    use crate::group::Group;
    #[pymodule_export]
    use crate::memory::Allocation;
    #[pymodule_export]
    use crate::plan::Plan;
    #[pymodule_export]
    use crate::work::Work;
}
