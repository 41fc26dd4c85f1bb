//! Which stream a call uses, and how its buffers are ordered with that stream.

use super::{Dependencies, DeviceBuffer, DeviceStream, Event, Handoff, Stream, Untold};
use crate::base::{Error, Result};
use crate::wait::Wait;

/// The buffers of a call that are on a GPU.
pub(crate) struct CallBuffers<'a> {
    pub buffers: Vec<DeviceBuffer<'a>>,
    /// The stream that was given to `on_stream`, if one was.
    given: Option<DeviceStream>,
    /// The default stream, if there are raw views and no stream was given. A raw view (a `View` or
    /// `ViewMut` of GPU memory) has no stream of its own.
    default: Option<DeviceStream>,
}

impl<'a> CallBuffers<'a> {
    /// Collects a call's `buffers`. `given` is the stream that was given to `on_stream`, if one
    /// was.
    pub fn new<'b>(
        given: Option<&Stream>,
        buffers: impl IntoIterator<Item = &'b DeviceBuffer<'a>>,
    ) -> Result<Self>
    where
        'a: 'b,
    {
        let given = given.map(Stream::checked).transpose()?;
        let buffers: Vec<_> = buffers.into_iter().cloned().collect();
        let mut default = None;
        if given.is_none()
            && let Some(raw_view) = buffers.iter().find(|buffer| !buffer.has_stream())
        {
            default = Some(raw_view.own_stream(None).refreshed()?);
        }
        Ok(Self { buffers, given, default })
    }

    /// All streams that the call involves: first the stream given to `on_stream`, and then each
    /// buffer's own stream.
    fn streams(&self) -> impl Iterator<Item = DeviceStream> {
        let of_raw_views = self.given.as_ref().or(self.default.as_ref());
        let own_streams = self.buffers.iter().map(move |buffer| buffer.own_stream(of_raw_views));
        self.given.clone().into_iter().chain(own_streams)
    }

    /// The first stream that is capturing a graph, or else the first of all.
    fn first_stream(&self) -> Option<DeviceStream> {
        self.streams().find(DeviceStream::is_capturing).or_else(|| self.streams().next())
    }

    /// Fails if any of the streams is affected by a graph capture. The error says that `what`
    /// cannot be captured.
    pub fn refuse_capture(&self, what: &str) -> Result<()> {
        // A stream that is itself capturing gives the clearest error, so it is asked first.
        if let Some(stream) = self.first_stream() {
            stream.refuse_capture(what)?;
        }
        for stream in self.streams() {
            stream.refuse_capture(what)?;
        }
        Ok(())
    }

    /// The stream of the call. Fails unless that stream and the buffers are all on one GPU.
    pub fn stream(&self) -> Result<DeviceStream> {
        let stream = self.first_stream().ok_or_else(|| Error::backend("no buffer is on a GPU"))?;
        // No stream is capturing, but the default stream is unusable while a stream that it waits
        // for is capturing. `refuse_capture` reports that case.
        if !stream.is_capturing() {
            self.refuse_capture("the call")?;
        }
        let device = stream.gpu().device();
        for buffer in &self.buffers {
            let other = buffer.gpu().device();
            if other != device {
                let first = if self.given.is_some() { "the stream" } else { "another" };
                let cause = format!("a buffer is on {other}, but {first} is on {device}");
                return Err(Error::invalid(cause));
            }
        }
        Ok(stream)
    }

    /// The call's streams that are proxies for a per-thread default stream (see `per_thread`), and
    /// that can be ordered with `stream`. CUDA cannot order a stream that is capturing with a
    /// stream that is not.
    fn proxies(&self, stream: &DeviceStream) -> Handoff {
        Handoff::among(self.streams().filter(|it| it.is_capturing() == stream.is_capturing()))
    }

    fn dependencies(&self) -> impl Iterator<Item = &'a Dependencies> {
        self.buffers.iter().filter_map(DeviceBuffer::dependencies)
    }

    /// Makes `stream` wait for the buffers' earlier uses, and returns that point in the stream. The
    /// host may use the buffers once the stream has passed that point.
    pub fn ready(&self, stream: &DeviceStream) -> Result<Ready> {
        self.acquire(stream)?;
        let event = stream.mark()?;
        let dependencies = Dependencies::default();
        for own in self.dependencies() {
            dependencies.inherit(own);
        }
        Ok(Ready { event, dependencies })
    }

    /// Makes `stream` wait for the buffers' earlier uses. Fails if one of those uses is known to
    /// have failed.
    pub fn acquire(&self, stream: &DeviceStream) -> Result<()> {
        // Only a tensor checks for failed work when it is read. If one of the buffers is not a
        // tensor, the call may copy a tensor's bytes to a place that has no such check.
        if self.buffers.iter().any(|buffer| buffer.dependencies().is_none()) {
            for dependencies in self.dependencies() {
                dependencies.expose();
            }
        }
        self.dependencies().try_for_each(Dependencies::check)?;
        // A proxy must first wait for this thread's real stream, since `stream` waits only for the
        // proxy.
        self.proxies(stream).each(DeviceStream::follow_thread)?;
        self.buffers.iter().try_for_each(|buffer| buffer.acquire(stream, self.given.as_ref()))
    }

    /// Makes the buffers' later uses wait for what is on `stream` now.
    pub fn release(&self, stream: &DeviceStream) -> Result<()> {
        self.buffers.iter().try_for_each(|buffer| buffer.release(stream, self.given.as_ref()))?;
        self.proxies(stream).each(DeviceStream::lead_thread)
    }

    /// As `release`, after the backend has written the buffers. It first sets any bools to 0 or 1.
    pub fn release_received(&self, stream: &DeviceStream) -> Result<()> {
        // Every step is tried, even after one has failed.
        let mut outcome = Ok(());
        for buffer in &self.buffers {
            outcome = outcome.and(buffer.make_valid(stream));
        }
        outcome.and(self.release(stream))
    }

    /// Runs `queue`, which must queue work on `stream` that reads the second buffer and writes the
    /// first. That work is ordered with the buffers' other uses. No communicator takes part in it.
    pub fn queue_local(
        &self,
        stream: &DeviceStream,
        queue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.acquire(stream)?;
        if let [target, source] = &self.buffers[..]
            && let (Some(written), Some(read)) = (target.dependencies(), source.dependencies())
        {
            written.inherit(read);
        }
        // `queue` may have queued work even if it returns an error. So the buffers are released,
        // and the stream is kept alive, before any error is returned.
        let queued = queue();
        let released = self.release(stream);
        stream.keep_until_idle().and(queued).and(released)
    }

    /// Waits until no stream is using the buffers, so that the host can then copy to and from them
    /// directly.
    pub fn wait_until_idle(&self, wait: &Wait<'_>) -> Result<()> {
        if self.buffers.is_empty() {
            return Ok(());
        }
        let Some(stream) = self.first_stream() else { return Ok(()) };
        self.refuse_capture("a call that is staged through host memory")?;
        self.ready(&stream)?.wait(wait)
    }
}

/// The point in a stream after which the host may use a call's buffers, and the queued work that
/// their bytes come from.
pub(crate) struct Ready {
    event: Event,
    dependencies: Dependencies,
}

impl Ready {
    /// Whether the host may use the buffers now. Fails if they will never hold a valid result.
    pub fn has_passed(&self) -> Result<bool> {
        if self.event.has_passed()? {
            // An aborted kernel ends like any other, so the backends must say if the work
            // succeeded.
            self.dependencies.verify()?;
            return Ok(true);
        }
        // Failed work can keep the stream blocked, and then the event would never pass. The first
        // check covers the work that writes these buffers, and the second covers all other work on
        // this GPU.
        self.dependencies.check()?;
        Untold::fail_if_streams_are_blocked(self.event.device())?;
        Ok(false)
    }

    /// Waits until the host may use the buffers. Fails if they hold no valid result.
    pub fn wait(self, wait: &Wait<'_>) -> Result<()> {
        self.event.wait(wait)?;
        self.dependencies.verify()
    }
}
