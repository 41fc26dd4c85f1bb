//! The `commctl` that this package's tests run.
//!
//! Cargo builds a package's own programs before its tests, so this copy is never stale, and has
//! the tests' features.

fn main() -> std::process::ExitCode {
    comm_cli::main()
}
