//! The part of `ucp/api/ucp.h` that is used, as of UCX 1.12. `scripts/ucx-abi` checks it.
//!
//! UCX reads only those fields of a structure that its mask names. So it does no harm that later
//! versions have more fields, or that 1.12 lacks `memh`, which is never set for that version.

#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr::null_mut;

/// A packed enum: 0 for success, 1 for "in progress", and below 0 for an error.
pub type ucs_status_t = i8;
/// Null for success, a small negative number for an error, and otherwise a request.
pub type ucs_status_ptr_t = *mut c_void;
pub type ucp_tag_t = u64;
pub type ucp_context_h = *mut c_void;
pub type ucp_worker_h = *mut c_void;
pub type ucp_ep_h = *mut c_void;
pub type ucp_mem_h = *mut c_void;
pub type ucp_tag_message_h = *mut c_void;
pub type ucp_config_t = c_void;
pub type ucp_address_t = c_void;
pub type ucp_err_handler_cb_t = Option<extern "C" fn(*mut c_void, ucp_ep_h, ucs_status_t)>;

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        #[cfg(test)]
        pub const CONSTANTS: &[(&str, i64)] = &[$((stringify!($name), $name as i64)),*];
    };
}

constants! {
    UCS_OK: ucs_status_t = 0;
    UCS_INPROGRESS: ucs_status_t = 1;
    UCS_ERR_MESSAGE_TRUNCATED: ucs_status_t = -9;
    UCS_ERR_BUSY: ucs_status_t = -15;
    UCS_ERR_LAST: ucs_status_t = -100;
    UCS_THREAD_MODE_SERIALIZED: c_int = 1;
    UCS_MEMORY_TYPE_HOST: c_int = 0;
    UCP_PARAM_FIELD_FEATURES: u64 = 1 << 0;
    UCP_PARAM_FIELD_TAG_SENDER_MASK: u64 = 1 << 4;
    UCP_FEATURE_TAG: u64 = 1 << 0;
    UCP_FEATURE_WAKEUP: u64 = 1 << 4;
    UCP_WORKER_PARAM_FIELD_THREAD_MODE: u64 = 1 << 0;
    UCP_EP_PARAM_FIELD_REMOTE_ADDRESS: u64 = 1 << 0;
    UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE: u64 = 1 << 1;
    UCP_EP_PARAM_FIELD_ERR_HANDLER: u64 = 1 << 2;
    UCP_ERR_HANDLING_MODE_PEER: c_int = 1;
    UCP_EP_CLOSE_FLAG_FORCE: u32 = 1 << 0;
    UCP_OP_ATTR_FIELD_FLAGS: u32 = 1 << 4;
    UCP_OP_ATTR_FIELD_MEMORY_TYPE: u32 = 1 << 6;
    UCP_OP_ATTR_FIELD_MEMH: u32 = 1 << 8;
    UCP_OP_ATTR_FLAG_NO_IMM_CMPL: u32 = 1 << 16;
    UCP_MEM_MAP_PARAM_FIELD_ADDRESS: u64 = 1 << 0;
    UCP_MEM_MAP_PARAM_FIELD_LENGTH: u64 = 1 << 1;
    UCP_MEM_MAP_PARAM_FIELD_PROT: u64 = 1 << 3;
    UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE: u64 = 1 << 4;
    UCP_MEM_MAP_PROT_LOCAL_READ: c_uint = 1 << 0;
    UCP_MEM_MAP_PROT_LOCAL_WRITE: c_uint = 1 << 1;
    UCP_MEM_MAP_PROT_REMOTE_READ: c_uint = 1 << 8;
    UCP_MEM_MAP_PROT_REMOTE_WRITE: c_uint = 1 << 9;
}

/// A structure's name, and each field's name, offset and size.
#[cfg(test)]
pub type Layout = (&'static str, &'static [(&'static str, usize, usize)]);

macro_rules! structures {
    ($(struct $name:ident { $($field:ident: $type:ty = $zero:expr,)* })*) => {
        $(
            #[repr(C)]
            pub struct $name {
                $(pub $field: $type,)*
            }

            impl Default for $name {
                fn default() -> Self {
                    Self { $($field: $zero,)* }
                }
            }
        )*

        #[cfg(test)]
        pub const LAYOUTS: &[Layout] = &[$((
            stringify!($name),
            &[$((stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>())),*],
        )),*];
    };
}

structures! {
    struct ucp_params_t {
        field_mask: u64 = 0,
        features: u64 = 0,
        request_size: usize = 0,
        request_init: usize = 0,
        request_cleanup: usize = 0,
        tag_sender_mask: u64 = 0,
        mt_workers_shared: c_int = 0,
        estimated_num_eps: usize = 0,
        estimated_num_ppn: usize = 0,
        name: usize = 0,
    }

    struct ucp_worker_params_t {
        field_mask: u64 = 0,
        thread_mode: c_int = 0,
        cpu_mask: [u64; 16] = [0; 16],
        events: c_uint = 0,
        user_data: usize = 0,
        event_fd: c_int = 0,
        flags: u64 = 0,
        name: usize = 0,
        am_alignment: usize = 0,
        client_id: u64 = 0,
    }

    struct ucp_err_handler_t {
        cb: ucp_err_handler_cb_t = None,
        arg: *mut c_void = null_mut(),
    }

    struct ucp_ep_params_t {
        field_mask: u64 = 0,
        address: *const ucp_address_t = std::ptr::null(),
        err_mode: c_int = 0,
        err_handler: ucp_err_handler_t = ucp_err_handler_t::default(),
        user_data: usize = 0,
        flags: c_uint = 0,
        sockaddr: [usize; 2] = [0; 2],
        conn_request: usize = 0,
        name: usize = 0,
    }

    struct ucp_request_param_t {
        op_attr_mask: u32 = 0,
        flags: u32 = 0,
        request: usize = 0,
        cb: usize = 0,
        datatype: u64 = 0,
        user_data: usize = 0,
        reply_buffer: usize = 0,
        memory_type: c_int = 0,
        recv_info: usize = 0,
        memh: ucp_mem_h = null_mut(),
    }

    struct ucp_mem_map_params_t {
        field_mask: u64 = 0,
        address: *mut c_void = null_mut(),
        length: usize = 0,
        flags: c_uint = 0,
        prot: c_uint = 0,
        memory_type: c_int = 0,
    }

    struct ucp_tag_recv_info_t {
        sender_tag: ucp_tag_t = 0,
        length: usize = 0,
    }
}

/// A function's name, its parameters' types, and its result's type or nothing.
#[cfg(test)]
pub type Declaration = (&'static str, &'static [&'static str], &'static str);

macro_rules! functions {
    ($(fn $name:ident($($arg:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($arg: $type),*) $(-> $result)?,)*
        }

        impl Functions {
            /// Fails with the name of a function that `library` lacks.
            ///
            /// # Safety
            ///
            /// `library` must be UCX's `libucp`, and must not be closed while the functions are
            /// used.
            pub unsafe fn find(library: &libloading::Library) -> Result<Self, &'static str> {
                Ok(Self {$(
                    // SAFETY: in UCX the name has this type.
                    $name: *unsafe { library.get(stringify!($name)) }.map_err(|_| stringify!($name))?,
                )*})
            }
        }

        #[cfg(test)]
        pub const DECLARATIONS: &[Declaration] =
            &[$((stringify!($name), &[$(stringify!($type)),*], stringify!($($result)?))),*];
    };
}

functions! {
    fn ucp_get_version(major: *mut c_uint, minor: *mut c_uint, release: *mut c_uint);
    fn ucs_status_string(status: ucs_status_t) -> *const c_char;

    fn ucp_config_read(
        prefix: *const c_char, file: *const c_char, config: *mut *mut ucp_config_t
    ) -> ucs_status_t;
    fn ucp_config_modify(
        config: *mut ucp_config_t, name: *const c_char, value: *const c_char
    ) -> ucs_status_t;
    fn ucp_config_release(config: *mut ucp_config_t);
    fn ucp_init_version(
        major: c_uint, minor: c_uint, params: *const ucp_params_t, config: *const ucp_config_t,
        context: *mut ucp_context_h
    ) -> ucs_status_t;
    fn ucp_cleanup(context: ucp_context_h);
    fn ucp_mem_map(
        context: ucp_context_h, params: *const ucp_mem_map_params_t, memory: *mut ucp_mem_h
    ) -> ucs_status_t;
    fn ucp_mem_unmap(context: ucp_context_h, memory: ucp_mem_h) -> ucs_status_t;

    fn ucp_worker_create(
        context: ucp_context_h, params: *const ucp_worker_params_t, worker: *mut ucp_worker_h
    ) -> ucs_status_t;
    fn ucp_worker_destroy(worker: ucp_worker_h);
    fn ucp_worker_get_address(
        worker: ucp_worker_h, address: *mut *mut ucp_address_t, len: *mut usize
    ) -> ucs_status_t;
    fn ucp_worker_release_address(worker: ucp_worker_h, address: *mut ucp_address_t);
    fn ucp_worker_progress(worker: ucp_worker_h) -> c_uint;
    fn ucp_worker_get_efd(worker: ucp_worker_h, descriptor: *mut c_int) -> ucs_status_t;
    fn ucp_worker_arm(worker: ucp_worker_h) -> ucs_status_t;

    fn ucp_ep_create(
        worker: ucp_worker_h, params: *const ucp_ep_params_t, endpoint: *mut ucp_ep_h
    ) -> ucs_status_t;
    fn ucp_ep_close_nbx(endpoint: ucp_ep_h, params: *const ucp_request_param_t) -> ucs_status_ptr_t;

    fn ucp_tag_send_nbx(
        endpoint: ucp_ep_h, data: *const c_void, len: usize, tag: ucp_tag_t,
        params: *const ucp_request_param_t
    ) -> ucs_status_ptr_t;
    fn ucp_tag_send_sync_nbx(
        endpoint: ucp_ep_h, data: *const c_void, len: usize, tag: ucp_tag_t,
        params: *const ucp_request_param_t
    ) -> ucs_status_ptr_t;
    fn ucp_tag_recv_nbx(
        worker: ucp_worker_h, room: *mut c_void, len: usize, tag: ucp_tag_t, mask: ucp_tag_t,
        params: *const ucp_request_param_t
    ) -> ucs_status_ptr_t;
    fn ucp_tag_probe_nb(
        worker: ucp_worker_h, tag: ucp_tag_t, mask: ucp_tag_t, remove: c_int,
        info: *mut ucp_tag_recv_info_t
    ) -> ucp_tag_message_h;

    fn ucp_request_check_status(request: *mut c_void) -> ucs_status_t;
    fn ucp_tag_recv_request_test(request: *mut c_void, info: *mut ucp_tag_recv_info_t) -> ucs_status_t;
    fn ucp_request_cancel(worker: ucp_worker_h, request: *mut c_void);
    fn ucp_request_free(request: *mut c_void);
}
