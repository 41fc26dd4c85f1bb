//! Matrices that come from other ranks.

use comm_api::prelude::*;

use crate::Result;
use crate::network::Matrix;

/// Concatenates the ranks' pieces of a matrix.
pub fn gathered(comm: &AnyCommunicator, piece: &Matrix, dim: usize) -> Result<Matrix> {
    to_matrix(comm.all_gather_cat(piece, dim)?.0)
}

pub fn to_matrix(tensor: Tensor) -> Result<Matrix> {
    let &[rows, columns] = tensor.shape() else {
        return Err(format!("{tensor:?} is not a matrix").into());
    };
    Ok(Matrix::from_shape_vec((rows, columns), tensor.into_vec()?)?)
}
