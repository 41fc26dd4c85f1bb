//! Brings the processes of one machine to one shared file.
//!
//! Rank 0 listens on an abstract Unix socket, which leaves nothing behind, and sends the file to each
//! client that runs as the same user. Clients check rank 0's user too. Rank 0 reads nothing from the
//! socket, so a stray connection cannot hold it up.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use comm_core::base::hash_bytes;
use comm_core::wait::{Awaited, ExitReason, MissingRank, Progress, Wait};
use comm_core::{Error, ErrorKind, Result};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::geteuid;

use crate::Node;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

fn failed(cause: Errno) -> Error {
    let advice = if cause == Errno::ADDRINUSE { "; another job has the same id" } else { "" };
    Error::new(ErrorKind::Launch, format!("cannot meet this machine's ranks: {cause}{advice}"))
        .with_source(std::io::Error::from(cause))
}

fn socket() -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None).map_err(failed)
}

fn is_same_user(connection: &OwnedFd) -> bool {
    net::sockopt::socket_peercred(connection).is_ok_and(|peer| peer.uid == geteuid())
}

impl Node {
    /// Takes `seat` of `seats` in the shared memory of `job`, and waits until all are taken.
    pub fn join(job: &str, seat: usize, seats: usize, wait: &Wait<'_>) -> Result<Self> {
        if seat >= seats {
            return Err(Error::invalid(format!("there is no rank {seat} among {seats}")));
        } else if seats == 1 {
            return Self::host(1);
        }
        // Hashed, since an address holds only 107 bytes.
        let name = format!("comm-{}-{:016x}", geteuid().as_raw(), hash_bytes(job.as_bytes()));
        let address = SocketAddrUnix::new_abstract_name(name.as_bytes()).map_err(failed)?;
        let (node, listener) = if seat == 0 {
            let listener = socket()?;
            net::bind(&listener, &address)
                .and_then(|()| net::listen(&listener, -1))
                .map_err(failed)?;
            (Self::host(seats)?, Some(listener))
        } else {
            let mut client = Client { address, connection: None, file: None };
            wait.until(&mut client)?;
            (Self::guest(client.file.ok_or_else(|| failed(Errno::BADF))?, seat, seats)?, None)
        };
        wait.until(&mut Arrivals { node: &node, listener })?;
        Ok(node)
    }
}

/// Waits for every seat to be taken, handing out the file meanwhile on rank 0.
struct Arrivals<'a> {
    node: &'a Node,
    listener: Option<OwnedFd>,
}

impl Awaited for Arrivals<'_> {
    fn poll(&mut self) -> Result<Progress> {
        // Bounded, and never counted as progress, so that strays cannot put off the deadline.
        for listener in std::iter::repeat_n(&self.listener, self.node.seats()).flatten() {
            match net::accept_with(listener, FLAGS) {
                Ok(connection) if is_same_user(&connection) => send(&connection, self.node.file()),
                Ok(_) | Err(Errno::CONNABORTED | Errno::INTR) => {}
                Err(Errno::AGAIN) => break,
                Err(cause) => return Err(failed(cause)),
            }
        }
        Ok(Progress::of((0..self.node.seats()).all(|seat| self.node.is_seated(seat)), false))
    }

    fn lost(&mut self, _stalled: Duration) -> Vec<(usize, ExitReason)> {
        // Rank 0 watches all, and the others watch it. One that has gone may only have timed out.
        let watched = if self.listener.is_some() { self.node.seats() } else { 1 };
        let exit_reason =
            || ExitReason { timed_out: true, ..ExitReason::new("it left during start-up") };
        let dead = (0..watched).filter(|&seat| self.node.is_dead(seat));
        dead.map(|rank| (rank, exit_reason())).collect()
    }

    fn missing(&mut self) -> Vec<MissingRank> {
        let vacant = (0..self.node.seats()).filter(|&seat| !self.node.is_seated(seat));
        vacant.map(|rank| MissingRank { rank, doing: None }).collect()
    }
}

/// A client that gets nothing calls again, so a failure here needs no handling.
fn send(connection: &OwnedFd, file: BorrowedFd<'_>) {
    let (files, mut space) = ([file], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    _ = net::sendmsg(connection, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL);
}

/// Calls rank 0 until it has sent the file.
struct Client {
    address: SocketAddrUnix,
    connection: Option<OwnedFd>,
    file: Option<OwnedFd>,
}

impl Client {
    fn connect(&self) -> Result<Option<OwnedFd>> {
        let connection = socket()?;
        match net::connect(&connection, &self.address) {
            Ok(()) if is_same_user(&connection) => Ok(Some(connection)),
            Ok(()) => Err(Error::new(ErrorKind::Launch, "another user holds this job's socket")),
            Err(Errno::CONNREFUSED | Errno::AGAIN | Errno::NOENT | Errno::INTR) => Ok(None),
            Err(cause) => Err(failed(cause)),
        }
    }
}

impl Awaited for Client {
    fn poll(&mut self) -> Result<Progress> {
        let Some(connection) =
            self.connection.take().map_or_else(|| self.connect(), |c| Ok(Some(c)))?
        else {
            return Ok(Progress::Blocked);
        };
        let (mut byte, mut space) =
            ([0], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let data = &mut [IoSliceMut::new(&mut byte)];
        match net::recvmsg(&connection, data, &mut control, RecvFlags::CMSG_CLOEXEC) {
            Err(Errno::AGAIN | Errno::INTR) => self.connection = Some(connection),
            _ => {
                self.file = control.drain().find_map(|message| match message {
                    RecvAncillaryMessage::ScmRights(mut files) => files.next(),
                    _ => None,
                });
            }
        }
        Ok(Progress::of(self.file.is_some(), false))
    }

    fn missing(&mut self) -> Vec<MissingRank> {
        vec![MissingRank { rank: 0, doing: None }]
    }
}
