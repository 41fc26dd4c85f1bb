//! The calls that move objects. A rank never allocates for a size that it has not checked.
//!
//! In a collective, the ranks exchange the objects' lengths first, and then their bytes. `send`
//! puts an object in a single message, so that several threads can receive without each getting a
//! part of it. The message's last byte says whether the other bytes are an object, or the reason
//! why the sender could not encode its object.

use std::fmt::Display;

use comm_core::communicator::{recv_opaque, send_opaque};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::ObjectCommunicator;
use super::encoding;
use crate::compose::refuse;
use crate::unwinding::aborting_on_panic;
use crate::{AnyCommunicator, Communicator, Error, ErrorKind, Result};

/// The last byte of a message that holds an object.
const OBJECT: u8 = 0;
/// The last byte of a message that holds the reason why the sender could not encode its object.
const REFUSAL: u8 = 1;

/// An upper bound on the length of the reason in a [`REFUSAL`] message.
const REFUSAL_BYTES: usize = 1024;

/// An object's length, in little-endian bytes. Ranks compare the element types of their calls, and
/// this array is a different type from any number. So a peer that is in an ordinary collective on
/// numbers causes a `Mismatch`, and its data is not taken for a length.
type Header = [u8; 8];

fn header(len: usize) -> Header {
    (len as u64).to_le_bytes()
}

/// One call that moves objects. `name` is the call's name in errors.
pub struct ObjectCall {
    comm: AnyCommunicator,
    limit: usize,
    name: &'static str,
}

impl ObjectCommunicator {
    pub(super) fn call(self, name: &'static str) -> ObjectCall {
        ObjectCall { comm: self.comm, limit: self.limit, name }
    }
}

fn zeroed(len: usize) -> Result<Vec<u8>> {
    bytemuck::allocation::try_zeroed_vec(len)
        .map_err(|()| Error::invalid(format!("there is not enough memory for {len} bytes")))
}

impl ObjectCall {
    /// Broadcasts the length of the root's encoded object, and then the bytes. In between, the
    /// other ranks check the length against their limits and allocate a buffer.
    pub fn broadcast<T>(&self, object: Option<&T>, root: usize) -> Result<T>
    where
        T: Serialize + DeserializeOwned,
    {
        let is_root = self.comm.rank() == root;
        let mut bytes = Vec::new();
        if is_root {
            let encoded = match object {
                Some(object) => self.encode(object),
                None => Err(Error::invalid("the root passed `None`")),
            };
            bytes = self.or_refuse(encoded)?;
        }
        let mut header = [header(bytes.len())];
        self.comm.broadcast(&mut header, root)?;
        if !is_root {
            bytes = self.or_refuse(self.buffer_for(&header[0], root))?;
        }
        self.comm.broadcast(&mut bytes, root)?;
        self.decode(&bytes, root)
    }

    /// Gathers the lengths of the encoded objects on the root, which checks them and allocates a
    /// buffer. Then gathers the bytes. On the other ranks, `headers` and `all` stay empty.
    pub fn gather<T>(&self, object: &T, root: usize) -> Result<Option<Vec<T>>>
    where
        T: Serialize + DeserializeOwned,
    {
        let is_root = self.comm.rank() == root;
        let size = self.comm.size();
        let bytes = self.or_refuse(self.encode(object))?;
        let mut headers = vec![Header::default(); if is_root { size } else { 0 }];
        self.comm.gather(&mut headers, &[header(bytes.len())], root)?;
        let lens = self.or_refuse(self.checked_lens(&headers))?;
        let total = lens.into_iter().fold(0, usize::saturating_add);
        let mut all = self.or_refuse(zeroed(total))?;
        // An uneven gather is an all-to-all in which each rank sends only to the root.
        let mut sizes = vec![0; size];
        sizes[root] = bytes.len();
        let lens = self.comm.all_to_all_split_into(&mut all, &bytes, &sizes)?;
        if is_root { self.decode_each(&all, &lens).map(Some) } else { Ok(None) }
    }

    /// Exchanges and checks the lengths of the encoded objects, and then gathers and decodes them.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, object: &T) -> Result<Vec<T>> {
        let bytes = self.or_refuse(self.encode(object))?;
        // `all_gather_cat` exchanges the lengths too, but it allocates for whatever lengths the
        // peers claim. This extra round lets each rank check them against its limit first.
        let mut headers = vec![header(bytes.len()); self.comm.size()];
        self.comm.all_gather_in_place(&mut headers)?;
        self.or_refuse(self.checked_lens(&headers))?;
        let (all, lens) = self.comm.all_gather_cat(&bytes, 0)?;
        // Free this rank's encoded object before decoding allocates more. `all` has a copy.
        drop(bytes);
        self.decode_each(all.as_slice()?, &lens)
    }

    /// The root encodes one object for each rank, and scatters the lengths. Each rank checks its
    /// length and allocates a buffer, and then the root sends the bytes.
    pub fn scatter<T: Serialize + DeserializeOwned>(
        &self,
        objects: &[T],
        root: usize,
    ) -> Result<T> {
        let size = self.comm.size();
        let mut all = Vec::new();
        let mut sizes = vec![0; size];
        if self.comm.rank() == root {
            if objects.len() != size {
                let cause = format!("there are {} objects for {size} ranks", objects.len());
                return self.or_refuse(Err(Error::invalid(cause)));
            }
            for (object, len) in objects.iter().zip(&mut sizes) {
                let bytes = self.or_refuse(self.encode(object))?;
                *len = bytes.len();
                all.extend(bytes);
            }
        }
        let headers: Vec<_> = sizes.iter().map(|&len| header(len)).collect();
        let mut own = [Header::default()];
        self.comm.scatter(&mut own, &headers, root)?;
        let mut bytes = self.or_refuse(self.buffer_for(&own[0], root))?;
        // An uneven scatter is an all-to-all in which only the root sends.
        self.comm.all_to_all_split_into(&mut bytes, &all, &sizes)?;
        self.decode(&bytes, root)
    }

    /// Sends `object`. If encoding fails, the receiver is sent the reason instead, so that it does
    /// not keep waiting.
    pub fn send(&self, object: &(impl Serialize + ?Sized), dst: usize) -> Result<()> {
        match self.encode(object) {
            Ok(mut bytes) => {
                // Without this, `push` could double the capacity of a large buffer.
                bytes.reserve_exact(1);
                bytes.push(OBJECT);
                send_opaque(&self.comm, &bytes, dst)
            }
            Err(error) => {
                let mut bytes = encoding::printable(&error.to_string()).into_bytes();
                bytes.push(REFUSAL);
                // The caller needs the reason why encoding failed, more than any failure of this
                // send.
                _ = send_opaque(&self.comm, &bytes, dst);
                Err(self.error(error.kind(), error))
            }
        }
    }

    /// Receives one message from `src`, and decodes its object. Fails if the message is the
    /// sender's encoding error, or the object is over this rank's limit.
    pub fn recv<T: DeserializeOwned>(&self, src: usize) -> Result<T> {
        // The message may hold an object or the sender's encoding error. Both end with one extra
        // byte, which says which of the two it is.
        let longest = self.limit.max(REFUSAL_BYTES).saturating_add(1);
        let message =
            recv_opaque(&self.comm, src, longest).map_err(|error| match error.kind() {
                ErrorKind::Mismatch => error.with_note("it is not an object"),
                _ => error,
            })?;
        let bytes: &[u8] = match message.bytes() {
            Some([reason @ .., REFUSAL]) => {
                let reason = encoding::printable(&String::from_utf8_lossy(reason));
                let cause = format!("rank {src} has invalid arguments: {reason}");
                return Err(self.error(ErrorKind::Mismatch, cause).with_ranks([src]));
            }
            Some([object @ .., _]) => object,
            // The message was empty, or so long that `recv_opaque` discarded it. Below, `decode`
            // fails for an empty message, and `checked_len` for a discarded one.
            Some([]) | None => &[],
        };
        let object_len = message.sent_len().saturating_sub(1);
        if let Err(error) = self.checked_len(&header(object_len), src) {
            return Err(self.error(error.kind(), error).with_ranks([src]));
        }
        self.decode(bytes, src)
    }

    fn encode(&self, object: &(impl Serialize + ?Sized)) -> Result<Vec<u8>> {
        let encode = || encoding::encode(object, self.limit);
        aborting_on_panic(&self.comm, "the serialization of an object", encode)
    }

    fn decode<T: DeserializeOwned>(&self, bytes: &[u8], from: usize) -> Result<T> {
        encoding::decode(bytes).map_err(|cause| {
            let wanted = std::any::type_name::<T>();
            let cause = format!("the object of rank {from} cannot be read as `{wanted}`: {cause}");
            self.error(ErrorKind::Mismatch, cause).with_ranks([from])
        })
    }

    /// Decodes every rank's object. `bytes` holds the encoded objects back to back, in rank order,
    /// and `lens` gives their lengths.
    fn decode_each<T: DeserializeOwned>(&self, mut bytes: &[u8], lens: &[usize]) -> Result<Vec<T>> {
        let mut objects = Vec::with_capacity(lens.len());
        for (from, &len) in lens.iter().enumerate() {
            // If `bytes` is too short, `encoded` is empty, and `decode` reports the error.
            let encoded = bytes.split_off(..len).unwrap_or_default();
            objects.push(self.decode(encoded, from)?);
        }
        Ok(objects)
    }

    /// The length in the `header` from the rank `from`. Fails if it is over this rank's limit.
    fn checked_len(&self, header: &Header, from: usize) -> Result<usize> {
        // A length that does not fit in a `usize` saturates.
        let len = usize::try_from(u64::from_le_bytes(*header)).unwrap_or(usize::MAX);
        let limit = self.limit;
        if len <= limit {
            return Ok(len);
        }
        Err(Error::invalid(format!(
            "the object of rank {from} has {len} bytes, over the limit of {limit} bytes"
        )))
    }

    /// Allocates a buffer for the object that `header` announces, unless it is over the limit.
    fn buffer_for(&self, header: &Header, from: usize) -> Result<Vec<u8>> {
        zeroed(self.checked_len(header, from)?)
    }

    /// As `checked_len`, for one header from each rank.
    fn checked_lens(&self, headers: &[Header]) -> Result<Vec<usize>> {
        headers.iter().enumerate().map(|(from, header)| self.checked_len(header, from)).collect()
    }

    /// Returns `result`. If `result` is an error, this rank first takes part in the next collective
    /// only to report the error. The peers then fail at once instead of waiting for this rank.
    fn or_refuse<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| refuse(&self.comm, self.name, error))
    }

    fn error(&self, kind: ErrorKind, cause: impl Display) -> Error {
        Error::new(kind, format!("{} on rank {}: {cause}", self.name, self.comm.rank()))
    }
}
