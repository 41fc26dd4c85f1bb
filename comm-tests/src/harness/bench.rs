//! A full run of `commctl bench --json`, and the check of its report.

use serde_json::Value;

use crate::harness::job::{Job, Outcome};

/// Times every operation on 32 MiB.
pub fn every_operation() -> Job {
    Job::commctl("bench --shape=(1024,4096) --dtype int64 --iters=5 --json")
}

/// Asserts that all nine of [`every_operation`] passed on 4 ranks, with nccl-tests' bandwidths.
pub fn assert_full_report(outcome: &Outcome, backend: &str) {
    let report = outcome.assert_success().json();
    assert_eq!(
        (&report["backend"], &report["ranks"], &report["dtype"]),
        (&backend.into(), &4.into(), &"i64".into())
    );
    let bus_factors = [
        ("all_reduce", 1.5),
        ("all_gather", 0.75),
        ("reduce_scatter", 0.75),
        ("broadcast", 1.0),
        ("reduce", 1.0),
        ("gather", 0.75),
        ("scatter", 0.75),
        ("all_to_all", 0.75),
        ("p2p", 1.0),
    ];
    let results = report["results"].as_array().unwrap();
    assert_eq!(results.len(), bus_factors.len());
    for (result, (op, factor)) in results.iter().zip(bus_factors) {
        let number = |name: &str| result[name].as_f64().unwrap();
        assert_eq!((&result["op"], number("bytes")), (&op.into(), 33_554_432.0));
        assert_eq!(result["wrong_ranks"], Value::Array(Vec::new()));
        assert!(
            (number("algbw_gb_s") * number("time_us") * 1e3 / number("bytes") - 1.0).abs() < 1e-9
        );
        assert!((number("busbw_gb_s") / number("algbw_gb_s") - factor).abs() < 1e-9, "{op}");
    }
}
