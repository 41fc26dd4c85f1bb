//! The calls that a rank's threads are stalled in, as text for the errors of its peers.
//!
//! Any call may stall on a busy machine, and calls should not allocate. So this module allocates
//! only if an unusual number of threads stall at once.

use std::fmt::{Arguments, Display};
use std::io::{Cursor, Write};

/// Text in a fixed buffer. Text that is too long is truncated.
struct Phrase(Cursor<[u8; 256]>);

impl Phrase {
    fn new(words: Arguments<'_>) -> Self {
        let mut bytes = Cursor::new([0; 256]);
        // An error means that the buffer is full, and truncated text will do.
        _ = bytes.write_fmt(words);
        Self(bytes)
    }

    fn text(&self) -> Option<&str> {
        let written = &self.0.get_ref()[..self.0.position() as usize];
        // Truncation may have split a character, so keep only the valid UTF-8.
        written.utf8_chunks().next().map(|chunk| chunk.valid())
    }
}

/// The calls that one rank's threads are stalled in.
pub(super) struct Stalls {
    /// The stalled calls, oldest first, each with a unique id.
    calls: Vec<(usize, Phrase)>,
    /// The last stalled call to end, if it failed. Ranks in a deadlock time out one by one, and the
    /// later ranks must still be able to name the call that this rank was in.
    failed: Option<Phrase>,
    /// The text that `activity` last returned.
    activity: Phrase,
}

impl Stalls {
    pub fn new() -> Self {
        Self { calls: Vec::with_capacity(4), failed: None, activity: Phrase::new(format_args!("")) }
    }

    pub fn begin(&mut self, id: usize, call: &dyn Display) {
        self.calls.push((id, Phrase::new(format_args!("{call}"))));
    }

    /// Removes the stalled call with this `id`, and remembers the call if it `has_failed`.
    pub fn end(&mut self, id: usize, has_failed: bool) {
        self.failed = None;
        let Some(index) = self.calls.iter().position(|(other, _)| *other == id) else { return };
        let (_id, call) = self.calls.remove(index);
        if has_failed {
            self.failed = Some(call);
        }
    }

    /// Says what this rank is doing, such as "in barrier, and in recv". A peer's error puts "it is"
    /// before these words. Returns `None` if no call is stalled or has failed.
    pub fn activity(&mut self) -> Option<&str> {
        let mut calls = self.calls.iter().filter_map(|(_, call)| call.text());
        let first = calls.next();
        self.activity = match first {
            Some(first) => Phrase::new(format_args!("in {first}")),
            None => {
                let call = self.failed.as_ref()?.text()?;
                Phrase::new(format_args!("no longer in {call}, as that call failed"))
            }
        };
        // A nonblocking send or receive is in `calls` twice if a thread is waiting for it. Skip
        // repeats of the first call.
        for call in calls.filter(|&call| Some(call) != first) {
            // An error means that the buffer is full, and truncated text will do.
            _ = write!(self.activity.0, ", and in {call}");
        }
        self.activity.text()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_thread_ends_only_its_own_stall() {
        let mut stalls = Stalls::new();
        stalls.begin(1, &"barrier");
        stalls.begin(2, &"recv");
        assert_eq!(stalls.activity(), Some("in barrier, and in recv"));
        stalls.end(1, false);
        assert_eq!(stalls.activity(), Some("in recv"));
        stalls.end(2, true);
        assert_eq!(stalls.activity(), Some("no longer in recv, as that call failed"));
        stalls.begin(1, &"é".repeat(300));
        assert_eq!(stalls.activity().unwrap().len(), 255);
        stalls.end(1, false);
        assert_eq!(stalls.activity(), None);
    }
}
