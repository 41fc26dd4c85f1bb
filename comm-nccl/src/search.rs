//! Finds an NCCL that runs on this machine, or says which to install.

use std::path::PathBuf;
use std::sync::OnceLock;

use comm_core::base::package_folders;
use comm_core::gpu::{Gpu, driver_version};
use comm_core::wait::Wait;
use comm_core::{Error, ErrorKind, Result};

use crate::library::Nccl;
use crate::start;

/// NVIDIA's packages and wheels all have this name, and the wheels have no other.
const NAME: &str = "libnccl.so.2";

static FOUND: OnceLock<Result<&Nccl>> = OnceLock::new();

/// The libraries to try, in order. If the user names one, it is the only one. Otherwise the loader's comes
/// first, since the process may have loaded it already, and then pip's and conda's.
fn candidates() -> Vec<PathBuf> {
    if let Some(chosen) = std::env::var_os("COMM_NCCL_LIB").filter(|name| !name.is_empty()) {
        return vec![chosen.into()];
    }
    let sites = package_folders::site_packages().into_iter();
    let wheels = sites.flat_map(|site| ["nvidia/nccl/lib", "torch/lib"].map(|it| site.join(it)));
    let files = wheels.chain(package_folders::libraries()).map(|folder| folder.join(NAME));
    std::iter::once(NAME.into()).chain(files.filter(|file| file.exists())).collect()
}

/// The process's NCCL: the first that passes a trial on `gpu`. The error has each one's fault.
pub fn find(gpu: &'static Gpu, wait: &Wait<'_>) -> Result<&'static Nccl> {
    let search = || {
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
            let Err(error) = start::trial(nccl, gpu, wait) else { return Ok(nccl) };
            // The peers have stopped waiting by now, so there is no point in trying another library.
            if error.kind() == ErrorKind::Timeout {
                return Err(error);
            }
            faults.push(format!("{} cannot run: {error}", path.display()));
            tried.push(nccl);
        }
        // The advice comes before the faults, because the vote cuts a long reason short.
        let advice = format!(
            "install NCCL 2.19.3 or later (for this driver, `pip install {}`), or set COMM_NCCL_LIB to its {NAME}",
            package(gpu)
        );
        Err(faults.into_iter().fold(Error::new(ErrorKind::Unsupported, advice), Error::with_note))
    };
    FOUND.get_or_init(search).clone()
}

/// Calls `at` with the NCCL that is in use, or else with the first that loads. It needs no GPU.
pub fn look<T>(at: impl Fn(&Nccl) -> T) -> Option<T> {
    match FOUND.get() {
        Some(Ok(nccl)) => Some(at(nccl)),
        _ => candidates().iter().find_map(|path| Some(at(&Nccl::open(path).ok()?))),
    }
}

/// NVIDIA's wheel for this driver and GPU. CUDA 13 has dropped the GPUs before Turing.
fn package(gpu: &Gpu) -> String {
    let newest = if gpu.capability().is_ok_and(|capability| capability < 75) { 12 } else { 13 };
    format!("nvidia-nccl-cu{}", driver_version().map_or(12, |(major, _)| major).clamp(11, newest))
}
