//! The library's own GPU kernels: folds, scans and conversions, whose results match the CPU's bit
//! for bit.
//!
//! `kernels.cu` is their source, which `scripts/kernels` compiles to `kernels.ptx`. The driver
//! compiles the PTX for the GPU at hand, so users need no CUDA toolkit. `launch` queues a kernel.
//! Before any kernel is used, `check` runs them all and compares their results with the CPU's. If
//! the kernels cannot be loaded or give different results, the callers do their arithmetic on the
//! host instead.

mod check;
mod launch;

use std::collections::HashMap;
use std::ffi::CString;

use cudarc::driver::{result, sys};

use super::Gpu;
use super::capture::relaxed;
use super::error::Doing;
use crate::base::{DType, Error, Result};

/// The kernels' PTX. The driver needs the text to end with a zero byte.
const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");

/// What a kernel does. Each has a version for every dtype that it serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Family {
    Fold,
    Scan,
    DivideParts,
    Widen,
    Narrow,
}

impl Family {
    const ALL: [Self; 5] = [Self::Fold, Self::Scan, Self::DivideParts, Self::Widen, Self::Narrow];

    fn dtypes(self) -> &'static [DType] {
        match self {
            Self::Fold | Self::Scan => DType::ALL,
            Self::DivideParts => &[DType::F16],
            Self::Widen | Self::Narrow => &[DType::F16, DType::BF16],
        }
    }

    /// The name of this family's kernel for `dtype` in `kernels.cu`.
    fn entry_point(self, dtype: DType) -> String {
        let family = match self {
            Self::Fold => "fold",
            Self::Scan => "scan",
            Self::DivideParts => "divide_parts",
            Self::Widen => "widen",
            Self::Narrow => "narrow",
        };
        format!("{family}_{dtype}")
    }
}

/// The kernels, loaded on one GPU for as long as the process lasts.
#[derive(Debug)]
pub struct Kernels {
    functions: HashMap<(Family, DType), sys::CUfunction>,
}

// SAFETY: any thread may use a function's handle.
unsafe impl Send for Kernels {}
// SAFETY: several threads may use a function's handle at the same time.
unsafe impl Sync for Kernels {}

impl Kernels {
    fn load(gpu: &'static Gpu) -> Result<Self> {
        gpu.bind()?;
        // SAFETY: the text ends with a zero, and the GPU's context is current.
        let module = unsafe { result::module::load_data(PTX.as_ptr().cast()) };
        let module = module.doing("load the library's kernels")?;
        let mut functions = HashMap::new();
        for family in Family::ALL {
            for &dtype in family.dtypes() {
                let name = CString::new(family.entry_point(dtype)).map_err(Error::backend)?;
                // SAFETY: the module is never unloaded.
                let function = unsafe { result::module::get_function(module, name) };
                functions.insert((family, dtype), function.doing("find a kernel")?);
            }
        }
        Ok(Self { functions })
    }
}

impl Gpu {
    /// The kernels, or why they cannot be used.
    ///
    /// The first call loads and checks them. The driver may wait for all the GPU's work when it
    /// loads a kernel, so a backend that queues work must call this method before it queues its
    /// first work.
    pub fn kernels(&'static self) -> Result<&'static Kernels> {
        let load_and_check = || {
            let kernels = relaxed(|| Kernels::load(self))?;
            check::compare_with_the_cpu(&kernels, self)?;
            Ok(kernels)
        };
        self.kernels.get_or_init(load_and_check).as_ref().map_err(Error::clone)
    }
}
