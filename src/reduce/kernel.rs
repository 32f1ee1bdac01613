//! The one loop that combines buffers, and the table of its instances.

#![allow(unsafe_code)]

use std::hint::black_box;

use super::combine::{And, Combine, Max, Min, Or, Prod, Sum, Xor, each_lane};
use super::format::{Bf16, Bf16Pairs, F16, Format, Plain};
use super::isa::Isa;
use super::{ElementType, Op, Stage};

/// The most inputs that a kernel combines: two levels of the tree.
pub(super) const FAN_IN: usize = 4;

/// One node of the tree: `out = ((a ∘ b) ∘ (c ∘ d)) / divisor`, less the inputs beyond `count`.
#[derive(Clone, Copy)]
pub(super) struct Node {
    pub inputs: [*const u8; FAN_IN],
    /// From 1 to [`FAN_IN`].
    pub count: usize,
    pub out: *mut u8,
    /// 1, except in the last step of a mean.
    pub divisor: usize,
}

/// Computes a node whose output has the given number of bytes.
///
/// # Safety
///
/// The CPU must support the kernel's instructions. The output must be writable, and each input must
/// hold as many values as it does. An input either is the output, with values of the same width,
/// or does not overlap it. Nothing needs to be aligned.
pub(super) type Kernel = unsafe fn(&Node, usize);

/// The body of every [`Kernel`], with the same conditions.
///
/// The number of inputs is a branch in the loop rather than a type parameter: it is always
/// predicted, and there is a quarter of the code to compile.
#[inline(always)]
pub(super) unsafe fn run<I, In, Out, C, const LANES: usize>(node: &Node, bytes: usize)
where
    I: Isa,
    In: Format,
    Out: Format<Value = In::Value>,
    C: Combine<In::Value>,
{
    let node = *node;
    let len = bytes / size_of::<Out::Stored>();
    let mut at = 0;
    // A step reads all its inputs before it writes, so it becomes vector instructions even though
    // the output may be an input. `black_box` keeps the compiler from also vectorising across steps.
    while len - at >= LANES {
        // SAFETY: `at + LANES <= len`; the caller vouches for the rest.
        unsafe { step::<I, In, Out, C, LANES>(&node, at) };
        at += LANES;
        black_box(());
    }
    while at < len {
        // SAFETY: `at < len`; the caller vouches for the rest.
        unsafe { step::<I, In, Out, C, 1>(&node, at) };
        at += 1;
        black_box(());
    }
}

/// Computes the `LANES` values from position `at`, which must lie within the node's buffers.
#[inline(always)]
unsafe fn step<I, In, Out, C, const LANES: usize>(node: &Node, at: usize)
where
    I: Isa,
    In: Format,
    Out: Format<Value = In::Value>,
    C: Combine<In::Value>,
{
    let [a, b, c, d] = node.inputs;
    // SAFETY: only the first `count` inputs are read; the caller vouches for those and the output.
    unsafe {
        let mut left = load::<I, In, LANES>(a, at);
        if node.count > 1 {
            left = combine::<_, C, LANES>(left, load::<I, In, LANES>(b, at));
        }
        if node.count > 2 {
            let mut right = load::<I, In, LANES>(c, at);
            if node.count > 3 {
                right = combine::<_, C, LANES>(right, load::<I, In, LANES>(d, at));
            }
            left = combine::<_, C, LANES>(left, right);
        }
        let stored = Out::narrow::<I, LANES>(C::finish(left, node.divisor));
        node.out.cast::<Out::Stored>().add(at).cast::<[Out::Stored; LANES]>().write_unaligned(stored);
    }
}

/// Reads the `LANES` values from position `at`, which must lie within `input`.
#[inline(always)]
unsafe fn load<I: Isa, F: Format, const LANES: usize>(input: *const u8, at: usize) -> [F::Value; LANES] {
    // SAFETY: the caller vouches for the range and the CPU, and any bits are a valid `Stored`.
    unsafe {
        F::widen::<I, LANES>(input.cast::<F::Stored>().add(at).cast::<[F::Stored; LANES]>().read_unaligned())
    }
}

#[inline(always)]
fn combine<T: Copy, C: Combine<T>, const LANES: usize>(mut a: [T; LANES], b: [T; LANES]) -> [T; LANES] {
    each_lane!(lane < LANES => a[lane] = C::combine(a[lane], b[lane]));
    a
}

/// The kernel for an operator that `element` supports. Each step covers a cache line of elements.
#[inline]
pub(super) fn select<I: Isa>(element: ElementType, op: Op, stage: Stage) -> Kernel {
    use ElementType as E;

    macro_rules! integer {
        ($unsigned:ty, $ordered:ty, $lanes:literal) => {
            match op {
                // Sums and products have the same bits whatever the sign; bit operators, whatever the width.
                Op::Sum | Op::Mean => I::run::<Plain<$unsigned>, Plain<$unsigned>, Sum, $lanes>,
                Op::Prod => I::run::<Plain<$unsigned>, Plain<$unsigned>, Prod, $lanes>,
                Op::Min => I::run::<Plain<$ordered>, Plain<$ordered>, Min, $lanes>,
                Op::Max => I::run::<Plain<$ordered>, Plain<$ordered>, Max, $lanes>,
                Op::BitAnd => I::run::<Plain<u8>, Plain<u8>, And, 64>,
                Op::BitOr => I::run::<Plain<u8>, Plain<u8>, Or, 64>,
                Op::BitXor => I::run::<Plain<u8>, Plain<u8>, Xor, 64>,
            }
        };
    }
    macro_rules! float {
        ($in:ty, $out:ty, $lanes:literal) => {
            match op {
                Op::Sum | Op::Mean => I::run::<$in, $out, Sum, $lanes>,
                Op::Prod => I::run::<$in, $out, Prod, $lanes>,
                Op::Min => I::run::<$in, $out, Min, $lanes>,
                Op::Max => I::run::<$in, $out, Max, $lanes>,
                Op::BitAnd | Op::BitOr | Op::BitXor => {
                    unreachable!("a reducer refuses bit operators on floats")
                }
            }
        };
    }

    match (element, stage.first, stage.last) {
        (E::I8, ..) => integer!(u8, i8, 64),
        (E::I16, ..) => integer!(u16, i16, 32),
        (E::I32, ..) => integer!(u32, i32, 16),
        (E::I64, ..) => integer!(u64, i64, 8),
        (E::U8, ..) => integer!(u8, u8, 64),
        (E::U16, ..) => integer!(u16, u16, 32),
        (E::U32, ..) => integer!(u32, u32, 16),
        (E::Usize, ..) if usize::BITS == 32 => integer!(u32, u32, 16),
        (E::U64 | E::Usize, ..) => integer!(u64, u64, 8),
        (E::F64, ..) => float!(Plain<f64>, Plain<f64>, 8),
        (E::F32, ..) | (E::F16 | E::Bf16, false, false) => float!(Plain<f32>, Plain<f32>, 16),
        (E::F16, true, true) => float!(F16, F16, 16),
        (E::F16, true, false) => float!(F16, Plain<f32>, 16),
        (E::F16, false, true) => float!(Plain<f32>, F16, 16),
        (E::Bf16, true, true) => float!(Bf16Pairs, Bf16Pairs, 32),
        (E::Bf16, true, false) => float!(Bf16, Plain<f32>, 16),
        (E::Bf16, false, true) => float!(Plain<f32>, Bf16, 16),
    }
}
