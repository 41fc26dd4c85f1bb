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
use crate::process::host_name;

/// The rank that writes a trace.
pub(crate) struct Writer {
    /// A random number that all ranks of the job share. It tells this job's traces from those of an
    /// earlier job.
    pub job: u64,
    pub rank: usize,
    pub size: usize,
}

/// Writes `text` as the trace of `rank` in `dir`.
pub(crate) fn write(dir: &Path, rank: usize, text: &str) -> std::io::Result<()> {
    std::fs::create_dir_all(dir)?;
    // The text goes to a draft that is then renamed, so that a kill in the middle leaves any
    // earlier trace whole.
    let draft = dir.join(format!(".rank-{rank}.{}", std::process::id()));
    let trace = dir.join(format!("rank-{rank}.jsonl"));
    let outcome = std::fs::write(&draft, text).and_then(|()| std::fs::rename(&draft, trace));
    if outcome.is_err() {
        // The draft may never have been created. The first error is the one to report.
        _ = std::fs::remove_file(&draft);
    }
    outcome
}

/// Returns the first line of a trace. `success` is `None` unless the rank is exiting. `error` is
/// the first error that ended one of its communicators.
pub(crate) fn header(
    writer: &Writer,
    reason: &str,
    success: Option<bool>,
    error: Option<&Error>,
) -> String {
    JsonLine::new("header")
        .text("format", Some("comm-trace"))
        .json("version", Some(1))
        .text("job", Some(format!("{:016x}", writer.job)))
        .json("rank", Some(writer.rank))
        .json("size", Some(writer.size))
        .text("host", Some(host_name()))
        .json("pid", Some(std::process::id()))
        .text("reason", Some(reason))
        .text("exit", success.map(|success| if success { "success" } else { "failure" }))
        .text("error", error)
        .json("written_ns", Some(Scale::now().unix_nanos(Tick::now())))
        .finish()
}

/// Returns the lines of a trace that follow the header.
pub(crate) fn calls(recorder: &Recorder) -> String {
    let scale = Scale::now();
    let mut text = String::new();
    let mut groups = std::collections::HashSet::new();
    for entry in recorder.entries() {
        if groups.insert(entry.group.id) {
            text += &JsonLine::new("group")
                .text("id", Some(format!("{:016x}", entry.group.id)))
                .text("backend", Some(entry.group.backend))
                .json("ranks", Some(format!("{:?}", entry.group.world_ranks)))
                .finish();
        }
        text += &call(entry, &scale);
    }
    text + &JsonLine::new("end").finish()
}

fn call(entry: &Entry, scale: &Scale) -> String {
    let error = entry.error.as_ref();
    let tag = if entry.intent.tag == 0 { None } else { Some(entry.intent.tag) };
    // A call that is still running has not recorded its volume.
    let bytes = if entry.end.is_some() { Some(entry.volume.bytes) } else { None };
    JsonLine::new("call")
        .text("group", Some(format!("{:016x}", entry.group.id)))
        .json("seq", entry.sequence)
        .text("operation", Some(entry.intent.operation.name()))
        .text("label", entry.label.as_ref())
        .text("dtype", entry.volume.elements.map(|(dtype, _)| dtype))
        .json("count", entry.volume.elements.map(|(_, count)| count))
        .json("bytes", bytes)
        .text("op", entry.intent.op)
        .json("root", entry.intent.root)
        .json("src", entry.intent.src)
        .json("dst", entry.intent.dst)
        .json("tag", tag)
        .flag("started", entry.intent.is_started)
        .flag("cancelled", entry.is_cancelled)
        .json("start_ns", Some(scale.unix_nanos(entry.start)))
        .json("end_ns", entry.end.map(|end| scale.unix_nanos(end)))
        .text("error_kind", error.map(|error| format!("{:?}", error.kind())))
        .text("error", error)
        .json("error_ranks", error.map(|error| format!("{:?}", error.ranks())))
        .finish()
}

/// One JSON object. Fields with no value are left out.
struct JsonLine(String);

impl JsonLine {
    fn new(kind: &str) -> Self {
        Self(format!("{{\"type\":\"{kind}\""))
    }

    /// Adds a field whose value is already valid JSON, such as a number or a list.
    fn json(mut self, key: &str, value: Option<impl Display>) -> Self {
        if let Some(value) = value {
            // Writing to a `String` cannot fail.
            _ = write!(self.0, ",\"{key}\":{value}");
        }
        self
    }

    /// Adds a field whose value is `true`, if `is_set`.
    fn flag(self, key: &str, is_set: bool) -> Self {
        if is_set { self.json(key, Some(true)) } else { self }
    }

    /// Adds a field whose value is a string.
    fn text(self, key: &str, value: Option<impl Display>) -> Self {
        self.json(key, value.map(|value| quoted(&value.to_string())))
    }

    fn finish(self) -> String {
        self.0 + "}\n"
    }
}

/// Returns `text` as a JSON string.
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
