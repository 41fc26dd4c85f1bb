//! A model's `tokenizer.json`, with what its other files add to that.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::AddedToken;

use crate::{Config, Model, read_json};

pub struct Tokenizer(tokenizers::Tokenizer);

impl Tokenizer {
    pub fn read(model: &Model, config: &Config) -> Result<Self> {
        let path = model.file("tokenizer.json")?;
        let mut json = Value::Object(read_json(&path)?);
        let settings = model.optional_json("tokenizer_config.json")?;
        apply_class(&mut json, &settings, config)?;

        let explain = |error| anyhow!("{}: {error}", path.display());
        let mut tokenizer: tokenizers::Tokenizer = json.to_string().parse().map_err(explain)?;
        tokenizer.with_padding(None).with_truncation(None).map_err(explain)?;
        tokenizer.set_encode_special_tokens(settings["split_special_tokens"] == true);

        let mut tokenizer = Self(tokenizer);
        if let Some(listed) = settings.get("added_tokens_decoder") {
            let listed = BTreeMap::<u32, Value>::deserialize(listed);
            for token in listed.context("added_tokens_decoder")?.values() {
                tokenizer.add(added_token(token, token["special"] == true)?)?;
            }
        } else {
            // Older models have these two files instead.
            if let Some(path) = model.optional("added_tokens.json")? {
                let listed: BTreeMap<String, u32> = read_json(&path)?;
                let by_id: BTreeMap<_, _> =
                    listed.into_iter().map(|(text, id)| (id, text)).collect();
                for text in by_id.into_values() {
                    tokenizer.add_if_new(AddedToken::from(text, false))?;
                }
            }
            tokenizer.add_special(&model.optional_json("special_tokens_map.json")?)?;
        }
        tokenizer.add_special(&settings)?;
        Ok(tokenizer)
    }

    /// Adds the tokens that `settings` name as special.
    fn add_special(&mut self, settings: &Value) -> Result<()> {
        let roles = ["bos", "eos", "unk", "sep", "pad", "cls", "mask"];
        let mut tokens: Vec<_> = roles.map(|role| &settings[format!("{role}_token")]).into();
        for field in ["additional_special_tokens", "extra_special_tokens"] {
            match &settings[field] {
                Value::Array(listed) => tokens.extend(listed),
                Value::Object(named) => tokens.extend(named.values()),
                _ => {}
            }
        }
        for token in tokens.into_iter().filter(|token| !token.is_null()) {
            self.add_if_new(added_token(token, true)?)?;
        }
        Ok(())
    }

    fn add_if_new(&mut self, token: AddedToken) -> Result<()> {
        if self.0.get_added_vocabulary().get_vocab().contains_key(&token.content) {
            return Ok(());
        }
        self.add(token)
    }

    fn add(&mut self, token: AddedToken) -> Result<()> {
        self.0.add_tokens([token]).map(drop).map_err(|error| anyhow!(error))
    }

    /// The tokens of `text`, with any that the model wants around a prompt.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.0.encode_fast(text, true).map_err(|error| anyhow!(error))?.get_ids().to_vec())
    }

    /// The tokens of `text` alone.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.0.encode_fast(text, false).map_err(|error| anyhow!(error))?.get_ids().to_vec())
    }

    /// The text that `tokens` add after their first `prompt`. SentencePiece drops a space at the start of what it
    /// decodes, so the new tokens cannot be decoded alone.
    pub fn continuation(&self, tokens: &[u32], prompt: usize) -> Result<String> {
        let decode = |tokens| self.0.decode(tokens, true).map_err(|error| anyhow!(error));
        let before = decode(&tokens[..prompt])?.chars().count();
        Ok(decode(tokens)?.chars().skip(before).collect())
    }
}

/// `token` is its text, or an object with that and its flags.
fn added_token(token: &Value, is_special: bool) -> Result<AddedToken> {
    let text = token.as_str().or(token["content"].as_str());
    let text = text.with_context(|| format!("the added token {token} has no content"))?;
    Ok(AddedToken::from(text, is_special)
        .single_word(token["single_word"] == true)
        .lstrip(token["lstrip"] == true)
        .rstrip(token["rstrip"] == true)
        .normalized(token["normalized"].as_bool().unwrap_or(!is_special)))
}

/// For a Llama, transformers splits text as the `tokenizer_class` does, whatever `tokenizer.json` says.
fn apply_class(json: &mut Value, settings: &Value, config: &Config) -> Result<()> {
    let prefix_space = settings["add_prefix_space"].as_bool();
    if config.model_type == "qwen2" {
        ensure!(prefix_space != Some(true), "add_prefix_space: true is not supported for qwen2");
    }
    let class = settings["tokenizer_class"].as_str().or(config.json["tokenizer_class"].as_str());
    let Some(class) = class.filter(|_| config.model_type == "llama") else { return Ok(()) };
    match class.trim_end_matches("Fast") {
        "PreTrainedTokenizer" | "TokenizersBackend" => {}
        "LlamaTokenizer" if json["decoder"]["type"] == "ByteLevel" => {}
        "LlamaTokenizer" => {
            let scheme = match prefix_space {
                Some(false) => "never",
                _ if settings["legacy"] == true => "always",
                _ => "first",
            };
            json["normalizer"] = Value::Null;
            json["pre_tokenizer"] = json!({
                "type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false,
            });
        }
        "GPT2Tokenizer" => {
            json["normalizer"] = Value::Null;
            json["pre_tokenizer"] = json!({
                "type": "ByteLevel", "add_prefix_space": prefix_space == Some(true), "trim_offsets": true,
            });
        }
        _ => bail!("tokenizer_class: {class:?} is not supported"),
    }
    Ok(())
}
