//! A communicator, for Python. Each call that may wait releases the GIL.

use std::sync::Mutex;
use std::time::Duration;

use comm_api::compose::refuse;
use comm_api::prelude::*;
use comm_api::{Config, Device, Result};
use pyo3::prelude::*;

use crate::error::{check_rank, invalid, to_python};
use crate::memory::{Allocation, Borrowed, Memory};
use crate::plan::Plan;
use crate::store::Store;
use crate::work::{Work, lock, pending, pending_with};

/// How long the last `close` in a world waits for other machines to take this rank's last data. A
/// forked rank ends by `os._exit` soon afterwards, which would cut short a delivery in the
/// background.
const LINGER: Duration = Duration::from_secs(5);

#[pyclass(frozen, module = "comm_torch._native")]
pub struct Group {
    /// The communicator, or `None` once the group is closed. The mutex is locked only while the GIL
    /// is held, and never across a wait. Python forks with the GIL held, so a forked child never
    /// finds the mutex locked.
    comm: Mutex<Option<AnyCommunicator>>,
}

impl Group {
    fn new(comm: AnyCommunicator) -> Self {
        Self { comm: Mutex::new(Some(comm)) }
    }

    fn comm(&self, py: Python<'_>) -> PyResult<AnyCommunicator> {
        let comm = lock(&self.comm).clone();
        comm.ok_or_else(|| to_python(py, &invalid("this process group has been destroyed")))
    }

    /// Runs `call` on the communicator with the GIL released. If `timeout` is given, it replaces
    /// the group's timeout for this call.
    fn without_gil<T: Send>(
        &self,
        py: Python<'_>,
        timeout: Option<Duration>,
        call: impl FnOnce(&AnyCommunicator) -> Result<T> + Send,
    ) -> PyResult<T> {
        let mut comm = self.comm(py)?;
        if let Some(timeout) = timeout {
            comm = comm.with_timeout(timeout);
        }
        py.detach(move || call(&comm)).map_err(|error| to_python(py, &error))
    }

    /// Returns the communicator to use for a send or a receive with `tag`. It has no timeout: in
    /// torch, a message's timeout starts only when somebody waits for the message, and the Python
    /// package enforces that timeout.
    fn for_message(&self, py: Python<'_>, tag: i32) -> PyResult<AnyCommunicator> {
        Ok(self.comm(py)?.with_timeout(None).tagged(tag.cast_unsigned()))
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
        let config = Config::new()
            .name("torch")
            .device(Device::Cpu)
            .follow_gloo_interface()
            .timeout(timeout)
            .linger(LINGER);
        match py.detach(|| comm_api::connect(Store(store), rank, size, config)) {
            Ok(comm) => Ok(Self::new(comm)),
            Err(error) => Err(to_python(py, &error)),
        }
    }

    fn duplicate(&self, py: Python<'_>) -> PyResult<Self> {
        self.without_gil(py, None, AnyCommunicator::duplicate).map(Self::new)
    }

    /// Makes a new group of `ranks`. Only those ranks call this. `timeout` becomes the new group's
    /// timeout, and `None` means no timeout.
    fn subgroup(
        &self,
        py: Python<'_>,
        ranks: Vec<usize>,
        timeout: Option<Duration>,
    ) -> PyResult<Self> {
        self.without_gil(py, None, |comm| comm.with_timeout(timeout).group(&ranks)).map(Self::new)
    }

    fn transport(&self, py: Python<'_>) -> PyResult<String> {
        Ok(self.comm(py)?.backend().to_string())
    }

    fn set_timeout(&self, timeout: Duration) {
        if let Some(comm) = &mut *lock(&self.comm) {
            *comm = comm.with_timeout(timeout);
        }
    }

    /// Allocates at least `bytes` bytes with the communicator's `alloc`, as whole 64-bit words.
    fn allocate(&self, py: Python<'_>, bytes: usize) -> PyResult<Allocation> {
        let words = bytes.div_ceil(size_of::<u64>());
        self.without_gil(py, None, |comm| Allocation::new(comm.alloc(DType::U64, &[words])?))
    }

    /// Empties `plan`, and runs its call to the end. `name` is the call's name in torch, for error
    /// messages. If the plan is invalid, the peers are told so that they do not wait for this rank.
    fn run(
        &self,
        py: Python<'_>,
        name: &str,
        plan: &Bound<'_, Plan>,
        timeout: Option<Duration>,
    ) -> PyResult<()> {
        // `_borrowed` keeps the tensors alive until the call has returned.
        let (call, _borrowed) = plan.borrow_mut().take();
        self.without_gil(py, timeout, |comm| match call {
            Ok(call) => call.run(comm),
            Err(error) => Err(refuse(comm, name, error)),
        })
    }

    /// As `run`, but only starts the call. The returned `Work` keeps the tensors alive.
    fn start(
        &self,
        py: Python<'_>,
        name: &str,
        plan: &Bound<'_, Plan>,
        timeout: Option<Duration>,
    ) -> PyResult<Work> {
        let (call, borrowed) = plan.borrow_mut().take();
        let started = self.without_gil(py, timeout, |comm| match call {
            Ok(call) => Ok(call.start(comm)),
            Err(error) => Err(refuse(comm, name, error)),
        })?;
        Ok(Work::new(started, borrowed))
    }

    /// Takes the place of the collective `name`, which this rank cannot make because of `cause`. It
    /// tells the other ranks the cause, so that they do not wait, and always returns an error.
    fn refuse(
        &self,
        py: Python<'_>,
        name: &str,
        cause: &str,
        timeout: Option<Duration>,
    ) -> PyResult<()> {
        self.without_gil(py, timeout, |comm| Err(refuse(comm, name, invalid(cause))))
    }

    fn send(&self, py: Python<'_>, input: Memory, dst: i64, tag: i32) -> PyResult<Work> {
        let comm = self.for_message(py, tag)?;
        let mut borrowed = Borrowed::default();
        let input = borrowed.input(Some(input))?;
        let started = pending(comm.start_send(input, check_rank("destination", dst)?));
        Ok(Work::new(started, borrowed))
    }

    fn recv(&self, py: Python<'_>, out: Memory, src: Option<i64>, tag: i32) -> PyResult<Work> {
        let comm = self.for_message(py, tag)?;
        let mut borrowed = Borrowed::default();
        let out = borrowed.output(Some(out))?;
        let started = match src {
            Some(src) => {
                let src = check_rank("source", src)?;
                pending_with(comm.start_recv(out, src), move |_| Ok(Some(src)))
            }
            None => pending_with(comm.start_recv_any(out), |(_, src)| Ok(Some(src))),
        };
        Ok(Work::new(started, borrowed))
    }

    fn abort(&self, py: Python<'_>, reason: &str) {
        let comm = lock(&self.comm).clone();
        if let Some(comm) = comm {
            py.detach(move || comm.abort(reason));
        }
    }

    /// Leaves the group. If started calls are still running on the group, this rank leaves only
    /// when the last of those calls ends.
    fn close(&self, py: Python<'_>) {
        let comm = lock(&self.comm).take();
        py.detach(move || drop(comm));
    }
}

impl Drop for Group {
    /// Leaks the communicator of a group that was never closed. Python drops such a group before
    /// the process exits, when the exit status is not known yet. The leak lets the library end the
    /// group at exit, when it can tell the peers and the trace whether the program has failed.
    fn drop(&mut self) {
        std::mem::forget(lock(&self.comm).take());
    }
}
