//! Short programs for what the grid cannot show of structs, `usize` and the dtypes that lack a reduce op.

use std::slice;

use bytemuck::{Pod, Zeroable};
use comm_api::ErrorKind::{InvalidArgument, Mismatch};
use comm_api::prelude::*;
use comm_api::{Device, Result, View};

use super::case::Ranks::{AtLeast, Groups};
use super::cases::Cases;
use super::context::Context;
use crate::reference::is_defined;
use crate::reference::values::mix;

pub(super) fn add(cases: &mut Cases) {
    cases.add_program("usage/struct_buffers", AtLeast(1), struct_buffers);
    cases.add_program("usage/struct_sort", AtLeast(1), struct_sort);
    cases.add_program("usage/usize_is_u64", AtLeast(1), usize_is_u64);
    cases.add_program("refuse/struct_sizes", AtLeast(2), struct_sizes);
    cases.add_program("refuse/struct_messages", Groups(2), struct_messages);
    cases.add_program("refuse/struct_cut_in_two", AtLeast(2), struct_cut_in_two);
    cases.add_program("refuse/undefined_ops", AtLeast(1), undefined_ops);
}

/// More strictly aligned than the allocator's blocks are.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C, align(64))]
struct Item {
    key: u64,
    payload: [u64; 7],
}

fn item(rank: usize, index: usize) -> Item {
    let key = mix((rank << 20 | index) as u64);
    Item { key, payload: std::array::from_fn(|at| key ^ at as u64) }
}

fn on_device<T: Pod + Send + Sync>(cx: &Context, elements: &[T]) -> Result<Tensor> {
    Tensor::from_vec(elements.to_vec(), &[elements.len()])?.into_device(cx.device)
}

/// Every backend takes host memory, so these stay there whatever the device under test.
fn struct_buffers(cx: &mut Context) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    let (last, next, previous) = (ranks - 1, (rank + 1) % ranks, (rank + ranks - 1) % ranks);
    let mut one = item(rank, 0);
    comm.broadcast(slice::from_mut(&mut one), last)?;
    cx.expect_eq(one, item(last, 0));

    let (all, _) = comm.start_all_gather_base(vec![one; ranks], [item(rank, 1)]).wait()?;
    cx.expect_eq(all, (0..ranks).map(|rank| item(rank, 1)).collect());

    let (mut out, input) = ([one; 3], [2, 3].map(|index| item(rank, index)));
    comm.send_recv(&mut out[1..], previous, &View::new(&input, &[2, 1])?, next)?;
    cx.expect_eq(out, [one, item(previous, 2), item(previous, 3)]);
    Ok(())
}

/// A sample sort: the splitters are gathered, and each rank gets the items between two of them.
fn struct_sort(cx: &mut Context) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    let items = |rank| (0..20 + 3 * rank).map(move |index| item(rank, index));
    let sorted = |mut items: Vec<Item>| {
        items.sort_by_key(|item| item.key);
        items
    };
    let own = sorted(items(rank).collect());
    let (samples, _) = comm.all_gather_cat(&own[rank % own.len()..][..1], 0)?;
    let splitters = sorted(samples.into_vec()?);
    let mut sizes = vec![0; ranks];
    own.iter().for_each(|item| sizes[splitters[1..].partition_point(|s| s.key <= item.key)] += 1);

    let (arrived, _) = comm.all_to_all_split(&on_device(cx, &own)?, &sizes)?;
    let mut arrived = arrived.to_device(Device::Cpu)?;
    arrived.as_mut_slice::<Item>()?.sort_by_key(|item| item.key);
    let (all, _) = comm.all_gather_cat(&arrived, 0)?;
    cx.expect_eq((all.dtype(), all.element_size()), (DType::Struct, size_of::<Item>()));
    cx.expect_eq(all.as_slice::<Item>()?, &sorted((0..ranks).flat_map(items).collect()));
    Ok(())
}

fn usize_is_u64(cx: &mut Context) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    let (mut word, mut long, mut signed) =
        (usize::MAX - rank, u64::MAX - rank as u64, -(rank as isize));
    match rank % 2 {
        0 => comm.all_reduce(&mut word, ReduceOp::Min)?,
        _ => comm.all_reduce(&mut long, ReduceOp::Min)?,
    }
    comm.all_reduce(&mut signed, ReduceOp::Min)?;
    cx.expect_eq((word.min(long as usize), signed), (usize::MAX - (ranks - 1), 1 - ranks as isize));

    let (all, _) = comm.all_gather_cat(&[rank], 0)?;
    cx.expect_eq(all.as_slice::<usize>()?, &Vec::from_iter(0..ranks));
    cx.expect(&all, &Vec::from_iter(0..ranks as u64))
}

/// The last rank's elements differ, with the same count or the same bytes in all.
fn struct_sizes(cx: &mut Context) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    let usual = on_device(cx, &[[rank as u32; 3]; 4])?;
    for (odd, name) in [
        (on_device(cx, &[[7u32; 4]; 4])?, "struct(16 bytes)"),
        (on_device(cx, &[[7u32; 4]; 3])?, "struct(16 bytes)"),
        (on_device(cx, &[7f32; 12])?, "f32"),
    ] {
        let mut data = if rank == ranks - 1 { odd } else { usual.clone() };
        let words = ["dtype", "struct(12 bytes)", &format!("rank {} has {name}", ranks - 1)];
        cx.expect_error(comm.broadcast(&mut data, ranks - 1), Mismatch, &words);
        cx.expect_error(comm.all_gather_cat(&data, 0), Mismatch, &words);
        if rank != ranks - 1 {
            cx.expect_eq(data.to_vec::<[u32; 3]>()?, usual.to_vec()?);
        }
    }
    let result = match rank {
        0 => comm.broadcast_vec(&mut vec![[0u8; 4]], 0),
        _ => comm.broadcast_vec(&mut vec![0f32], 0),
    };
    cx.expect_error(result, Mismatch, &["struct(4 bytes)", "f32"]);
    cx.expect_usable()
}

/// A message of structs waits for a receive of the same size of struct.
fn struct_messages(cx: &mut Context) -> Result<()> {
    let (comm, rank, _) = cx.parts();
    let message = [[1u32, 2, 3], [4, 5, 6], [7, 8, 9], [10, 11, 12]];
    if rank == 0 {
        return comm.send(&on_device(cx, &message)?, 1);
    }
    for (mut out, name) in [
        (on_device(cx, &[[0u32; 4]; 4])?, "4 struct(16 bytes)"),
        (on_device(cx, &[[0u32; 4]; 3])?, "3 struct(16 bytes)"),
        (on_device(cx, &[0f32; 12])?, "12 f32"),
    ] {
        cx.expect_error(comm.recv(&mut out, 0), Mismatch, &["4 struct(12 bytes)", name]);
    }
    let received = comm.recv_tensor(0)?;
    cx.expect_error(received.to_vec::<[u32; 4]>(), InvalidArgument, &["12 bytes", "16 bytes"]);
    cx.expect_eq(received.into_vec()?, message.to_vec());
    Ok(())
}

/// The ranks may divide one struct's bytes, but a part is whole elements.
fn struct_cut_in_two(cx: &mut Context) -> Result<()> {
    let (comm, _, ranks) = cx.parts();
    let mut data = on_device(cx, &[[0u8; 60]])?;
    cx.expect_error(comm.all_gather_in_place(&mut data), InvalidArgument, &[ranks.to_string()]);
    cx.expect_usable()
}

fn undefined_ops(cx: &mut Context) -> Result<()> {
    let (comm, ..) = cx.parts();
    for &dtype in DType::ALL.iter().chain(&[DType::Struct]) {
        let mut data = cx.blank(dtype, &[2])?;
        for &op in ReduceOp::ALL.iter().filter(|&&op| !is_defined(dtype, op)) {
            let words = [format!("reduce op {op} is not defined for {dtype}")];
            cx.expect_error(comm.all_reduce(&mut data, op), InvalidArgument, &words);
        }
        cx.expect_blank(&data)?;
    }
    cx.expect_usable()
}
