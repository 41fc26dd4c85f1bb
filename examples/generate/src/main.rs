//! Greedy, tensor-parallel generation with a Llama-family model, in f32. `scripts/generate` runs it.

mod decoding;
mod llama;

use std::fs;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;
use comm_candle::Comm;
use comm_candle::comm_api::Communicator;
use comm_candle::layers::Heads;
use pretrained::{Config, Model, Tokenizer, Weights, in_turn};

use crate::decoding::Decoding;
use crate::llama::Llama;

#[derive(Parser)]
struct Arguments {
    /// A Hugging Face model, or a folder.
    #[arg(long)]
    model: String,
    /// The text to continue. It gets no chat template.
    #[arg(long, allow_hyphen_values = true)]
    prompt: String,
    /// The most tokens to generate.
    #[arg(long, default_value_t = 32)]
    tokens: usize,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    pretrained::run(|comm| generate(comm, &arguments))
}

fn generate(comm: &Comm, arguments: &Arguments) -> Result<()> {
    // The configuration comes first, so that a model that cannot run is not downloaded.
    let model = in_turn(comm, || Model::find(&arguments.model))?;
    let config = in_turn(comm, || Config::read(&model))?;
    let decoding = in_turn(comm, || Decoding::read(&model, &config))?;
    let heads = in_turn(comm, || {
        Ok(Heads::new(
            comm,
            config.num_attention_heads,
            config.key_value_heads(),
            config.head_dim(),
        )?)
    })?;
    let (tokenizer, tokens) = in_turn(comm, || match comm.rank() {
        0 => encode(&model, &config, arguments).map(Some),
        _ => Ok(None),
    })?
    .unzip();
    let mut tokens = tokens.unwrap_or_default();
    comm.raw().broadcast_vec(&mut tokens, 0)?;
    let weights = in_turn(comm, || Weights::open(&model, &config, comm.device()))?;
    let mut llama = Llama::load(comm, &weights, &config, heads)?;

    let prompt = tokens.len();
    let mut first_at = None;
    while tokens.len() - prompt < arguments.tokens {
        let next = llama.next_token(&tokens, decoding.repetition_penalty)?;
        first_at.get_or_insert_with(Instant::now);
        tokens.push(next);
        if decoding.end_tokens.contains(&next) {
            break;
        }
    }
    let count = tokens.len() - prompt;
    let seconds = first_at.map(|at| at.elapsed().as_secs_f64());

    let mut peaks = vec![0u64; comm.size()];
    comm.raw().all_gather_base(&mut peaks, &peak_mib().unwrap_or(0))?;
    if let Some(tokenizer) = tokenizer {
        println!("{}", tokenizer.continuation(&tokens, prompt)?);
        if let Some(seconds) = seconds.filter(|_| count > 1) {
            let speed = (count - 1) as f64 / seconds;
            eprintln!(
                "{count} tokens, {speed:.1} a second after the first; peak MiB by rank: {peaks:?}"
            );
        }
    }
    Ok(())
}

fn encode(model: &Model, config: &Config, arguments: &Arguments) -> Result<(Tokenizer, Vec<u32>)> {
    let tokenizer = Tokenizer::read(model, config)?;
    let ids = tokenizer.encode_prompt(&arguments.prompt)?;
    ensure!(!ids.is_empty(), "the prompt has no tokens");
    ensure!(
        ids.len().saturating_add(arguments.tokens) <= config.longest_text(),
        "a prompt of {} tokens and {} more exceed this model's {}",
        ids.len(),
        arguments.tokens,
        config.longest_text()
    );
    Ok((tokenizer, ids))
}

/// The most memory that this process has had resident.
fn peak_mib() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let kib = status.split_once("VmHWM:")?.1.split_whitespace().next()?;
    Some(kib.parse::<u64>().ok()? / 1024)
}
