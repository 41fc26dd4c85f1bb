//! A GPU simulator: one shared library that is loaded under the names `libcuda.so` and
//! `libnccl.so.2`, so that the NCCL backend runs unmodified, across processes, with no GPU.
//!
//! It shares no code with the product but the source of its kernels, and it forgives nothing.
//! Where hardware would corrupt data or
//! hang only now and then, it prints `gpu-sim: ...` and ends the process with status 86.
//!
//! - `driver`: memory that the host cannot read, streams that run late on threads of their own,
//!   and a check that conflicting accesses are ordered, which needs no luck with timing. Also graph
//!   capture, memory pools and the library's kernels.
//! - `nccl`: communicators over Unix sockets, with deferred groups, non-blocking mode, lazy
//!   connections, kernels that run one at a time and go on after an abort, and NCCL's rounding.
//! - `control`: settings, call counts and injected faults.

#![allow(non_snake_case, reason = "the exports have NVIDIA's names")]

mod control;
mod driver;
mod nccl;
