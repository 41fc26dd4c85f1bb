//! Raw pointers to the buffers of pending messages. A Rust borrow cannot express how long these
//! buffers are lent: any thread may move a message, at any time until its request ends.

use std::ptr::NonNull;

use crate::base::{ElementType, Error, Result};
use crate::buffer::{BufferMut, Input, Layout, Output, Readable, Tensor, Writable};
use crate::gpu::DeviceBuffer;
use crate::record::Volume;

/// The buffer of a send or a receive. This value points straight to the elements and the shape. So
/// the `Input` or `Output` that it was made from may be dropped, provided that the `Input` or
/// `Output` owns no memory and has no work to do when dropped.
pub(super) struct Borrowed {
    /// The first byte, or a `DeviceBuffer`, as `memory` says.
    address: NonNull<u8>,
    count: usize,
    dtype: ElementType,
    /// The first of the shape's `dims` dimensions, if the buffer has a shape.
    shape: Option<NonNull<usize>>,
    dims: u32,
    memory: Memory,
    is_input: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Memory {
    Host,
    Device,
    /// The buffer has been given back to its owner. Only the dtype and the count may still be used.
    Released,
}

// SAFETY: through these pointers a thread only reads and writes the buffer's bytes, and orders GPU
// work on them. Any thread may do those things. Nothing is dropped through the pointers.
unsafe impl Send for Borrowed {}

#[cold]
pub(super) fn no_buffer() -> Error {
    Error::backend("a message has lost its buffer")
}

impl Borrowed {
    /// # Safety
    ///
    /// What `input` refers to or owns stays in place and unchanged, until the result has been
    /// [released](Self::release) or dropped.
    #[inline(always)]
    pub unsafe fn of_input(input: &Input<'_>) -> Self {
        let (address, memory) = match input.memory.bytes() {
            Readable::Host(bytes) => (NonNull::from(bytes).cast(), Memory::Host),
            Readable::Device(buffer) => (NonNull::from(buffer).cast(), Memory::Device),
        };
        Self { is_input: true, ..Self::new(&input.layout, address, memory) }
    }

    /// # Safety
    ///
    /// What `output` refers to or owns stays in place and unused, until the result has been
    /// [released](Self::release) or dropped.
    #[inline(always)]
    pub unsafe fn of_output(output: &mut Output<'_>) -> Self {
        let (address, memory) = match output.memory.bytes() {
            Writable::Host(bytes) => (NonNull::from(bytes).cast(), Memory::Host),
            Writable::Device(buffer) => (NonNull::from(buffer).cast(), Memory::Device),
        };
        Self::new(&output.layout, address, memory)
    }

    #[inline(always)]
    fn new(layout: &Layout<'_>, address: NonNull<u8>, memory: Memory) -> Self {
        let shape = layout.shape.as_deref();
        Self {
            address,
            count: layout.count,
            dtype: layout.dtype,
            shape: shape.map(|shape| NonNull::from(shape).cast()),
            dims: shape.map_or(0, |shape| shape.len() as u32),
            memory,
            is_input: false,
        }
    }

    #[inline]
    pub fn is_input(&self) -> bool {
        self.is_input
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.count * self.dtype.size()
    }

    pub fn volume(&self) -> Volume {
        Volume { elements: Some((self.dtype, self.count)), bytes: self.len() }
    }

    #[inline(always)]
    pub fn layout(&self) -> Layout<'_> {
        let shape = self.shape.map(|first| {
            // SAFETY: the constructor's caller keeps the shape in place, and `release` clears it.
            unsafe { std::slice::from_raw_parts(first.as_ptr(), self.dims as usize) }
        });
        Layout::new(self.dtype, self.count, shape)
    }

    #[inline(always)]
    pub fn on_device(&self) -> Option<&DeviceBuffer<'_>> {
        if self.memory != Memory::Device {
            return None;
        }
        // SAFETY: `address` came from a `DeviceBuffer`, which the constructor's caller keeps.
        Some(unsafe { self.address.cast().as_ref() })
    }

    #[inline(always)]
    pub fn readable(&self) -> Result<Readable<'_>> {
        if self.memory != Memory::Host {
            return self.on_device().map(Readable::Device).ok_or_else(no_buffer);
        }
        // SAFETY: a buffer has as many bytes as its layout says, and the constructor's caller keeps
        // them in place.
        Ok(Readable::Host(unsafe { std::slice::from_raw_parts(self.address.as_ptr(), self.len()) }))
    }

    #[inline(always)]
    pub fn writable(&mut self) -> Result<Writable<'_>> {
        if self.is_input {
            return Err(no_buffer());
        }
        if self.memory != Memory::Host {
            return self.on_device().map(Writable::Device).ok_or_else(no_buffer);
        }
        // SAFETY: as in `readable`. These bytes came from `of_output`, so nothing else uses them.
        let bytes = unsafe { std::slice::from_raw_parts_mut(self.address.as_ptr(), self.len()) };
        Ok(Writable::Host(bytes))
    }

    /// Gives up the buffer, so that its owner may use it again.
    #[inline]
    pub fn release(&mut self) {
        self.memory = Memory::Released;
        self.shape = None;
    }

    /// Returns a new value that has the use of the buffer, and leaves `self` released.
    pub fn take(&mut self) -> Self {
        let taken = Self { ..*self };
        self.release();
        taken
    }
}

/// A tensor that a receive has allocated for its message, and that is lent to that receive.
pub(crate) struct LentTensor {
    /// The loan of `tensor`. This is `None` only while the value is being built or taken apart.
    output: Option<Output<'static>>,
    /// The pointer from a leaked `Box`. A real `Box` cannot be kept here, because moving a `Box`
    /// tells the compiler that nothing borrows from its contents.
    tensor: NonNull<Tensor>,
}

// SAFETY: `output` borrows only from `tensor`, which is `Send` and goes with it.
unsafe impl Send for LentTensor {}

impl LentTensor {
    pub(super) fn new(tensor: Tensor) -> Result<Self> {
        let mut lent = Self { output: None, tensor: Box::leak(Box::new(tensor)).into() };
        // SAFETY: the tensor is live, and is not touched again until `output` has been dropped.
        let tensor: &'static mut Tensor = unsafe { lent.tensor.as_mut() };
        lent.output = Some(tensor.lend_mut()?);
        Ok(lent)
    }

    /// # Safety
    ///
    /// This value is kept, and not borrowed again, until the result has been released or dropped.
    pub(super) unsafe fn borrow(&mut self) -> Result<Borrowed> {
        let output = self.output.as_mut().ok_or_else(no_buffer)?;
        // SAFETY: all that `output` refers to or owns is on the heap, and the caller keeps it.
        Ok(unsafe { Borrowed::of_output(output) })
    }

    pub fn into_tensor(self) -> Tensor {
        let mut this = std::mem::ManuallyDrop::new(self);
        this.output = None;
        // SAFETY: the pointer came from a `Box`, nothing borrows it now, and `drop` will not run.
        *unsafe { Box::from_raw(this.tensor.as_ptr()) }
    }
}

impl Drop for LentTensor {
    fn drop(&mut self) {
        self.output = None;
        // SAFETY: the pointer came from a `Box`, and nothing borrows it now.
        drop(unsafe { Box::from_raw(self.tensor.as_ptr()) });
    }
}
