//! Fine-tunes a Llama-family model on a text file, in f32. `scripts/finetune` runs it. Run again with the same
//! output folder, on any number of ranks, it goes on from its latest save.

mod export;
mod llama;
mod text;

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use candle_core::backprop::GradStore;
use candle_nn::{ParamsAdamW, VarMap};
use clap::Parser;
use comm_candle::comm_api::Communicator;
use comm_candle::{Checkpoints, Comm, Position, ReduceOp, Sampler, ShardedAdamW};
use indicatif::{ProgressBar, ProgressStyle};
use pretrained::{Config, Model, Tokenizer, Weights, in_turn};
use serde::{Deserialize, Serialize};

use crate::llama::Llama;
use crate::text::Text;

#[derive(Parser)]
struct Arguments {
    /// A Hugging Face model, or a folder.
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// The UTF-8 file to learn from.
    #[arg(long)]
    text: PathBuf,
    /// The folder for the checkpoints and the new model.
    #[arg(long)]
    output: PathBuf,
    /// The step at which to stop.
    #[arg(long, default_value = "100")]
    steps: NonZeroU64,
    /// The examples in a step, on all ranks together.
    #[arg(long, default_value = "4")]
    batch: NonZeroUsize,
    /// The tokens in an example.
    #[arg(long, default_value = "64")]
    length: NonZeroUsize,
    /// The learning rate.
    #[arg(long, default_value_t = 5e-5)]
    lr: f64,
    /// The steps from one save to the next.
    #[arg(long, default_value = "20")]
    save_every: NonZeroU64,
    /// It selects the order of the examples.
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

/// What a save has besides the weights and the optimizer's state.
#[derive(Serialize, Deserialize)]
struct Progress {
    position: Position,
    /// It differs for another model, text or length, with which the run must not go on.
    checksum: u32,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    pretrained::run(|comm| finetune(comm, &arguments))
}

fn finetune(comm: &Comm, arguments: &Arguments) -> Result<()> {
    let length = arguments.length.get();
    in_turn(comm, || export::check_output(&arguments.output))?;
    let source = in_turn(comm, || Model::find(&arguments.model))?;
    let config = in_turn(comm, || read_config(&source, length))?;
    let text =
        in_turn(comm, || Text::read(&arguments.text, &Tokenizer::read(&source, &config)?, length))?;
    let weights = in_turn(comm, || Weights::open(&source, &config, comm.device()))?;
    let variables = VarMap::new();
    let model = Llama::load(&variables, &weights, &config, length)?;

    let decayed = ParamsAdamW { lr: arguments.lr, ..ParamsAdamW::default() };
    let groups = vec![decayed.clone(), ParamsAdamW { weight_decay: 0.0, ..decayed }];
    let group_of = |name: &str| Some(usize::from(name.contains("norm") || name.ends_with("bias")));
    let mut optimizer = ShardedAdamW::with_groups(comm, &variables, groups, group_of)?;
    let mut sampler = Sampler::new(comm, text.examples(), arguments.batch.get(), arguments.seed)?;

    let checksum =
        text.checksum() ^ crc32fast::hash(arguments.model.trim_end_matches('/').as_bytes());
    let mut checkpoints = Checkpoints::new(arguments.output.join("checkpoints"));
    if let Some(progress) = checkpoints.load::<Progress>(&mut optimizer)? {
        ensure!(
            progress.checksum == checksum,
            "the run in {} has another text, --model or --length: choose another --output",
            arguments.output.display()
        );
        sampler.resume(progress.position)?;
    }

    let last_step = arguments.steps.get();
    let bar = progress_bar(comm, optimizer.steps(), last_step)?;
    while optimizer.steps() < last_step {
        let batch = sampler.next_batch();
        let mut loss = 0f32;
        if batch.examples.is_empty() {
            optimizer.accumulate(&GradStore::default())?;
        } else {
            let own = (model.loss(&text.rows(&batch.examples, comm.device())?)? * batch.weight)?;
            optimizer.accumulate(&own.backward()?)?;
            loss = own.to_scalar()?;
        }
        optimizer.clip_grad_norm(1.0)?;
        optimizer.step()?;

        let step = optimizer.steps();
        comm.raw().all_reduce(&mut loss, ReduceOp::Avg)?;
        if comm.rank() == 0 {
            bar.suspend(|| println!("step {step} loss {loss:.6}"));
            bar.inc(1);
        }
        if step % arguments.save_every == 0 || step == last_step {
            let progress = Progress { position: sampler.position(), checksum };
            checkpoints.save(&optimizer, &progress)?;
        }
    }
    bar.finish_and_clear();

    if comm.rank() == 0 {
        export::export(&checkpoints, &source, &config, &arguments.output)?;
        eprintln!(
            "the model after step {} is in {}",
            optimizer.steps(),
            arguments.output.display()
        );
    }
    Ok(())
}

fn read_config(model: &Model, length: usize) -> Result<Config> {
    let config = Config::read(model)?;
    let longest = config.longest_text();
    ensure!(length <= longest, "--length {length} exceeds this model's {longest}");
    let dropout = config.json["attention_dropout"].as_f64().unwrap_or(0.0);
    ensure!(dropout == 0.0, "attention_dropout: {dropout} is not supported");
    Ok(config)
}

/// Only rank 0's is shown, and only on a terminal.
fn progress_bar(comm: &Comm, done: u64, steps: u64) -> Result<ProgressBar> {
    if comm.rank() > 0 {
        return Ok(ProgressBar::hidden());
    }
    if done > 0 {
        eprintln!("resuming after step {done}");
    }
    let style = ProgressStyle::with_template("{wide_bar} step {pos}/{len}, {eta} left")?;
    let bar = ProgressBar::new(steps).with_style(style).with_position(done);
    bar.reset_eta();
    bar.tick();
    Ok(bar)
}
