//! Every subcommand and flag of `commctl`, its exit statuses, and the fields of its JSON.

use std::fs;

use serde_json::{Value, json};

use crate::command::{commctl, fails, playing, succeeds};

pub fn help() {
    for flag in ["-V", "--version"] {
        assert!(succeeds(&mut commctl(flag)).stdout.starts_with("commctl "));
    }
    for ask in ["-h", "--help", "help"] {
        succeeds(&mut commctl(ask)).says(&["run", "bench", "doctor", "trace"]);
    }
    for (name, flag) in
        [("run", "--grace"), ("bench", "--iters"), ("doctor", "--json"), ("trace", "--timeline")]
    {
        for ask in [format!("{name} -h"), format!("{name} --help"), format!("help {name}")] {
            succeeds(&mut commctl(&ask)).says(&[flag]);
        }
    }
}

pub fn run() {
    let show = "echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $GROUP_RANK $GROUP_WORLD_SIZE \
                $MASTER_ADDR ${MASTER_PORT:+port} ${COMM_JOB_ID:+id}; echo warning >&2";
    let out = succeeds(commctl("run --ranks 2 --prefix -- sh -c").arg(show));
    let mut lines: Vec<_> = out.stdout.lines().collect();
    lines.sort();
    assert_eq!(lines, ["[0] 0 0 2 2 0 1 127.0.0.1 port id", "[1] 1 1 2 2 0 1 127.0.0.1 port id"]);
    assert!(out.stderr.contains("[1] warning\n"));
    assert_eq!(succeeds(&mut commctl("run -n 2 echo -n --prefix")).stdout, "--prefix--prefix");

    let one_fails = "[ $RANK = 1 ] && exit 7; sleep $PAUSE; echo finished";
    for (grace, pause, printed) in [("100", "2.5", "finished\n"), ("0.1", "100", "")] {
        let mut job = commctl(&format!("run -n 2 --grace {grace} -- sh -c"));
        let out = fails(job.arg(one_fails).env("PAUSE", pause));
        assert_eq!((out.code, &*out.stdout), (Some(7), printed));
    }
    assert_eq!(fails(commctl("run -n 1 -- sh -c").arg("kill -9 $$")).code, Some(137));
    assert_eq!(fails(&mut commctl("run -n 1 /no/such/program")).code, Some(127));
}

pub fn bench() {
    let ops = "all_reduce,all_gather,reduce_scatter,broadcast,reduce,gather,scatter,all_to_all,p2p";
    let args = format!(
        "bench --ranks 3 --op {ops} --shape (3,5) --dtype int64 --iters 2 --device cpu --json"
    );
    let report = succeeds(&mut commctl(&args)).json();
    has(&report, json!({"backend": "local", "ranks": 3, "device": "cpu", "dtype": "i64"}));
    let results = report["results"].as_array().unwrap();
    assert_eq!(results.len(), 9);
    for (result, op) in results.iter().zip(ops.split(',')) {
        has(
            result,
            json!({"op": op, "shape": [3, 5], "bytes": 120, "iters": 2, "wrong_ranks": []}),
        );
        for rate in ["time_us", "algbw_gb_s", "busbw_gb_s"] {
            assert!(result[rate].as_f64().unwrap() > 0.0, "{result}");
        }
    }
    for (shape, bytes) in [("2x3", 24), ("2,3", 24), ("7", 28)] {
        let args = format!("bench -n 2 --op broadcast --shape {shape} --iters 1 --json");
        assert_eq!(succeeds(&mut commctl(&args)).json()["results"][0]["bytes"], bytes);
    }
    succeeds(&mut commctl("bench --op p2p --shape 4 --dtype bf16")).says(&["p2p", "bf16", " ok"]);
}

#[cfg(feature = "nccl")]
pub fn bench_on_gpus() {
    for (args, device) in [("-n 3 --device cuda", "cuda:0"), ("--device cuda:1", "cuda:1")] {
        let args = format!("bench {args} --op all_reduce --shape 9 --iters 1 --json");
        let report = succeeds(&mut commctl(&args)).json();
        has(&report, json!({"backend": "nccl", "device": device}));
        has(&report["results"][0], json!({"wrong_ranks": []}));
    }
}

pub fn doctor() {
    succeeds(&mut commctl("doctor")).says(&["local"]);
    let mut job = commctl("run -n 3");
    let report = succeeds(job.arg(commctl("").get_program()).args(["doctor", "--json"])).json();
    has(&report, json!({"backend": "local", "error": null}));
    has(&report["launcher"], json!({"name": "commctl run", "rank": 0, "size": 3, "warning": null}));
    has(&report["launcher"]["variables"], json!({"WORLD_SIZE": "3"}));
    has(&report["machines"][0], json!({"host": report["system"]["host"], "ranks": [0, 1, 2]}));
    assert!(report["version"].is_string() && report["channel"].is_string(), "{report}");
    let backends = report["backends"].as_array().unwrap();
    let backend = |name: &str| backends.iter().find(|it| it["name"] == name).unwrap();
    has(backend("local"), json!({"usable": true, "reason": null}));
    assert!(backend("nccl")["usable"] == false && backend("mpi")["reason"].is_string());
    for field in ["mpi_version", "nccl_version", "driver_version", "gpus", "vector_instructions"] {
        assert!(report["system"].get(field).is_some(), "no {field} in {report}");
    }
    assert!(report["system"]["limits"].get("open_files").is_some(), "{report}");
    assert!(
        fails(commctl("doctor --json").env("COMM_BACKEND", "nccl")).json()["error"].is_string()
    );
}

pub fn trace() {
    let dir = tempfile::tempdir().unwrap();
    fails(commctl("trace").arg(dir.path()));
    succeeds(playing(commctl("run -n 3"), "local_rank").env("COMM_TRACE_DIR", dir.path()));

    let file = fs::read_to_string(dir.path().join("rank-1.jsonl")).unwrap();
    let lines: Vec<Value> = file.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    has(
        &lines[0],
        json!({"type": "header", "format": "comm-trace", "rank": 1, "size": 3, "reason": "exit"}),
    );
    let call = lines.iter().find(|line| line["label"] == "last").unwrap();
    has(call, json!({"type": "call", "operation": "barrier"}));
    has(lines.last().unwrap(), json!({"type": "end"}));

    let timeline = dir.path().join("timeline.json");
    let report = succeeds(commctl("trace").arg(dir.path()).arg("--timeline").arg(&timeline));
    report.says(&["3 of 3 ranks", "No divergence"]);
    let timeline: Value = serde_json::from_slice(&fs::read(timeline).unwrap()).unwrap();
    let events = timeline["traceEvents"].as_array().unwrap();
    assert_eq!(events.iter().filter(|event| event["args"]["label"] == "last").count(), 3);
}

/// Asserts these fields of `object`. A later release may add others.
#[track_caller]
fn has(object: &Value, fields: Value) {
    for (name, value) in fields.as_object().unwrap() {
        assert_eq!(object.get(name), Some(value), "{name} of {object}");
    }
}
