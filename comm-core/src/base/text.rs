//! Text from users and from peers.

use super::{Error, Result};

/// Returns the item of `all` that has `name` among its `names`, ignoring case. Otherwise the error
/// lists the choices. `what` says what kind of thing is being parsed.
pub(super) fn parse_name<T: Copy>(
    what: &str,
    name: &str,
    all: &[T],
    names: fn(T) -> &'static [&'static str],
) -> Result<T> {
    for &item in all {
        if names(item).iter().any(|known| known.eq_ignore_ascii_case(name.trim())) {
            return Ok(item);
        }
    }
    let choices: Vec<_> = all.iter().map(|item| names(*item)[0]).collect();
    Err(Error::invalid(format!("unknown {what} {name:?}: expected one of {}", choices.join(", "))))
}

/// Turns zero-padded bytes from a peer into text that is safe to print.
pub fn peer_text(bytes: &[u8]) -> String {
    // Take the bytes before the first zero. `split` always yields at least one piece.
    let text = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(text).replace(char::is_control, " ")
}

/// Spells a Rust type as C does, so that a backend can check its declarations against a library's
/// header. This function translates the pointers, and `name_in_c` translates the type that they
/// point to.
pub fn c_type_name(rust: &str, name_in_c: &dyn Fn(&str) -> String) -> String {
    if let Some(pointee) = rust.strip_prefix("*mut ") {
        format!("{} *", c_type_name(pointee, name_in_c))
    } else if let Some(pointee) = rust.strip_prefix("*const ") {
        format!("{} const *", c_type_name(pointee, name_in_c))
    } else {
        name_in_c(rust)
    }
}
