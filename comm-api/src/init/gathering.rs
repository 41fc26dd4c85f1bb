//! What each backend is given at its start: the ranks that have met, and what they know of each other.

use comm_local::Survey;

use super::Bootstrap;

/// What a rank with no GPU gives as its GPU's identity.
pub(super) const NO_GPU: [u8; 16] = [0; 16];

#[cfg_attr(not(feature = "nccl"), allow(dead_code, reason = "each backend uses some of it"))]
pub(super) struct Gathering<'a> {
    pub bootstrap: Bootstrap<'a>,
    pub survey: Survey,
    pub rank: usize,
    pub local_rank: usize,
    /// Whether `GLOO_SOCKET_IFNAME` counts.
    pub follows_gloo: bool,
}

/// What the round about GPUs has found.
pub(super) struct GpuOffer<Gpu> {
    /// This rank's GPU, or why it has none for NCCL.
    pub own: Result<Gpu, String>,
    /// Whether every rank has one. It is the same on all.
    pub do_all_have_one: bool,
}

#[cfg(any(feature = "nccl", feature = "ucx"))]
impl Gathering<'_> {
    pub fn identity(&self, kind: comm_core::BackendKind) -> comm_engine::Identity {
        comm_engine::Identity { kind, rank: self.rank, size: self.survey.size() }
    }

    /// What decides the control link's network interface.
    pub fn interface_preference(&self) -> comm_control::Preference {
        comm_control::Preference {
            route: crate::rendezvous::AllGather::local_ip(&self.bootstrap),
            is_one_machine: self.survey.why_not_one_memory().is_none(),
            follows_gloo: self.follows_gloo,
        }
    }
}
