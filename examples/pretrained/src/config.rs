//! What a model's `config.json` says, and whether the examples can run it.

use std::f32::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::files::{Model, read_json};

#[derive(Deserialize)]
pub struct Config {
    pub model_type: String,
    hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    pub rms_norm_eps: f64,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    mlp_bias: bool,
    max_position_embeddings: usize,
    sliding_window: Option<usize>,
    /// The angle by which each pair of a head's features turns from one position to the next.
    #[serde(skip)]
    pub frequencies: Vec<f32>,
    /// The whole file, with the defaults of the model's type filled in.
    #[serde(skip)]
    pub json: Value,
}

impl Config {
    pub fn read(model: &Model) -> Result<Self> {
        let path = model.file("config.json")?;
        let json = with_defaults(read_json(&path)?)?;
        for (field, supported) in [
            ("hidden_act", json!("silu")),
            ("is_causal", json!(true)),
            ("quantization_config", Value::Null),
            ("attention_chunk_size", Value::Null),
            ("transformers_weights", Value::Null),
        ] {
            let value = &json[field];
            ensure!(value.is_null() || *value == supported, "{field}: {value} is not supported");
        }
        ensure!(
            model.optional("adapter_config.json")?.is_none(),
            "adapter_config.json is not supported: merge the adapter into the weights"
        );
        let mut config = Self::deserialize(&json).with_context(|| path.display().to_string())?;
        let head_dim = config.head_dim();
        ensure!(
            head_dim % 2 == 0 && head_dim <= 4096,
            "heads of size {head_dim} are not supported"
        );
        config.frequencies = frequencies(&json, head_dim)?;
        config.json = json;
        Ok(config)
    }

    pub fn head_dim(&self) -> usize {
        self.head_dim.or(self.hidden_size.checked_div(self.num_attention_heads)).unwrap_or(0)
    }

    pub fn key_value_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    /// Attention here has no sliding window, so a text must fit in the model's.
    pub fn longest_text(&self) -> usize {
        let is_used = self.model_type != "qwen2" || self.json["use_sliding_window"] == true;
        match self.sliding_window {
            Some(window) if is_used => window.min(self.max_position_embeddings),
            _ => self.max_position_embeddings,
        }
    }

    /// Whether the layer called `layer` has a bias. If not, one that is stored for it is ignored.
    pub(crate) fn has_bias(&self, layer: &str) -> bool {
        match &*self.model_type {
            "llama" if layer.contains(".self_attn.") => self.attention_bias,
            "llama" if layer.contains(".mlp.") => self.mlp_bias,
            "qwen2" => ["q_proj", "k_proj", "v_proj"].iter().any(|name| layer.ends_with(name)),
            _ => false,
        }
    }
}

/// Adds the values that transformers takes for fields that are absent.
fn with_defaults(fields: Map<String, Value>) -> Result<Value> {
    let family = fields.get("model_type").unwrap_or(&Value::Null);
    let mut json = match family.as_str() {
        Some("llama") => json!({"max_position_embeddings": 2048, "eos_token_id": 2}),
        Some("mistral") => json!({
            "max_position_embeddings": 131_072, "eos_token_id": 2, "num_key_value_heads": 8,
            "sliding_window": 4096,
        }),
        Some("qwen2") => json!({
            "max_position_embeddings": 32_768, "num_key_value_heads": 32, "sliding_window": 4096,
        }),
        _ => bail!("models of type {family} are not supported, only llama, mistral and qwen2"),
    };
    json["rms_norm_eps"] = json!(1e-6);
    for (field, value) in fields {
        json[field] = value;
    }
    Ok(json)
}

fn frequencies(json: &Value, head_dim: usize) -> Result<Vec<f32>> {
    // transformers 5 writes `rope_parameters`, but prefers the older field if that has anything in it.
    let has_scaling = json["rope_scaling"].as_object().is_some_and(|fields| !fields.is_empty());
    let rope = &json[if has_scaling { "rope_scaling" } else { "rope_parameters" }];
    let is_nested = rope.as_object().is_some_and(|fields| fields.values().any(Value::is_object));
    ensure!(!is_nested, "rope_parameters for each type of layer are not supported");

    let number = |name: &str| {
        let value = rope[name].as_f64().or(json[name].as_f64());
        value.map(|it| it as f32).with_context(|| format!("the rotary embedding has no {name}"))
    };
    let part = number("partial_rotary_factor").unwrap_or(1.0);
    ensure!(part == 1.0, "partial_rotary_factor: {part} is not supported");
    let theta = number("rope_theta").unwrap_or(10_000.0);
    let plain = (0..head_dim).step_by(2).map(|at| 1.0 / theta.powf(at as f32 / head_dim as f32));
    match rope["rope_type"].as_str().or(rope["type"].as_str()).unwrap_or("default") {
        "default" => Ok(plain.collect()),
        "linear" => number("factor").map(|factor| plain.map(|it| it / factor).collect()),
        "llama3" => {
            const TRAINED: &str = "original_max_position_embeddings";
            // For this field alone, the one at the top of the file comes first.
            let trained = match json[TRAINED].as_f64() {
                Some(trained) => trained as f32,
                None => number(TRAINED).or_else(|_| number("max_position_embeddings"))?,
            };
            let factor = number("factor")?;
            let low = number("low_freq_factor")?;
            let high = number("high_freq_factor")?;
            // Pairs that turn often within the trained length are kept, and slow ones are slowed further.
            let kept = |it: f32| ((trained * it / TAU - low) / (high - low)).clamp(0.0, 1.0);
            Ok(plain.map(|it| kept(it) * it + (1.0 - kept(it)) * it / factor).collect())
        }
        other => bail!("rotary embeddings of type {other:?} are not supported"),
    }
}
