//! Greedy, tensor-parallel generation with a Llama-family model, in f32. `scripts/generate` runs it.

mod config;
mod files;
mod llama;

use std::fs;
use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use candle_core::DType;
use clap::Parser;
use comm_candle::comm_api::{Communicator, Error, ErrorKind, compose::refuse};
use comm_candle::{Checkpoint, Comm};
use tokenizers::Tokenizer;

use crate::config::Config;
use crate::files::Model;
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
    let result = comm_candle::init().map_err(Into::into).and_then(|comm| run(&comm, &arguments));
    match result {
        Ok(()) => return ExitCode::SUCCESS,
        Err(error) if error.is::<PeerFailed>() => {}
        Err(error) => eprintln!("error: {error:#}"),
    }
    ExitCode::FAILURE
}

fn run(comm: &Comm, arguments: &Arguments) -> Result<()> {
    // The configuration comes first, so that a model that cannot run is not downloaded.
    let model = in_turn(comm, || Model::find(&arguments.model))?;
    let config = in_turn(comm, || Config::read(&model))?;
    let heads = in_turn(comm, || config.heads(comm))?;
    let (tokenizer, mut input) = in_turn(comm, || match comm.rank() {
        0 => encode(&model.file("tokenizer.json")?, arguments, &config).map(Some),
        _ => Ok(None),
    })?
    .unzip();
    let input = input.get_or_insert_default();
    comm.raw().broadcast_vec(input, 0)?;
    let checkpoint =
        in_turn(comm, || Ok(Checkpoint::open(&model.weights()?, DType::F32, comm.device())?))?;
    let mut llama = Llama::load(comm, &checkpoint, &config, heads)?;

    let (prompt, mut tokens, mut first_at) = (input.len(), input.clone(), None);
    while tokens.len() - prompt < arguments.tokens {
        let next = llama.next_token(input)?;
        first_at.get_or_insert_with(Instant::now);
        tokens.push(next);
        *input = vec![next];
        if config.end_tokens.contains(&next) {
            break;
        }
    }
    let (count, seconds) = (tokens.len() - prompt, first_at.map(|at| at.elapsed().as_secs_f64()));

    let mut peaks = vec![0u64; comm.size()];
    comm.raw().all_gather_base(&mut peaks, &peak_mib().unwrap_or(0))?;
    if let Some(tokenizer) = tokenizer {
        println!("{}", tokenizer.decode(&tokens[prompt..], true).map_err(|error| anyhow!(error))?);
        if let Some(seconds) = seconds.filter(|_| count > 1) {
            let speed = (count - 1) as f64 / seconds;
            eprintln!(
                "{count} tokens, {speed:.1} a second after the first; peak MiB by rank: {peaks:?}"
            );
        }
    }
    Ok(())
}

fn encode(path: &Path, arguments: &Arguments, config: &Config) -> Result<(Tokenizer, Vec<u32>)> {
    let explain = |error| anyhow!("{}: {error}", path.display());
    let mut tokenizer = Tokenizer::from_file(path).map_err(explain)?;
    tokenizer.with_padding(None).with_truncation(None).map_err(explain)?;
    let ids = tokenizer.encode(&*arguments.prompt, true).map_err(explain)?.get_ids().to_vec();
    ensure!(!ids.is_empty(), "the prompt has no tokens");
    let (length, wanted, limit) = (ids.len(), arguments.tokens, config.longest_text());
    ensure!(
        length.saturating_add(wanted) <= limit,
        "a prompt of {length} tokens and {wanted} more exceed this model's {limit}"
    );
    Ok((tokenizer, ids))
}

/// Another rank has failed, and prints why.
#[derive(Debug)]
struct PeerFailed;

impl std::fmt::Display for PeerFailed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("another rank has failed")
    }
}

/// Runs `step` on each machine's first rank, and then on the others. So a file is downloaded once for each
/// machine, and a fault is reported once.
fn in_turn<T>(comm: &Comm, step: impl Fn() -> Result<T>) -> Result<T> {
    let patient = comm.raw().with_timeout(None).with_warn_after(None);
    let mut result = None;
    for first in [true, false] {
        if first == (patient.local_rank() == 0) {
            let tell = |error: &anyhow::Error| {
                _ = refuse(&patient, "generate", Error::new(ErrorKind::InvalidArgument, error));
            };
            result = Some(step().inspect_err(tell)?);
        }
        match patient.barrier() {
            Err(error) if error.kind() == ErrorKind::Mismatch => return Err(anyhow!(PeerFailed)),
            other => other?,
        }
    }
    result.context("no turn was this rank's")
}

/// The most memory that this process has had resident.
fn peak_mib() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let kib = status.split_once("VmHWM:")?.1.split_whitespace().next()?;
    Some(kib.parse::<u64>().ok()? / 1024)
}
