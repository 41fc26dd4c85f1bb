//! What a backend is given when it starts: the ranks that have met, and what they know of each
//! other.

use comm_local::Survey;

use super::bootstrap::Bootstrap;

/// A rank that has no GPU sends this in place of its GPU's UUID.
pub(super) const NO_GPU: [u8; 16] = [0; 16];

/// What a backend needs in order to start: the connection between the ranks, which of them share a
/// machine, and this rank's place.
#[cfg_attr(not(has_nccl), allow(dead_code, reason = "each backend uses some of it"))]
pub(super) struct Gathering<'a> {
    pub bootstrap: Bootstrap<'a>,
    pub survey: Survey,
    pub rank: usize,
    pub local_rank: usize,
    /// True if `GLOO_SOCKET_IFNAME` may choose the network interface.
    pub follows_gloo: bool,
}

/// The result of the all-gather in which the ranks tell each other about their GPUs.
pub(super) struct GpuOffer<Gpu> {
    /// This rank's GPU, or the reason why this rank cannot use NCCL.
    pub own: Result<Gpu, String>,
    /// True if every rank has a GPU that NCCL can use. All ranks get the same answer.
    pub do_all_have_one: bool,
}

#[cfg(any(has_nccl, has_ucx))]
impl Gathering<'_> {
    /// This rank's place in a world whose backend is `kind`.
    pub fn identity(&self, kind: comm_core::BackendKind) -> comm_engine::Identity {
        comm_engine::Identity { kind, rank: self.rank, size: self.survey.size() }
    }

    /// The facts from which the control link picks its network interface.
    pub fn interface_preference(&self) -> comm_control::Preference {
        comm_control::Preference {
            route: crate::rendezvous::AllGather::local_ip(&self.bootstrap),
            is_one_machine: self.survey.why_not_one_memory().is_none(),
            follows_gloo: self.follows_gloo,
        }
    }
}
