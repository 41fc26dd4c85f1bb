//! How the ranks of a large group learn that a round is complete, without each reading every
//! other's slot.
//!
//! A rank that has published its slot increments the count in its node of a combining tree. The
//! last child to arrive at a node merges the children's fingerprints, and moves up to the parent
//! node. The last to arrive at the root publishes the round's number and the verdict. So no rank
//! waits inside the tree, and all ranks poll a single cache line.
//!
//! The tree is only an optimisation. A rank may be stopped on its way up, so a rank that has to
//! sleep reads the slots' own sequence numbers instead. As with the slots, two trees take turns, so
//! a slow rank never meets the next round's counts.

use std::sync::atomic::Ordering::{Relaxed, Release};

use comm_core::backend::Fingerprint;

use crate::first_line::{read_fingerprint, write_fingerprint};
use crate::mapping::Memory;
use crate::protocol::{Round, Word};
use crate::region::Region;

// A node has the layout of a slot's header, with a count of arrivals in place of the sequence
// number. Node 0 is not part of the tree: it holds the verdict, and the number of the round that is
// complete. The levels follow from the bottom up.

/// The offset in a node of a word that is 1 if the fingerprints below it differ.
const DIFFER_AT: usize = 16;

const VERDICT_NODE: usize = 0;
const FIRST_TREE_NODE: usize = 1;

/// Records in the tree that this rank has published `round`, climbing for as long as this rank is
/// the last child to arrive at a node. Returns true if it was the last at the root, which means
/// that the round is complete.
pub(crate) fn arrive<M: Memory>(region: &Region<M>, round: Round) -> bool {
    let memory = &*region.memory;
    let geometry = region.geometry;
    let node_at = |node| geometry.node_at(node, round.slot());
    // The climb is at position `index` of a level with `width` entries. The bottom level is the
    // ranks' slots, for which `level_start` is `None`. On a higher level, `level_start` is the
    // number of the level's first node.
    let mut index = region.rank;
    let mut width = geometry.size;
    let mut level_start: Option<usize> = None;
    let mut parents_start = FIRST_TREE_NODE;
    loop {
        let parent = index / geometry.fan_in;
        let children = parent * geometry.fan_in..width.min((parent + 1) * geometry.fan_in);
        let count = memory.word(node_at(parents_start + parent));
        // The increment makes what each child has published visible to the last one.
        let arrived = count.increment() as usize;
        if arrived != children.len() {
            return false;
        }
        // Reset the count for the next round that uses this tree.
        count.set(0, Relaxed);

        let fingerprint_of = |child| match level_start {
            None => Some(read_fingerprint(memory, geometry.slot_at(child, round.slot()))),
            Some(start) => read_node(memory, node_at(start + child)),
        };
        // This becomes `None` as soon as two fingerprints differ.
        let mut merged = fingerprint_of(children.start);
        for child in children.start + 1..children.end {
            merged = match (merged, fingerprint_of(child)) {
                (Some(so_far), Some(next)) => so_far.merge(next),
                _ => None,
            };
        }

        width = width.div_ceil(geometry.fan_in);
        let is_root = width == 1;
        let at = node_at(if is_root { VERDICT_NODE } else { parents_start + parent });
        // If the fingerprints differ, the default is a filler: readers check `DIFFER_AT` first.
        write_fingerprint(memory, at, merged.unwrap_or_default());
        memory.word(at + DIFFER_AT).set(merged.is_none().into(), Relaxed);
        if is_root {
            // The store pairs with the load in `verdict`. The fence pairs with the fence in
            // `Doorbell::sleep_unless`.
            memory.word(at).set(round.number(), Release);
            M::Word::fence();
            return true;
        }
        index = parent;
        level_start = Some(parents_start);
        parents_start += width;
    }
}

/// Returns the merged fingerprint of the node at `at`, or `None` if those below it differ.
fn read_node(memory: &impl Memory, at: usize) -> Option<Fingerprint> {
    let differ = memory.word(at + DIFFER_AT).get(Relaxed) != 0;
    if differ { None } else { Some(read_fingerprint(memory, at)) }
}

/// Returns whether the ranks' fingerprints agree, or `None` if the tree has not yet found `round`
/// complete.
#[inline]
pub(crate) fn verdict<M: Memory>(region: &Region<M>, round: Round) -> Option<bool> {
    let at = region.geometry.node_at(VERDICT_NODE, round.slot());
    if !round.has(region.memory.word(at)) {
        return None;
    }
    Some(region.memory.word(at + DIFFER_AT).get(Relaxed) == 0)
}

#[cfg(test)]
#[allow(unsafe_code)]
mod tests {
    use std::cell::RefCell;
    use std::collections::HashSet;
    use std::sync::Arc;
    use std::sync::atomic::AtomicU32;

    use super::*;
    use crate::Node;
    use crate::first_line::CACHE_LINE;
    use crate::mapping::Mapping;
    use crate::region::Geometry;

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

    /// Run with `--nocapture`, it prints how many cache lines a round touches.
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
