//! The life of a communicator: init, split, non-blocking calls, and the ways to end one.

use std::collections::{BTreeMap, HashSet};
use std::ffi::CString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicI32, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use super::mesh::{Aborted, Lane, Mesh};
use super::{Code, IN_PROGRESS, INVALID_USAGE, SUCCESS, SYSTEM_ERROR};
use crate::control::{add, fires, violation};
use crate::driver::VISIBLE;
use crate::driver::streams::{Mark, gpu};

pub struct Communicator {
    pub mesh: Arc<Mesh>,
    pub device: usize,
    pub blocking: bool,
    /// What `ncclCommGetAsyncError` reports.
    pub status: AtomicI32,
    /// NCCL runs a communicator's kernels one after another, whatever their streams.
    pub last_kernel: Mutex<Option<Mark>>,
    /// Each launch that a graph holds has a clone.
    pub graphs: Arc<()>,
    /// The peers and lanes that have been used before.
    pub connected: Mutex<HashSet<(usize, u8)>>,
    /// The id, stirred by each split so that every child gets its own.
    id: AtomicU64,
    background: Mutex<Option<JoinHandle<()>>>,
}

static LIVE: Mutex<BTreeMap<usize, Arc<Communicator>>> = Mutex::new(BTreeMap::new());
static NEXT_HANDLE: AtomicUsize = AtomicUsize::new(0xcc00_0000);
pub static LAST_ERROR: Mutex<Option<CString>> = Mutex::new(None);

pub fn fail(code: Code, message: String) -> Code {
    // Leaked, because a caller may still be reading it.
    std::mem::forget(LAST_ERROR.lock().unwrap().replace(CString::new(message).unwrap()));
    code
}

impl From<Aborted> for Code {
    fn from(_: Aborted) -> Code {
        SYSTEM_ERROR
    }
}

fn stir(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

pub fn find(handle: usize) -> Arc<Communicator> {
    let found = LIVE.lock().unwrap().get(&handle).cloned();
    found.unwrap_or_else(|| violation("use of a destroyed communicator"))
}

/// The communicator, if it can take a new call.
pub fn ready(handle: usize) -> Result<Arc<Communicator>, Code> {
    let communicator = find(handle);
    match communicator.status.load(SeqCst) {
        SUCCESS => Ok(communicator),
        IN_PROGRESS => violation("a call on a communicator that is still in ncclInProgress"),
        error => Err(error),
    }
}

impl Communicator {
    pub fn new(id: u64, rank: usize, size: usize, device: usize, blocking: bool) -> Arc<Self> {
        let forced = std::env::var("NCCL_COMM_BLOCKING").ok().map(|value| value == "1");
        Arc::new(Self {
            mesh: Mesh::new(rank, size),
            device,
            blocking: forced.unwrap_or(blocking),
            status: AtomicI32::new(SUCCESS),
            last_kernel: Mutex::default(),
            graphs: Arc::default(),
            connected: Mutex::default(),
            id: AtomicU64::new(id),
            background: Mutex::default(),
        })
    }

    pub fn register(self: &Arc<Self>) -> usize {
        let handle = NEXT_HANDLE.fetch_add(1, SeqCst);
        LIVE.lock().unwrap().insert(handle, self.clone());
        add("communicators", 1);
        handle
    }

    /// Does `work` now or, in non-blocking mode, a little later on a thread of its own.
    pub fn perform(
        self: &Arc<Self>,
        work: impl FnOnce(&Arc<Self>) -> Result<(), Code> + Send + 'static,
    ) -> Result<(), Code> {
        if self.blocking {
            return work(self);
        }
        add("in-progress", 1);
        self.status.store(IN_PROGRESS, SeqCst);
        let this = self.clone();
        *self.background.lock().unwrap() = Some(std::thread::spawn(move || {
            std::thread::sleep(Duration::from_micros(20));
            let status = work(&this).err().unwrap_or(SUCCESS);
            // A kernel may have reported an error already.
            let _ = this.status.compare_exchange(IN_PROGRESS, status, SeqCst, SeqCst);
        }));
        Err(IN_PROGRESS)
    }

    pub fn initialize(&self) -> Result<(), Code> {
        self.mesh.join(self.id.load(SeqCst))?;
        let host = std::env::var("NCCL_HOSTID").unwrap_or_default();
        let place = format!("{host} {}", VISIBLE[self.device]);
        let places = self.mesh.all_gather(Lane::Setup, place.as_bytes())?;
        for (second, place) in places.iter().enumerate() {
            if let Some(first) = places[..second].iter().position(|other| other == place) {
                let ranks = format!("rank {first} and rank {second}");
                return Err(fail(INVALID_USAGE, format!("Duplicate GPU detected : {ranks}")));
            }
        }
        Ok(())
    }

    /// Returns the handle of the child, or 0 for a negative colour.
    pub fn split(&self, color: i32, key: i32, blocking: bool) -> Result<usize, Code> {
        let id = stir(self.id.load(SeqCst));
        self.id.store(id, SeqCst);
        let wishes =
            self.mesh.all_gather(Lane::Setup, [color, key].map(i32::to_le_bytes).as_flattened())?;
        if color < 0 {
            return Ok(0);
        }
        let members = wishes.iter().enumerate().filter(|(_, w)| w[..4] == color.to_le_bytes());
        let order: Vec<_> = members
            .map(|(rank, w)| (i32::from_le_bytes(w[4..].try_into().unwrap()), rank))
            .collect();
        let rank = order.iter().filter(|&&other| other < (key, self.mesh.rank)).count();
        let child = Self::new(stir((id, color)), rank, order.len(), self.device, blocking);
        child.initialize()?;
        Ok(child.register())
    }

    /// Waits until no graph has the communicator's kernels, and then for those that have been launched.
    pub fn drain(&self) {
        while Arc::strong_count(&self.graphs) > 1 {
            std::thread::sleep(Duration::from_millis(1));
        }
        let last = self.last_kernel.lock().unwrap().clone();
        while last.as_ref().is_some_and(|mark| !gpu().peek(mark)) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

fn forget(handle: usize) {
    LIVE.lock().unwrap().remove(&handle);
}

pub fn destroy(handle: usize) -> Result<(), Code> {
    let communicator = ready(handle)?;
    forget(handle);
    communicator.drain();
    communicator.mesh.close();
    add("communicators", -1);
    Ok(())
}

pub fn abort(handle: usize) {
    let communicator = find(handle);
    forget(handle);
    if fires("abort-hangs") {
        loop {
            std::thread::park();
        }
    }
    communicator.mesh.abort();
    let background = communicator.background.lock().unwrap().take();
    background.map(JoinHandle::join);
    communicator.drain();
    communicator.mesh.disconnect();
    add("communicators", -1);
}
