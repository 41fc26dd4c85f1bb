//! A transport of one's own, made of the standard library's channels. Three threads sum their ranks on it.

use std::io;
use std::sync::mpsc::{Receiver, Sender, channel};

use comm_api::Config;
use comm_api::prelude::*;
use comm_api::transport::{Event, Transport};

struct Channels {
    rank: usize,
    inbox: Receiver<Event>,
    /// Every rank's inbox.
    peers: Vec<Sender<Event>>,
}

impl Channels {
    /// One end for each of `size` ranks.
    fn connected(size: usize) -> Vec<Self> {
        let (peers, inboxes): (Vec<_>, Vec<_>) = (0..size).map(|_| channel()).unzip();
        let end = |(rank, inbox)| Self { rank, inbox, peers: peers.clone() };
        inboxes.into_iter().enumerate().map(end).collect()
    }
}

impl Transport for Channels {
    fn try_send(&mut self, peer: usize, packet: &[u8]) -> io::Result<bool> {
        // This fails if the peer has gone, which is no error.
        _ = self.peers[peer].send(Event::Packet { peer: self.rank, bytes: packet.to_vec() });
        Ok(true)
    }

    fn try_recv(&mut self) -> io::Result<Option<Event>> {
        Ok(self.inbox.try_recv().ok())
    }
}

impl Drop for Channels {
    fn drop(&mut self) {
        for inbox in &self.peers {
            _ = inbox.send(Event::Closed { peer: self.rank });
        }
    }
}

fn main() -> comm_api::Result<()> {
    let run = |end: Channels| {
        let rank = end.rank;
        let world = comm_api::connect_over(end, rank, 3, Config::new())?;
        let mut sum = rank;
        world.all_reduce(&mut sum, ReduceOp::Sum)?;
        assert_eq!(sum, 3);
        println!("rank {rank} on {}: the sum is {sum}", world.backend());
        Ok(())
    };
    let ends = Channels::connected(3).into_iter();
    let threads: Vec<_> = ends.map(|end| std::thread::spawn(move || run(end))).collect();
    threads.into_iter().try_for_each(|thread| thread.join().expect("a rank has panicked"))
}
