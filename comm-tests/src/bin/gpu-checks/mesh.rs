//! A seeded run on a 2 x 2 mesh, in which one rank has a fault at one kernel.
//!
//! Each call takes the last one's output, along either axis. Each rank then reads the outputs in order until
//! it gets an error, and says how far it got. A wrong value before that is the failure that this looks for.

use std::sync::Arc;
use std::time::Duration;

use comm_api::parallel::Mesh;
use comm_api::prelude::*;
use comm_tests::harness::simulator::inject;
use comm_tests::mesh_plan::{Call, Fault, Plan, RANKS, Reader};
use cudarc::driver::{CudaSlice, CudaStream, DeviceSlice};
use rustix::process::{Signal, getpid, kill_process};

use crate::failures::{SHORT, connect};
use crate::simulated::wish;
use crate::{Check, LEN, Rank, Result, values};

pub const CHECKS: &[Check] = &[("mesh", mesh)];

/// Only the rank with the fault has a short deadline, so the others depend on its news.
const PATIENT: Duration = Duration::from_secs(100);

enum Output {
    Tensor(Tensor),
    Slice(CudaSlice<i32>),
}

/// The wish is the seed.
fn mesh(rank: &Rank) -> Result {
    let plan = Plan::new(wish()?.parse()?);
    let mesh = Mesh::new(&rank.comm, &[("across", 2), ("within", 2)])?;
    let axes = [mesh.axis("across")?.comm(), mesh.axis("within")?.comm()];
    let stream = rank.context()?.new_stream()?;
    let reader = plan.readers[rank.index];
    let mut outputs = Vec::new();
    for _ in 0..=plan.calls.len() {
        outputs.push(match reader {
            Reader::Tensor | Reader::ViewOfTensor => {
                Output::Tensor(rank.tensor(LEN, rank.device())?)
            }
            _ => Output::Slice(stream.clone_htod(&rank.values())?),
        });
    }
    for axis in axes {
        connect(axis, rank.device())?;
    }
    rank.comm.barrier()?;

    let queued = queue(rank, &plan, axes, &mut outputs);
    println!("queued");
    if rank.index == plan.victim {
        // Time for the peers to queue their calls too, and for the test to cut the network.
        match plan.fault {
            Fault::Abort => {
                std::thread::sleep(SHORT);
                axes[plan.calls[plan.faulty_call].axis].abort("enough");
            }
            Fault::Kill => {
                std::thread::sleep(SHORT);
                kill_process(getpid(), Signal::KILL)?;
            }
            Fault::Stall | Fault::NetworkError => {}
        }
    }
    let has_aborted = rank.index == plan.victim && plan.fault == Fault::Abort;
    match queued {
        Err(error) => println!("told while queuing: {error}"),
        Ok(()) if has_aborted => println!("told by its own abort"),
        Ok(()) => read(rank, &plan, axes, &stream, &outputs),
    }
    // One communicator may fail after the other's error has been given.
    for axis in axes {
        _ = axis.synchronize();
    }
    stream.context().synchronize()?;
    println!("the streams go on");
    Ok(())
}

fn queue(rank: &Rank, plan: &Plan, axes: [&AnyCommunicator; 2], outputs: &mut [Output]) -> Result {
    for (index, call) in plan.calls.iter().enumerate() {
        let is_faulty = rank.index == plan.victim && index == plan.faulty_call;
        if is_faulty {
            inject(if plan.fault == Fault::NetworkError { "async-error@1" } else { "stall@1" });
        }
        let is_overdue = is_faulty && plan.fault == Fault::Stall;
        let comm = axes[call.axis].with_timeout(if is_overdue { SHORT } else { PATIENT });
        match &mut outputs[index..=index + 1] {
            [Output::Tensor(from), Output::Tensor(to)] => make(&comm, call, to, from)?,
            [Output::Slice(from), Output::Slice(to)] => make(&comm, call, to, from)?,
            _ => unreachable!("a rank has one kind of buffer"),
        }
    }
    Ok(())
}

fn make<B: BufferMut>(comm: &AnyCommunicator, call: &Call, to: &mut B, from: &B) -> Result {
    let peer = 1 - comm.rank();
    if call.is_swap {
        comm.send_recv(to, peer, from, peer)?;
    } else {
        comm.all_reduce_into(to, from, ReduceOp::Sum)?;
    }
    Ok(())
}

fn read(
    rank: &Rank,
    plan: &Plan,
    axes: [&AnyCommunicator; 2],
    stream: &Arc<CudaStream>,
    outputs: &[Output],
) {
    let reader = plan.readers[rank.index];
    let mut expected: Vec<Vec<i32>> = (0..RANKS).map(|rank| values(rank, LEN)).collect();
    for (index, (call, output)) in plan.calls.iter().zip(&outputs[1..]).enumerate() {
        expected = (0..RANKS).map(|rank| call.result(rank, &expected)).collect();
        let fetch = || -> Result<Vec<i32>> {
            if reader == Reader::SliceAfterSynchronize {
                axes[call.axis].synchronize()?;
                axes[1 - call.axis].synchronize()?;
            }
            Ok(match output {
                Output::Tensor(tensor) if reader == Reader::Tensor => tensor.to_vec()?,
                Output::Tensor(tensor) => {
                    let view = tensor.as_cuda_view::<i32>()?;
                    view.stream().clone_dtoh(&view)?
                }
                Output::Slice(slice) => stream.clone_dtoh(slice)?,
            })
        };
        match fetch() {
            Ok(got) if got == expected[rank.index] => {}
            Ok(got) => println!("WRONG: output {index} begins with {}", got[0]),
            Err(error) => return println!("told at output {index}: {error}"),
        }
    }
    println!("read every output");
}
