//! Conjugate gradients, an iteration at a time: one halo exchange and two all-reduces of a number.

use comm_api::Result;

use super::Library;
use super::stencil::Slab;

pub struct Solver<'a, L> {
    library: &'a L,
    slab: Slab,
    halos: [Vec<f64>; 2],
    x: Vec<f64>,
    residual: Vec<f64>,
    direction: Vec<f64>,
    product: Vec<f64>,
    /// The squared norm of the residual, now and at first.
    norm: f64,
    first_norm: f64,
}

// The arithmetic is never inlined, so that both libraries run the same machine code.
#[inline(never)]
fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// `y = a x + b y`.
#[inline(never)]
fn axpby(a: f64, x: &[f64], b: f64, y: &mut [f64]) {
    y.iter_mut().zip(x).for_each(|(y, x)| *y = a * x + b * *y);
}

#[inline(never)]
fn interior(slab: Slab, out: &mut [f64], x: &[f64]) {
    slab.interior(out, x);
}

#[inline(never)]
fn boundary(slab: Slab, out: &mut [f64], x: &[f64], halos: &[Vec<f64>; 2]) {
    slab.boundary(out, x, halos);
}

impl<'a, L: Library> Solver<'a, L> {
    pub fn new(library: &'a L, edge: usize) -> Result<Self> {
        let (slab, (rank, ranks)) = (Slab { edge, planes: edge }, library.place());
        let (solution, right) = slab.problem(rank * edge, ranks * edge);
        let norm = library.sum(dot(&right, &right))?;
        let mut solver = Self {
            library,
            slab,
            halos: [(); 2].map(|()| vec![0.0; slab.plane()]),
            x: solution.clone(),
            residual: right.clone(),
            product: solution.clone(),
            direction: solution,
            norm,
            first_norm: norm,
        };
        solver.multiply()?;
        assert!(solver.product == right, "a wrong halo");
        solver.direction = right;
        solver.x.fill(0.0);
        Ok(solver)
    }

    fn multiply(&mut self) -> Result<()> {
        let (slab, out, x) = (self.slab, &mut self.product, &self.direction);
        self.library.swap_halos(&mut self.halos, slab.faces(x), || interior(slab, out, x))?;
        boundary(slab, out, x, &self.halos);
        Ok(())
    }

    pub fn iterate(&mut self) -> Result<()> {
        self.multiply()?;
        let step = self.norm / self.library.sum(dot(&self.direction, &self.product))?;
        axpby(step, &self.direction, 1.0, &mut self.x);
        axpby(-step, &self.product, 1.0, &mut self.residual);
        let norm = self.library.sum(dot(&self.residual, &self.residual))?;
        axpby(1.0, &self.residual, norm / self.norm, &mut self.direction);
        self.norm = norm;
        Ok(())
    }

    /// The residual must have fallen, and must be that of `x`.
    pub fn check(mut self) -> Result<()> {
        let ((rank, ranks), edge) = (self.library.place(), self.slab.edge);
        let (_, mut error) = self.slab.problem(rank * edge, ranks * edge);
        self.direction.copy_from_slice(&self.x);
        self.multiply()?;
        axpby(-1.0, &self.product, 1.0, &mut error);
        axpby(-1.0, &self.residual, 1.0, &mut error);
        assert!(
            self.norm < self.first_norm && dot(&error, &error) < 1e-20 * self.first_norm,
            "a wrong solution"
        );
        Ok(())
    }
}
