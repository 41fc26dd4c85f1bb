//! Abstract Unix sockets, which leave nothing behind and are seen throughout a network namespace.

use std::io::{IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use comm_core::base::{nonce, peer_text};
use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const TEXT_SENDER: &str = "comm-text-";
const MAX_TEXT_BYTES: usize = 512;

/// What a client connects for.
#[derive(Clone, Copy)]
pub enum Intent {
    /// It waits for the listener to send something.
    Receive,
    /// The client has a text for the listener. The client signals this by binding its own socket to
    /// a name that begins with [`TEXT_SENDER`].
    SendText,
}

fn open(name: Option<&str>) -> Result<OwnedFd> {
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?;
    if let Some(name) = name {
        net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
    }
    Ok(socket)
}

pub fn listen(name: &str) -> Result<OwnedFd> {
    let socket = open(Some(name))?;
    let longest_backlog = -1;
    net::listen(&socket, longest_backlog)?;
    Ok(socket)
}

/// Connects to the socket `name`. Returns `None` if nothing accepts connections there yet.
pub fn connect(name: &str, intent: Intent) -> Result<Option<OwnedFd>> {
    let socket = match intent {
        Intent::Receive => open(None)?,
        Intent::SendText => open(Some(&format!("{TEXT_SENDER}{:016x}", nonce())))?,
    };
    match net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?) {
        Ok(()) => Ok(Some(socket)),
        Err(Errno::CONNREFUSED | Errno::AGAIN | Errno::NOENT | Errno::INTR) => Ok(None),
        Err(cause) => Err(cause),
    }
}

/// Accepts a connection if one is waiting, and returns it with its client's intent.
pub fn accept(listener: &OwnedFd) -> Result<Option<(OwnedFd, Intent)>> {
    match net::acceptfrom_with(listener, FLAGS) {
        Ok((connection, from)) => {
            let from = from.and_then(|address| SocketAddrUnix::try_from(address).ok());
            let name = from.as_ref().and_then(SocketAddrUnix::abstract_name).unwrap_or_default();
            let has_text = name.starts_with(TEXT_SENDER.as_bytes());
            Ok(Some((connection, if has_text { Intent::SendText } else { Intent::Receive })))
        }
        Err(Errno::AGAIN | Errno::CONNABORTED | Errno::INTR) => Ok(None),
        Err(cause) => Err(cause),
    }
}

/// Sends `text`. A failure is ignored, since the reader can do without the text.
pub fn send_text(connection: &OwnedFd, text: &str) {
    _ = net::send(connection, text.as_bytes(), SendFlags::NOSIGNAL);
}

/// Waits briefly for what [`send_text`] has sent.
pub fn receive_text(connection: OwnedFd) -> Option<String> {
    let mut stream = UnixStream::from(connection);
    let mut bytes = [0; MAX_TEXT_BYTES];
    stream.set_nonblocking(false).ok()?;
    stream.set_read_timeout(Some(Duration::from_millis(500))).ok()?;
    match stream.read(&mut bytes) {
        Ok(0) | Err(_) => None,
        Ok(len) => Some(peer_text(&bytes[..len])),
    }
}

/// Sends `file`. A failure is ignored, since a client that gets no file connects again.
pub fn send_file(connection: &OwnedFd, file: BorrowedFd<'_>) {
    let files = [file];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    _ = net::sendmsg(connection, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL);
}

/// Receives the file that [`send_file`] has sent. Returns `None` if the connection has ended
/// without one, and the error `AGAIN` if one may still come.
pub fn receive_file(connection: &OwnedFd) -> Result<Option<OwnedFd>> {
    let mut byte = [0];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let data = &mut [IoSliceMut::new(&mut byte)];
    match net::recvmsg(connection, data, &mut control, RecvFlags::CMSG_CLOEXEC) {
        Err(Errno::AGAIN | Errno::INTR) => Err(Errno::AGAIN),
        // The kernel drops a file for which this process has no descriptor left.
        Ok(message) if message.flags.contains(ReturnFlags::CTRUNC) => Err(Errno::MFILE),
        _ => Ok(control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        })),
    }
}
