//! What a job could leave behind: its processes, and the files that they mapped.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use comm_tests::harness::process::{shared_files, state_of};
use comm_tests::harness::within;
use rustix::process::{Pid, getpid};

use crate::Verdict;

/// Notes this rank's process and its shared files. The note appears whole or not at all.
pub fn register(folder: &Path, rank: usize) -> io::Result<()> {
    let draft = folder.join(format!("draft.{rank}"));
    fs::write(&draft, format!("{}\n{}", getpid(), shared_files(getpid()).join("\n")))?;
    fs::rename(draft, folder.join(format!("rank.{rank}")))
}

/// A rank, as it has registered itself.
pub struct Registered {
    pub pid: Pid,
    files: Vec<String>,
}

/// Every rank, once all have registered.
pub fn registered(folder: &Path, ranks: u16) -> Option<Vec<Registered>> {
    let read = |rank| {
        let note = fs::read_to_string(folder.join(format!("rank.{rank}"))).ok()?;
        let mut lines = note.lines();
        let pid = Pid::from_raw(lines.next()?.parse().ok()?)?;
        Some(Registered { pid, files: lines.map(str::to_owned).collect() })
    };
    (0..ranks).map(read).collect()
}

/// Fails if anything is left of these ranks, whose launcher has ended.
pub fn check_gone(ranks: &[Registered]) -> Verdict {
    for Registered { pid, files } in ranks {
        // A launcher need not wait for a rank that it has killed.
        within(Duration::from_secs(5), || state_of(*pid).is_none().then_some(()))
            .ok_or_else(|| format!("process {pid} is left over"))?;
        if let Some(file) = files.iter().find(|file| Path::new(file).exists()) {
            return Err(format!("{file} is left over").into());
        }
    }
    Ok(())
}
