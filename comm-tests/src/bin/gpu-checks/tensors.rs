//! What a GPU's memory holds, and what allocating it costs. These look into the simulator.

use comm_api::ErrorKind;
use comm_api::compose::BufferInfo;
use comm_api::prelude::*;
use comm_tests::harness::simulator::{count, inject};
use cudarc::driver::{CudaStream, DevicePtr, result};

use crate::failures::{SHORT, apart, connect, expect, hold};
use crate::{Check, LEN, Rank, Result};

pub const CHECKS: &[Check] =
    &[("unchecked-bools", unchecked_bools), ("aborted-bools", aborted_bools), ("pool", pool)];

/// The bytes that safe code would be given as bools.
fn bytes(stream: &CudaStream, bools: &impl DevicePtr<bool>) -> Result<Vec<u8>> {
    let (mut bytes, (address, _use)) = (vec![0; bools.len()], bools.device_ptr(stream));
    // SAFETY: the buffer has this many bytes, and a copy to pageable memory is over when this returns.
    unsafe { result::memcpy_dtoh_async(&mut bytes, address, stream.cu_stream()) }?;
    Ok(bytes)
}

/// With checks off, rank 0 broadcasts bytes that the others take for bools.
fn unchecked_bools(rank: &Rank) -> Result {
    let (stream, len) = (rank.context()?.new_stream()?, 600 * LEN + 1);
    let sent: Vec<u8> = (0..len).map(|at| (at % 251) as u8).collect();
    connect(&rank.comm, rank.device())?;
    if rank.index == 0 {
        let mut sent = stream.clone_htod(&sent)?;
        return Ok((0..2).try_for_each(|_| rank.comm.broadcast(&mut sent, 0))?);
    }
    let mut tensor = BufferInfo::new(DType::Bool, &[0], rank.device())?.allocate(&[len])?;
    assert!(bytes(&stream, &tensor.as_cuda_view()?)? == vec![0; len]);
    let mut slice = stream.alloc_zeros::<bool>(len)?;
    rank.comm.broadcast(&mut tensor, 0)?;
    let key = hold(&stream)?;
    rank.comm.broadcast(&mut slice, 0)?;
    drop(key);
    let expected: Vec<u8> = sent.iter().map(|&byte| u8::from(byte != 0)).collect();
    assert!(bytes(&stream, &tensor.as_cuda_view()?)? == expected);
    assert!(bytes(&stream, &slice)? == expected);
    Ok(())
}

/// The receive is aborted at its deadline, and leaves what was in NCCL's buffers.
fn aborted_bools(rank: &Rank) -> Result {
    apart(rank, |comm, _| {
        let stream = rank.context()?.new_stream()?;
        let (comm, mut bools) = (comm.with_timeout(SHORT), stream.alloc_zeros::<bool>(LEN)?);
        let key = (rank.index == 0).then(|| hold(&stream)).transpose()?;
        if rank.index == 0 {
            comm.with_timeout(None).send(&bools, 1)?;
        } else {
            comm.recv(&mut bools, 0)?;
            assert!(comm.synchronize().is_err());
            assert_eq!(bytes(&stream, &bools)?, [1; LEN]);
        }
        rank.comm.barrier()?;
        if key.map(drop).is_some() {
            expect(comm.synchronize(), ErrorKind::PeerLost, "rank 1");
        }
        Ok(())
    })
}

/// A tensor is made while the free of another waits behind a stream that is stopped.
fn pool(rank: &Rank) -> Result {
    inject("short");
    let (stream, input) = (rank.context()?.new_stream()?, rank.tensor(LEN, rank.device())?);
    let (freed, _) = rank.comm.on_stream(stream.clone().into()).all_gather_cat(&input, 0)?;
    let key = hold(&stream)?;
    drop(freed);
    let made = rank.tensor(LEN, rank.device())?;
    drop(key);
    assert_eq!(made.into_vec::<i32>()?, rank.values());
    stream.synchronize()?;
    assert_eq!(count("unmapped-bytes"), 0);
    Ok(())
}
