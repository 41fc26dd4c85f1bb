//! The control link: TCP connections between the ranks of a job that spans machines with no MPI
//! launcher. It is a `Transport` for `comm-engine`. Internal: programs depend on `comm-api`.
//!
//! From the bottom up:
//!
//! - `interface` picks the address to listen on.
//! - `socket` makes the system calls, and `fork` keeps the sockets from children. It has the only
//!   `unsafe`.
//! - `handshake` proves that a connection is the job's, and `frame` cuts what it then carries into
//!   packets.
//! - `mesh` keeps a rank's connections, and `link` has the thread that serves them.

#![deny(unsafe_code)]

#[allow(unsafe_code)]
mod fork;
mod frame;
mod handshake;
mod interface;
mod link;
mod mesh;
mod socket;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use comm_core::base::{RankList, Settings, lock};
use comm_core::wait::Wait;
use comm_core::{Error, ErrorKind, Result};
use comm_engine::{Carrier, Forming, Identity};

use handshake::Secret;
use interface::{IP_BYTES, decode_ip, encode_ip};
pub use interface::{Interface, Preference};
use link::Link;
use mesh::Mesh;
use socket::Listener;

/// An all-gather: it takes this rank's record, and returns all ranks' records in rank order. All
/// must have the same length.
pub type AllGather<'a> = &'a mut dyn FnMut(&[u8]) -> Result<Vec<u8>>;

/// The length of a rank's record: its address, its port, and random bytes. Rank 0's random bytes
/// become the link's first secret.
const RECORD_BYTES: usize = IP_BYTES + 2 + Secret::BYTES;

/// The thresholds that tests lower.
#[derive(Clone, Copy)]
struct Tuning {
    /// How long another machine may fail to answer at the level of TCP. A stopped process does not
    /// count, since its kernel still answers.
    silence: Duration,
    /// How long an accepted connection has to prove itself.
    handshake: Duration,
}

const TUNING: Tuning =
    Tuning { silence: Duration::from_secs(30), handshake: Duration::from_secs(10) };

/// Joins the ranks of a job on the control link. Also returns the interface that this rank uses.
///
/// It calls `all_gather` twice, even if this rank cannot listen.
pub fn connect(
    identity: Identity,
    preference: &Preference,
    all_gather: AllGather<'_>,
    settings: &Settings,
    wait: &Wait<'_>,
) -> Result<(Forming, Interface)> {
    let interface = interface::agree(preference, all_gather)?;
    let ip = interface.as_ref().map(|interface| interface.ip).map_err(Error::clone);
    let link = open(ip, TUNING, identity.rank, all_gather)?;
    Ok((meet(link, identity, settings, wait)?, interface?))
}

/// Listens on `ip`, and learns where the other ranks listen. If `ip` is an error, this rank still
/// takes part in the all-gather, with a record of zeros, so that the others do not wait for it.
fn open(
    ip: Result<IpAddr>,
    tuning: Tuning,
    rank: usize,
    all_gather: AllGather<'_>,
) -> Result<Link> {
    let listening = ip.and_then(listen);
    let records = all_gather(listening.as_ref().map_or(&[0; RECORD_BYTES], |(_, record)| record))?;
    let (listener, _) = listening?;
    let (addresses, secret) = read_records(&records)?;
    Link::start(Mesh::new(listener, rank, addresses, secret, tuning))
}

/// Starts the engine on `link`, waits for the neighbours, and agrees on a new secret.
fn meet(link: Link, identity: Identity, settings: &Settings, wait: &Wait<'_>) -> Result<Forming> {
    let mesh = link.mesh.clone();
    let mut forming = Forming::new(Carrier::Transport(Box::new(link)), identity, settings)?;
    forming.meet(wait).map_err(|error| error.with_note(interface::ADVICE))?;

    // The first secret has passed through a store, where any process may still read it. So the
    // ranks replace it with one that only the link has carried. Both all-gathers use only the
    // connections to neighbours, which are open by now. The second is a barrier, so that no rank
    // dials a peer that still has the old secret.
    let drawn = forming.tell_peers(Secret::draw())?;
    let all = forming.all_gather(&drawn.0, wait)?;
    let of_rank_0 = all.first_chunk().ok_or_else(malformed)?;
    lock(&mesh).identity.replace_secret(Secret(*of_rank_0));
    forming.all_gather(&[0], wait)?;
    Ok(forming)
}

fn listen(ip: IpAddr) -> Result<(Listener, [u8; RECORD_BYTES])> {
    let listener = Listener::bind(ip).map_err(|cause| {
        let error = Error::new(ErrorKind::Launch, format!("cannot listen on {ip}: {cause}"));
        error.with_note(interface::ADVICE).with_source(cause)
    })?;
    let mut record = [0; RECORD_BYTES];
    record[..IP_BYTES].copy_from_slice(&encode_ip(ip));
    record[IP_BYTES..][..2].copy_from_slice(&listener.port.to_le_bytes());
    record[IP_BYTES + 2..].copy_from_slice(&Secret::draw()?.0);
    Ok((listener, record))
}

/// Returns every rank's address, and rank 0's secret. A port of 0 means that the rank could not
/// listen.
fn read_records(records: &[u8]) -> Result<(Vec<SocketAddr>, Secret)> {
    let address = |record: &[u8; RECORD_BYTES]| {
        let ip = decode_ip(std::array::from_fn(|at| record[at]));
        SocketAddr::new(ip, u16::from_le_bytes([record[IP_BYTES], record[IP_BYTES + 1]]))
    };
    let records = records.as_chunks().0;
    let secret = records.first().and_then(|first| first.last_chunk()).ok_or_else(malformed)?;
    let addresses: Vec<SocketAddr> = records.iter().map(address).collect();
    let failed: Vec<usize> =
        (0..addresses.len()).filter(|&rank| addresses[rank].port() == 0).collect();
    if !failed.is_empty() {
        let cause =
            format!("{} cannot listen for the control link, and will say why", RankList(&failed));
        return Err(Error::new(ErrorKind::Launch, cause).with_ranks(failed));
    }
    Ok((addresses, Secret(*secret)))
}

fn malformed() -> Error {
    Error::backend("the ranks' records for the control link are malformed")
}
