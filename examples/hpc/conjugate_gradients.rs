//! Solves Poisson's equation by conjugate gradients. Each rank has a slab of the grid, and works on its
//! interior while the halos move. The messages borrow slices of the solver's own vectors.

use comm_api::Result;
use comm_api::prelude::*;

use crate::stencil::{Slab, neighbours};

const SLAB: Slab = Slab { edge: 10, planes: 4 };
const MAX_ITERATIONS: usize = 200;

pub fn run(world: &AnyCommunicator) -> Result<()> {
    let (solution, right) = SLAB.problem(world.rank() * SLAB.planes, world.size() * SLAB.planes);
    let (mut x, mut product) = (vec![0.0; right.len()], vec![0.0; right.len()]);
    let (mut residual, mut direction) = (right.clone(), right);
    // A halo with no neighbour stays zero, which is the boundary condition.
    let mut halos = [vec![0.0; SLAB.plane()], vec![0.0; SLAB.plane()]];

    let mut norm = dot(world, &residual, &residual)?;
    for _ in 0..MAX_ITERATIONS {
        multiply(world, &mut product, &direction, &mut halos)?;
        let step = norm / dot(world, &direction, &product)?;
        x.iter_mut().zip(&direction).for_each(|(x, d)| *x += step * d);
        residual.iter_mut().zip(&product).for_each(|(r, p)| *r -= step * p);
        let before = std::mem::replace(&mut norm, dot(world, &residual, &residual)?);
        if norm.sqrt() < 1e-10 {
            break;
        }
        direction.iter_mut().zip(&residual).for_each(|(d, r)| *d = r + norm / before * *d);
    }

    for (found, known) in x.iter().zip(solution) {
        assert!((found - known).abs() < 1e-8, "the solver found {found}, not {known}");
    }
    Ok(())
}

/// `out = A x`.
fn multiply(
    world: &AnyCommunicator,
    out: &mut [f64],
    x: &[f64],
    halos: &mut [Vec<f64>; 2],
) -> Result<()> {
    let peers = neighbours(world.rank(), world.size());
    world.scope(|scope| {
        for ((halo, face), peer) in halos.iter_mut().zip(SLAB.faces(x)).zip(peers) {
            if let Some(peer) = peer {
                scope.start_recv(halo, peer);
                scope.start_send(face, peer);
            }
        }
        SLAB.interior(out, x);
        Ok(())
    })?; // the scope has waited for the messages
    SLAB.boundary(out, x, halos);
    Ok(())
}

fn dot(world: &AnyCommunicator, a: &[f64], b: &[f64]) -> Result<f64> {
    let mut sum: f64 = a.iter().zip(b).map(|(a, b)| a * b).sum();
    world.all_reduce(&mut sum, ReduceOp::Sum)?;
    Ok(sum)
}
