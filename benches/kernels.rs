//! The reduction kernels on their own: `cargo bench --bench kernels`.
//!
//! Throughput counts the bytes of one buffer, however many are combined.

use std::hint::black_box;
use std::time::Duration;

use criterion::{BenchmarkId, Criterion, Throughput};
use half::{bf16, f16};

#[path = "../src/reduce/mod.rs"]
#[expect(unused, reason = "the module is private to the library, and only its fold is timed")]
mod reduce;

use reduce::{Element, Op, Reducer, Stage, bytes_of, bytes_of_mut, type_of};

/// A scalar, then buffers for the first-level cache, the second-level cache and main memory.
const SIZES: [usize; 4] = [8, 4 << 10, 128 << 10, 32 << 20];

/// Folds `count` buffers, the first of them in place, at every size.
fn fold<T: Element>(criterion: &mut Criterion, op: Op, count: usize, value: T) {
    let element = type_of::<T>();
    let reducer = Reducer::new(element, op, count).expect("the operator is defined on the type");
    let mut group = criterion.benchmark_group(format!("{element}/{op:?}/{count} inputs"));
    for bytes in SIZES {
        group.throughput(Throughput::Bytes(bytes as u64));
        group.bench_function(BenchmarkId::from_parameter(bytes), |bencher| {
            let mut out = vec![value; bytes / element.size()];
            let others = vec![out.clone(); count - 1];
            let input = |index: usize| index.checked_sub(1).map(|other| bytes_of(&others[other]));
            let stage = Stage { first: true, last: true };
            bencher
                .iter(|| black_box(&reducer).fold(count, &input, stage, bytes_of_mut(black_box(&mut out))));
        });
    }
    group.finish();
}

fn main() {
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(100))
        .measurement_time(Duration::from_millis(500))
        .sample_size(10)
        .configure_from_args();
    for count in [2, 3, 4, 8] {
        fold(&mut criterion, Op::Sum, count, 1.0f32);
        fold(&mut criterion, Op::Sum, count, f16::ONE);
        fold(&mut criterion, Op::Sum, count, bf16::ONE);
    }
    for op in [Op::Mean, Op::Max] {
        fold(&mut criterion, op, 2, 1.0f32);
        fold(&mut criterion, op, 2, f16::ONE);
        fold(&mut criterion, op, 2, bf16::ONE);
    }
    fold(&mut criterion, Op::Mean, 3, 1.0f32);
    fold(&mut criterion, Op::Sum, 2, 1.0f64);
    fold(&mut criterion, Op::Sum, 2, 1i32);
    fold(&mut criterion, Op::BitXor, 2, 1u64);
    criterion.final_summary();
}
