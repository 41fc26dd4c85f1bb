//! What a model's `generation_config.json` says about greedy decoding.

use anyhow::{Context, Result, ensure};
use pretrained::{Config, Model};
use serde_json::Value;

/// Fields that change a greedy text and are not implemented, each with the number that turns it off, if there is
/// one. The fields for sampling, such as `temperature`, do not apply.
const UNSUPPORTED: [(&str, Option<f64>); 22] = [
    ("num_beams", Some(1.0)),
    ("encoder_repetition_penalty", Some(1.0)),
    ("guidance_scale", Some(1.0)),
    ("min_length", Some(0.0)),
    ("min_new_tokens", Some(0.0)),
    ("no_repeat_ngram_size", Some(0.0)),
    ("encoder_no_repeat_ngram_size", Some(0.0)),
    ("penalty_alpha", Some(0.0)),
    ("bad_words_ids", None),
    ("begin_suppress_tokens", None),
    ("constraints", None),
    ("dola_layers", None),
    ("exponential_decay_length_penalty", None),
    ("force_words_ids", None),
    ("forced_bos_token_id", None),
    ("forced_eos_token_id", None),
    ("max_time", None),
    ("sequence_bias", None),
    ("stop_strings", None),
    ("suppress_tokens", None),
    ("token_healing", None),
    ("watermarking_config", None),
];

pub struct Decoding {
    pub end_tokens: Vec<u32>,
    /// By what factor a token that is in the text already becomes less likely.
    pub repetition_penalty: f64,
}

impl Decoding {
    pub fn read(model: &Model, config: &Config) -> Result<Self> {
        // Older models have these fields in `config.json`.
        let own = model.optional_json("generation_config.json")?;
        let json = if own.is_null() { &config.json } else { &own };
        for (field, neutral) in UNSUPPORTED {
            let value = &json[field];
            let is_off = match value {
                Value::Null | Value::Bool(false) => true,
                Value::Number(number) => number.as_f64() == neutral,
                Value::Array(list) => list.is_empty(),
                _ => false,
            };
            ensure!(is_off, "{field}: {value} is not supported");
        }
        ensure!(
            json["cache_implementation"] != "quantized",
            "a quantized cache_implementation is not supported"
        );

        let repetition_penalty = match &json["repetition_penalty"] {
            Value::Null => 1.0,
            value => value
                .as_f64()
                .filter(|&penalty| penalty > 0.0)
                .with_context(|| format!("repetition_penalty: {value} is no positive number"))?,
        };
        let ends = &json["eos_token_id"];
        let ends = ends.as_array().map_or(std::slice::from_ref(ends), Vec::as_slice);
        let end_tokens = ends.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect();
        Ok(Self { end_tokens, repetition_penalty })
    }
}
