//! Shares out attention heads.

use std::ops::Range;

use candle_core::Result;

use crate::Comm;
use crate::error::invalid;

/// This rank's attention heads. The query heads are shared out as evenly as possible, and a rank
/// holds each key-value head that its query heads use. So two neighbouring ranks may hold the same
/// key-value head.
///
/// ```
/// # use comm_candle::{Comm, comm_api, layers::Heads};
/// comm_api::launch(2, |world| {
///     let heads = Heads::new(&Comm::new(&world).unwrap(), 9, 3, 64).unwrap();
///     let expected = [(0..5 * 64, 0..2 * 64), (5 * 64..9 * 64, 64..3 * 64)];
///     # use comm_api::Communicator;
///     Ok(assert_eq!((heads.query_features(), heads.key_value_features()), expected[world.rank()]))
/// })?;
/// # comm_api::Result::Ok(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Heads {
    queries: Range<usize>,
    /// How many query heads use each key-value head.
    group: usize,
    head_dim: usize,
}

impl Heads {
    /// Fails if there are more ranks than query heads. No other rank takes part.
    pub fn new(comm: &Comm, queries: usize, key_values: usize, head_dim: usize) -> Result<Self> {
        let has_features = queries.checked_mul(head_dim).is_some_and(|features| features > 0);
        if !has_features || !queries.is_multiple_of(key_values) {
            return Err(invalid(format!(
                "{queries} attention heads of size {head_dim} cannot share {key_values} key-value heads"
            )));
        }
        if comm.size() > queries {
            let ranks = comm.size();
            return Err(invalid(format!(
                "{queries} attention heads can use at most {queries} ranks, but there are {ranks}"
            )));
        }
        Ok(Self { queries: comm.share(queries), group: queries / key_values, head_dim })
    }

    /// This rank's outputs of the query projection, and its inputs of the output projection.
    pub fn query_features(&self) -> Range<usize> {
        self.queries.start * self.head_dim..self.queries.end * self.head_dim
    }

    /// This rank's outputs of the key and value projections.
    pub fn key_value_features(&self) -> Range<usize> {
        let heads = self.key_values();
        heads.start * self.head_dim..heads.end * self.head_dim
    }

    /// For each of this rank's key-value heads, the range of this rank's query heads that use it.
    /// The ranges count from this rank's first query head.
    pub fn groups(&self) -> impl Iterator<Item = Range<usize>> {
        let Range { start, end } = self.queries;
        let first_of = move |head: usize| (head * self.group).clamp(start, end) - start;
        self.key_values().map(move |head| first_of(head)..first_of(head + 1))
    }

    /// The key-value heads that this rank's query heads use.
    fn key_values(&self) -> Range<usize> {
        self.queries.start / self.group..self.queries.end.div_ceil(self.group)
    }
}
