//! A communicator, for Python. Each call that may wait releases the GIL.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use comm_api::compose::refuse;
use comm_api::prelude::*;
use comm_api::{Config, Device, Result};
use pyo3::prelude::*;

use crate::collective::{Call, Description};
use crate::error::{invalid, rank, to_python};
use crate::memory::{Borrowed, Memory};
use crate::store::Store;
use crate::work::{Pending, Work, pending, pending_with};

/// The lock is taken only with the GIL, and never across a wait, so a forked child finds it free.
#[pyclass(frozen, module = "comm_torch._native")]
pub struct Group(Mutex<Option<AnyCommunicator>>);

impl Group {
    fn new(comm: AnyCommunicator) -> Self {
        Self(Mutex::new(Some(comm)))
    }

    fn slot(&self) -> MutexGuard<'_, Option<AnyCommunicator>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A handle with this deadline, or else with the group's.
    fn comm(&self, timeout: Option<Duration>) -> Result<AnyCommunicator> {
        let slot = self.slot();
        let comm = slot.as_ref().ok_or_else(|| invalid("this process group has been destroyed"))?;
        Ok(timeout.map_or_else(|| comm.clone(), |timeout| comm.with_timeout(timeout)))
    }

    fn detached<T: Send>(
        &self,
        py: Python<'_>,
        timeout: Option<Duration>,
        call: impl FnOnce(&AnyCommunicator) -> Result<T> + Send,
    ) -> PyResult<T> {
        let outcome = self.comm(timeout).and_then(|comm| py.detach(move || call(&comm)));
        outcome.map_err(|error| to_python(py, &error))
    }

    fn start_message(
        &self,
        py: Python<'_>,
        tag: i32,
        start: impl FnOnce(AnyCommunicator, &mut Borrowed) -> Result<Box<dyn Pending>>,
    ) -> PyResult<Work> {
        let mut borrowed = Borrowed::default();
        let tagged = self.comm(None).map(|comm| comm.tagged(tag.cast_unsigned()));
        let started = tagged.and_then(|comm| start(comm, &mut borrowed));
        started.map(|it| Work::new(it, borrowed)).map_err(|error| to_python(py, &error))
    }
}

#[pymethods]
impl Group {
    #[staticmethod]
    fn connect(
        py: Python<'_>,
        store: Py<PyAny>,
        rank: usize,
        size: usize,
        timeout: Option<Duration>,
    ) -> PyResult<Self> {
        let config = Config::new().name("torch").device(Device::Cpu).follow_gloo_interface();
        let config = timeout.into_iter().fold(config, Config::timeout);
        let world = py.detach(|| comm_api::connect(Store(store), rank, size, config));
        world.map(Self::new).map_err(|error| to_python(py, &error))
    }

    fn duplicate(&self, py: Python<'_>) -> PyResult<Self> {
        self.detached(py, None, AnyCommunicator::duplicate).map(Self::new)
    }

    fn group(
        &self,
        py: Python<'_>,
        ranks: Vec<usize>,
        timeout: Option<Duration>,
    ) -> PyResult<Self> {
        self.detached(py, timeout, |comm| comm.group(&ranks)).map(Self::new)
    }

    fn backend(&self, py: Python<'_>) -> PyResult<String> {
        self.detached(py, None, |comm| Ok(comm.backend().to_string()))
    }

    fn set_timeout(&self, timeout: Duration) {
        self.slot().iter_mut().for_each(|comm| *comm = comm.with_timeout(timeout));
    }

    /// Runs a collective, or starts it and returns its work.
    fn collective(
        &self,
        py: Python<'_>,
        name: &str,
        descriptions: Vec<Description>,
        timeout: Option<Duration>,
        is_started: bool,
    ) -> PyResult<Option<Work>> {
        let mut borrowed = Borrowed::default();
        let call = Call::new(descriptions, &mut borrowed);
        let started = self.detached(py, timeout, |comm| match call {
            Ok(call) if is_started => Ok(Some(call.start(comm))),
            Ok(call) => call.run(comm).map(|()| None),
            Err(error) => Err(refuse(comm, name, error)),
        })?;
        Ok(started.map(|it| Work::new(it, borrowed)))
    }

    /// Fails in the place of a collective, and tells the ranks that are making it why.
    fn refuse(
        &self,
        py: Python<'_>,
        name: &str,
        cause: &str,
        timeout: Option<Duration>,
    ) -> PyResult<()> {
        self.detached(py, timeout, |comm| Err(refuse(comm, name, invalid(cause))))
    }

    fn send(&self, py: Python<'_>, input: Memory, dst: i64, tag: i32) -> PyResult<Work> {
        self.start_message(py, tag, |comm, borrowed| {
            Ok(pending(comm.start_send(borrowed.input(Some(input))?, rank("destination", dst)?)))
        })
    }

    fn recv(&self, py: Python<'_>, out: Memory, src: Option<i64>, tag: i32) -> PyResult<Work> {
        self.start_message(py, tag, |comm, borrowed| {
            let out = borrowed.output(Some(out))?;
            Ok(match src.map(|src| rank("source", src)).transpose()? {
                Some(src) => pending_with(comm.start_recv(out, src), move |_| Ok(Some(src))),
                None => pending_with(comm.start_recv_any(out), |(_, src)| Ok(Some(src))),
            })
        })
    }

    fn abort(&self, py: Python<'_>, reason: &str) {
        let comm = self.slot().clone();
        py.detach(move || comm.into_iter().for_each(|comm| comm.abort(reason)));
    }

    /// Leaves the group, once the calls that were started on it have ended.
    fn close(&self, py: Python<'_>) {
        let comm = self.slot().take();
        py.detach(move || drop(comm));
    }
}

impl Drop for Group {
    /// A group that was never closed lasts until the process exits, when the library can tell the peers and
    /// the trace whether the program has failed. Python drops it before that.
    fn drop(&mut self) {
        std::mem::forget(self.slot().take());
    }
}
