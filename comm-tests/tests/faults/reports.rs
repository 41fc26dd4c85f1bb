//! What a job says about itself: warnings, what its ranks are doing, and traces.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use comm_api::ErrorKind::{Mismatch, PeerLost, Timeout};
use comm_api::prelude::*;
use comm_api::{Config, Result};
use comm_tests::harness::path::Path;
use serde_json::Value;

use crate::props::{SETTLE, subscribe};
use crate::scenario::{DEADLINE, Rank, Scenario, Stage, expect};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("a_trace_that_cannot_be_written_is_a_warning", 2, log_and_leave)
        .on(Path::PROCESSES)
        .prepared(subscribe)
        .judged(|stage| {
            let outcome = stage.job().env("COMM_TRACE_DIR", "/dev/null/traces").run();
            outcome.assert_success().assert_prints("rank 1 cannot write its trace");
            assert!(!outcome.stderr.contains("panicked"), "{outcome}");
        }),
    Scenario::new("a_trace_that_blocks_does_not_hold_up_a_failure", 1, |rank| {
        let draft = rank.marks.0.join(format!(".rank-0.{}", std::process::id()));
        rustix::fs::mkfifoat(rustix::fs::CWD, draft, rustix::fs::Mode::RWXU).unwrap();
        std::process::exit(7)
    })
    .on(&[Path::Local])
    .judged(|stage| {
        let outcome = stage.job().env("COMM_TRACE_DIR", &stage.marks.0).run();
        outcome.assert_failure().assert_prints("exited with status 7");
    }),
    Scenario::new("a_subscriber_for_errors_hides_no_warning", 2, come_once_warned_of)
        .on(&[Path::Local])
        .prepared(|_, _| {
            tracing_subscriber::fmt().with_max_level(tracing::Level::ERROR).init();
            Config::new()
        })
        .judged(|stage| {
            let warning = "barrier \"late\" has waited";
            assert!(stage.run_past_warning("0.1", warning).stderr.contains(warning));
        }),
    Scenario::new("an_expected_wait_is_silent", 2, |rank| {
        be_late(rank, &rank.with_warn_after(None).duplicate()?)
    })
    .judged(|stage| assert!(!warnings(stage).contains("\"late\""))),
    Scenario::new("a_call_that_has_failed_is_not_current", 3, blame_after_a_failed_call),
    Scenario::new("a_started_call_s_deadline_begins_with_its_turn", 2, start_behind_no_deadline),
    Scenario::new("a_trace_keeps_a_failed_and_a_running_call", 2, bury_calls)
        .on(&[Path::Local])
        .judged(|stage| {
            stage.job().env("COMM_TRACE_DIR", &stage.marks.0).run().assert_success();
            let lines = trace(&stage.marks.0);
            let call = |label: &str| lines.iter().find(|line| line["label"] == label).expect(label);
            assert_eq!(call("running")["error_kind"], "Timeout");
            assert_eq!(call("refused")["error_kind"], "Mismatch");
            assert!(lines[0]["error"].as_str().unwrap().contains("timed out"), "{}", lines[0]);
            assert_eq!(lines.iter().filter(|line| line["type"] == "call").count(), 256 + 2);
        }),
    Scenario::new("a_relative_trace_folder_stays_put", 1, |rank| {
        fs::create_dir("elsewhere").and_then(|()| std::env::set_current_dir("elsewhere")).unwrap();
        rank.send(&[0u8], 9)
    })
    .on(&[Path::Local])
    .prepared(|marks, _| {
        std::env::set_current_dir(&marks.0).unwrap();
        Config::new()
    })
    .judged(|stage| {
        stage.job().env("COMM_TRACE_DIR", "traces").run().assert_failure();
        assert_eq!(trace(&stage.marks.0.join("traces"))[0]["exit"], "failure");
    }),
];

fn trace(folder: &std::path::Path) -> Vec<Value> {
    let text = fs::read_to_string(folder.join("rank-0.jsonl")).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn warnings(stage: &Stage) -> String {
    stage.job().env("COMM_WARN_AFTER", "0.1").run().assert_success().stderr.clone()
}

/// At exit the main thread's thread-locals are gone, and a subscriber that has used them panics.
fn log_and_leave(rank: &Rank) -> Result<()> {
    tracing::info!("a line");
    if rank.rank() == 0 {
        expect(rank.with_timeout(None).barrier(), PeerLost, &[1], &["it has exited"]);
    }
    Ok(())
}

fn come_once_warned_of(rank: &Rank) -> Result<()> {
    if rank.rank() == 1 {
        rank.marks.wait("warned");
    }
    rank.labeled("late").barrier()
}

fn be_late(rank: &Rank, comm: &AnyCommunicator) -> Result<()> {
    rank.meet("start");
    sleep(SETTLE * 5 * rank.rank() as u32);
    comm.labeled("late").barrier()
}

fn blame_after_a_failed_call(rank: &Rank) -> Result<()> {
    let side = rank.duplicate()?;
    if rank.rank() == 1 {
        expect(side.with_timeout(SETTLE).recv(&mut [0u8], 2), Timeout, &[2], &[]);
    }
    rank.meet("failed");
    if rank.rank() == 0 {
        let words =
            ["rank 1 has not arrived (it is no longer in recv from rank 2, as that call failed)"];
        expect(rank.with_timeout(DEADLINE).recv(&mut [0u8], 1), Timeout, &[1], &words);
    }
    rank.conclude(Ok(()))
}

fn start_behind_no_deadline(rank: &Rank) -> Result<()> {
    let (comm, brief) = (rank.duplicate()?, Duration::from_millis(300));
    if rank.rank() == 1 {
        sleep(brief * 3);
        comm.send(&[1u8], 0)?;
    } else {
        let (first, second) = (
            comm.with_timeout(None).start_recv([0u8], 1),
            comm.with_timeout(brief).start_recv([0u8], 1),
        );
        expect(second.wait(), Timeout, &[1], &["timed out after 0.3 s"]);
        assert_eq!(first.wait()?, [1]);
    }
    rank.conclude(Ok(()))
}

/// Hundreds of calls follow one that has failed, and one that is running and then fails.
fn bury_calls(rank: &Rank) -> Result<()> {
    let side = rank.duplicate()?;
    let outcome = rank.labeled("refused").broadcast(&mut vec![0u8; 1 + rank.rank()], 0);
    expect(outcome, Mismatch, &[1], &[]);
    let running =
        (rank.rank() == 0).then(|| side.labeled("running").with_timeout(DEADLINE).start_barrier());
    sleep(SETTLE);
    (0..400).try_for_each(|_| rank.barrier())?;
    running.into_iter().for_each(|work| drop(expect(work.wait(), Timeout, &[1], &[])));
    (0..400).try_for_each(|_| rank.barrier())
}
