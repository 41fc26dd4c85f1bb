//! Reads slices of tensors from safetensors files.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

use candle_core::{DType, Device, Result, Tensor};
use safetensors::tensor::TensorInfo;

use crate::error::{at, invalid};
use crate::storage::{Output, to_f64};
use crate::tensor_file::Reader;

/// A model's safetensors files. Only the elements that are asked for are read, and no file is
/// mapped, so a rank's memory holds only its own shards.
#[derive(Debug)]
pub struct Checkpoint {
    files: Vec<Reader>,
    /// Each tensor's description by name, with the index of its file.
    tensors: HashMap<String, (usize, TensorInfo)>,
    dtype: DType,
    device: Device,
}

/// A selection of a stored tensor's elements. The tensor is treated as consecutive blocks of equal
/// length, and the same range is selected from each block.
struct Selection {
    blocks: usize,
    /// The number of elements in a block.
    pitch: usize,
    /// The elements that are selected from each block.
    range: Range<usize>,
}

impl Checkpoint {
    /// Reads the headers of `paths`. Tensors will be converted to `dtype`, and put on `device`.
    pub fn open(paths: &[impl AsRef<Path>], dtype: DType, device: &Device) -> Result<Self> {
        let mut files = Vec::<Reader>::new();
        let mut tensors = HashMap::new();
        for path in paths.iter().map(AsRef::as_ref) {
            let opened = Reader::open(path)?;
            for (name, info) in opened.header.tensors() {
                let file_index = files.len();
                let earlier = tensors.insert(name.clone(), (file_index, info.clone()));
                if let Some((other, _)) = earlier {
                    let other = files[other].path.display();
                    return Err(at(path, format!("{name:?} is in {other} too")));
                }
            }
            files.push(opened);
        }
        Ok(Self { files, tensors, dtype, device: device.clone() })
    }

    /// Whether there is a tensor called `name`.
    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// Forgets the tensors whose names `keep` rejects, such as biases that a model's configuration
    /// does not use.
    pub fn retain(&mut self, mut keep: impl FnMut(&str) -> bool) {
        self.tensors.retain(|name, _| keep(name));
    }

    /// The shape of the tensor called `name`.
    pub fn shape(&self, name: &str) -> Result<&[usize]> {
        let (_, info) = self.find(name)?;
        Ok(&info.shape)
    }

    /// The whole tensor called `name`.
    pub fn get(&self, name: &str) -> Result<Tensor> {
        let shape = self.shape(name)?;
        let count = shape.iter().product();
        self.read(name, shape, Selection { blocks: 1, pitch: count, range: 0..count })
    }

    /// The part `range` along `dim` of the tensor called `name`.
    pub fn narrow(&self, name: &str, dim: usize, range: Range<usize>) -> Result<Tensor> {
        let whole = self.shape(name)?;
        let is_within = dim < whole.len() && range.start <= range.end && range.end <= whole[dim];
        if !is_within {
            return Err(invalid(format!(
                "{name:?} has shape {whole:?}, so no {range:?} along dim {dim}"
            )));
        }
        let product = |dims: &[usize]| dims.iter().copied().fold(1, usize::saturating_mul);
        let blocks = product(&whole[..dim]);
        let row = product(&whole[dim + 1..]);
        let mut shape = whole.to_vec();
        shape[dim] = range.len();
        let elements = |rows: usize| rows.saturating_mul(row);
        let pitch = elements(whole[dim]);
        let range = elements(range.start)..elements(range.end);
        self.read(name, &shape, Selection { blocks, pitch, range })
    }

    /// Reads the `selection` of the stored tensor `name`, as a tensor of `shape`.
    fn read(&self, name: &str, shape: &[usize], selection: Selection) -> Result<Tensor> {
        let Selection { blocks, pitch, range } = selection;
        let (file, info) = self.find(name)?;
        let explain = |error| at(&file.path, format!("cannot read {name:?}: {error}"));
        let stored = DType::try_from(info.dtype).map_err(explain)?;
        let mut output = Output::zeros(shape, stored, &Device::Cpu).map_err(explain)?;
        let bytes = output.bytes()?;
        // If whole blocks are selected, they are adjacent in the file and take a single read.
        // Otherwise each block takes one read.
        let bytes_per_read =
            if range.len() == pitch { bytes.len() } else { bytes.len() / blocks.max(1) };
        for (block, bytes) in bytes.chunks_mut(bytes_per_read.max(1)).enumerate() {
            file.read(name, (block * pitch + range.start) * stored.size_in_bytes(), bytes)?;
        }
        let converted = match self.dtype {
            DType::F64 => to_f64(&output.into_tensor()),
            dtype => output.into_tensor().to_dtype(dtype),
        };
        converted?.to_device(&self.device)
    }

    fn find(&self, name: &str) -> Result<(&Reader, &TensorInfo)> {
        let missing = || invalid(format!("the checkpoint has no tensor {name:?}"));
        let (file, info) = self.tensors.get(name).ok_or_else(missing)?;
        Ok((&self.files[*file], info))
    }
}
