//! What NCCL's calls read, write and compute, once their stream reaches them.

use std::sync::atomic::Ordering::SeqCst;

use super::arithmetic::{Op, Type, part_of, reduce, reduce_part};
use super::communicator::{Communicator, fail};
use super::mesh::{Aborted, Lane, Mesh};
use super::{SYSTEM_ERROR, VERSION};
use crate::control::{fires, violation};
use crate::driver::memory::{Access, Region};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    AlltoAll,
    Gather,
    Scatter,
    Send,
    Recv,
}

#[derive(Clone)]
pub struct Call {
    pub name: &'static str,
    pub kind: Kind,
    pub input: u64,
    pub output: u64,
    pub count: usize,
    pub element: Type,
    pub op: Op,
    /// The root of a collective, or the other end of a transfer.
    pub peer: usize,
}

impl Call {
    pub fn is_transfer(&self) -> bool {
        matches!(self.kind, Kind::Send | Kind::Recv)
    }

    /// Whether it has a short call's algorithm, and fits in NCCL's buffers.
    pub fn is_short(&self) -> bool {
        self.bytes() <= 64 << 10
    }

    fn bytes(&self) -> usize {
        self.count.saturating_mul(self.element.bytes())
    }

    /// The input and the output on `rank`.
    pub fn accesses(&self, rank: usize, size: usize) -> [Access; 2] {
        let root = usize::from(rank == self.peer);
        let (inputs, outputs) = match self.kind {
            Kind::AllReduce => (1, 1),
            Kind::Reduce => (1, root),
            Kind::Broadcast => (root, 1),
            Kind::AllGather => (1, size),
            Kind::ReduceScatter => (size, 1),
            Kind::AlltoAll => (size, size),
            Kind::Gather => (1, size * root),
            Kind::Scatter => (size * root, 1),
            Kind::Send => (1, 0),
            Kind::Recv => (0, 1),
        };
        let bytes = |parts| self.bytes().saturating_mul(parts);
        [Access::read(self.input, bytes(inputs)), Access::write(self.output, bytes(outputs))]
    }

    /// Whether the buffers overlap in the one way that NCCL allows.
    pub fn is_in_place(&self, rank: usize) -> bool {
        let own = (rank * self.bytes()) as u64;
        match self.kind {
            Kind::AllReduce | Kind::Reduce | Kind::Broadcast => self.input == self.output,
            Kind::AllGather | Kind::Gather => self.input == self.output + own,
            Kind::ReduceScatter | Kind::Scatter => self.output == self.input + own,
            Kind::AlltoAll | Kind::Send | Kind::Recv => false,
        }
    }
}

/// The injected faults of one kernel. They are drawn at its launch, so that a test can aim one at a call
/// whatever is still queued before that.
pub struct Faults {
    has_network_error: bool,
    stalls: bool,
}

impl Faults {
    pub fn draw() -> Self {
        Self { has_network_error: fires("async-error"), stalls: fires("stall") }
    }
}

/// Runs a group. `regions` holds each call's input and output.
///
/// An abort does not stop it. It stops waiting, takes stale bytes for those that have not come, and feeds
/// its peers with them.
pub fn run(communicator: &Communicator, calls: &[Call], regions: &[Region], faults: Faults) {
    let mesh = &communicator.mesh;
    if faults.has_network_error {
        communicator.status.store(fail(SYSTEM_ERROR, "an injected network error".into()), SeqCst);
        mesh.stall();
    }
    if faults.stalls {
        mesh.stall();
    }
    let (mut transfers, collectives): (Vec<_>, Vec<_>) =
        calls.iter().zip(regions.chunks(2)).partition(|(call, _)| call.is_transfer());
    collectives.into_iter().for_each(|(call, regions)| collective(mesh, call, regions));
    // NCCL promises that a group's transfers progress independently. But it takes them in rounds, and a
    // round may wait for an earlier one on the same channel. Here every round waits for the one before.
    let round_of = |call: &Call| match call.kind {
        Kind::Send => (call.peer + mesh.size - mesh.rank) % mesh.size,
        _ => (mesh.rank + mesh.size - call.peer) % mesh.size,
    };
    transfers.sort_by_key(|(call, _)| round_of(call));
    for round in transfers.chunk_by(|(a, _), (b, _)| round_of(a) == round_of(b)) {
        transfer(mesh, round);
    }
}

fn stale(len: usize) -> Vec<u8> {
    vec![0x55; len]
}

/// What a kernel passes on of its input.
fn outgoing(mesh: &Mesh, region: &Region) -> Vec<u8> {
    let input = region.read();
    if mesh.is_aborted() { stale(input.len()) } else { input }
}

/// A rank waits only for those that it needs data from, so the root of a broadcast waits for none.
fn collective(mesh: &Mesh, call: &Call, regions: &[Region]) {
    let Call { kind, count, element, op, peer: root, .. } = *call;
    let label = format!("{kind:?} of {count} {element:?}, {op:?}, root {root}\n");
    let flows = |from: usize, to: usize| match kind {
        Kind::Reduce | Kind::Gather => to == root,
        Kind::Broadcast | Kind::Scatter => from == root,
        _ => true,
    };
    let send =
        |peer, part: &[u8]| mesh.send(peer, Lane::Collective, &[label.as_bytes(), part].concat());
    let receive = |peer, len| {
        let Ok(message) = mesh.receive(peer, Lane::Collective) else { return stale(len) };
        let Some(part) = message.strip_prefix(label.as_bytes()) else {
            let theirs = message.split(|&byte| byte == b'\n').next().unwrap();
            let theirs = String::from_utf8_lossy(theirs);
            violation(format!("rank {peer} is in {theirs}, and rank {} in {label}", mesh.rank));
        };
        part.to_vec()
    };
    let (input, len, ranks) = (outgoing(mesh, &regions[0]), call.bytes(), 0..mesh.size);
    for peer in ranks.clone().filter(|&peer| flows(mesh.rank, peer)) {
        let is_divided = matches!(kind, Kind::ReduceScatter | Kind::AlltoAll | Kind::Scatter);
        send(peer, if is_divided { &input[peer * len..][..len] } else { &input });
    }
    let sources = ranks.clone().filter(|&peer| flows(peer, mesh.rank));
    let parts: Vec<_> = sources.map(|peer| receive(peer, len)).collect();
    let mut result = match kind {
        _ if parts.is_empty() => return,
        // The root only copies, whatever its peers get.
        Kind::Broadcast if mesh.rank == root => regions[0].read(),
        Kind::AllReduce => {
            let own = reduce_part(&parts, element, op, mesh.rank);
            ranks.clone().for_each(|peer| send(peer, &own));
            let len = |peer| part_of(count, peer, mesh.size).len() * element.bytes();
            ranks.map(|peer| receive(peer, len(peer))).collect::<Vec<_>>().concat()
        }
        Kind::Reduce | Kind::ReduceScatter => reduce(&parts, element, op),
        _ => parts.concat(),
    };
    if mesh.size == 1 && op == Op::Avg && *VERSION < 22907 {
        // Those versions can drop the tail of a one-rank average.
        result.truncate(result.len() / 16 * 16);
    }
    regions[1].write(&result);
}

/// A short send fits in NCCL's buffers, and ends as soon as the sends before it to that peer have. A long
/// one waits until its receive is ready.
fn transfer(mesh: &Mesh, transfers: &[(&Call, &[Region])]) {
    let send = |call: &Call, regions: &[Region]| {
        mesh.send(call.peer, Lane::Data, &outgoing(mesh, &regions[0]));
    };
    for (call, _) in transfers {
        if call.kind == Kind::Recv && !call.is_short() {
            mesh.send(call.peer, Lane::Ready, &[]);
        }
    }
    let mut waiting = transfers.to_vec();
    let lane = |call: &Call| if call.kind == Kind::Send { Lane::Ready } else { Lane::Data };
    while let Some((first, _)) = waiting.first() {
        let sources: Vec<_> = waiting.iter().map(|(call, _)| (call.peer, lane(call))).collect();
        let can_go_at_once = |&index: &usize| {
            let (call, _) = waiting[index];
            call.kind == Kind::Send
                && call.is_short()
                && !sources[..index].contains(&sources[index])
        };
        let (index, message) = match (0..waiting.len()).find(can_go_at_once) {
            Some(index) => (index, Vec::new()),
            None => mesh.receive_any(&sources).unwrap_or_else(|Aborted| (0, stale(first.bytes()))),
        };
        let (call, regions) = waiting.remove(index);
        match (call.kind, message.len(), call.bytes()) {
            (Kind::Send, ..) => send(call, regions),
            (_, sent, expected) if sent == expected => regions[1].write(&message),
            (_, sent, expected) => {
                violation(format!("a send of {sent} bytes met a receive of {expected}"))
            }
        }
    }
}
