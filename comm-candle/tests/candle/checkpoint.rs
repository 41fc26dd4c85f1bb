//! Reading shards from safetensors files.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::Linear;
use comm_candle::Checkpoint;
use comm_candle::comm_api::ErrorKind::InvalidArgument;
use comm_candle::layers::{ColumnParallelLinear, RowParallelLinear};
use tempfile::TempDir;

use crate::{assert_close, assert_fails, on_ranks, values};

fn save(folder: &TempDir, file: &str, tensors: &[(&str, &Tensor)]) -> Result<PathBuf> {
    let tensors: HashMap<_, _> = tensors.iter().map(|&(name, it)| (name, it.clone())).collect();
    let path = folder.path().join(file);
    candle_core::safetensors::save(&tensors, &path).map(|()| path)
}

fn open(paths: &[PathBuf]) -> Result<Checkpoint> {
    Checkpoint::open(paths, DType::F64, &Device::Cpu)
}

#[test]
fn every_slice_equals_the_whole_tensors() -> Result<()> {
    let (folder, cube) = (tempfile::tempdir()?, values(0, (3, 4, 5))?.to_dtype(DType::BF16)?);
    let first = save(&folder, "1", &[("scalar", &values(1, ())?), ("cube", &cube)])?;
    let checkpoint = open(&[first, save(&folder, "2", &[("empty", &values(0, (0, 2))?)])?])?;
    let cube = cube.to_dtype(DType::F64)?;
    for (dim, length) in cube.dims().iter().copied().enumerate() {
        for (start, end) in (0..=length).flat_map(|a| (a..=length).map(move |b| (a, b))) {
            let found = checkpoint.narrow("cube", dim, start..end)?;
            match end - start {
                0 => assert_eq!(found.dim(dim)?, 0),
                count => assert_close(&found, &cube.narrow(dim, start, count)?),
            }
        }
    }
    assert_close(&checkpoint.get("scalar")?, &values(1, ())?);
    assert_eq!(checkpoint.narrow("empty", 1, 1..2)?.dims(), [0, 1]);
    assert_fails(checkpoint.narrow("cube", 1, 2..5), InvalidArgument, "[3, 4, 5], so no 2..5");
    assert_fails(checkpoint.narrow("cube", 3, 0..0), InvalidArgument, "along dim 3");
    assert_fails(checkpoint.get("ball"), InvalidArgument, "no tensor \"ball\"");
    Ok(())
}

#[test]
fn loaded_layers_match_the_whole_ones() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [up, up_bias, down, down_bias] =
        [&[7, 4][..], &[7], &[4, 7], &[4]].map(|it| values(it[0] + it.len(), it).unwrap());
    let tensors =
        [("u.weight", &up), ("u.bias", &up_bias), ("d.weight", &down), ("d.bias", &down_bias)];
    let (checkpoint, x) = (open(&[save(&folder, "mlp", &tensors)?])?, values(0, (2, 4))?);
    let expected = x
        .apply(&Linear::new(up, Some(up_bias)))?
        .tanh()?
        .apply(&Linear::new(down, Some(down_bias)))?;
    on_ranks(&[1, 3], |comm| {
        let up = ColumnParallelLinear::load(comm, &checkpoint, "u", comm.share(7))?;
        let down = RowParallelLinear::load(comm, &checkpoint, "d", comm.share(7))?;
        assert_close(&down.forward(&up.forward(&x)?.tanh()?)?, &expected);
        let short = RowParallelLinear::load(comm, &checkpoint, "d", comm.share(6));
        assert_fails(short, InvalidArgument, "do not cover 0..7");
        Ok(())
    });
    Ok(())
}

#[test]
fn a_rank_reads_only_its_shard() -> Result<()> {
    let bytes_read = || {
        let counts = fs::read_to_string("/proc/thread-self/io").unwrap();
        counts.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap()
    };
    let folder = tempfile::tempdir()?;
    let checkpoint = open(&[save(&folder, "w", &[("w", &values(0, (200, 200))?)])?])?;
    for dim in [0, 1] {
        let before = bytes_read();
        checkpoint.narrow("w", dim, 50..100)?;
        assert!((80_000..81_000).contains(&(bytes_read() - before)));
    }
    Ok(())
}

#[test]
fn a_damaged_file_is_an_error_that_names_it() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = save(&folder, "good", &[("w", &values(0, (2, 3))?)])?;
    let (good, bad) = (fs::read(&path)?, folder.path().join("bad"));
    assert_fails(open(&[path.clone(), path]), InvalidArgument, "\"w\" is in");
    assert_fails(open(std::slice::from_ref(&bad)), InvalidArgument, "bad: No such file");
    for length in 0..good.len() {
        fs::write(&bad, &good[..length])?;
        assert_fails(open(std::slice::from_ref(&bad)), InvalidArgument, "bad: it ");
    }
    for (at, byte) in (0..good.len()).flat_map(|at| [0, b'9', 0xff].map(|byte| (at, byte))) {
        fs::write(&bad, [&good[..at], &[byte], &good[at + 1..]].concat())?;
        if let Ok(found) = open(std::slice::from_ref(&bad)).and_then(|it| it.get("w")) {
            assert_eq!(found.dims(), [2, 3]);
        }
    }
    Ok(())
}
