//! Checks what is particular to GPU buffers, on any backend and under any launcher:
//!
//! ```text
//! commctl run -n 2 -- gpu-checks [NAME..]
//! ```
//!
//! A name is that of a check, or of a module's checks. With none it runs `streams`, `memory`, `messages`,
//! `per-thread` and `graphs`, which hold on real GPUs too. So do the `CHECKS` of `failures`, `kernels`,
//! `probes`, `raw_nccl`, `for_torch`, `threads` and `worlds`. The rest look into the simulator or inject faults.
//! All of those are run one by one.

mod failures;
mod for_torch;
mod graphs;
mod hangs;
mod kernels;
mod memory;
mod mesh;
mod messages;
mod per_thread;
mod probes;
mod raw_nccl;
mod resources;
mod simulated;
mod stale;
mod streams;
mod tensors;
mod threads;
mod worlds;

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use comm_api::prelude::*;
use comm_api::{BackendKind, Config, Device};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, result};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;
type Check = (&'static str, fn(&Rank) -> Result);

const LEN: usize = 1000;
const LEAST_RANKS: &[(&str, usize)] = &[
    ("exchange-meets-single-calls", 2),
    ("exchange-with-a-late-peer", 3),
    ("graph-of-a-pipeline-step", 2),
    ("graph-of-one-end-only", 2),
    ("graph-on-one-rank-only", 2),
];

/// These hold a stream, so they run first, and in this order. The destroy of a group that an earlier check
/// has dropped would wait for that stream, and would block the driver meanwhile.
const HOLDING: &[&str] =
    &["messages-behind-queued-work", "per-thread-independent", "graph-beside-queued-work"];

struct Rank {
    comm: AnyCommunicator,
    index: usize,
    size: usize,
    ordinal: usize,
}

impl Rank {
    fn device(&self) -> Device {
        Device::Cuda(self.ordinal)
    }

    /// The ranks before and after this one, in a ring.
    fn neighbours(&self) -> (usize, usize) {
        ((self.index + self.size - 1) % self.size, (self.index + 1) % self.size)
    }

    /// A new handle on the primary context. cudarc orders its slices only once it has a stream.
    fn context(&self) -> Result<Arc<CudaContext>> {
        Ok(CudaContext::new(self.ordinal)?)
    }

    fn tensor(&self, len: usize, device: Device) -> Result<Tensor> {
        Ok(Tensor::from_vec(values(self.index, len), &[len])?.to_device(device)?)
    }

    /// Zeros that become this rank's values only after `stream` has idled for a while.
    fn slowly_filled(&self, stream: &Arc<CudaStream>) -> Result<CudaSlice<i32>> {
        extern "C" fn idle(_: *mut c_void) {
            std::thread::sleep(Duration::from_millis(30));
        }
        let (mut slice, source) = (stream.alloc_zeros(LEN)?, stream.clone_htod(&self.values())?);
        // SAFETY: the stream is live, and the function uses neither its argument nor CUDA.
        unsafe {
            result::stream::launch_host_function(stream.cu_stream(), idle, std::ptr::null_mut())
        }?;
        stream.memcpy_dtod(&source, &mut slice)?;
        Ok(slice)
    }

    fn values(&self) -> Vec<i32> {
        values(self.index, LEN)
    }

    fn sums(&self, len: usize) -> Vec<i32> {
        let add =
            |sums: Vec<i32>, terms: Vec<i32>| sums.iter().zip(terms).map(|(a, b)| a + b).collect();
        (0..self.size).map(|rank| values(rank, len)).fold(vec![0; len], add)
    }

    /// What every rank's values make in rank order.
    fn gathered(&self, len: usize) -> Vec<i32> {
        (0..self.size).flat_map(|rank| values(rank, len)).collect()
    }
}

fn values(rank: usize, len: usize) -> Vec<i32> {
    (1..=len).map(|index| (index * 8 + rank) as i32).collect()
}

fn select(names: &[String], backend: BackendKind) -> Result<Vec<Check>> {
    let captured = if backend == BackendKind::Nccl { graphs::CHECKS } else { &[] };
    let modules = [
        ("streams", streams::CHECKS),
        ("memory", memory::CHECKS),
        ("messages", messages::CHECKS),
        ("per-thread", per_thread::CHECKS),
        ("graphs", &[graphs::REFUSALS, captured].concat()),
    ];
    let usual = modules.map(|(_, checks)| checks).concat();
    if names.is_empty() {
        return Ok(usual);
    }
    let on_hardware = [
        failures::CHECKS,
        graphs::ENDINGS,
        kernels::CHECKS,
        probes::CHECKS,
        raw_nccl::CHECKS,
        for_torch::CHECKS,
        threads::CHECKS,
        worlds::CHECKS,
    ];
    let simulated = [
        hangs::CHECKS,
        kernels::SIMULATED,
        mesh::CHECKS,
        resources::CHECKS,
        simulated::CHECKS,
        stale::CHECKS,
        tensors::CHECKS,
        threads::SIMULATED,
    ];
    let all = [usual, on_hardware.concat(), simulated.concat()].concat();
    let find = |name: &String| {
        let module = modules.iter().find(|module| module.0 == name).map(|module| module.1.to_vec());
        let check = all.iter().find(|check| check.0 == name).map(|check| vec![*check]);
        module.or(check).ok_or_else(|| format!("there is no check {name}"))
    };
    Ok(names.iter().map(find).collect::<std::result::Result<Vec<_>, _>>()?.concat())
}

/// Leaves out the checks that need more `ranks`, and puts those that hold a stream first.
fn in_running_order(mut checks: Vec<Check>, ranks: usize) -> Vec<Check> {
    for (name, least) in LEAST_RANKS.iter().filter(|(_, least)| ranks < *least) {
        for _ in checks.extract_if(.., |check| check.0 == *name) {
            println!("skipped {name}: it needs {least} ranks");
        }
    }
    checks.sort_by_key(|check| {
        HOLDING.iter().position(|name| *name == check.0).unwrap_or(HOLDING.len())
    });
    checks
}

fn main() -> Result {
    let names: Vec<String> = std::env::args().skip(1).collect();
    let is_named = |start| names.iter().any(|name| name.starts_with(start));
    let config = Config::new().check(!is_named("unchecked")).reproducible(is_named("reproducible"));
    let comm = comm_api::init_with(config)?;
    let Device::Cuda(ordinal) = comm_tests::harness::own_gpu(&comm) else { unreachable!() };
    let rank = Rank { index: comm.rank(), size: comm.size(), ordinal, comm };
    if rank.index == 0 {
        comm_api::selection()
            .inspect(|selection| println!("{selection}\nmet at {}", selection.channel));
    }
    let checks = in_running_order(select(&names, rank.comm.backend())?, rank.size);
    for (name, check) in &checks {
        check(&rank).map_err(|error| format!("{name} failed on rank {}: {error}", rank.index))?;
    }
    let (count, index, backend) = (checks.len(), rank.index, rank.comm.backend());
    println!("{count} GPU checks passed on rank {index} of {backend}");
    Ok(())
}
