//! NCCL: its result codes, and the version that is being imitated.

mod arithmetic;
mod communicator;
mod exports;
mod group;
mod kernel;
mod mesh;
mod plugin;

use std::sync::LazyLock;

/// An `ncclResult_t`.
type Code = i32;
const SUCCESS: Code = 0;
const UNHANDLED_CUDA_ERROR: Code = 1;
const SYSTEM_ERROR: Code = 2;
const INVALID_ARGUMENT: Code = 4;
const INVALID_USAGE: Code = 5;
const IN_PROGRESS: Code = 7;

static VERSION: LazyLock<i32> =
    LazyLock::new(|| crate::control::setting("GPU_SIM_NCCL_VERSION", 23207));
