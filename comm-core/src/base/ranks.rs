//! Checks ranks, and writes sets of ranks in the text of errors and warnings.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use super::error::{Error, Result};

/// Fails unless `rank` is one of `size` ranks. `role` is the name of the argument, such as `root`.
#[inline]
pub(crate) fn check_rank(role: &str, rank: usize, size: usize) -> Result<()> {
    if rank < size { Ok(()) } else { Err(out_of_range(role, rank, size)) }
}

#[cold]
fn out_of_range(role: &str, rank: usize, size: usize) -> Error {
    Error::invalid(format!("{role} {rank} is out of range: the ranks are 0 to {}", size - 1))
}

/// Shows ascending ranks as `rank 3` or `ranks 0-2, 5`.
#[derive(Clone, Copy, Debug)]
pub struct RankList<'a>(pub &'a [usize]);

impl RankList<'_> {
    /// Picks the word that agrees with this many ranks, as in `agree("has", "have")`.
    pub fn agree<'w>(self, one: &'w str, many: &'w str) -> &'w str {
        if self.0.len() == 1 { one } else { many }
    }
}

impl Display for RankList<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.agree("rank", "ranks"))?;
        let consecutive_runs = self.0.chunk_by(|rank, next| rank + 1 == *next);
        for (index, run) in consecutive_runs.enumerate() {
            let separator = if index == 0 { " " } else { ", " };
            write!(f, "{separator}{}", run[0])?;
            if let [_, .., last] = run {
                write!(f, "-{last}")?;
            }
        }
        Ok(())
    }
}

/// Groups ranks by their value. Returns each value with the sorted ranks that have it, in the order
/// of each group's lowest rank.
pub fn group_ranks<T: Ord>(values: impl IntoIterator<Item = (usize, T)>) -> Vec<(Vec<usize>, T)> {
    let mut ranks = BTreeMap::<T, Vec<usize>>::new();
    for (rank, value) in values {
        ranks.entry(value).or_default().push(rank);
    }
    let mut groups = Vec::new();
    for (value, mut ranks) in ranks {
        ranks.sort_unstable();
        groups.push((ranks, value));
    }
    groups.sort();
    groups
}

/// Describes [groups](group_ranks) that disagree, as in `ranks 0-2 have f32, rank 3 has bf16`.
///
/// Also returns the ranks to blame, which are all those outside the largest group. If groups tie
/// for the largest, the one with the lowest rank counts.
pub fn contrast(groups: &[(Vec<usize>, String)]) -> (String, Vec<usize>) {
    // In a tie `max_by_key` returns the last group, so searching backwards finds the first.
    let largest = groups.iter().rev().max_by_key(|(ranks, _)| ranks.len());
    let mut clauses = Vec::new();
    let mut blamed = Vec::new();
    for group in groups {
        let (ranks, value) = group;
        let list = RankList(ranks);
        clauses.push(format!("{list} {} {value}", list.agree("has", "have")));
        if Some(group) != largest {
            blamed.extend(ranks);
        }
    }
    blamed.sort_unstable();
    (clauses.join(", "), blamed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_are_shown_as_runs() {
        assert_eq!(RankList(&[3]).to_string(), "rank 3");
        assert_eq!(RankList(&[0, 1, 2, 5, 7, 8]).to_string(), "ranks 0-2, 5, 7-8");
    }
}
