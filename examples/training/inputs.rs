//! The batch and the initial weights. `record_training.py` gives torch the same numbers.

use std::ops::Range;

use ndarray::s;

use crate::network::{Matrix, Network};

pub const BATCH: usize = 32;
pub const HIDDEN: usize = 128;

/// The widths around one network.
pub const SHALLOW: &[usize] = &[64, 10];

/// The widths around 8 networks in a row. They differ, so a stage cannot guess what it will receive.
pub const DEEP: &[usize] = &[64, 56, 48, 40, 32, 24, 16, 12, 10];

/// Number `index` of the random sequence `stream`, uniform in [-1, 1).
pub fn uniform(stream: usize, index: usize) -> f32 {
    let word = (((stream as u64) << 32) + index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let word = (word ^ (word >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ (word >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    (word >> 40) as f32 / (1 << 23) as f32 - 1.0
}

fn random(stream: usize, rows: usize, columns: usize, scale: f32) -> Matrix {
    Matrix::from_shape_fn((rows, columns), |(r, c)| scale * uniform(stream, r * columns + c))
}

/// Network `index` of the model with these `widths`.
pub fn network(widths: &[usize], index: usize) -> Network {
    let (inputs, outputs, stream) = (widths[index], widths[index + 1], 10 + 4 * index);
    Network {
        w1: random(stream, inputs, HIDDEN, (6.0 / inputs as f32).sqrt()),
        b1: random(stream + 1, 1, HIDDEN, 0.125),
        w2: random(stream + 2, HIDDEN, outputs, (3.0 / HIDDEN as f32).sqrt()),
        b2: random(stream + 3, 1, outputs, 0.125),
    }
}

pub struct Batch {
    pub input: Matrix,
    pub target: Matrix,
}

impl Batch {
    pub fn whole() -> Self {
        Self { input: random(3, BATCH, 64, 1.0), target: random(1, BATCH, 10, 1.0) }
    }

    pub fn rows(&self, rows: Range<usize>) -> Self {
        let cut = |matrix: &Matrix| matrix.slice(s![rows.clone(), ..]).to_owned();
        Self { input: cut(&self.input), target: cut(&self.target) }
    }
}
