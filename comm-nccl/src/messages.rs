//! Sends and receives.
//!
//! NCCL hangs or corrupts unless each send meets a receive of the same length, in groups that match.
//! So an exchange goes in steps. In each, a rank swaps a header with every peer that it still has
//! messages for or from. It says what the rank would send next and whether it would receive.
//! Both ends then know which messages move in this step, and how: from GPU to GPU in one NCCL group, or
//! through host memory.

use std::collections::{BTreeMap, BTreeSet};

use comm_core::backend::{Incoming, Outgoing};
use comm_core::base::limits::MAX_ENVELOPE_BYTES;
use comm_core::gpu::{DeviceStream, Span};
use comm_core::wait::{Awaited, MissingRank, Progress, Wait};
use comm_core::{Error, Result};

use crate::backend::{HostPath, NcclBackend};
use crate::host_staging::HostStaging;
use crate::order::{Proposal, Timestamp};
use crate::raw::Op;

/// A header: the sender's memory, the receiver's, 6 zeros, and the envelope of the message.
const HEADER_BYTES: usize = 8 + MAX_ENVELOPE_BYTES;
const NOTHING: u8 = 0;
const HOST: u8 = 1;
const DEVICE: u8 = 2;

/// How much of a message in host memory host staging takes at a time.
const PIECE_BYTES: usize = 1 << 20;

/// The messages of one direction that move in a step, by their position.
#[derive(Default)]
struct Batch {
    direct: Vec<usize>,
    staged: Vec<usize>,
}

impl Batch {
    /// Adds a message if both ends are ready, and says whether it goes from GPU to GPU.
    fn add(&mut self, index: Option<usize>, sender: u8, receiver: u8) -> Option<bool> {
        let index = index.filter(|_| sender != NOTHING && receiver != NOTHING)?;
        let direct = sender == DEVICE && receiver == DEVICE;
        if direct { &mut self.direct } else { &mut self.staged }.push(index);
        Some(direct)
    }

    /// Returns the staged messages and those left for later steps, each peer's still in order.
    fn arrange<'m, T>(&self, messages: &'m mut [T]) -> (&'m mut [T], &'m mut [T]) {
        let class = |index| match index {
            _ if self.direct.contains(&index) => 0,
            _ if self.staged.contains(&index) => 1,
            _ => 2,
        };
        let mut classes: Vec<u8> = (0..messages.len()).map(class).collect();
        for index in 0..messages.len() {
            let place = classes[..index].partition_point(|&class| class <= classes[index]);
            classes[place..=index].rotate_right(1);
            messages[place..=index].rotate_right(1);
        }
        messages[self.direct.len()..].split_at_mut(self.staged.len())
    }
}

impl NcclBackend {
    /// With no `stream`, whatever is on a GPU is ready, and goes through host memory.
    pub(crate) fn transfer(
        &mut self,
        mut sends: &mut [Outgoing<'_>],
        mut receives: &mut [Incoming<'_>],
        stream: Option<&DeviceStream>,
        wait: &Wait<'_>,
    ) -> Result<()> {
        while !(sends.is_empty() && receives.is_empty()) {
            self.comm.check_usable()?;
            let (tx, rx, stuck) = self.negotiate(sends, receives, stream.is_some(), wait)?;
            if let Some(stream) = stream {
                let stages = tx.staged.iter().any(|&index| sends[index].on_device().is_some())
                    || rx.staged.iter().any(|&index| receives[index].on_device().is_some());
                if stages {
                    stream.drain(wait)?;
                }
                self.queue_messages(direct_ops((sends, &tx), (receives, &rx))?, stream, wait)?;
                tx.direct.iter().for_each(|&index| mark_sent(&mut sends[index]));
                rx.direct.iter().for_each(|&index| receives[index].mark_queued());
            }
            let (staged_sends, staged_receives);
            (staged_sends, sends) = tx.arrange(sends);
            (staged_receives, receives) = rx.arrange(receives);
            let piece = PIECE_BYTES.min(self.chunk_limit);
            match &mut self.host_path {
                HostPath::Host(host) => host.exchange(staged_sends, staged_receives, wait)?,
                HostPath::Nccl(staging) => {
                    carry(staging, staged_sends, staged_receives, piece, wait)?
                }
            }
            if !stuck.is_empty() {
                wait.until(&mut Deadlock(stuck))?;
            }
        }
        Ok(())
    }

    /// Queues sends and receives, which each have their peer. Each pair of ranks agrees on a timestamp.
    fn queue_messages(
        &mut self,
        ops: Vec<(usize, Op<'_>)>,
        stream: &DeviceStream,
        wait: &Wait<'_>,
    ) -> Result<()> {
        if !self.ordered || ops.is_empty() {
            return self.comm.queue(
                &ops.into_iter().map(|(_, op)| op).collect::<Vec<_>>(),
                stream,
                wait,
            );
        }
        let peers: BTreeSet<usize> = ops.iter().map(|(peer, _)| *peer).collect();
        let (proposal, peers) = (Proposal::propose(), Vec::from_iter(peers));
        let theirs = self.swap(&peers, &proposal.timestamp.repeat(peers.len()), wait)?;
        let theirs: &[Timestamp] = theirs.as_chunks().0;
        let timestamp =
            |peer| proposal.timestamp.max(theirs[peers.partition_point(|&other| other < peer)]);
        let ops = ops.into_iter().map(|(peer, op)| (timestamp(peer), op)).collect();
        self.queue_in_order(&proposal, ops, stream, wait)
    }

    /// Swaps headers. Returns the sends and the receives that move now, and the peers with which
    /// nothing can.
    fn negotiate(
        &mut self,
        sends: &[Outgoing<'_>],
        receives: &mut [Incoming<'_>],
        direct: bool,
        wait: &Wait<'_>,
    ) -> Result<(Batch, Batch, Vec<MissingRank>)> {
        let mut next: BTreeMap<usize, (Option<usize>, Option<usize>)> = BTreeMap::new();
        for (index, send) in sends.iter().enumerate() {
            next.entry(send.peer()).or_default().0.get_or_insert(index);
        }
        for (index, receive) in receives.iter().enumerate() {
            next.entry(receive.peer()).or_default().1.get_or_insert(index);
        }
        let memory = |on_device: bool| if direct && on_device { DEVICE } else { HOST };
        let mut ours = vec![0; next.len() * HEADER_BYTES];
        for (header, (send, receive)) in ours.chunks_mut(HEADER_BYTES).zip(next.values()) {
            if let Some(send) = send.map(|index| &sends[index]) {
                header[0] = memory(send.on_device().is_some());
                send.describe(&mut header[8..]);
            }
            header[1] = receive.map_or(NOTHING, |i| memory(receives[i].takes_device_memory()));
        }

        let peers: Vec<usize> = next.keys().copied().collect();
        let theirs = self.swap(&peers, &ours, wait)?;

        let (mut tx, mut rx, mut stuck) = (Batch::default(), Batch::default(), Vec::new());
        let headers = ours.chunks(HEADER_BYTES).zip(theirs.chunks(HEADER_BYTES));
        for ((rank, (send, receive)), (ours, theirs)) in next.into_iter().zip(headers) {
            let (sent, got) =
                (tx.add(send, ours[0], theirs[1]), rx.add(receive, theirs[0], ours[1]));
            // A host channel carries the envelope again, with the message.
            if let (Some(index), Some(direct)) = (receive, got)
                && (direct || matches!(self.host_path, HostPath::Nccl(_)))
            {
                receives[index].open(&theirs[8..])?;
            }
            if sent.is_none() && got.is_none() {
                let doing = if send.is_some() { "in a send to" } else { "in a recv from" };
                stuck.push(MissingRank {
                    rank,
                    doing: Some(format!("{doing} rank {}", self.position.rank)),
                });
            }
        }
        Ok((tx, rx, stuck))
    }
}

fn direct_ops<'a>(
    (sends, tx): (&'a [Outgoing<'_>], &Batch),
    (receives, rx): (&'a [Incoming<'_>], &Batch),
) -> Result<Vec<(usize, Op<'a>)>> {
    let mut ops = Vec::new();
    let mut add = |span: Option<Span<'a>>, peer, op: fn(Span<'a>, usize) -> Op<'a>| {
        let span =
            span.ok_or_else(|| Error::backend("a peer's header contradicts its envelope"))?;
        ops.extend((!span.is_empty()).then(|| (peer, op(span, peer))));
        Result::Ok(())
    };
    tx.direct.iter().try_for_each(|&i| add(sends[i].on_device(), sends[i].peer(), Op::Send))?;
    rx.direct
        .iter()
        .try_for_each(|&i| add(receives[i].on_device(), receives[i].peer(), Op::Recv))?;
    Ok(ops)
}

fn mark_sent(send: &mut Outgoing<'_>) {
    send.advance(send.remaining());
}

/// Moves messages whose envelopes are known, a piece of each at a time.
fn carry(
    staging: &mut HostStaging,
    sends: &mut [Outgoing<'_>],
    receives: &mut [Incoming<'_>],
    piece: usize,
    wait: &Wait<'_>,
) -> Result<()> {
    sends.iter_mut().for_each(|send| send.advance(0));
    while !(sends.iter().all(Outgoing::is_done) && receives.iter().all(Incoming::is_done)) {
        let (mut given, mut outward) = (Vec::new(), Vec::new());
        for send in sends.iter_mut().filter(|send| !send.is_done()) {
            let len = send.remaining().min(piece);
            given.extend_from_slice(send.segment(len)?);
            outward.push((send.peer(), len));
            send.advance(len);
        }
        let unfinished: Vec<_> = receives.iter_mut().filter(|receive| !receive.is_done()).collect();
        let inward: Vec<_> =
            unfinished.iter().map(|r| (r.peer(), r.remaining().min(piece))).collect();
        let (got, mut at) = (staging.swap((&outward, &given), &inward, wait)?, 0);
        for (receive, (_, len)) in unfinished.into_iter().zip(inward) {
            receive.write(&got[at..at + len])?;
            at += len;
        }
    }
    Ok(())
}

/// Two ranks that both only send, or both only receive. As on any backend, it ends at the deadline.
struct Deadlock(Vec<MissingRank>);

impl Awaited for Deadlock {
    fn poll(&mut self) -> Result<Progress> {
        Ok(Progress::Blocked)
    }

    fn missing(&mut self) -> Vec<MissingRank> {
        self.0.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arranging_keeps_the_order_within_each_class() {
        let step = Batch { direct: vec![4, 1], staged: vec![5, 2] };
        let mut messages = [0, 1, 2, 3, 4, 5, 6];
        let (staged, later) = step.arrange(&mut messages);
        assert_eq!((&*staged, &*later), (&[2, 5][..], &[0, 3, 6][..]));
    }
}
