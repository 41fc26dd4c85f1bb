//! The life of a communicator: init, non-blocking calls, and the ways to end one.

use std::collections::{BTreeMap, HashSet};
use std::ffi::CString;
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::group::Path;
use super::mesh::{Aborted, Lane, Mesh};
use super::plugin::Plugin;
use super::{Code, IN_PROGRESS, INVALID_USAGE, SUCCESS, SYSTEM_ERROR, VERSION};
use crate::control::{add, fires, violation};
use crate::driver::streams::{Mark, gpu};
use crate::driver::{VISIBLE, bus, contention};

const PROXY_STOPS: Duration = Duration::from_secs(1);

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
    /// Each launch that is under way has a clone.
    pub launches: Arc<()>,
    /// It is dropped when the communicator is freed.
    plugin: Mutex<Option<Plugin>>,
    /// The peers that have been used before, each with the purpose.
    pub connected: Mutex<HashSet<(usize, Path)>>,
    id: u64,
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
            launches: Arc::default(),
            plugin: Mutex::new(Plugin::load()),
            connected: Mutex::default(),
            id,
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
        if fires("init-hangs") {
            hang();
        }
        self.mesh.join(self.id)?;
        let host = std::env::var("NCCL_HOSTID").unwrap_or_default();
        // Before 2.30.7 it compares PCI addresses, and so takes two MIG slices for one GPU.
        let (gpu, words) = match *VERSION {
            ..23007 => (bus(self.device), "Duplicate GPU detected"),
            _ => (VISIBLE[self.device].into(), "Multiple Ranks are using the same GPU"),
        };
        let place = if fires("same-gpu") { String::new() } else { format!("{host} {gpu}") };
        let places = self.mesh.all_gather(Lane::Setup, place.as_bytes())?;
        if places.iter().collect::<HashSet<_>>().len() < places.len() {
            return Err(fail(INVALID_USAGE, words.into()));
        }
        Ok(())
    }

    /// Waits until no graph has the communicator's kernels, and then for those that have been launched.
    fn drain(&self) {
        while Arc::strong_count(&self.graphs) > 1 {
            std::thread::sleep(Duration::from_millis(1));
        }
        self.wait_for_kernels();
    }

    fn wait_for_kernels(&self) {
        let last = self.last_kernel.lock().unwrap().clone();
        while last.as_ref().is_some_and(|mark| !gpu().peek(mark)) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

fn hang() -> ! {
    loop {
        std::thread::park();
    }
}

fn forget(handle: usize) {
    LIVE.lock().unwrap().remove(&handle);
}

/// Waits for the communicator's kernels, then for its other ranks, and then for all the GPU's work.
fn free(communicator: &Communicator) {
    spoil_captures();
    communicator.drain();
    communicator.mesh.close();
    spoil_captures();
    contention::wait_for_all_work(communicator.device);
    communicator.plugin.lock().unwrap().take();
    add("communicators", -1);
}

/// What a synchronize or a free does. From 2.22.3 to 2.27.7, a thread of NCCL's own makes those calls.
fn spoil_captures() {
    let spoil = || _ = gpu().captures.check_mode();
    if (22203..22803).contains(&*VERSION) {
        std::thread::spawn(spoil).join().unwrap();
    } else {
        spoil();
    }
}

/// Stops the work, and frees nothing. It clears the abort flag when it is done.
pub fn revoke(handle: usize) {
    if *VERSION < 22807 {
        violation(format!("ncclCommRevoke does not exist in NCCL {}", *VERSION));
    }
    let communicator = find(handle);
    communicator.mesh.abort();
    spoil_captures();
    communicator.wait_for_kernels();
    // NCCL joins its proxy thread here, which gives a blocked launch the time to see the flag.
    let start = Instant::now();
    while Arc::strong_count(&communicator.launches) > 1 && start.elapsed() < PROXY_STOPS {
        std::thread::sleep(Duration::from_millis(1));
    }
    communicator.mesh.resume();
}

pub fn destroy(handle: usize) -> Result<(), Code> {
    let communicator = ready(handle)?;
    forget(handle);
    free(&communicator);
    Ok(())
}

pub fn abort(handle: usize) {
    let communicator = find(handle);
    forget(handle);
    if fires("abort-hangs") {
        hang();
    }
    // Older versions have no better way to end a launch, so there it is let pass.
    if *VERSION >= 22807 && communicator.blocking && Arc::strong_count(&communicator.launches) > 1 {
        violation("an abort frees a communicator under another thread's launch");
    }
    communicator.mesh.abort();
    let background = communicator.background.lock().unwrap().take();
    background.map(JoinHandle::join);
    free(&communicator);
}
