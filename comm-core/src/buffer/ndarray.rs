//! `ndarray` arrays as buffers. One that is not contiguous is copied, in logical order.

use ndarray::{ArrayBase, ArrayRef, Data, DataMut, Dimension};

use super::storage::zeroed;
use super::{Buffer, BufferMut, BytesMut, Input, Layout, Output, Source, Storage, Target};
use crate::base::{Element, Result};

fn layout_of<T: Element, D: Dimension>(array: &ArrayRef<T, D>) -> Result<Layout<'_>> {
    Layout::check_shape(T::DTYPE, array.len(), array.shape())?;
    Ok(Layout::new(T::DTYPE, array.len(), Some(array.shape())))
}

impl<T: Element, D: Dimension> Buffer for ArrayRef<T, D> {
    fn lend(&self) -> Result<Input<'_>> {
        let layout = layout_of(self)?;
        if let Some(elements) = self.as_slice() {
            return Ok(Input::host(elements, Some(self.shape())));
        }
        let mut packed = zeroed::<T>(self.len())?;
        packed.iter_mut().zip(self).for_each(|(to, from)| *to = *from);
        Ok(Input { layout, memory: Source::Packed(Storage::new(packed)) })
    }
}

impl<T: Element, D: Dimension> BufferMut for ArrayRef<T, D> {
    fn lend_mut(&mut self) -> Result<Output<'_>> {
        let shape = Some(layout_of(self)?.dims().to_vec().into());
        let layout = Layout { dtype: T::DTYPE, count: self.len(), shape };
        if self.is_standard_layout() {
            let elements = self.as_slice_mut().unwrap_or_default();
            return Ok(Output { layout, memory: Target::Host(BytesMut::new(elements)) });
        }
        let mut packed = Packed { words: zeroed(layout.bytes().div_ceil(8))?, array: self };
        let slots = bytemuck::cast_slice_mut::<u64, u8>(&mut packed.words);
        for (slot, element) in slots.chunks_exact_mut(size_of::<T>()).zip(packed.array.iter()) {
            slot.copy_from_slice(bytemuck::bytes_of(element));
        }
        Ok(Output { layout, memory: Target::Packed(Box::new(packed)) })
    }
}

/// A copy of `array`'s bytes, aligned for any element, that goes back to it when dropped.
struct Packed<'a, T: Element, D: Dimension> {
    words: Vec<u64>,
    array: &'a mut ArrayRef<T, D>,
}

impl<T: Element, D: Dimension> AsMut<[u8]> for Packed<'_, T, D> {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.array.len() * size_of::<T>()]
    }
}

impl<T: Element, D: Dimension> Drop for Packed<'_, T, D> {
    fn drop(&mut self) {
        let slots = bytemuck::cast_slice::<u64, u8>(&self.words).chunks_exact(size_of::<T>());
        for (element, slot) in self.array.iter_mut().zip(slots) {
            BytesMut::new(std::slice::from_mut(element)).get().copy_from_slice(slot);
        }
    }
}

impl<T: Element, S: Data<Elem = T>, D: Dimension> Buffer for ArrayBase<S, D> {
    fn lend(&self) -> Result<Input<'_>> {
        (**self).lend()
    }
}

impl<T: Element, S: DataMut<Elem = T>, D: Dimension> BufferMut for ArrayBase<S, D> {
    fn lend_mut(&mut self) -> Result<Output<'_>> {
        (**self).lend_mut()
    }
}
