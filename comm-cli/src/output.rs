//! Writes to standard output and standard error, and returns an error if any output is lost.

use std::fmt::Display;
use std::io;
use std::os::fd::AsFd;

use anyhow::{Context, Error, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr, write};

/// Writes all of `bytes` to standard output, with no other thread's bytes among them.
pub fn to_stdout(bytes: &[u8]) -> Result<()> {
    write_all(io::stdout().lock(), bytes).context("cannot write to stdout")
}

/// Writes all of `bytes` to standard error, with no other thread's bytes among them.
pub fn to_stderr(bytes: &[u8]) -> Result<()> {
    write_all(io::stderr().lock(), bytes).context("cannot write to stderr")
}

/// Writes all of `bytes`. Unlike std's `write_all`, this also works on a stream that another
/// program has made non-blocking.
fn write_all(to: impl AsFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match retry_on_intr(|| write(&to, bytes)) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::AGAIN) => {
                retry_on_intr(|| poll(&mut [PollFd::new(&to, PollFlags::OUT)], None))?;
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// Prints a line to standard output.
pub fn print(line: impl Display) -> Result<()> {
    to_stdout(format!("{line}\n").as_bytes())
}

/// Prints a line to standard error in one write, so that the ranks' output does not split it.
pub fn complain(message: impl Display) {
    // If this fails there is nobody left to tell.
    let _ = to_stderr(format!("commctl: {message}\n").as_bytes());
}

/// Shows an error with its causes. The list stops at the first `comm_api::Error`, because the text
/// of such an error already includes its causes.
pub fn describe(error: &Error) -> String {
    let mut texts = Vec::new();
    for cause in error.chain() {
        texts.push(cause.to_string());
        if cause.is::<comm_api::Error>() {
            break;
        }
    }
    texts.join(": ")
}

/// Escapes whatever a terminal would act on, or would not show.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '"' | '\'' | '\\' => shown.push(character),
            _ => shown.extend(character.escape_debug()),
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cause_is_given_once() {
        let cause = || io::Error::other("no room");
        let library = comm_api::Error::backend("cannot map: no room").with_source(cause());
        assert_eq!(describe(&Error::from(library).context("init")), "init: cannot map: no room");
        assert_eq!(describe(&Error::from(cause()).context("cannot save")), "cannot save: no room");
    }
}
