//! The matrix of Poisson's equation, as a 7-point stencil on one rank's planes of a grid that has zeros all
//! around it. Nothing here communicates.

/// A rank's part of the grid: at least two planes of `edge` by `edge` points.
#[derive(Clone, Copy)]
pub struct Slab {
    pub edge: usize,
    pub planes: usize,
}

impl Slab {
    /// The number of points in a plane.
    pub fn plane(self) -> usize {
        self.edge * self.edge
    }

    /// The first and last planes of `x`, which the neighbours need.
    pub fn faces(self, x: &[f64]) -> [&[f64]; 2] {
        [&x[..self.plane()], &x[x.len() - self.plane()..]]
    }

    /// Writes the planes of `out = A x` that need no halo.
    pub fn interior(self, out: &mut [f64], x: &[f64]) {
        let plane = |index: usize| &x[index * self.plane()..][..self.plane()];
        for (z, out) in out.chunks_mut(self.plane()).enumerate().take(self.planes - 1).skip(1) {
            self.apply(out, plane(z - 1), plane(z), plane(z + 1));
        }
    }

    /// Writes the other two, given the planes below and above this rank's.
    pub fn boundary(self, out: &mut [f64], x: &[f64], [below, above]: &[Vec<f64>; 2]) {
        let (plane, last) = (self.plane(), x.len() - self.plane());
        self.apply(&mut out[..plane], below, &x[..plane], &x[plane..2 * plane]);
        self.apply(&mut out[last..], &x[last - plane..last], &x[last..], above);
    }

    /// A solution, and the right side that has it, for a rank whose first plane is `first` of `total`.
    pub fn problem(self, first: usize, total: usize) -> (Vec<f64>, Vec<f64>) {
        let value = |z: Option<usize>, at: usize| match z {
            Some(z) if z < total => 1.0 + ((z * self.plane() + at) * 37 % 101) as f64 / 101.0,
            _ => 0.0,
        };
        let plane = |z| (0..self.plane()).map(|at| value(z, at)).collect::<Vec<_>>();
        let solution: Vec<f64> =
            (first..first + self.planes).flat_map(|z| plane(Some(z))).collect();
        let mut right = vec![0.0; solution.len()];
        self.interior(&mut right, &solution);
        self.boundary(
            &mut right,
            &solution,
            &[first.checked_sub(1), Some(first + self.planes)].map(plane),
        );
        (solution, right)
    }

    fn apply(self, out: &mut [f64], below: &[f64], own: &[f64], above: &[f64]) {
        let subtract =
            |out: &mut [f64], x: &[f64]| out.iter_mut().zip(x).for_each(|(out, x)| *out -= x);
        for (((out, own), below), above) in out.iter_mut().zip(own).zip(below).zip(above) {
            *out = 6.0 * own - below - above;
        }
        subtract(&mut out[self.edge..], own);
        subtract(out, &own[self.edge..]);
        for (out, row) in out.chunks_mut(self.edge).zip(own.chunks(self.edge)) {
            subtract(&mut out[1..], row);
            subtract(out, &row[1..]);
        }
    }
}

/// The ranks below and above `rank`, where there are any.
pub fn neighbours(rank: usize, size: usize) -> [Option<usize>; 2] {
    [rank.checked_sub(1), Some(rank + 1).filter(|&above| above < size)]
}
