//! Reads slices of tensors from safetensors files.

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use candle_core::{CpuStorage, DType, Device, Error, Result, Storage, Tensor};
use safetensors::tensor::{Metadata, TensorInfo};

use crate::error::invalid;
use crate::storage::{Output, dtypes, no_such_storage, to_f64};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// A model's safetensors files. Only the elements that are asked for are read, and no file is mapped, so a
/// rank's memory holds only its own shards.
#[derive(Debug)]
pub struct Checkpoint {
    files: Vec<Opened>,
    /// Each with the index of its file.
    tensors: HashMap<String, (usize, TensorInfo)>,
    dtype: DType,
    device: Device,
}

#[derive(Debug)]
struct Opened {
    path: PathBuf,
    file: File,
    data_start: u64,
}

impl Checkpoint {
    /// Reads the headers of `paths`. Tensors will be converted to `dtype`, and put on `device`.
    pub fn open(paths: &[impl AsRef<Path>], dtype: DType, device: &Device) -> Result<Self> {
        let (mut files, mut tensors) = (Vec::<Opened>::new(), HashMap::new());
        for path in paths.iter().map(AsRef::as_ref) {
            let (opened, header) = Opened::new(path)?;
            for (name, info) in header.tensors() {
                if let Some((other, _)) = tensors.insert(name.clone(), (files.len(), info.clone()))
                {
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

    /// The shape of the tensor called `name`.
    pub fn shape(&self, name: &str) -> Result<&[usize]> {
        Ok(&self.find(name)?.1.shape)
    }

    /// The whole tensor called `name`.
    pub fn get(&self, name: &str) -> Result<Tensor> {
        let shape = self.shape(name)?;
        let count = shape.iter().product();
        self.read(name, shape, 1, count, 0..count)
    }

    /// The part `range` along `dim` of the tensor called `name`.
    pub fn narrow(&self, name: &str, dim: usize, range: Range<usize>) -> Result<Tensor> {
        let whole = self.shape(name)?;
        if whole.get(dim).is_none_or(|&length| range.start > range.end || range.end > length) {
            return Err(invalid(format!(
                "{name:?} has shape {whole:?}, so no {range:?} along dim {dim}"
            )));
        }
        let product = |dims: &[usize]| dims.iter().copied().fold(1, usize::saturating_mul);
        let (blocks, row) = (product(&whole[..dim]), product(&whole[dim + 1..]));
        let mut shape = whole.to_vec();
        shape[dim] = range.len();
        let elements = |rows: usize| rows.saturating_mul(row);
        self.read(
            name,
            &shape,
            blocks,
            elements(whole[dim]),
            elements(range.start)..elements(range.end),
        )
    }

    /// Reads the elements `range` of each of `blocks` blocks, which have `pitch` elements.
    fn read(
        &self,
        name: &str,
        shape: &[usize],
        blocks: usize,
        pitch: usize,
        range: Range<usize>,
    ) -> Result<Tensor> {
        let (Opened { path, file, data_start }, info) = self.find(name)?;
        let explain = |error: &dyn Display| at(path, format!("cannot read {name:?}: {error}"));
        let stored = DType::try_from(info.dtype).map_err(|error| explain(&error))?;
        let mut output =
            Output::zeros(shape, stored, &Device::Cpu).map_err(|error| explain(&error))?;
        macro_rules! bytes {
            ($($name:ident),*) => { match &mut output.storage {
                $(Storage::Cpu(CpuStorage::$name(all)) => bytemuck::cast_slice_mut::<_, u8>(all),)*
                _ => return Err(no_such_storage()),
            }};
        }
        let (bytes, size) = (dtypes!(bytes), stored.size_in_bytes());
        let length = if range.len() == pitch { bytes.len() } else { bytes.len() / blocks.max(1) };
        for (block, bytes) in bytes.chunks_mut(length.max(1)).enumerate() {
            let offset = info.data_offsets.0 + (block * pitch + range.start) * size;
            file.read_exact_at(bytes, data_start + offset as u64)
                .map_err(|error| explain(&error))?;
        }
        let converted = match self.dtype {
            DType::F64 => to_f64(&output.into_tensor()),
            dtype => output.into_tensor().to_dtype(dtype),
        };
        converted?.to_device(&self.device)
    }

    fn find(&self, name: &str) -> Result<(&Opened, &TensorInfo)> {
        let missing = || invalid(format!("the checkpoint has no tensor {name:?}"));
        let (file, info) = self.tensors.get(name).ok_or_else(missing)?;
        Ok((&self.files[*file], info))
    }
}

impl Opened {
    fn new(path: &Path) -> Result<(Self, Metadata)> {
        let file = File::open(path).map_err(|error| at(path, error))?;
        let length = file.metadata().map_err(|error| at(path, error))?.len();
        let foreign = |why: &dyn Display| at(path, format!("it is no safetensors file: {why}"));

        let mut prefix = [0; 8];
        file.read_exact_at(&mut prefix, 0).map_err(|error| foreign(&error))?;
        let header_bytes = u64::from_le_bytes(prefix);
        if header_bytes > MAX_HEADER_BYTES.min(length) {
            return Err(foreign(&format!("its header would have {header_bytes} bytes")));
        }
        let mut header = vec![0; header_bytes as usize];
        file.read_exact_at(&mut header, 8).map_err(|error| foreign(&error))?;
        // This also checks that the shapes agree with the offsets.
        let header: Metadata = serde_json::from_slice(&header).map_err(|error| foreign(&error))?;

        let data_start = 8 + header_bytes;
        let expected = data_start.saturating_add(header.data_len() as u64);
        if length != expected {
            return Err(at(
                path,
                format!("it has {length} bytes, but its header describes {expected}"),
            ));
        }
        Ok((Self { path: path.to_owned(), file, data_start }, header))
    }
}

fn at(path: &Path, cause: impl Display) -> Error {
    invalid(format!("{}: {cause}", path.display()))
}
