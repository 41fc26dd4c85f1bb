//! Exports a job in Chrome's trace-event format, which Perfetto opens: a process for each rank,
//! and in it a thread for each communicator.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::job::Job;

/// Returns the timeline as JSON text. All control characters are escaped, even those that JSON
/// allows, because a terminal would act on them.
pub fn json(job: &Job) -> String {
    let mut text = String::new();
    for character in events(job).to_string().chars() {
        if character.is_control() {
            text += &format!("\\u{:04x}", u32::from(character));
        } else {
            text.push(character);
        }
    }
    text
}

/// The timeline's events. In this format, the phase `ph` is `M` for an event that names a process
/// or a thread, and `X` for a span of time.
fn events(job: &Job) -> Value {
    let starts = job.ranks.values().flat_map(|trace| &trace.calls).map(|call| call.start_ns);
    // Times count from the first call, because times since 1970 would lose their nanoseconds in a
    // double.
    let origin = starts.min().unwrap_or(0);
    let micros = |nanos: u64| nanos as f64 / 1e3;
    let mut events = Vec::new();
    // Perfetto needs ids that are not 0, and thread ids that differ from all other thread and
    // process ids. So processes get the ids 1 to `job.size`, and threads get the ids above those.
    let mut next_tid = job.size;
    for (rank, trace) in &job.ranks {
        let pid = rank + 1;
        let name = format!("rank {rank} on {}", trace.header.host);
        events.push(json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}));
        let mut threads = BTreeMap::new();
        for call in &trace.calls {
            let tid = *threads.entry(&call.group).or_insert_with(|| {
                next_tid += 1;
                let args = json!({"name": format!("group {}", call.group)});
                events.push(json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": next_tid, "args": args}));
                next_tid
            });
            let mut args = json!({
                "seq": call.seq, "label": call.label, "dtype": call.dtype, "count": call.count,
                "bytes": call.bytes, "op": call.op, "root": call.root, "src": call.src, "dst": call.dst,
                "error": call.error, "unfinished": call.end_ns.is_none().then_some(true),
            });
            if let Value::Object(args) = &mut args {
                args.retain(|_, value| !value.is_null());
            }
            let end = call.end_ns.unwrap_or(trace.header.written_ns);
            events.push(json!({
                "ph": "X", "name": call.name(), "cat": call.operation, "pid": pid, "tid": tid,
                "ts": micros(call.start_ns - origin), "dur": micros(end.saturating_sub(call.start_ns)),
                "args": args,
            }));
        }
    }
    json!({"displayTimeUnit": "ns", "traceEvents": events})
}
