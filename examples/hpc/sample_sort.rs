//! Sorts structs across the ranks. They agree on splitters from a sample of the keys, and one all-to-all
//! takes each struct to its rank. No rank is told beforehand how many it will get.

use comm_api::Result;
use comm_api::prelude::*;

const SAMPLES: usize = 16;

/// Any `Pod` can be an element of a buffer.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
struct Particle {
    key: u64,
    position: [f32; 3],
    origin: u32,
}

pub fn run(world: &AnyCommunicator) -> Result<()> {
    let sorted = sort(world, particles_of(world.rank()))?;

    let (mut first, mut total) = (sorted.len(), sorted.len());
    world.exclusive_scan(&mut first, ReduceOp::Sum)?;
    world.all_reduce(&mut total, ReduceOp::Sum)?;
    let mut all: Vec<_> = (0..world.size()).flat_map(particles_of).collect();
    all.sort_by_key(|particle| particle.key);
    assert_eq!(total, all.len(), "particles were lost or repeated");
    assert!(sorted == all[first..][..sorted.len()], "the order is not that of one process");
    assert!(sorted.len() <= 2 * total / world.size(), "this rank has over twice its share");
    Ok(())
}

/// A stable sort: returns this rank's part of the order. Each rank must give at least one particle.
fn sort(world: &AnyCommunicator, mut own: Vec<Particle>) -> Result<Vec<Particle>> {
    own.sort_by_key(|particle| particle.key);
    let samples: Vec<u64> =
        (0..SAMPLES).map(|index| own[index * own.len() / SAMPLES].key).collect();
    let mut keys = vec![0u64; SAMPLES * world.size()];
    world.all_gather_base(&mut keys, &samples)?;
    keys.sort_unstable();

    let splitters: Vec<u64> = keys.into_iter().step_by(SAMPLES).skip(1).collect();
    let mut sizes = vec![0; world.size()];
    for particle in &own {
        sizes[splitters.partition_point(|&splitter| splitter <= particle.key)] += 1;
    }
    let (arrived, _) = world.all_to_all_split(&own, &sizes)?;
    let mut arrived: Vec<Particle> = arrived.into_vec()?;
    arrived.sort_by_key(|particle| particle.key);
    Ok(arrived)
}

/// The ranks start with different numbers of particles, and some keys repeat.
fn particles_of(rank: usize) -> Vec<Particle> {
    let particle = |index: usize| Particle {
        key: ((index + 5_000 * rank) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 53,
        position: [index as f32, rank as f32, 0.5],
        origin: rank as u32,
    };
    (0..1_000 + 150 * (rank % 4)).map(particle).collect()
}
