//! The failure detector's messages, and their encoding.

use comm_core::base::peer_text;
use comm_core::wait::ExitReason;

const WORDS: usize = 8;

/// The length of the longest message.
const STATUS_BYTES: usize = 1024;

/// What a rank has done in a group.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Counts {
    /// Twice the collectives completed, and one more while in one.
    pub collectives: u64,
    /// The frames and segments completed to and from the rank that is told.
    pub sent: u64,
    pub received: u64,
}

/// What a peer has said of itself.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Status {
    pub counts: Counts,
    pub exit_reason: Option<ExitReason>,
    /// What it is stalled in, or empty.
    pub activity: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    /// The sender's status, and a request for the receiver's: now, and when it leaves.
    Query,
    /// The sender's status.
    Reply,
    /// Along the tree: the status of a rank that has left, which may not be the sender.
    Exit,
    /// Up the tree: a whole subtree has dropped the group, with this many unmatched messages.
    Dropped,
    /// Down the tree: discard the unexpected messages, and send `Dropped` again.
    Recount,
    /// Down the tree: the group's tags are free.
    Release,
}

/// Little-endian words: the first four fields, the three counts, and the exit reason's code or 0. Then
/// the reason for leaving, or else the activity.
#[derive(Debug, PartialEq)]
pub(super) struct StatusMessage {
    pub kind: Kind,
    pub group: u64,
    /// The rank, in the group, that `status` is about.
    pub rank: usize,
    pub unmatched: i64,
    pub status: Status,
}

impl StatusMessage {
    pub fn encode(&self) -> Vec<u8> {
        let Status { counts, exit_reason, activity } = &self.status;
        let code = exit_reason.as_ref().map_or(0, |exit_reason| exit_reason.code().into());
        let head = [self.kind as u64, self.group, self.rank as u64, self.unmatched as u64];
        let words =
            head.into_iter().chain([counts.collectives, counts.sent, counts.received, code]);
        let text = exit_reason.as_ref().map_or(activity, |exit_reason| &exit_reason.reason);
        words.flat_map(u64::to_le_bytes).chain(text.bytes()).take(STATUS_BYTES).collect()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        use Kind::*;
        let (words, text) = bytes.split_at_checked(8 * WORDS)?;
        let words: [[u8; 8]; WORDS] = words.as_chunks().0.try_into().ok()?;
        let [kind, group, rank, unmatched, collectives, sent, received, code] =
            words.map(u64::from_le_bytes);
        let kinds = [Query, Reply, Exit, Dropped, Recount, Release];
        let kind = kinds.into_iter().find(|&known| known as u64 == kind)?;
        let exit_reason = ExitReason::from_code(code as u32, || peer_text(text));
        let activity = if exit_reason.is_none() { peer_text(text) } else { String::new() };
        let status =
            Status { counts: Counts { collectives, sent, received }, exit_reason, activity };
        Some(Self { kind, group, rank: rank.try_into().ok()?, unmatched: unmatched as i64, status })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_bytes_are_refused_or_survive_a_round_trip(
            words in prop::array::uniform8(prop_oneof![0u64..7, any::<u64>()]),
            text in prop::collection::vec(any::<u8>(), 0..300),
            keep in 0usize..400,
        ) {
            let bytes: Vec<u8> = words.iter().flat_map(|w| w.to_le_bytes()).chain(text).take(keep).collect();
            if let Some(message) = StatusMessage::decode(&bytes) {
                prop_assert_eq!(StatusMessage::decode(&message.encode()), Some(message));
            }
        }
    }
}
