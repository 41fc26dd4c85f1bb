//! Messages between the ranks of one communicator, over abstract Unix sockets. As with NCCL on
//! one host, a peer's death raises no error: whoever waits for it waits until aborted.

use std::collections::{HashMap, VecDeque};
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use crate::control::violation;

/// Messages keep their order within a lane.
#[derive(Clone, Copy, PartialEq)]
pub enum Lane {
    Setup,
    ConnectSend,
    ConnectRecv,
    Collective,
    Ready,
    Data,
}

pub struct Aborted;

#[derive(Default)]
struct State {
    inbox: HashMap<(usize, u8), VecDeque<Vec<u8>>>,
    links: HashMap<usize, Arc<Link>>,
    departed: usize,
    aborted: bool,
}

struct Link {
    socket: UnixStream,
    writing: Mutex<()>,
}

pub struct Mesh {
    pub rank: usize,
    pub size: usize,
    state: Mutex<State>,
    changed: Condvar,
}

impl Mesh {
    pub fn new(rank: usize, size: usize) -> Arc<Self> {
        Arc::new(Self { rank, size, state: Mutex::default(), changed: Condvar::new() })
    }

    /// Meets the other ranks that were given `id`.
    pub fn join(self: &Arc<Self>, id: u64) -> Result<(), Aborted> {
        let name = |rank| format!("gpu-sim-{id:x}-{rank}");
        let address = |rank| match std::env::var("GPU_SIM_SOCKETS") {
            Ok(folder) => SocketAddr::from_pathname(format!("{folder}/{}", name(rank))),
            Err(_) => SocketAddr::from_abstract_name(name(rank)),
        };
        let listener = UnixListener::bind_addr(&address(self.rank).unwrap())
            .unwrap_or_else(|_| violation(format!("rank {} joined twice", self.rank)));
        listener.set_nonblocking(true).unwrap();
        for peer in 0..self.rank {
            let mut socket = self.retry(|| UnixStream::connect_addr(&address(peer)?))?;
            // A peer that has gone again is noticed, or not, like any other.
            let _ = socket.write_all(&self.rank.to_le_bytes());
            self.link(peer, socket);
        }
        for _ in self.rank + 1..self.size {
            let mut peer = [0; size_of::<usize>()];
            let socket = self.retry(|| {
                let (mut socket, _) = listener.accept()?;
                socket.read_exact(&mut peer).map(|()| socket)
            })?;
            self.link(usize::from_le_bytes(peer), socket);
        }
        Ok(())
    }

    fn retry<T>(&self, mut attempt: impl FnMut() -> std::io::Result<T>) -> Result<T, Aborted> {
        while !self.is_aborted() {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(_) => std::thread::sleep(Duration::from_millis(1)),
            }
        }
        Err(Aborted)
    }

    fn link(self: &Arc<Self>, peer: usize, socket: UnixStream) {
        let link = Arc::new(Link { socket, writing: Mutex::new(()) });
        self.state.lock().unwrap().links.insert(peer, link.clone());
        let mesh = self.clone();
        std::thread::spawn(move || {
            while let Ok((lane, message)) = read(&link.socket) {
                mesh.deliver(peer, lane, message);
            }
            mesh.state.lock().unwrap().departed += 1;
            mesh.changed.notify_all();
        });
    }

    fn deliver(&self, peer: usize, lane: u8, message: Vec<u8>) {
        self.state.lock().unwrap().inbox.entry((peer, lane)).or_default().push_back(message);
        self.changed.notify_all();
    }

    pub fn send(&self, peer: usize, lane: Lane, message: &[u8]) {
        if peer == self.rank {
            return self.deliver(peer, lane as u8, message.to_vec());
        }
        let link = self.state.lock().unwrap().links[&peer].clone();
        let header = ((message.len() as u64) << 8 | lane as u64).to_le_bytes();
        let _writing = link.writing.lock().unwrap();
        // A dead peer raises no error.
        let _ = (&link.socket).write_all(&[&header, message].concat());
    }

    /// The next message from any of `sources`, and the position of its source.
    pub fn receive_any(&self, sources: &[(usize, Lane)]) -> Result<(usize, Vec<u8>), Aborted> {
        let mut state = self.state.lock().unwrap();
        while !state.aborted {
            for (index, &(peer, lane)) in sources.iter().enumerate() {
                let queue = state.inbox.get_mut(&(peer, lane as u8));
                if let Some(message) = queue.and_then(VecDeque::pop_front) {
                    return Ok((index, message));
                }
            }
            state = self.changed.wait(state).unwrap();
        }
        Err(Aborted)
    }

    pub fn receive(&self, peer: usize, lane: Lane) -> Result<Vec<u8>, Aborted> {
        Ok(self.receive_any(&[(peer, lane)])?.1)
    }

    pub fn all_gather(&self, lane: Lane, message: &[u8]) -> Result<Vec<Vec<u8>>, Aborted> {
        (0..self.size).for_each(|peer| self.send(peer, lane, message));
        (0..self.size).map(|peer| self.receive(peer, lane)).collect()
    }

    /// Blocks until the communicator is aborted.
    pub fn stall(&self) {
        drop(self.changed.wait_while(self.state.lock().unwrap(), |state| !state.aborted));
    }

    pub fn is_aborted(&self) -> bool {
        self.state.lock().unwrap().aborted
    }

    pub fn abort(&self) {
        self.state.lock().unwrap().aborted = true;
        self.changed.notify_all();
    }

    /// Undoes `abort`.
    pub fn resume(&self) {
        self.state.lock().unwrap().aborted = false;
    }

    /// Leaves, and waits until the others have too, as NCCL's proxy thread may for those of its machine.
    pub fn close(&self) {
        let state = self.state.lock().unwrap();
        state.links.values().for_each(|link| drop(link.socket.shutdown(Shutdown::Write)));
        drop(self.changed.wait_while(state, |state| state.departed < state.links.len()));
    }
}

fn read(mut socket: &UnixStream) -> std::io::Result<(u8, Vec<u8>)> {
    let mut header = [0; 8];
    socket.read_exact(&mut header)?;
    let mut message = vec![0; (u64::from_le_bytes(header) >> 8) as usize];
    socket.read_exact(&mut message)?;
    Ok((header[0], message))
}
