//! The calls that move objects. Headers go first, and the bytes then go into buffers of the lengths that
//! those gave, so a rank never allocates for a size that it has not checked.

use std::fmt::Display;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::ObjectCommunicator;
use super::encoding::{self, Header, header};
use crate::compose::refuse;
use crate::unwinding::aborting_on_panic;
use crate::{AnyCommunicator, Communicator, Error, ErrorKind, Result, Transfer};

/// A sent object is cut into messages of this length, so that a receiver can discard one that is over
/// its limit without holding it, and without leaving the sender waiting.
const PIECE_BYTES: usize = 1 << 20;

/// The most that a sender says about why it has no object.
const REFUSAL_BYTES: usize = 1024;

pub struct Call {
    comm: AnyCommunicator,
    limit: usize,
    name: &'static str,
}

impl ObjectCommunicator {
    pub(super) fn call(self, name: &'static str) -> Call {
        Call { comm: self.comm, limit: self.limit, name }
    }
}

fn zeroed(len: usize) -> Result<Vec<u8>> {
    bytemuck::allocation::try_zeroed_vec(len)
        .map_err(|()| Error::invalid(format!("there is not enough memory for {len} bytes")))
}

impl Call {
    pub fn broadcast<T>(&self, object: Option<&T>, root: usize) -> Result<T>
    where
        T: Serialize + DeserializeOwned,
    {
        let (is_root, mut bytes) = (self.comm.rank() == root, Vec::new());
        if is_root {
            let object = object.ok_or_else(|| Error::invalid("the root passed `None`"));
            bytes = self.or_refuse(object.and_then(|object| self.encode(object)))?;
        }
        let mut header = [header(false, bytes.len())];
        self.comm.broadcast(&mut header, root)?;
        if !is_root {
            bytes = self.or_refuse(self.checked_len(&header[0], root).and_then(zeroed))?;
        }
        self.comm.broadcast(&mut bytes, root)?;
        self.decode(&bytes, root)
    }

    pub fn gather<T>(&self, object: &T, root: usize) -> Result<Option<Vec<T>>>
    where
        T: Serialize + DeserializeOwned,
    {
        let (is_root, size) = (self.comm.rank() == root, self.comm.size());
        let bytes = self.or_refuse(self.encode(object))?;
        let mut headers = vec![Header::default(); if is_root { size } else { 0 }];
        self.comm.gather(&mut headers, &[header(false, bytes.len())], root)?;
        let total = self.or_refuse(self.checked_lens(&headers))?.into_iter();
        let mut all = self.or_refuse(zeroed(total.fold(0, usize::saturating_add)))?;
        let mut sizes = vec![0; size];
        sizes[root] = bytes.len();
        let (lens, mut rest) =
            (self.comm.all_to_all_split_into(&mut all, &bytes, &sizes)?, &all[..]);
        let next = |(from, len)| self.decode(rest.split_off(..len).unwrap_or_default(), from);
        is_root.then(|| lens.into_iter().enumerate().map(next).collect()).transpose()
    }

    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, object: &T) -> Result<Vec<T>> {
        let (rank, size) = (self.comm.rank(), self.comm.size());
        let bytes = self.or_refuse(self.encode(object))?;
        let mut headers = vec![header(false, bytes.len()); size];
        self.comm.all_gather_in_place(&mut headers)?;
        let lens = self.or_refuse(self.checked_lens(&headers))?;
        let longest = lens.iter().copied().fold(bytes.len(), usize::max);
        let mut all = self.or_refuse(zeroed(longest.saturating_mul(size)))?;
        all[rank * longest..][..bytes.len()].copy_from_slice(&bytes);
        self.comm.all_gather_in_place(&mut all)?;
        let each = |(from, len)| self.decode(&all[from * longest..][..len], from);
        lens.into_iter().enumerate().map(each).collect()
    }

    pub fn scatter<T: Serialize + DeserializeOwned>(
        &self,
        objects: &[T],
        root: usize,
    ) -> Result<T> {
        let size = self.comm.size();
        let (mut all, mut sizes) = (Vec::new(), vec![0; size]);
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
        let headers: Vec<_> = sizes.iter().map(|&len| header(false, len)).collect();
        let mut own = [Header::default()];
        self.comm.scatter(&mut own, &headers, root)?;
        let mut bytes = self.or_refuse(self.checked_len(&own[0], root).and_then(zeroed))?;
        self.comm.all_to_all_split_into(&mut bytes, &all, &sizes)?;
        self.decode(&bytes, root)
    }

    /// If there is no object to send, the receiver is sent the reason in its place.
    pub fn send(&self, object: &(impl Serialize + ?Sized), dst: usize) -> Result<()> {
        let (bytes, refusal) = match self.encode(object) {
            Ok(bytes) => (bytes, None),
            Err(error) => (encoding::printable(&error.to_string()).into_bytes(), Some(error)),
        };
        let header = [header(refusal.is_some(), bytes.len())];
        let pieces = bytes.chunks(PIECE_BYTES).map(|piece| Transfer::send(piece, dst));
        let sent = self.comm.exchange([Transfer::send(&header, dst)].into_iter().chain(pieces));
        refusal.map_or(sent, |error| Err(self.error(error.kind(), error)))
    }

    pub fn recv<T: DeserializeOwned>(&self, src: usize) -> Result<T> {
        let mut header = [Header::default()];
        self.comm.recv(&mut header, src).map_err(|error| match error.kind() {
            ErrorKind::Mismatch => error.with_note("it is not an object"),
            _ => error,
        })?;
        let [header] = header;
        let (len, is_refusal) = (encoding::len(&header), encoding::is_refusal(&header));
        let allowed = if is_refusal && len <= REFUSAL_BYTES {
            Ok(len)
        } else {
            self.checked_len(&header, src)
        };
        let mut bytes = match allowed.and_then(zeroed) {
            Ok(bytes) => bytes,
            Err(error) => {
                let mut piece = vec![0u8; len.min(PIECE_BYTES)];
                for start in (0..len).step_by(PIECE_BYTES) {
                    self.comm.recv(&mut piece[..PIECE_BYTES.min(len - start)], src)?;
                }
                return Err(self.error(error.kind(), error).with_ranks([src]));
            }
        };
        bytes.chunks_mut(PIECE_BYTES).try_for_each(|piece| self.comm.recv(piece, src))?;
        if is_refusal {
            let cause = encoding::printable(&String::from_utf8_lossy(&bytes));
            let cause = format!("rank {src} has invalid arguments: {cause}");
            return Err(self.error(ErrorKind::Mismatch, cause).with_ranks([src]));
        }
        self.decode(&bytes, src)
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

    fn checked_len(&self, header: &Header, from: usize) -> Result<usize> {
        let (len, limit) = (encoding::len(header), self.limit);
        if len <= limit {
            return Ok(len);
        }
        Err(Error::invalid(format!(
            "the object of rank {from} has {len} bytes, over the limit of {limit} bytes"
        )))
    }

    fn checked_lens(&self, headers: &[Header]) -> Result<Vec<usize>> {
        headers.iter().enumerate().map(|(from, header)| self.checked_len(header, from)).collect()
    }

    /// An error takes the place of this rank's next collective, so that the peers fail at once too.
    fn or_refuse<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| refuse(&self.comm, self.name, error))
    }

    fn error(&self, kind: ErrorKind, cause: impl Display) -> Error {
        Error::new(kind, format!("{} on rank {}: {cause}", self.name, self.comm.rank()))
    }
}
