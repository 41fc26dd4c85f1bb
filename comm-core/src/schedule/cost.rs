//! Counts the steps and bytes of the real schedules for 1,024 ranks. Run with `--nocapture`, it
//! prints a table of them.

use super::*;
use crate::backend::{Fingerprint, Parts, Verdict};
use crate::base::{DType, ReduceOp};
use crate::kernel::Reduction;

const RANKS: usize = 1024;
const PER_MACHINE: usize = 8;

/// A wire on which every peer agrees, and that only counts.
struct Counter {
    steps: usize,
    sent: usize,
    /// Of `sent`, the bytes that leave machine 0.
    networked: usize,
    agreement: (Vec<u8>, Vec<u8>),
}

impl Counter {
    fn count(&mut self, to: usize, len: usize) {
        self.sent += len;
        self.networked += if to < PER_MACHINE { 0 } else { len };
    }
}

impl Wire for Counter {
    fn agreement_buffers(&mut self) -> (&mut [u8], &[u8]) {
        (&mut self.agreement.0, &self.agreement.1)
    }

    fn swap_agreement(&mut self, to: Option<usize>, len: usize, _: Option<usize>) -> Result<()> {
        self.agreement.1[..len].copy_from_slice(&self.agreement.0[..len]);
        self.steps += 1;
        if let Some(to) = to {
            self.count(to, len);
        }
        Ok(())
    }

    fn transfer(
        &mut self,
        sends: &[(usize, &[u8])],
        receives: &mut [(usize, &mut [u8])],
    ) -> Result<()> {
        let moved =
            sends.iter().any(|s| !s.1.is_empty()) || receives.iter().any(|r| !r.1.is_empty());
        self.steps += usize::from(moved);
        for (to, bytes) in sends {
            self.count(*to, bytes.len());
        }
        Ok(())
    }

    /// A call within the machine counts as a step, unless it overlaps with a transfer. It sends all
    /// of its buffer except this rank's part.
    fn transfer_during(
        &mut self,
        sends: &[(usize, &[u8])],
        receives: &mut [(usize, &mut [u8])],
        meanwhile: &mut [LocalCall<'_>],
    ) -> Result<()> {
        self.steps += meanwhile.len() * usize::from(sends.is_empty());
        let whole = meanwhile.iter().map(|(_, data)| data.source().len()).sum::<usize>();
        self.count(0, whole - whole / PER_MACHINE);
        self.transfer(sends, receives)
    }
}

/// Runs `operation` on each rank of the first machine. Returns the most steps that a rank takes,
/// the most bytes that a rank sends, and the total bytes that leave the machine.
fn cost(operation: &str, len: usize) -> (usize, usize, usize) {
    let sum = Reduction::new(DType::F32, ReduceOp::Sum, RANKS).unwrap();
    let part = len / RANKS;
    let parts = Parts::Even(part);
    let (pattern, input, out) = match operation {
        "all-reduce" => (Pattern::AllReduce(sum), None, len),
        "reduce" => (Pattern::Reduce { reduction: sum, root: RANKS - 1 }, None, len),
        "reduce-scatter" => (Pattern::ReduceScatter(sum, parts), Some(len), part),
        "all-gather" => (Pattern::AllGather(parts), Some(part), len),
        "broadcast" => (Pattern::Broadcast { root: 0 }, None, len),
        _ => (Pattern::AllToAll { send: parts, recv: parts, longest: part }, Some(len), len),
    };
    let layout: Vec<usize> = (0..RANKS).map(|rank| rank / PER_MACHINE).collect();
    let mut source = Scratch::default();
    let mut target = Scratch::default();
    let mut steps = 0;
    let mut sent = 0;
    let mut networked = 0;
    for rank in 0..PER_MACHINE {
        let agreement = (vec![0; AGREEMENT_BYTES], vec![0; AGREEMENT_BYTES]);
        let mut wire = Counter { steps: 0, sent: 0, networked: 0, agreement };
        let buffers =
            Buffers { input: input.map(|len| &*source.take(len)), output: target.take(out) };
        let call = Call::internal(pattern, Fingerprint::default());
        let verdict = Scheduler::new(Topology::new(&layout, rank)).run(&mut wire, &call, buffers);
        assert_eq!(verdict.unwrap(), Verdict::Done);
        steps = steps.max(wire.steps);
        sent = sent.max(wire.sent);
        networked += wire.networked;
    }
    (steps, sent, networked)
}

#[test]
fn a_thousand_ranks_take_logarithmic_steps_and_the_least_bytes() {
    const LOG: usize = RANKS.ilog2() as usize;
    println!("| operation | bytes | steps | sent by a rank | sent out of a machine |");
    // The agreement passes through a machine's ranks twice, and only its first sends anything out.
    const LOCAL: usize = PER_MACHINE.ilog2() as usize;
    let (steps, _, networked) = cost("all-reduce", 8);
    assert_eq!((steps, networked), (LOG + LOCAL, 16 * (LOG - LOCAL) + 8 * (RANKS - PER_MACHINE)));
    let operations = [
        ("all-reduce", 2),
        ("reduce", 2),
        ("reduce-scatter", 1),
        ("all-gather", 1),
        ("broadcast", 2),
        ("all-to-all", 8),
    ];
    for (operation, buffers_networked) in operations {
        for len in [8, 4 << 10, 1 << 20, 16 << 20] {
            if len < RANKS && !["all-reduce", "broadcast"].contains(&operation) {
                continue;
            }
            let (steps, sent, networked) = cost(operation, len);
            println!("| {operation} | {len} | {steps} | {sent} | {networked} |");
            if len <= 1 << 20 {
                assert!(steps <= 3 * LOG + LOCAL, "{operation} of {len} takes {steps} steps");
            } else {
                assert!(networked <= buffers_networked * len + 2048, "{operation}: {networked}");
            }
        }
    }
}
