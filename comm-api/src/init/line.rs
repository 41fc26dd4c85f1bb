//! The launcher's channel, over which the ranks vote.

use comm_core::Result;
use comm_core::backend::{Backend, gather_records};
use comm_core::base::Settings;
use comm_core::wait::Wait;

use crate::Launcher;
use crate::launcher::Meeting;
use crate::rendezvous::{self, Channel, Patience, Seat, Store};

pub(super) enum Line<'a> {
    /// A backend that spans the job, and so may go on to serve it.
    Host(Box<dyn Backend>, &'a Wait<'a>),
    Network(Box<dyn Channel>),
}

impl<'a> Line<'a> {
    /// Opens the channel of a job with no MPI, and says where that is.
    pub fn open(
        launcher: &Launcher,
        settings: &Settings,
        wait: &'a Wait<'a>,
    ) -> Result<(Self, String)> {
        let seat @ Seat { rank, size, .. } =
            Seat { job: launcher.job, rank: launcher.rank(), size: launcher.size() };
        let patience = |place| Patience::new(place, rank, settings);
        Ok(match launcher.meeting.clone()? {
            Meeting::Machine(name) => (
                Self::Host(comm_local::join(&name, rank, size, wait)?, wait),
                "shared memory".into(),
            ),
            Meeting::Store(address) => {
                let place = format!("torchrun's store at {address}");
                (Self::Network(Box::new(Store::join(&address, seat, patience(&place))?)), place)
            }
            Meeting::Rendezvous(address) => {
                let place = format!("the rendezvous at {address}");
                (Self::Network(rendezvous::meet(&address, seat, patience(&place))?), place)
            }
        })
    }
}

impl Channel for Line<'_> {
    fn all_gather(&mut self, part: &[u8]) -> Result<Vec<u8>> {
        match self {
            Self::Host(backend, wait) => gather_records(&mut **backend, part, wait),
            Self::Network(channel) => channel.all_gather(part),
        }
    }
}
