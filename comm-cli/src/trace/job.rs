//! Merges a directory of trace files into one job.

use std::cmp::Reverse;
use std::collections::btree_map::{BTreeMap, Entry};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::file::{self, Call, RankTrace};

pub struct Job {
    pub size: usize,
    pub ranks: BTreeMap<usize, RankTrace>,
    /// What could not be used, and why.
    pub problems: Vec<String>,
}

/// The records of one call, keyed by world rank. A collective has a record from each rank whose
/// trace shows it. A send or a receive has only its own rank's record.
pub type Matched<'a> = BTreeMap<usize, &'a Call>;

impl Job {
    /// Reads the trace files in `dir`. The newest file decides which job is meant. Files that are
    /// unreadable, from another job or duplicates are left out, and listed in `problems`.
    pub fn read(dir: &Path) -> Result<Self> {
        let entries = fs::read_dir(dir)
            .with_context(|| format!("cannot read the directory {}", dir.display()))?;
        let mut names: Vec<_> = entries.flatten().map(|entry| entry.file_name()).collect();
        let mut traces = Vec::new();
        let mut problems = Vec::from_iter(other_worlds(dir, &names));
        names.retain(|name| {
            name.to_str().is_some_and(|name| name.ends_with(".jsonl") && !name.starts_with('.'))
        });
        names.sort();

        for name in names {
            let mut problem = |why| problems.push(format!("{}: {why}", name.display()));
            match open(&dir.join(&name)).and_then(|file| file::parse(file, &mut problem)) {
                Ok(trace) => traces.push((name, trace)),
                Err(error) => problem(format!("not used: {error:#}")),
            }
        }

        // Sort the newest file first. A rank that was killed may have written nothing, so the file
        // with its name may be left over from an earlier job.
        traces.sort_by_key(|(_, trace)| Reverse(trace.header.written_ns));
        let Some((_, newest)) = traces.first() else {
            problems.push("run the job with COMM_TRACE_DIR set to this directory".into());
            let why = problems.join("; ");
            bail!("{} has no usable rank-N.jsonl: {why}", dir.display());
        };
        let job = newest.header.job.clone();
        let size = newest.header.size;
        let mut ranks = BTreeMap::new();
        for (name, trace) in traces {
            let name = name.display();
            let rank = trace.header.rank;
            if trace.header.job != job || trace.header.size != size {
                problems.push(format!("{name}: not used: it is from an earlier job"));
            } else if let Entry::Vacant(slot) = ranks.entry(rank) {
                slot.insert(trace);
            } else {
                problems.push(format!("{name}: not used: rank {rank} has a newer file"));
            }
        }
        let mut job = Self { size, ranks, problems };
        job.mark_outdated_calls();
        Ok(job)
    }

    /// Marks the unfinished calls that must have ended after their file was written.
    ///
    /// A collective that has succeeded on any rank was entered by all members of its group. So
    /// every member had finished its earlier calls, even if the member's own file shows them
    /// running.
    fn mark_outdated_calls(&mut self) {
        let latest = self.latest_successes();
        // For each rank that has a trace, the latest success of each group that it is in.
        let mut latest_of_rank = BTreeMap::<usize, Vec<&Call>>::new();
        for done in latest.values() {
            for rank in done.members.iter().filter(|rank| self.ranks.contains_key(rank)) {
                latest_of_rank.entry(*rank).or_default().push(done);
            }
        }
        for (rank, trace) in &mut self.ranks {
            let successes = latest_of_rank.get(rank).map(Vec::as_slice).unwrap_or_default();
            let went_on = has_gone_on(trace, successes);
            for call in trace.calls.iter_mut().filter(|call| call.end_ns.is_none()) {
                let latest_success = latest.get(&call.group).and_then(|done| done.seq);
                let has_succeeded_elsewhere = match (call.seq, latest_success) {
                    (Some(own), Some(latest)) => own <= latest,
                    _ => false,
                };
                call.outdated = went_on || has_succeeded_elsewhere;
            }
        }
    }

    /// For each group, the latest collective that has succeeded on any rank.
    fn latest_successes(&self) -> BTreeMap<String, Call> {
        let mut latest = BTreeMap::<String, Call>::new();
        for call in self.ranks.values().flat_map(|trace| &trace.calls) {
            let is_later = latest.get(&call.group).is_none_or(|known| known.seq < call.seq);
            if call.seq.is_some() && call.succeeded() && is_later {
                latest.insert(call.group.clone(), call.clone());
            }
        }
        latest
    }

    /// Whether every rank has a whole trace that it wrote at exit, with no call still running.
    pub fn is_complete(&self) -> bool {
        let is_final = |trace: &&RankTrace| {
            trace.whole
                && trace.header.reason == "exit"
                && trace.calls.iter().all(|call| call.end_ns.is_some())
        };
        self.ranks.values().filter(is_final).count() == self.size
    }

    /// All calls, matched across ranks, in the order in which they were first entered.
    pub fn matched_calls(&self) -> Vec<Matched<'_>> {
        let mut collectives = BTreeMap::<_, Matched<'_>>::new();
        let mut all = Vec::new();
        for (&rank, trace) in &self.ranks {
            for call in &trace.calls {
                match call.seq {
                    Some(seq) => {
                        collectives.entry((&call.group, seq)).or_default().insert(rank, call);
                    }
                    None => all.push(Matched::from([(rank, call)])),
                }
            }
        }
        all.extend(collectives.into_values());
        all.sort_by_cached_key(|calls| calls.values().map(|call| call.start_ns).min());
        all
    }
}

/// Returns true if the rank must have kept running after it wrote `trace`. `successes` has the
/// latest successful collective of each of the rank's groups. If one of those ended after the trace
/// was written, and the trace does not show the rank entering it, the rank entered it later.
fn has_gone_on(trace: &RankTrace, successes: &[&Call]) -> bool {
    if !trace.header.is_stale() {
        return false;
    }
    // For each group, the number of the last collective that the trace shows the rank entering.
    let mut last_entered = BTreeMap::new();
    for call in &trace.calls {
        let highest = last_entered.entry(&call.group).or_insert(call.seq);
        *highest = call.seq.max(*highest);
    }
    successes.iter().any(|done| {
        let was_not_entered =
            last_entered.get(&done.group).is_none_or(|highest| *highest < done.seq);
        let ended_later = done.end_ns.is_some_and(|end| end > trace.header.written_ns);
        was_not_entered && ended_later
    })
}

/// Opens a regular file. Anything else is refused, since reading a pipe or a device might never
/// end.
fn open(path: &Path) -> Result<BufReader<File>> {
    ensure!(fs::metadata(path)?.is_file(), "it is not a regular file");
    Ok(BufReader::new(File::open(path)?))
}

/// Returns a note that lists the subfolders of `dir` that hold traces, newest first. Worlds from
/// `connect`, and restarts of a job, write their traces in subfolders.
fn other_worlds(dir: &Path, names: &[OsString]) -> Option<String> {
    const SHOWN: usize = 5;
    let has_traces = |path: &PathBuf| {
        let Ok(files) = fs::read_dir(path) else { return false };
        files.flatten().any(|file| file.path().extension().is_some_and(|it| it == "jsonl"))
    };
    let mut folders: Vec<_> = names.iter().map(|name| dir.join(name)).filter(has_traces).collect();
    // A folder whose time cannot be read sorts last.
    folders.sort_by_cached_key(|path| Reverse(path.metadata().and_then(|it| it.modified()).ok()));
    let mut shown: Vec<_> = folders.iter().take(SHOWN).map(|it| it.display().to_string()).collect();
    if shown.is_empty() {
        return None;
    }
    if folders.len() > SHOWN {
        shown.push(format!("and {} more", folders.len() - SHOWN));
    }
    Some(format!("other worlds have traces in {}", shown.join(", ")))
}
