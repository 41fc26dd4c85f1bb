//! Scalars, slices, arrays, `Vec`s and pointers to buffers, as buffers.

use std::sync::Arc;

use half::{bf16, f16};

use super::{Buffer, BufferMut, BytesMut, Input, Layout, Output, Source, Target};
use crate::base::{Element, Result};

impl<'a> Input<'a> {
    #[inline]
    pub(crate) fn host<T: Element>(elements: &'a [T], shape: Option<&'a [usize]>) -> Self {
        let layout = Layout::new(T::DTYPE, elements.len(), shape);
        Self { layout, memory: Source::Host(bytemuck::cast_slice(elements)) }
    }
}

impl<'a> Output<'a> {
    #[inline]
    pub(crate) fn host<T: Element>(elements: &'a mut [T], shape: Option<&'a [usize]>) -> Self {
        let layout = Layout::new(T::DTYPE, elements.len(), shape);
        Self { layout, memory: Target::Host(BytesMut::new(elements)) }
    }
}

macro_rules! scalars {
    ($($type:ty),*) => {$(
        impl Buffer for $type {
            #[inline]
            fn lend(&self) -> Result<Input<'_>> {
                Ok(Input::host(std::slice::from_ref(self), Some(&[])))
            }
        }

        impl BufferMut for $type {
            #[inline]
            fn lend_mut(&mut self) -> Result<Output<'_>> {
                Ok(Output::host(std::slice::from_mut(self), Some(&[])))
            }
        }
    )*};
}

scalars!(f16, bf16, f32, f64, i8, i16, i32, i64, u8, u32, u64, bool);

macro_rules! sequences {
    ($($type:ty $(where const $len:ident)?),*) => {$(
        impl<T: Element $(, const $len: usize)?> Buffer for $type {
            #[inline]
            fn lend(&self) -> Result<Input<'_>> {
                Ok(Input::host(self, None))
            }
        }

        impl<T: Element $(, const $len: usize)?> BufferMut for $type {
            #[inline]
            fn lend_mut(&mut self) -> Result<Output<'_>> {
                Ok(Output::host(self, None))
            }
        }
    )*};
}

sequences!([T], Vec<T>, [T; N] where const N);

macro_rules! pointers {
    ($($type:ty),*) => {$(
        impl<B: Buffer + ?Sized> Buffer for $type {
            #[inline]
            fn lend(&self) -> Result<Input<'_>> {
                (**self).lend()
            }
        }
    )*};
}

pointers!(&B, &mut B, Box<B>, Arc<B>);

impl<B: BufferMut + ?Sized> BufferMut for &mut B {
    #[inline]
    fn lend_mut(&mut self) -> Result<Output<'_>> {
        (**self).lend_mut()
    }
}

impl<B: BufferMut + ?Sized> BufferMut for Box<B> {
    #[inline]
    fn lend_mut(&mut self) -> Result<Output<'_>> {
        (**self).lend_mut()
    }
}
