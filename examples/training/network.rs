//! A two-layer ReLU network and its loss, with the backward pass written out. Nothing here communicates.

use ndarray::{Array2, Axis, Zip};

pub type Matrix = Array2<f32>;

/// The parameters of `relu(x w1 + b1) w2 + b2`, or their gradients. A bias is one row.
#[derive(Clone)]
pub struct Network {
    pub w1: Matrix,
    pub b1: Matrix,
    pub w2: Matrix,
    pub b2: Matrix,
}

/// What the forward pass keeps for the backward pass.
pub struct Saved {
    pub input: Matrix,
    pub hidden: Matrix,
}

impl Network {
    pub fn named(&self) -> [(&'static str, &Matrix); 4] {
        [("w1", &self.w1), ("b1", &self.b1), ("w2", &self.w2), ("b2", &self.b2)]
    }

    pub fn named_mut(&mut self) -> [(&'static str, &mut Matrix); 4] {
        [("w1", &mut self.w1), ("b1", &mut self.b1), ("w2", &mut self.w2), ("b2", &mut self.b2)]
    }

    pub fn zeros_like(&self) -> Self {
        let [w1, b1, w2, b2] = self.named().map(|(_, values)| Matrix::zeros(values.dim()));
        Self { w1, b1, w2, b2 }
    }

    pub fn first_layer(&self, input: Matrix) -> Saved {
        let hidden = (input.dot(&self.w1) + &self.b1).mapv_into(|value| value.max(0.0));
        Saved { input, hidden }
    }

    pub fn forward(&self, input: Matrix) -> (Matrix, Saved) {
        let saved = self.first_layer(input);
        (saved.hidden.dot(&self.w2) + &self.b2, saved)
    }

    /// The gradient of the first layer's output, before the ReLU.
    pub fn d_hidden(&self, saved: &Saved, d_output: &Matrix) -> Matrix {
        let passed = |&hidden: &f32, &gradient: &f32| if hidden > 0.0 { gradient } else { 0.0 };
        Zip::from(&saved.hidden).and(&d_output.dot(&self.w2.t())).map_collect(passed)
    }

    /// The gradients of the input and of the parameters.
    pub fn backward(&self, saved: &Saved, d_output: &Matrix) -> (Matrix, Self) {
        let d_hidden = self.d_hidden(saved, d_output);
        let (w1, b1) = layer_gradients(&saved.input, &d_hidden);
        let (w2, b2) = layer_gradients(&saved.hidden, d_output);
        (d_hidden.dot(&self.w1.t()), Self { w1, b1, w2, b2 })
    }
}

/// The gradients of a linear layer's weight and bias.
pub fn layer_gradients(input: &Matrix, d_output: &Matrix) -> (Matrix, Matrix) {
    (input.t().dot(d_output), d_output.sum_axis(Axis(0)).insert_axis(Axis(0)))
}

/// The gradient of the mean squared error over `rows` rows, of which these may be only some.
pub fn d_loss(output: &Matrix, target: &Matrix, rows: f32) -> Matrix {
    (output - target) * (2.0 / (rows * output.ncols() as f32))
}
