//! Shuffles examples, and shares them out among the ranks.

use candle_core::Result;
use serde::{Deserialize, Serialize};

use crate::Comm;
use crate::error::invalid;

/// Gives each rank its share of each batch. An epoch has every example exactly once, on exactly one
/// rank, in an order that depends only on the seed and the epoch. So a batch is the same on any
/// number of ranks.
///
/// ```
/// # let comm = comm_candle::init()?;
/// let mut sampler = comm_candle::Sampler::new(&comm, 10, 4, 1234)?;
/// let mut sizes = Vec::new();
/// while sampler.epoch() < 2 {
///     sizes.push(sampler.next_batch().total);
/// }
/// assert_eq!(sizes, [4, 4, 2, 4, 4, 2]);
/// # candle_core::Result::Ok(())
/// ```
#[doc(alias = "DistributedSampler")]
#[derive(Clone, Debug)]
pub struct Sampler {
    comm: Comm,
    batch_size: usize,
    position: Position,
}

/// How far a [`Sampler`] has come, to be saved in a [checkpoint](crate::Checkpoints).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    examples: usize,
    seed: u64,
    epoch: u64,
    /// How many examples of this epoch the ranks have had.
    taken: usize,
}

/// This rank's share of a batch.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Batch {
    /// The indices of this rank's examples. There are none if the batch has too few for all ranks.
    pub examples: Vec<usize>,
    /// The number of examples on all ranks.
    pub total: usize,
    /// The factor for this rank's mean loss, so that the average over the ranks is the whole
    /// batch's mean. It is 1 if the ranks have equal shares.
    pub weight: f64,
}

impl Sampler {
    /// Makes a sampler over `examples` examples. A batch has `batch_size` examples across all ranks
    /// together, except that an epoch's last batch has whatever is left. This fails on all ranks
    /// unless all ranks pass the same numbers.
    pub fn new(comm: &Comm, examples: usize, batch_size: usize, seed: u64) -> Result<Self> {
        let numbers = format!("{examples} examples in batches of {batch_size}, with seed {seed}");
        comm.agree("Sampler::new", std::slice::from_ref(&numbers))?;
        if examples == 0 || batch_size == 0 {
            return Err(invalid(format!("there is nothing to sample from {numbers}")));
        }
        let position = Position { examples, seed, epoch: 0, taken: 0 };
        Ok(Self { comm: comm.clone(), batch_size, position })
    }

    /// The epoch of the next batch, from 0.
    pub fn epoch(&self) -> u64 {
        self.position.epoch
    }

    /// Moves on by one batch. Every rank must call it, but none waits for another.
    pub fn next_batch(&mut self) -> Batch {
        let Position { examples, seed, epoch, taken } = self.position;
        let total = self.batch_size.min(examples - taken);
        let own = self.comm.share(total);
        let weight = own.len() as f64 * self.comm.size() as f64 / total as f64;
        let key = mix(mix(seed).wrapping_add(epoch));
        let own = own.map(|place| shuffled(taken + place, examples, key)).collect();

        self.position.taken += total;
        if self.position.taken == examples {
            self.position.taken = 0;
            self.position.epoch = epoch.saturating_add(1);
        }
        Batch { examples: own, total, weight }
    }

    /// Where the next batch starts. It is the same on all ranks.
    pub fn position(&self) -> Position {
        self.position
    }

    /// Continues from `position`, which may have been saved with a different number of ranks or a
    /// different batch size. This fails if the seed or the number of examples differs, since some
    /// examples would then be repeated and others left out.
    pub fn resume(&mut self, position: Position) -> Result<()> {
        let Position { examples, seed, .. } = self.position;
        if position.examples != examples || position.seed != seed || position.taken >= examples {
            return Err(invalid(format!(
                "a sampler of {examples} examples with seed {seed} cannot resume after {} of {} with seed {}",
                position.taken, position.examples, position.seed
            )));
        }
        self.position = position;
        Ok(())
    }
}

/// The index of the example at position `place` in the shuffled order that `key` selects. Saved
/// positions depend on this function, so its results must never change.
///
/// A Feistel network permutes all numbers of some even number of bits, and needs no table. Applying
/// it again and again until the result is below `count` gives a permutation of `0..count`.
fn shuffled(place: usize, count: usize, key: u64) -> usize {
    // With fewer bits, eight rounds would favour some orders.
    let half_bits = (count.ilog2() / 2 + 1).max(4);
    let mask = (1u64 << half_bits) - 1;
    let mut value = place as u64;
    loop {
        for round in 0..8 {
            let low = value & mask;
            let noise = mix(mix(key.wrapping_add(round)) ^ low) & mask;
            value = (low << half_bits) | ((value >> half_bits) ^ noise);
        }
        if value < count as u64 {
            return value as usize;
        }
    }
}

/// Spreads each bit of `value` over all bits of the result. The shifts and factors are
/// MurmurHash3's.
fn mix(mut value: u64) -> u64 {
    for factor in [0xff51_afd7_ed55_8ccd, 0xc4ce_b9fe_1a85_ec53] {
        value = (value ^ (value >> 33)).wrapping_mul(factor);
    }
    value ^ (value >> 33)
}
