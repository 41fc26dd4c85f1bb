//! Finds out whether this rank can use NCCL, and on which GPU, without contacting any other rank.

use std::collections::HashSet;
use std::ops::Range;
use std::path::PathBuf;

use comm_core::base::{RankList, hash_bytes, mix};
use comm_core::gpu::{Gpu, ordinal_for};
use comm_core::wait::Wait;
use comm_core::{Error, ErrorKind, Result};

use crate::library::{self, Nccl};
use crate::{search, sys};

pub(crate) const SHARING_ADVICE: &str = "NCCL needs a GPU for each rank: start no more ranks on a \
    machine than it has GPUs, and check CUDA_VISIBLE_DEVICES and `Config::device`";

/// What a rank that can use NCCL has found.
#[derive(Clone)]
pub struct Probe {
    pub(crate) nccl: &'static Nccl,
    pub(crate) gpu: &'static Gpu,
    /// Two hashes of 8 bytes. The first identifies the GPU or MIG slice. The second identifies the
    /// GPU as this NCCL sees it: older versions take all the slices of one card for the same GPU.
    pub identity: [u8; 16],
}

/// Loads the driver, and opens `device` or else the GPU for `local_rank`.
pub fn open_gpu(device: Option<usize>, local_rank: usize) -> Result<&'static Gpu> {
    let own = ordinal_for(local_rank)?;
    Gpu::get(device.unwrap_or(own))
}

/// Finds an NCCL that runs on `gpu`. The error is the reason to use another backend, and says what
/// to install.
pub fn probe(gpu: &'static Gpu, wait: &Wait<'_>) -> Result<Probe> {
    if std::env::var_os("NCCL_COMM_ID").is_some() {
        let cause = "NCCL_COMM_ID gives every communicator the same address: unset it";
        return Err(Error::new(ErrorKind::Unsupported, cause));
    }
    let nccl = search::find(gpu, wait)?;
    // NCCL takes ranks that differ in this variable to be on different machines.
    let host_id = std::env::var_os("NCCL_HOSTID").map(|id| hash_bytes(id.as_encoded_bytes()));
    let slice = mix(hash_bytes(&gpu.uuid()?), host_id.unwrap_or(0));
    let mut card = host_id.unwrap_or_else(machine_hash);
    for part in gpu.pci_address()? {
        card = mix(card, part as u64);
    }
    let seen_by_nccl = if nccl.version < sys::MIG_VERSION { card } else { slice };
    let mut identity = [0; 16];
    identity[SLICE].copy_from_slice(&slice.to_le_bytes());
    identity[SEEN_BY_NCCL].copy_from_slice(&seen_by_nccl.to_le_bytes());
    Ok(Probe { nccl, gpu, identity })
}

/// Tells machines apart as NCCL does.
fn machine_hash() -> u64 {
    // A file that cannot be read counts as empty, which leaves the other to tell machines apart.
    let read = |name| std::fs::read(format!("/proc/sys/kernel/{name}")).unwrap_or_default();
    hash_bytes(&[read("hostname"), read("random/boot_id")].concat())
}

impl Probe {
    /// The id that one rank makes, and that all give to [`connect`](crate::connect).
    pub fn unique_id(&self) -> Result<[u8; 128]> {
        self.nccl.unique_id()
    }
}

/// The half of an identity that is a hash of the GPU or MIG slice.
const SLICE: Range<usize> = 0..8;

/// The half of an identity that is a hash of the GPU as NCCL sees it.
const SEEN_BY_NCCL: Range<usize> = 8..16;

/// If several ranks' identities are equal in the byte range `half`, returns the first such set of
/// ranks.
fn sharing(identities: &[[u8; 16]], half: Range<usize>) -> Option<Vec<usize>> {
    let halves: Vec<&[u8]> = identities.iter().map(|identity| &identity[half.clone()]).collect();
    let mut seen = HashSet::new();
    for &hash in &halves {
        let is_new = seen.insert(hash);
        if !is_new {
            return Some((0..halves.len()).filter(|&rank| halves[rank] == hash).collect());
        }
    }
    None
}

/// Fails if two of the ranks with these [identities](Probe::identity) are on the same GPU. The
/// error names those ranks.
pub fn check_distinct(identities: &[[u8; 16]]) -> Result<()> {
    let Some(ranks) = sharing(identities, SLICE) else { return Ok(()) };
    let cause = format!("{} are on the same GPU", RankList(&ranks));
    Err(Error::new(ErrorKind::Unsupported, cause).with_note(SHARING_ADVICE).with_ranks(ranks))
}

/// Returns an explanation if NCCL would refuse these ranks even though they are
/// [distinct](check_distinct). That happens if an older NCCL sees MIG slices of one card.
pub fn objection_to_slices(identities: &[[u8; 16]]) -> Option<String> {
    let ranks = sharing(identities, SEEN_BY_NCCL)?;
    let (major, minor, patch) = library::version_parts(sys::MIG_VERSION);
    Some(format!(
        "{} are on MIG slices of one GPU, which NCCL before {major}.{minor}.{patch} takes for the same GPU",
        RankList(&ranks)
    ))
}

/// NCCL's major, minor and patch version. It needs no GPU.
pub fn version() -> Result<(u32, u32, u32)> {
    let version = search::look(|nccl| library::version_parts(nccl.version));
    version.ok_or_else(|| Error::new(ErrorKind::Unsupported, "no NCCL can be loaded"))
}

/// The name by which NCCL is loaded.
pub fn path() -> Option<PathBuf> {
    search::look(|nccl| nccl.path.clone())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ranks_that_share_a_gpu_are_named() {
        check_distinct(&[[1; 16], [2; 16]]).unwrap();
        let error = check_distinct(&[[1; 16], [2; 16], [3; 16], [2; 16]]).unwrap_err();
        assert_eq!(error.ranks(), [1, 3]);
        assert!(error.to_string().starts_with("ranks 1, 3 are on the same GPU"), "{error}");
    }
}
