//! The schedules on more ranks and layouts than `mpirun` could try, over a wire of threads.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use crate::backend::{Fingerprint, Gathered, Parts, Verdict};
use crate::base::{DType, ReduceOp};
use crate::kernel::Reduction;
use bytemuck::{cast_slice, cast_slice_mut};

use super::*;

/// Each message comes with a way to say that it was taken, since a real send may wait for that.
type Message = (Vec<u8>, Sender<()>);

struct Threads {
    to: Vec<Sender<Message>>,
    from: Vec<Receiver<Message>>,
    agreement: (Vec<u8>, Vec<u8>),
    /// The ranks on this machine, and this one's index among them.
    local: (Vec<usize>, usize),
}

const DEADLOCK: Duration = Duration::from_secs(60);

impl Threads {
    fn post(&self, to: usize, bytes: &[u8]) -> Receiver<()> {
        let (taken, receipt) = channel();
        self.to[to].send((bytes.to_vec(), taken)).unwrap();
        receipt
    }

    fn take(&self, from: usize) -> Vec<u8> {
        let (bytes, taken) = self.from[from].recv_timeout(DEADLOCK).unwrap();
        taken.send(()).unwrap();
        bytes
    }
}

impl Wire for Threads {
    fn agreement_buffers(&mut self) -> (&mut [u8], &[u8]) {
        (&mut self.agreement.0, &self.agreement.1)
    }

    fn swap_agreement(&mut self, to: Option<usize>, len: usize, from: Option<usize>) -> Result<()> {
        let receipt = to.map(|to| self.post(to, &self.agreement.0[..len]));
        let heard = from.map(|from| self.take(from)).unwrap_or_default();
        self.agreement.1[..heard.len()].copy_from_slice(&heard);
        receipt.inspect(|receipt| receipt.recv_timeout(DEADLOCK).unwrap());
        Ok(())
    }

    fn transfer(
        &mut self,
        sends: &[(usize, &[u8])],
        receives: &mut [(usize, &mut [u8])],
    ) -> Result<()> {
        let sends = sends.iter().filter(|(_, bytes)| !bytes.is_empty());
        let receipts: Vec<_> = sends.map(|(to, bytes)| self.post(*to, bytes)).collect();
        for (from, room) in receives.iter_mut().filter(|(_, room)| !room.is_empty()) {
            room.copy_from_slice(&self.take(*from));
        }
        receipts.iter().for_each(|receipt| receipt.recv_timeout(DEADLOCK).unwrap());
        Ok(())
    }

    fn transfer_during(
        &mut self,
        sends: &[(usize, &[u8])],
        receives: &mut [(usize, &mut [u8])],
        meanwhile: &mut [LocalCall<'_>],
    ) -> Result<()> {
        let (ranks, rank) = &self.local;
        for (pattern, data) in meanwhile {
            let call = Gathered { pattern: *pattern, rank: *rank, size: ranks.len() };
            let mut own = vec![0; call.share(*rank, data)];
            call.offer(data, &mut own);
            let receipts: Vec<_> = ranks.iter().map(|&to| self.post(to, &own)).collect();
            let all: Vec<_> = ranks.iter().map(|&from| self.take(from)).collect();
            call.finish(
                |of| &all[of],
                Buffers { output: data.output, ..*data },
                &mut Reducer::default(),
            );
            receipts.iter().for_each(|receipt| receipt.recv_timeout(DEADLOCK).unwrap());
        }
        self.transfer(sends, receives)
    }
}

fn on_each_rank(layout: &[usize], body: impl Fn(usize, &mut Scheduler, &mut Threads) + Sync) {
    let agreement = || (vec![0; AGREEMENT_BYTES], vec![0; AGREEMENT_BYTES]);
    let wire = |rank| {
        let topology = Topology::new(layout, rank);
        let local = (topology.local().ranks.to_vec(), topology.local().me);
        Threads { to: Vec::new(), from: Vec::new(), agreement: agreement(), local }
    };
    let mut wires: Vec<Threads> = (0..layout.len()).map(wire).collect();
    for (from, to) in (0..layout.len()).flat_map(|from| (0..layout.len()).map(move |to| (from, to)))
    {
        let (sender, receiver) = channel();
        wires[from].to.push(sender);
        wires[to].from.push(receiver);
    }
    std::thread::scope(|scope| {
        for (rank, mut wire) in wires.into_iter().enumerate() {
            let body = &body;
            scope.spawn(move || {
                body(rank, &mut Scheduler::new(Topology::new(layout, rank)), &mut wire)
            });
        }
    });
}

fn layouts() -> Vec<Vec<usize>> {
    let flat = [1, 2, 3, 6, 7, 11].map(|size| (0..size).collect());
    let mixed: [&[usize]; 4] =
        [&[0, 0, 1, 1], &[0, 0, 0, 1], &[5, 2, 9, 5, 2, 9], &[0, 1, 1, 2, 1, 0, 1, 2, 1, 2]];
    flat.into_iter().chain(mixed.map(<[usize]>::to_vec)).collect()
}

fn value(rank: usize, at: usize) -> u32 {
    (rank as u32 + 1)
        .wrapping_mul(0x9e37_79b9)
        .wrapping_add((at as u32).wrapping_mul(40_503 + rank as u32))
}

/// Runs every pattern with parts of about `part` elements.
fn check(rank: usize, size: usize, part: usize, mut run: impl FnMut(Pattern<'_>, Buffers<'_>)) {
    let (len, root) = (part * size, part % size);
    let sum = Reduction::new(DType::U32, ReduceOp::Sum, size).unwrap();
    let of = |rank, range: Range<usize>| range.map(|at| value(rank, at)).collect::<Vec<u32>>();
    let total = |range: Range<usize>| -> Vec<u32> {
        range.map(|at| (0..size).map(|rank| value(rank, at)).fold(0, u32::wrapping_add)).collect()
    };
    let mut expect = |pattern: Pattern<'_>, input: Option<Vec<u32>>, expected: Vec<u32>| {
        let mut out = of(rank, 0..expected.len());
        run(
            pattern,
            Buffers { input: input.as_deref().map(cast_slice), output: cast_slice_mut(&mut out) },
        );
        assert_eq!(out, expected, "{pattern:?} on rank {rank} of {size}, parts of {part}");
    };
    let at_root = |data: Vec<u32>| if rank == root { data } else { Vec::new() };

    expect(Pattern::AllReduce(sum), None, total(0..len + 1));
    expect(Pattern::AllReduce(sum), Some(of(rank, 0..part)), total(0..part));
    let reduced = if rank == root { total(0..len) } else { of(rank, 0..len) };
    expect(Pattern::Reduce { reduction: sum, root }, None, reduced);
    expect(Pattern::Broadcast { root }, None, of(root, 0..len + 1));
    let gathered = (0..size).flat_map(|rank| of(rank, 0..part)).collect();
    expect(Pattern::Gather { root }, Some(of(rank, 0..part)), at_root(gathered));
    let scattered = of(root, Parts::Even(part).range(rank));
    expect(Pattern::Scatter { root }, Some(at_root(of(root, 0..len))), scattered);

    let counts = |from: usize| boundaries((0..size).map(move |to| (from + 2 * to) % 3 * part));
    let bytes = |ends: &[usize]| ends.iter().map(|end| 4 * end).collect::<Vec<_>>();
    let (ends, byte_ends) = (counts(1), bytes(&counts(1)));
    let own = Parts::Uneven(&ends).range(rank);
    let all = (0..size).flat_map(|rank| of(rank, Parts::Uneven(&ends).range(rank))).collect();
    expect(Pattern::AllGather(Parts::Uneven(&byte_ends)), Some(of(rank, own.clone())), all);
    let pattern = Pattern::ReduceScatter(sum, Parts::Uneven(&byte_ends));
    expect(pattern, Some(of(rank, 0..ends[size])), total(own));

    let from = |from| of(from, Parts::Uneven(&counts(from)).range(rank));
    let (send, recv) =
        (bytes(&counts(rank)), boundaries((0..size).map(|rank| 4 * from(rank).len())));
    let (send, recv) = (Parts::Uneven(&send), Parts::Uneven(&recv));
    let pattern = Pattern::AllToAll { send, recv, longest: 8 * part };
    expect(pattern, Some(of(rank, 0..counts(rank)[size])), (0..size).flat_map(from).collect());
}

#[test]
fn every_pattern_is_right_on_every_layout() {
    for layout in layouts() {
        on_each_rank(&layout, |rank, scheduler, wire| {
            for (part, chunk_limit) in [(0, 64), (1, 64), (5, 64), (37, 64), (3, 4096), (200, 1024)]
            {
                for reproducible in [false, true] {
                    check(rank, layout.len(), part, |pattern, buffers| {
                        let fingerprint = Fingerprint::default();
                        let call = Call { pattern, fingerprint, reproducible, chunk_limit };
                        assert_eq!(scheduler.run(wire, &call, buffers).unwrap(), Verdict::Done);
                    });
                }
            }
        });
    }
}

#[test]
fn one_odd_rank_is_seen_by_all_and_nothing_is_written() {
    for layout in layouts().into_iter().filter(|layout| layout.len() > 1) {
        on_each_rank(&layout, |rank, scheduler, wire| {
            for odd in 0..layout.len() {
                let mut data = vec![rank as u8; if rank == odd { 1 << 20 } else { 100 }];
                let fingerprint = Fingerprint::internal("test", data.len());
                let call = Call::internal(Pattern::Broadcast { root: 0 }, fingerprint);
                let verdict = scheduler.run(wire, &call, Buffers::in_place(&mut data)).unwrap();
                assert_eq!(verdict, Verdict::Differ);
                assert!(data.iter().all(|&byte| byte == rank as u8));
            }
        });
    }
}
