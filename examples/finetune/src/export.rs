//! Makes the output folder a model that `transformers` and `scripts/generate` load.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use comm_candle::Checkpoints;
use pretrained::{Config, Model};

/// The model's other files, which training does not change.
const COPIED: [&str; 6] = [
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
];

/// Fails if an export could overwrite files that no run of this program has written.
pub fn check_output(output: &Path) -> Result<()> {
    if output.join("checkpoints/").read_dir().is_ok_and(|mut saves| saves.next().is_some()) {
        return Ok(());
    }
    for file in ["model.safetensors", "config.json"].into_iter().chain(COPIED) {
        let path = output.join(file);
        ensure!(!path.exists(), "{} would be overwritten: choose another --output", path.display());
    }
    Ok(())
}

pub fn export(
    checkpoints: &Checkpoints,
    model: &Model,
    config: &Config,
    output: &Path,
) -> Result<()> {
    let write = |file: &str, bytes: &[u8]| {
        let path = output.join(file);
        let partial = path.with_added_extension("partial");
        let written = fs::write(&partial, bytes).and_then(|()| fs::rename(&partial, &path));
        written.with_context(|| path.display().to_string())
    };
    for file in COPIED {
        if let Some(path) = model.optional(file)? {
            write(file, &fs::read(path)?)?;
        }
    }
    // With the original's dtype, transformers would round the weights, and lose much of a short run's change.
    let mut json = config.json.clone();
    json["dtype"] = "float32".into();
    json["torch_dtype"] = "float32".into();
    write("config.json", format!("{json:#}\n").as_bytes())?;
    Ok(checkpoints.export(output.join("model.safetensors"))?)
}
