//! How the ranks of a large group learn that a round is complete, without each reading every other's slot.
//!
//! A rank that has published counts itself at its node of a combining tree. The last of a node's children
//! merges their fingerprints and goes on to the node above, and the last at the root publishes the round with
//! its verdict. So no rank waits on the way, and all poll one line.
//!
//! It only saves work. A rank may be stopped on its way up, so one that has to sleep reads the slots' own
//! sequence numbers. Like the slots, there are two trees that take turns, so a late climber is never lapped.

use std::sync::atomic::Ordering::{Relaxed, Release};

use crate::mapping::Memory;
use crate::protocol::{Round, Word};
use crate::region::Region;
use crate::slots::{read_fingerprint, write_fingerprint};

// A node: its count, a fingerprint as in a slot, and whether those below it differ. The first is no part of
// the tree: in place of a count, it has the round that is complete.
const DIFFER_AT: usize = 16;

/// Counts this rank, which has published `round`. Returns whether that has completed it.
pub(crate) fn arrive<M: Memory>(region: &Region<M>, round: Round) -> bool {
    let (memory, geometry) = (&*region.memory, region.geometry);
    let node_at = |node| geometry.node_at(node, round.slot());
    let (mut index, mut width, mut first_node, mut first_child) =
        (region.rank, geometry.size, 1, None);
    loop {
        let parent = index / geometry.fan_in;
        let children = parent * geometry.fan_in..width.min((parent + 1) * geometry.fan_in);
        let count = memory.word(node_at(first_node + parent));
        // It orders what each child has published before what the last one reads and publishes.
        if count.increment() as usize != children.len() {
            return false;
        }
        count.set(0, Relaxed);
        let of = |child| match first_child.map(|first: usize| node_at(first + child)) {
            None => Some(read_fingerprint(memory, geometry.slot_at(child, round.slot()))),
            Some(at) => (memory.word(at + DIFFER_AT).get(Relaxed) == 0)
                .then(|| read_fingerprint(memory, at)),
        };
        let merged = children.map(of).reduce(|a, b| a?.merge(b?)).flatten();
        width = width.div_ceil(geometry.fan_in);
        let at = node_at(if width == 1 { 0 } else { first_node + parent });
        write_fingerprint(memory, at, merged.unwrap_or_default());
        memory.word(at + DIFFER_AT).set(merged.is_none().into(), Relaxed);
        if width == 1 {
            // Pairs with `verdict`, and the fence with a sleeper's.
            memory.word(at).set(round.number(), Release);
            M::Word::fence();
            return true;
        }
        (index, first_child, first_node) = (parent, Some(first_node), first_node + width);
    }
}

/// Whether the ranks' fingerprints agree, once the tree has found `round` complete.
#[inline]
pub(crate) fn verdict<M: Memory>(region: &Region<M>, round: Round) -> Option<bool> {
    let at = region.geometry.node_at(0, round.slot());
    round.has(region.memory.word(at)).then(|| region.memory.word(at + DIFFER_AT).get(Relaxed) == 0)
}

#[cfg(test)]
#[allow(unsafe_code)]
mod tests {
    use std::cell::RefCell;
    use std::collections::HashSet;
    use std::sync::Arc;
    use std::sync::atomic::AtomicU32;

    use comm_core::backend::Fingerprint;

    use super::*;
    use crate::Node;
    use crate::mapping::Mapping;
    use crate::region::{CACHE_LINE, Geometry};

    thread_local! {
        static LINES: RefCell<HashSet<usize>> = RefCell::default();
    }

    /// Notes the lines of the words that are used.
    struct Counted(Arc<Mapping>);

    impl Memory for Counted {
        type Word = AtomicU32;

        fn word(&self, at: usize) -> &AtomicU32 {
            LINES.with_borrow_mut(|lines| lines.insert(at / CACHE_LINE));
            self.0.word(at)
        }

        fn get_u64(&self, at: usize) -> u64 {
            self.0.get_u64(at)
        }

        fn set_u64(&self, at: usize, value: u64) {
            self.0.set_u64(at, value);
        }

        unsafe fn bytes(&self, _: usize, _: usize) -> &[u8] {
            unreachable!("the tree has no payload")
        }

        unsafe fn bytes_mut(&self, _: usize, _: usize) -> &mut [u8] {
            unreachable!("the tree has no payload")
        }
    }

    /// Run with `--nocapture`, it prints the counts in `docs/performance.md`.
    #[test]
    fn a_round_costs_a_rank_logarithmic_lines_and_any_odd_rank_is_seen() {
        for size in [9, 64, 65, 256] {
            let nodes = Node::for_threads(size).unwrap();
            let offset = nodes[0].reserve(size).unwrap();
            let mapping =
                nodes[0].arena().map(offset, Geometry::of(size).slot_at(size, 0)).unwrap();
            let memory = Arc::new(Counted(mapping));
            let attach = |(rank, node)| {
                Region::over(
                    memory.clone(),
                    Arc::new(node),
                    offset,
                    (0..size).collect(),
                    rank,
                    <_>::default(),
                )
            };
            let regions: Vec<_> = nodes.into_iter().enumerate().flat_map(attach).collect();
            let (mut round, mut most, mut all) = (Round::default(), 0, 0);
            for odd in (0..size).step_by(7).chain([size - 1, size]) {
                (round, all) = (round.next(), 0);
                // Each time, another rank is the last.
                for region in regions.iter().cycle().skip(odd + 3).take(size) {
                    assert_eq!(verdict(region, round), None);
                    LINES.take();
                    let own = Fingerprint { call: (region.rank == odd).into(), shape: 0 };
                    write_fingerprint(
                        &*memory,
                        region.geometry.slot_at(region.rank, round.slot()),
                        own,
                    );
                    assert_eq!(arrive(region, round), verdict(region, round).is_some());
                    let lines = LINES.take().len();
                    (most, all) = (most.max(lines), all + lines);
                }
                assert_eq!(verdict(&regions[0], round), Some(odd == size));
            }
            println!("{size} ranks: {all} lines in all, and {most} at most for a rank");
            assert!(
                all <= 5 * size && most <= 2 + 8 * (1 + (size - 1).ilog(8) as usize),
                "{all} {most}"
            );
        }
    }
}
