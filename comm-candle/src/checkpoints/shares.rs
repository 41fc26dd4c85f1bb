//! Moves shares between tensors and the files of one save, a few elements at a time.

use std::cmp::Reverse;
use std::collections::hash_map::{self, HashMap};
use std::ops::Range;
use std::path::Path;

use candle_core::{Device, Result};
use comm_api::compose::CopyRange;

use super::index::{Index, Part, Variable, file_path};
use crate::Comm;
use crate::adamw::Parameter;
use crate::error::at;
use crate::storage::{Output, copy};
use crate::tensor_file::{Digest, Entry, Reader, Writer};

/// The most elements that are held in a temporary buffer at once.
const CHUNK: usize = 1 << 18;

fn chunks(range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(CHUNK).map(move |start| start..end.min(start + CHUNK))
}

/// Writes this rank's file of the save in `folder`.
pub(super) fn write(comm: &Comm, folder: &Path, parameters: &[Parameter]) -> Result<Digest> {
    let mut tensors = Vec::new();
    for parameter in parameters {
        for (part, tensor) in Part::all_of(parameter)? {
            tensors.push((part.tensor_name(&parameter.name), tensor));
        }
    }
    // The widest dtypes come first, so that every tensor in the file is aligned.
    tensors.sort_by_key(|(_, tensor)| Reverse(tensor.dtype().size_in_bytes()));
    let entries = tensors.iter().map(|(name, tensor)| Entry {
        name: name.clone(),
        dtype: tensor.dtype(),
        shape: tensor.dims().to_vec(),
    });
    let mut writer = Writer::create(&file_path(folder, comm.rank()), entries)?;
    for (_, tensor) in &tensors {
        for chunk in chunks(0..tensor.elem_count()) {
            let elements = tensor.narrow(0, chunk.start, chunk.len())?;
            let mut on_host = Output::copy_to(&comm.on(tensor.device()), &elements, &Device::Cpu)?;
            writer.write(on_host.bytes()?)?;
        }
    }
    writer.finish()
}

/// The files of one save, which are opened as they are needed.
pub(super) struct Files<'a> {
    folder: &'a Path,
    index: &'a Index,
    open: HashMap<usize, Reader>,
}

impl<'a> Files<'a> {
    pub fn new(folder: &'a Path, index: &'a Index) -> Self {
        Self { folder, index, open: HashMap::new() }
    }

    /// Reads the files whose numbers are in `range`, and fails unless their checksums are right.
    pub fn check(&self, range: Range<usize>) -> Result<()> {
        for file in range {
            self.index.files[file].check(&file_path(self.folder, file))?;
        }
        Ok(())
    }

    /// Overwrites this rank's shares of the weights and of the state. The index must fit
    /// `parameters`.
    pub fn load(&mut self, comm: &Comm, parameters: &[Parameter]) -> Result<()> {
        for (parameter, variable) in parameters.iter().zip(&self.index.variables) {
            for (part, tensor) in Part::all_of(parameter)? {
                let mut to = 0;
                self.read(variable, part, parameter.own.clone(), |chunk| {
                    let count = chunk.shape.elem_count();
                    copy(comm, &tensor, &chunk.into_tensor(), &[CopyRange { to, from: 0, count }])?;
                    to += count;
                    Ok(())
                })?;
            }
        }
        Ok(())
    }

    /// Writes all the weights to an ordinary safetensors file.
    pub fn export(&mut self, path: &Path) -> Result<()> {
        let mut variables = Vec::new();
        for variable in &self.index.variables {
            variables.push((variable, variable.dtype_of(Part::Weight)?));
        }
        // The widest dtypes come first, so that every tensor in the file is aligned.
        variables.sort_by_key(|(_, dtype)| Reverse(dtype.size_in_bytes()));
        let entries = variables.iter().map(|&(variable, dtype)| Entry {
            name: variable.name.clone(),
            dtype,
            shape: variable.shape.clone(),
        });
        let mut writer = Writer::create(path, entries)?;
        for (variable, _) in variables {
            let all = 0..variable.count();
            self.read(variable, Part::Weight, all, |mut chunk| writer.write(chunk.bytes()?))?;
        }
        writer.finish()?;
        Ok(())
    }

    /// Calls `take` with the elements `wanted` of a variable's `part`, a chunk at a time and in
    /// order. The elements may be spread over several files.
    fn read(
        &mut self,
        variable: &Variable,
        part: Part,
        wanted: Range<usize>,
        mut take: impl FnMut(Output) -> Result<()>,
    ) -> Result<()> {
        let name = part.tensor_name(&variable.name);
        let dtype = variable.dtype_of(part)?;
        let files = self.index.files.len();
        for file in 0..files {
            let share = variable.share(file, files);
            let overlap = share.start.max(wanted.start)..share.end.min(wanted.end);
            if overlap.is_empty() {
                continue;
            }
            let reader = self.reader(file)?;
            let info = reader.info(&name)?;
            if info.dtype != dtype.into() || info.shape != [share.len()] {
                let found = format!("{name:?} is {:?} {:?}", info.dtype, info.shape);
                let cause = format!("{found}, but the index needs {dtype:?} [{}]", share.len());
                return Err(at(&reader.path, cause));
            }
            for chunk in chunks(overlap) {
                let mut output = Output::zeros(&[chunk.len()], dtype, &Device::Cpu)?;
                let offset = (chunk.start - share.start) * dtype.size_in_bytes();
                reader.read(&name, offset, output.bytes()?)?;
                take(output)?;
            }
        }
        Ok(())
    }

    fn reader(&mut self, file: usize) -> Result<&Reader> {
        Ok(match self.open.entry(file) {
            hash_map::Entry::Occupied(entry) => entry.into_mut(),
            hash_map::Entry::Vacant(entry) => {
                entry.insert(Reader::open(&file_path(self.folder, file))?)
            }
        })
    }
}
