//! Whether the process is exiting. The user's code must not be called from then on.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use super::Owner;

/// The [generation](Owner) of the process whose exit hooks have begun.
static EXITING: AtomicU64 = AtomicU64::new(0);

/// Notes that the exit hooks have begun.
pub(super) fn note_exit() {
    EXITING.store(Owner::current().generation, SeqCst);
}

/// Whether the exit hooks have begun.
pub fn is_exiting() -> bool {
    EXITING.load(SeqCst) == Owner::current().generation
}
