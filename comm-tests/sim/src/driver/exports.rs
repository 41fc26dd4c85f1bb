//! The `cu*` functions. Handles are integers, and out-pointers are `Option<&mut _>`, which have
//! the ABI of the pointers in `cuda.h`.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::capture::{self, submit};
use super::kernels::{Function, Grid, Module, load_module};
use super::memory::{Access, is_device};
use super::streams::{Event, Mark, gpu, synchronize, synchronize_device};
use super::*;
use crate::control::{add, fires, setting, violation};

type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

const FIRST_CONTEXT: usize = 0xc000;
const PCI_BUS_ID: c_int = 33;
const PCI_DEVICE_ID: c_int = 34;
const PCI_DOMAIN_ID: c_int = 50;
const CAPABILITY_MAJOR: c_int = 75;
const CAPABILITY_MINOR: c_int = 76;
const MEMORY_POOLS_SUPPORTED: c_int = 115;
const MULTICAST_SUPPORTED: c_int = 132;
const STREAM_NON_BLOCKING: c_uint = 1;
const EVENT_DISABLE_TIMING: c_uint = 2;

/// The calls that a capture's mode may forbid. NVIDIA publishes no list, so this errs on the harsh side.
const UNSAFE_IN_CAPTURE: &[&str] = &[
    "cuEventElapsedTime",
    "cuEventQuery",
    "cuEventSynchronize",
    "cuMemAllocAsync",
    "cuMemAllocFromPoolAsync",
    "cuMemAlloc_v2",
    "cuMemFreeAsync",
    "cuMemFreeHost",
    "cuMemFree_v2",
    "cuMemHostAlloc",
    "cuMemPoolCreate",
    "cuModuleLoadData",
    "cuStreamSynchronize",
];

/// `CUDA_MEMCPY2D`.
#[repr(C)]
struct Copy2D {
    from: Side,
    to: Side,
    width: usize,
    height: usize,
}

#[repr(C)]
struct Side {
    x: usize,
    y: usize,
    kind: c_uint,
    host: usize,
    device: u64,
    array: usize,
    pitch: usize,
}

static INITIALIZED: AtomicBool = AtomicBool::new(false);
static NEXT_EVENT: AtomicUsize = AtomicUsize::new(0xe000_0000);

fn put<T>(out: Out<T>, value: T) -> Result<(), Code> {
    out.ok_or(INVALID_VALUE)?.write(value);
    Ok(())
}

fn call(name: &'static str, body: impl FnOnce() -> Result<(), Code>) -> Code {
    if let Ok(device) = current() {
        contention::enter(name, device);
    }
    if fires(name) {
        return if name.contains("Alloc") { OUT_OF_MEMORY } else { LAUNCH_FAILED };
    }
    let anytime = ["cuInit", "cuDriverGetVersion", "cuGetErrorName", "cuGetErrorString"];
    if !INITIALIZED.load(SeqCst) && !anytime.contains(&name) {
        return NOT_INITIALIZED;
    }
    let allowed =
        if UNSAFE_IN_CAPTURE.contains(&name) { gpu().captures.check_mode() } else { Ok(()) };
    allowed.and_then(|()| body()).err().unwrap_or(0)
}

macro_rules! exports {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> Code {
            call(stringify!($name), || $body)
        }
    )*};
}

fn device(ordinal: c_int) -> Result<usize, Code> {
    usize::try_from(ordinal).ok().filter(|&n| n < VISIBLE.len()).ok_or(INVALID_DEVICE)
}

fn stream(handle: usize) -> Result<usize, Code> {
    // Only the default streams take their meaning from the thread's context.
    let device = if handle <= 2 { current()? } else { 0 };
    let stream = gpu().stream(handle, device)?;
    contention::wait_for_room(stream);
    Ok(stream)
}

fn recorded(event: usize) -> Option<(Mark, Arc<OnceLock<Instant>>)> {
    let gpu = gpu();
    gpu.events.get(&event).unwrap_or_else(|| violation("use of a destroyed event")).recorded.clone()
}

fn on_device(name: &str, address: u64, len: usize) {
    if len > 0 && !is_device(address) {
        violation(format!("{name}: {address:#x} is not device memory"));
    }
}

fn copy(name: &'static str, to: u64, from: u64, len: usize, stream: usize) -> Result<(), Code> {
    let accesses = [Access::read(from, len), Access::write(to, len)];
    submit(stream, move |stream| {
        gpu()
            .launch((name, stream), &accesses, &[], |regions| regions[1].write(&regions[0].read()));
    })
}

fn describe(code: Code) -> (&'static CStr, &'static CStr) {
    match code {
        INVALID_VALUE => (c"CUDA_ERROR_INVALID_VALUE", c"invalid argument"),
        OUT_OF_MEMORY => (c"CUDA_ERROR_OUT_OF_MEMORY", c"out of memory"),
        NO_DEVICE => (c"CUDA_ERROR_NO_DEVICE", c"no CUDA-capable device is detected"),
        INVALID_DEVICE => (c"CUDA_ERROR_INVALID_DEVICE", c"invalid device ordinal"),
        INVALID_CONTEXT => (c"CUDA_ERROR_INVALID_CONTEXT", c"invalid device context"),
        INVALID_HANDLE => (c"CUDA_ERROR_INVALID_HANDLE", c"invalid resource handle"),
        LAUNCH_FAILED => (c"CUDA_ERROR_LAUNCH_FAILED", c"unspecified launch failure"),
        _ => (c"CUDA_ERROR_UNKNOWN", c"unknown error"),
    }
}

exports! {
    fn cuInit(_flags: c_uint) {
        if VISIBLE.is_empty() {
            return Err(NO_DEVICE);
        }
        INITIALIZED.store(true, SeqCst);
        Ok(())
    }
    fn cuDriverGetVersion(out: Out<c_int>) { put(out, *DRIVER_VERSION) }
    fn cuGetErrorName(code: Code, out: Out<*const c_char>) { put(out, describe(code).0.as_ptr()) }
    fn cuGetErrorString(code: Code, out: Out<*const c_char>) { put(out, describe(code).1.as_ptr()) }

    fn cuDeviceGetCount(out: Out<c_int>) { put(out, VISIBLE.len() as c_int) }
    fn cuDeviceGet(out: Out<c_int>, ordinal: c_int) { put(out, device(ordinal)? as c_int) }
    fn cuDeviceGetAttribute(out: Out<c_int>, attribute: c_int, ordinal: c_int) {
        let device = device(ordinal)?;
        match attribute {
            PCI_BUS_ID => put(out, bus(device)),
            PCI_DEVICE_ID | PCI_DOMAIN_ID => put(out, 0),
            CAPABILITY_MAJOR => put(out, *CAPABILITY / 10),
            CAPABILITY_MINOR => put(out, *CAPABILITY % 10),
            MEMORY_POOLS_SUPPORTED => put(out, c_int::from(!fires("no-pools"))),
            MULTICAST_SUPPORTED => put(out, setting("GPU_SIM_NVSWITCH", 0)),
            _ => Err(NOT_SUPPORTED),
        }
    }
    fn cuDeviceGetName(out: Out<[u8; 14]>, len: c_int, ordinal: c_int) {
        device(ordinal)?;
        put(out.filter(|_| len >= 14), *b"Simulated GPU\0")
    }
    fn cuDeviceGetUuid_v2(out: Out<[u8; 16]>, ordinal: c_int) {
        let mut uuid = *b"simulated gpu #0";
        uuid[15] += VISIBLE[device(ordinal)?];
        put(out, uuid)
    }

    fn cuDevicePrimaryCtxRetain(out: Out<usize>, ordinal: c_int) {
        put(out, FIRST_CONTEXT + device(ordinal)?)
    }
    fn cuDevicePrimaryCtxRelease_v2(ordinal: c_int) { device(ordinal).map(drop) }
    fn cuCtxGetCurrent(out: Out<usize>) { put(out, current().map_or(0, |n| FIRST_CONTEXT + n)) }
    fn cuCtxSetCurrent(context: usize) {
        let ordinal = context.wrapping_sub(FIRST_CONTEXT);
        if context != 0 && ordinal >= VISIBLE.len() {
            return Err(INVALID_CONTEXT);
        }
        CURRENT.set((context != 0).then_some(ordinal));
        Ok(())
    }
    fn cuCtxSynchronize() {
        gpu().captures.check_none()?;
        synchronize_device(Some(current()?));
        Ok(())
    }

    fn cuStreamCreate(out: Out<usize>, flags: c_uint) {
        if flags != STREAM_NON_BLOCKING {
            return Err(NOT_SUPPORTED);
        }
        add("streams", 1);
        put(out, gpu().create_stream(current()?))
    }
    fn cuStreamDestroy_v2(handle: usize) {
        let stream = stream(handle)?;
        add("streams", -1);
        gpu().destroy_stream(stream);
        Ok(())
    }
    fn cuStreamSynchronize(handle: usize) {
        let stream = stream(handle)?;
        gpu().check_uncaptured(stream)?;
        gpu().take_turn(stream);
        let end = gpu().end_of(stream);
        synchronize(&end);
        Ok(())
    }
    fn cuStreamWaitEvent(handle: usize, event: usize, _flags: c_uint) {
        let stream = stream(handle)?;
        if fires("skip-wait") || gpu().captures_wait(event, stream)? {
            return Ok(());
        }
        if let Some((mark, _)) = recorded(event) {
            gpu().wait(stream, &mark);
        }
        Ok(())
    }
    fn cuLaunchHostFunc(handle: usize, function: extern "C" fn(usize), data: usize) {
        submit(stream(handle)?, move |stream| {
            gpu().launch(("a host function", stream), &[], &[], move |_| function(data));
        })
    }

    fn cuModuleLoadData(out: Out<&Module>, image: *const c_char) {
        // SAFETY: the caller passes PTX, which is a C string.
        put(out, load_module(unsafe { CStr::from_ptr(image) }, current()?)?)
    }
    fn cuModuleGetFunction(out: Out<&Function>, module: &Module, name: *const c_char) {
        // SAFETY: the caller passes a C string.
        put(out, module.function(unsafe { CStr::from_ptr(name) })?)
    }
    fn cuLaunchKernel(
        function: &Function, blocks: c_uint, grid_y: c_uint, grid_z: c_uint,
        threads: c_uint, block_y: c_uint, block_z: c_uint, shared_bytes: c_uint,
        handle: usize, parameters: &*const u8, extra: usize
    ) {
        let is_flat = [grid_y, grid_z, block_y, block_z] == [1; 4] && shared_bytes == 0 && extra == 0;
        if !is_flat || blocks == 0 || !(1..=1024).contains(&threads) {
            return Err(INVALID_VALUE);
        }
        current()?;
        // SAFETY: each of the simulator's kernels has one parameter, which the caller has passed.
        unsafe { function.launch(Grid { blocks, threads }, *parameters, stream(handle)?) }
    }

    fn cuStreamBeginCapture_v2(handle: usize, mode: c_uint) {
        let stream = stream(handle)?;
        gpu().begin_capture(stream, mode)
    }
    fn cuStreamEndCapture(handle: usize, out: Out<usize>) { put(out, capture::end(stream(handle)?)?) }
    fn cuStreamIsCapturing(handle: usize, out: Out<c_uint>) {
        let stream = stream(handle)?;
        put(out, gpu().capture_status(stream)?)
    }
    fn cuThreadExchangeStreamCaptureMode(mode: &mut c_uint) {
        *mode = capture::MODE.replace(*mode);
        Ok(())
    }
    fn cuGraphInstantiateWithFlags(out: Out<usize>, graph: usize, _flags: u64) {
        put(out, capture::instantiate(graph))
    }
    fn cuGraphLaunch(graph: usize, handle: usize) { capture::launch(graph, stream(handle)?) }
    fn cuGraphDestroy(graph: usize) {
        capture::destroy(graph);
        Ok(())
    }
    fn cuGraphExecDestroy(graph: usize) {
        capture::destroy(graph);
        Ok(())
    }

    fn cuEventCreate(out: Out<usize>, flags: c_uint) {
        let timed = flags & EVENT_DISABLE_TIMING == 0;
        let handle = NEXT_EVENT.fetch_add(1, SeqCst);
        gpu().events.insert(handle, Event { device: current()?, timed, recorded: None });
        add("events", 1);
        put(out, handle)
    }
    fn cuEventDestroy_v2(event: usize) {
        gpu().events.remove(&event).unwrap_or_else(|| violation("an event was destroyed twice"));
        add("events", -1);
        Ok(())
    }
    fn cuEventRecord(event: usize, handle: usize) {
        let stream = stream(handle)?;
        let mut gpu = gpu();
        match gpu.events.get(&event) {
            Some(event) if event.device == gpu.device_of(stream) => {}
            Some(_) => return Err(INVALID_HANDLE),
            None => violation("use of a destroyed event"),
        }
        if gpu.captures_record(event, stream)? {
            return Ok(());
        }
        let time = Arc::new(OnceLock::new());
        let stamp = time.clone();
        let mark = gpu.launch(("an event", stream), &[], &[], move |_| {
            stamp.get_or_init(Instant::now);
        });
        gpu.events.get_mut(&event).unwrap().recorded = Some((mark, time));
        Ok(())
    }
    fn cuEventQuery(event: usize) {
        gpu().captures.check_event(event)?;
        let done = recorded(event).is_none_or(|(mark, _)| gpu().query(&mark));
        if done { Ok(()) } else { Err(NOT_READY) }
    }
    fn cuEventSynchronize(event: usize) {
        gpu().captures.check_event(event)?;
        recorded(event).inspect(|(mark, _)| synchronize(mark));
        Ok(())
    }
    // As in drivers before 12.8, there is no `cuEventElapsedTime_v2`.
    fn cuEventElapsedTime(out: Out<f32>, start: usize, end: usize) {
        let time = |event| {
            gpu().captures.check_event(event)?;
            let (_, time) = recorded(event).ok_or(INVALID_HANDLE)?;
            if !gpu().events[&event].timed {
                return Err(INVALID_HANDLE);
            }
            time.get().copied().ok_or(NOT_READY)
        };
        put(out, (time(end)? - time(start)?).as_secs_f32() * 1e3)
    }

    fn cuMemAlloc_v2(out: Out<u64>, len: usize) {
        if len == 0 {
            return Err(INVALID_VALUE);
        }
        put(out, gpu().memory.allocate(len, Some(current()?))?)
    }
    fn cuMemFree_v2(address: u64) {
        synchronize_device(Some(current()?));
        if address != 0 {
            gpu().memory.free(address);
        }
        Ok(())
    }
    // `CUmemPoolProps` begins with the kind of memory, its handle types, and the kind and number of its place.
    fn cuMemPoolCreate(out: Out<usize>, properties: &[c_int; 22]) {
        let [1, 0, 1, ordinal, rest @ ..] = *properties else { return Err(INVALID_VALUE) };
        device(ordinal)?;
        put(out.filter(|_| rest == [0; 18]), gpu().pools.create())
    }
    fn cuMemPoolSetAttribute(pool: usize, attribute: c_uint, value: *const ()) {
        // SAFETY: the caller passes a value of the attribute's type.
        unsafe { gpu().pools.set(pool, attribute, value) }.ok_or(INVALID_VALUE)
    }
    fn cuMemAllocFromPoolAsync(out: Out<u64>, len: usize, pool: usize, handle: usize) {
        let stream = stream(handle)?;
        put(out, gpu().allocate(len, pool, stream)?)
    }
    fn cuMemAllocAsync(out: Out<u64>, len: usize, handle: usize) {
        let (stream, mut gpu) = (stream(handle)?, gpu());
        let pool = gpu.device_of(stream);
        put(out, gpu.allocate(len, pool, stream)?)
    }
    fn cuMemFreeAsync(address: u64, handle: usize) {
        let stream = stream(handle)?;
        if address != 0 {
            gpu().free(address, stream);
        }
        Ok(())
    }
    fn cuMemHostAlloc(out: Out<u64>, len: usize, _flags: c_uint) {
        current()?;
        put(out.filter(|_| len > 0), gpu().memory.allocate(len, None)?)
    }
    // Like the real one, this waits for all queued work, and so hangs behind a stuck collective.
    fn cuMemFreeHost(address: u64) {
        contention::wait_for_all_work(current()?);
        synchronize_device(None);
        gpu().memory.free(address);
        Ok(())
    }

    fn cuMemsetD8Async(to: u64, byte: u8, len: usize, handle: usize) {
        let stream = stream(handle)?;
        on_device("a fill", to, len);
        submit(stream, move |stream| {
            gpu().launch(("a fill", stream), &[Access::write(to, len)], &[], move |regions| {
                regions[0].write(&vec![byte; len]);
            });
        })
    }
    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, handle: usize) {
        on_device("a device copy", to, len);
        on_device("a device copy", from, len);
        copy("a device copy", to, from, len, stream(handle)?)
    }
    fn cuMemcpy2DAsync_v2(plan: &Copy2D, handle: usize) {
        let (Copy2D { from, to, width, height }, stream) = (plan, stream(handle)?);
        // The manual lets the driver refuse a pitch that `cuMemAllocPitch` would not have chosen.
        let fits = |side: &Side| side.kind == 2 && side.pitch >= *width && side.pitch.is_multiple_of(4);
        if !fits(from) || !fits(to) {
            return Err(INVALID_VALUE);
        }
        for row in 0..*height {
            let start = |side: &Side| side.device + ((side.y + row) * side.pitch + side.x) as u64;
            copy("a strided copy", start(to), start(from), *width, stream)?;
        }
        Ok(())
    }
    fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, len: usize, handle: usize) {
        let stream = stream(handle)?;
        on_device("an upload", to, len);
        if gpu().memory.is_pinned(from as u64) {
            copy("an upload", to, from as u64, len, stream)?;
        } else if len > 0 {
            // SAFETY: the caller passes `len` bytes of pageable memory, ours until we return.
            let data = unsafe { std::slice::from_raw_parts(from, len) }.to_vec();
            gpu().launch(("an upload", stream), &[Access::write(to, len)], &[], move |regions| {
                regions[0].write(&data);
            });
        }
        Ok(())
    }
    fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, len: usize, handle: usize) {
        let stream = stream(handle)?;
        on_device("a download", from, len);
        if gpu().memory.is_pinned(to as u64) {
            copy("a download", to as u64, from, len, stream)?;
        } else if len > 0 {
            let (sender, data) = std::sync::mpsc::channel();
            let source = [Access::read(from, len)];
            let done = gpu().launch(("a download", stream), &source, &[], move |regions| {
                sender.send(regions[0].read()).unwrap();
            });
            synchronize(&done);
            // SAFETY: the caller passes room for `len` bytes, ours until we return.
            unsafe { to.copy_from_nonoverlapping(data.recv().unwrap().as_ptr(), len) };
        }
        Ok(())
    }
}
