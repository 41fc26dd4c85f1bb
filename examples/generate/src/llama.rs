//! A Llama whose heads, hidden features and vocabulary are split among the ranks. Each block makes two
//! all-reduces.

use std::ops::Range;

use candle_core::{Device, Module, Result, Tensor};
use candle_nn::kv_cache::KvCache;
use candle_nn::{RmsNorm, ops::softmax_last_dim, rotary_emb::rope};
use comm_candle::Comm;
use comm_candle::layers::{ColumnParallelLinear, Heads, RowParallelLinear, VocabParallelEmbedding};
use pretrained::{Config, Weights};

pub struct Llama {
    embedding: VocabParallelEmbedding,
    blocks: Vec<Block>,
    norm: RmsNorm,
    head: VocabParallelEmbedding,
    /// The tokens whose logits this rank computes.
    own_tokens: Range<usize>,
    heads: Heads,
    frequencies: Tensor,
    position: usize,
}

struct Block {
    attention_norm: RmsNorm,
    query: ColumnParallelLinear,
    key: ColumnParallelLinear,
    value: ColumnParallelLinear,
    output: RowParallelLinear,
    cache: KvCache,
    mlp_norm: RmsNorm,
    gate: ColumnParallelLinear,
    up: ColumnParallelLinear,
    down: RowParallelLinear,
}

/// What attention needs to know of the new tokens' places.
struct Positions {
    cos: Tensor,
    sin: Tensor,
    mask: Tensor,
}

impl Llama {
    pub fn load(comm: &Comm, weights: &Weights, config: &Config, heads: Heads) -> Result<Self> {
        let from = &weights.checkpoint;
        let norm = |name: &str| {
            from.get(&format!("{name}.weight")).map(|it| RmsNorm::new(it, config.rms_norm_eps))
        };
        let embedding = VocabParallelEmbedding::load(comm, from, weights.embedding)?;
        let head = if weights.head == weights.embedding {
            embedding.clone()
        } else {
            VocabParallelEmbedding::load(comm, from, weights.head)?
        };
        let own_tokens = comm.share(from.shape(&format!("{}.weight", weights.head))?[0]);
        let block = |index: usize| {
            let name = |part: &str| format!("model.layers.{index}.{part}");
            let column = |part, range| ColumnParallelLinear::load(comm, from, &name(part), range);
            let row = |part, range| RowParallelLinear::load(comm, from, &name(part), range);
            let hidden = || comm.share(config.intermediate_size);
            Ok(Block {
                attention_norm: norm(&name("input_layernorm"))?,
                query: column("self_attn.q_proj", heads.query_features())?,
                key: column("self_attn.k_proj", heads.key_value_features())?,
                value: column("self_attn.v_proj", heads.key_value_features())?,
                output: row("self_attn.o_proj", heads.query_features())?,
                cache: KvCache::new(2, 256),
                mlp_norm: norm(&name("post_attention_layernorm"))?,
                gate: column("mlp.gate_proj", hidden())?,
                up: column("mlp.up_proj", hidden())?,
                down: row("mlp.down_proj", hidden())?,
            })
        };
        let blocks = (0..config.num_hidden_layers).map(block).collect::<Result<_>>()?;
        let frequencies = Tensor::new(&config.frequencies[..], comm.device())?;
        let norm = norm("model.norm")?;
        Ok(Self { embedding, blocks, norm, head, own_tokens, heads, frequencies, position: 0 })
    }

    /// Returns the likeliest token to follow `text`, on every rank. Each call's text extends the one before.
    pub fn next_token(&mut self, text: &[u32], repetition_penalty: f64) -> Result<u32> {
        let tokens = &text[self.position..];
        let device = self.frequencies.device();
        let positions = self.positions(tokens.len(), device)?;
        let mut x = self.embedding.forward(&Tensor::new(tokens, device)?)?;
        for block in &mut self.blocks {
            x = (block.attention(&x, &self.heads, &positions)? + x)?;
            x = (block.mlp(&x)? + x)?;
        }
        self.position += tokens.len();
        let last = self.norm.forward(&x.narrow(0, tokens.len() - 1, 1)?)?;
        let mut logits = self.head.logits(&last)?;
        if repetition_penalty != 1.0 {
            logits = self.penalize(&logits, text, repetition_penalty)?;
        }
        self.head.argmax(&logits)?.get(0)?.to_scalar()
    }

    /// Lowers this rank's `logits` of the tokens that are in `text`.
    fn penalize(&self, logits: &Tensor, text: &[u32], penalty: f64) -> Result<Tensor> {
        let mut is_seen = vec![0u8; self.own_tokens.len()];
        for token in text.iter().map(|&token| token as usize) {
            if self.own_tokens.contains(&token) {
                is_seen[token - self.own_tokens.start] = 1;
            }
        }
        let lowered = logits.lt(0.0)?.where_cond(&(logits * penalty)?, &(logits / penalty)?)?;
        Tensor::from_vec(is_seen, logits.shape(), logits.device())?.where_cond(&lowered, logits)
    }

    fn positions(&self, count: usize, device: &Device) -> Result<Positions> {
        let (start, end) = (self.position, self.position + count);
        let places = Tensor::arange(start as f32, end as f32, device)?.unsqueeze(1)?;
        let angles = places.broadcast_mul(&self.frequencies)?;
        let row = |at| (0..end).map(move |seen| if seen > at { f32::NEG_INFINITY } else { 0.0 });
        let mask = Tensor::from_iter((start..end).flat_map(row), device)?.reshape((count, end))?;
        Ok(Positions { cos: angles.cos()?, sin: angles.sin()?, mask })
    }
}

impl Block {
    fn attention(&mut self, x: &Tensor, heads: &Heads, positions: &Positions) -> Result<Tensor> {
        let (x, Positions { cos, sin, mask }) = (self.attention_norm.forward(x)?, positions);
        let (tokens, size) = (x.dim(0)?, 2 * cos.dim(1)?);
        let project = |layer: &ColumnParallelLinear| {
            layer.forward(&x)?.reshape((1, tokens, (), size))?.transpose(1, 2)?.contiguous()
        };
        let queries = (rope(&project(&self.query)?, cos, sin)?.squeeze(0)? / (size as f64).sqrt())?;
        let keys = rope(&project(&self.key)?, cos, sin)?;
        let (keys, values) = self.cache.append(&keys, &project(&self.value)?)?;
        let (keys, values) = (keys.squeeze(0)?, values.squeeze(0)?);

        // This rank may have only some of the query heads that share a key-value head.
        let mut mixed = Vec::new();
        for (shared, group) in heads.groups().enumerate() {
            let rows = queries.narrow(0, group.start, group.len())?.flatten_to(1)?;
            let scores =
                rows.matmul(&keys.get(shared)?.t()?)?.reshape((group.len(), tokens, ()))?;
            let weights = softmax_last_dim(&scores.broadcast_add(mask)?)?.flatten_to(1)?;
            mixed.push(weights.matmul(&values.get(shared)?)?.reshape(((), tokens, size))?);
        }
        self.output.forward(&Tensor::cat(&mixed, 0)?.transpose(0, 1)?.reshape((tokens, ()))?)
    }

    fn mlp(&self, x: &Tensor) -> Result<Tensor> {
        let x = self.mlp_norm.forward(x)?;
        self.down.forward(&(self.gate.forward(&x)?.silu()? * self.up.forward(&x)?)?)
    }
}
