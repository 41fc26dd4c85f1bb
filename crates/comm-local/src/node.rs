//! The memory file that a job's ranks on one machine share, and each rank's seat in it.
//!
//! The file is a `memfd`, so it has no name and goes with the last process. It is huge but sparse:
//! every group takes a fresh range, pages cost memory only once touched, and the last rank to leave a
//! group gives them back. So a split passes no descriptor, and needs no set-up but an offset.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, LazyLock, Mutex, Weak};

use comm_core::{Error, ErrorKind, Result, lock};
use rustix::fs::{FallocateFlags, MemfdFlags, Mode, SealFlags};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::liveness;
use crate::mapping::{GRANULE, Mapping};
use crate::region::Geometry;

/// Changes whenever the layout of the file does.
const MAGIC: u64 = u64::from_be_bytes(*b"commshm1");
const MAX_SEATS: usize = 1 << 16;

// The header: these words, a bit for each CPU that some rank may run on, then the seats.
const MAGIC_AT: usize = 0;
const SEATS_AT: usize = 8;
const UNUSED_FROM_AT: usize = 16;
const CPUS_AT: usize = 64;
const CPU_WORDS: usize = CpuSet::MAX_CPU / 64;
const FIRST_SEAT_AT: usize = CPUS_AT + 8 * CPU_WORDS;

// A seat: the token of its process, or 0 until it is taken; then what the rank is stalled in.
const ACTIVITY_BYTES: usize = 248;
const SEAT_BYTES: usize = 8 + ACTIVITY_BYTES;

/// Tells this process from the others, even across PID namespaces.
static TOKEN: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(std::process::id()) | 1);

struct Arena {
    file: OwnedFd,
    len: u64,
    seats: usize,
    header: Mapping,
    /// By offset, so that the threads of one process share their mappings.
    mapped: Mutex<HashMap<u64, Weak<Mapping>>>,
}

/// One rank's hold on its machine's shared memory.
#[derive(Clone)]
pub struct Node {
    arena: Arc<Arena>,
    seat: usize,
}

fn failed(what: &str, cause: impl Into<std::io::Error>) -> Error {
    Error::backend(format!("cannot {what} shared memory: {}", cause.into()))
}

fn header_len(seats: usize) -> usize {
    (FIRST_SEAT_AT + seats * SEAT_BYTES).next_multiple_of(GRANULE)
}

impl Arena {
    fn create(seats: usize) -> Result<Self> {
        if !(1..=MAX_SEATS).contains(&seats) {
            let cause = format!("a machine takes 1 to {MAX_SEATS} ranks, not {seats}");
            return Err(Error::invalid(cause));
        }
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
        let arena = Self::map(file, seats)?;
        let used = header_len(seats) as u64 + Geometry::of(seats).span();
        arena.header.u64(UNUSED_FROM_AT).store(used, Relaxed);
        arena.header.u64(SEATS_AT).store(seats as u64, Relaxed);
        // Peers get the file through a socket after this, which orders these stores.
        arena.header.u64(MAGIC_AT).store(MAGIC, Relaxed);
        Ok(arena)
    }

    /// Checks a file that a peer has sent.
    fn open(file: OwnedFd, seats: usize) -> Result<Self> {
        let refuse = |cause: String| Err(Error::new(ErrorKind::Launch, cause));
        let seals = rustix::fs::fcntl_get_seals(&file);
        if seats > MAX_SEATS || !seals.is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
            return refuse("rank 0 sent a file that is not this job's shared memory".to_owned());
        }
        let arena = Self::map(file, seats)?;
        let word = |at| arena.header.u64(at).load(Relaxed);
        match (word(MAGIC_AT), word(SEATS_AT)) {
            (MAGIC, theirs) if theirs == seats as u64 => Ok(arena),
            (MAGIC, theirs) => {
                refuse(format!("rank 0 counts {theirs} ranks on this machine, this rank {seats}"))
            }
            _ => refuse("rank 0 runs another version of the library".to_owned()),
        }
    }

    fn map(file: OwnedFd, seats: usize) -> Result<Self> {
        let len =
            rustix::fs::fstat(&file).map_err(|error| failed("measure", error))?.st_size as u64;
        let header = map_within(file.as_fd(), len, 0, header_len(seats))?;
        Ok(Self { file, len, seats, header, mapped: Mutex::default() })
    }
}

fn map_within(file: BorrowedFd<'_>, file_len: u64, offset: u64, len: usize) -> Result<Mapping> {
    if offset.checked_add(len as u64).is_none_or(|end| end > file_len) {
        return Err(Error::backend(format!(
            "shared memory is a sparse file, and needs more than {file_len} bytes of offsets: \
             raise the file size limit (`ulimit -f`)"
        )));
    }
    Mapping::new(file, offset, len).map_err(|error| failed("map", error))
}

impl Node {
    /// A seat for each of `seats` threads.
    pub(crate) fn for_threads(seats: usize) -> Result<Vec<Self>> {
        let arena = Arc::new(Arena::create(seats)?);
        (0..seats).map(|seat| Self::sit(arena.clone(), seat)).collect()
    }

    /// Makes the file, and takes the first seat.
    pub(crate) fn host(seats: usize) -> Result<Self> {
        Self::sit(Arc::new(Arena::create(seats)?), 0)
    }

    /// Takes a seat in the host's file.
    pub(crate) fn guest(file: OwnedFd, seat: usize, seats: usize) -> Result<Self> {
        Self::sit(Arc::new(Arena::open(file, seats)?), seat)
    }

    fn sit(arena: Arc<Arena>, seat: usize) -> Result<Self> {
        let node = Self { arena, seat };
        if node.is_seated(seat) {
            let cause = format!("two processes claim to be rank {seat} on this machine");
            return Err(Error::new(ErrorKind::Launch, cause));
        }
        liveness::take(node.file(), seat).map_err(|error| failed("take a seat in", error))?;
        let cpus = sched_getaffinity(None).unwrap_or_default();
        for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| cpus.is_set(cpu)) {
            node.arena.header.u64(CPUS_AT + cpu / 64 * 8).fetch_or(1 << (cpu % 64), Relaxed);
        }
        // Pairs with `token`: whoever sees the seat taken sees the CPUs, and finds the lock held.
        node.arena.header.u64(FIRST_SEAT_AT + seat * SEAT_BYTES).store(*TOKEN, Release);
        Ok(node)
    }

    /// This rank's index among the job's ranks on this machine.
    pub fn seat(&self) -> usize {
        self.seat
    }

    pub(crate) fn seats(&self) -> usize {
        self.arena.seats
    }

    pub(crate) fn file(&self) -> BorrowedFd<'_> {
        self.arena.file.as_fd()
    }

    fn token(&self, seat: usize) -> u64 {
        self.arena.header.u64(FIRST_SEAT_AT + seat * SEAT_BYTES).load(Acquire)
    }

    pub(crate) fn is_seated(&self, seat: usize) -> bool {
        self.token(seat) != 0
    }

    pub(crate) fn is_dead(&self, seat: usize) -> bool {
        ![0, *TOKEN].contains(&self.token(seat)) && liveness::is_vacant(self.file(), seat)
    }

    /// Whether the ranks outnumber the CPUs that they have between them, so that spinning only delays
    /// the rank that is awaited.
    pub(crate) fn is_crowded(&self) -> bool {
        let word = |index| self.arena.header.u64(CPUS_AT + 8 * index).load(Relaxed);
        (0..CPU_WORDS).map(|index| word(index).count_ones() as usize).sum::<usize>() < self.seats()
    }

    pub(crate) fn report(&self, activity: &str) {
        let at = FIRST_SEAT_AT + self.seat * SEAT_BYTES + 8;
        self.arena.header.write_text(at, ACTIVITY_BYTES, activity);
    }

    pub(crate) fn activity(&self, seat: usize) -> String {
        self.arena.header.read_text(FIRST_SEAT_AT + seat * SEAT_BYTES + 8, ACTIVITY_BYTES)
    }

    /// The offset of the group of all seats.
    pub(crate) fn first_offset(&self) -> u64 {
        header_len(self.seats()) as u64
    }

    /// The offset of a range, never used before, for a group of `size` ranks.
    pub fn reserve(&self, size: usize) -> u64 {
        self.arena.header.u64(UNUSED_FROM_AT).fetch_add(Geometry::of(size).span(), Relaxed)
    }

    pub(crate) fn map(&self, offset: u64, len: usize) -> Result<Arc<Mapping>> {
        let mut mapped = lock(&self.arena.mapped);
        if let Some(mapping) = mapped.get(&offset).and_then(Weak::upgrade) {
            return Ok(mapping);
        }
        let mapping = Arc::new(map_within(self.file(), self.arena.len, offset, len)?);
        if mapped.len() == mapped.capacity() {
            mapped.retain(|_, mapping| mapping.strong_count() > 0);
        }
        mapped.insert(offset, Arc::downgrade(&mapping));
        Ok(mapping)
    }

    /// Frees a range's pages. If that fails, they go when the job ends.
    pub(crate) fn release(&self, offset: u64, len: u64) {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        _ = rustix::fs::fallocate(self.file(), punch, offset, len);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_foreign_file_or_another_size_is_refused() {
        let refusal = |file, seats| Node::guest(file, 1, seats).err().unwrap().to_string();
        let plain = std::fs::File::open("/dev/null").unwrap().into();
        assert!(refusal(plain, 2).contains("not this job's shared memory"));

        let host = Node::host(2).unwrap();
        let file = || host.file().try_clone_to_owned().unwrap();
        assert!(refusal(file(), 3).contains("counts 2 ranks on this machine, this rank 3"));
        Node::guest(file(), 1, 2).unwrap();
        assert!(refusal(file(), 2).contains("two processes claim to be rank 1"));
        host.arena.header.u64(MAGIC_AT).store(7, Relaxed);
        assert!(refusal(file(), 2).contains("another version"));
    }
}
