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
pub use interface::{AllGather, Interface, Preference};
use interface::{IP_BYTES, decode_ip, encode_ip};
use link::Link;
use mesh::{Mesh, Tuning};
use socket::Listener;

/// The length of a rank's record: its address, its port, and random bytes. Rank 0's random bytes
/// become the link's first secret.
const RECORD_BYTES: usize = SECRET_AT + Secret::BYTES;
const PORT_AT: usize = IP_BYTES;
const SECRET_AT: usize = PORT_AT + size_of::<u16>();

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
    // A rank with no interface must still take part in `open`, which then returns its error.
    let ip = match &interface {
        Ok(interface) => Ok(interface.ip),
        Err(error) => Err(error.clone()),
    };
    let link = open(ip, TUNING, identity.rank, all_gather)?;
    let forming = meet(link, identity, settings, wait)?;
    Ok((forming, interface?))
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
    let own_record = match &listening {
        Ok((_, record)) => *record,
        Err(_) => [0; RECORD_BYTES],
    };
    let records = all_gather(&own_record)?;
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
    // ranks replace it with a new secret from rank 0, which only the link has carried. The two
    // all-gathers below use only the connections to neighbours, which are open by now and need no
    // secret.
    let drawn = forming.tell_peers(Secret::draw())?;
    let all = forming.all_gather(&drawn.0, wait)?;
    let of_rank_0 = all.first_chunk().ok_or_else(malformed)?;
    lock(&mesh).identity.replace_secret(Secret(*of_rank_0));
    // This all-gather is a barrier, so that no rank dials a peer that still has the old secret.
    forming.all_gather(&[0], wait)?;
    Ok(forming)
}

/// Listens on `ip`. Returns the listener and this rank's record (see `RECORD_BYTES`).
fn listen(ip: IpAddr) -> Result<(Listener, [u8; RECORD_BYTES])> {
    let listener = Listener::bind(ip).map_err(|cause| {
        let error = Error::new(ErrorKind::Launch, format!("cannot listen on {ip}: {cause}"));
        error.with_note(interface::ADVICE).with_source(cause)
    })?;
    let mut record = [0; RECORD_BYTES];
    record[..IP_BYTES].copy_from_slice(&encode_ip(ip));
    record[PORT_AT..SECRET_AT].copy_from_slice(&listener.port.to_le_bytes());
    let Secret(secret) = Secret::draw()?;
    record[SECRET_AT..].copy_from_slice(&secret);
    Ok((listener, record))
}

/// Decodes all ranks' records. Returns every rank's address, and rank 0's secret. Fails if any
/// record has port 0, which means that its rank could not listen.
fn read_records(records: &[u8]) -> Result<(Vec<SocketAddr>, Secret)> {
    let address = |record: &[u8; RECORD_BYTES]| {
        let ip = decode_ip(std::array::from_fn(|at| record[at]));
        let port = u16::from_le_bytes([record[PORT_AT], record[PORT_AT + 1]]);
        SocketAddr::new(ip, port)
    };
    let (records, _) = records.as_chunks::<RECORD_BYTES>();
    let of_rank_0 = records.first().ok_or_else(malformed)?;
    let secret = of_rank_0.last_chunk().ok_or_else(malformed)?;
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
