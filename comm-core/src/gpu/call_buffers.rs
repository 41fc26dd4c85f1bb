//! Which stream a call uses, and how its buffers are ordered with that stream.

use super::{Dependencies, DeviceBuffer, DeviceStream, Event, Handoff, Stream, Untold};
use crate::base::{Error, Result};
use crate::wait::Wait;

/// The refusal of `what` on a stream that is capturing.
pub(crate) fn uncapturable(what: &str) -> Error {
    Error::invalid(format!("{what} cannot be captured in a CUDA graph"))
}

/// The buffers of a call that are on a GPU.
pub(crate) struct CallBuffers<'a> {
    pub buffers: Vec<DeviceBuffer<'a>>,
    /// The stream that was given to `on_stream`, if one was.
    given: Option<DeviceStream>,
    /// The default stream, if there are raw views and no stream was given. A raw view has none of its own.
    default: Option<DeviceStream>,
}

impl<'a> CallBuffers<'a> {
    pub fn new<'b>(
        given: Option<&Stream>,
        buffers: impl IntoIterator<Item = &'b DeviceBuffer<'a>>,
    ) -> Result<Self>
    where
        'a: 'b,
    {
        let given = given.map(Stream::checked).transpose()?;
        let buffers: Vec<_> = buffers.into_iter().cloned().collect();
        let raw = buffers.iter().find(|buffer| given.is_none() && !buffer.has_stream());
        let default = raw.map(|buffer| buffer.own_stream(None).refreshed()).transpose()?;
        Ok(Self { buffers, given, default })
    }

    /// The given stream, and then the buffers' own.
    fn streams(&self) -> impl Iterator<Item = DeviceStream> {
        let of_views = self.given.as_ref().or(self.default.as_ref());
        self.given
            .clone()
            .into_iter()
            .chain(self.buffers.iter().map(move |it| it.own_stream(of_views)))
    }

    /// The first stream that is capturing a graph, or else the first of all.
    fn first_stream(&self) -> Option<DeviceStream> {
        self.streams().find(DeviceStream::is_capturing).or_else(|| self.streams().next())
    }

    /// Fails if any of the streams is affected by a graph capture. The error says that `what` cannot be captured.
    pub fn refuse_capture(&self, what: &str) -> Result<()> {
        for stream in self.first_stream().into_iter().chain(self.streams()) {
            stream.refuse_capture(what)?;
        }
        Ok(())
    }

    /// The stream of the call. Fails unless it and the buffers are all on one GPU.
    pub fn stream(&self) -> Result<DeviceStream> {
        let stream = self.first_stream().ok_or_else(|| Error::backend("no buffer is on a GPU"))?;
        if !stream.is_capturing() {
            self.refuse_capture("the call")?;
        }
        let device = stream.gpu().device();
        let mut others = self.buffers.iter().map(|buffer| buffer.gpu().device());
        let Some(other) = others.find(|&other| other != device) else { return Ok(stream) };
        let first = if self.given.is_some() { "the stream" } else { "another" };
        Err(Error::invalid(format!("a buffer is on {other}, but {first} is on {device}")))
    }

    /// The proxies of the per-thread default stream that `stream` is ordered with.
    fn proxies(&self, stream: &DeviceStream) -> Handoff {
        Handoff::among(self.streams().filter(|it| it.is_capturing() == stream.is_capturing()))
    }

    fn dependencies(&self) -> impl Iterator<Item = &'a Dependencies> {
        self.buffers.iter().filter_map(DeviceBuffer::dependencies)
    }

    /// The point on `stream` from which the host may use the buffers.
    pub fn ready(&self, stream: &DeviceStream) -> Result<Ready> {
        self.acquire(stream)?;
        let event = stream.mark()?;
        let dependencies = Dependencies::default();
        for own in self.dependencies() {
            dependencies.inherit(own);
        }
        Ok(Ready { event, dependencies })
    }

    /// Makes `stream` wait for the buffers' earlier uses. Fails if one of those uses is known to have failed.
    pub fn acquire(&self, stream: &DeviceStream) -> Result<()> {
        // The call may copy a tensor's bytes into a buffer that keeps no dependencies, and so cannot refuse a read.
        if self.buffers.iter().any(|buffer| buffer.dependencies().is_none()) {
            for dependencies in self.dependencies() {
                dependencies.expose();
            }
        }
        self.dependencies().try_for_each(Dependencies::check)?;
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

    /// Runs `queue`, which queues work on `stream` that writes the first buffer from the second, in order with
    /// their other uses. No communicator takes part in that work.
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
        // Some work may be queued even if this fails, so the rest is done in any case.
        let queued = queue();
        let released = self.release(stream);
        stream.keep_until_idle().and(queued).and(released)
    }

    /// Waits until no stream is using the buffers, so that the host can copy them at any time.
    pub fn wait_until_idle(&self, wait: &Wait<'_>) -> Result<()> {
        let Some(stream) = self.first_stream().filter(|_| !self.buffers.is_empty()) else {
            return Ok(());
        };
        self.refuse_capture("a call that is staged through host memory")?;
        self.ready(&stream)?.wait(wait)
    }
}

/// Passes once no stream is using some buffers, and fails then if they hold no valid result.
pub(crate) struct Ready {
    event: Event,
    dependencies: Dependencies,
}

impl Ready {
    pub fn has_passed(&self) -> Result<bool> {
        if !self.event.has_passed()? {
            self.dependencies.check()?;
            Untold::check_streams(self.event.device())?;
            return Ok(false);
        }
        self.dependencies.verify().map(|()| true)
    }

    pub fn wait(self, wait: &Wait<'_>) -> Result<()> {
        self.event.wait(wait).and_then(|()| self.dependencies.verify())
    }
}
