//! What NCCL's calls read, write and compute, once their stream reaches them.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;

use super::arithmetic::{Op, Type, reduce, reduce_part};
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

/// Runs a group. `regions` holds each call's input and output.
pub fn run(communicator: &Communicator, calls: &[Call], regions: &[Region]) -> Result<(), Aborted> {
    let mesh = &communicator.mesh;
    if fires("async-error") {
        communicator.status.store(fail(SYSTEM_ERROR, "an injected network error".into()), SeqCst);
        return Err(mesh.stall());
    }
    if fires("stall") {
        return Err(mesh.stall());
    }
    let (transfers, collectives): (Vec<_>, Vec<_>) =
        calls.iter().zip(regions.chunks(2)).partition(|(call, _)| call.is_transfer());
    collectives.into_iter().try_for_each(|(call, regions)| collective(mesh, call, regions))?;
    transfer(mesh, &transfers)
}

fn collective(mesh: &Mesh, call: &Call, regions: &[Region]) -> Result<(), Aborted> {
    let Call { kind, count, element, op, peer: root, .. } = *call;
    let label = format!("{kind:?} of {count} {element:?}, {op:?}, root {root}\n");
    let input = regions[0].read();
    for peer in 0..mesh.size {
        let part = match kind {
            Kind::Reduce | Kind::Gather if peer != root => &[][..],
            Kind::Scatter if mesh.rank != root => &[][..],
            Kind::ReduceScatter | Kind::AlltoAll | Kind::Scatter => {
                &input[peer * call.bytes()..][..call.bytes()]
            }
            _ => &input[..],
        };
        mesh.send(peer, Lane::Collective, &[label.as_bytes(), part].concat());
    }
    let mut parts = Vec::new();
    for peer in 0..mesh.size {
        // An aborted kernel stops waiting but goes on, and feeds its peers whatever its buffers hold.
        let stale = || [label.as_bytes(), &vec![0; input.len()]].concat();
        let message = match mesh.receive(peer, Lane::Collective) {
            Err(Aborted) if kind == Kind::AllReduce => stale(),
            message => message?,
        };
        let Some(part) = message.strip_prefix(label.as_bytes()) else {
            let theirs = message.split(|&byte| byte == b'\n').next().unwrap();
            let theirs = String::from_utf8_lossy(theirs);
            violation(format!("rank {peer} is in {theirs}, and rank {} in {label}", mesh.rank));
        };
        parts.push(part.to_vec());
    }
    let mut result = match kind {
        Kind::AllReduce => {
            let own = reduce_part(&parts, element, op, mesh.rank);
            mesh.all_gather(Lane::Collective, &own)?.concat()
        }
        Kind::Reduce | Kind::ReduceScatter => reduce(&parts, element, op),
        _ => parts.concat(),
    };
    if mesh.size == 1 && op == Op::Avg && *VERSION < 22907 {
        // Those versions can drop the tail of a one-rank average.
        result.truncate(result.len() / 16 * 16);
    }
    regions[1].write(&result);
    Ok(())
}

/// Each receive tells its sender that it is ready, and only then does the data move.
fn transfer(mesh: &Mesh, transfers: &[(&Call, &[Region])]) -> Result<(), Aborted> {
    for (call, _) in transfers.iter().filter(|(call, _)| call.kind == Kind::Recv) {
        mesh.send(call.peer, Lane::Ready, &call.bytes().to_le_bytes());
    }
    let lane = |call: &Call| if call.kind == Kind::Send { Lane::Ready } else { Lane::Data };
    let mut waiting: VecDeque<_> = transfers.iter().collect();
    while !waiting.is_empty() {
        let sources: Vec<_> = waiting.iter().map(|(call, _)| (call.peer, lane(call))).collect();
        let (index, message) = mesh.receive_any(&sources)?;
        let (call, regions) = waiting.remove(index).unwrap();
        if call.kind == Kind::Recv {
            regions[1].write(&message);
            continue;
        }
        let (sent, expected) = (call.bytes(), usize::from_le_bytes(message.try_into().unwrap()));
        if sent != expected {
            violation(format!("a send of {sent} bytes met a receive of {expected}"));
        }
        mesh.send(call.peer, Lane::Data, &regions[0].read());
    }
    Ok(())
}
