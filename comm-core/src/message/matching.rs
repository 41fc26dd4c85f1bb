//! MPI's matching rules: by sender and tag, messages in the order sent against receives in the order made.
//!
//! No receive here matches any message here. Every step takes logarithmic time.

use std::collections::{BTreeMap, BTreeSet};

use super::frame::Tag;

/// A tag, a sender, and a place in the order of all that has been added.
pub(super) type Key = (Tag, usize, u64);

/// The sender of a receive from any rank.
const ANY: usize = usize::MAX;

#[derive(Default)]
pub(super) struct Matching {
    added: u64,
    receives: BTreeMap<Key, usize>,
    /// How many of them are from any rank.
    pub wildcards: usize,
    messages: BTreeMap<Key, usize>,
    /// The same messages, by tag and then by arrival.
    arrivals: BTreeSet<(Tag, u64, usize)>,
}

#[inline]
fn first(queue: &BTreeMap<Key, usize>, tag: Tag, source: usize) -> Option<(Key, usize)> {
    let is_in_line = |(key, _): &(&Key, &usize)| (key.0, key.1) == (tag, source);
    let first = queue.first_key_value()?;
    let found = Some(first).filter(is_in_line).or_else(|| queue.range((tag, source, 0)..).next());
    found.filter(is_in_line).map(|(key, id)| (*key, *id))
}

impl Matching {
    /// A place behind all that have been given out.
    pub fn next_place(&mut self) -> u64 {
        self.added += 1;
        self.added
    }

    /// A tree keeps its root once it has had one.
    pub fn reserve(&mut self) {
        let key = self.add_receive(0, Some(0), 0);
        self.remove_receive(key);
    }

    pub fn add_receive(&mut self, tag: Tag, source: Option<usize>, id: usize) -> Key {
        let key = (tag, source.unwrap_or(ANY), self.next_place());
        self.wildcards += usize::from(source.is_none());
        self.receives.insert(key, id);
        key
    }

    pub fn remove_receive(&mut self, key: Key) {
        self.wildcards -= usize::from(key.1 == ANY);
        self.receives.remove(&key);
    }

    /// The earliest receive for such a message.
    pub fn receive_for(&self, tag: Tag, source: usize) -> Option<usize> {
        let any = if self.wildcards > 0 { first(&self.receives, tag, ANY) } else { None };
        let both = first(&self.receives, tag, source).into_iter().chain(any);
        both.min_by_key(|((.., place), _)| *place).map(|(_, id)| id)
    }

    /// The place of the first receive in this one's line, which changes as the line moves.
    pub fn head_of_line(&self, (tag, source, _): Key) -> u64 {
        first(&self.receives, tag, source).map_or(0, |((.., place), _)| place)
    }

    pub fn add_message(&mut self, key: Key, id: usize) {
        let (tag, source, place) = key;
        self.messages.insert(key, id);
        self.arrivals.insert((tag, place, source));
    }

    pub fn remove_message(&mut self, key: Key) {
        self.messages.remove(&key);
        self.arrivals.remove(&(key.0, key.2, key.1));
    }

    /// The earliest message for such a receive.
    pub fn message_for(&self, tag: Tag, source: Option<usize>) -> Option<(Key, usize)> {
        let earliest = || self.arrivals.range((tag, 0, 0)..).next().map(|&(.., source)| source);
        first(&self.messages, tag, source.or_else(earliest)?)
    }

    pub fn line(&self, tag: Tag, source: usize) -> impl Iterator {
        self.messages.range((tag, source, 0)..=(tag, source, u64::MAX))
    }

    /// The tag and sender of each message, by tag.
    pub fn messages(&self) -> impl Iterator<Item = (Tag, usize)> {
        self.messages.keys().map(|&(tag, source, _)| (tag, source))
    }
}
