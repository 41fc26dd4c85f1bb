//! The memory file that a job's ranks on one machine share.
//!
//! The file is a `memfd`, so it has no name and disappears with the last process that has it open.
//! It is huge but sparse: a page costs memory only once it is touched. Every group takes a range of
//! it, and the last rank to leave a group gives back both the pages and the range. So to split a
//! group, the ranks need only agree on an offset.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use comm_core::base::{lock, nonce};
use comm_core::{Error, ErrorKind, Result};
use rustix::fs::{FallocateFlags, MemfdFlags, Mode, SealFlags};
use rustix::process::{Resource, getrlimit};

use super::pages::Pages;
use crate::header::{MAGIC_AT, MAX_RANKS, RANKS_AT, UNUSED_FROM_AT, check_size, header_len};
use crate::mapping::{GRANULE, Mapping};
use crate::region::Geometry;

/// Changes whenever the layout of the file does.
const MAGIC: u64 = u64::from_be_bytes(*b"commshm5");

pub struct Arena {
    pub file: File,
    len: u64,
    pub size: usize,
    /// A random number that identifies this process, even across PID namespaces. It is never 0.
    pub token: u64,
    pub header: Mapping,
    /// The ranges that this process has mapped, by offset, so that its threads share one mapping of
    /// each.
    mapped: Mutex<HashMap<u64, Weak<Mapping>>>,
    /// The offsets of the zeroed ranges that this process may use again, by the size of their
    /// groups.
    pub(super) spare: Mutex<HashMap<usize, Vec<u64>>>,
}

pub fn failed(what: &str, cause: impl Into<std::io::Error>) -> Error {
    let cause = cause.into();
    Error::backend(format!("cannot {what} shared memory: {cause}")).with_source(cause)
}

impl Arena {
    /// Makes a new file for `size` ranks.
    pub fn create(size: usize) -> Result<Self> {
        check_size(size)?;
        // Growing a file past the limit would end the process with `SIGXFSZ`.
        let len = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX).min(1 << 62);
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = rustix::fs::memfd_create("comm", flags)
            .and_then(|file| {
                rustix::fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
                rustix::fs::ftruncate(&file, len)?;
                rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
                Ok(file)
            })
            .map_err(|error| failed("create", error))?;
        let arena = Self::of_file(file, size)?;
        let used = header_len(size) as u64 + Geometry::of(size).span();
        arena.header.u64(UNUSED_FROM_AT).store(used, Relaxed);
        arena.header.u64(RANKS_AT).store(size as u64, Relaxed);
        // Relaxed stores are enough. Peers get the file through a socket later, and that transfer
        // orders these stores before the peers' loads.
        arena.header.u64(MAGIC_AT).store(MAGIC, Relaxed);
        Ok(arena)
    }

    /// Opens the file that rank 0 has sent. Fails unless it is an arena of this library version for
    /// `size` ranks.
    pub fn open(file: OwnedFd, size: usize) -> Result<Self> {
        let refuse = |cause: String| Err(Error::new(ErrorKind::Launch, cause));
        let seals = rustix::fs::fcntl_get_seals(&file);
        if size > MAX_RANKS || !seals.is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
            return refuse("rank 0 sent a file that is not this job's shared memory".to_owned());
        }
        let arena = Self::of_file(file, size)?;
        let word = |at| arena.header.u64(at).load(Relaxed);
        if word(MAGIC_AT) != MAGIC {
            return refuse("rank 0 runs another version of the library".to_owned());
        }
        let theirs = word(RANKS_AT);
        if theirs != size as u64 {
            return refuse(format!(
                "rank 0 counts {theirs} ranks on this machine, this rank {size}"
            ));
        }
        Ok(arena)
    }

    fn of_file(file: OwnedFd, size: usize) -> Result<Self> {
        let len =
            rustix::fs::fstat(&file).map_err(|error| failed("measure", error))?.st_size as u64;
        let header = map_within(file.as_fd(), len, 0, header_len(size))?;
        Ok(Self {
            file: file.into(),
            len,
            size,
            token: nonce() | 1,
            header,
            mapped: Mutex::default(),
            spare: Mutex::default(),
        })
    }

    /// Maps a range of the file, or returns this process's existing mapping of it.
    pub fn map(&self, offset: u64, len: usize) -> Result<Arc<Mapping>> {
        let mut mapped = lock(&self.mapped);
        if let Some(mapping) = mapped.get(&offset).and_then(Weak::upgrade) {
            return Ok(mapping);
        }
        let mapping = Arc::new(self.map_apart(offset, len)?);
        // Dead entries are removed only when the table would otherwise grow.
        if mapped.len() == mapped.capacity() {
            mapped.retain(|_, mapping| mapping.strong_count() > 0);
        }
        mapped.insert(offset, Arc::downgrade(&mapping));
        Ok(mapping)
    }

    /// Makes a new mapping of a range. Unlike `map`, this neither reuses nor caches a mapping.
    pub fn map_apart(&self, offset: u64, len: usize) -> Result<Mapping> {
        map_within(self.file.as_fd(), self.len, offset, len)
    }

    /// Reserves `len` unused bytes at an offset that is a multiple of `len`, and returns that
    /// offset. Returns `None` if the range would pass the middle of the file, since the second half
    /// is left for groups.
    pub fn reserve_aligned(&self, len: u64) -> Option<u64> {
        let end_of_reservation = |unused_from: u64| {
            let start = unused_from.checked_next_multiple_of(len)?;
            let end = start.checked_add(len)?;
            if end <= self.len / 2 { Some(end) } else { None }
        };
        // Relaxed ordering is enough, since all that matters is that no two ranks get the same
        // range.
        let unused_from = self.header.u64(UNUSED_FROM_AT);
        let before = unused_from.fetch_update(Relaxed, Relaxed, end_of_reservation).ok()?;
        Some(before.next_multiple_of(len))
    }

    /// Maps the start of a range that no group is using.
    pub fn peek(&self, offset: u64) -> Result<Mapping> {
        self.map_apart(offset, GRANULE)
    }

    /// Frees a range's pages, after which it reads as zeros.
    pub fn clear(&self, offset: u64, len: u64) -> Result<()> {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        rustix::fs::fallocate(&self.file, punch, offset, len).map_err(|error| failed("free", error))
    }

    /// Writes zeros over a range of whole pages, for a kernel that cannot [`clear`](Self::clear)
    /// it. A page that already reads as zeros is not written, so that it takes no memory.
    pub fn overwrite(&self, offset: u64, len: usize) -> std::io::Result<()> {
        const PIECE: usize = 4096;
        let mut read = vec![0; GRANULE];
        for start in (0..len).step_by(GRANULE) {
            let read = &mut read[..GRANULE.min(len - start)];
            let start = offset + start as u64;
            self.file.read_exact_at(read, start)?;
            for (piece, at) in read.chunks(PIECE).zip((start..).step_by(PIECE)) {
                if piece != [0; PIECE] {
                    self.file.write_all_at(&[0; PIECE], at)?;
                }
            }
        }
        Ok(())
    }
}

fn map_within(file: BorrowedFd<'_>, file_len: u64, offset: u64, len: usize) -> Result<Mapping> {
    if offset.checked_add(len as u64).is_none_or(|end| end > file_len) {
        return Err(Error::backend(format!(
            "shared memory is a sparse file, and needs more than {file_len} bytes of offsets: \
             raise the file size limit (`ulimit -f`)"
        )));
    }
    let pages = Pages::map(file, offset, len).map_err(|error| failed("map", error))?;
    Ok(Mapping::new(pages))
}
