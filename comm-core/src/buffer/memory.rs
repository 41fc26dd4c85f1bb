//! A call's memory, which may be the host's or a GPU's.

use std::ops::Range;

use crate::base::Result;
use crate::gpu::{CallBuffers, DeviceBuffer, DeviceStream, Rows, Stream};
use crate::wait::Wait;

/// The size limit of the host buffer that `copy_through_host` uses.
const PIECE_BYTES: usize = 4 << 20;

#[derive(Clone, Copy)]
pub(crate) enum Readable<'a> {
    Host(&'a [u8]),
    Device(&'a DeviceBuffer<'a>),
}

pub(crate) enum Writable<'a> {
    Host(&'a mut [u8]),
    Device(&'a DeviceBuffer<'a>),
}

impl<'a> Readable<'a> {
    #[inline]
    pub fn len(self) -> usize {
        match self {
            Self::Host(bytes) => bytes.len(),
            Self::Device(buffer) => buffer.span().len(),
        }
    }

    #[inline]
    pub fn host(self) -> Option<&'a [u8]> {
        match self {
            Self::Host(bytes) => Some(bytes),
            Self::Device(_) => None,
        }
    }

    #[inline]
    pub fn device(self) -> Option<&'a DeviceBuffer<'a>> {
        if let Self::Device(buffer) = self { Some(buffer) } else { None }
    }

    /// Copies the bytes that start at offset `at` into `to`. No stream may be writing them.
    pub fn read(self, at: usize, to: &mut [u8]) -> Result<()> {
        let range = at..at + to.len();
        match self {
            Self::Host(bytes) => to.copy_from_slice(&bytes[range]),
            Self::Device(buffer) => buffer.gpu().download(to, buffer.span().slice(range))?,
        }
        Ok(())
    }
}

impl Writable<'_> {
    #[inline]
    pub fn readable(&self) -> Readable<'_> {
        match self {
            Self::Host(bytes) => Readable::Host(bytes),
            Self::Device(buffer) => Readable::Device(buffer),
        }
    }

    #[inline]
    pub fn host(&mut self) -> Option<&mut [u8]> {
        match self {
            Self::Host(bytes) => Some(bytes),
            Self::Device(_) => None,
        }
    }

    /// Copies rows out of `from`. Each pair in `rows` is the target rows and then the source rows.
    ///
    /// If both buffers are on one GPU, the copy is only queued, and its stream is returned.
    /// Otherwise the copy is complete when this returns.
    pub fn copy_rows(
        &mut self,
        from: Readable<'_>,
        rows: &[(Rows, Rows)],
        given: Option<&Stream>,
        wait: &Wait<'_>,
    ) -> Result<Option<DeviceStream>> {
        let each_row =
            rows.iter().flat_map(|(to, from)| (0..from.count).map(|at| (to.row(at), from.row(at))));
        if let (Some(to), Some(from)) = (self.host(), from.host()) {
            for (target, source) in each_row {
                to[target].copy_from_slice(&from[source]);
            }
            return Ok(None);
        }

        let device_buffers = [self.readable(), from].into_iter().filter_map(Readable::device);
        let on_gpu = CallBuffers::new(given, device_buffers)?;
        // Callers copy to and from temporary buffers, which would be gone when a CUDA graph is
        // replayed.
        on_gpu.refuse_capture("a copy between buffers")?;
        // If both buffers are on one GPU, queue the copy there. `stream()` fails if they are on
        // different GPUs, and `buffers` has only one entry if the other buffer is in host memory.
        if let Ok(stream) = on_gpu.stream()
            && let [target, source] = &on_gpu.buffers[..]
        {
            on_gpu.queue_local(&stream, || {
                for &(written, read) in rows {
                    stream.copy_rows(target.span(), written, source.span(), read)?;
                }
                Ok(())
            })?;
            return Ok(Some(stream));
        }

        // Otherwise wait until the streams have finished with the buffers, and copy through the
        // host.
        on_gpu.wait_until_idle(wait)?;
        drop(on_gpu);
        self.copy_through_host(from, each_row)?;
        Ok(None)
    }

    /// Copies out of `from` through a small buffer in host memory. Each of `ranges` is a target
    /// range and then a source range. No stream may be using either buffer.
    pub fn copy_through_host(
        &mut self,
        from: Readable<'_>,
        ranges: impl IntoIterator<Item = (Range<usize>, Range<usize>)>,
    ) -> Result<()> {
        let mut piece = vec![0; from.len().min(PIECE_BYTES)];
        for (target, source) in ranges {
            for skip in (0..source.len()).step_by(PIECE_BYTES) {
                let piece = &mut piece[..PIECE_BYTES.min(source.len() - skip)];
                from.read(source.start + skip, piece)?;
                self.write(target.start + skip, piece)?;
            }
        }
        Ok(())
    }

    /// Copies `from` to the offset `at`. No stream may be using that memory.
    pub fn write(&mut self, at: usize, from: &[u8]) -> Result<()> {
        let range = at..at + from.len();
        match self {
            Self::Host(bytes) => bytes[range].copy_from_slice(from),
            Self::Device(buffer) => buffer.gpu().upload(buffer.span().slice(range), from)?,
        }
        Ok(())
    }
}
