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

/// One collective, or one rank's send or receive, with the record of each rank that has one.
pub type Matched<'a> = BTreeMap<usize, &'a Call>;

impl Job {
    pub fn read(dir: &Path) -> Result<Self> {
        let entries = fs::read_dir(dir)
            .with_context(|| format!("cannot read the directory {}", dir.display()))?;
        let mut names: Vec<_> = entries.flatten().map(|entry| entry.file_name()).collect();
        let (mut traces, mut problems) = (Vec::new(), Vec::from_iter(other_worlds(dir, &names)));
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

        // A rank that was killed wrote nothing, so its file may be left from an earlier job.
        traces.sort_by_key(|(_, trace)| Reverse(trace.header.written_ns));
        let Some((_, newest)) = traces.first() else {
            problems.push("run the job with COMM_TRACE_DIR set to this directory".into());
            let why = problems.join("; ");
            bail!("{} has no usable rank-N.jsonl: {why}", dir.display());
        };
        let (job, size) = (newest.header.job.clone(), newest.header.size);
        let mut ranks = BTreeMap::new();
        for (name, trace) in traces {
            let (name, rank) = (name.display(), trace.header.rank);
            if (&trace.header.job, trace.header.size) != (&job, size) {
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

    /// Finds the unfinished calls that must have ended after their file was written. A collective
    /// that succeeded on any rank was entered by all its members, so all got past their earlier calls.
    fn mark_outdated_calls(&mut self) {
        let mut latest = BTreeMap::new();
        let calls = self.ranks.values().flat_map(|trace| &trace.calls);
        for call in calls.filter(|call| call.seq.is_some() && call.succeeded()) {
            if latest.get(&call.group).is_none_or(|known: &Call| known.seq < call.seq) {
                latest.insert(call.group.clone(), call.clone());
            }
        }
        let mut latest_of_rank = BTreeMap::<usize, Vec<&Call>>::new();
        for done in latest.values() {
            for rank in done.members.iter().filter(|rank| self.ranks.contains_key(rank)) {
                latest_of_rank.entry(*rank).or_default().push(done);
            }
        }
        for (rank, RankTrace { header, calls, .. }) in &mut self.ranks {
            let mut entered = BTreeMap::new();
            for call in calls.iter() {
                let highest = entered.entry(&call.group).or_insert(call.seq);
                *highest = call.seq.max(*highest);
            }
            let is_later = |done: &&Call| {
                done.end_ns > Some(header.written_ns)
                    && entered.get(&done.group).is_none_or(|highest| *highest < done.seq)
            };
            let went_on = header.is_stale()
                && latest_of_rank.get(rank).is_some_and(|it| it.iter().any(is_later));
            for call in calls.iter_mut().filter(|call| call.end_ns.is_none()) {
                let reached = latest.get(&call.group).and_then(|done| done.seq);
                call.outdated = went_on || (call.seq.is_some() && reached >= call.seq);
            }
        }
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
                        _ = collectives.entry((&call.group, seq)).or_default().insert(rank, call)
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

/// Reading a pipe or a device might never end.
fn open(path: &Path) -> Result<BufReader<File>> {
    ensure!(fs::metadata(path)?.is_file(), "it is not a regular file");
    Ok(BufReader::new(File::open(path)?))
}

/// Points to the folders of `connect`'s worlds and of restarts, newest first.
fn other_worlds(dir: &Path, names: &[OsString]) -> Option<String> {
    const SHOWN: usize = 5;
    let has_traces = |path: &PathBuf| {
        let mut files = fs::read_dir(path).into_iter().flatten().flatten();
        files.any(|file| file.path().extension().is_some_and(|it| it == "jsonl"))
    };
    let mut folders: Vec<_> = names.iter().map(|name| dir.join(name)).filter(has_traces).collect();
    folders.sort_by_cached_key(|path| Reverse(path.metadata().and_then(|it| it.modified()).ok()));
    let mut shown: Vec<_> = folders.iter().take(SHOWN).map(|it| it.display().to_string()).collect();
    shown.extend((folders.len() > SHOWN).then(|| format!("and {} more", folders.len() - SHOWN)));
    (!shown.is_empty()).then(|| format!("other worlds have traces in {}", shown.join(", ")))
}
