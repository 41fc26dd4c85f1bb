//! Finds and reads a Llama-family model as `transformers` does, for the examples `generate` and `finetune`. A field
//! or file that would change the model's output is either honoured or refused by name.

mod config;
mod files;
mod hub;
mod job;
mod tokenizer;
mod weights;

pub use config::Config;
pub use files::{Model, read_json};
pub use job::{in_turn, run};
pub use tokenizer::Tokenizer;
pub use weights::Weights;
