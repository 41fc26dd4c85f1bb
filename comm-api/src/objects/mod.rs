//! Moves any value that serde can serialize. `transport` makes the calls, `encoding` turns an
//! object into bytes, and `checked` refuses an object that could not be read back.

mod checked;
mod encoding;
mod transport;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{AnyCommunicator, Communicator, Result};

const DEFAULT_LIMIT: usize = 256 << 20;

/// A communicator with a size limit of its own, from [`Objects::with_object_limit`].
#[derive(Clone, Debug)]
pub struct ObjectCommunicator {
    comm: AnyCommunicator,
    limit: usize,
}

/// Gives the communicator and the size limit that the methods of [`Objects`] use. Other crates
/// cannot name this trait, so they cannot implement `Objects`.
pub trait Source {
    fn objects(&self) -> ObjectCommunicator;
}

impl<C: Communicator> Source for C {
    fn objects(&self) -> ObjectCommunicator {
        ObjectCommunicator { comm: self.to_any(), limit: DEFAULT_LIMIT }
    }
}

impl Source for ObjectCommunicator {
    fn objects(&self) -> ObjectCommunicator {
        self.clone()
    }
}

impl<S: Source> Objects for S {}

/// Moves any value that serde can serialize, such as a configuration or a report. Every
/// [`Communicator`] has these, with the `serde` feature. For numbers in bulk, buffers are far
/// faster.
///
/// **Limits.** An object may take 256 MiB when serialized, or [another
/// size](Self::with_object_limit), and nest 128 deep. A rank checks the size of a peer's object
/// before it allocates memory for that object.
///
/// **Errors.** A rank whose object cannot be serialized or is over a limit gets `InvalidArgument`,
/// and the ranks that wait for it get `Mismatch`. A rank that receives an object of another type
/// than it asked for also gets `Mismatch`, and that object is lost. The communicator still works in
/// both cases.
///
/// **Format.** Objects travel as CBOR, which writes `Some(x)` as `x`. So an object that holds
/// `Some(None)`, `Some(())` or any other `Some` of a null cannot be serialized: it would arrive
/// with `None` there. For the same reason, a recursive type such as
/// `struct Link(Option<Box<Link>>)` cannot be used.
pub trait Objects: Source {
    /// This communicator, with a limit of `bytes` for each object that this rank gives or gets.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let name = ["short", "longer than the limit"][comm.rank()].to_owned();
    /// let error = comm.with_object_limit(16).all_gather_object(&name).unwrap_err();
    /// assert!(error.to_string().contains("over the limit of 16 bytes"));
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn with_object_limit(&self, bytes: usize) -> ObjectCommunicator {
        ObjectCommunicator { limit: bytes, ..self.objects() }
    }

    /// Returns a copy of `root`'s object on every rank. What other ranks pass is ignored.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let run = (comm.rank() == 0).then(|| ("run-7".to_owned(), 0.01));
    /// assert_eq!(comm.broadcast_object(run.as_ref(), 0)?, ("run-7".to_owned(), 0.01));
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    #[doc(alias = "broadcast_object_list")]
    fn broadcast_object<T>(&self, object: Option<&T>, root: usize) -> Result<T>
    where
        T: Serialize + DeserializeOwned,
    {
        self.objects().call("broadcast_object").broadcast(object, root)
    }

    /// Returns every rank's object on `root`, in rank order. The others get `None`.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let all = comm.gather_object(&vec!['x'; comm.rank()], 1)?;
    /// assert_eq!(all, (comm.rank() == 1).then(|| vec![vec![], vec!['x']]));
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn gather_object<T>(&self, object: &T, root: usize) -> Result<Option<Vec<T>>>
    where
        T: Serialize + DeserializeOwned,
    {
        self.objects().call("gather_object").gather(object, root)
    }

    /// Returns every rank's object on every rank, in rank order.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// assert_eq!(comm.all_gather_object(&format!("host{}", comm.rank()))?, ["host0", "host1"]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn all_gather_object<T: Serialize + DeserializeOwned>(&self, object: &T) -> Result<Vec<T>> {
        self.objects().call("all_gather_object").all_gather(object)
    }

    /// Returns this rank's entry of `root`'s `objects`, which has one for each rank. What other
    /// ranks pass is ignored.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let files = [vec!["a.csv".to_owned(), "b.csv".to_owned()], vec![]][comm.rank()].clone();
    /// assert_eq!(comm.scatter_object(&files, 0)?, ["a.csv", "b.csv"][comm.rank()]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    #[doc(alias = "scatter_object_list")]
    fn scatter_object<T>(&self, objects: &[T], root: usize) -> Result<T>
    where
        T: Serialize + DeserializeOwned,
    {
        self.objects().call("scatter_object").scatter(objects, root)
    }

    /// Sends `object` to `dst`, which takes it with [`recv_object`](Self::recv_object). It is one
    /// message and, like a `send`, may wait for its receive.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// match comm.rank() {
    ///     0 => comm.send_object("done", 1)?,
    ///     _ => assert_eq!(comm.recv_object::<String>(0)?, "done"),
    /// }
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    #[doc(alias = "send_object_list")]
    fn send_object(&self, object: &(impl Serialize + ?Sized), dst: usize) -> Result<()> {
        self.objects().call("send_object").send(object, dst)
    }

    /// Receives the next object from `src`. If the next message from `src` is not an object, the
    /// call fails with `Mismatch`, and the message waits for the next receive.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// match comm.rank() {
    ///     0 => comm.send_object(&Some((3, 'c')), 1)?,
    ///     _ => assert_eq!(comm.recv_object::<Option<(u8, char)>>(0)?, Some((3, 'c'))),
    /// }
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    #[doc(alias = "recv_object_list")]
    fn recv_object<T: DeserializeOwned>(&self, src: usize) -> Result<T> {
        self.objects().call("recv_object").recv(src)
    }
}
