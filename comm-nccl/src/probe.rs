//! Finds out whether this rank can use NCCL, and on which GPU, without contacting any other.

use std::collections::HashMap;

use comm_core::base::RankList;
use comm_core::gpu::{Gpu, ordinal_for};
use comm_core::{Error, ErrorKind, Result};

use crate::library::{self, Nccl};

pub(crate) const SHARING_ADVICE: &str = "NCCL needs a GPU for each rank: start no more ranks on a \
    machine than it has GPUs, and check CUDA_VISIBLE_DEVICES and `Config::device`";

/// What a rank that can use NCCL has found.
#[derive(Clone, Debug)]
pub struct Probe {
    /// The ordinal of this rank's GPU.
    pub device: usize,
    /// Equal on two ranks if NCCL would refuse them for sharing a GPU.
    pub identity: [u8; 16],
}

/// Loads the driver and NCCL, and opens `device` or else the GPU for `local_rank`. The error is the
/// reason to use another backend, and says what to install.
pub fn probe(device: Option<usize>, local_rank: usize) -> Result<Probe> {
    let own = ordinal_for(local_rank)?;
    Nccl::get()?;
    let device = device.unwrap_or(own);
    let mut identity = Gpu::get(device)?.uuid()?;
    // NCCL takes ranks that differ in this variable to be on different machines.
    let host = std::env::var_os("NCCL_HOSTID").unwrap_or_default();
    for (index, &byte) in host.as_encoded_bytes().iter().enumerate() {
        identity[index % 16] = identity[index % 16].wrapping_mul(31).wrapping_add(byte);
    }
    Ok(Probe { device, identity })
}

/// Fails, naming them, if two ranks have the same [`identity`](Probe::identity).
pub fn check_distinct(identities: &[[u8; 16]]) -> Result<()> {
    let mut first = HashMap::new();
    let shared =
        identities.iter().enumerate().find(|(rank, id)| first.insert(*id, *rank).is_some());
    let Some((_, shared)) = shared else { return Ok(()) };
    let ranks: Vec<usize> = (0..identities.len()).filter(|&r| identities[r] == *shared).collect();
    let cause = format!("{} are on the same GPU", RankList(&ranks));
    Err(Error::new(ErrorKind::Unsupported, cause).with_note(SHARING_ADVICE).with_ranks(ranks))
}

/// NCCL's major, minor and patch version. It needs no GPU.
pub fn version() -> Result<(u32, u32, u32)> {
    Nccl::get().map(|nccl| library::version_parts(nccl.version))
}

/// The id that one rank makes, and that all give to [`connect`](crate::connect).
pub fn unique_id() -> Result<[u8; 128]> {
    Nccl::get()?.unique_id()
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
