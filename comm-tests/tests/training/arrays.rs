//! `ndarray` arrays as buffers.

use comm_api::ErrorKind;
use comm_api::prelude::*;
use ndarray::{Array2, Array3, ShapeBuilder, arr0, array, s};

use crate::on_threads;

fn numbered(rows: usize, columns: usize) -> Array2<i32> {
    Array2::from_shape_fn((rows, columns), |(row, column)| (10 * row + column) as i32)
}

#[test]
fn any_layout_is_read_in_logical_order() {
    on_threads(1, |comm| {
        let (matrix, row) = (numbered(2, 5), array![1, 2]);
        for (view, expected) in [
            (matrix.t(), &[0, 10, 1, 11, 2, 12, 3, 13, 4, 14][..]),
            (matrix.slice(s![..;-1, ..;2]), &[10, 12, 14, 0, 2, 4]),
            (matrix.slice(s![1.., ..]), &[10, 11, 12, 13, 14]),
            (matrix.slice(s![.., ..0]), &[]),
            (row.broadcast((2, 2)).unwrap(), &[1, 2, 1, 2]),
        ] {
            let (found, _) = comm.all_gather_cat(&view, 0)?;
            assert_eq!((found.shape(), found.as_slice()?), (view.shape(), expected));
        }
        Ok(())
    });
}

#[test]
fn ranks_with_different_layouts_agree() {
    on_threads(3, |comm| {
        let mut matrix = Array2::zeros((2, 5).set_f(comm.rank() == 1));
        matrix.assign(&(numbered(2, 5) * (comm.rank() as i32 + 1)));
        let matrix = comm.start_all_reduce(matrix, ReduceOp::Sum).wait()?;
        assert_eq!(matrix, numbered(2, 5) * 6);

        let mut stacked = Array3::<i32>::zeros((3, 2, 5).f());
        comm.all_gather_base(&mut stacked, &(&matrix + comm.rank() as i32))?;
        assert!(stacked.outer_iter().zip(0i32..).all(|(part, rank)| part == &matrix + rank));

        let mut scalar = arr0(comm.rank() == 2);
        comm.all_reduce(&mut scalar, ReduceOp::Max)?;
        assert_eq!(scalar, arr0(true));
        Ok(())
    });
}

#[test]
fn a_strided_output_leaves_its_gaps_and_shared_data_alone() {
    on_threads(2, |comm| {
        let mut matrix = numbered(2, 3).into_shared();
        let before = matrix.clone();
        comm.all_reduce(&mut matrix, ReduceOp::Sum)?;
        comm.all_reduce(&mut matrix.column_mut(1), ReduceOp::Sum)?;
        assert_eq!(matrix, array![[0, 4, 4], [20, 44, 24]]);
        assert_eq!(before, numbered(2, 3));
        Ok(())
    });
}

#[test]
fn shapes_must_match_and_a_mismatch_changes_nothing() {
    on_threads(2, |comm| {
        let mut matrix = numbered(2, 5);
        let mut view =
            if comm.rank() == 0 { matrix.view_mut() } else { matrix.view_mut().reversed_axes() };
        let error = comm.all_reduce(&mut view, ReduceOp::Sum).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        assert!(error.to_string().contains("rank 0 has [2, 5], rank 1 has [5, 2]"), "{error}");
        assert_eq!(matrix, numbered(2, 5));
        Ok(())
    });
}

#[test]
fn a_tensor_is_seen_as_an_array_or_becomes_one_with_no_copy() {
    on_threads(3, |comm| {
        let row = numbered(3, 2).row(comm.rank()).to_vec();
        let mut all = comm.all_gather_cat(&row, 0)?.0.reshape(&[3, 2])?;
        assert_eq!(all.as_array::<i32>()?, numbered(3, 2).into_dyn());
        all.as_array_mut::<i32>()?[[2, 0]] = -1;
        let error = all.as_array::<u32>().unwrap_err();
        assert_eq!(error.to_string(), "the tensor holds i32, not u32");
        let error = all.clone().reshape(&[4, 2]).unwrap_err();
        assert_eq!(error.to_string(), "shape [4, 2] has 8 elements, but the buffer has 6");

        let address = all.as_slice::<i32>()?.as_ptr();
        let owned = all.into_array::<i32>()?;
        assert_eq!(
            (owned.as_ptr(), &owned),
            (address, &array![[0, 1], [10, 11], [-1, 21]].into_dyn())
        );
        assert_eq!(Tensor::from_vec(vec![true], &[])?.into_array::<bool>()?, arr0(true).into_dyn());
        assert_eq!(Tensor::zeros(DType::U64, &[2, 0])?.as_array::<usize>()?.shape(), [2, 0]);
        Ok(())
    });
}

#[test]
fn an_array_of_structs_moves_in_logical_order() {
    on_threads(3, |comm| {
        let of = |rank: usize| numbered(2, 3).mapv(|number| [number, rank as i32, -number]);
        let mut matrix = of(comm.rank());
        comm.broadcast(&mut matrix.view_mut().reversed_axes(), 2)?;
        assert_eq!(matrix, of(2));
        let (all, _) = comm.all_gather_cat(&of(comm.rank()).t(), 0)?;
        assert_eq!(all.as_array::<[i32; 3]>()?.slice(s![3..6, ..]), of(1).t());
        Ok(())
    });
}
