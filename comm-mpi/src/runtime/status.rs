//! The failure detector's messages, and their encoding.

use std::ffi::c_int;

use comm_core::base::peer_text;
use comm_core::wait::ExitReason;

const WORDS: usize = 8;
pub(super) const STATUS_BYTES: usize = 1024;

/// What a rank has done in a group. Only the thread in a call writes it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Counts {
    /// Twice the collectives completed, and one more while in one.
    pub collectives: u64,
    /// The messages completed to and from the rank that is told.
    pub sent: u64,
    pub received: u64,
}

/// What a peer has said of itself.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Status {
    pub counts: Counts,
    pub exit_reason: Option<ExitReason>,
    /// What it is stalled in, or empty.
    pub activity: String,
}

/// Little-endian words: `is_query`, the two tags, `querier`, the three counts, and the
/// exit reason's code or 0. Then the reason for leaving, or else the activity.
#[derive(Debug, PartialEq)]
pub(super) struct StatusMessage {
    pub is_query: bool,
    pub to_tag: c_int,
    pub from_tag: c_int,
    /// The rank, in the group, that sent the query.
    pub querier: usize,
    pub status: Status,
}

impl StatusMessage {
    pub fn encode(&self) -> Vec<u8> {
        let Status { counts, exit_reason, activity } = &self.status;
        let state = exit_reason.as_ref().map_or(0, |exit_reason| exit_reason.code().into());
        let head =
            [self.is_query.into(), self.to_tag as u64, self.from_tag as u64, self.querier as u64];
        let words =
            head.into_iter().chain([counts.collectives, counts.sent, counts.received, state]);
        let text = exit_reason.as_ref().map_or(activity, |exit_reason| &exit_reason.reason);
        let mut bytes: Vec<u8> = words.flat_map(u64::to_le_bytes).chain(text.bytes()).collect();
        bytes.resize(STATUS_BYTES, 0);
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (words, text) = bytes.split_at_checked(8 * WORDS)?;
        let words: [[u8; 8]; WORDS] = words.as_chunks().0.try_into().ok()?;
        let [is_query, to_tag, from_tag, querier, collectives, sent, received, state] =
            words.map(u64::from_le_bytes);
        let exit_reason = ExitReason::from_code(state as u32, || peer_text(text));
        let activity = if exit_reason.is_none() { peer_text(text) } else { String::new() };
        let counts = Counts { collectives, sent, received };
        Some(Self {
            is_query: is_query != 0,
            to_tag: to_tag.try_into().ok()?,
            from_tag: from_tag.try_into().ok()?,
            querier: querier.try_into().ok()?,
            status: Status { counts, exit_reason, activity },
        })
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
            words in prop::array::uniform8(prop_oneof![0u64..3, any::<u64>()]),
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
