//! A UCX context with its one worker, and every call that is made on them.
//!
//! The worker is "serialized": any thread may call it, but only one at a time. `&mut self` sees to
//! that. Its endpoints and requests are plain handles, which must be given only to the worker that
//! made them.

use std::ffi::{CString, c_void};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::{NonNull, null, null_mut};
use std::sync::atomic::AtomicI8;
use std::sync::atomic::Ordering::Relaxed;

use comm_core::{Error, Result};

use crate::library::{LEAST_VERSION, Library};
use crate::settings::{Setting, WorkerSettings};
use crate::sys::*;
use crate::tags::SENDER_MASK;

/// How many times [`Worker::progress_fully`] calls `ucp_worker_progress`, which reads at most one
/// buffer from each socket.
const PROGRESS_ROUNDS: usize = 16;

/// A status of UCX's that is an error.
pub type Failure = ucs_status_t;

pub struct Worker {
    library: &'static Library,
    context: ucp_context_h,
    /// The worker's handle. It is null only if `new` has failed to create the worker.
    handle: ucp_worker_h,
    /// See [`WorkerSettings::least_registered`].
    least_registered: Option<usize>,
    /// The memory registrations of requests that were freed before they had ended. UCX may still
    /// use these registrations, so they are released only when the worker is dropped.
    unreleased_registrations: Vec<NonNull<c_void>>,
    /// Set whenever [`progress`](Self::progress) finds something to do.
    pub has_moved: bool,
}

// SAFETY: UCX lets any thread use a serialized worker and its context, one at a time.
unsafe impl Send for Worker {}

/// A connection to a peer. It must be given to [`Worker::close`].
pub struct Endpoint {
    handle: NonNull<c_void>,
    /// Where the error handler leaves its status. It is freed once the endpoint has been closed.
    status: NonNull<AtomicI8>,
}

// SAFETY: only the worker uses the handle, and the status is atomic.
unsafe impl Send for Endpoint {}

impl Endpoint {
    /// Why the connection has failed, if it has.
    pub fn failure(&self) -> Option<Failure> {
        // SAFETY: the status is freed only when the endpoint is closed, which consumes `self`. No
        // other data depends on it, so a relaxed load is enough.
        let status = unsafe { self.status.as_ref() }.load(Relaxed);
        if status == UCS_OK { None } else { Some(status) }
    }
}

/// The error handler of every endpoint. It stores the status for [`Endpoint::failure`].
extern "C" fn note_failure(status_cell: *mut c_void, _: ucp_ep_h, status: ucs_status_t) {
    // SAFETY: `status_cell` points to an `Endpoint`'s status. That is freed when the endpoint is
    // closed, and UCX calls no handler after that.
    unsafe { &*status_cell.cast::<AtomicI8>() }.store(status, Relaxed);
}

/// An operation that UCX has begun. It must be given to [`Worker::free`].
pub struct Operation {
    handle: NonNull<c_void>,
    /// For a receive, the length that its message must have.
    expected_len: Option<usize>,
    /// The registration of its memory, if the worker has made one.
    registration: Option<NonNull<c_void>>,
}

// SAFETY: only the worker uses the handle.
unsafe impl Send for Operation {}

/// When a send ends.
#[derive(Clone, Copy)]
pub enum Until {
    /// The send ends once its buffer may be reused.
    Sent,
    /// The send ends once the peer has received the message.
    Matched,
}

/// Makes request parameters which say that the buffer is host memory, so that UCX need not ask the
/// GPU's driver. They include `registration`, if there is one.
fn host_memory(registration: Option<NonNull<c_void>>) -> ucp_request_param_t {
    let mut params = ucp_request_param_t {
        op_attr_mask: UCP_OP_ATTR_FIELD_MEMORY_TYPE,
        memory_type: UCS_MEMORY_TYPE_HOST,
        ..Default::default()
    };
    if let Some(registration) = registration {
        params.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
        params.memh = registration.as_ptr();
    }
    params
}

/// Decodes the pointer that UCX returns for an operation: a request's handle, `None` if the
/// operation has already ended, or an error.
fn decode_status_pointer(
    pointer: ucs_status_ptr_t,
) -> std::result::Result<Option<NonNull<c_void>>, Failure> {
    // UCX returns an error as a small negative number in place of a pointer.
    match ucs_status_t::try_from(pointer as isize) {
        Ok(status @ UCS_ERR_LAST..UCS_OK) => Err(status),
        _ => Ok(NonNull::new(pointer)),
    }
}

impl Worker {
    /// Makes a UCX context with `settings`, and its one worker.
    pub fn new(library: &'static Library, settings: &WorkerSettings) -> Result<Self> {
        // `Self` is built first, so that its drop frees the context if the worker cannot be made.
        let mut worker = Self {
            library,
            context: new_context(library, &settings.chosen)?,
            handle: null_mut(),
            least_registered: settings.least_registered,
            unreleased_registrations: Vec::new(),
            has_moved: false,
        };
        let params = ucp_worker_params_t {
            field_mask: UCP_WORKER_PARAM_FIELD_THREAD_MODE,
            thread_mode: UCS_THREAD_MODE_SERIALIZED,
            ..Default::default()
        };
        let mut handle = null_mut();
        // SAFETY: the context is live, and the pointers are to locals.
        let status =
            unsafe { (library.functions.ucp_worker_create)(worker.context, &params, &mut handle) };
        check(library, "ucp_worker_create", status)?;
        worker.handle = handle;
        Ok(worker)
    }

    fn ucp(&self) -> &'static Functions {
        &self.library.functions
    }

    pub fn describe(&self, failure: Failure) -> String {
        self.library.describe(failure)
    }

    /// What a peer needs to connect to this worker.
    pub fn address(&self) -> Result<Vec<u8>> {
        let mut address = null_mut();
        let mut len = 0;
        // SAFETY: the worker is live, and the pointers are to locals.
        let status =
            unsafe { (self.ucp().ucp_worker_get_address)(self.handle, &mut address, &mut len) };
        check(self.library, "ucp_worker_get_address", status)?;
        // SAFETY: UCX has given `len` bytes, which are copied before they are given back.
        unsafe {
            let bytes = std::slice::from_raw_parts(address.cast::<u8>(), len).to_vec();
            (self.ucp().ucp_worker_release_address)(self.handle, address);
            Ok(bytes)
        }
    }

    /// Moves what can be moved without waiting. Returns whether anything has happened.
    pub fn progress(&mut self) -> bool {
        // SAFETY: the worker is live.
        let has_moved = unsafe { (self.ucp().ucp_worker_progress)(self.handle) > 0 };
        self.has_moved |= has_moved;
        has_moved
    }

    /// Calls [`progress`](Self::progress) until nothing more happens, but at most
    /// [`PROGRESS_ROUNDS`] times.
    pub fn progress_fully(&mut self) {
        for _ in 0..PROGRESS_ROUNDS {
            if !self.progress() {
                return;
            }
        }
    }

    /// A copy of the descriptor that becomes readable when an [armed](Self::arm) worker has
    /// something to do.
    pub fn descriptor(&self) -> Result<OwnedFd> {
        let mut descriptor = -1;
        // SAFETY: the worker is live, and the pointer is to a local.
        let status = unsafe { (self.ucp().ucp_worker_get_efd)(self.handle, &mut descriptor) };
        check(self.library, "ucp_worker_get_efd", status)?;
        // SAFETY: the descriptor is open for as long as the worker is live.
        let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
        descriptor.try_clone_to_owned().map_err(|cause| {
            Error::backend(format!("cannot copy UCX's descriptor: {cause}")).with_source(cause)
        })
    }

    /// Asks UCX to make the [descriptor](Self::descriptor) readable at the next event. Returns
    /// false if events are already pending, in which case the caller must call `progress` first.
    pub fn arm(&mut self) -> bool {
        // SAFETY: the worker is live.
        unsafe { (self.ucp().ucp_worker_arm)(self.handle) != UCS_ERR_BUSY }
    }

    /// Begins to connect to the worker at `address`. If the connection fails later, UCX's error
    /// handler records that for [`Endpoint::failure`].
    ///
    /// # Safety
    ///
    /// `address` must begin with what a worker's [`address`](Self::address) gave.
    pub unsafe fn connect(&mut self, address: &[u8]) -> std::result::Result<Endpoint, Failure> {
        let status_cell = NonNull::from(Box::leak(Box::new(AtomicI8::new(UCS_OK))));
        let params = ucp_ep_params_t {
            field_mask: UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
                | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
                | UCP_EP_PARAM_FIELD_ERR_HANDLER,
            address: address.as_ptr().cast(),
            err_mode: UCP_ERR_HANDLING_MODE_PEER,
            err_handler: ucp_err_handler_t {
                cb: Some(note_failure),
                arg: status_cell.as_ptr().cast(),
            },
            ..Default::default()
        };
        let mut handle = null_mut();
        // SAFETY: the worker is live, the caller vouches for the address, and the rest are locals.
        let status = unsafe { (self.ucp().ucp_ep_create)(self.handle, &params, &mut handle) };
        match NonNull::new(handle) {
            Some(handle) if status == UCS_OK => Ok(Endpoint { handle, status: status_cell }),
            _ => {
                // SAFETY: `status_cell` came from a box, and there is no endpoint whose handler
                // could use it.
                drop(unsafe { Box::from_raw(status_cell.as_ptr()) });
                Err(status)
            }
        }
    }

    /// Closes a connection at once. Its sends then fail.
    pub fn close(&mut self, endpoint: Endpoint) {
        let params = ucp_request_param_t {
            op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS,
            flags: UCP_EP_CLOSE_FLAG_FORCE,
            ..Default::default()
        };
        // SAFETY: the endpoint is live, and is consumed here. `endpoint.status` came from a `Box`
        // in `connect`. It can be freed, because UCX does not call the error handler after the
        // close.
        let closing = unsafe {
            let closing = (self.ucp().ucp_ep_close_nbx)(endpoint.handle.as_ptr(), &params);
            drop(Box::from_raw(endpoint.status.as_ptr()));
            closing
        };
        // Nothing waits for the close to finish, so its request is freed at once.
        if let Ok(Some(handle)) = decode_status_pointer(closing) {
            self.free(Operation { handle, expected_len: None, registration: None });
        }
    }

    /// Begins a send. Returns `None` if the send has completed at once.
    ///
    /// # Safety
    ///
    /// `bytes` must stay in place and unchanged until the request has ended or the worker is
    /// dropped.
    pub unsafe fn send(
        &mut self,
        endpoint: &Endpoint,
        tag: u64,
        bytes: NonNull<[u8]>,
        until: Until,
    ) -> std::result::Result<Option<Operation>, Failure> {
        let send = match until {
            Until::Sent => self.ucp().ucp_tag_send_nbx,
            Until::Matched => self.ucp().ucp_tag_send_sync_nbx,
        };
        let access = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_REMOTE_READ;
        // SAFETY: the caller keeps `bytes` in place until the request ends.
        let registration = unsafe { self.register(bytes, access) }?;
        let params = host_memory(registration);
        let data = bytes.as_ptr().cast();
        // SAFETY: the endpoint is live, and the caller keeps `bytes` in place and unchanged until
        // the request ends.
        let pointer = unsafe { send(endpoint.handle.as_ptr(), data, bytes.len(), tag, &params) };
        self.wrap_operation(pointer, None, registration)
    }

    /// Begins to receive a message with exactly this `tag`. The message must fill `buffer`.
    ///
    /// # Safety
    ///
    /// `buffer` must stay in place and untouched, for as long as in [`send`](Self::send).
    pub unsafe fn recv(
        &mut self,
        tag: u64,
        buffer: &mut [u8],
    ) -> std::result::Result<Option<Operation>, Failure> {
        let buffer = NonNull::from(buffer);
        let access = UCP_MEM_MAP_PROT_LOCAL_READ
            | UCP_MEM_MAP_PROT_LOCAL_WRITE
            | UCP_MEM_MAP_PROT_REMOTE_WRITE;
        // SAFETY: the caller keeps `buffer` in place until the request ends.
        let registration = unsafe { self.register(buffer, access) }?;
        let mut params = host_memory(registration);
        // This flag makes UCX return a request even if the message is already here. Only a request
        // tells the message's length.
        params.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
        let len = buffer.len();
        let data = buffer.as_ptr().cast();
        let match_all_bits = u64::MAX;
        // SAFETY: the worker is live, and the caller keeps `buffer` in place and untouched until
        // the request ends.
        let pointer = unsafe {
            (self.ucp().ucp_tag_recv_nbx)(self.handle, data, len, tag, match_all_bits, &params)
        };
        self.wrap_operation(pointer, Some(len), registration)
    }

    /// Registers the memory of `bytes` with UCX, for the kinds of `access` given. Returns `None`
    /// and does nothing unless the settings ask for that at this length (see
    /// [`WorkerSettings::least_registered`]).
    ///
    /// # Safety
    ///
    /// `bytes` must stay in place for as long as the request that is given the registration may use
    /// them.
    unsafe fn register(
        &mut self,
        bytes: NonNull<[u8]>,
        access: u32,
    ) -> std::result::Result<Option<NonNull<c_void>>, Failure> {
        let must_register = self.least_registered.is_some_and(|least| bytes.len() >= least);
        if !must_register {
            return Ok(None);
        }
        let params = ucp_mem_map_params_t {
            field_mask: UCP_MEM_MAP_PARAM_FIELD_ADDRESS
                | UCP_MEM_MAP_PARAM_FIELD_LENGTH
                | UCP_MEM_MAP_PARAM_FIELD_PROT
                | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
            address: bytes.as_ptr().cast(),
            length: bytes.len(),
            prot: access,
            memory_type: UCS_MEMORY_TYPE_HOST,
            ..Default::default()
        };
        let mut registration = null_mut();
        // SAFETY: the context is live, the caller vouches for the memory, and the rest are locals.
        match unsafe { (self.ucp().ucp_mem_map)(self.context, &params, &mut registration) } {
            UCS_OK => Ok(NonNull::new(registration)),
            failure => Err(failure),
        }
    }

    fn unregister(&mut self, registration: NonNull<c_void>) {
        // SAFETY: the registration belongs to this context, and every caller has seen the end of
        // the request that used it.
        unsafe { (self.ucp().ucp_mem_unmap)(self.context, registration.as_ptr()) };
    }

    /// Wraps the `pointer` that a send or a receive has returned. If the operation has already
    /// ended or failed, its memory is unregistered.
    fn wrap_operation(
        &mut self,
        pointer: ucs_status_ptr_t,
        expected_len: Option<usize>,
        registration: Option<NonNull<c_void>>,
    ) -> std::result::Result<Option<Operation>, Failure> {
        let outcome = decode_status_pointer(pointer);
        if let Ok(Some(handle)) = outcome {
            return Ok(Some(Operation { handle, expected_len, registration }));
        }
        if let Some(registration) = registration {
            self.unregister(registration);
        }
        outcome.map(|_| None)
    }

    /// Looks for the oldest unreceived message whose tag equals `tag` in the bits of `mask`.
    /// Returns its tag and its length.
    pub fn probe(&mut self, tag: u64, mask: u64) -> Option<(u64, usize)> {
        let mut info = ucp_tag_recv_info_t::default();
        let do_not_remove = 0;
        // SAFETY: the worker is live, and the pointer is to a local.
        let message = unsafe {
            (self.ucp().ucp_tag_probe_nb)(self.handle, tag, mask, do_not_remove, &mut info)
        };
        if message.is_null() { None } else { Some((info.sender_tag, info.length)) }
    }

    /// Returns the request's result, or `None` if it is still in progress. A receive whose message
    /// does not have exactly the expected length counts as a failure.
    pub fn outcome(&mut self, request: &Operation) -> Option<std::result::Result<(), Failure>> {
        let handle = request.handle.as_ptr();
        let mut info = ucp_tag_recv_info_t::default();
        // SAFETY: the request is live. `ucp_tag_recv_request_test` needs a receive's request, and
        // only a receive has an `expected_len`.
        let status = unsafe {
            match request.expected_len {
                Some(_) => (self.ucp().ucp_tag_recv_request_test)(handle, &mut info),
                None => (self.ucp().ucp_request_check_status)(handle),
            }
        };
        let has_wrong_length = request.expected_len.is_some_and(|len| len != info.length);
        match status {
            UCS_INPROGRESS => None,
            UCS_OK if has_wrong_length => Some(Err(UCS_ERR_MESSAGE_TRUNCATED)),
            UCS_OK => Some(Ok(())),
            failure => Some(Err(failure)),
        }
    }

    /// Cancels a receive that no message has matched yet. Any other request continues.
    pub fn cancel(&mut self, request: &Operation) {
        let is_receive = request.expected_len.is_some();
        if is_receive {
            // SAFETY: the worker and the request are live.
            unsafe { (self.ucp().ucp_request_cancel)(self.handle, request.handle.as_ptr()) };
        }
    }

    /// Gives up the handle of a request. If the operation has not ended, it continues, and UCX
    /// still uses its buffer.
    pub fn free(&mut self, request: Operation) {
        if let Some(registration) = request.registration {
            // An unfinished operation still needs its memory to be registered.
            let has_ended = self.outcome(&request).is_some();
            if has_ended {
                self.unregister(registration);
            } else {
                self.unreleased_registrations.push(registration);
            }
        }
        // SAFETY: the request is live, and is consumed here.
        unsafe { (self.ucp().ucp_request_free)(request.handle.as_ptr()) };
    }
}

/// Once the worker is dropped, UCX no longer touches the memory of any request.
impl Drop for Worker {
    fn drop(&mut self) {
        if !self.handle.is_null() {
            // SAFETY: the worker is live, and is not used again.
            unsafe { (self.ucp().ucp_worker_destroy)(self.handle) };
        }
        for registration in std::mem::take(&mut self.unreleased_registrations) {
            self.unregister(registration);
        }
        // SAFETY: the context is live, and is not used again.
        unsafe { (self.ucp().ucp_cleanup)(self.context) };
    }
}

/// Turns the `status` that the UCX function `call` has returned into an error, unless it is
/// success.
fn check(library: &Library, call: &str, status: ucs_status_t) -> Result<()> {
    if status == UCS_OK {
        return Ok(());
    }
    Err(Error::backend(format!("{call} failed: {}", library.describe(status))))
}

/// Makes a UCX context. Its configuration is read from the environment, and `settings` are then
/// applied on top.
fn new_context(library: &Library, settings: &[Setting]) -> Result<ucp_context_h> {
    let ucp = &library.functions;
    let mut config = null_mut();
    // SAFETY: null is allowed for the prefix and the file, and the last pointer is to a local.
    let status = unsafe { (ucp.ucp_config_read)(null(), null(), &mut config) };
    check(library, "ucp_config_read", status)?;

    // SAFETY: `config` is the live configuration that was just read.
    let context = unsafe { configure_and_init(library, config, settings) };
    // SAFETY: the configuration is live, and a context keeps no pointer into it.
    unsafe { (ucp.ucp_config_release)(config) };
    context
}

/// Applies `settings` to `config`, and makes a context from it.
///
/// # Safety
///
/// `config` must be a live configuration from `ucp_config_read`.
unsafe fn configure_and_init(
    library: &Library,
    config: *mut ucp_config_t,
    settings: &[Setting],
) -> Result<ucp_context_h> {
    let ucp = &library.functions;
    for (name, value) in settings {
        let c_name = CString::new(name.as_str()).map_err(Error::invalid)?;
        let c_value = CString::new(value.as_str()).map_err(Error::invalid)?;
        // SAFETY: the configuration is live, and UCX copies the strings.
        let status = unsafe { (ucp.ucp_config_modify)(config, c_name.as_ptr(), c_value.as_ptr()) };
        check(library, &format!("setting UCX_{name} to {value}"), status)?;
    }

    let params = ucp_params_t {
        field_mask: UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_TAG_SENDER_MASK,
        features: UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP,
        tag_sender_mask: SENDER_MASK,
        ..Default::default()
    };
    let [major, minor, _] = LEAST_VERSION;
    let mut context = null_mut();
    // SAFETY: the configuration is live, and the other pointers are to locals.
    let status = unsafe { (ucp.ucp_init_version)(major, minor, &params, config, &mut context) };
    check(library, "ucp_init", status)?;
    Ok(context)
}
