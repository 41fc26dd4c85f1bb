//! Scalars, slices, arrays, `Vec`s and pointers to buffers, as buffers.

use std::sync::Arc;

use super::{Buffer, BufferMut, BytesMut, Input, Layout, Output, Source, Target};
use crate::base::{ElementType, Plain, Result, each_element};
use crate::gpu::Stream;

impl<'a> Input<'a> {
    #[inline]
    pub(crate) fn host<T: Plain>(elements: &'a [T], shape: Option<&'a [usize]>) -> Self {
        let layout = Layout::new(ElementType::of::<T>(), elements.len(), shape);
        Self { layout, memory: Source::Host(bytemuck::cast_slice(elements)) }
    }
}

impl<'a> Output<'a> {
    #[inline]
    pub(crate) fn host<T: Plain>(elements: &'a mut [T], shape: Option<&'a [usize]>) -> Self {
        let layout = Layout::new(ElementType::of::<T>(), elements.len(), shape);
        Self { layout, memory: Target::Host(BytesMut::new(elements)) }
    }
}

macro_rules! scalar {
    ($type:ty) => {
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
    };
}

each_element!(scalar);

macro_rules! sequences {
    ($($type:ty $(where const $len:ident)?),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<T: Plain $(, const $len: usize)?> Buffer for $type {
            #[inline]
            fn lend(&self) -> Result<Input<'_>> {
                Ok(Input::host(self, None))
            }
        }

        #[diagnostic::do_not_recommend]
        impl<T: Plain $(, const $len: usize)?> BufferMut for $type {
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

            fn stream_for_calls(&self) -> Option<Stream> {
                (**self).stream_for_calls()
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
