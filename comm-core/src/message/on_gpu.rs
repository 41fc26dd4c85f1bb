//! Prepares a call that has buffers on a GPU, on the thread that makes it.

use super::endpoint::{DirectAccess, NewCall};
use super::transfer::Lent;
use crate::backend::DeviceLink;
use crate::base::Result;
use crate::gpu::{CallBuffers, DeviceBuffer, uncapturable};

/// Prepares a call that has buffers on a GPU.
///
/// If several of its messages can go straight from GPU to GPU, the call is marked as seeking a
/// group, so that they may be launched together. Normally `call.ready` is then set, to tell when
/// the streams have finished with the buffers. But if the stream is capturing a CUDA graph, the
/// call is marked as captured instead, or fails if it cannot be captured.
#[inline(never)]
pub(super) fn prepare(
    rank: usize,
    link: Option<&dyn DeviceLink>,
    call: &mut NewCall<'_>,
    transfers: &[Lent<'_>],
) -> Result<()> {
    let link = link.filter(|_| call.may_go_direct);
    let goes_direct = |transfer: &&Lent<'_>| {
        transfer.peer() != Some(rank)
            && DirectAccess::of(link, transfer.on_device()) == DirectAccess::Whole
    };
    let direct_count = transfers.iter().filter(goes_direct).count();
    if direct_count > 1 {
        call.header.seek_group();
    }

    let buffers = transfers.iter().filter_map(Lent::on_device);
    let on_gpu = CallBuffers::new(call.options.stream.as_ref(), buffers)?;
    let stream = on_gpu.stream()?;
    if !stream.is_capturing() {
        call.ready = Some(on_gpu.ready(&stream)?);
        return Ok(());
    }

    let writes_bools = on_gpu.buffers.iter().any(DeviceBuffer::gets_bools);
    if call.started.is_some() {
        // A nonblocking call would be added to the graph at a time that the program cannot know.
        return Err(uncapturable("a message that is started")
            .with_note("make the sends and receives one blocking `exchange`"));
    } else if direct_count < transfers.len() {
        return Err(uncapturable("a message that NCCL does not carry from GPU to GPU"));
    } else if writes_bools && stream.gpu().kernels().is_err() {
        return Err(uncapturable(
            "a message of bools, on a GPU where the library's kernels do not work,",
        ));
    }
    call.header.mark_captured();
    on_gpu.acquire(&stream)
}
