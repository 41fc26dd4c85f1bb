//! MPI's matching rules. A message matches by sender and tag: messages in the order in which they
//! were sent, against receives in the order in which they were made.
//!
//! Receives with the same tag and source wait in a queue called a *line*, and so do messages with
//! the same tag and sender. A waiting receive never matches a waiting message, since whichever came
//! second would have been matched at once. Every step takes at most logarithmic time.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use super::frame::Tag;
use super::request::{Neighbours, Request, RequestId, Stage};
use super::table::{Small, Table};
use super::unexpected::{MessageId, Unexpected};

/// Identifies a line of receives. `source` is `None` for receives from any rank.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Line {
    pub tag: Tag,
    pub source: Option<Small>,
}

struct Ends {
    first: RequestId,
    last: RequestId,
}

/// The receives that wait for a message. Each line is a doubly linked list, whose links are in the
/// requests' `Stage::Posted`.
#[derive(Default)]
pub(super) struct PostedReceives {
    lines: BTreeMap<Line, Ends>,
    /// How many of the receives are from any rank.
    wildcards: usize,
}

impl PostedReceives {
    #[inline]
    pub fn has_wildcards(&self) -> bool {
        self.wildcards > 0
    }

    /// Allocates the map's root node now, so that the first posted receive allocates nothing. It
    /// inserts a dummy line and removes it, since a `BTreeMap` keeps its root when it is emptied.
    pub fn reserve(&mut self) {
        if let Some(id) = RequestId::from_bits(1)
            && self.lines.is_empty()
        {
            let line = Line { tag: Tag::default(), source: None };
            self.lines.insert(line, Ends { first: id, last: id });
            self.lines.pop_first();
        }
    }

    #[inline]
    pub fn first(&self, line: Line) -> Option<RequestId> {
        self.lines.get(&line).map(|ends| ends.first)
    }

    /// Puts a receive at the end of its line.
    #[inline]
    pub fn push(&mut self, requests: &mut Table<Request>, line: Line, id: RequestId) {
        let ahead = match self.lines.entry(line) {
            Entry::Occupied(mut ends) => Some(std::mem::replace(&mut ends.get_mut().last, id)),
            Entry::Vacant(place) => {
                place.insert(Ends { first: id, last: id });
                None
            }
        };
        if let Some(ahead) = ahead {
            neighbours(requests, ahead).behind = Some(id);
        }
        requests[id].stage = Stage::Posted(Neighbours { ahead, behind: None });
        self.wildcards += usize::from(line.source.is_none());
    }

    /// Takes a receive out of its line. The caller must then set the receive's next stage.
    #[inline]
    pub fn remove(&mut self, requests: &mut Table<Request>, line: Line, id: RequestId) {
        let Neighbours { ahead, behind } = *neighbours(requests, id);
        if let Some(ahead) = ahead {
            neighbours(requests, ahead).behind = behind;
        }
        if let Some(behind) = behind {
            neighbours(requests, behind).ahead = ahead;
        }
        if let Entry::Occupied(mut ends) = self.lines.entry(line) {
            match (ahead, behind) {
                (None, None) => drop(ends.remove()),
                (None, Some(behind)) => ends.get_mut().first = behind,
                (Some(ahead), None) => ends.get_mut().last = ahead,
                (Some(_), Some(_)) => {}
            }
        }
        self.wildcards -= usize::from(line.source.is_none());
    }

    /// The receives in `line`, from the first.
    pub fn iter(&self, requests: &Table<Request>, line: Line) -> impl Iterator<Item = RequestId> {
        std::iter::successors(self.first(line), |&id| match requests[id].stage {
            Stage::Posted(neighbours) => neighbours.behind,
            _ => None,
        })
    }
}

#[inline(always)]
fn neighbours(requests: &mut Table<Request>, id: RequestId) -> &mut Neighbours {
    match &mut requests[id].stage {
        Stage::Posted(neighbours) => neighbours,
        _ => unreachable!("only posted receives are in a line"),
    }
}

/// The messages that wait for a receive.
#[derive(Default)]
pub(super) struct WaitingMessages {
    /// By tag, then sender, then order of arrival.
    by_sender: BTreeMap<(Tag, usize, u64), MessageId>,
    /// The same messages by tag, then order of arrival, each with its sender.
    by_arrival: BTreeSet<(Tag, u64, usize)>,
}

impl WaitingMessages {
    pub fn add(&mut self, message: &Unexpected, id: MessageId) {
        let tag = message.header.tag();
        self.by_sender.insert((tag, message.source, message.order), id);
        self.by_arrival.insert((tag, message.order, message.source));
    }

    pub fn remove(&mut self, message: &Unexpected) {
        let tag = message.header.tag();
        self.by_sender.remove(&(tag, message.source, message.order));
        self.by_arrival.remove(&(tag, message.order, message.source));
    }

    /// The message that a receive from `source` would take. A `source` of `None` means any rank.
    #[inline]
    pub fn first(&self, tag: Tag, source: Option<usize>) -> Option<MessageId> {
        if self.by_sender.is_empty() {
            return None;
        }
        let source = match source {
            Some(source) => source,
            // Find the sender of the earliest message with this tag. If there is no such message,
            // this finds another tag's sender, whose line for `tag` is empty.
            None => self.by_arrival.range((tag, 0, 0)..).next()?.2,
        };
        self.line(tag, source).next()
    }

    /// The messages with this tag from `source`, in their order of arrival.
    pub fn line(&self, tag: Tag, source: usize) -> impl Iterator<Item = MessageId> {
        self.by_sender.range((tag, source, 0)..=(tag, source, u64::MAX)).map(|(_, id)| *id)
    }

    /// The sender and tag of each waiting message, except the library's own messages.
    pub fn senders_and_tags(&self) -> impl Iterator<Item = (usize, u32)> {
        self.by_sender.keys().filter_map(|&(tag, source, _)| Some((source, tag.of_user()?)))
    }
}
