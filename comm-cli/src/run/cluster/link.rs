//! A connection between two machines' `commctl`s, and the messages on it: one JSON object a line.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use rustix::net::sockopt;
use serde::{Deserialize, Serialize};

/// A longer line is not from a `commctl`.
const MAX_LINE_BYTES: usize = 16 << 10;

/// The kernel probes an idle connection this often, and closes it after [`SILENCE`] with no answer.
/// That is how a machine that has lost power or its network is noticed.
const PROBE_PERIOD: Duration = Duration::from_secs(5);
const SILENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Serialize, Deserialize)]
pub enum Message {
    /// To machine 0: the sender has no ranks running, and is ready for an attempt.
    Hello(Hello),
    /// From machine 0: it has accepted the `Hello`, and waits for other machines.
    Welcome {
        host: String,
    },
    /// From machine 0: all machines have arrived, and machine 0 has freed its port for rank 0.
    Start(Start),
    /// To machine 0: the sender's ranks have succeeded. From machine 0: all machines' ranks have
    /// succeeded.
    Succeeded,
    Failed(Failure),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Hello {
    pub job: String,
    /// The options that all machines must share, as a user would write them.
    pub options: String,
    pub machine: usize,
    pub host: String,
    /// The number of the next attempt. It is 0 from a `commctl` that has just been started.
    pub attempt: u32,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Start {
    pub attempt: u32,
    pub job_id: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Failure {
    /// What has happened and on which machine, in words for the user.
    pub cause: String,
    /// The exit status for a machine with no failure of its own.
    pub status: u8,
    /// Whether the job ends, however many restarts are left.
    pub is_final: bool,
}

impl Failure {
    pub fn fatal(cause: String) -> Self {
        Self { cause, status: 1, is_final: true }
    }
}

/// One end of a connection between two machines. No method blocks.
pub struct Link {
    stream: TcpStream,
    received: Vec<u8>,
}

impl Link {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, PROBE_PERIOD)?;
        sockopt::set_tcp_keepintvl(&stream, PROBE_PERIOD)?;
        sockopt::set_tcp_user_timeout(&stream, SILENCE.as_millis() as u32)?;
        Ok(Self { stream, received: Vec::new() })
    }

    /// Sends a message. A link carries only a few short messages, so they always fit in the
    /// socket's buffer. If the write fails, the next [`receive`](Self::receive) reports the broken
    /// link.
    pub fn send(&mut self, message: &Message) {
        // A message has only strings, numbers and booleans, so serializing it cannot fail.
        let mut line = serde_json::to_vec(message).unwrap_or_default();
        line.push(b'\n');
        _ = self.stream.write_all(&line);
    }

    /// The next message, if it has come. An error means that the link is lost.
    pub fn receive(&mut self) -> io::Result<Option<Message>> {
        let bytes_allowed = MAX_LINE_BYTES - self.received.len();
        // A line that has arrived is returned first, even if this read fails or finds the end.
        let read = (&self.stream).take(bytes_allowed as u64).read_to_end(&mut self.received);
        if let Some(end) = self.received.iter().position(|&byte| byte == b'\n') {
            let line: Vec<u8> = self.received.drain(..=end).collect();
            return serde_json::from_slice(&line).map(Some).map_err(|_| not_commctl());
        }
        match read {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(error),
            Ok(_) if self.received.len() == MAX_LINE_BYTES => Err(not_commctl()),
            Ok(_) => Err(io::Error::new(ErrorKind::UnexpectedEof, "the connection has closed")),
        }
    }
}

fn not_commctl() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "what answers there is not a commctl")
}
