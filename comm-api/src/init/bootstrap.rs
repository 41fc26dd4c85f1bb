//! The connection over which the ranks choose a backend, before they have one.

use std::net::IpAddr;

use comm_core::backend::{Backend, gather_records};
use comm_core::wait::Wait;
use comm_core::{BackendKind, Result};

use crate::Launcher;
use crate::launcher::Endpoint;
use crate::rendezvous::{AllGather, Network, at_server, at_store};

/// A connection between all ranks that can do one thing, an all-gather of small records.
pub(crate) enum Bootstrap<'a> {
    /// The ranks met through MPI or shared memory. If that backend is then chosen, it is kept and
    /// serves the job.
    Backend(Box<dyn Backend>, Wait<'a>),
    /// The ranks met at a store, or at rank 0's rendezvous server.
    Network(Network<'a>, Wait<'a>),
}

impl<'a> Bootstrap<'a> {
    /// The kind of backend through which the ranks met, or `None` if they met over the network.
    pub fn kind(&self) -> Option<BackendKind> {
        match self {
            Self::Backend(backend, _) => Some(backend.kind()),
            Self::Network(..) => None,
        }
    }

    /// Opens the bootstrap of a job that does not use MPI. Shared memory waits with `wait`. The
    /// network waits with `network_wait`, whose errors also name the endpoint.
    pub fn open(
        endpoint: &Endpoint,
        launcher: &Launcher,
        wait: Wait<'a>,
        network_wait: Wait<'a>,
    ) -> Result<Self> {
        let claim = launcher.claim();
        let network = match endpoint {
            Endpoint::SharedMemory(name) => {
                let backend = comm_local::join(name, claim.rank, claim.size, &wait)?;
                return Ok(Self::Backend(backend, wait));
            }
            Endpoint::Store(address) => at_store(address, claim, network_wait),
            Endpoint::Server(address) => at_server(address, claim, network_wait),
        };
        let network = network.map_err(|error| network_wait.explain(error))?;
        Ok(Self::Network(network, network_wait))
    }
}

impl AllGather for Bootstrap<'_> {
    fn all_gather(&mut self, part: &[u8]) -> Result<Vec<u8>> {
        match self {
            Self::Backend(backend, wait) => gather_records(&mut **backend, part, wait),
            Self::Network(network, wait) => network.all_gather(part).map_err(|e| wait.explain(e)),
        }
    }

    fn local_ip(&self) -> Option<IpAddr> {
        match self {
            Self::Backend(..) => None,
            Self::Network(network, _) => network.local_ip(),
        }
    }
}
