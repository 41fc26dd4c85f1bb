//! The example as its users run it, on a small random model. `scripts/finetune-check` kills it at random on a real
//! one, and compares it with `transformers`.

#[path = "../../pretrained/tiny.rs"]
mod tiny;

use std::path::Path;
use std::process::{Command, Output};
use std::{env, fs};

use candle_core::{Device, safetensors};
use serde_json::json;
use tempfile::{TempDir, tempdir};

/// It has 9 examples of 5 tokens, so an epoch's last batch leaves some ranks without any.
const TEXT: &str = "t h e q u i c k b r o w n\nf o x j u m p s o v e r\nt h e l a z y d o g a n d a c a t t o o s\n";

fn finetune(ranks: usize, model: &TempDir, text: &[u8], output: &Path, steps: u64) -> Output {
    let file = model.path().join("text.txt");
    fs::write(&file, text).unwrap();
    Command::new("timeout")
        .arg("120")
        .arg(env::var_os("COMMCTL").unwrap_or("commctl".into()))
        .args(["run", "-n", &ranks.to_string(), "--", env!("CARGO_BIN_EXE_finetune")])
        .args(["--length=5", "--lr=0.01", "--steps", &steps.to_string()])
        .args(["--model".as_ref(), model.path(), "--text".as_ref(), &file])
        .args(["--output".as_ref(), output])
        .output()
        .unwrap()
}

#[track_caller]
fn losses(output: Output) -> Vec<f64> {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let lines = String::from_utf8(output.stdout).unwrap();
    lines.lines().map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect()
}

#[track_caller]
fn assert_refused(output: Output, expected: &str) {
    let errors = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{errors}");
    assert!(errors.contains(expected), "{errors}");
}

#[test]
fn a_run_that_resumes_from_2_ranks_on_3_matches_one_process() {
    let model = tiny::model(json!({}));
    let alone = tempdir().unwrap();
    let expected = losses(finetune(1, &model, TEXT.as_bytes(), alone.path(), 9));
    assert!(expected[6] + expected[7] < expected[0] + expected[1], "{expected:?}");

    let resumed = tempdir().unwrap();
    let mut found = losses(finetune(2, &model, TEXT.as_bytes(), resumed.path(), 4));
    let from_windows = format!("\u{feff}{}", TEXT.replace('\n', "\r\n"));
    found.extend(losses(finetune(3, &model, from_windows.as_bytes(), resumed.path(), 9)));
    assert_eq!(found.len(), 9);
    for (found, expected) in found.iter().zip(&expected) {
        assert!((found - expected).abs() < 1e-4, "{found}, not {expected}");
    }

    let weights = |folder: &TempDir| {
        safetensors::load(folder.path().join("model.safetensors"), &Device::Cpu).unwrap()
    };
    let found = weights(&resumed);
    assert_eq!(found.len(), 12);
    for (name, expected) in weights(&alone) {
        let difference = (&found[&name] - expected).unwrap().abs().unwrap().max_all().unwrap();
        assert!(difference.to_scalar::<f32>().unwrap() < 1e-4, "{name} differs by {difference}");
    }

    let other = TEXT.replace('q', "x");
    assert_refused(finetune(2, &model, other.as_bytes(), resumed.path(), 10), "has another text");
    // The export is a model in its own right.
    assert_eq!(
        losses(finetune(1, &resumed, TEXT.as_bytes(), tempdir().unwrap().path(), 1)).len(),
        1
    );
}

#[test]
fn bad_input_is_refused_and_nothing_is_overwritten() {
    let model = tiny::model(json!({}));
    let output = tempdir().unwrap();
    assert_refused(finetune(2, &model, TEXT.as_bytes(), model.path(), 1), "would be overwritten");
    assert_refused(finetune(2, &model, b"a b", output.path(), 1), "has 2 tokens, too few");
    assert_refused(finetune(2, &model, b"\xff\xfea\0", output.path(), 1), "is not UTF-8 text");
}

#[test]
fn the_tutorial_shows_the_examples_lines() {
    let page = include_str!("../../../docs/candle.md");
    let tutorial = page.split("\n## ").find(|section| section.starts_with("Tutorial")).unwrap();
    let blocks: Vec<_> =
        tutorial.split("```").filter_map(|it| it.strip_prefix("rust,ignore\n")).collect();
    assert_eq!(blocks.len(), 3);
    let mut lines = include_str!("../src/main.rs").lines().map(str::trim);
    for shown in blocks.concat().lines().map(str::trim) {
        assert!(lines.any(|line| line == shown), "the example has no {shown:?}");
    }
}
