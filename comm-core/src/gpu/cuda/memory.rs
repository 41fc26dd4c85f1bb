//! Device memory: copies within it, and the allocations that tensors own.

use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use cudarc::driver::{CudaSlice, CudaView, CudaViewMut, DevicePtrMut, DriverError, result, sys};

use super::capture::relaxed;
use super::error::Doing;
use super::{BoxedBuffer, DeviceBuffer, DeviceStream, Event, Gpu, RawStream, is_in_started_call};
use crate::base::{Error, Plain, Result};
use crate::gpu::{Dependencies, FailedWork, Rows, Span, Untold};
use crate::wait::Wait;

impl DeviceStream {
    /// Queues a copy of `from` to the start of `to`. Does nothing if both start at the same
    /// address.
    pub fn copy(&self, to: Span<'_>, from: Span<'_>) -> Result<()> {
        let len = from.len();
        let to = to.slice(0..len).address();
        if len == 0 || to == from.address() {
            return Ok(());
        }
        self.gpu.bind()?;
        // SAFETY: spans stay allocated for the work that is queued on them.
        unsafe { result::memcpy_dtod_async(to, from.address(), len, self.inner.cu_stream()) }
            .doing("copy on the GPU")
    }

    /// Queues a copy of the rows `from_rows` of `from` to the rows `to_rows` of `to`. Both must
    /// have the same row length and the same number of rows, which must not be 0.
    pub(crate) fn copy_rows(
        &self,
        to: Span<'_>,
        to_rows: Rows,
        from: Span<'_>,
        from_rows: Rows,
    ) -> Result<()> {
        let copy_row = |row| self.copy(to.slice(to_rows.row(row)), from.slice(from_rows.row(row)));
        if from_rows.count == 1 {
            return copy_row(0);
        }
        // The address of the first row. This panics unless every row is within the span.
        let checked_address = |span: Span<'_>, rows: Rows| {
            span.slice(rows.start..rows.row(rows.count - 1).end).address()
        };
        let plan = sys::CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
            srcHost: std::ptr::null(),
            srcDevice: checked_address(from, from_rows),
            srcArray: std::ptr::null_mut(),
            srcPitch: from_rows.pitch,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
            dstHost: std::ptr::null_mut(),
            dstDevice: checked_address(to, to_rows),
            dstArray: std::ptr::null_mut(),
            dstPitch: to_rows.pitch,
            WidthInBytes: from_rows.len,
            Height: from_rows.count,
        };
        self.gpu.bind()?;
        // SAFETY: as in `copy`, and every row has been checked to be within its span.
        match unsafe { sys::cuMemcpy2DAsync_v2(&plan, self.inner.cu_stream()) } {
            // The driver may refuse a pitch that is huge, or that the driver did not choose itself.
            // In that case, copy the rows one by one.
            sys::CUresult::CUDA_ERROR_INVALID_VALUE => (0..from_rows.count).try_for_each(copy_row),
            code => code.result().doing("copy on the GPU"),
        }
    }
}

/// An allocation, which is freed in the order of the stream that it was made for.
#[derive(Debug)]
pub struct DeviceMemory {
    slice: ManuallyDrop<CudaSlice<u8>>,
    address: u64,
    len: usize,
    /// The stream that the memory was made for.
    home: DeviceStream,
    dependencies: Dependencies,
}

impl DeviceMemory {
    /// Allocates `len` bytes of any content. The bytes can be used immediately, both by work on
    /// `home` and by [`Gpu::upload`].
    pub fn new(home: &DeviceStream, len: usize) -> Result<Self> {
        let home = home.for_tensors().refreshed()?;
        // Allocate on the `copies` stream, which `upload` uses, and then make `home` wait for the
        // allocation.
        let copies = home.gpu.stream(home.gpu.copies.clone());
        let memory = Self::allocate(home, len, &copies)?;
        memory.home.follow(&copies)?;
        Ok(memory)
    }

    /// As `new`, but the bytes may be used only after the work that is on `home` now. So the pool
    /// can reuse memory whose free is still queued there, and a host that runs far ahead of the GPU
    /// needs no extra memory.
    pub(crate) fn in_order(home: &DeviceStream, len: usize) -> Result<Self> {
        let home = home.for_tensors().refreshed()?;
        let mut memory = Self::allocate(home.clone(), len, &home)?;
        // Borrowing the pointer and dropping the guard makes cudarc record a write on `home`.
        // cudarc then makes other streams wait for that point before they use the memory.
        drop(memory.slice.device_ptr_mut(&home.inner));
        Ok(memory)
    }

    /// Allocates in the order of `stream`.
    fn allocate(home: DeviceStream, len: usize, stream: &DeviceStream) -> Result<Self> {
        home.refuse_capture("the allocation of a tensor")?;
        let address = allocate_or_wait(len, stream, &home)?;
        // SAFETY: `address` is a fresh allocation of `len` bytes that nothing else owns, so cudarc
        // may take ownership. Any bytes are valid `u8`s.
        let adopt = || unsafe { home.inner.upgrade_device_ptr(address, len) };
        // cudarc panics in `upgrade_device_ptr` if the GPU has failed since the calls above.
        let slice = catch_unwind(AssertUnwindSafe(adopt))
            .map_err(|_| Error::backend("CUDA failed to make an event"))?;
        let slice = ManuallyDrop::new(slice);
        Ok(Self { slice, address, len, home, dependencies: Dependencies::default() })
    }

    /// All the bytes, for work on the stream that they were made for.
    pub fn span(&self) -> Span<'_> {
        // SAFETY: the free is queued on that stream, after any such work.
        unsafe { Span::new(self.address, self.len) }
    }

    pub(crate) fn gpu(&self) -> &'static Gpu {
        self.home.gpu
    }

    pub(crate) fn raw_stream(&self) -> RawStream {
        self.home.to_raw()
    }

    pub(crate) fn lend(&self) -> Result<BoxedBuffer<'_>> {
        let mut buffer = DeviceBuffer::to_read(&*self.slice)?;
        buffer.dependencies = Some(&self.dependencies);
        Ok(buffer)
    }

    pub(crate) fn lend_mut(&mut self) -> Result<BoxedBuffer<'_>> {
        let mut buffer = DeviceBuffer::to_write(&mut *self.slice)?;
        buffer.dependencies = Some(&self.dependencies);
        Ok(buffer)
    }

    /// Notes that the program's own kernels will use the bytes, and will not check for failed work
    /// first. Fails if the work that writes the bytes has already failed.
    pub(crate) fn expose(&self) -> Result<()> {
        self.dependencies.expose();
        self.dependencies.verify().map_err(given_to_the_program)
    }

    /// The elements, which the caller knows to be `T`s.
    pub(crate) fn view<T: Plain>(&self) -> Option<CudaView<'_, T>> {
        // SAFETY: allocations are aligned for any element, and the host never reads the view.
        unsafe { self.slice.transmute(self.len / size_of::<T>()) }
    }

    pub(crate) fn view_mut<T: Plain>(&mut self) -> Option<CudaViewMut<'_, T>> {
        // SAFETY: as in `view`.
        unsafe { self.slice.transmute_mut(self.len / size_of::<T>()) }
    }

    /// Queues a copy of `from` into new memory, on `from`'s own stream. If `from` is a raw view,
    /// which has no stream of its own, the copy uses the `given` stream.
    pub(crate) fn copy_of(from: &DeviceBuffer<'_>, given: Option<&DeviceStream>) -> Result<Self> {
        let home = from.own_stream(given);
        if let Some(given) = given {
            given.refuse_capture("a copy of a buffer")?;
        }
        home.refuse_capture("a copy of a buffer")?;
        let mut copy = Self::in_order(&home, from.span.len())?;
        if let Some(sources) = from.dependencies {
            copy.dependencies.inherit(sources);
        }
        let to = copy.lend_mut()?;
        // If `home` is a proxy for this thread's default stream, order it after that stream.
        // `lead_thread` below orders the thread's stream after the copy.
        home.follow_thread()?;
        to.acquire(&home, given)?;
        home.copy(to.span, from.span)?;
        // The copy is queued, so all three steps are tried even if one fails.
        let target_released = to.release(&home, given);
        let source_released = from.release(&home, given);
        let thread_ordered = home.lead_thread();
        target_released.and(source_released).and(thread_ordered)?;
        Ok(copy)
    }

    /// Waits for the work that writes the bytes and, if it has succeeded, copies them to the host.
    /// The wait needs no deadline, because NCCL's watchdog ends work that is stuck.
    pub(crate) fn download(&self, to: &mut [u8]) -> Result<()> {
        let buffer = self.lend()?;
        buffer.own_stream(None).refuse_capture("a copy to the host")?;
        drain(&self.home, &self.dependencies).map_err(given_to_the_program)?;
        self.dependencies.verify().map_err(given_to_the_program)?;
        self.gpu().download(to, buffer.span)
    }
}

/// Allocates in the order of `stream`. If the GPU is full, waits for the frees that are queued on
/// `home`, and tries once more.
pub(super) fn allocate_or_wait(
    len: usize,
    stream: &DeviceStream,
    home: &DeviceStream,
) -> Result<u64> {
    const FULL: DriverError = DriverError(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY);
    let gpu = home.gpu;
    let mut allocated = gpu.allocate(len, stream);
    if allocated == Err(FULL) {
        drain(home, &Dependencies::default())?;
        allocated = gpu.allocate(len, stream);
    }
    if allocated == Err(FULL) {
        let device = gpu.device();
        return Err(Error::invalid(format!("{device} has not enough memory for {len} bytes")));
    }
    allocated.doing("allocate")
}

/// Waits for the work on `stream`. There is no deadline, since NCCL's work has deadlines of its
/// own.
///
/// This polls for failures rather than block in the driver, because failed work may keep the stream
/// blocked until the program has been given the error.
fn drain(stream: &DeviceStream, dependencies: &Dependencies) -> Result<()> {
    let end = stream.mark()?;
    let start = Instant::now();
    while !end.has_passed()? {
        dependencies.verify()?;
        Untold::fail_if_streams_are_blocked(end.device())?;
        if start.elapsed() < Event::PACE.patience {
            std::thread::yield_now();
        } else {
            std::thread::sleep(Wait::back_off(start.elapsed()));
        }
    }
    Ok(())
}

/// Returns `error`, after marking the failed work behind it as seen by the program. Inside a
/// nonblocking (`start_*`) call nothing is marked, because the program gets the error only later.
fn given_to_the_program(error: Error) -> Error {
    if !is_in_started_call() {
        FailedWork::note_seen(&error);
    }
    error
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // cudarc frees in whatever context the dropping thread has, which may be none. An error is
        // ignored, because `drop` cannot report it.
        _ = self.home.gpu.bind();
        // SAFETY: this is the slice's last use.
        relaxed(|| unsafe { ManuallyDrop::drop(&mut self.slice) });
    }
}
