//! Checks that the multi-process tests share.

use std::time::Duration;

use comm_api::{Error, ErrorKind, Result};

/// Polls `look` until it finds something, for up to `limit`.
pub fn within<T>(limit: Duration, mut look: impl FnMut() -> Option<T>) -> Option<T> {
    let mut found = None;
    comm_core::wait::sleep_until(Some(limit), || {
        found = look();
        found.is_some()
    });
    found
}

/// Polls `look` until it finds something. Panics after a minute, naming `what`.
#[track_caller]
pub fn eventually<T>(what: &str, look: impl FnMut() -> Option<T>) -> T {
    let Some(found) = within(Duration::from_secs(60), look) else {
        panic!("gave up waiting for {what}")
    };
    found
}

/// Panics unless a call has failed with `kind` and all of `words`. Returns the error.
#[track_caller]
pub fn expect_error<T>(outcome: Result<T>, kind: ErrorKind, words: &[&str]) -> Error {
    let Err(error) = outcome else { panic!("expected {kind:?}, but the call succeeded") };
    let says_all = words.iter().all(|word| error.to_string().contains(word));
    assert!(error.kind() == kind && says_all, "expected {kind:?} with {words:?}, found {error:?}");
    error
}
