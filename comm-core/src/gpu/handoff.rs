//! Orders a call that other threads may queue with the per-thread default stream of its caller.

use super::{DeviceBuffer, DeviceStream, Stream, run_started};
use crate::base::Result;

/// The proxies that stand in for the caller's per-thread default stream. Most calls have none.
#[derive(Clone, Default)]
pub(crate) struct Handoff(Vec<DeviceStream>);

impl Handoff {
    /// Makes a collective that is being started on `streams` wait for what this thread has queued.
    /// Returns `None` if a stream is capturing a graph, since only this thread may add to the
    /// graph.
    pub fn begin<'a>(streams: impl Iterator<Item = &'a Stream>) -> Option<Self> {
        let mut handoff = Self::default();
        // The call itself will report a stream that it cannot use.
        for stream in streams.filter_map(|stream| stream.checked().ok()) {
            if stream.is_capturing() {
                return None;
            }
            if handoff.is_new_proxy(&stream) && stream.follow_thread().is_ok() {
                handoff.0.push(stream);
            }
        }
        Some(handoff)
    }

    /// Collects the proxies of a send or a receive. They have already been made to wait for this
    /// thread's stream.
    #[inline]
    pub fn of<'a>(
        given: Option<&Stream>,
        buffers: impl Iterator<Item = &'a DeviceBuffer<'a>>,
    ) -> Self {
        let mut buffers = buffers.peekable();
        if buffers.peek().is_none() {
            return Self::default();
        }
        let given = given.and_then(Stream::proxy);
        Self::among(buffers.map(|buffer| buffer.own_stream(None)).chain(given))
    }

    /// Collects the distinct proxies among `streams`.
    pub(super) fn among(streams: impl Iterator<Item = DeviceStream>) -> Self {
        let mut handoff = Self::default();
        for stream in streams {
            if handoff.is_new_proxy(&stream) {
                handoff.0.push(stream);
            }
        }
        handoff
    }

    /// Whether `stream` is a proxy that this handoff does not have yet.
    fn is_new_proxy(&self, stream: &DeviceStream) -> bool {
        stream.is_proxy() && self.0.iter().all(|known| known.raw() != stream.raw())
    }

    /// Calls `order` on each proxy, and stops at the first error.
    pub(super) fn each(&self, order: fn(&DeviceStream) -> Result<()>) -> Result<()> {
        self.0.iter().try_for_each(order)
    }

    /// Runs the started collective, on any thread.
    pub fn run<T>(&self, call: impl FnOnce() -> T) -> T {
        run_started(&self.0, call)
    }

    /// Makes this thread's stream wait for a call that has ended, and whose buffers this thread
    /// gets.
    pub fn end(&self) -> Result<()> {
        self.each(DeviceStream::lead_this_thread)
    }

    /// Makes every thread's stream wait for a call that has ended, and whose result nobody
    /// collects. Any thread may be the one that frees its buffers.
    pub fn abandon(&self) {
        // A GPU that fails here runs no more work.
        _ = self.each(DeviceStream::lead_all_threads);
    }
}
