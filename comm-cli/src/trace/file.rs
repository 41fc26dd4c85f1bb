//! Reads one rank's trace file, in the format that `docs/debugging.md` describes.
//!
//! Users keep these files, so every version that was ever released must stay readable here.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

const FORMAT: &str = "comm-trace";
const NEWEST_VERSION: u64 = 1;
/// A damaged header must not make us list billions of ranks.
const MAX_RANKS: usize = 1 << 20;

#[derive(Deserialize)]
pub struct Header {
    pub job: Option<String>,
    pub rank: usize,
    pub size: usize,
    pub host: String,
    pub reason: String,
    pub written_ns: u64,
    /// `success` or `failure`. Release 0.1.0 does not write it, nor `error`.
    pub exit: Option<String>,
    /// The first error that ended any of the rank's communicators.
    pub error: Option<String>,
}

impl Header {
    /// Whether the rank may have gone on after writing this. It rewrites its file when it exits.
    pub fn is_stale(&self) -> bool {
        self.reason != "exit"
    }
}

/// One recorded call. Its ranks are numbered within its group.
#[derive(Clone, Deserialize)]
pub struct Call {
    pub group: String,
    /// The group's ranks in the world.
    #[serde(skip)]
    pub members: Arc<[usize]>,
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
    /// Whether it is a started message, which its rank may have gone past.
    #[serde(default)]
    pub started: bool,
    pub start_ns: u64,
    pub end_ns: Option<u64>,
    pub error_kind: Option<String>,
    pub error: Option<String>,
    #[serde(default)]
    pub error_ranks: Vec<usize>,
    /// Whether it was running when its file was written, and other files show that it has ended.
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

    /// Whether it waited for others and they never came.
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
        let label = self.label.as_ref().map(|label| format!(" {label:?}"));
        let tag = self.tag.map(|tag| format!(" with tag {tag}"));
        format!("{}{}{}", self.operation, label.unwrap_or_default(), tag.unwrap_or_default())
    }
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Record {
    Header {},
    Group {
        id: String,
        ranks: Vec<usize>,
    },
    Call(Box<Call>),
    End {},
    /// A kind of line that a later release has added.
    #[serde(other)]
    Unknown,
}

pub struct RankTrace {
    pub header: Header,
    /// Oldest first.
    pub calls: Vec<Call>,
    /// Whether every line was read, so that a call which is not here was not made.
    pub whole: bool,
}

/// Uses as much of the file as it can, and tells `problem` about the rest.
pub fn parse(bytes: &[u8], mut problem: impl FnMut(String)) -> Result<RankTrace> {
    ensure!(
        !bytes.starts_with(b"\xff\xfe") && !bytes.starts_with(b"\xfe\xff"),
        "it is UTF-16; save it as UTF-8"
    );
    let lines = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes).split(|&byte| byte == b'\n');
    let mut lines = lines.zip(1..).filter(|(line, _)| !line.trim_ascii().is_empty()).peekable();
    let header = header(lines.next().context("it is empty")?.0)?;

    let mut groups = BTreeMap::<String, Arc<[usize]>>::new();
    let (mut calls, mut ended, mut unread) = (Vec::new(), false, Vec::new());
    let mut unknown = 0;
    while let Some((line, number)) = lines.next() {
        match serde_json::from_slice(line) {
            Ok(Record::Group { id, ranks }) if ranks.iter().all(|&rank| rank < header.size) => {
                groups.insert(id, ranks.into());
            }
            Ok(Record::Group { .. }) => unread.push((number, "a rank is outside the job".into())),
            Ok(Record::Call(mut call)) => match groups.get(&call.group) {
                Some(members) => {
                    call.members = members.clone();
                    calls.push(*call);
                }
                None => unread.push((number, "its group is unknown".into())),
            },
            Ok(Record::Header {}) => {
                problem(format!("another trace begins at line {number}; give each its own file"));
                break;
            }
            Ok(Record::End {}) => ended = true,
            Ok(Record::Unknown) => unknown += 1,
            Err(error) if error.is_eof() && lines.peek().is_none() => {}
            Err(error) => unread.push((number, error.to_string())),
        }
    }
    if let Some((first, why)) = unread.first() {
        problem(format!("skipped {} of its lines, first line {first}: {why}", unread.len()));
    }
    if unknown > 0 {
        problem(format!(
            "passed over {unknown} of its lines, whose type this commctl does not know"
        ));
    }
    if !ended {
        problem(format!("it is cut off; calls read before the cut: {}", calls.len()));
    }
    Ok(RankTrace { header, calls, whole: ended && unread.is_empty() })
}

fn header(line: &[u8]) -> Result<Header> {
    const NOT_OURS: &str = "its first line is not a whole trace header";
    let fields: serde_json::Value = serde_json::from_slice(line).context(NOT_OURS)?;
    ensure!(fields["format"] == FORMAT, NOT_OURS);
    let version = &fields["version"];
    ensure!(
        matches!(version.as_u64(), Some(1..=NEWEST_VERSION)),
        "it is in format {version}, and this commctl reads up to {NEWEST_VERSION}"
    );
    let header = Header::deserialize(fields).context("its header is damaged")?;
    let Header { rank, size, .. } = header;
    ensure!(rank < size && size <= MAX_RANKS, "its header claims rank {rank} of {size}");
    Ok(header)
}
