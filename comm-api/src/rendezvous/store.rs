//! The trait through which ranks meet.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

/// Keys and values that all ranks can reach, such as a [`Rendezvous`](crate::Rendezvous), torch's
/// `Store`, etcd or a shared folder. Ranks use it only while they [`connect`](crate::connect).
///
/// `connect` calls the store from a separate thread, so that a call which never returns holds up
/// only that thread. The keys that `connect` uses are ASCII, under 200 bytes long, and begin with
/// `comm-api/`.
///
/// ```
/// use std::collections::HashMap;
/// use std::sync::{Arc, Condvar, Mutex};
/// use std::{io, time::Duration};
///
/// #[derive(Default)]
/// struct InMemory(Mutex<HashMap<String, Vec<u8>>>, Condvar);
///
/// impl comm_api::Store for InMemory {
///     fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
///         self.0.lock().unwrap().insert(key.into(), value.into());
///         self.1.notify_all();
///         Ok(())
///     }
///
///     fn wait(&self, key: &str, timeout: Duration) -> io::Result<Option<Vec<u8>>> {
///         let keys = self.0.lock().unwrap();
///         let waited = self.1.wait_timeout_while(keys, timeout, |keys| !keys.contains_key(key));
///         Ok(waited.unwrap().0.get(key).cloned())
///     }
/// }
///
/// let store: Arc<dyn comm_api::Store> = Arc::new(InMemory::default());
/// comm_api::connect(store, 0, 1, comm_api::Config::new())?;
/// # comm_api::Result::Ok(())
/// ```
pub trait Store: Send + Sync {
    /// Sets `key` to `value`, replacing any earlier value. Readers must never see a partly written
    /// value.
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()>;

    /// The latest value of `key`, or `None` if it still has none after `timeout`.
    ///
    /// If the key has a value, that value must be returned however short the timeout is. `None` may
    /// be returned before the timeout, so a store that cannot wait may just check once. `connect`
    /// calls this repeatedly, with a timeout of 1 to 50 ms each time.
    fn wait(&self, key: &str, timeout: Duration) -> io::Result<Option<Vec<u8>>>;

    /// This process's own IP address on its connection to the store, if it has one. It must not
    /// block.
    ///
    /// On a machine with several networks, the ranks then talk on the one that reaches the store.
    fn local_ip(&self) -> Option<IpAddr> {
        None
    }
}

macro_rules! through_pointers {
    ($($pointer:ident),*) => {$(
        impl<S: Store + ?Sized> Store for $pointer<S> {
            fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
                S::set(self, key, value)
            }

            fn wait(&self, key: &str, timeout: Duration) -> io::Result<Option<Vec<u8>>> {
                S::wait(self, key, timeout)
            }

            fn local_ip(&self) -> Option<IpAddr> {
                S::local_ip(self)
            }
        }
    )*};
}

through_pointers!(Arc, Box);
