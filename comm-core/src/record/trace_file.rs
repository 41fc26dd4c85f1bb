//! Writes a flight recorder as `rank-N.jsonl`, in format 1, which `docs/debugging.md` describes.
//!
//! Each line is one JSON object, so a file that is cut off is still readable up to the cut: a
//! `header`, each `group` before its first `call`, and an `end`. Users keep these files: add fields
//! freely, but change the meaning of one only with a new `version`.

use std::fmt::{Display, Write};
use std::path::Path;

use super::clock::{Scale, Tick};
use super::recorder::{Entry, Recorder};
use crate::base::Error;

/// The rank that writes a trace.
pub(crate) struct Writer {
    /// Random, and the same on every rank. It tells this job's traces from an earlier one's.
    pub job: u64,
    pub rank: usize,
    pub size: usize,
}

pub(crate) fn write(dir: &Path, rank: usize, text: &str) -> std::io::Result<()> {
    std::fs::create_dir_all(dir)?;
    // Renamed into place, so that being killed now does not lose an earlier trace.
    let draft = dir.join(format!(".rank-{rank}.{}", std::process::id()));
    std::fs::write(&draft, text)
        .and_then(|()| std::fs::rename(&draft, dir.join(format!("rank-{rank}.jsonl"))))
        .inspect_err(|_| _ = std::fs::remove_file(&draft))
}

/// `success` is known at an exit, and `error` is the first that ended a communicator.
pub(crate) fn header(
    writer: &Writer,
    reason: &str,
    success: Option<bool>,
    error: Option<&Error>,
) -> String {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    JsonLine::new("header")
        .text("format", Some("comm-trace"))
        .number("version", Some(1))
        .text("job", Some(format!("{:016x}", writer.job)))
        .number("rank", Some(writer.rank))
        .number("size", Some(writer.size))
        .text("host", Some(host.trim()))
        .number("pid", Some(std::process::id()))
        .text("reason", Some(reason))
        .text("exit", success.map(|success| if success { "success" } else { "failure" }))
        .text("error", error)
        .number("written_ns", Some(Scale::now().unix_nanos(Tick::now())))
        .finish()
}

/// All that follows the header.
pub(crate) fn calls(recorder: &Recorder) -> String {
    let (mut text, scale) = (String::new(), Scale::now());
    let mut groups = std::collections::HashSet::new();
    for entry in recorder.entries() {
        if groups.insert(entry.group.id) {
            text += &JsonLine::new("group")
                .text("id", Some(format!("{:016x}", entry.group.id)))
                .text("backend", Some(entry.group.backend))
                .number("ranks", Some(format!("{:?}", entry.group.world_ranks)))
                .finish();
        }
        text += &call(entry, &scale);
    }
    text + &JsonLine::new("end").finish()
}

fn call(entry: &Entry, scale: &Scale) -> String {
    let error = entry.error.as_ref();
    JsonLine::new("call")
        .text("group", Some(format!("{:016x}", entry.group.id)))
        .number("seq", entry.sequence)
        .text("operation", Some(entry.intent.operation.name()))
        .text("label", entry.label.as_ref())
        .text("dtype", entry.volume.elements.map(|(dtype, _)| dtype))
        .number("count", entry.volume.elements.map(|(_, count)| count))
        .number("bytes", entry.end.map(|_| entry.volume.bytes))
        .text("op", entry.intent.op)
        .number("root", entry.intent.root)
        .number("src", entry.intent.src)
        .number("dst", entry.intent.dst)
        .number("tag", Some(entry.intent.tag).filter(|&tag| tag != 0))
        .number("started", entry.intent.is_started.then_some(true))
        .number("cancelled", entry.is_cancelled.then_some(true))
        .number("start_ns", Some(scale.unix_nanos(entry.start)))
        .number("end_ns", entry.end.map(|end| scale.unix_nanos(end)))
        .text("error_kind", error.map(|error| format!("{:?}", error.kind())))
        .text("error", error)
        .number("error_ranks", error.map(|error| format!("{:?}", error.ranks())))
        .finish()
}

/// One JSON object. Fields with no value are left out.
struct JsonLine(String);

impl JsonLine {
    fn new(kind: &str) -> Self {
        Self(format!("{{\"type\":\"{kind}\""))
    }

    /// A number, or a list of them.
    fn number(mut self, key: &str, value: Option<impl Display>) -> Self {
        if let Some(value) = value {
            _ = write!(self.0, ",\"{key}\":{value}");
        }
        self
    }

    fn text(self, key: &str, value: Option<impl Display>) -> Self {
        self.number(key, value.map(|value| quoted(&value.to_string())))
    }

    fn finish(self) -> String {
        self.0 + "}\n"
    }
}

fn quoted(text: &str) -> String {
    let mut json = String::from('"');
    for character in text.chars() {
        match character {
            '"' | '\\' => json.extend(['\\', character]),
            _ if character.is_control() => _ = write!(json, "\\u{:04x}", character as u32),
            _ => json.push(character),
        }
    }
    json + "\""
}

#[cfg(test)]
mod tests {
    #[test]
    fn labels_stay_text() {
        assert_eq!(super::quoted("a\"\\\n\x1b[é"), r#""a\"\\\u000a\u001b[é""#);
    }
}
