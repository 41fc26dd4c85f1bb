//! Which of a model's stored tensors it uses, and for what.

use anyhow::Result;
use candle_core::{DType, Device};
use comm_candle::Checkpoint;

use crate::{Config, Model};

const EMBEDDING: &str = "model.embed_tokens";
const HEAD: &str = "lm_head";

pub struct Weights {
    /// It gives f32 tensors, and has only the biases that the model uses.
    pub checkpoint: Checkpoint,
    /// The name of the layer that embeds tokens.
    pub embedding: &'static str,
    /// The name of the layer that makes logits. It is the embedding's if the two are tied.
    pub head: &'static str,
}

impl Weights {
    pub fn open(model: &Model, config: &Config, device: &Device) -> Result<Self> {
        let mut checkpoint = Checkpoint::open(&model.weight_files()?, DType::F32, device)?;
        checkpoint.retain(|name| name.strip_suffix(".bias").is_none_or(|it| config.has_bias(it)));

        let is_stored = |layer: &str| checkpoint.contains(&format!("{layer}.weight"));
        let mut embedding = EMBEDDING;
        let mut head = HEAD;
        // A model that stores two different matrices uses both, whatever its configuration says.
        if config.tie_word_embeddings {
            if !is_stored(EMBEDDING) {
                embedding = HEAD;
            } else if !is_stored(HEAD) || head_equals_embedding(&checkpoint)? {
                head = EMBEDDING;
            }
        }
        Ok(Self { checkpoint, embedding, head })
    }
}

/// Compares a few rows at a time, since a rank may have no room for either matrix.
fn head_equals_embedding(checkpoint: &Checkpoint) -> Result<bool> {
    const ROWS: usize = 1024;
    let head = format!("{HEAD}.weight");
    let embedding = format!("{EMBEDDING}.weight");
    let shape = checkpoint.shape(&head)?;
    if shape != checkpoint.shape(&embedding)? {
        return Ok(false);
    }
    let tokens = shape.first().copied().unwrap_or(0);
    for start in (0..tokens).step_by(ROWS) {
        let rows =
            |name| checkpoint.narrow(name, 0, start..tokens.min(start + ROWS))?.to_vec2::<f32>();
        if rows(&head)? != rows(&embedding)? {
            return Ok(false);
        }
    }
    Ok(true)
}
