//! The store through which ranks meet, which is Python's `_meeting.Store`.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyBytes;

pub struct Store(pub Py<PyAny>);

impl Store {
    /// Runs `call` on the Python store with the GIL held. A Python exception becomes an I/O error,
    /// as does a call while the interpreter is shutting down.
    fn call<T>(&self, call: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> io::Result<T> {
        Python::try_attach(|py| call(self.0.bind(py)).map_err(|error| error.to_string()))
            .unwrap_or_else(|| Err("Python is exiting".into()))
            .map_err(io::Error::other)
    }
}

impl comm_api::Store for Store {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.call(|store| {
            store.call_method1("set", (key, PyBytes::new(store.py(), value))).map(drop)
        })
    }

    /// Checks once for `key`, and ignores the timeout. It avoids torch's own `wait`, which logs
    /// each timeout and raises it like any other error.
    fn wait(&self, key: &str, _: Duration) -> io::Result<Option<Vec<u8>>> {
        self.call(|store| store.call_method1("get", (key,))?.extract())
    }

    fn local_ip(&self) -> Option<IpAddr> {
        self.call(|store| store.getattr("local_ip")?.extract()).ok().flatten()
    }
}
