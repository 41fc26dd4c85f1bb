//! Plain values that every layer uses.

mod backend_kind;
mod device;
mod dtype;
mod element_type;
mod error;
mod hash;
pub mod limits;
pub mod package_folders;
mod ranks;
mod reduce_op;
mod settings;
mod sync;
mod text;

pub use backend_kind::BackendKind;
pub use device::Device;
pub use dtype::{DType, Element};
pub(crate) use dtype::{each_element, with_element};
pub use element_type::{ElementType, Plain};
pub use error::{Error, ErrorKind, Result};
pub(crate) use hash::hash_words;
pub use hash::{hash_bytes, mix, nonce};
pub(crate) use ranks::check_rank;
pub use ranks::{RankList, contrast, group_ranks};
pub use reduce_op::ReduceOp;
pub use settings::{Settings, env_switch, env_var};
pub use sync::lock;
pub(crate) use sync::{SpinGuard, SpinLock};
use text::parse_name;
pub use text::{c_type_name, peer_text};
