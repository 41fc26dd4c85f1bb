//! Which stream a call uses, how its buffers are ordered with that stream, and copies between them.

use super::{DeviceStream, Lent};
use crate::base::{Error, Result, lock};
use crate::buffer::{Readable, Rows, Writable};
use crate::communicator::Handle;
use crate::wait::Wait;

/// The most that a copy to or from a GPU holds in host memory.
const PIECE_BYTES: usize = 4 << 20;

/// The buffers of a call that are on a GPU.
pub(crate) struct Loan<'a> {
    pub buffers: Vec<Lent<'a>>,
    /// The stream that was given to `on_stream`, if one was.
    given: Option<DeviceStream>,
}

impl<'a> Loan<'a> {
    pub fn new<'b>(
        handle: Option<&Handle>,
        buffers: impl IntoIterator<Item = &'b Lent<'a>>,
    ) -> Result<Self>
    where
        'a: 'b,
    {
        let given = handle.map(DeviceStream::given).transpose()?.flatten();
        Ok(Self { buffers: buffers.into_iter().cloned().collect(), given })
    }

    /// The given stream, or else the first buffer's own.
    fn first_stream(&self) -> Option<DeviceStream> {
        self.given.clone().or_else(|| Some(self.buffers.first()?.home(None)))
    }

    /// The stream of the call. Fails unless it and the buffers are all on one GPU.
    pub fn stream(&self) -> Result<DeviceStream> {
        let stream = self.first_stream().ok_or_else(|| Error::backend("no buffer is on a GPU"))?;
        let device = stream.gpu().device();
        let mut others = self.buffers.iter().map(|lent| lent.gpu.device());
        let Some(other) = others.find(|&other| other != device) else { return Ok(stream) };
        let first = if self.given.is_some() { "the stream" } else { "another" };
        Err(Error::invalid(format!("a buffer is on {other}, but {first} is on {device}")))
    }

    /// Makes `stream` wait for the buffers' earlier uses.
    pub fn acquire(&self, stream: &DeviceStream) -> Result<()> {
        self.buffers.iter().try_for_each(|lent| lent.acquire(stream, self.given.as_ref()))
    }

    /// Makes the buffers' later uses wait for what is on `stream` now.
    pub fn release(&self, stream: &DeviceStream) -> Result<()> {
        self.buffers.iter().try_for_each(|lent| lent.release(stream, self.given.as_ref()))
    }

    /// Waits until no stream is using the buffers, so that the host can copy them at any time.
    pub fn settle(&self, wait: &Wait<'_>) -> Result<()> {
        let stream = self.first_stream().filter(|_| !self.buffers.is_empty());
        stream.map_or(Ok(()), |stream| self.acquire(&stream).and_then(|()| stream.drain(wait)))
    }
}

/// Copies to the first of each pair of `rows` from the second. Within one GPU the copy is only queued,
/// and the stream is returned.
pub(crate) fn copy_rows(
    (mut to, from): (Writable<'_>, Readable<'_>),
    rows: &[(Rows, Rows)],
    handle: Option<&Handle>,
    wait: &Wait<'_>,
) -> Result<Option<DeviceStream>> {
    let loan = Loan::new(handle, [to.readable(), from].into_iter().filter_map(Readable::device))?;
    if let ([target, source], Ok(stream)) = (&loan.buffers[..], loan.stream()) {
        loan.acquire(&stream)?;
        let copy = |&(a, b)| stream.copy_rows((target.span, a), (source.span, b));
        let copied = rows.iter().try_for_each(copy).and(loan.release(&stream));
        let mut copying = lock(&stream.gpu.copying);
        copying.retain(|(done, _)| !done.has_passed().unwrap_or(true));
        copying.push((stream.mark()?, stream.clone()));
        return copied.map(|()| Some(stream));
    }
    loan.settle(wait)?;
    drop(loan);
    let mut piece = vec![0; from.len().min(PIECE_BYTES)];
    for (target, source) in rows {
        for index in 0..source.count {
            for skip in (0..source.len).step_by(PIECE_BYTES) {
                let piece = &mut piece[..PIECE_BYTES.min(source.len - skip)];
                from.read(source.row(index).start + skip, piece)?;
                to.write(target.row(index).start + skip, piece)?;
            }
        }
    }
    Ok(None)
}
