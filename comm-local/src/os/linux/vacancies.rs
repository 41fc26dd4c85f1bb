//! The free ranges of one of a heap's segments. Every step takes logarithmic time.

use std::collections::{BTreeMap, BTreeSet};

pub(super) struct Vacancies {
    /// The length of each free range, by its start. Adjacent free ranges are always merged.
    by_start: BTreeMap<u64, u64>,
    /// The same ranges, as pairs of a length and a start.
    by_length: BTreeSet<(u64, u64)>,
}

impl Vacancies {
    /// A segment of `len` bytes that are all free.
    pub fn new(len: u64) -> Self {
        Self { by_start: [(0, len)].into(), by_length: [(len, 0)].into() }
    }

    /// Takes `len` bytes from the shortest range that has them, and returns their start.
    pub fn take(&mut self, len: u64) -> Option<u64> {
        let &(room, start) = self.by_length.range((len, 0)..).next()?;
        self.remove(start, room);
        if room > len {
            self.insert(start + len, room - len);
        }
        Some(start)
    }

    /// Frees a range, and merges it with the free ranges that it touches.
    pub fn give_back(&mut self, mut start: u64, len: u64) {
        let mut end = start + len;
        if let Some(&room) = self.by_start.get(&end) {
            self.remove(end, room);
            end += room;
        }
        if let Some((&before, &room)) = self.by_start.range(..start).next_back()
            && before + room == start
        {
            self.remove(before, room);
            start = before;
        }
        self.insert(start, end - start);
    }

    fn insert(&mut self, start: u64, len: u64) {
        self.by_start.insert(start, len);
        self.by_length.insert((len, start));
    }

    fn remove(&mut self, start: u64, len: u64) {
        self.by_start.remove(&start);
        self.by_length.remove(&(len, start));
    }
}
