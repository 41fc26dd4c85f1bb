//! A text file, cut into examples of one length.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use pretrained::Tokenizer;

/// The tokenizer needs many times its input's memory, so it gets pieces of about this many bytes.
const PIECE: usize = 1 << 16;

pub struct Text {
    tokens: Vec<u32>,
    length: usize,
}

impl Text {
    /// An example has `length` tokens and the one after them, which is also the next example's first.
    pub fn read(path: &Path, tokenizer: &Tokenizer, length: usize) -> Result<Self> {
        let name = path.display();
        let bytes = fs::read(path).with_context(|| name.to_string())?;
        let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
        let text = text.with_context(|| format!("{name} is not UTF-8 text: save it as that"))?;
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");

        let mut tokens = Vec::new();
        let mut rest = &*text;
        while !rest.is_empty() {
            let mut end = rest.floor_char_boundary(PIECE);
            if end < rest.len() {
                // A word's token begins with the space before it.
                end = rest[..end].rfind([' ', '\n']).filter(|&at| at > 0).unwrap_or(end);
            }
            tokens.extend(tokenizer.encode(&rest[..end])?);
            rest = &rest[end..];
        }
        ensure!(
            tokens.len() > length,
            "{name} has {} tokens, too few for an example of --length {length}",
            tokens.len()
        );
        Ok(Self { tokens, length })
    }

    /// The tokens at the end that do not fill an example are left out.
    pub fn examples(&self) -> usize {
        (self.tokens.len() - 1) / self.length
    }

    /// A matrix with a row for each of `examples`.
    pub fn rows(&self, examples: &[usize], device: &Device) -> Result<Tensor> {
        let row = |example: &usize| self.tokens[example * self.length..][..=self.length].to_vec();
        Ok(Tensor::new(examples.iter().map(row).collect::<Vec<_>>(), device)?)
    }

    /// It changes if the examples do.
    pub fn checksum(&self) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(&(self.length as u64).to_le_bytes());
        for token in &self.tokens {
            hasher.update(&token.to_le_bytes());
        }
        hasher.finalize()
    }
}
