//! Runs the conformance suite on every path, and shows that it can fail.

mod command_line;
mod paths;
mod reproducible;
mod sabotage;
mod simulated;
