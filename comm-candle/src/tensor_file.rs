//! Reads and writes safetensors files a part at a time, so that no file is held in memory.

use std::fmt::Display;
use std::fs::File;
use std::io::{BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use candle_core::{DType, Result};
use safetensors::tensor::{Metadata, TensorInfo};
use serde::{Deserialize, Serialize};

use crate::error::at;

/// The safetensors format's limit on the length of a header.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// An open file whose length agrees with its header.
#[derive(Debug)]
pub(crate) struct Reader {
    pub path: PathBuf,
    pub header: Metadata,
    file: Mutex<File>,
    data_start: u64,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        let mut file = File::open(path).map_err(|error| at(path, error))?;
        let length = file.metadata().map_err(|error| at(path, error))?.len();
        let foreign = |why: &dyn Display| at(path, format!("it is no safetensors file: {why}"));

        let mut prefix = [0; 8];
        file.read_exact(&mut prefix).map_err(|error| foreign(&error))?;
        let header_bytes = u64::from_le_bytes(prefix);
        if header_bytes > MAX_HEADER_BYTES.min(length) {
            return Err(foreign(&format!("its header would have {header_bytes} bytes")));
        }
        let mut header = vec![0; header_bytes as usize];
        file.read_exact(&mut header).map_err(|error| foreign(&error))?;
        // This also checks that the shapes agree with the offsets.
        let header: Metadata = serde_json::from_slice(&header).map_err(|error| foreign(&error))?;

        let data_start = prefix.len() as u64 + header_bytes;
        let expected = data_start.saturating_add(header.data_len() as u64);
        if length != expected {
            let cause = format!("it has {length} bytes, but its header describes {expected}");
            return Err(at(path, cause));
        }
        Ok(Self { path: path.to_owned(), header, file: Mutex::new(file), data_start })
    }

    pub fn info(&self, name: &str) -> Result<&TensorInfo> {
        self.header.info(name).ok_or_else(|| at(&self.path, format!("it has no tensor {name:?}")))
    }

    /// Fills `bytes` from the tensor `name`, starting `offset` bytes into it.
    pub fn read(&self, name: &str, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let (tensor_start, _) = self.info(name)?.data_offsets;
        let start = self.data_start + (tensor_start + offset) as u64;
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(start))
            .and_then(|_| file.read_exact(bytes))
            .map_err(|error| at(&self.path, format!("cannot read {name:?}: {error}")))
    }
}

/// A file's length and checksum, which show whether it has been cut, damaged or replaced.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Digest {
    pub bytes: u64,
    pub crc32: u32,
}

impl Digest {
    /// Fails unless the file at `path` has this length.
    pub fn check_length(&self, path: &Path) -> Result<()> {
        let bytes = path.metadata().map_err(|error| at(path, error))?.len();
        if bytes != self.bytes {
            return Err(at(path, format!("it has {bytes} bytes, but {} were saved", self.bytes)));
        }
        Ok(())
    }

    /// Reads the file at `path`, and fails unless it has this digest.
    pub fn check(&self, path: &Path) -> Result<()> {
        self.check_length(path)?;
        let mut file = File::open(path).map_err(|error| at(path, error))?;
        let mut hasher = crc32fast::Hasher::new();
        let mut buffer = vec![0; 1 << 16];
        loop {
            let count = file.read(&mut buffer).map_err(|error| at(path, error))?;
            if count == 0 {
                break;
            }
            hasher.update(&buffer[..count]);
        }
        if hasher.finalize() != self.crc32 {
            return Err(at(path, "its checksum is wrong, so it is damaged or from another save"));
        }
        Ok(())
    }
}

/// A tensor that a [`Writer`] will be given.
pub(crate) struct Entry {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
}

/// A file whose header is written, and which takes its tensors' bytes in order.
pub(crate) struct Writer {
    path: PathBuf,
    file: BufWriter<File>,
    hasher: crc32fast::Hasher,
    bytes: u64,
}

impl Writer {
    /// Creates the file, and writes its header. For the tensors to be aligned, `entries` must list
    /// the widest dtypes first.
    pub fn create(path: &Path, entries: impl IntoIterator<Item = Entry>) -> Result<Self> {
        let mut tensors = Vec::new();
        let mut end = 0;
        for Entry { name, dtype, shape } in entries {
            let start = end;
            end += shape.iter().product::<usize>() * dtype.size_in_bytes();
            tensors.push((
                name,
                TensorInfo { dtype: dtype.into(), shape, data_offsets: (start, end) },
            ));
        }
        // Some versions of transformers refuse a file without this mark.
        let marks = [("format".to_owned(), "pt".to_owned())];
        let header = Metadata::new(Some(marks.into()), tensors)?;
        let mut header = serde_json::to_vec(&header).map_err(|error| at(path, error))?;
        // The padding aligns the data that follows to 8 bytes.
        header.resize(header.len().next_multiple_of(8), b' ');

        let file = BufWriter::new(File::create(path).map_err(|error| at(path, error))?);
        let mut writer = Self { path: path.to_owned(), file, hasher: Default::default(), bytes: 0 };
        writer.write(&(header.len() as u64).to_le_bytes())?;
        writer.write(&header)?;
        Ok(writer)
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.hasher.update(bytes);
        self.bytes += bytes.len() as u64;
        self.file.write_all(bytes).map_err(|error| at(&self.path, error))
    }

    /// Returns once the file is on the disk.
    pub fn finish(mut self) -> Result<Digest> {
        let flushed = self.file.flush().and_then(|()| self.file.get_ref().sync_all());
        flushed.map_err(|error| at(&self.path, error))?;
        Ok(Digest { bytes: self.bytes, crc32: self.hasher.finalize() })
    }
}
