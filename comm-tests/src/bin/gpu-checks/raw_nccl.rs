//! An all-reduce beside NCCL's own, on a blocking communicator of the same ranks in the same processes.
//! The figures are printed, and judged by no check.

use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::time::Instant;

use comm_api::prelude::*;
use cudarc::driver::{CudaSlice, CudaStream, DevicePtrMut};
use libloading::Library;

use crate::graphs::untracked_streams;
use crate::{Check, Rank, Result, values};

pub const CHECKS: &[Check] = &[("host-time", host_time), ("bandwidth", bandwidth)];

/// `ncclUniqueId`.
#[repr(C)]
struct Id([u8; 128]);

type Comm = *mut c_void;
type Init = unsafe extern "C" fn(*mut Comm, c_int, Id, c_int, *const c_void) -> c_int;
type AllReduce = unsafe extern "C" fn(u64, u64, usize, c_int, c_int, Comm, *mut c_void) -> c_int;

const INT32: c_int = 2;
const MAX: c_int = 2;

/// A communicator of NCCL's own.
pub struct Raw {
    library: Library,
    comm: Comm,
    all_reduce: AllReduce,
}

// SAFETY: any thread may use a communicator, and the checks take turns with it.
unsafe impl Send for Raw {}
// SAFETY: as above.
unsafe impl Sync for Raw {}

fn succeeded(code: c_int) -> Result {
    if code == 0 { Ok(()) } else { Err(format!("raw NCCL returned {code}").into()) }
}

impl Raw {
    pub fn new(rank: &Rank) -> Result<Self> {
        let path = comm_nccl::path().ok_or("there is no NCCL")?;
        let (mut id, mut comm) = (Id([0; 128]), null_mut());
        // SAFETY: `init` has loaded this library already, and the declarations are those of `nccl.h`.
        unsafe {
            let library = Library::new(path.as_os_str())?;
            if rank.index == 0 {
                let unique_id =
                    library.get::<unsafe extern "C" fn(*mut Id) -> c_int>("ncclGetUniqueId");
                succeeded(unique_id?(&mut id))?;
            }
            rank.comm.broadcast(&mut id.0, 0)?;
            let init = library.get::<Init>("ncclCommInitRankConfig")?;
            succeeded(init(&mut comm, rank.size as c_int, id, rank.index as c_int, null()))?;
            Ok(Self { all_reduce: *library.get("ncclAllReduce")?, library, comm })
        }
    }

    /// Takes the maximum.
    pub fn all_reduce(&self, stream: &CudaStream, data: &mut CudaSlice<i32>) -> Result {
        let (count, (at, _use)) = (data.len(), data.device_ptr_mut(stream));
        let on = stream.cu_stream().cast();
        // SAFETY: the buffer has these elements, and is used and freed in this stream's order.
        succeeded(unsafe { (self.all_reduce)(at, at, count, INT32, MAX, self.comm, on) })
    }

    pub fn destroy(self) -> Result {
        self.end("ncclCommDestroy")
    }

    pub fn abort(self) -> Result {
        self.end("ncclCommAbort")
    }

    fn end(self, function: &str) -> Result {
        // SAFETY: both callers' functions are declared so in `nccl.h`, and this is the communicator's last use.
        succeeded(unsafe {
            self.library.get::<unsafe extern "C" fn(Comm) -> c_int>(function)?(self.comm)
        })
    }
}

/// Seconds for each call, as the median of some batches.
#[derive(Clone, Copy)]
struct Times {
    to_queue: f64,
    to_finish: f64,
}

/// Times raw NCCL, and then each communicator on its stream. They take turns, a batch at a time.
fn measure<const N: usize>(
    rank: &Rank,
    raw: &Raw,
    ways: [(&AnyCommunicator, &Arc<CudaStream>); N],
    (len, calls, batches): (usize, usize, usize),
) -> Result<[Times; N]> {
    let mut samples = [(); N].map(|()| (Vec::new(), Vec::new()));
    // The first batch connects, and is not counted.
    for batch in 0..=batches {
        for (index, (comm, stream)) in ways.into_iter().enumerate() {
            let mut data = stream.clone_htod(&values(rank.index, len))?;
            stream.synchronize()?;
            rank.comm.barrier()?;
            let start = Instant::now();
            for _ in 0..calls {
                match index {
                    0 => raw.all_reduce(stream, &mut data)?,
                    _ => comm.all_reduce(&mut data, ReduceOp::Max)?,
                }
            }
            let queued = start.elapsed();
            stream.synchronize()?;
            if batch > 0 {
                samples[index].1.push(start.elapsed().as_secs_f64() / calls as f64);
                samples[index].0.push(queued.as_secs_f64() / calls as f64);
            }
            assert!(stream.clone_dtoh(&data)? == values(rank.size - 1, len));
        }
    }
    let median = |mut all: Vec<f64>| *all.select_nth_unstable_by(batches / 2, f64::total_cmp).1;
    Ok(samples.map(|(queued, done)| Times { to_queue: median(queued), to_finish: median(done) }))
}

fn host_time(rank: &Rank) -> Result {
    let (raw, [own, per_thread]) = (Raw::new(rank)?, untracked_streams(rank)?);
    let (world, group) = (&rank.comm, &rank.comm.duplicate()?);
    let ways = [(world, &own), (world, &own), (world, &per_thread), (group, &own)];
    let times = measure(rank, &raw, ways, (2, 32, 7))?;
    let [nccl, ours, on_per_thread, on_group] = times.map(|times| times.to_queue * 1e6);
    if rank.index == 0 {
        println!(
            "figure: host time of an 8 B all-reduce: raw NCCL {nccl:.1} us, ours {:+.1}, per-thread {:+.1}, group {:+.1}",
            ours - nccl,
            on_per_thread - nccl,
            on_group - nccl,
        );
    }
    raw.destroy()
}

fn bandwidth(rank: &Rank) -> Result {
    let (raw, [own, _]) = (Raw::new(rank)?, untracked_streams(rank)?);
    for (mebibytes, calls) in [(1, 16), (32, 2)] {
        let [nccl, ours] =
            measure(rank, &raw, [(&rank.comm, &own); 2], (mebibytes << 18, calls, 3))?;
        if rank.index == 0 {
            println!(
                "figure: bandwidth of a {mebibytes} MiB all-reduce: raw NCCL {:.2} GB/s, ours {:.1}% of that",
                (mebibytes << 20) as f64 / nccl.to_finish / 1e9,
                100.0 * nccl.to_finish / ours.to_finish,
            );
        }
    }
    raw.destroy()
}
