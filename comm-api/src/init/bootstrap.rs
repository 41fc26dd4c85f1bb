//! The connection over which the ranks vote, before they have a backend.

use std::net::IpAddr;

use comm_core::backend::{Backend, gather_records};
use comm_core::wait::Wait;
use comm_core::{BackendKind, Result};

use crate::Launcher;
use crate::launcher::Endpoint;
use crate::rendezvous::{AllGather, Network, at_server, at_store};

pub(crate) enum Bootstrap<'a> {
    /// A backend that spans the job, and so may go on to serve it.
    Backend(Box<dyn Backend>, Wait<'a>),
    Network(Network<'a>, Wait<'a>),
}

impl<'a> Bootstrap<'a> {
    /// The backend that it is, if it is one.
    pub fn kind(&self) -> Option<BackendKind> {
        match self {
            Self::Backend(backend, _) => Some(backend.kind()),
            Self::Network(..) => None,
        }
    }

    /// Opens the bootstrap of a job with no MPI. `network_wait` names the endpoint in its errors.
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
        Ok(Self::Network(network.map_err(|error| network_wait.explain(error))?, network_wait))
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
