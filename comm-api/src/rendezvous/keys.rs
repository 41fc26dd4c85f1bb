//! Makes any store safe to use: its calls run on a thread of their own, under the caller's
//! deadline, and each value carries a checksum of itself and its key.

use std::net::IpAddr;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use comm_core::base::{hash_bytes, mix, nonce};
use comm_core::process::spawn;
use comm_core::wait::Wait;
use comm_core::{Error, ErrorKind, Result};

use super::Store;
use super::failure::Failure;
use super::polling::poll_until;
use super::protocol::Will;

/// The shortest timeout that a store is given. It is not 0, which many stores take to mean no
/// limit.
const MIN_STORE_TIMEOUT: Duration = Duration::from_millis(1);
/// The longest timeout that a store is given, so that a wait stays responsive.
const MAX_STORE_TIMEOUT: Duration = Duration::from_millis(50);
/// How often `watch` checks the watched keys other than the first.
const OTHER_KEYS_INTERVAL: Duration = Duration::from_millis(200);
/// The time limit for a call that only explains a failure, or tells other ranks of one.
const BEST_EFFORT_LIMIT: Duration = Duration::from_secs(1);

/// A key's value, or `None` if it has none.
type Found = Option<Vec<u8>>;

/// A key to watch, and the value that it is known to have. Any other value counts as a change.
#[derive(Clone, Copy)]
pub(super) struct Watched<'a> {
    pub key: &'a str,
    pub known: Option<&'a [u8]>,
}

/// A call that the store's thread makes.
enum StoreCall {
    Set(String, Vec<u8>),
    Wait(String, Duration),
}

impl StoreCall {
    fn set(key: &str, value: &[u8]) -> Self {
        Self::Set(key.into(), seal(key, value))
    }

    /// Makes the call, and verifies the checksum of any value that is read. If the store's server
    /// runs in another rank's process, `host` is that rank, and a failed call is reported as the
    /// loss of that rank.
    fn run(self, store: &dyn Store, host: Option<usize>) -> Result<Found> {
        let (verb, key, outcome) = match &self {
            Self::Set(key, value) => ("set", key, store.set(key, value).map(|()| None)),
            Self::Wait(key, timeout) => ("read", key, store.wait(key, *timeout)),
        };
        match outcome {
            Ok(None) => Ok(None),
            Ok(Some(sealed)) => match sealed.split_last_chunk() {
                Some((value, sum)) if *sum == checksum(key, value) => Ok(Some(value.to_vec())),
                _ => Err(not_ours(key)),
            },
            Err(cause) => {
                let error = match host {
                    Some(rank) => Failure::Lost(rank).into_error(),
                    None => Error::launch(format!("the store failed to {verb} {key}: {cause}")),
                };
                Err(error.with_source(cause))
            }
        }
    }
}

fn checksum(key: &str, value: &[u8]) -> [u8; 8] {
    mix(hash_bytes(key.as_bytes()), hash_bytes(value)).to_le_bytes()
}

/// Appends the checksum to `value`, which gives the bytes that the store holds.
pub(super) fn seal(key: &str, value: &[u8]) -> Vec<u8> {
    [value, &checksum(key, value)].concat()
}

/// The error for a value under `key` whose checksum or length is wrong.
pub(super) fn not_ours(key: &str) -> Error {
    Error::launch(format!("the store gave a value for {key} that no rank of this world has set"))
        .with_note("do all ranks run the same release of this library?")
}

/// A store, and the thread that calls it. At most one call is outstanding at a time.
pub(super) struct Keys<'a> {
    wait: Wait<'a>,
    /// The rank that runs the store's server, if that is known to be another rank.
    host: Option<usize>,
    /// A random number that tells this rank's [`Will`] (a value that the server stores if this rank
    /// disconnects) from those of other ranks.
    holder: u64,
    /// The queue of calls for the store's thread, and that thread. `None` only during the drop.
    thread: Option<(Sender<StoreCall>, JoinHandle<()>)>,
    answers: Receiver<Result<Found>>,
    /// When the outstanding call began, or `None` if there is none.
    call_began: Option<Instant>,
    /// True if nobody wants the answer of the outstanding call any more.
    is_abandoned: bool,
    /// This process's address on its connection to the store. See [`Store::local_ip`].
    pub local_ip: Option<IpAddr>,
}

impl<'a> Keys<'a> {
    /// Moves `store` to a new thread, which makes the calls that this `Keys` sends to it.
    pub fn new(store: impl Store + 'static, host: Option<usize>, wait: Wait<'a>) -> Result<Self> {
        let local_ip = store.local_ip();
        let (requests, queue) = channel::<StoreCall>();
        let (answer_sender, answers) = channel();
        let serve = move || {
            for request in queue {
                // This fails only if `Keys` has been dropped, and then nobody needs the answer.
                _ = answer_sender.send(request.run(&store, host));
            }
        };
        let thread = Some((requests, spawn("store", serve)?));
        let holder = nonce();
        Ok(Self {
            wait,
            host,
            holder,
            thread,
            answers,
            call_began: None,
            is_abandoned: false,
            local_ip,
        })
    }

    pub fn set(&mut self, key: &str, value: &[u8]) -> Result<()> {
        self.call(|| StoreCall::set(key, value)).map(drop)
    }

    /// Asks the server to set `key` to `value` if this rank's connection closes. Such a request is
    /// called a [`Will`]. Only our own server acts on it; other stores keep it as an ordinary key.
    pub fn set_will(&mut self, key: &str, value: &[u8]) -> Result<()> {
        let will = self.will_key(key);
        self.call(|| StoreCall::Set(will.clone(), seal(key, value))).map(drop)
    }

    /// The key through which this rank sets or cancels its will: the value that the server gives
    /// `key` if this rank disconnects.
    fn will_key(&self, key: &str) -> String {
        Will { key: key.into(), holder: self.holder }.encode()
    }

    /// Reads `key`, without waiting for the key to be set.
    pub fn get(&mut self, key: &str) -> Result<Found> {
        self.call(|| StoreCall::Wait(key.into(), MIN_STORE_TIMEOUT))
    }

    /// Waits until one of the `watched` keys changes, and returns its index and its new value.
    ///
    /// The first key is the one that is expected to change, and is polled all the time. The others
    /// are checked every [`OTHER_KEYS_INTERVAL`]. For a warning or a timeout, `missing` finds the
    /// ranks to name.
    pub fn watch(
        &mut self,
        watched: &[Watched<'_>],
        missing: impl Fn(&mut Self) -> Vec<usize>,
    ) -> Result<(usize, Vec<u8>)> {
        let start = Instant::now();
        let mut last_switch = Instant::now();
        let mut index = 0;
        let poll = |keys: &mut Self| loop {
            let Watched { key, known } = watched[index];
            let is_first_key = index == 0;
            // Only a read of the first key may block for long. Its timeout grows with the time
            // already waited, so that a long wait makes few calls.
            let max_timeout = if is_first_key { MAX_STORE_TIMEOUT } else { MIN_STORE_TIMEOUT };
            let timeout = (start.elapsed() / 8).clamp(MIN_STORE_TIMEOUT, max_timeout);
            let Some(found) = keys.poll(|| StoreCall::Wait(key.into(), timeout))? else {
                // The store has not answered yet. The next poll waits for the same key.
                return Ok(None);
            };
            if let Some(value) = found
                && Some(&value[..]) != known
            {
                return Ok(Some((index, value)));
            }
            // Stay on the first key until `OTHER_KEYS_INTERVAL` has passed. Then try each other key
            // once.
            if !is_first_key || last_switch.elapsed() >= OTHER_KEYS_INTERVAL {
                index = (index + 1) % watched.len();
                last_switch = Instant::now();
            }
            // Back at the first key, return so that the deadline is checked.
            if index == 0 {
                return Ok(None);
            }
        };
        self.until(poll, missing)
    }

    /// As `set`, but gives up after [`BEST_EFFORT_LIMIT`], and ignores any failure.
    pub fn try_set(&mut self, key: &str, value: &[u8]) {
        self.call_briefly(StoreCall::set(key, value));
    }

    /// Undoes `set_will` for `key`, by sending an empty value. Like `try_set`, this gives up after
    /// [`BEST_EFFORT_LIMIT`] and ignores any failure.
    pub fn try_cancel_will(&mut self, key: &str) {
        self.call_briefly(StoreCall::Set(self.will_key(key), Vec::new()));
    }

    /// As `get`, but returns `None` if the store fails or does not answer within
    /// [`BEST_EFFORT_LIMIT`].
    pub fn try_get(&mut self, key: &str) -> Option<Found> {
        self.call_briefly(StoreCall::Wait(key.into(), MIN_STORE_TIMEOUT))
    }

    /// Makes one call to the store, and waits for its answer until the deadline.
    fn call(&mut self, request: impl Fn() -> StoreCall) -> Result<Found> {
        self.until(|keys| keys.poll(&request), |_| Vec::new())
    }

    /// Repeats `poll` until it gives a value, or the deadline passes. For a warning or a timeout,
    /// `missing` finds the ranks to name.
    fn until<T>(
        &mut self,
        poll: impl FnMut(&mut Self) -> Result<Option<T>>,
        missing: impl Fn(&mut Self) -> Vec<usize>,
    ) -> Result<T> {
        // `missing` needs to call the store. If the store is stuck in an earlier call, nothing can
        // be learned about the other ranks, so name only the rank that runs the store.
        let missing = |keys: &mut Self| {
            if keys.try_become_idle() { missing(keys) } else { keys.host.as_slice().to_vec() }
        };
        match poll_until(self.wait, self, poll, missing) {
            Err(error) if error.kind() == ErrorKind::Timeout && !self.try_become_idle() => {
                Err(error.with_note("a call to the store has not returned"))
            }
            outcome => outcome,
        }
    }

    /// Sends `request` to the store's thread, unless a call is already outstanding. Then waits up
    /// to [`MAX_STORE_TIMEOUT`] for the outstanding call's answer. Returns `None` if no answer has
    /// come, or if the answer belongs to an abandoned call. In both cases the caller should poll
    /// again.
    fn poll(&mut self, request: impl FnOnce() -> StoreCall) -> Result<Option<Found>> {
        if self.call_began.is_none() {
            self.begin_call(request());
        }
        let answer = self.await_answer(MAX_STORE_TIMEOUT)?;
        Ok(if self.is_abandoned { None } else { answer })
    }

    /// Makes one call, and waits at most [`BEST_EFFORT_LIMIT`] for it. Returns `None` if the call
    /// fails or is late, or if the store is still busy with an earlier one.
    fn call_briefly(&mut self, request: StoreCall) -> Option<Found> {
        if !self.try_become_idle() {
            return None;
        }
        self.begin_call(request);
        // Mark the call as abandoned in advance. If its answer comes too late for this function, a
        // later `poll` must discard that answer.
        self.is_abandoned = true;
        match self.await_answer(BEST_EFFORT_LIMIT) {
            Ok(Some(found)) => Some(found),
            Ok(None) | Err(_) => None,
        }
    }

    /// Waits briefly for the outstanding call, if there is one, and discards its answer. Returns
    /// true if no call is outstanding afterwards.
    fn try_become_idle(&mut self) -> bool {
        if let Some(call_began) = self.call_began {
            _ = self.await_answer(BEST_EFFORT_LIMIT.saturating_sub(call_began.elapsed()));
        }
        self.call_began.is_none()
    }

    /// Hands `request` to the store's thread. No call may be outstanding.
    fn begin_call(&mut self, request: StoreCall) {
        if let Some((requests, _)) = &self.thread {
            // If the thread has ended, `await_answer` will report that.
            _ = requests.send(request);
        }
        self.call_began = Some(Instant::now());
        self.is_abandoned = false;
    }

    /// Waits up to `limit` for the answer of the outstanding call. Returns `None` if it has not
    /// come.
    fn await_answer(&mut self, limit: Duration) -> Result<Option<Found>> {
        let answer = match self.answers.recv_timeout(limit) {
            Ok(answer) => answer,
            Err(RecvTimeoutError::Timeout) => return Ok(None),
            Err(RecvTimeoutError::Disconnected) => Err(Error::launch("the store has panicked")),
        };
        self.call_began = None;
        answer.map(Some)
    }
}

impl Drop for Keys<'_> {
    /// Ends the store's thread and waits for it. The thread drops the store as it ends, so rank 0's
    /// server has closed by the time `init` returns. A thread that is stuck in a call is left
    /// running.
    fn drop(&mut self) {
        if self.try_become_idle()
            && let Some((requests, thread)) = self.thread.take()
        {
            drop(requests);
            // A panic in the store no longer matters, since no more calls will be made.
            _ = thread.join();
        }
    }
}
