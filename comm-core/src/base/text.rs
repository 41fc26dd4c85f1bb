//! Text from users and from peers.

use super::{Error, Result};

/// Finds the one of `all` that goes by `name`, or lists the choices.
pub(super) fn parse_name<T: Copy>(
    what: &str,
    name: &str,
    all: &[T],
    names: fn(T) -> &'static [&'static str],
) -> Result<T> {
    let matches = |item: &T| names(*item).iter().any(|n| n.eq_ignore_ascii_case(name.trim()));
    all.iter().copied().find(matches).ok_or_else(|| {
        let choices: Vec<_> = all.iter().map(|item| names(*item)[0]).collect();
        Error::invalid(format!("unknown {what} {name:?}: expected one of {}", choices.join(", ")))
    })
}

/// A peer's zero-padded bytes as text that is safe to print.
pub fn peer_text(bytes: &[u8]) -> String {
    let text = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(text).replace(char::is_control, " ")
}
