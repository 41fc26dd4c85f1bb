//! Memory that the processes of one Linux machine share.
//!
//! - `arena` is one sparse memory file, `pages` maps a piece of it, and `ranges` hands pieces to
//!   groups.
//! - `join` passes the file to the other processes, and `liveness` tells which of them still run.
//! - `process` is what a rank holds if it is a process. Its `heap` serves `alloc` from the file,
//!   with the free ranges in `vacancies` and the live ones in `exports`.
//! - `remains` frees the rest of the file while a tensor keeps it open after its world has ended.
//! - `machine` and `cgroup` find out where this process runs, and `futex` puts a thread to sleep.

mod arena;
mod cgroup;
#[allow(unsafe_code)]
mod exports;
pub(crate) mod futex;
mod heap;
mod join;
#[allow(unsafe_code)]
mod liveness;
mod machine;
#[allow(unsafe_code)]
mod pages;
mod process;
mod ranges;
mod remains;
mod vacancies;

pub(crate) use arena::Arena;
pub(crate) use cgroup::own_quota;
pub use join::ExitNotice;
pub(crate) use join::{Beacon, join};
pub(crate) use machine::{allowed_cpus, whereabouts};
pub(crate) use pages::Pages;
pub(crate) use process::Process;
pub(crate) use rustix::param::page_size;
