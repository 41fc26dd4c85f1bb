//! The control link: a backend over TCP, for the small messages of a job that spans machines with no
//! MPI launcher. Internal: programs depend on `comm-api`.
//!
//! From the bottom up:
//!
//! - `interface` picks the address to listen on.
//! - `socket` makes the system calls, and `fork` keeps the sockets from children. It has the only `unsafe`.
//! - `handshake` proves that a connection is the job's, and `frame` encodes what it then carries.
//! - `mesh` keeps a rank's connections, which all its groups share.
//! - `group` is what a rank knows of one group. `router` delivers frames to it, and spreads exits.
//! - `hub` owns the router, and the thread that drives it.
//! - `membership` answers for the peers, `link` carries messages and `wire` collectives.
//! - `backend` ties these to the core.

#![deny(unsafe_code)]

mod backend;
#[allow(unsafe_code)]
mod fork;
mod frame;
mod group;
mod handshake;
mod hub;
mod interface;
mod link;
mod membership;
mod mesh;
mod router;
mod socket;
#[cfg(test)]
mod tests;
mod wire;

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use comm_core::backend::Backend;
use comm_core::base::RankList;
use comm_core::wait::{Awaited, ExitReason, MissingRank, Progress, Wait};
use comm_core::{Error, ErrorKind, Result};

use backend::Control;
use handshake::Secret;
use hub::Hub;
use membership::Membership;
use mesh::Mesh;
use router::Router;
use socket::Listener;

/// Gives every rank's record, in rank order. All have one length.
type AllGather<'a> = &'a mut dyn FnMut(&[u8]) -> Result<Vec<u8>>;

/// A rank's IPv6 or mapped IPv4 address, its port, and random bytes. Rank 0's are the job's secret.
const RECORD_BYTES: usize = 16 + 2 + Secret::BYTES;

/// The group of all ranks.
const WORLD: u64 = 0;

/// The thresholds that tests lower.
#[derive(Clone, Copy)]
struct Tuning {
    /// How long a machine may leave TCP itself unanswered. A stopped process's kernel still answers.
    silence: Duration,
    /// How long an accepted connection has to prove itself.
    handshake: Duration,
    /// Up to this size, a stalled collective asks every rank where it is. In a larger group that would
    /// connect all pairs.
    small_group: usize,
}

const TUNING: Tuning = Tuning {
    silence: Duration::from_secs(30),
    handshake: Duration::from_secs(10),
    small_group: 64,
};

/// Joins the `size` ranks of a job. It calls `all_gather` once, even if this rank cannot listen.
pub fn connect(
    rank: usize,
    size: usize,
    all_gather: AllGather<'_>,
    wait: &Wait<'_>,
) -> Result<Box<dyn Backend>> {
    Ok(Box::new(connect_on(interface::choose(), TUNING, rank, size, all_gather, wait)?))
}

fn connect_on(
    ip: Result<IpAddr>,
    tuning: Tuning,
    rank: usize,
    size: usize,
    all_gather: AllGather<'_>,
    wait: &Wait<'_>,
) -> Result<Control> {
    let listening = ip.and_then(listen);
    let records = all_gather(listening.as_ref().map_or(&[0; RECORD_BYTES], |(_, record)| record))?;
    let (listener, _) = listening?;
    let (addresses, secret) = read_records(&records, size)?;
    let hub = Hub::start(Router::new(Mesh::new(listener, rank, addresses, secret, tuning)))?;
    let world = Control::new(Membership::world(hub.clone(), rank, size));
    // Exits spread along these connections, so they cannot wait for their first use.
    let peers = group::neighbours(rank, size);
    peers.iter().for_each(|&peer| hub.router().mesh.open(peer));
    wait.until(&mut Joining { hub: &hub, peers })
        .map_err(|error| error.with_note(interface::ADVICE))?;
    Ok(world)
}

fn listen(ip: IpAddr) -> Result<(Listener, [u8; RECORD_BYTES])> {
    let listener = Listener::bind(ip).map_err(|cause| {
        let error = Error::new(ErrorKind::Launch, format!("cannot listen on {ip}: {cause}"));
        error.with_note(interface::ADVICE).with_source(cause)
    })?;
    let mut record = [0; RECORD_BYTES];
    record[..16].copy_from_slice(&match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    });
    record[16..18].copy_from_slice(&listener.port.to_le_bytes());
    record[18..].copy_from_slice(&Secret::draw()?.0);
    Ok((listener, record))
}

fn read_records(records: &[u8], size: usize) -> Result<(Vec<SocketAddr>, Secret)> {
    let address = |record: &[u8; RECORD_BYTES]| {
        let ip = Ipv6Addr::from(std::array::from_fn::<u8, 16, _>(|at| record[at]));
        SocketAddr::new(ip.to_canonical(), u16::from_le_bytes([record[16], record[17]]))
    };
    let records = records.as_chunks().0;
    let secret =
        records.first().and_then(|first| first.last_chunk()).filter(|_| records.len() == size);
    let secret = secret.ok_or_else(|| Error::backend("the ranks' addresses are malformed"))?;
    let addresses: Vec<SocketAddr> = records.iter().map(address).collect();
    let failed: Vec<usize> = (0..size).filter(|&rank| addresses[rank].port() == 0).collect();
    if !failed.is_empty() {
        let cause =
            format!("{} cannot listen for the control link, and will say why", RankList(&failed));
        return Err(Error::new(ErrorKind::Launch, cause).with_ranks(failed));
    }
    Ok((addresses, Secret(*secret)))
}

/// The wait until `peers` are connected both ways.
struct Joining<'a> {
    hub: &'a Hub,
    peers: Vec<usize>,
}

impl Awaited for Joining<'_> {
    fn poll(&mut self) -> Result<Progress> {
        let (router, before) = (self.hub.router(), self.peers.len());
        self.peers.retain(|&peer| !router.mesh.has_joined(peer));
        Ok(Progress::of(self.peers.is_empty(), self.peers.len() < before))
    }

    fn lost(&mut self, _stalled: Duration) -> Vec<(usize, ExitReason)> {
        let router = self.hub.router();
        let refusal = |peer| router.mesh.refusal(peer).map(ExitReason::new);
        let lost =
            |&peer: &usize| Some((peer, router.ending(peer).cloned().or_else(|| refusal(peer))?));
        self.peers.iter().filter_map(lost).collect()
    }

    fn missing(&mut self) -> Vec<MissingRank> {
        let router = self.hub.router();
        let missing =
            |&rank: &usize| MissingRank { rank, doing: Some(router.mesh.not_answering(rank)) };
        self.peers.iter().map(missing).collect()
    }
}
