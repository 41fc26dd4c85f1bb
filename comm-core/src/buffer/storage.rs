//! A `Vec` of elements whose type is known only at run time.

use std::any::Any;

use half::{bf16, f16};

use super::BytesMut;
use crate::base::{DType, Element, Error, Result, with_element};

pub(crate) struct Storage(Box<dyn Elements>);

trait Elements: Any + Send + Sync {
    fn bytes(&self) -> &[u8];
    fn bytes_mut(&mut self) -> BytesMut<'_>;
    fn plain_bytes_mut(&mut self) -> Option<&mut [u8]>;
    fn duplicate(&self) -> Storage;
}

impl<T: Element> Elements for Vec<T> {
    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }

    fn bytes_mut(&mut self) -> BytesMut<'_> {
        BytesMut::new(self)
    }

    fn plain_bytes_mut(&mut self) -> Option<&mut [u8]> {
        BytesMut::new(self).into_plain()
    }

    fn duplicate(&self) -> Storage {
        Storage::new(self.clone())
    }
}

/// `count` zeros, or an error where `vec!` would abort.
pub(crate) fn zeroed<T: Element>(count: usize) -> Result<Vec<T>> {
    bytemuck::allocation::try_zeroed_vec(count).map_err(|()| {
        Error::invalid(format!("there is not enough memory for {count} {}", T::DTYPE))
    })
}

impl Storage {
    pub fn new<T: Element>(elements: Vec<T>) -> Self {
        Self(Box::new(elements))
    }

    pub fn zeros(dtype: DType, count: usize) -> Result<Self> {
        with_element!(dtype, T => zeroed::<T>(count).map(Self::new))
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.0.bytes()
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> BytesMut<'_> {
        self.0.bytes_mut()
    }

    /// The bytes, unless they are bools. Unlike a `BytesMut`, they come back in registers.
    #[inline]
    pub fn plain_bytes_mut(&mut self) -> Option<&mut [u8]> {
        self.0.plain_bytes_mut()
    }

    pub fn get<T: Element>(&self) -> Option<&Vec<T>> {
        (&*self.0 as &dyn Any).downcast_ref()
    }

    pub fn get_mut<T: Element>(&mut self) -> Option<&mut Vec<T>> {
        (&mut *self.0 as &mut dyn Any).downcast_mut()
    }
}

impl Clone for Storage {
    fn clone(&self) -> Self {
        self.0.duplicate()
    }
}
