//! The reduction kernels on their own: `cargo bench --bench kernels [FILTER]`.
//!
//! Throughput counts the bytes of one buffer, however many are combined.

use std::hint::black_box;

use half::{bf16, f16};

#[path = "../src/reduce/mod.rs"]
#[expect(unused, reason = "the module is private to the library, and only its fold is timed")]
mod reduce;
mod timing;

use reduce::{Element, Op, Reducer, Stage, bytes_of, bytes_of_mut, type_of};

/// A scalar, then buffers for the first-level cache, the second-level cache and main memory.
const SIZES: [usize; 4] = [8, 4 << 10, 128 << 10, 32 << 20];

/// Folds `count` buffers, the first of them in place, at every size.
fn fold<T: Element>(op: Op, count: usize, value: T) {
    let element = type_of::<T>();
    let reducer = Reducer::new(element, op, count).expect("the operator is defined on the type");
    for bytes in SIZES {
        let Some(case) = timing::Case::new(format!("{element}/{op:?}/{count} inputs/{bytes}")) else {
            continue;
        };
        let mut out = vec![value; bytes / element.size()];
        let others = vec![out.clone(); count - 1];
        let input = |index: usize| index.checked_sub(1).map(|other| bytes_of(&others[other]));
        let stage = Stage { first: true, last: true };
        case.time(bytes, || {
            black_box(&reducer).fold(count, &input, stage, bytes_of_mut(black_box(&mut out)));
        });
    }
}

fn main() {
    for count in [2, 3, 4, 8] {
        for op in [Op::Sum, Op::Mean, Op::Max, Op::Prod] {
            fold(op, count, 1.0f32);
            fold(op, count, 1.0f64);
            fold(op, count, f16::ONE);
            fold(op, count, bf16::ONE);
        }
        for op in [Op::Sum, Op::Max, Op::Prod, Op::BitXor] {
            fold(op, count, 1u8);
            fold(op, count, 1i32);
            fold(op, count, 1u64);
        }
    }
}
