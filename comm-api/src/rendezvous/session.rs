//! The names of a session's keys. A session is one attempt of a world's ranks to meet in a store.
//!
//! `rounds` writes these keys, and the server's `table` deletes them once a session has ended.

/// The start of every key through which ranks meet. The number is the version of their format.
pub(super) const PREFIX: &str = "comm-api/2";

/// The prefix of the keys of the session `number` of the world `name`.
pub(super) fn session_key(name: &str, number: u64) -> String {
    format!("{name}/{number:016x}")
}

/// The name of the world that `session` belongs to. It is the inverse of [`session_key`].
pub(super) fn name_of(session: &str) -> &str {
    session.rsplit_once('/').map_or(session, |(name, _)| name)
}

/// The key under which a failure of `session` is stored.
pub(super) fn failure_key(session: &str) -> String {
    format!("{session}/failure")
}

/// The inverse of [`failure_key`].
pub(super) fn session_of(failure_key: &str) -> Option<&str> {
    failure_key.strip_suffix("/failure")
}

/// Returns true if `value` begins with the number of `session`. `value` is what rank 0 has stored
/// under the world's name.
pub(super) fn publishes(value: &[u8], session: &str) -> bool {
    let Some(&number) = value.first_chunk() else { return false };
    session == session_key(name_of(session), u64::from_le_bytes(number))
}
