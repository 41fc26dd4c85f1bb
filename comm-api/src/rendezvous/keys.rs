//! Makes any store safe to use: its calls run on a thread of their own, under the caller's deadline, and
//! each value carries a checksum of itself and its key.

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

/// The timeouts that a store is given. The shortest is not 0, which many take for no limit.
const SHORTEST: Duration = Duration::from_millis(1);
const LONGEST: Duration = Duration::from_millis(50);
/// How often a wait looks at the keys other than its first.
const LOOK_AROUND: Duration = Duration::from_millis(200);
/// How long a call may take that only explains a failure, or tells of one.
const BRIEF: Duration = Duration::from_secs(1);

type Value = Option<Vec<u8>>;

enum Request {
    Set(String, Vec<u8>),
    Wait(String, Duration),
}

impl Request {
    fn set(key: &str, value: &[u8]) -> Self {
        Self::Set(key.into(), seal(key, value))
    }

    fn run(self, store: &dyn Store, host: Option<usize>) -> Result<Value> {
        let (verb, key, outcome) = match &self {
            Self::Set(key, value) => ("set", key, store.set(key, value).map(|()| None)),
            Self::Wait(key, timeout) => ("read", key, store.wait(key, *timeout)),
        };
        let sealed = outcome.map_err(|cause| {
            let failed = || Error::launch(format!("the store failed to {verb} {key}: {cause}"));
            host.map_or_else(failed, |rank| Failure::Lost(rank).into_error()).with_source(cause)
        })?;
        let unseal = |sealed: Vec<u8>| match sealed.split_last_chunk() {
            Some((value, sum)) if *sum == checksum(key, value) => Ok(value.to_vec()),
            _ => Err(not_ours(key)),
        };
        sealed.map(unseal).transpose()
    }
}

fn checksum(key: &str, value: &[u8]) -> [u8; 8] {
    mix(hash_bytes(key.as_bytes()), hash_bytes(value)).to_le_bytes()
}

/// A value as the store holds it.
pub(super) fn seal(key: &str, value: &[u8]) -> Vec<u8> {
    [value, &checksum(key, value)].concat()
}

pub(super) fn not_ours(key: &str) -> Error {
    Error::launch(format!("the store gave a value for {key} that no rank of this world has set"))
}

pub(super) struct Keys<'a> {
    wait: Wait<'a>,
    /// The other rank whose process is the store, if one is.
    host: Option<usize>,
    /// What tells this rank's will from the others'.
    holder: u64,
    /// `None` only during the drop.
    thread: Option<(Sender<Request>, JoinHandle<()>)>,
    answers: Receiver<Result<Value>>,
    /// When the store was called, until it has answered.
    asked: Option<Instant>,
    /// Whether that call's caller has gone on without the answer.
    is_abandoned: bool,
    /// See [`Store::local_ip`].
    pub local_ip: Option<IpAddr>,
}

impl<'a> Keys<'a> {
    pub fn new(store: impl Store + 'static, host: Option<usize>, wait: Wait<'a>) -> Result<Self> {
        let local_ip = store.local_ip();
        let ((requests, queue), (answer, answers)) = (channel::<Request>(), channel());
        let serve = move || queue.iter().for_each(|it| _ = answer.send(it.run(&store, host)));
        let thread = Some((requests, spawn("store", serve)?));
        let holder = nonce();
        Ok(Self { wait, host, holder, thread, answers, asked: None, is_abandoned: false, local_ip })
    }

    pub fn set(&mut self, key: &str, value: &[u8]) -> Result<()> {
        self.call(|| Request::set(key, value)).map(drop)
    }

    /// Has our own server set `key` if this rank's connection closes. To other stores it is one more key.
    pub fn set_will(&mut self, key: &str, value: &[u8]) -> Result<()> {
        let will = self.will(key);
        self.call(|| Request::Set(will.clone(), seal(key, value))).map(drop)
    }

    fn will(&self, key: &str) -> String {
        Will { key: key.into(), holder: self.holder }.encode()
    }

    pub fn get(&mut self, key: &str) -> Result<Value> {
        self.call(|| Request::Wait(key.into(), SHORTEST))
    }

    /// Waits until one of the keys has a value other than the one that is given with it, and returns its
    /// index and that value. The first is the one that is expected.
    pub fn watch(
        &mut self,
        watched: &[(&str, Option<&[u8]>)],
        missing: impl Fn(&mut Self) -> Vec<usize>,
    ) -> Result<(usize, Vec<u8>)> {
        let (start, mut looked, mut index) = (Instant::now(), Instant::now(), 0);
        let poll = |keys: &mut Self| loop {
            let (key, known) = watched[index];
            let longest = if index == 0 { LONGEST } else { SHORTEST };
            let timeout = (start.elapsed() / 8).clamp(SHORTEST, longest);
            let Some(value) = keys.poll(|| Request::Wait(key.into(), timeout))? else {
                return Ok(None);
            };
            if let Some(value) = value.filter(|value| Some(&value[..]) != known) {
                return Ok(Some((index, value)));
            }
            if index > 0 || looked.elapsed() >= LOOK_AROUND {
                (index, looked) = ((index + 1) % watched.len(), Instant::now());
            }
            if index == 0 {
                return Ok(None);
            }
        };
        self.until(poll, missing)
    }

    /// As `set`, but it gives up soon, and in silence.
    pub fn try_set(&mut self, key: &str, value: &[u8]) {
        self.call_briefly(Request::set(key, value));
    }

    pub fn try_cancel_will(&mut self, key: &str) {
        self.call_briefly(Request::Set(self.will(key), Vec::new()));
    }

    /// As `get`, but `None` unless the store answers soon.
    pub fn try_get(&mut self, key: &str) -> Option<Value> {
        self.call_briefly(Request::Wait(key.into(), SHORTEST))
    }

    fn call(&mut self, request: impl Fn() -> Request) -> Result<Value> {
        self.until(|keys| keys.poll(&request), |_| Vec::new())
    }

    fn until<T>(
        &mut self,
        poll: impl FnMut(&mut Self) -> Result<Option<T>>,
        missing: impl Fn(&mut Self) -> Vec<usize>,
    ) -> Result<T> {
        // While the store is silent, nothing is known of the other ranks.
        let missing = |keys: &mut Self| match keys.settle() {
            true => missing(keys),
            false => keys.host.into_iter().collect(),
        };
        poll_until(self.wait, self, poll, missing).map_err(|error| {
            match error.kind() == ErrorKind::Timeout && !self.settle() {
                true => error.with_note("a call to the store has not returned"),
                false => error,
            }
        })
    }

    /// Makes the request, unless that has been done, and waits a little for its answer.
    fn poll(&mut self, request: impl FnOnce() -> Request) -> Result<Option<Value>> {
        if self.asked.is_none() {
            self.ask(request());
        }
        let is_wanted = !self.is_abandoned;
        Ok(self.answer(LONGEST)?.filter(|_| is_wanted))
    }

    fn call_briefly(&mut self, request: Request) -> Option<Value> {
        self.settle().then(|| self.ask(request))?;
        self.is_abandoned = true;
        self.answer(BRIEF).ok()?
    }

    /// Discards the answer that is due. Returns false if it does not come soon.
    fn settle(&mut self) -> bool {
        self.asked.map(|asked| self.answer(BRIEF.saturating_sub(asked.elapsed())));
        self.asked.is_none()
    }

    fn ask(&mut self, request: Request) {
        // If the thread has ended, the answer says so.
        self.thread.as_ref().map(|(requests, _)| requests.send(request));
        (self.asked, self.is_abandoned) = (Some(Instant::now()), false);
    }

    fn answer(&mut self, limit: Duration) -> Result<Option<Value>> {
        let answer = match self.answers.recv_timeout(limit) {
            Ok(answer) => answer,
            Err(RecvTimeoutError::Timeout) => return Ok(None),
            Err(RecvTimeoutError::Disconnected) => Err(Error::launch("the store has panicked")),
        };
        self.asked = None;
        answer.map(Some)
    }
}

impl Drop for Keys<'_> {
    /// The thread drops the store. Rank 0's server must have closed by the time that `init` returns.
    fn drop(&mut self) {
        if let Some((requests, thread)) = self.settle().then(|| self.thread.take()).flatten() {
            drop(requests);
            _ = thread.join();
        }
    }
}
