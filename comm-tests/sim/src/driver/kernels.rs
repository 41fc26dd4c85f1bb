//! Modules and kernel launches. The simulator cannot run PTX. It runs the source that the library's PTX was
//! made from, which `kernels_on_host.cpp` compiles for the host, and it has no other kernels.

use std::ffi::{CStr, c_char, c_uint};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::capture::submit;
use super::memory::{Access, Region};
use super::streams::gpu;
use super::{CAPABILITY, Code, DRIVER_VERSION, INVALID_HANDLE, contention};
use crate::control::{fires, violation};

const NO_BINARY_FOR_GPU: Code = 209;
const INVALID_PTX: Code = 218;
const UNSUPPORTED_PTX_VERSION: Code = 222;
const NOT_FOUND: Code = 500;

/// `Extent` in `kernels_on_host.cpp`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Extent {
    address: u64,
    len: u64,
    is_written: bool,
    copy: usize,
}

/// `Kernel` in `kernels_on_host.cpp`.
#[repr(C)]
struct Kernel {
    name: *const c_char,
    argument_bytes: usize,
    find_extents: unsafe extern "C" fn(*const u8, &mut [Extent; 3]),
    run: unsafe extern "C" fn(*const u8, &[Extent; 3], c_uint, c_uint),
}

// SAFETY: it is a constant.
unsafe impl Sync for Kernel {}

unsafe extern "C" {
    fn find_kernel(name: *const c_char) -> Option<&'static Kernel>;
}

#[unsafe(no_mangle)]
extern "C" fn gpuSimBadAccess(address: u64, len: u64) -> ! {
    violation(format!(
        "a kernel's access of {len} bytes at {address:#x} is misaligned or an overrun"
    ))
}

/// A `CUmodule`, which is never unloaded.
pub struct Module {
    ptx: String,
    device: usize,
}

/// A `CUfunction`.
pub struct Function {
    kernel: &'static Kernel,
    device: usize,
    is_loaded: AtomicBool,
}

/// Checks what a driver would: that it knows the PTX's version, and that the GPU is new enough for its target.
pub fn load_module(ptx: &CStr, device: usize) -> Result<&'static Module, Code> {
    let ptx = ptx.to_string_lossy().into_owned();
    let directive = |name: &str| -> Result<i32, Code> {
        let value = ptx.lines().find_map(|line| line.strip_prefix(name)).ok_or(INVALID_PTX)?;
        value.replace('.', "").trim().parse().map_err(|_| INVALID_PTX)
    };
    // CUDA 11.4 has PTX 7.4, 12.4 has 8.4, and so on.
    let newest = (*DRIVER_VERSION / 1000 - 4) * 10 + *DRIVER_VERSION % 1000 / 10;
    if directive(".version ")? > newest {
        return Err(UNSUPPORTED_PTX_VERSION);
    }
    if directive(".target sm_")? > *CAPABILITY {
        return Err(NO_BINARY_FOR_GPU);
    }
    contention::wait_for_all_work(device);
    Ok(Box::leak(Box::new(Module { ptx, device })))
}

impl Module {
    pub fn function(&self, name: &CStr) -> Result<&'static Function, Code> {
        if !self.ptx.contains(&format!(".entry {}(", name.to_string_lossy())) {
            return Err(NOT_FOUND);
        }
        // SAFETY: `name` is a C string.
        let kernel = unsafe { find_kernel(name.as_ptr()) }.ok_or(NOT_FOUND)?;
        let function = Function { kernel, device: self.device, is_loaded: AtomicBool::new(false) };
        Ok(Box::leak(Box::new(function)))
    }
}

/// A launch's blocks, and the threads in each.
#[derive(Clone, Copy)]
pub struct Grid {
    pub blocks: c_uint,
    pub threads: c_uint,
}

impl Function {
    /// # Safety
    ///
    /// `arguments` points to the struct that the kernel takes.
    pub unsafe fn launch(
        &self,
        grid: Grid,
        arguments: *const u8,
        stream: usize,
    ) -> Result<(), Code> {
        if gpu().device_of(stream) != self.device {
            return Err(INVALID_HANDLE);
        }
        // CUDA loads a kernel at its first launch, and that may wait for the whole GPU. The library's check
        // launches them all on an idle GPU, where waiting for the stream's own work would only cost time.
        if !self.is_loaded.swap(true, SeqCst) {
            contention::wait_for_other_streams(stream);
        }
        let kernel = self.kernel;
        // SAFETY: the caller's promise.
        let arguments =
            unsafe { std::slice::from_raw_parts(arguments, kernel.argument_bytes) }.to_vec();
        let mut extents = [Extent::default(); 3];
        // SAFETY: these are the kernel's arguments.
        unsafe { (kernel.find_extents)(arguments.as_ptr(), &mut extents) };
        let accesses = extents.map(|extent| Access {
            address: extent.address,
            len: extent.len as usize,
            writes: extent.is_written,
        });
        submit(stream, move |stream| {
            let arguments = arguments.clone();
            gpu().launch(("a kernel", stream), &accesses, &[], move |regions| {
                run(kernel, grid, &arguments, extents, &regions);
            });
        })
    }
}

/// Runs the kernel on copies of its regions, and writes the first one back.
fn run(
    kernel: &Kernel,
    grid: Grid,
    arguments: &[u8],
    mut extents: [Extent; 3],
    regions: &[Region],
) {
    // Each copy begins at its address's place in a block of 16 bytes, so that it has the same alignment.
    let mut copies = Vec::new();
    for (extent, region) in extents.iter_mut().zip(regions) {
        let bytes = region.read();
        let mut copy = vec![0u8; bytes.len() + 32];
        let start = copy.as_ptr().align_offset(16) + extent.address as usize % 16;
        copy[start..start + bytes.len()].copy_from_slice(&bytes);
        extent.copy = copy[start..].as_mut_ptr().expose_provenance();
        copies.push((copy, start..start + bytes.len()));
    }
    // SAFETY: each extent's copy has its length, and the kernel touches nothing else.
    unsafe { (kernel.run)(arguments.as_ptr(), &extents, grid.blocks, grid.threads) };
    let (written, range) = &mut copies[0];
    if fires("wrong-kernel") {
        written[range.end - 1] ^= 1;
    }
    regions[0].write(&written[range.clone()]);
}
