//! Reads one rank's trace file, in the format that `docs/debugging.md` describes.
//!
//! Users keep these files, so every version that was ever released must stay readable here.

use std::collections::BTreeMap;
use std::io::{BufRead, Read};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

const FORMAT: &str = "comm-trace";
const NEWEST_VERSION: u64 = 1;
/// A damaged header must not make us list billions of ranks.
const MAX_RANKS: usize = 1 << 20;
/// The longest line of the largest job lists its 131,072 ranks, in under 1 MiB.
const MAX_LINE_BYTES: usize = 8 << 20;

#[derive(Deserialize)]
pub struct Header {
    pub job: Option<String>,
    pub rank: usize,
    pub size: usize,
    pub host: String,
    pub reason: String,
    pub written_ns: u64,
    /// `success` or `failure`. Files from release 0.1.0 have neither this field nor `error`.
    pub exit: Option<String>,
    /// The first error that ended any of the rank's communicators.
    pub error: Option<String>,
}

impl Header {
    /// Returns true if the rank may have kept running after it wrote this file. Only a file that
    /// was written at exit, or as a signal ended the rank, is known to be final.
    pub fn is_stale(&self) -> bool {
        !matches!(self.reason.as_str(), "exit" | "interrupt")
    }
}

/// One recorded call. Its ranks are numbered within its group.
#[derive(Clone, Deserialize)]
pub struct Call {
    pub group: String,
    /// The group's ranks in the world.
    #[serde(skip)]
    pub members: Arc<[usize]>,
    /// A collective's number among those of its group. A send or a receive has none.
    pub seq: Option<u64>,
    pub operation: String,
    pub label: Option<String>,
    pub dtype: Option<String>,
    pub count: Option<u64>,
    pub bytes: Option<u64>,
    pub op: Option<String>,
    pub root: Option<usize>,
    pub src: Option<usize>,
    pub dst: Option<usize>,
    pub tag: Option<u32>,
    /// True for a nonblocking (`start_*`) send or receive. The rank is not necessarily waiting in
    /// such a call.
    #[serde(default)]
    pub started: bool,
    pub start_ns: u64,
    pub end_ns: Option<u64>,
    pub error_kind: Option<String>,
    pub error: Option<String>,
    #[serde(default)]
    pub error_ranks: Vec<usize>,
    /// True if the call was running when its file was written, but other files show that it has
    /// ended since.
    #[serde(skip)]
    pub outdated: bool,
}

impl Call {
    pub fn succeeded(&self) -> bool {
        self.end_ns.is_some() && self.error_kind.is_none()
    }

    pub fn failed_with(&self, kind: &str) -> bool {
        self.error_kind.as_deref() == Some(kind)
    }

    /// Returns true if the call waited for ranks that never came.
    pub fn is_stuck(&self) -> bool {
        (self.end_ns.is_none() && !self.outdated)
            || self.failed_with("Timeout")
            || self.failed_with("PeerLost")
    }

    /// The world's number for a rank of this call's group.
    pub fn in_world(&self, rank: usize) -> Option<usize> {
        self.members.get(rank).copied()
    }

    /// The operation, with its label and tag.
    pub fn name(&self) -> String {
        let mut name = self.operation.clone();
        if let Some(label) = &self.label {
            name += &format!(" {label:?}");
        }
        if let Some(tag) = self.tag {
            name += &format!(" with tag {tag}");
        }
        name
    }
}

#[derive(Deserialize)]
struct Group {
    id: String,
    ranks: Vec<usize>,
}

enum Record {
    Header,
    Group(Group),
    Call(Box<Call>),
    End,
    /// A kind of line that a later release has added.
    Unknown,
}

impl Record {
    /// Parses a line twice: once for its type, and again for its fields. With a tagged enum, serde
    /// would first copy every value in the line, which can take 32 times as much memory as the line
    /// itself.
    fn parse(line: &[u8]) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Tag {
            r#type: String,
        }
        Ok(match serde_json::from_slice::<Tag>(line)?.r#type.as_str() {
            "header" => Self::Header,
            "group" => Self::Group(serde_json::from_slice(line)?),
            "call" => Self::Call(serde_json::from_slice(line)?),
            "end" => Self::End,
            _ => Self::Unknown,
        })
    }
}

/// The lines of a file that are not blank.
struct Lines<R> {
    file: R,
    /// The number of the line that was read last, counting from 1.
    number: usize,
}

impl<R: BufRead> Lines<R> {
    /// Returns the next line that is not blank. A line over the limit is an error, and the rest of
    /// it is not read.
    fn next(&mut self) -> Result<Option<Vec<u8>>> {
        loop {
            self.number += 1;
            let mut line = Vec::new();
            if (&mut self.file).take(MAX_LINE_BYTES as u64 + 1).read_until(b'\n', &mut line)? == 0 {
                return Ok(None);
            }
            if line.len() > MAX_LINE_BYTES {
                let limit = MAX_LINE_BYTES >> 20;
                bail!("line {} is longer than the limit of {limit} MiB", self.number);
            }
            if !line.trim_ascii().is_empty() {
                return Ok(Some(line));
            }
        }
    }
}

/// The lines that could not be used.
#[derive(Default)]
struct Skipped {
    count: usize,
    /// The number of the first skipped line, and why it was skipped.
    first: Option<(usize, String)>,
}

impl Skipped {
    fn add(&mut self, number: usize, why: impl ToString) {
        self.count += 1;
        self.first.get_or_insert_with(|| (number, why.to_string()));
    }
}

pub struct RankTrace {
    pub header: Header,
    /// Oldest first.
    pub calls: Vec<Call>,
    /// True if the file has its end record, and no line was skipped as damaged.
    pub whole: bool,
}

/// Parses as much of a trace file as can be used, and calls `problem` with a description of each
/// unusable part. Fails only if there is no valid header.
pub fn parse(mut file: impl BufRead, mut problem: impl FnMut(String)) -> Result<RankTrace> {
    // An editor or a shell may have put a byte order mark at the start.
    match file.fill_buf()? {
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => bail!("it is UTF-16; save it as UTF-8"),
        [0xef, 0xbb, 0xbf, ..] => file.consume(3),
        _ => {}
    }
    let mut lines = Lines { file, number: 0 };
    let header = header(&lines.next()?.context("it is empty")?)?;

    let mut groups = BTreeMap::<String, Arc<[usize]>>::new();
    let mut calls = Vec::new();
    let mut skipped = Skipped::default();
    let mut unknown = 0;
    let mut ended = false;
    // `broken` holds a line that ended in the middle of its JSON, which is probably where the file
    // was cut off. Such a line counts as damaged only if another line follows it.
    let mut broken = None;
    loop {
        let line = match lines.next() {
            Ok(Some(line)) => line,
            Ok(None) => break,
            Err(error) => {
                problem(format!("{error}; the rest of the file is not used"));
                ended = false;
                break;
            }
        };
        if let Some((number, error)) = broken.take() {
            skipped.add(number, error);
        }
        let number = lines.number;
        match Record::parse(line.trim_ascii_end()) {
            Ok(Record::Group(Group { id, ranks })) => {
                if ranks.iter().all(|&rank| rank < header.size) {
                    groups.insert(id, ranks.into());
                } else {
                    skipped.add(number, "a rank is outside the job");
                }
            }
            Ok(Record::Call(mut call)) => match groups.get(&call.group) {
                Some(members) => {
                    call.members = members.clone();
                    calls.push(*call);
                }
                None => skipped.add(number, "its group is unknown"),
            },
            Ok(Record::Header) => {
                problem(format!("another trace begins at line {number}; give each its own file"));
                break;
            }
            Ok(Record::End) => ended = true,
            Ok(Record::Unknown) => unknown += 1,
            Err(error) if error.is_eof() => broken = Some((number, error)),
            Err(error) => skipped.add(number, error),
        }
    }
    if let Some((first, why)) = &skipped.first {
        problem(format!("skipped {} of its lines, first line {first}: {why}", skipped.count));
    }
    if unknown > 0 {
        problem(format!(
            "passed over {unknown} of its lines, whose type this commctl does not know"
        ));
    }
    if !ended {
        problem(format!("it is cut off; calls read before the cut: {}", calls.len()));
    }
    Ok(RankTrace { header, calls, whole: ended && skipped.count == 0 })
}

/// Parses a file's first line. The format and version are checked first, so that a file from a
/// newer release is not reported as damaged.
fn header(line: &[u8]) -> Result<Header> {
    const NOT_OURS: &str = "its first line is not a whole trace header";
    /// What every version's header has.
    #[derive(Deserialize)]
    struct Format {
        format: String,
        version: serde_json::Number,
    }
    let Format { format, version } = serde_json::from_slice(line).context(NOT_OURS)?;
    ensure!(format == FORMAT, NOT_OURS);
    ensure!(
        matches!(version.as_u64(), Some(1..=NEWEST_VERSION)),
        "it is in format {version}, and this commctl reads up to {NEWEST_VERSION}"
    );
    let header: Header = serde_json::from_slice(line).context("its header is damaged")?;
    let Header { rank, size, .. } = header;
    ensure!(rank < size && size <= MAX_RANKS, "its header claims rank {rank} of {size}");
    Ok(header)
}
