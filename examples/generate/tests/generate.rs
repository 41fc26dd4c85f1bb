//! The example as its users run it, on a small random model. `scripts/generate-check` compares it with
//! `transformers`.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::{Command, Output};
use std::sync::mpsc::{Receiver, channel};
use std::{env, fs, thread};

use candle_core::{DType, Device, Tensor};
use serde_json::{Value, json};
use tempfile::TempDir;

/// Has 6 heads of size 4 and 2 key-value heads, so that on 3 ranks the middle one holds both.
fn model(changes: Value) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let write = |name, json: Value| fs::write(folder.path().join(name), json.to_string()).unwrap();
    let mut config = json!({
        "model_type": "llama", "hidden_act": "silu", "hidden_size": 24, "intermediate_size": 13,
        "num_hidden_layers": 1, "num_attention_heads": 6, "num_key_value_heads": 2,
        "rms_norm_eps": 1e-5, "max_position_embeddings": 64,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    write("config.json", config);
    let vocab: HashMap<_, _> = ('a'..='z').zip(0..).collect();
    let words = json!({"type": "WordLevel", "vocab": vocab, "unk_token": "z"});
    write("tokenizer.json", json!({"pre_tokenizer": {"type": "Whitespace"}, "model": words}));

    let shapes: [(&str, &[usize]); 12] = [
        ("model.embed_tokens", &[26, 24]),
        ("lm_head", &[26, 24]),
        ("model.norm", &[24]),
        ("model.layers.0.input_layernorm", &[24]),
        ("model.layers.0.post_attention_layernorm", &[24]),
        ("model.layers.0.self_attn.q_proj", &[24, 24]),
        ("model.layers.0.self_attn.k_proj", &[8, 24]),
        ("model.layers.0.self_attn.v_proj", &[8, 24]),
        ("model.layers.0.self_attn.o_proj", &[24, 24]),
        ("model.layers.0.mlp.gate_proj", &[13, 24]),
        ("model.layers.0.mlp.up_proj", &[13, 24]),
        ("model.layers.0.mlp.down_proj", &[24, 13]),
    ];
    let mut values = (0..).map(|at: u32| f64::from(at).powi(2).sin());
    let tensors = shapes.map(|(name, shape)| {
        let flat = Tensor::from_iter(values.by_ref().take(shape.iter().product()), &Device::Cpu);
        (
            format!("{name}.weight"),
            flat.unwrap().reshape(shape).unwrap().to_dtype(DType::BF16).unwrap(),
        )
    });
    let path = folder.path().join("model.safetensors");
    candle_core::safetensors::save(&HashMap::from(tensors), path).unwrap();
    folder
}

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
            let file = path.strip_prefix("/owner/model/resolve/main/");
            let body = file.and_then(|file| fs::read(folder.join(file)).ok());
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
        .env("XDG_CACHE_HOME", cache.path())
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
    // Three files, and the two optional ones that it lacks.
    assert_eq!(requests.try_iter().count(), 5);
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
    for (ranks, changes, expected) in [
        (7, json!({}), "6 attention heads can use at most 6 ranks, but there are 7"),
        (2, json!({"model_type": "gpt2"}), "models of type \"gpt2\" are not supported"),
        (2, json!({"rope_scaling": {"type": "yarn"}}), "\"yarn\" are not supported"),
        (2, json!({"sliding_window": 8}), "4 tokens and 12 more exceed this model's 8"),
        (1, json!({"intermediate_size": 12}), "do not cover 0..13"),
    ] {
        check(ranks, model(changes).path(), expected);
    }
}
