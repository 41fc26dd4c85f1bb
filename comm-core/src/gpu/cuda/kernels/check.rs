//! Runs every kernel once, with every operator, and compares the results with the CPU's.
//!
//! Each [`Case`] has a stretch of one allocation. So the whole check takes one upload and one
//! download.

use half::{bf16, f16};

use super::{Family, Kernels};
use crate::base::{DType, Error, ReduceOp, Result, mix};
use crate::gpu::{DeviceMemory, Gpu, KernelCall, Span};
use crate::kernel::{Prefix, Reducer, Reduction};

/// The elements in an operand. It is odd, so that some operands are aligned for a pack and some are
/// not.
const COUNT: usize = 259;

/// The operands of a fold. Dividing by 3 has to round.
const RANKS: usize = 3;

/// Each case's stretch begins at a multiple of this.
const ALIGNMENT: usize = 16;

/// The highest two bytes of zeros, infinities, NaNs, subnormals and extremes, in one float format
/// or another.
const EDGES: [u16; 12] =
    [0, 0x8000, 0x0100, 0x0001, 0x7b00, 0x7bff, 0x7c00, 0x7e00, 0x7f80, 0xff80, 0x7ff0, 0xffff];

/// What one case asks of the kernels.
#[derive(Clone, Copy)]
enum Test {
    Fold(Reduction),
    Scan(Reduction, Prefix),
    DivideParts,
    Widen(DType),
    Narrow(DType),
}

struct Case {
    test: Test,
    input: Vec<u8>,
    /// What the CPU makes of the input.
    expected: Vec<u8>,
}

/// Fails, naming the kernel, if one gives other bits than the CPU.
pub(super) fn compare_with_the_cpu(kernels: &Kernels, gpu: &'static Gpu) -> Result<()> {
    let cases = cases()?;
    let mut image = Vec::new();
    let mut ranges = Vec::new();
    for case in &cases {
        let input = append(&mut image, &case.input);
        let out = match case.test {
            Test::Scan(..) => input.clone(),
            _ => append(&mut image, &vec![0; case.expected.len()]),
        };
        ranges.push((input, out));
    }

    let stream = gpu.stream(gpu.copies.clone());
    let memory = DeviceMemory::new(&stream, image.len())?;
    let all = memory.span();
    gpu.upload(all, &image)?;
    for (case, (input, out)) in cases.iter().zip(&ranges) {
        kernels
            .launch(case.test.call(all.slice(out.clone()), all.slice(input.clone())), &stream)?;
    }
    gpu.download(&mut image, all)?;

    for (case, (_, out)) in cases.iter().zip(ranges) {
        if image[out] != case.expected {
            let kernel = case.test.describe();
            return Err(Error::backend(format!("the kernel {kernel} differs from the CPU's")));
        }
    }
    Ok(())
}

/// Adds `bytes` to `image` at an aligned place, and returns that place.
fn append(image: &mut Vec<u8>, bytes: &[u8]) -> std::ops::Range<usize> {
    let start = image.len().next_multiple_of(ALIGNMENT);
    image.resize(start, 0);
    image.extend_from_slice(bytes);
    start..image.len()
}

fn cases() -> Result<Vec<Case>> {
    let mut tests = vec![Test::DivideParts];
    for &dtype in Family::Widen.dtypes() {
        tests.extend([Test::Widen(dtype), Test::Narrow(dtype)]);
    }
    for &dtype in DType::ALL {
        for &op in ReduceOp::ALL {
            // Some operators are not defined for some dtypes.
            let Ok(reduction) = Reduction::new(dtype, op, RANKS) else { continue };
            tests.push(Test::Fold(reduction));
            tests.push(Test::Scan(reduction, Prefix::Inclusive));
            tests.push(Test::Scan(reduction, Prefix::Exclusive));
        }
    }
    let mut cases = Vec::new();
    for test in tests {
        let input = operands(test.input_dtype());
        cases.push(Case { test, expected: test.on_the_cpu(&input)?, input });
    }
    Ok(cases)
}

/// [`RANKS`] operands of [`COUNT`] elements. A third of the elements are any bits, a third are edge
/// cases, and a third have about the same magnitude in every operand, so that their sums round and
/// cancel.
fn operands(dtype: DType) -> Vec<u8> {
    let parts = if dtype.is_complex() { 2 } else { 1 };
    let width = dtype.size() / parts;
    let mut bytes = Vec::new();
    for rank in 0..RANKS {
        for index in 0..COUNT * parts {
            let random = mix(mix(width as u64, rank as u64), index as u64);
            let bits = match index / parts % 3 {
                0 => random,
                1 => u64::from(EDGES[random as usize % EDGES.len()]) << 48,
                _ => 0x3e << 56 | random & !(0x7e << 56),
            };
            bytes.extend_from_slice(&bits.to_le_bytes()[8 - width..]);
        }
    }
    bytes
}

impl Test {
    fn input_dtype(self) -> DType {
        match self {
            Self::Fold(reduction) | Self::Scan(reduction, _) => reduction.dtype(),
            Self::DivideParts => DType::F16,
            Self::Widen(narrow) => narrow,
            Self::Narrow(_) => DType::F32,
        }
    }

    fn call<'a>(self, out: Span<'a>, input: Span<'a>) -> KernelCall<'a> {
        match self {
            Self::Fold(reduction) => KernelCall::fold_packed(reduction, out, input),
            Self::Scan(reduction, prefix) => {
                KernelCall::Scan { reduction, prefix, operands: input }
            }
            Self::DivideParts => {
                KernelCall::DivideParts { ranks: RANKS, out, input, pitch: input.len() / RANKS }
            }
            Self::Widen(narrow) => KernelCall::Widen { narrow, out, input },
            Self::Narrow(narrow) => KernelCall::Narrow { narrow, out, input },
        }
    }

    fn on_the_cpu(self, input: &[u8]) -> Result<Vec<u8>> {
        let len = input.len() / RANKS;
        let mut out = Vec::new();
        match self {
            Self::Fold(reduction) => out = fold(reduction, len, input),
            Self::Scan(reduction, prefix) => {
                if prefix == Prefix::Exclusive {
                    out.resize(len, 0);
                    reduction.fill_with_identity(&mut out);
                }
                for ranks in 1..=RANKS {
                    let so_far = Reduction::new(reduction.dtype(), reduction.op(), ranks)?;
                    out.extend(fold(so_far, len, &input[..ranks * len]));
                }
                out.truncate(input.len());
            }
            Self::DivideParts => {
                out = fold(Reduction::new(DType::F16, ReduceOp::Avg, RANKS)?, input.len(), input);
            }
            Self::Widen(narrow) => {
                for &element in input.as_chunks().0 {
                    let wide = match narrow {
                        DType::F16 => f16::from_le_bytes(element).to_f32(),
                        _ => bf16::from_le_bytes(element).to_f32(),
                    };
                    out.extend(wide.to_le_bytes());
                }
            }
            Self::Narrow(narrow) => {
                for &element in input.as_chunks().0 {
                    let wide = f32::from_le_bytes(element);
                    out.extend(match narrow {
                        DType::F16 => f16::from_f32(wide).to_le_bytes(),
                        _ => bf16::from_f32(wide).to_le_bytes(),
                    });
                }
            }
        }
        Ok(out)
    }

    fn describe(self) -> String {
        let with_op = |family: Family, reduction: Reduction| {
            format!("{} ({})", family.entry_point(reduction.dtype()), reduction.op())
        };
        match self {
            Self::Fold(reduction) => with_op(Family::Fold, reduction),
            Self::Scan(reduction, _) => with_op(Family::Scan, reduction),
            Self::DivideParts => Family::DivideParts.entry_point(DType::F16),
            Self::Widen(narrow) => Family::Widen.entry_point(narrow),
            Self::Narrow(narrow) => Family::Narrow.entry_point(narrow),
        }
    }
}

/// The CPU's fold of `operands`, each of which has `len` bytes.
fn fold(reduction: Reduction, len: usize, operands: &[u8]) -> Vec<u8> {
    let mut out = vec![0; len];
    Reducer::default().fold_packed(reduction, &mut out, operands);
    out
}
