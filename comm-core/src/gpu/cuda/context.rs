//! Loads the driver without a panic, and holds what the process keeps for each GPU.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex, OnceLock};

use cudarc::driver::{CudaContext, CudaEvent, CudaStream, result, sys};
use libloading::Library;

use super::capture::{Capture, relaxed};
use super::error::{Doing, DriverResult};
use super::ordering::{QueuedCopy, Timing};
use super::pool::Pool;
use super::{DeviceStream, Kernels, RawStream};
use crate::base::{Device, Error, ErrorKind, Result, lock};
use crate::gpu::Span;

/// Every driver function that this library calls. `load` checks that they all exist, because cudarc
/// panics when it calls a missing function.
const SYMBOLS: &str = "cuInit cuDriverGetVersion cuGetErrorName cuGetErrorString cuDeviceGet \
    cuDeviceGetCount cuDeviceGetAttribute cuDeviceGetName cuDeviceGetUuid_v2 \
    cuDevicePrimaryCtxRetain cuDevicePrimaryCtxRelease_v2 cuCtxGetCurrent cuCtxSetCurrent \
    cuStreamCreate cuStreamDestroy_v2 cuStreamSynchronize cuStreamWaitEvent cuStreamIsCapturing \
    cuEventCreate cuEventDestroy_v2 cuEventRecord cuEventQuery cuEventElapsedTime cuMemAlloc_v2 \
    cuMemFree_v2 cuMemPoolCreate cuMemPoolSetAttribute cuMemAllocFromPoolAsync cuMemFreeAsync \
    cuMemHostAlloc cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2 cuMemcpyDtoDAsync_v2 \
    cuMemcpy2DAsync_v2 cuMemsetD8Async cuLaunchHostFunc cuThreadExchangeStreamCaptureMode \
    cuModuleLoadData cuModuleGetFunction cuLaunchKernel";

fn unsupported(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unsupported, cause)
}

/// Opens the driver library that cudarc calls. cudarc's own handle cannot be used, because cudarc
/// has no handle when another crate, such as candle, makes it link the driver at build time.
pub(super) fn driver() -> Result<&'static Library> {
    static DRIVER: OnceLock<std::result::Result<Library, &str>> = OnceLock::new();
    DRIVER.get_or_init(crate::process::open_cuda_driver).as_ref().map_err(unsupported)
}

/// Loads and initialises the driver, and returns the number of GPUs.
fn load() -> Result<usize> {
    let driver = driver()?;
    // SAFETY: the symbols are not used.
    let missing = |name: &&str| unsafe { driver.get::<*const c_void>(*name) }.is_err();
    if let Some(name) = SYMBOLS.split_whitespace().find(missing) {
        return Err(unsupported(format!(
            "the CUDA driver has no {name}: install a driver for CUDA 11.4 or later"
        )));
    }
    let count = result::init().and_then(|()| result::device::get_count());
    let error = match count.doing("find a GPU") {
        Ok(count @ 1..) => return Ok(count as usize),
        Ok(_) => unsupported("CUDA finds no GPU"),
        Err(error) => error.with_kind(ErrorKind::Unsupported),
    };
    Err(error.with_note("check nvidia-smi and CUDA_VISIBLE_DEVICES"))
}

/// How many GPUs this process can see: at least one, or else an error that says why not.
pub fn device_count() -> Result<usize> {
    static COUNT: OnceLock<Result<usize>> = OnceLock::new();
    COUNT.get_or_init(load).clone()
}

/// The GPU of the rank with this index on its machine. A scheduler may show each rank only its own
/// GPU, so the index wraps around if there are fewer GPUs than ranks.
pub fn ordinal_for(local_rank: usize) -> Result<usize> {
    Ok(local_rank % device_count()?)
}

/// The newest CUDA that the driver supports, as major and minor.
pub fn driver_version() -> Result<(u32, u32)> {
    device_count()?;
    let mut code = 0;
    // SAFETY: the driver is loaded, and `code` is a place for an int.
    unsafe { sys::cuDriverGetVersion(&mut code) }.result().doing("tell its version")?;
    let major = code as u32 / 1000;
    let minor = code as u32 % 1000 / 10;
    Ok((major, minor))
}

/// One GPU's primary context, which the CUDA runtime, NCCL and frameworks all share. It lasts as
/// long as the process.
#[derive(Debug)]
pub struct Gpu {
    pub(super) context: Arc<CudaContext>,
    default: Arc<CudaStream>,
    /// For allocations, and for copies of memory that is ready. This stream never waits for another
    /// stream, so the host can wait for it without a deadline.
    pub(super) copies: Arc<CudaStream>,
    spare_untimed_events: Mutex<Vec<CudaEvent>>,
    spare_timed_events: Mutex<Vec<CudaEvent>>,
    /// Blocks of pinned memory that are not in use.
    pub(super) pinned: Mutex<Vec<&'static mut [u8]>>,
    /// The copies that are queued on each stream, oldest first.
    pub(super) copying: Mutex<BTreeMap<usize, VecDeque<QueuedCopy>>>,
    /// The memory pool, which is made at the first allocation.
    pub(super) pool: Mutex<Option<Pool>>,
    /// The library's kernels, which are loaded at their first use.
    pub(super) kernels: OnceLock<Result<Kernels>>,
}

impl Gpu {
    /// The GPU with this ordinal. Fails with `Unsupported` if it cannot be used.
    pub fn get(ordinal: usize) -> Result<&'static Self> {
        static GPUS: Mutex<BTreeMap<usize, &Gpu>> = Mutex::new(BTreeMap::new());
        let mut gpus = lock(&GPUS);
        if let Some(gpu) = gpus.get(&ordinal) {
            return Ok(gpu);
        }
        let last = device_count()? - 1;
        if ordinal > last {
            let cause = format!("there is no cuda:{ordinal}: this process sees GPUs 0 to {last}");
            return Err(unsupported(cause));
        }
        let gpu = Self::open(ordinal)
            .doing(&format!("open cuda:{ordinal}"))
            .map_err(|error| error.with_kind(ErrorKind::Unsupported))?;
        Ok(gpus.entry(ordinal).or_insert(Box::leak(Box::new(gpu))))
    }

    fn open(ordinal: usize) -> DriverResult<Self> {
        let context = CudaContext::new(ordinal)?;
        // SAFETY: event tracking is off only while this new `CudaContext` has no memory to track.
        // Tracking is turned off because cudarc would otherwise wait for the whole device before it
        // made the context's first stream.
        let copies = unsafe {
            context.disable_event_tracking();
            let copies = context.new_stream();
            context.enable_event_tracking();
            copies?
        };
        Ok(Self {
            default: context.default_stream(),
            context,
            copies,
            spare_untimed_events: Mutex::default(),
            spare_timed_events: Mutex::default(),
            pinned: Mutex::default(),
            copying: Mutex::default(),
            pool: Mutex::default(),
            kernels: OnceLock::new(),
        })
    }

    /// The events of this kind that are not in use.
    pub(super) fn spare_events(&self, timing: Timing) -> &Mutex<Vec<CudaEvent>> {
        match timing {
            Timing::Untimed => &self.spare_untimed_events,
            Timing::Timed => &self.spare_timed_events,
        }
    }

    /// Which GPU this is.
    pub fn device(&self) -> Device {
        Device::Cuda(self.context.ordinal())
    }

    /// The product's name.
    pub fn name(&self) -> Result<String> {
        self.context.name().doing("name the GPU")
    }

    /// What tells this GPU, or this MIG instance, from every other.
    pub fn uuid(&self) -> Result<[u8; 16]> {
        let mut uuid = sys::CUuuid { bytes: [0; 16] };
        // SAFETY: `uuid` is a place for the result, and the device is open.
        let code = unsafe { sys::cuDeviceGetUuid_v2(&mut uuid, self.context.cu_device()) };
        code.result().doing("identify the GPU").map(|()| bytemuck::cast(uuid.bytes))
    }

    /// The GPU's compute capability as one number, such as 90 for version 9.0.
    pub fn capability(&self) -> Result<u32> {
        let (major, minor) = self.context.compute_capability().doing("describe the GPU")?;
        Ok((10 * major + minor) as u32)
    }

    /// Whether this GPU is connected to an NVSwitch that can reduce data, by the test that NCCL
    /// uses.
    pub fn has_reducing_switch(&self) -> bool {
        // `CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED`. cudarc's enum lacks it when built for CUDA 11.
        const MULTICAST_SUPPORTED: c_int = 132;
        type GetAttribute = unsafe extern "C" fn(*mut c_int, c_int, sys::CUdevice) -> c_int;
        let Ok(driver) = driver() else { return false };
        let mut value = 0;
        // SAFETY: this is the declaration in `cuda.h`, and `value` is a place for the result. A
        // driver that does not know the attribute fails, and leaves `value` at 0.
        unsafe {
            if let Ok(get) = driver.get::<GetAttribute>("cuDeviceGetAttribute") {
                get(&mut value, MULTICAST_SUPPORTED, self.context.cu_device());
            }
        }
        value != 0
    }

    /// The GPU's PCI domain, bus and device, which the MIG instances of one GPU share.
    pub fn pci_address(&self) -> Result<[i32; 3]> {
        use sys::CUdevice_attribute::*;
        let part = |attribute| self.context.attribute(attribute).doing("describe the GPU");
        Ok([
            part(CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?,
            part(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?,
            part(CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?,
        ])
    }

    /// Makes this the calling thread's GPU.
    pub fn bind(&self) -> Result<()> {
        self.context.bind_to_thread().doing("select the GPU")
    }

    /// Runs `call`, in which another library synchronizes or frees on this GPU. Without this
    /// wrapper, a synchronize or a free would invalidate a CUDA graph that any thread is capturing.
    pub fn beside_captures(&self, call: impl FnOnce()) {
        // If the GPU has failed, the other library will report that.
        _ = self.bind();
        relaxed(call);
    }

    /// A stream that does not wait for the default stream.
    pub fn new_stream(&'static self) -> Result<DeviceStream> {
        Ok(self.stream(self.context.new_stream().doing("make a stream")?))
    }

    pub(crate) fn default_stream(&'static self) -> DeviceStream {
        self.stream(self.default.clone())
    }

    /// Wraps one of this GPU's streams. It asks the driver nothing, and assumes that the stream is
    /// not capturing a graph.
    pub(super) fn stream(&'static self, inner: RawStream) -> DeviceStream {
        DeviceStream { gpu: self, inner, capture: Capture::None, is_proxy: false }
    }

    /// Borrows a `CUstream` that another library owns.
    ///
    /// # Safety
    ///
    /// `stream` is of this context, and outlives the result.
    pub(crate) unsafe fn wrap_stream(&self, stream: *mut c_void) -> RawStream {
        // SAFETY: the caller's promise.
        unsafe { self.context.wrap_borrowed_stream(stream.cast()) }
    }

    /// Copies to the start of `to`, which no stream may be using, and waits.
    pub fn upload(&self, to: Span<'_>, from: &[u8]) -> Result<()> {
        let to = to.slice(0..from.len()).address();
        // SAFETY: the source and the target are live and long enough. `copy_now` waits for the
        // copy, so the copy ends before the borrows do.
        self.copy_now(from.len(), |stream| unsafe { result::memcpy_htod_async(to, from, stream) })
    }

    /// Copies from the start of `from`, which no stream may be writing, and waits.
    pub fn download(&self, to: &mut [u8], from: Span<'_>) -> Result<()> {
        let from = from.slice(0..to.len()).address();
        // SAFETY: as in `upload`.
        self.copy_now(to.len(), |stream| unsafe { result::memcpy_dtoh_async(to, from, stream) })
    }

    /// Sets bytes that no stream may be using to 0, and waits.
    pub(crate) fn clear(&self, bytes: Span<'_>) -> Result<()> {
        let (to, len) = (bytes.address(), bytes.len());
        // SAFETY: as in `upload`.
        self.copy_now(len, |stream| unsafe { result::memset_d8_async(to, 0, len, stream) })
    }

    /// Calls `queue` to put a copy or a fill on the `copies` stream, and waits for that work. `len`
    /// is the number of bytes involved. If it is 0, nothing is queued.
    fn copy_now(
        &self,
        len: usize,
        queue: impl FnOnce(sys::CUstream) -> DriverResult<()>,
    ) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        self.bind()?;
        let stream = self.copies.cu_stream();
        // SAFETY: the stream lasts as long as the process.
        let copy = || queue(stream).and_then(|()| unsafe { result::stream::synchronize(stream) });
        relaxed(copy).doing("copy between the host and the GPU")
    }
}
