//! Writes a flight recorder as `rank-N.jsonl`, in format 1, which `docs/debugging.md` describes.
//!
//! Each line is one JSON object, so a file that is cut off is still readable up to the cut: a
//! `header`, each `group` before its first `call`, and an `end`. Users keep these files: add fields
//! freely, but change the meaning of one only with a new `version`.

use std::fmt::{Display, Write};
use std::path::Path;

use super::clock::{Scale, Tick};
use super::recorder::Entry;
use crate::communicator::Member;

pub(crate) fn write(dir: &Path, member: &Member, reason: &str) -> std::io::Result<()> {
    let text = render(member, reason);
    std::fs::create_dir_all(dir)?;
    // Renamed into place, so that being killed now does not lose an earlier trace.
    let draft = dir.join(format!(".rank-{}.{}", member.rank, std::process::id()));
    std::fs::write(&draft, text)
        .and_then(|()| std::fs::rename(&draft, dir.join(format!("rank-{}.jsonl", member.rank))))
        .inspect_err(|_| _ = std::fs::remove_file(&draft))
}

fn render(member: &Member, reason: &str) -> String {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    let recorder = member.recorder.lock();
    let scale = Scale::now();
    let mut text = Line::new("header")
        .text("format", Some("comm-trace"))
        .number("version", Some(1))
        .text("job", Some(format!("{:016x}", member.job)))
        .number("rank", Some(member.rank))
        .number("size", Some(member.size))
        .text("host", Some(host.trim()))
        .number("pid", Some(std::process::id()))
        .text("reason", Some(reason))
        .number("written_ns", Some(scale.unix_nanos(Tick::now())))
        .finish();
    let mut groups = std::collections::HashSet::new();
    for entry in recorder.entries() {
        if groups.insert(entry.group.id) {
            text += &Line::new("group")
                .text("id", Some(format!("{:016x}", entry.group.id)))
                .text("backend", Some(entry.group.backend))
                .number("ranks", Some(format!("{:?}", entry.group.world_ranks)))
                .finish();
        }
        text += &call(entry, &scale);
    }
    text + &Line::new("end").finish()
}

fn call(entry: &Entry, scale: &Scale) -> String {
    let error = entry.error.as_ref();
    Line::new("call")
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
        .number("start_ns", Some(scale.unix_nanos(entry.start)))
        .number("end_ns", entry.end.map(|end| scale.unix_nanos(end)))
        .text("error_kind", error.map(|error| format!("{:?}", error.kind())))
        .text("error", error)
        .number("error_ranks", error.map(|error| format!("{:?}", error.ranks())))
        .finish()
}

/// One JSON object. Fields with no value are left out.
struct Line(String);

impl Line {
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
