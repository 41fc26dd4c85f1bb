//! A small Llama in a folder, for the tests of both examples.

use std::collections::HashMap;
use std::fs;

use candle_core::{DType, Device, Tensor};
use serde_json::{Value, json};
use tempfile::TempDir;

pub fn write_json(folder: &TempDir, file: &str, json: Value) {
    fs::write(folder.path().join(file), json.to_string()).unwrap();
}

/// It has 6 heads of size 4 and 2 key-value heads, so that on 3 ranks the middle one holds both.
pub fn model(changes: Value) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let mut config = json!({
        "model_type": "llama", "hidden_act": "silu", "hidden_size": 24, "intermediate_size": 13,
        "num_hidden_layers": 1, "num_attention_heads": 6, "num_key_value_heads": 2,
        "rms_norm_eps": 1e-5, "eos_token_id": null,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    write_json(&folder, "config.json", config);
    let vocab: HashMap<_, _> = ('a'..='z').zip(0..).collect();
    let words = json!({"type": "WordLevel", "vocab": vocab, "unk_token": "z"});
    write_json(
        &folder,
        "tokenizer.json",
        json!({"pre_tokenizer": {"type": "Whitespace"}, "model": words}),
    );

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
