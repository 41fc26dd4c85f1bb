//! Keeps a call in order with its caller's per-thread default stream, even if another thread queues
//! the call. `per_thread` explains the proxy streams that this relies on.

use super::{DeviceBuffer, DeviceStream, Stream, run_started};
use crate::base::Result;

/// The proxies that stand in for the caller's per-thread default stream. Most calls have none.
#[derive(Clone, Default)]
pub(crate) struct Handoff(Vec<DeviceStream>);

impl Handoff {
    /// Prepares to start a collective on `streams`: collects the proxies among them, and makes each
    /// proxy wait for what this thread has queued. Returns `None` if a stream is capturing a graph.
    /// Only this thread may add to that graph, so the call cannot be handed to another thread.
    pub fn begin<'a>(streams: impl Iterator<Item = &'a Stream>) -> Option<Self> {
        let mut handoff = Self::default();
        // Skip any stream that cannot be used. The call itself will report that error.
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

    /// Runs the nonblocking (`start_*`) collective, on any thread.
    pub fn run<T>(&self, call: impl FnOnce() -> T) -> T {
        run_started(&self.0, call)
    }

    /// Called by the thread that collects the result of a finished call. Makes that thread's
    /// per-thread stream wait for the call's GPU work.
    pub fn end(&self) -> Result<()> {
        self.each(DeviceStream::lead_this_thread)
    }

    /// Called for a finished call whose result nobody collects. Any thread might free the call's
    /// buffers, so this makes every thread's per-thread stream wait for the call's GPU work.
    pub fn abandon(&self) {
        // Errors are ignored, because a GPU that fails here will run no more work anyway.
        _ = self.each(DeviceStream::lead_all_threads);
    }
}
