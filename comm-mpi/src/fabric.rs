//! A private MPI communicator, as a [`Fabric`] for the engine.

use std::ffi::c_int;
use std::ptr::NonNull;
use std::time::Duration;

use comm_core::base::{mix, nonce};
use comm_core::wait::sleep_until;
use comm_core::{Error, Result};
use comm_engine::{Fabric, RequestId, SegmentTag, Tag};
use slab::Slab;

use crate::ffi::{self, Address, Comm, Private, Request};
use crate::marks::{self, MARK_BYTES};

/// The tag of all packets. The lanes' tags follow it.
const PACKET_TAG: c_int = 0;

/// The segments of one lane cycle through this many tags. So if MPI loses a segment, the next one
/// cannot be received in its place.
const TAGS_IN_A_LANE: u32 = 8;

/// The length of the pieces into which data is cut. Over TCP, Open MPI needs a handshake for a
/// message of 64 KiB or more, which doubles its time.
const PIECE_BYTES: usize = 60 << 10;

/// A collective's transfer of up to this length is cut into segments of `PIECE_BYTES`, to avoid
/// MPI's rendezvous handshake. For a longer transfer the handshake is worth its cost, and also
/// keeps MPI from buffering data that has no receive yet.
const MOST_BYTES_IN_PIECES: usize = 1 << 20;

/// How long the requests of a failed call get to end, or to be cancelled.
const RELEASE_WAIT: Duration = Duration::from_millis(100);

/// How long `MPI_Cancel` may block before the process is aborted. Intel MPI's blocks for as long as
/// the sender is stopped.
const CANCEL_LIMIT: Duration = Duration::from_secs(2);

/// A send or a receive that the engine has started.
struct MpiTransfer {
    request: Request,
    /// A message that is too short to hold a sentinel value (see [`marks`]) travels in this buffer
    /// instead, padded with zeros.
    padded: Option<Box<[u8; MARK_BYTES]>>,
    /// What is needed to check a receive when it ends. It is `None` for a send.
    receive: Option<Receive>,
}

/// What is needed to check that MPI has really filled a receive's buffer.
struct Receive {
    peer: usize,
    /// The caller's buffer.
    buffer: NonNull<[u8]>,
    /// The sentinel value that was written before the receive began (see `marks`).
    mark: u64,
}

// SAFETY: `buffer` stands for the `&mut [u8]` that was passed to `start_recv`, and that type is
// `Send`.
unsafe impl Send for Receive {}

pub struct MpiFabric {
    comm: Private,
    lanes: u32,
    transfers: Slab<MpiTransfer>,
    /// The sentinel value (see `marks`) that was written into the buffer of the latest receive.
    mark: u64,
}

impl MpiFabric {
    pub fn new(comm: Private) -> Result<Self> {
        let lanes = Comm::max_tag()?.unsigned_abs() / TAGS_IN_A_LANE;
        Ok(Self { comm, lanes, transfers: Slab::new(), mark: nonce() })
    }

    /// Turns a peer and an engine's tag into what an MPI call needs. After `PACKET_TAG`, each lane
    /// (one kind of traffic in one group) has a block of `TAGS_IN_A_LANE` tags, which its segments
    /// use in rotation.
    fn address(&self, rank: usize, tag: Tag) -> Address {
        let tag = match tag {
            Tag::Packet => PACKET_TAG,
            Tag::Segment(SegmentTag { lane, number }) => {
                let block_start = lane * TAGS_IN_A_LANE;
                let place_in_block = number % TAGS_IN_A_LANE;
                PACKET_TAG + 1 + (block_start + place_in_block) as c_int
            }
        };
        Address { comm: self.comm, rank, tag }
    }
}

impl Fabric for MpiFabric {
    fn lanes(&self) -> u32 {
        self.lanes
    }

    fn piece_bytes(&self) -> usize {
        PIECE_BYTES
    }

    fn segment_bytes(&self, total: usize) -> usize {
        if total <= MOST_BYTES_IN_PIECES { PIECE_BYTES } else { total }
    }

    fn check_access(&self) -> Result<()> {
        ffi::check_access()
    }

    fn allows_background_thread(&self) -> bool {
        ffi::is_open_to_any_thread()
    }

    fn probe(&mut self) -> Result<Option<(usize, usize)>> {
        self.comm.probe(Some(PACKET_TAG))
    }

    unsafe fn start_send(&mut self, peer: usize, tag: Tag, bytes: &[u8]) -> Result<RequestId> {
        let mut padded = None;
        let mut bytes = bytes;
        // The receiver writes a sentinel value of `MARK_BYTES` into its buffer, and expects the
        // message to overwrite it (see `marks`). So a shorter message is padded.
        if bytes.len() < MARK_BYTES {
            let padded = padded.insert(Box::new([0; MARK_BYTES]));
            padded[..bytes.len()].copy_from_slice(bytes);
            bytes = &padded[..];
        }
        // SAFETY: the caller keeps its bytes in place and unchanged until the request ends. If
        // `padded` is sent instead, its heap buffer is stored with the request for that long.
        let request = unsafe { Request::send(bytes, self.address(peer, tag)) }?;
        Ok(RequestId(self.transfers.insert(MpiTransfer { request, padded, receive: None })))
    }

    unsafe fn start_recv(&mut self, peer: usize, tag: Tag, buffer: &mut [u8]) -> Result<RequestId> {
        // Each receive gets a new sentinel value (see `marks`). It is written into the buffer
        // first, so that `test` can check that MPI has really overwritten the buffer.
        self.mark = mix(self.mark, 1);
        let receive = Receive { peer, buffer: NonNull::from(&mut *buffer), mark: self.mark };
        // The sender pads a message that is shorter than a sentinel, so such a message needs a
        // longer buffer.
        let mut padded = None;
        let target = if buffer.len() < MARK_BYTES {
            &mut padded.insert(Box::new([0; MARK_BYTES]))[..]
        } else {
            buffer
        };
        marks::write(target, self.mark);
        // SAFETY: the caller keeps `buffer` in place and untouched until the request ends. If
        // `padded` is the target instead, its heap buffer is stored with the request for that long.
        let request = unsafe { Request::recv(target, self.address(peer, tag)) }?;
        Ok(RequestId(self.transfers.insert(MpiTransfer {
            request,
            padded,
            receive: Some(receive),
        })))
    }

    /// Once MPI reports that a receive has ended, this checks that all the sentinel values in its
    /// buffer (see `marks`) were overwritten. If the message came in a padded buffer, it is then
    /// copied to the caller's buffer.
    fn test(&mut self, id: RequestId) -> Result<bool> {
        let transfer = &mut self.transfers[id.0];
        if !transfer.request.test()? {
            return Ok(false);
        }
        if let Some(Receive { peer, buffer, mark }) = &mut transfer.receive {
            // SAFETY: the caller of `start_recv` keeps `buffer` in place and untouched until `test`
            // returns true. The request has ended, so MPI no longer writes to `buffer`.
            let buffer = unsafe { buffer.as_mut() };
            let padded = transfer.padded.as_deref();
            let received: &[u8] = match padded {
                Some(padded) => padded,
                None => buffer,
            };
            if !marks::are_all_replaced(received, *mark) {
                return Err(Error::backend(format!(
                    "MPI has reported a message from its rank {peer} that did not arrive whole: the \
                     connection may have been reset"
                )));
            }
            if let Some(padded) = padded {
                buffer.copy_from_slice(&padded[..buffer.len()]);
            }
        }
        self.transfers.remove(id.0);
        Ok(true)
    }

    /// Cancels `requests`, and waits up to `RELEASE_WAIT` for them to end. MPI can cancel only a
    /// receive that has not matched yet. If a request is still unfinished after the wait, the job
    /// is aborted, because MPI would go on using the caller's buffer.
    fn release(&mut self, requests: &[RequestId], error: &Error) -> Result<()> {
        let message = format!("{error}; MPI cannot take back a transfer, so the job is aborted");
        // `MPI_Cancel` itself can block, so a timer thread ends the process if this takes too long.
        // If that thread cannot start, the cancel goes ahead without a timer.
        let timer = ffi::abort_after(CANCEL_LIMIT, message.clone());
        let mut unfinished: Vec<MpiTransfer> =
            requests.iter().map(|id| self.transfers.remove(id.0)).collect();
        for transfer in &mut unfinished {
            transfer.request.cancel();
        }
        let have_all_ended = sleep_until(Some(RELEASE_WAIT), || {
            unfinished.retain_mut(|transfer| !transfer.request.has_ended());
            unfinished.is_empty()
        });
        drop(timer);
        if !have_all_ended {
            ffi::abort_with(&message);
        }
        Ok(())
    }

    /// MPI may still be using the unfinished requests and their buffers, so both are handed to
    /// `ffi::abandon`, which keeps the buffers until the requests have ended.
    fn close(self: Box<Self>, buffers: Vec<Vec<u8>>) {
        let mut requests = Vec::new();
        let mut buffers = buffers;
        for (_, transfer) in self.transfers {
            requests.push(transfer.request);
            if let Some(padded) = transfer.padded {
                // Turning the box into a `Vec` does not move the bytes, which MPI may still use.
                buffers.push((padded as Box<[u8]>).into_vec());
            }
        }
        ffi::abandon(requests, buffers);
    }
}
