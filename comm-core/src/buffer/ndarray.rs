//! `ndarray` arrays as buffers, and tensors as arrays. An array that is not contiguous is copied,
//! in logical order.

use ndarray::{
    ArrayBase, ArrayD, ArrayRef, ArrayView, ArrayViewD, ArrayViewMut, ArrayViewMutD, Axis, Data,
    DataMut, Dimension, ShapeError,
};

use super::bytes::{as_elements, as_elements_mut};
use super::storage::zeroed;
use super::{Buffer, BufferMut, BytesMut, Input, Layout, Output, Source, Storage, Target, Tensor};
use crate::base::{ElementType, Error, Plain, Result};

fn layout_of<T: Plain, D: Dimension>(array: &ArrayRef<T, D>) -> Result<Layout<'_>> {
    Layout::check_shape(ElementType::of::<T>(), array.len(), array.shape())?;
    Ok(Layout::new(ElementType::of::<T>(), array.len(), Some(array.shape())))
}

/// Two tiles of this many bytes fit in the first-level cache.
const TILE_BYTES: usize = 16 << 10;

/// Copies `from` into `to`, which has the same shape. If the two are laid out along different axes,
/// both arrays are split in half recursively until the pieces fit in the cache, so that each cache
/// line is fetched once.
fn assign<T: Plain, D: Dimension>(mut to: ArrayViewMut<'_, T, D>, from: ArrayView<'_, T, D>) {
    /// The axis along which elements are closest together in memory.
    fn densest<T, D: Dimension>(array: &ArrayRef<T, D>) -> Option<Axis> {
        let long = array.axes().filter(|axis| axis.len > 1);
        long.min_by_key(|axis| axis.stride.unsigned_abs()).map(|axis| axis.axis)
    }
    let is_large = to.len() * size_of::<T>() > TILE_BYTES;
    match to.axes().max_by_key(|axis| axis.len) {
        Some(longest) if is_large && densest(&to) != densest(&from) => {
            let (to_first, to_second) = to.split_at(longest.axis, longest.len / 2);
            let (from_first, from_second) = from.split_at(longest.axis, longest.len / 2);
            assign(to_first, from_first);
            assign(to_second, from_second);
        }
        _ => to.assign(&from),
    }
}

/// Copies the elements of `array` into `to`, in logical order.
fn pack<T: Plain, D: Dimension>(to: &mut [u8], array: &ArrayRef<T, D>) {
    if let Some(elements) = as_elements_mut(to)
        && let Ok(view) = ArrayViewMut::from_shape(array.raw_dim(), elements)
    {
        assign(view, array.view());
        return;
    }
    // `as_elements_mut` refuses bools, and structs for which `to` is misaligned. Such elements are
    // copied one by one.
    for (slot, element) in to.chunks_exact_mut(size_of::<T>()).zip(array) {
        slot.copy_from_slice(bytemuck::bytes_of(element));
    }
}

#[diagnostic::do_not_recommend]
impl<T: Plain, D: Dimension> Buffer for ArrayRef<T, D> {
    fn lend(&self) -> Result<Input<'_>> {
        let layout = layout_of(self)?;
        if let Some(elements) = self.as_slice() {
            return Ok(Input::host(elements, Some(self.shape())));
        }
        let mut packed = Storage::zeros(layout.dtype, layout.count)?;
        pack(packed.bytes_mut().get(), self);
        Ok(Input { layout, memory: Source::Packed(packed) })
    }
}

#[diagnostic::do_not_recommend]
impl<T: Plain, D: Dimension> BufferMut for ArrayRef<T, D> {
    fn lend_mut(&mut self) -> Result<Output<'_>> {
        let shape = Some(layout_of(self)?.dims().to_vec().into());
        let layout = Layout { dtype: ElementType::of::<T>(), count: self.len(), shape };
        if self.is_standard_layout() {
            // `as_slice_mut` always succeeds for an array in standard layout.
            let elements = self.as_slice_mut().unwrap_or_default();
            return Ok(Output { layout, memory: Target::Host(BytesMut::new(elements)) });
        }
        let mut packed = Packed { words: zeroed(layout.bytes().div_ceil(8))?, array: self };
        pack(bytemuck::cast_slice_mut(&mut packed.words), packed.array);
        Ok(Output { layout, memory: Target::Packed(Box::new(packed)) })
    }
}

/// A contiguous copy of `array` for a call to write. Dropping it copies the elements back.
struct Packed<'a, T: Plain, D: Dimension> {
    words: Vec<u64>,
    array: &'a mut ArrayRef<T, D>,
}

impl<T: Plain, D: Dimension> AsMut<[u8]> for Packed<'_, T, D> {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.array.len() * size_of::<T>()]
    }
}

impl<T: Plain, D: Dimension> Drop for Packed<'_, T, D> {
    fn drop(&mut self) {
        let bytes =
            &bytemuck::cast_slice::<u64, u8>(&self.words)[..self.array.len() * size_of::<T>()];
        let shape = self.array.raw_dim();
        if let Some(elements) = as_elements(bytes)
            && let Ok(view) = ArrayView::from_shape(shape, elements)
        {
            assign(self.array.view_mut(), view);
            return;
        }
        // As in `pack`, bools and misaligned structs are copied one by one.
        for (element, slot) in self.array.iter_mut().zip(bytes.chunks_exact(size_of::<T>())) {
            BytesMut::new(std::slice::from_mut(element)).get().copy_from_slice(slot);
        }
    }
}

#[diagnostic::do_not_recommend]
impl<T: Plain, S: Data<Elem = T>, D: Dimension> Buffer for ArrayBase<S, D> {
    fn lend(&self) -> Result<Input<'_>> {
        (**self).lend()
    }
}

#[diagnostic::do_not_recommend]
impl<T: Plain, S: DataMut<Elem = T>, D: Dimension> BufferMut for ArrayBase<S, D> {
    fn lend_mut(&mut self) -> Result<Output<'_>> {
        (**self).lend_mut()
    }
}

impl Tensor {
    /// The elements as an array of the tensor's shape. Fails unless they are `T`s in host memory.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// comm_api::launch(2, |comm| {
    ///     let (all, _) = comm.all_gather_cat(&ndarray::array![[comm.rank() as f32, 5.0]], 0)?;
    ///     Ok(assert_eq!(all.as_array::<f32>()?, ndarray::array![[0.0, 5.0], [1.0, 5.0]].into_dyn()))
    /// })?;
    /// # comm_api::Result::Ok(())
    /// ```
    pub fn as_array<T: Plain>(&self) -> Result<ArrayViewD<'_, T>> {
        ArrayViewD::from_shape(self.shape(), self.as_slice()?).map_err(shape_error)
    }

    /// The mutable form of [`as_array`](Self::as_array).
    pub fn as_array_mut<T: Plain>(&mut self) -> Result<ArrayViewMutD<'_, T>> {
        ArrayViewMutD::from_shape(self.shape().to_vec(), self.as_mut_slice()?).map_err(shape_error)
    }

    /// Turns the tensor into an owned array. As with [`into_vec`](Self::into_vec), it may be on any
    /// device.
    pub fn into_array<T: Plain>(self) -> Result<ArrayD<T>> {
        ArrayD::from_shape_vec(self.shape().to_vec(), self.into_vec()?).map_err(shape_error)
    }
}

fn shape_error(error: ShapeError) -> Error {
    Error::invalid(format!("ndarray refused the tensor's shape: {error}"))
}

#[cfg(test)]
mod tests {
    use ndarray::{Array3, s};

    use super::*;

    /// Of many tiles, with axes that are permuted, reversed and thinned out.
    fn round_trip<T: Plain + PartialEq + std::fmt::Debug>(of: fn(usize) -> T) {
        for axes in [[0, 1, 2], [2, 1, 0], [1, 2, 0], [0, 2, 1]] {
            let mut array =
                Array3::from_shape_fn((37, 70, 41), |(i, j, k)| of(i * 3001 + j * 43 + k));
            let mut expected = array.clone();
            let [mut view, mut right] = [&mut array, &mut expected]
                .map(|it| it.slice_mut(s![..;-1, ..;2, 1..]).permuted_axes(axes));
            let logical: Vec<T> = view.iter().copied().collect();
            let bytes: &[u8] = bytemuck::cast_slice(&logical);
            assert!(view.lend().unwrap().memory.bytes().host() == Some(bytes));

            let reversed: Vec<T> = logical.iter().rev().copied().collect();
            right.iter_mut().zip(&reversed).for_each(|(to, from)| *to = *from);
            let mut lent = view.lend_mut().unwrap();
            assert!(lent.memory.bytes().readable().host() == Some(bytes));
            lent.memory.bytes().write(0, bytemuck::cast_slice(&reversed)).unwrap();
            drop(lent);
            assert!(array == expected, "{axes:?}");
        }
    }

    #[test]
    fn strided_arrays_are_packed_and_put_back_in_logical_order() {
        round_trip(|at| at as u32);
        round_trip(|at| [at as u8, (at >> 8) as u8, 3]);
        round_trip(|at| at % 3 == 0);
    }
}
