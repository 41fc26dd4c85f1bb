//! Plain host values, and the one place where they become a call's buffers and come back.

use comm_api::{DType, Device, Element, Plain, Result, Tensor};

use crate::reference::number::{Number, component_size, element_size};

/// Evaluates `$body` with `$T` as the element type of `$dtype`.
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_element!($dtype, $T => $body; F16 comm_api::f16, BF16 comm_api::bf16, F32 f32, F64 f64,
            I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64, Bool bool,
            F8E4M3 comm_api::F8E4M3, F8E5M2 comm_api::F8E5M2, ComplexF32 comm_api::Complex<f32>,
            ComplexF64 comm_api::Complex<f64>, Struct $crate::reference::number::Record)
    };
    ($dtype:expr, $T:ident => $body:expr; $($variant:ident $type:ty),*) => {
        match $dtype {
            $(comm_api::DType::$variant => {
                type $T = $type;
                $body
            })*
            other => panic!("the suite does not know dtype {other}"),
        }
    };
}
pub(crate) use with_element;

/// Row-major elements as little-endian bytes. Two are equal only if every bit is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Array {
    /// The type of the elements.
    pub dtype: DType,
    /// The length along each dimension.
    pub shape: Vec<usize>,
    /// The elements.
    pub bytes: Vec<u8>,
}

impl Array {
    /// A one-dimensional copy of `elements`.
    pub fn of<T: Element>(elements: &[T]) -> Self {
        Self::of_dtype(T::DTYPE, elements)
    }

    /// As [`of`](Self::of), for structs too.
    pub fn of_dtype<T: Plain>(dtype: DType, elements: &[T]) -> Self {
        Self { dtype, shape: vec![elements.len()], bytes: bytemuck::cast_slice(elements).to_vec() }
    }

    /// Elements given by the low bits of each component.
    pub fn from_bits(dtype: DType, shape: &[usize], bits: impl IntoIterator<Item = u64>) -> Self {
        let mut bytes = Vec::new();
        for component in bits {
            bytes.extend_from_slice(&component.to_le_bytes()[..component_size(dtype)]);
        }
        Self { dtype, shape: Vec::new(), bytes }.reshaped(shape)
    }

    /// A recognisable filling, for a buffer that a call should overwrite or leave alone.
    pub fn blank(dtype: DType, shape: &[usize]) -> Self {
        let byte = if dtype == DType::Bool { 1 } else { 0xa5 };
        let bytes = vec![byte; shape.iter().product::<usize>() * element_size(dtype)];
        Self { dtype, shape: shape.to_vec(), bytes }
    }

    /// Makes a buffer on `device`.
    pub fn to_tensor(&self, device: Device) -> Result<Tensor> {
        let tensor = match self.dtype {
            DType::Bool => {
                Tensor::from_vec(self.bytes.iter().map(|&b| b != 0).collect(), &self.shape)
            }
            dtype => with_element!(dtype, T => {
                type Bits = <T as bytemuck::CheckedBitPattern>::Bits;
                // Unoptimised, `pod_collect_to_vec` would clear the elements one at a time.
                let mut elements = bytemuck::zeroed_vec::<Bits>(self.count());
                bytemuck::cast_slice_mut(&mut elements).copy_from_slice(&self.bytes);
                Tensor::from_vec(elements, &self.shape)
            }),
        }?;
        tensor.into_device(device)
    }

    /// Reads a buffer back from wherever it is.
    pub fn from_tensor(tensor: &Tensor) -> Result<Self> {
        if tensor.device() != Device::Cpu {
            return Self::from_tensor(&tensor.to_device(Device::Cpu)?);
        }
        let flat = with_element!(tensor.dtype(), T => Self::of_dtype(tensor.dtype(), tensor.as_slice::<T>()?));
        Ok(flat.reshaped(tensor.shape()))
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.bytes.len() / element_size(self.dtype)
    }

    /// The number of components: see [`Number`].
    pub(crate) fn components(&self) -> usize {
        self.bytes.len() / component_size(self.dtype)
    }

    /// The bits of one component.
    pub fn bits(&self, index: usize) -> u64 {
        let (size, mut bytes) = (component_size(self.dtype), [0; 8]);
        bytes[..size].copy_from_slice(&self.bytes[index * size..][..size]);
        u64::from_le_bytes(bytes)
    }

    /// One component, as a message shows it.
    pub fn show(&self, index: usize) -> String {
        let bits = self.bits(index);
        match Number::of(self.dtype) {
            Number::Float(format) => format!("{:?} ({bits:#x})", format.decode(bits)),
            Number::Integer(format) => format.decode(bits).to_string(),
            Number::Bool => bits.to_string(),
        }
    }

    /// The same elements in another shape.
    pub fn reshaped(self, shape: &[usize]) -> Self {
        assert_eq!(shape.iter().product::<usize>(), self.count(), "cannot reshape to {shape:?}");
        Self { shape: shape.to_vec(), ..self }
    }

    /// Fills `shape` with these elements over and over, beginning at element `start`.
    pub fn cycled(&self, start: usize, shape: &[usize]) -> Self {
        let len = shape.iter().product::<usize>() * element_size(self.dtype);
        let mut bytes = Vec::with_capacity(len);
        let mut next = &self.bytes[start % self.count() * element_size(self.dtype)..];
        while bytes.len() < len {
            bytes.extend_from_slice(&next[..next.len().min(len - bytes.len())]);
            next = &self.bytes;
        }
        Self { dtype: self.dtype, shape: shape.to_vec(), bytes }
    }

    /// The `length` slices along `dim` that begin at `start`.
    pub fn narrow(&self, dim: usize, start: usize, length: usize) -> Self {
        let slice = self.shape[dim + 1..].iter().product::<usize>() * element_size(self.dtype);
        let mut bytes = Vec::new();
        for outer in 0..self.shape[..dim].iter().product() {
            let from = (outer * self.shape[dim] + start) * slice;
            bytes.extend_from_slice(&self.bytes[from..from + length * slice]);
        }
        let mut shape = self.shape.clone();
        shape[dim] = length;
        Self { dtype: self.dtype, shape, bytes }
    }

    /// One of `parts` equal parts along the first dimension.
    pub fn part(&self, index: usize, parts: usize) -> Self {
        let rows = self.shape[0] / parts;
        self.narrow(0, index * rows, rows)
    }

    /// Joins arrays along `dim`. Scalars count as one element each along dimension 0.
    pub fn concat(parts: &[Self], dim: usize) -> Self {
        let mut shape = parts[0].shape.clone();
        shape.resize(shape.len().max(1), 1);
        shape[dim] = parts.iter().map(|part| part.shape.get(dim).unwrap_or(&1)).sum();
        let outers = shape[..dim].iter().product();
        let mut bytes = Vec::with_capacity(parts.iter().map(|part| part.bytes.len()).sum());
        for outer in 0..outers {
            for part in parts {
                let run = part.bytes.len() / outers;
                bytes.extend_from_slice(&part.bytes[outer * run..][..run]);
            }
        }
        Self { dtype: parts[0].dtype, shape, bytes }
    }
}
