//! `comm-candle` against one process, with ranks as threads.

mod adamw;
mod checkpoint;
mod checkpoints;
mod collectives;
mod data_parallel;
mod gradients;
mod layers;
mod pipeline;
mod sampler;
#[path = "../../examples/cuda_check/training.rs"]
mod training;

use std::error::Error;
use std::fmt::Debug;
use std::time::Duration;

use candle_core::{DType, Device, Result, Shape, Tensor};
use comm_candle::Comm;
use comm_candle::comm_api::{self, Config, ErrorKind};

#[track_caller]
fn on_ranks(counts: &[usize], body: impl Fn(&Comm) -> Result<()> + Sync) {
    for &ranks in counts {
        let config = Config::new().timeout(Duration::from_secs(60));
        let run = |world| Comm::new(&world).and_then(|comm| body(&comm)).map_err(Box::from);
        comm_api::launch_with::<(), Box<dyn Error + Send + Sync>>(config, ranks, run).unwrap();
    }
}

/// Distinct f64s from -1 to 1, the same for one `seed`.
fn values(seed: usize, shape: impl Into<Shape>) -> Result<Tensor> {
    let shape = shape.into();
    let value = |at: usize| ((at + 1000 * seed + 1) as f64).powi(2).sin();
    Tensor::from_iter((0..shape.elem_count()).map(value), &Device::Cpu)?.reshape(shape)
}

fn flat(tensor: &Tensor) -> Vec<f64> {
    // candle's own conversion of E4M3 to f64 recurses without end.
    let via = if tensor.dtype() == DType::F8E4M3 { DType::F32 } else { DType::F64 };
    tensor
        .to_dtype(via)
        .unwrap()
        .flatten_all()
        .unwrap()
        .to_dtype(DType::F64)
        .unwrap()
        .to_vec1()
        .unwrap()
}

#[track_caller]
fn assert_close(found: &Tensor, expected: &Tensor) {
    assert_eq!((found.dtype(), found.dims()), (expected.dtype(), expected.dims()));
    let (found, expected) = (flat(found), flat(expected));
    let close = found.iter().zip(&expected).all(|(a, b)| (a - b).abs() <= 1e-11);
    assert!(close, "{found:?}, not {expected:?}");
}

#[track_caller]
fn assert_fails(result: Result<impl Debug>, kind: ErrorKind, text: &str) {
    let error = result.unwrap_err();
    assert_eq!(comm_candle::cause(&error).map(comm_api::Error::kind), Some(kind), "{error}");
    assert!(error.to_string().contains(text), "{error}");
}

/// For a fault of the last rank's: its peers are told why, and the communicator still works.
#[track_caller]
fn assert_last_refused(comm: &Comm, result: Result<impl Debug>, text: &str) {
    let kind = if is_last(comm) { ErrorKind::InvalidArgument } else { ErrorKind::Mismatch };
    assert_fails(result, kind, text);
    comm.barrier().unwrap();
}

fn is_last(comm: &Comm) -> bool {
    comm.rank() + 1 == comm.size()
}

/// The example is compiled with the tests, and run as the crate's doctest.
#[test]
fn the_manual_shows_the_examples_lines() {
    let page = include_str!("../../../docs/candle.md");
    let block = page.split("```").find(|block| block.contains("DataParallel::new")).unwrap();
    let mut lines = include_str!("../../examples/data_parallel.rs").lines().map(str::trim);
    for shown in block.lines().skip(1).map(str::trim).filter(|line| !line.is_empty()) {
        assert!(lines.any(|line| line == shown), "the example has no {shown:?}");
    }
}

#[test]
fn the_gpu_check_s_training_passes_on_the_cpu() {
    on_ranks(&[3], training::check);
}
