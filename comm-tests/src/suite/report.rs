//! What a run of the suite found.

use std::collections::BTreeMap;
use std::fmt;

use comm_api::Result;
use comm_api::prelude::*;

/// The first thing that one rank found wrong in one case.
#[derive(Clone, Debug)]
pub struct Failure {
    /// The case's name.
    pub case: String,
    /// The rank that saw it.
    pub rank: usize,
    /// What was expected and found.
    pub what: String,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "FAILED {} on rank {}: {}", self.case, self.rank, self.what)
    }
}

/// One rank's tally. Its `Display` is the summary.
#[derive(Clone, Debug)]
pub struct Report {
    /// What this rank found wrong.
    pub failures: Vec<Failure>,
    /// Whether an unexpected error ended the run early.
    pub stopped: bool,
    /// For each selected case, whether it is known to have failed.
    failed: Vec<bool>,
    ran: usize,
    skips: BTreeMap<String, usize>,
}

impl Report {
    pub(super) fn new(cases: usize) -> Self {
        let (failures, failed, skips) = (Vec::new(), vec![false; cases], BTreeMap::new());
        Self { failures, stopped: false, failed, ran: 0, skips }
    }

    pub(super) fn count_run(&mut self) {
        self.ran += 1;
    }

    pub(super) fn skip(&mut self, reason: String) {
        *self.skips.entry(reason).or_default() += 1;
    }

    pub(super) fn fail(&mut self, case: usize, failure: Failure) {
        self.failed[case] = true;
        self.failures.push(failure);
    }

    /// Counts the cases that failed on other ranks too. Every rank must call this.
    pub fn combine(&mut self, comm: &impl Communicator) -> Result<()> {
        let mut anywhere = self.failed.clone();
        comm.all_reduce(&mut anywhere, ReduceOp::Max)?;
        // The library is what is in doubt, so it can add failures but not clear one.
        self.failed.iter_mut().zip(anywhere).for_each(|(failed, other)| *failed |= other);
        Ok(())
    }

    /// Whether something ran and nothing failed.
    pub fn passed(&self) -> bool {
        self.ran > 0 && !self.failed.contains(&true)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (reason, count) in &self.skips {
            writeln!(f, "skipped {count}: {reason}")?;
        }
        let failed = self.failed.iter().filter(|&&failed| failed).count();
        let (passed, skipped) =
            (self.ran.saturating_sub(failed), self.skips.values().sum::<usize>());
        let verdict = match self.ran {
            0 => "FAILED, as no case ran",
            _ if self.passed() => "ok",
            _ => "FAILED",
        };
        write!(f, "{verdict}: {passed} passed, {failed} failed, {skipped} skipped")?;
        if self.stopped {
            write!(f, ", {} not reached", self.failed.len() - self.ran - skipped)?;
        }
        Ok(())
    }
}
