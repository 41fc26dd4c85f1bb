//! Counts the messages that had arrived but were never received when a rank's communicators ended.
//! The rank gives one warning about them when it leaves the job.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::mailbox::Mailbox;
use crate::base::lock;

/// How many pairs of a sender and a tag the warning lists.
const MOST_LISTED: usize = 8;

#[derive(Default)]
pub(crate) struct Unreceived {
    total: usize,
    /// The message counts for the first `MOST_LISTED` pairs of a sender's world rank and a tag.
    listed: BTreeMap<(usize, u32), usize>,
}

impl Unreceived {
    fn add(&mut self, sender: usize, tag: u32) {
        self.total += 1;
        if self.listed.len() < MOST_LISTED || self.listed.contains_key(&(sender, tag)) {
            *self.listed.entry((sender, tag)).or_default() += 1;
        }
    }

    pub fn warning(&self, rank: usize) -> Option<String> {
        if self.total == 0 {
            return None;
        }
        let mut parts = Vec::new();
        for ((sender, tag), count) in &self.listed {
            parts.push(format!("{count} from rank {sender} with tag {tag}"));
        }
        let others = self.total - self.listed.values().sum::<usize>();
        if others > 0 {
            parts.push(format!("and {others} more"));
        }
        let noun = if self.total == 1 { "message" } else { "messages" };
        Some(format!("rank {rank} never received {} {noun}: {}", self.total, parts.join(", ")))
    }
}

impl Mailbox {
    /// Adds the messages that this mailbox holds to its rank's `count`.
    pub fn count_unreceived(&self, count: &Mutex<Unreceived>, world_ranks: &[usize]) {
        self.unless_held_up(|endpoint| {
            for (sender, tag) in endpoint.unreceived() {
                lock(count).add(world_ranks[sender], tag);
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_list_is_cut() {
        let mut unreceived = Unreceived::default();
        for tag in (0..1000).chain([0]) {
            unreceived.add(1, tag);
        }
        let warning = unreceived.warning(0).unwrap();
        assert!(
            warning.starts_with("rank 0 never received 1001 messages: 2 from rank 1 with tag 0")
        );
        assert!(warning.ends_with("1 from rank 1 with tag 7, and 992 more"), "{warning}");
    }
}
