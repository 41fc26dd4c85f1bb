//! What a model's `config.json` says, and whether this example can run it.

use std::f32::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use comm_candle::{Comm, layers::Heads};
use serde::Deserialize;
use serde_json::Value;

use crate::files::{Model, read_json};

#[derive(Deserialize)]
pub struct Config {
    hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    pub rms_norm_eps: f64,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    max_position_embeddings: usize,
    sliding_window: Option<usize>,
    use_sliding_window: Option<bool>,
    /// The angle by which each pair of a head's features turns from one position to the next.
    #[serde(skip)]
    pub frequencies: Vec<f32>,
    #[serde(skip)]
    pub end_tokens: Vec<u32>,
}

impl Config {
    pub fn read(model: &Model) -> Result<Self> {
        let path = model.file("config.json")?;
        let json: Value = read_json(&path)?;
        let (family, activation) = (&json["model_type"], &json["hidden_act"]);
        ensure!(
            ["llama", "mistral", "qwen2"].iter().any(|known| family == known),
            "models of type {family} are not supported, only llama, mistral and qwen2"
        );
        ensure!(activation == "silu", "the activation {activation} is not supported, only silu");
        ensure!(json["quantization_config"].is_null(), "quantized models are not supported");
        let mut config = Self::deserialize(&json).with_context(|| path.display().to_string())?;
        let head_dim = config.head_dim();
        ensure!(
            head_dim % 2 == 0 && head_dim <= 4096,
            "heads of size {head_dim} are not supported"
        );
        config.frequencies = frequencies(&json, head_dim)?;

        let generation = model.optional("generation_config.json")?;
        let generation = generation.map(|path| read_json(&path)).transpose()?.unwrap_or(json);
        let ends = &generation["eos_token_id"];
        let ends = ends.as_array().map_or(std::slice::from_ref(ends), Vec::as_slice);
        config.end_tokens = ends.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect();
        Ok(config)
    }

    pub fn head_dim(&self) -> usize {
        self.head_dim.or(self.hidden_size.checked_div(self.num_attention_heads)).unwrap_or(0)
    }

    pub fn heads(&self, comm: &Comm) -> Result<Heads> {
        let key_values = self.num_key_value_heads.unwrap_or(self.num_attention_heads);
        Ok(Heads::new(comm, self.num_attention_heads, key_values, self.head_dim())?)
    }

    /// Attention here has no sliding window, so a text must fit in the model's.
    pub fn longest_text(&self) -> usize {
        let window = self.sliding_window.filter(|_| self.use_sliding_window != Some(false));
        self.max_position_embeddings.min(window.unwrap_or(usize::MAX))
    }
}

fn frequencies(json: &Value, head_dim: usize) -> Result<Vec<f32>> {
    // transformers 5 writes the first of these, and earlier versions the second.
    let rope = json.get("rope_parameters").unwrap_or(&json["rope_scaling"]);
    let number = |name: &str| {
        let value = rope[name].as_f64().or(json[name].as_f64());
        value.map(|it| it as f32).with_context(|| format!("the rotary embedding has no {name}"))
    };
    let theta = number("rope_theta").unwrap_or(10_000.0);
    let plain = (0..head_dim).step_by(2).map(|at| 1.0 / theta.powf(at as f32 / head_dim as f32));
    match rope["rope_type"].as_str().or(rope["type"].as_str()).unwrap_or("default") {
        "default" => Ok(plain.collect()),
        "linear" => number("factor").map(|factor| plain.map(|it| it / factor).collect()),
        "llama3" => {
            let (factor, trained) =
                (number("factor")?, number("original_max_position_embeddings")?);
            let (low, high) = (number("low_freq_factor")?, number("high_freq_factor")?);
            // Pairs that turn often within the trained length are kept, and slow ones are slowed further.
            let kept = |it: f32| ((trained * it / TAU - low) / (high - low)).clamp(0.0, 1.0);
            Ok(plain.map(|it| kept(it) * it + (1.0 - kept(it)) * it / factor).collect())
        }
        other => bail!("rotary embeddings of type {other:?} are not supported"),
    }
}
