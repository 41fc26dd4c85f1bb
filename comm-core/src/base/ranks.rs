//! Sets of ranks, as messages show them.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

/// Shows ascending ranks as `rank 3` or `ranks 0-2, 5`.
#[derive(Clone, Copy, Debug)]
pub struct RankList<'a>(pub &'a [usize]);

impl RankList<'_> {
    /// The verb or pronoun that goes with this many ranks.
    pub fn agree<'w>(self, one: &'w str, many: &'w str) -> &'w str {
        if self.0.len() == 1 { one } else { many }
    }
}

impl Display for RankList<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.agree("rank", "ranks"))?;
        for (index, run) in self.0.chunk_by(|a, b| a + 1 == *b).enumerate() {
            write!(f, "{} {}", if index == 0 { "" } else { "," }, run[0])?;
            if let [_, .., last] = run {
                write!(f, "-{last}")?;
            }
        }
        Ok(())
    }
}

/// Pairs of the ranks that share a value, and that value, ordered by lowest rank.
pub fn group_ranks<T: Ord>(values: impl IntoIterator<Item = (usize, T)>) -> Vec<(Vec<usize>, T)> {
    let mut ranks = BTreeMap::<T, Vec<usize>>::new();
    values.into_iter().for_each(|(rank, value)| ranks.entry(value).or_default().push(rank));
    ranks.values_mut().for_each(|ranks| ranks.sort_unstable());
    let mut groups: Vec<_> = ranks.into_iter().map(|(value, ranks)| (ranks, value)).collect();
    groups.sort();
    groups
}

/// Formats [groups](group_ranks) as `ranks 0-2 have f32, rank 3 has bf16`. Also returns the ranks outside
/// the largest group, which among equals is the lowest rank's.
pub fn contrast(groups: &[(Vec<usize>, String)]) -> (String, Vec<usize>) {
    let each = groups.iter().map(|(ranks, value)| {
        format!("{} {} {value}", RankList(ranks), RankList(ranks).agree("has", "have"))
    });
    // `max_by_key` takes the last of equals.
    let common = groups.iter().rev().max_by_key(|(ranks, _)| ranks.len());
    let others = groups.iter().filter(|&group| Some(group) != common);
    let mut odd: Vec<usize> = others.flat_map(|(ranks, _)| ranks).copied().collect();
    odd.sort_unstable();
    (each.collect::<Vec<_>>().join(", "), odd)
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
