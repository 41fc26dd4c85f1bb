//! The round that opens every collective. A small collective needs nothing more.
//!
//! The round is an all-gather whose steps depend only on which ranks share a machine:
//!
//! 1. On each machine, the inputs go up a binomial tree to the machine's first rank.
//! 2. Those first ranks exchange them in the `circulant` pattern. No other rank uses the network.
//! 3. The inputs of all ranks come down the trees again.
//!
//! Each message is a header and then inputs. The header merges the fingerprints that the sender has
//! seen so far. The inputs are those of the sender and of the ranks that follow it. A small call is
//! then finished locally from all inputs, in rank order. A large call sends headers only.
//!
//! The header is little-endian. It has the fingerprint's call (8 bytes) and shape (4 bytes), and
//! then a flag (4 bytes) that is 1 if two fingerprints have differed.

use std::ops::Range;

use super::{Execution, Team, circulant};
use crate::backend::{Buffers, Fingerprint, Gathered, Parts, Pattern, Verdict};
use crate::base::Result;

const HEADER: usize = 16;
/// The length of the fingerprint at the start of a header. The flag follows it.
const FINGERPRINT_BYTES: usize = 12;

/// A call is small if all ranks' inputs together are no more than this.
const SMALL_CALL_BYTES: usize = 128 << 10;

/// The length of the longest agreement message.
pub const AGREEMENT_BYTES: usize = HEADER + SMALL_CALL_BYTES;

/// Writes a header. `merged` is `None` if two fingerprints have differed.
fn encode(merged: Option<Fingerprint>) -> [u8; HEADER] {
    let mut header = [0; HEADER];
    match merged {
        Some(fingerprint) => header[..FINGERPRINT_BYTES].copy_from_slice(&fingerprint.to_bytes()),
        None => header[FINGERPRINT_BYTES] = 1,
    }
    header
}

/// Reads a header. Returns `None` if its sender has seen two fingerprints differ.
fn decode(message: &[u8]) -> Option<Fingerprint> {
    let (fingerprint, rest) = message.split_first_chunk::<FINGERPRINT_BYTES>()?;
    let flag = u32::from_le_bytes(*rest.first_chunk()?);
    if flag != 0 {
        return None;
    }
    Some(Fingerprint::from_bytes(*fingerprint))
}

/// The offset of each rank's input among the gathered inputs, in the topology's `rotated` order. A
/// last entry gives the total length.
#[derive(Default)]
pub(super) struct InputOffsets(Vec<usize>);

impl InputOffsets {
    /// Computes the offsets for this call, or returns `None` if the call is too large to travel
    /// inside the agreement. Ranks whose fingerprints agree get the same answer.
    pub fn of(&mut self, run: &Execution<'_>, data: &Buffers<'_>) -> Option<&Self> {
        let mut total = 0usize;
        self.0.clear();
        self.0.push(0);
        for &rank in &run.topology.rotated {
            total = total.saturating_add(run.gathered().share(rank, data));
            self.0.push(total);
        }
        // An uneven all-to-all never counts as small, because a rank does not know how long the
        // other ranks' inputs are.
        let is_uneven =
            matches!(run.call.pattern, Pattern::AllToAll { send: Parts::Uneven(_), .. });
        let is_small = total <= SMALL_CALL_BYTES.min(run.call.chunk_limit);
        if is_small && !is_uneven { Some(self) } else { None }
    }
}

/// The message that one step of the agreement sends: the first `len` bytes of the gathered inputs.
struct Outgoing {
    to: usize,
    len: usize,
}

/// The message that one step of the agreement receives. Its inputs fill the range `into` of the
/// gathered inputs.
struct Incoming {
    from: usize,
    into: Range<usize>,
}

/// The offset of an input among the gathered inputs. `place` is the index of the input's rank in
/// the topology's `rotated` order. A large call has no `offsets` and sends no inputs, so all its
/// offsets are 0.
#[inline]
fn input_start(offsets: Option<&InputOffsets>, place: usize) -> usize {
    match offsets {
        Some(offsets) => offsets.0[place],
        None => 0,
    }
}

/// This rank's node in the binomial tree over its machine's ranks. The nodes are the ranks' indices
/// on the machine, and index 0 is the root.
///
/// A subtree covers consecutive indices, starting with its own root. Its *span* is the number of
/// indices that it covers if it is full. With 8 ranks, node 0 has the children 1, 2 and 4, whose
/// spans are 1, 2 and 4. Node 4 has the children 5 and 6, whose spans are 1 and 2.
#[derive(Clone, Copy)]
struct TreeNode {
    index: usize,
    /// The number of nodes in the tree.
    tree_size: usize,
}

impl TreeNode {
    /// The span of this node's subtree. Except at the root, the parent is this many indices back.
    #[inline]
    fn span(self) -> usize {
        if self.index == 0 {
            self.tree_size.next_power_of_two()
        } else {
            1 << self.index.trailing_zeros()
        }
    }

    /// The spans of this node's children, smallest first. Each child is its span ahead of this
    /// node.
    #[inline]
    fn child_spans(self) -> impl DoubleEndedIterator<Item = usize> {
        let powers_of_two = (0..self.span().ilog2()).map(|level| 1usize << level);
        powers_of_two.filter(move |&span| self.index + span < self.tree_size)
    }
}

impl<'a> Execution<'a> {
    #[inline]
    fn gathered(&self) -> Gathered<'a> {
        Gathered { pattern: self.call.pattern, rank: self.rank, size: self.size }
    }

    /// Runs the agreement, in the three phases that the module's documentation lists. If `offsets`
    /// is given, the call is small, and the same messages also gather all ranks' inputs into the
    /// wire's outgoing buffer.
    pub(super) fn agree(
        &mut self,
        offsets: Option<&InputOffsets>,
        data: &Buffers<'_>,
    ) -> Result<Verdict> {
        let topology = self.topology;
        // This machine's ranks come first in the rotated order, so a rank's index on the machine is
        // also its place among the gathered inputs.
        let Team { ranks: local_ranks, me } = topology.local();
        let node = TreeNode { index: me, tree_size: local_ranks.len() };
        let total = input_start(offsets, self.size);
        // On the way up, a rank's buffer starts with its own input, so offsets count from there.
        let relative_start = |place: usize| input_start(offsets, place) - input_start(offsets, me);
        let subtree_end =
            |root: usize, span: usize| relative_start(local_ranks.len().min(root + span));

        // Start with this rank's own input and fingerprint.
        let call = self.gathered();
        let own_len = relative_start(me + 1);
        let (buffer, _) = self.wire.agreement_buffers();
        call.offer(data, &mut buffer[HEADER..][..own_len]);
        let mut merged = Some(self.call.fingerprint);

        // Receive the inputs of each child's subtree.
        for span in node.child_spans() {
            let child = me + span;
            let incoming = Incoming {
                from: local_ranks[child],
                into: relative_start(child)..subtree_end(child, span),
            };
            self.exchange(&mut merged, None, Some(incoming))?;
        }

        // Trade this subtree's inputs for all ranks' inputs. The root of the tree trades with the
        // other machines, and every other rank with its parent.
        if me > 0 {
            let parent = local_ranks[me - node.span()];
            let outgoing = Outgoing { to: parent, len: subtree_end(me, node.span()) };
            let incoming = Incoming { from: parent, into: 0..total };
            self.exchange(&mut merged, Some(outgoing), Some(incoming))?;
        } else if let Some(first_ranks) = topology.rail() {
            self.exchange_between_machines(&mut merged, first_ranks, offsets)?;
        }

        // Pass all ranks' inputs down to the children.
        for span in node.child_spans().rev() {
            let outgoing = Outgoing { to: local_ranks[me + span], len: total };
            self.exchange(&mut merged, Some(outgoing), None)?;
        }
        Ok(if merged.is_some() { Verdict::Done } else { Verdict::Differ })
    }

    /// The agreement's second phase: an all-gather among the `first_ranks` of the machines. Each of
    /// them starts with its own machine's inputs, and ends with every machine's.
    #[inline]
    fn exchange_between_machines(
        &mut self,
        merged: &mut Option<Fingerprint>,
        first_ranks: Team<'_>,
        offsets: Option<&InputOffsets>,
    ) -> Result<()> {
        let topology = self.topology;
        // Machines are counted from this rank's machine, which is 0.
        let machine_start = |machine: usize| input_start(offsets, topology.rotated_starts[machine]);
        // Each step sends the inputs of the first `count` machines, and receives the inputs of the
        // `count` machines that start `distance` ahead.
        for (distance, count) in circulant::steps(first_ranks.ranks.len()).rev() {
            let outgoing = Outgoing { to: first_ranks.behind(distance), len: machine_start(count) };
            let into = machine_start(distance)..machine_start(distance + count);
            let incoming = Incoming { from: first_ranks.ahead(distance), into };
            self.exchange(merged, Some(outgoing), Some(incoming))?;
        }
        Ok(())
    }

    /// Takes one step of the agreement, and merges the received fingerprint into `merged`. `merged`
    /// becomes `None` once two fingerprints differ, and from then on only headers are sent.
    #[inline]
    fn exchange(
        &mut self,
        merged: &mut Option<Fingerprint>,
        outgoing: Option<Outgoing>,
        incoming: Option<Incoming>,
    ) -> Result<()> {
        let (gathered, _) = self.wire.agreement_buffers();
        gathered[..HEADER].copy_from_slice(&encode(*merged));
        let input_len = match &outgoing {
            Some(outgoing) if merged.is_some() => outgoing.len,
            _ => 0,
        };
        let to = outgoing.map(|outgoing| outgoing.to);
        let from = incoming.as_ref().map(|incoming| incoming.from);
        self.wire.swap_agreement(to, HEADER + input_len, from)?;

        if let Some(Incoming { into, .. }) = incoming {
            let (gathered, received) = self.wire.agreement_buffers();
            *merged = match (*merged, decode(received)) {
                (Some(ours), Some(theirs)) => ours.merge(theirs),
                _ => None,
            };
            let inputs = &received[HEADER..][..into.len()];
            gathered[HEADER..][into].copy_from_slice(inputs);
        }
        Ok(())
    }

    /// Computes a small call's output from the inputs that the agreement has gathered.
    pub(super) fn finish_small(&mut self, offsets: &InputOffsets, data: Buffers<'_>) {
        let call = self.gathered();
        let places = &self.topology.rotated_place;
        let (buffer, _) = self.wire.agreement_buffers();
        let inputs = &buffer[HEADER..];
        let input_of = |rank: usize| &inputs[Parts::Uneven(&offsets.0).range(places[rank])];
        call.finish(input_of, data, self.reducer);
    }
}
