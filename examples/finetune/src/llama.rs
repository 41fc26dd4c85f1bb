//! A Llama whose weights are variables. It avoids candle's fused kernels, which have no backward pass.

use candle_core::{D, Device, Module, Result, Tensor, Var};
use candle_nn::ops::{rms_norm_slow, softmax};
use candle_nn::rotary_emb::rope_slow;
use candle_nn::{Linear, VarMap, loss::cross_entropy};
use pretrained::{Config, Weights};

pub struct Llama {
    embedding: Tensor,
    blocks: Vec<Block>,
    norm: Norm,
    head: Linear,
    attention: Attention,
}

struct Block {
    attention_norm: Norm,
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    mlp_norm: Norm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

struct Norm {
    weight: Tensor,
    eps: f32,
}

/// What the attention of all blocks has in common.
struct Attention {
    key_value_heads: usize,
    cos: Tensor,
    sin: Tensor,
    mask: Tensor,
}

impl Llama {
    /// Puts each weight in `variables`, under its name in the model's files. The model takes `length` tokens.
    pub fn load(
        variables: &VarMap,
        weights: &Weights,
        config: &Config,
        length: usize,
    ) -> Result<Self> {
        let variable = |name: String| {
            let mut map = variables.data().lock().expect("no other thread has the map");
            if !map.contains_key(&name) {
                map.insert(name.clone(), Var::from_tensor(&weights.checkpoint.get(&name)?)?);
            }
            Result::Ok(map[&name].as_tensor().clone())
        };
        let weight = |layer: &str| variable(format!("{layer}.weight"));
        let norm = |layer: &str| {
            Result::Ok(Norm { weight: weight(layer)?, eps: config.rms_norm_eps as f32 })
        };
        let linear = |layer: &str| {
            let bias = Some(format!("{layer}.bias")).filter(|it| weights.checkpoint.contains(it));
            Result::Ok(Linear::new(weight(layer)?, bias.map(variable).transpose()?))
        };

        let mut blocks = Vec::new();
        for index in 0..config.num_hidden_layers {
            let name = |part: &str| format!("model.layers.{index}.{part}");
            blocks.push(Block {
                attention_norm: norm(&name("input_layernorm"))?,
                query: linear(&name("self_attn.q_proj"))?,
                key: linear(&name("self_attn.k_proj"))?,
                value: linear(&name("self_attn.v_proj"))?,
                output: linear(&name("self_attn.o_proj"))?,
                mlp_norm: norm(&name("post_attention_layernorm"))?,
                gate: linear(&name("mlp.gate_proj"))?,
                up: linear(&name("mlp.up_proj"))?,
                down: linear(&name("mlp.down_proj"))?,
            });
        }
        let embedding = weight(weights.embedding)?;
        let attention = Attention::new(config, length, embedding.device())?;
        Ok(Self {
            embedding,
            blocks,
            norm: norm("model.norm")?,
            head: linear(weights.head)?,
            attention,
        })
    }

    /// The mean loss of predicting each token of `examples` from those before it. Each row has `length + 1` tokens.
    pub fn loss(&self, examples: &Tensor) -> Result<Tensor> {
        let length = examples.dim(1)? - 1;
        let inputs = examples.narrow(1, 0, length)?.flatten_all()?;
        let targets = examples.narrow(1, 1, length)?.flatten_all()?;
        // All examples' tokens are the rows of one matrix, so each weight has a single product.
        let mut x = self.embedding.index_select(&inputs, 0)?;
        for block in &self.blocks {
            x = (self.attention.forward(block, &x, examples.dim(0)?)? + x)?;
            let normed = block.mlp_norm.forward(&x)?;
            let hidden = (block.gate.forward(&normed)?.silu()? * block.up.forward(&normed)?)?;
            x = (block.down.forward(&hidden)? + x)?;
        }
        cross_entropy(&self.head.forward(&self.norm.forward(&x)?)?, &targets)
    }
}

impl Module for Norm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        rms_norm_slow(x, &self.weight, self.eps)
    }
}

impl Attention {
    fn new(config: &Config, length: usize, device: &Device) -> Result<Self> {
        let places = Tensor::arange(0f32, length as f32, device)?.unsqueeze(1)?;
        let angles = places.broadcast_mul(&Tensor::new(&config.frequencies[..], device)?)?;
        let row = |at| (0..length).map(move |seen| if seen > at { f32::NEG_INFINITY } else { 0.0 });
        let mask =
            Tensor::from_iter((0..length).flat_map(row), device)?.reshape((length, length))?;
        let key_value_heads = config.key_value_heads();
        Ok(Self { key_value_heads, cos: angles.cos()?, sin: angles.sin()?, mask })
    }

    fn forward(&self, block: &Block, x: &Tensor, examples: usize) -> Result<Tensor> {
        let x = block.attention_norm.forward(x)?;
        let length = self.cos.dim(0)?;
        let size = 2 * self.cos.dim(1)?;
        let project = |layer: &Linear| {
            layer.forward(&x)?.reshape((examples, length, (), size))?.transpose(1, 2)?.contiguous()
        };
        let queries = rope_slow(&project(&block.query)?, &self.cos, &self.sin)?;
        let keys = rope_slow(&project(&block.key)?, &self.cos, &self.sin)?.contiguous()?;
        let values = project(&block.value)?;

        // The query heads that share a key-value head become the rows of one matrix.
        let grouped = queries.reshape((examples, self.key_value_heads, (), size))?;
        let scores = (grouped.matmul(&keys.t()?)? / (size as f64).sqrt())?;
        let masked = scores.reshape(((), length, length))?.broadcast_add(&self.mask)?;
        let mixed = softmax(&masked, D::Minus1)?.reshape(scores.shape())?.matmul(&values)?;
        let mixed = mixed.reshape(queries.shape())?.transpose(1, 2)?;
        block.output.forward(&mixed.reshape((examples * length, ()))?)
    }
}
