//! Shared memory is given back: that of many tensors, of lost ranks, and of dropped groups.

use std::fs;
use std::os::unix::fs::MetadataExt;

use comm_api::ErrorKind::PeerLost;
use comm_api::prelude::*;
use comm_api::{Config, Rendezvous, Result};
use comm_tests::harness::path::Path;
use comm_tests::harness::process::{descriptors_of, is_shared_memory, shared_files};
use rustix::process::{Signal, getpid, kill_process};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::marks::{Marks, PATIENCE};
use crate::props::assert_gone;
use crate::scenario::{Rank, Scenario, Stage};

const LOCAL: &[Path] = &[Path::Local];
const MIB: usize = 1 << 20;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("many_small_tensors_share_a_few_mappings", 2, allocate_many).on(LOCAL),
    Scenario::new("a_kept_tensor_keeps_nothing_of_a_killed_rank", 3, outlive_a_rank)
        .on(LOCAL)
        .judged(survivors_pass),
    Scenario::new("a_rank_that_ends_after_its_world_is_freed_too", 2, outlive_the_world).on(LOCAL),
    Scenario::new("groups_are_reused_where_holes_cannot_be_punched", 3, drop_groups)
        .on(&[Path::Threads, Path::Local])
        .prepared(refuse_fallocate),
];

/// The memory of the shared files that this process has open.
fn shared_bytes() -> usize {
    let descriptors = descriptors_of(getpid());
    let ours = descriptors.iter().filter(|(_, target)| is_shared_memory(target));
    ours.map(|(path, _)| fs::metadata(path).unwrap().blocks() as usize * 512).sum()
}

/// The later tensors are too long for any of the holes.
fn allocate_many(rank: &Rank) -> Result<()> {
    let count = if rank.rank() == 0 { 66_000 } else { 0 };
    let mut tensors = Vec::new();
    for number in 0..count {
        let mut tensor = rank.alloc(DType::U32, &[64])?;
        tensor.as_mut_slice()?[63] = number;
        tensors.push((number, tensor));
    }
    tensors.retain(|(number, _)| number % 3 != 0);
    let later: Vec<Tensor> =
        (0..count / 30).map(|_| rank.alloc(DType::U8, &[5000])).collect::<Result<_>>()?;
    let mappings = shared_files(getpid()).len();
    assert!(mappings < 30, "{mappings} mappings for {} tensors", tensors.len() + later.len());
    for (number, tensor) in &tensors {
        assert_eq!(tensor.as_slice::<u32>()?[62..], [0, *number]);
    }
    rank.barrier()
}

/// Another world of the same ranks. It ends with its last handle, unlike that of `init`.
fn connect(rank: &Rank) -> Result<AnyCommunicator> {
    let store = if rank.rank() == 0 {
        let store = Rendezvous::listen("127.0.0.1:0")?;
        rank.marks.write("address", store.address());
        store
    } else {
        Rendezvous::connect(&rank.marks.wait("address"), PATIENCE)?
    };
    let world = comm_api::connect(store.clone(), rank.rank(), rank.size(), Config::new())?;
    rank.barrier().map(|()| world)
}

fn filled(world: &AnyCommunicator, len: usize) -> Result<Tensor> {
    let mut tensor = world.alloc(DType::U8, &[len])?;
    tensor.as_mut_slice()?.fill(world.rank() as u8 + 1);
    world.barrier().map(|()| tensor)
}

fn survivors_pass(stage: &Stage) {
    let outcome = stage.job().run();
    for rank in 0..2 {
        assert!(stage.marks.read(format!("passed.{rank}")).is_some(), "{outcome}");
    }
}

fn outlive_a_rank(rank: &Rank) -> Result<()> {
    let world = connect(rank)?;
    let own = rank.rank();
    let tensor = filled(&world, if own == 2 { 64 * MIB } else { 4096 })?;
    assert!(shared_bytes() > 64 * MIB);
    rank.meet("allocated");
    if own == 2 {
        kill_process(getpid(), Signal::KILL).unwrap();
    }
    assert_eq!(world.barrier().unwrap_err().kind(), PeerLost);
    assert_gone(&rank.marks, 2);
    drop(world);
    rank.marks.set(format!("dropped.{own}"));
    rank.marks.wait(format!("dropped.{}", 1 - own));
    assert!(shared_bytes() < MIB, "{} bytes are held", shared_bytes());
    assert_eq!(tensor.as_slice::<u8>()?, [own as u8 + 1; 4096]);
    rank.marks.set(format!("passed.{own}"));
    rank.marks.wait(format!("passed.{}", 1 - own));
    Ok(())
}

/// Rank 1 exits with its tensor. Its memory goes when rank 0 next joins a world.
fn outlive_the_world(rank: &Rank) -> Result<()> {
    let world = connect(rank)?;
    let tensor = filled(&world, if rank.rank() == 1 { 64 * MIB } else { 4096 })?;
    drop(world);
    rank.meet("dropped");
    if rank.rank() == 1 {
        assert!(tensor.as_slice::<u8>()? == vec![2; 64 * MIB]);
        std::process::exit(0);
    }
    assert_gone(&rank.marks, 1);
    let _next = comm_api::connect(Rendezvous::listen("127.0.0.1:0")?, 0, 1, Config::new())?;
    assert!(shared_bytes() < MIB, "{} bytes are held", shared_bytes());
    assert_eq!(tensor.as_slice::<u8>()?, [1; 4096]);
    Ok(())
}

/// As gVisor does.
fn refuse_fallocate(_: &Marks, _: usize) -> Config {
    let calls = [(libc::SYS_fallocate, Vec::new())].into();
    let refusal = SeccompAction::Errno(libc::EOPNOTSUPP as u32);
    let architecture = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(calls, SeccompAction::Allow, refusal, architecture).unwrap();
    seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
    Config::new()
}

/// Each group fills its slots and channels, and leaves a message that a later group must not find.
fn drop_groups(rank: &Rank) -> Result<()> {
    let before = (rank.rank() + 2) % 3;
    let after = (rank.rank() + 1) % 3;
    let mut at_first = 0;
    for cycle in 0..60u32 {
        let group = rank.duplicate()?;
        let mut data = group.alloc(DType::U32, &[100_000])?;
        group.send_recv(&mut data, before, &vec![cycle; 100_000], after)?;
        group.send(&cycle, after)?;
        group.all_reduce(&mut data, ReduceOp::Sum)?;
        assert!(data.as_slice::<u32>()? == vec![3 * cycle; 100_000]);
        drop(group);
        rank.barrier()?;
        if cycle == 5 {
            at_first = shared_bytes();
        }
    }
    assert!(shared_bytes() < 2 * at_first, "{at_first} bytes became {}", shared_bytes());
    Ok(())
}
