//! Streams and events. A stream is a thread that runs its jobs as late as it plausibly can: once
//! the host has asked about some work, or after [`LATE`].

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use super::capture::Captures;
use super::clock::{Clock, Moment};
use super::memory::{Access, Memory, Region};
use super::pools::Pools;
use super::{Code, INVALID_HANDLE};
use crate::control::violation;

const LATE: Duration = Duration::from_millis(2);
/// Handles 0 and 1 are the default stream, and 2 is the calling thread's.
const FIRST_HANDLE: usize = 0x1000;

/// A point in a stream, with all that is certain to precede it.
#[derive(Clone)]
pub struct Mark {
    moment: Moment,
    clock: Clock,
}

impl Mark {
    pub fn stream(&self) -> usize {
        self.moment.stream
    }
}

pub struct Event {
    pub device: usize,
    pub timed: bool,
    pub recorded: Option<(Mark, Arc<OnceLock<Instant>>)>,
}

struct Job {
    queued: Instant,
    after: Option<Moment>,
    run: Box<dyn FnOnce() + Send>,
}

struct Stream {
    device: usize,
    clock: Clock,
    jobs: VecDeque<Job>,
    issued: u64,
    /// Jobs up to this one need not wait until they are late.
    hurried: u64,
    done: u64,
    destroyed: bool,
    wake: Arc<Condvar>,
}

#[derive(Default)]
pub struct Gpu {
    pub memory: Memory,
    pub events: HashMap<usize, Event>,
    pub captures: Captures,
    pub pools: Pools,
    streams: Vec<Stream>,
    /// Each device's legacy default stream, and every thread's own default stream.
    defaults: HashMap<usize, usize>,
    per_thread: Vec<usize>,
    /// What the host has seen finish.
    seen: Clock,
}

static GPU: LazyLock<Mutex<Gpu>> = LazyLock::new(Mutex::default);
static FINISHED: Condvar = Condvar::new();

thread_local! {
    static PER_THREAD: RefCell<HashMap<usize, usize>> = RefCell::default();
}

pub fn gpu() -> MutexGuard<'static, Gpu> {
    GPU.lock().unwrap()
}

impl Gpu {
    pub fn spawn(&mut self, device: usize) -> usize {
        let (index, wake) = (self.streams.len(), Arc::new(Condvar::new()));
        self.streams.push(Stream {
            device,
            clock: Clock::default(),
            jobs: VecDeque::new(),
            issued: 0,
            hurried: 0,
            done: 0,
            destroyed: false,
            wake: wake.clone(),
        });
        std::thread::spawn(move || serve(index, &wake));
        index
    }

    pub fn create_stream(&mut self, device: usize) -> usize {
        FIRST_HANDLE + self.spawn(device)
    }

    pub fn destroy_stream(&mut self, stream: usize) {
        self.streams[stream].destroyed = true;
        self.streams[stream].wake.notify_one();
    }

    /// The stream that a handle means to a thread that is using `device`.
    pub fn stream(&mut self, handle: usize, device: usize) -> Result<usize, Code> {
        match handle {
            0 | 1 => Ok(self.defaults.get(&device).copied().unwrap_or_else(|| {
                let stream = self.spawn(device);
                self.defaults.insert(device, stream);
                stream
            })),
            2 => Ok(PER_THREAD.with_borrow_mut(|own| {
                *own.entry(device).or_insert_with(|| {
                    let stream = self.spawn(device);
                    self.per_thread.push(stream);
                    stream
                })
            })),
            _ => match self.streams.get(handle.wrapping_sub(FIRST_HANDLE)) {
                Some(stream) if stream.destroyed => violation("use of a destroyed stream"),
                Some(_) => Ok(handle - FIRST_HANDLE),
                None => Err(INVALID_HANDLE),
            },
        }
    }

    pub fn device_of(&self, stream: usize) -> usize {
        self.streams[stream].device
    }

    pub fn is_legacy(&self, stream: usize) -> bool {
        self.defaults.get(&self.device_of(stream)) == Some(&stream)
    }

    /// The streams that `stream` takes turns with, with no event: the legacy default stream does so with
    /// every per-thread one. Those do not with each other.
    pub fn blocking(&self, stream: usize) -> Vec<usize> {
        let device = self.device_of(stream);
        if self.is_legacy(stream) {
            return self
                .per_thread
                .iter()
                .copied()
                .filter(|&it| self.device_of(it) == device)
                .collect();
        }
        let legacy = self.defaults.get(&device).filter(|_| self.per_thread.contains(&stream));
        legacy.into_iter().copied().collect()
    }

    /// Makes `stream` wait for those streams.
    pub fn take_turn(&mut self, stream: usize) {
        for other in self.blocking(stream) {
            let end = self.end_of(other);
            if !self.streams[stream].clock.covers(end.moment) {
                self.wait(stream, &end);
            }
        }
    }

    /// Queues `run`, which is given a region for each access. A job's own accesses are checked
    /// against each other too, but for those at the indices `in_place`, which are known to overlap.
    pub fn launch(
        &mut self,
        (name, stream): (&'static str, usize),
        accesses: &[Access],
        in_place: &[usize],
        run: impl FnOnce(Vec<Region>) + Send + 'static,
    ) -> Mark {
        self.take_turn(stream);
        let Stream { clock, issued, device, .. } = &mut self.streams[stream];
        let moment = Moment { stream, tick: *issued + 1 };
        clock.merge(&self.seen);
        let mut within = clock.clone();
        within.include(moment);
        let touch = |(index, &access)| {
            let before = if in_place.contains(&index) { &within } else { &*clock };
            self.memory.touch(name, access, (*device, moment), (before, &self.seen))
        };
        let regions = accesses.iter().enumerate().map(touch).collect();
        self.push(stream, None, Box::new(move || run(regions)))
    }

    pub fn wait(&mut self, stream: usize, mark: &Mark) {
        self.streams[stream].clock.merge(&mark.clock);
        self.delay(stream, mark);
    }

    /// Keeps `stream` behind `mark` as a GPU may happen to, which orders no access to memory.
    pub fn delay(&mut self, stream: usize, mark: &Mark) {
        self.push(stream, Some(mark.moment), Box::new(|| ()));
    }

    /// How many jobs have yet to begin.
    pub fn backlog(&self, stream: usize) -> usize {
        self.streams[stream].jobs.len()
    }

    fn push(&mut self, index: usize, after: Option<Moment>, run: Box<dyn FnOnce() + Send>) -> Mark {
        if self.captures.of(index).is_some() {
            violation("the capture of an allocation, a free or a pageable copy is not simulated");
        }
        let stream = &mut self.streams[index];
        stream.issued += 1;
        stream.clock.include(Moment { stream: index, tick: stream.issued });
        stream.jobs.push_back(Job { queued: Instant::now(), after, run });
        if stream.jobs.len() == 1 {
            stream.wake.notify_one();
        }
        self.end_of(index)
    }

    pub fn end_of(&self, stream: usize) -> Mark {
        let Stream { issued, clock, .. } = &self.streams[stream];
        Mark { moment: Moment { stream, tick: *issued }, clock: clock.clone() }
    }

    /// The end of every stream of a device, or of all devices.
    pub fn ends(&self, device: Option<usize>) -> Vec<Mark> {
        let wanted = |&stream: &usize| device.is_none_or(|device| self.device_of(stream) == device);
        (0..self.streams.len()).filter(wanted).map(|stream| self.end_of(stream)).collect()
    }

    /// Whether work that is queued on `stream` now is certain to come after `mark`.
    pub fn follows(&self, stream: usize, mark: &Mark) -> bool {
        self.streams[stream].clock.covers(mark.moment)
    }

    fn reached(&self, moment: Moment) -> bool {
        self.streams[moment.stream].done >= moment.tick
    }

    /// Whether `mark` has passed, without the host learning anything from it.
    pub fn peek(&self, mark: &Mark) -> bool {
        self.reached(mark.moment)
    }

    /// Tells the host whether `mark` has passed. If not, the work before it gets going.
    pub fn query(&mut self, mark: &Mark) -> bool {
        if self.reached(mark.moment) {
            self.seen.merge(&mark.clock);
            return true;
        }
        for (index, stream) in self.streams.iter_mut().enumerate() {
            let before = stream.hurried;
            while mark.clock.covers(Moment { stream: index, tick: stream.hurried + 1 }) {
                stream.hurried += 1;
            }
            if stream.hurried > before {
                stream.wake.notify_one();
            }
        }
        false
    }
}

pub fn synchronize(mark: &Mark) {
    FINISHED.wait_while(gpu(), |gpu| !gpu.query(mark)).unwrap().pools.trim();
}

/// Waits for every stream of a device, or of all devices.
pub fn synchronize_device(device: Option<usize>) {
    let ends = gpu().ends(device);
    ends.iter().for_each(synchronize);
}

fn serve(index: usize, wake: &Condvar) {
    let mut state = gpu();
    loop {
        let stream = &state.streams[index];
        let Some(job) = stream.jobs.front() else {
            if stream.destroyed {
                return;
            }
            state = wake.wait(state).unwrap();
            continue;
        };
        let early = LATE.saturating_sub(job.queued.elapsed());
        if stream.hurried <= stream.done && !early.is_zero() {
            state = wake.wait_timeout(state, early).unwrap().0;
        } else if job.after.is_some_and(|moment| !state.reached(moment)) {
            state = FINISHED.wait(state).unwrap();
        } else {
            let job = state.streams[index].jobs.pop_front().unwrap();
            drop(state);
            (job.run)();
            state = gpu();
            state.streams[index].done += 1;
            FINISHED.notify_all();
        }
    }
}
