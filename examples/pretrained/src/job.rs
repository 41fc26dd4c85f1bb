//! Runs an example's ranks so that a file is downloaded once, and a fault is reported once.

use std::fmt;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};
use comm_candle::Comm;
use comm_candle::comm_api::{Communicator, Error, ErrorKind, compose::refuse};

/// Joins the job, runs `program`, and prints its error.
pub fn run(program: impl FnOnce(&Comm) -> Result<()>) -> ExitCode {
    let result = comm_candle::init().map_err(Into::into).and_then(|comm| program(&comm));
    match result {
        Ok(()) => return ExitCode::SUCCESS,
        Err(error) if error.is::<PeerFailed>() => {}
        Err(error) => eprintln!("error: {error:#}"),
    }
    ExitCode::FAILURE
}

/// Another rank has failed, and prints why.
#[derive(Debug)]
struct PeerFailed;

impl fmt::Display for PeerFailed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("another rank has failed")
    }
}

/// Runs `step` on each machine's first rank, and then on the others.
pub fn in_turn<T>(comm: &Comm, step: impl Fn() -> Result<T>) -> Result<T> {
    let patient = comm.raw().with_timeout(None).with_warn_after(None);
    let mut result = None;
    for first in [true, false] {
        if first == (patient.local_rank() == 0) {
            match step() {
                Ok(value) => result = Some(value),
                Err(error) => {
                    _ = refuse(&patient, "a step", Error::new(ErrorKind::InvalidArgument, &error));
                    return Err(error);
                }
            }
        }
        match patient.barrier() {
            Err(error) if error.kind() == ErrorKind::Mismatch => return Err(anyhow!(PeerFailed)),
            other => other?,
        }
    }
    result.context("no turn was this rank's")
}
