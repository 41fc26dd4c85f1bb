//! Criterion benchmarks of the CPU kernels alone: two operands that fit L2, on each instruction set.

use std::time::Duration;

use comm_core::kernel::{Isa, Operand, Reducer, Reduction};
use comm_core::{DType, ReduceOp};
use criterion::{BenchmarkId, Criterion, Throughput};

const BYTES: usize = 64 << 10;

fn main() {
    let mut criterion = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(50))
        .measurement_time(Duration::from_millis(150))
        .nresamples(2000)
        .configure_from_args();
    // Normal numbers in every float type, since some CPUs are slow on subnormals.
    let (a, b, mut out) = (vec![0x3c; BYTES], vec![0x3d; BYTES], vec![0; BYTES]);
    for isa in Isa::available() {
        let mut folder = Reducer::with_isa(isa);
        let mut group = criterion.benchmark_group(format!("kernel/{isa}"));
        group.throughput(Throughput::Bytes(BYTES as u64));
        for &dtype in DType::ALL {
            let ops = [ReduceOp::Sum, ReduceOp::Max, ReduceOp::Avg].into_iter();
            for reduction in ops.flat_map(|op| Reduction::new(dtype, op, 2)) {
                group.bench_function(
                    BenchmarkId::new(dtype.to_string(), reduction.op()),
                    |bencher| {
                        bencher.iter(|| {
                            folder.fold(
                                reduction,
                                &mut out,
                                None,
                                [&a, &b].map(|x| Operand::Bytes(x)),
                            )
                        });
                    },
                );
            }
        }
    }
}
