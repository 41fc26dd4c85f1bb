//! Format 1 of a save: a folder with `index.json` and one safetensors file for each rank that
//! saved.
//!
//! A variable's elements, in row-major order, are cut into one share for each file. The shares are
//! even. If the elements do not divide evenly, the first shares have one more element. File `r` has
//! share `r` of each of the variable's [parts](Part), as a flat tensor called `PART/NAME`.
//!
//! Users keep saves, so every later version must read this format.

use std::ops::Range;
use std::path::{Path, PathBuf};

use candle_core::{DType, Result, Tensor};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::adamw::Parameter;
use crate::error::at;
use crate::storage::at_least_f32;
use crate::tensor_file::Digest;

pub(super) const FORMAT: u64 = 1;
pub(super) const INDEX_FILE: &str = "index.json";

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Index {
    pub format: u64,
    pub step: u64,
    /// What the program has saved with the model.
    pub extra: Value,
    pub files: Vec<Digest>,
    /// The model's variables, sorted by name.
    pub variables: Vec<Variable>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Variable {
    pub name: String,
    /// The dtype, as safetensors names it.
    dtype: safetensors::Dtype,
    pub shape: Vec<usize>,
    /// True if the save also has the optimizer's state for this variable.
    trained: bool,
}

/// One of the things that are saved for each element of a variable.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Part {
    Weight,
    FirstMoment,
    SecondMoment,
    Master,
}

impl Index {
    /// Reads the `bytes` of the index of the save in `folder`.
    pub fn parse(folder: &Path, bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Version {
            format: u64,
        }
        let path = folder.join(INDEX_FILE);
        let damaged = |error| at(&path, format!("it is no checkpoint's index: {error}"));
        // Read only the format first, since another format may have different fields.
        let Version { format } = serde_json::from_slice(bytes).map_err(damaged)?;
        if format != FORMAT {
            let cause = format!("it has format {format}, and this comm-candle reads only {FORMAT}");
            return Err(at(&path, cause));
        }
        let index: Self = serde_json::from_slice(bytes).map_err(damaged)?;
        if index.files.is_empty() {
            return Err(at(&path, "it lists no files"));
        }
        for Variable { name, shape, .. } in &index.variables {
            // The product starts at 8, the size of the widest element, so that no count of bytes
            // can overflow later.
            if shape.iter().try_fold(8usize, |bytes, &length| bytes.checked_mul(length)).is_none() {
                return Err(at(&path, format!("{name:?} has the impossible shape {shape:?}")));
            }
        }
        Ok(index)
    }

    /// Fails, with the first difference, unless the save has exactly the model's variables.
    pub fn check_fits(&self, folder: &Path, parameters: &[Parameter]) -> Result<()> {
        let model: Vec<_> = parameters.iter().map(Variable::of).collect();
        for index in 0..model.len().max(self.variables.len()) {
            let saved = self.variables.get(index);
            if saved != model.get(index) {
                let saved = describe(saved);
                let own = describe(model.get(index));
                return Err(at(folder, format!("it has {saved}, where the model has {own}")));
            }
        }
        Ok(())
    }
}

fn describe(variable: Option<&Variable>) -> String {
    let Some(Variable { name, dtype, shape, trained }) = variable else {
        return "no more variables".to_owned();
    };
    format!("{name:?} of {dtype:?} {shape:?}{}", if *trained { "" } else { ", frozen" })
}

impl Variable {
    pub fn of(parameter: &Parameter) -> Self {
        Self {
            name: parameter.name.clone(),
            dtype: parameter.variable.dtype().into(),
            shape: parameter.variable.dims().to_vec(),
            trained: parameter.state.is_some(),
        }
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn dtype_of(&self, part: Part) -> Result<DType> {
        let dtype = DType::try_from(self.dtype)?;
        Ok(if part == Part::Weight { dtype } else { at_least_f32(dtype) })
    }

    /// The elements that are stored in file number `file`, out of `files`. This is part of the
    /// format, and must not change if ranks come to share work differently.
    pub fn share(&self, file: usize, files: usize) -> Range<usize> {
        let start = |file: usize| file * (self.count() / files) + file.min(self.count() % files);
        start(file)..start(file + 1)
    }
}

impl Part {
    /// Each part that `parameter` has, with the flat tensor that holds this rank's share of it.
    pub fn all_of(parameter: &Parameter) -> Result<Vec<(Self, Tensor)>> {
        let mut parts = vec![(Self::Weight, parameter.weights(&parameter.own)?)];
        if let Some(state) = &parameter.state {
            parts.push((Self::FirstMoment, state.first_moment.clone()));
            parts.push((Self::SecondMoment, state.second_moment.clone()));
            if let Some(master) = &state.master {
                parts.push((Self::Master, master.clone()));
            }
        }
        Ok(parts)
    }

    pub fn tensor_name(self, variable: &str) -> String {
        let part = match self {
            Self::Weight => "weight",
            Self::FirstMoment => "first_moment",
            Self::SecondMoment => "second_moment",
            Self::Master => "master",
        };
        format!("{part}/{variable}")
    }
}

pub(super) fn file_path(folder: &Path, rank: usize) -> PathBuf {
    folder.join(format!("rank-{rank}.safetensors"))
}
