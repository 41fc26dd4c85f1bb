//! The example as its users run it, on a small random model. `scripts/generate-check` compares it with
//! `transformers`.

#[path = "../../pretrained/tiny.rs"]
mod tiny;

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::{Command, Output};
use std::sync::mpsc::{Receiver, channel};
use std::{env, fs, thread};

use candle_core::{Device, Tensor, safetensors};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::tiny::{model, write_json};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// Serves `folder` as the Hub's `owner/model`, and reports each path that is asked for.
fn hub(folder: &Path) -> (String, Receiver<String>) {
    let (listener, folder) = (TcpListener::bind("127.0.0.1:0").unwrap(), folder.to_owned());
    let (url, (asked, requests)) =
        (format!("http://{}", listener.local_addr().unwrap()), channel());
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let path = head[0].split(' ').nth(1).unwrap();
            let body = if path == "/api/models/owner/model/revision/main" {
                Some(json!({"sha": COMMIT}).to_string().into_bytes())
            } else {
                let file = path.strip_prefix(&format!("/owner/model/resolve/{COMMIT}/"));
                file.and_then(|file| fs::read(folder.join(file)).ok())
            };
            let (status, body) = body.map_or((404, Vec::new()), |body| (200, body));
            _ = asked.send(path.to_owned());
            let head = format!("HTTP/1.1 {status} -\r\nContent-Length: {}\r\n\r\n", body.len());
            _ = stream.write_all(&[head.as_bytes(), &body].concat());
        }
    });
    (url, requests)
}

fn generate(ranks: usize, model: impl AsRef<Path>, hub: &str, cache: &TempDir) -> Output {
    Command::new("timeout")
        .arg("120")
        .arg(env::var_os("COMMCTL").unwrap_or("commctl".into()))
        .args(["run", "-n", &ranks.to_string(), "--", env!("CARGO_BIN_EXE_generate")])
        .args(["--prompt", "c o m m", "--tokens", "12", "--model"])
        .arg(model.as_ref())
        .envs([("HF_ENDPOINT", hub), ("NO_PROXY", "127.0.0.1")])
        .env("HF_HOME", cache.path())
        .env_remove("HF_HUB_CACHE")
        .env_remove("HF_TOKEN")
        .output()
        .unwrap()
}

#[track_caller]
fn text(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn any_ranks_give_one_text_and_files_are_downloaded_once() {
    let (model, cache) = (model(json!({})), tempfile::tempdir().unwrap());
    let (url, requests) = hub(model.path());
    let alone = text(generate(1, &model, &url, &cache));
    let mut words: Vec<_> = alone.split_whitespace().collect();
    assert_eq!(words.len(), 12);
    words.dedup();
    assert!(words.len() > 6, "{alone} is too dull to show a fault");

    for ranks in [3, 4] {
        assert_eq!(text(generate(ranks, "owner/model", &url, &cache)), alone);
    }
    // The commit, three files, and the five optional ones that it lacks.
    assert_eq!(requests.try_iter().count(), 9);
    let snapshot = cache.path().join("hub/models--owner--model/snapshots").join(COMMIT);
    assert!(snapshot.join("model.safetensors").exists());
}

/// The text of a model in a folder, which needs no Hub.
#[track_caller]
fn text_of(model: &TempDir) -> String {
    text(generate(2, model, "no-hub:", model))
}

fn with_file(file: &str, json: Value) -> TempDir {
    let folder = model(json!({}));
    write_json(&folder, file, json);
    folder
}

/// Each of `changes` gives a tensor the value of another, or removes it.
fn with_tensors(config: Value, changes: &[(&str, Option<&str>)]) -> TempDir {
    let folder = model(config);
    let path = folder.path().join("model.safetensors");
    let before = safetensors::load(&path, &Device::Cpu).unwrap();
    let mut after: std::collections::HashMap<String, Tensor> = before.clone();
    for &(name, source) in changes {
        match source {
            Some(source) => after.insert(name.to_owned(), before[source].clone()),
            None => after.remove(name),
        };
    }
    safetensors::save(&after, path).unwrap();
    folder
}

#[test]
fn fields_are_read_as_transformers_reads_them() {
    let plain = text_of(&model(json!({})));
    let linear = json!({"rope_type": "linear", "factor": 8.0});
    let scaled = text_of(&model(json!({"rope_parameters": linear})));
    assert_ne!(scaled, plain);
    for other in [Value::Null, json!({"rope_type": "default"})] {
        assert_eq!(
            text_of(&model(json!({"rope_scaling": linear, "rope_parameters": other}))),
            scaled
        );
    }

    // transformers 5.27 gives these two texts.
    assert_eq!(plain, " x c c c x c c x c c x c\n");
    let penalty = json!({"repetition_penalty": 3.0, "do_sample": true, "num_beams": 1});
    assert_eq!(
        text_of(&with_file("generation_config.json", penalty)),
        " x r b q t s a c i v f l\n"
    );
}

#[test]
fn tensors_are_chosen_as_transformers_chooses_them() {
    const HEAD: &str = "lm_head.weight";
    const EMBEDDING: &str = "model.embed_tokens.weight";
    let plain = text_of(&model(json!({})));
    let tied = || json!({"tie_word_embeddings": true});
    assert_eq!(text_of(&model(tied())), plain);
    for (stored, absent) in [(HEAD, EMBEDDING), (EMBEDDING, HEAD)] {
        let copied = text_of(&with_tensors(json!({}), &[(absent, Some(stored))]));
        assert_eq!(text_of(&with_tensors(tied(), &[(absent, None)])), copied);
    }

    let bias = [("model.layers.0.self_attn.q_proj.bias", Some("model.norm.weight"))];
    assert_eq!(text_of(&with_tensors(json!({}), &bias)), plain);
    assert_ne!(text_of(&with_tensors(json!({"attention_bias": true}), &bias)), plain);

    let old_index = json!({"weight_map": {HEAD: "gone.safetensors"}});
    assert_eq!(text_of(&with_file("model.safetensors.index.json", old_index)), plain);
}

#[test]
fn the_tokenizers_other_files_and_its_spaces_count() {
    // With a token for "o m", the prompt has three tokens, so a limit of 15 is enough.
    let short = model(json!({"max_position_embeddings": 15}));
    let vocab: serde_json::Map<_, _> =
        ('a'..='y').zip(0..).map(|(c, id)| (c.into(), json!(id))).collect();
    let words = json!({"type": "WordLevel", "vocab": vocab, "unk_token": "y"});
    write_json(
        &short,
        "tokenizer.json",
        json!({"pre_tokenizer": {"type": "Whitespace"}, "model": words}),
    );
    assert!(!generate(1, &short, "no-hub:", &short).status.success());
    let added = json!({"added_tokens_decoder": {"25": {"content": "o m", "special": true}}});
    write_json(&short, "tokenizer_config.json", added);
    assert!(!text_of(&short).trim().is_empty());

    let vocab: serde_json::Map<_, _> =
        ('a'..='z').zip(0..).map(|(c, id)| (format!("▁{c}"), json!(id))).collect();
    let spaces = json!({"type": "Metaspace", "replacement": "▁"});
    let pieces = json!({"type": "WordLevel", "vocab": vocab, "unk_token": "▁z"});
    let tokenizer = json!({"pre_tokenizer": spaces, "decoder": spaces, "model": pieces});
    assert_eq!(text_of(&with_file("tokenizer.json", tokenizer)), " x c c c x c c x c c x c\n");
}

#[test]
fn what_cannot_run_is_one_clear_error() {
    let (cache, truncated) = (tempfile::tempdir().unwrap(), model(json!({})));
    let weights = truncated.path().join("model.safetensors");
    fs::write(&weights, &fs::read(&weights).unwrap()[..4000]).unwrap();
    let (url, _) = hub(cache.path());
    let check = |ranks, model: &Path, expected: &str| {
        let output = generate(ranks, model, &url, &cache);
        let errors = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(1), "{errors}");
        assert_eq!(errors.matches(expected).count(), 1, "{errors}");
    };
    check(2, "owner/other".as_ref(), "the model owner/other is not on the Hub");
    check(2, "/no/such/folder".as_ref(), "is neither a folder nor a Hugging Face name");
    check(2, cache.path(), "has no config.json");
    check(2, truncated.path(), "it has 4000 bytes, but its header describes");
    for (file, json, expected) in [
        ("generation_config.json", json!({"num_beams": 4}), "num_beams: 4 is not supported"),
        ("adapter_config.json", json!({}), "adapter_config.json is not supported"),
        ("tokenizer_config.json", json!({"tokenizer_class": "T5Tokenizer"}), "tokenizer_class"),
    ] {
        check(2, with_file(file, json).path(), expected);
    }
    for (ranks, changes, expected) in [
        (7, json!({}), "6 attention heads can use at most 6 ranks, but there are 7"),
        (2, json!({"model_type": "gpt2"}), "models of type \"gpt2\" are not supported"),
        (2, json!({"rope_scaling": {"type": "yarn"}}), "\"yarn\" are not supported"),
        (2, json!({"sliding_window": 8}), "4 tokens and 12 more exceed this model's 8"),
        (2, json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor: 0.5 is not"),
        (2, json!({"suppress_tokens": [3]}), "suppress_tokens: [3] is not supported"),
        (1, json!({"intermediate_size": 12}), "do not cover 0..13"),
    ] {
        check(ranks, model(changes).path(), expected);
    }
}
