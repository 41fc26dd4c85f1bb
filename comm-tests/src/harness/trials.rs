//! Tests that may find that they cannot run. Such a test is counted as ignored, with its reason.
//!
//! A test program sets `harness = false` in `Cargo.toml`, and lists its tests with [`trials!`].
//! One that is left out of the list is dead code, which the lints refuse.
//!
//! ```no_run
//! use comm_tests::harness::job::Job;
//! use comm_tests::harness::trials::{self, Skip};
//!
//! fn doctor_works() {
//!     Job::commctl("doctor").run().assert_success();
//! }
//!
//! fn it_needs_no_network() -> Result<(), Skip> {
//!     Job::commctl("doctor").unshared("--net")?.run().assert_success();
//!     Ok(())
//! }
//!
//! fn main() -> std::process::ExitCode {
//!     trials::run(comm_tests::trials![doctor_works, it_needs_no_network])
//! }
//! ```
//!
//! [`trials!`]: crate::trials

use std::net::{Ipv6Addr, TcpListener};
use std::process::ExitCode;

pub use libtest_mimic::Trial;
use libtest_mimic::{Arguments, Completion};

use crate::harness::launcher::on_path;

/// Why a test cannot run here.
#[derive(Clone, Debug)]
pub struct Skip(pub String);

/// Skips the test with `reason` unless `present`.
pub fn need(present: bool, reason: impl Into<String>) -> Result<(), Skip> {
    if present { Ok(()) } else { Err(Skip(reason.into())) }
}

/// Skips the test unless `program` is on the `PATH`.
pub fn need_program(program: &str) -> Result<(), Skip> {
    need(on_path(program).is_some(), format!("{program} is not installed"))
}

/// Skips the test unless a socket can listen on `::1`.
pub fn need_ipv6() -> Result<(), Skip> {
    need(TcpListener::bind((Ipv6Addr::LOCALHOST, 0)).is_ok(), "there is no IPv6 loopback")
}

/// What a test may return. It fails by panicking.
pub trait Verdict {
    /// Why the test did not run, if it did not.
    fn skip(self) -> Option<Skip>;
}

impl Verdict for () {
    fn skip(self) -> Option<Skip> {
        None
    }
}

impl Verdict for Result<(), Skip> {
    fn skip(self) -> Option<Skip> {
        self.err()
    }
}

/// One test. Use it directly for tests that are made from a table.
pub fn trial<V: Verdict>(
    name: impl Into<String>,
    test: impl FnOnce() -> V + Send + 'static,
) -> Trial {
    Trial::ignorable_test(name, || {
        Ok(test().skip().map_or(Completion::Completed, |why| Completion::ignored_with(why.0)))
    })
}

/// A `Vec<Trial>` of these functions, named as `#[test]` would name them. An entry may have a
/// `#[cfg]`.
#[macro_export]
macro_rules! trials {
    ($($(#[$condition:meta])* $test:ident),* $(,)?) => {
        vec![$($(#[$condition])* {
            let path = concat!(module_path!(), "::", stringify!($test));
            $crate::harness::trials::trial(path.split_once("::").map_or(path, |it| it.1), $test)
        }),*]
    };
}

/// The `main` of a test program. It takes the usual arguments of one.
pub fn run(trials: impl IntoIterator<Item = Trial>) -> ExitCode {
    libtest_mimic::run(&Arguments::from_args(), trials.into_iter().collect()).exit_code()
}
