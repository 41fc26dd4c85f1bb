//! Counts the messages that a rank still held when its communicators ended, for one warning as it leaves.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Shared;
use crate::base::lock;
use crate::wait::{WaitContext, sleep_until};

/// How many pairs of a sender and a tag the warning lists.
const MOST_LISTED: usize = 8;

/// How long another thread may hold up the count. An exit from inside a call would never get the lock.
const LOCK_WAIT: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(super) struct Unreceived {
    total: usize,
    /// The counts of the first few, by the sender's rank in the world and by tag.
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

impl Shared {
    /// Adds this communicator's messages to its rank's count, unless a failure explains them.
    pub(super) fn count_unreceived(&self) {
        if self.check_usable().is_err() {
            return;
        }
        sleep_until(Some(LOCK_WAIT), || {
            let Some(mut locked) = self.mailbox.locked.try_lock() else { return false };
            for (sender, tag) in locked.endpoint.unreceived() {
                lock(&self.member.unreceived).add(self.group.world_ranks[sender], tag);
            }
            true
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
