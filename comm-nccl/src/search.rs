//! Finds an NCCL that runs on this machine, or says which to install.

use std::path::PathBuf;
use std::sync::OnceLock;

use comm_core::base::package_folders;
use comm_core::gpu::{Gpu, driver_version};
use comm_core::wait::Wait;
use comm_core::{Error, ErrorKind, Result};

use crate::library::Nccl;
use crate::start;

/// The library's file name in all of NVIDIA's packages. The wheels have no plain `libnccl.so`.
const NAME: &str = "libnccl.so.2";

static FOUND: OnceLock<Result<&Nccl>> = OnceLock::new();

/// The libraries to try, in order. If `COMM_NCCL_LIB` names a library, no other is tried. Otherwise
/// the library that the dynamic loader finds comes first, since the process may have loaded it
/// already, followed by the libraries in pip's and conda's folders.
fn candidates() -> Vec<PathBuf> {
    if let Some(chosen) = std::env::var_os("COMM_NCCL_LIB").filter(|name| !name.is_empty()) {
        return vec![chosen.into()];
    }
    let mut folders = Vec::new();
    for site in package_folders::site_packages() {
        folders.push(site.join("nvidia/nccl/lib"));
        folders.push(site.join("torch/lib"));
    }
    folders.extend(package_folders::libraries());

    let mut candidates = vec![PathBuf::from(NAME)];
    for folder in folders {
        let file = folder.join(NAME);
        if file.exists() {
            candidates.push(file);
        }
    }
    candidates
}

/// The process's NCCL: the first candidate that passes a trial on `gpu`. If none passes, the error
/// says why each candidate failed. The outcome is cached.
pub fn find(gpu: &'static Gpu, wait: &Wait<'_>) -> Result<&'static Nccl> {
    FOUND.get_or_init(|| search(gpu, wait)).clone()
}

fn search(gpu: &'static Gpu, wait: &Wait<'_>) -> Result<&'static Nccl> {
    let mut faults = Vec::new();
    let mut tried: Vec<&Nccl> = Vec::new();
    for path in candidates() {
        let nccl: &Nccl = match Nccl::open(&path) {
            Ok(nccl) if tried.iter().any(|other| other.is_same_library(&nccl)) => continue,
            Ok(nccl) => Box::leak(Box::new(nccl)),
            Err(error) => {
                faults.push(error.to_string());
                continue;
            }
        };
        match start::trial(nccl, gpu, wait) {
            Ok(()) => return Ok(nccl),
            // The peers have stopped waiting by now, so there is no point in trying another
            // library.
            Err(error) if error.kind() == ErrorKind::Timeout => return Err(error),
            Err(error) => faults.push(format!("{} cannot run: {error}", path.display())),
        }
        tried.push(nccl);
    }
    // The advice comes before the faults, because a long reason is cut short when the ranks
    // exchange their reasons to choose a backend.
    let advice = format!(
        "install NCCL 2.19.3 or later (for this driver, `pip install {}`), or set COMM_NCCL_LIB to its {NAME}",
        package(gpu)
    );
    let mut error = Error::new(ErrorKind::Unsupported, advice);
    for fault in faults {
        error = error.with_note(fault);
    }
    Err(error)
}

/// Calls `at` with the NCCL that is in use, or else with the first that loads. It needs no GPU.
pub fn look<T>(at: impl Fn(&Nccl) -> T) -> Option<T> {
    if let Some(Ok(nccl)) = FOUND.get() {
        return Some(at(nccl));
    }
    for path in candidates() {
        if let Ok(nccl) = Nccl::open(&path) {
            return Some(at(&nccl));
        }
    }
    None
}

/// NVIDIA's wheel for this driver and GPU. CUDA 13 has dropped the GPUs before Turing.
fn package(gpu: &Gpu) -> String {
    let is_before_turing = gpu.capability().is_ok_and(|capability| capability < 75);
    let oldest_cuda = 11;
    let newest_cuda = if is_before_turing { 12 } else { 13 };
    let drivers_cuda = driver_version().map_or(12, |(major, _)| major);
    format!("nvidia-nccl-cu{}", drivers_cuda.clamp(oldest_cuda, newest_cuda))
}
