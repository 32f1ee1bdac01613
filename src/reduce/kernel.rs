//! The one loop that combines buffers.

#![allow(unsafe_code)]

use std::hint::black_box;

use super::combine::{Combine, each_lane};
use super::format::Format;
use super::isa::Isa;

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
    if const { C::FAVOURED } && node.count == 2 {
        let pair = Node { count: 2, ..node };
        while len - at >= 2 * LANES {
            // SAFETY: `at + 2 * LANES <= len`; the caller vouches for the rest.
            unsafe {
                step::<I, In, Out, C, LANES>(&pair, at);
                step::<I, In, Out, C, LANES>(&pair, at + LANES);
            }
            at += 2 * LANES;
            black_box(());
        }
    }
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
        let mut left = In::load::<I, LANES>(a.cast::<In::Stored>().add(at));
        if node.count > 1 {
            left = combine::<I, _, C, LANES>(left, In::load::<I, LANES>(b.cast::<In::Stored>().add(at)));
        }
        if node.count > 2 {
            let mut right = In::load::<I, LANES>(c.cast::<In::Stored>().add(at));
            if node.count > 3 {
                right =
                    combine::<I, _, C, LANES>(right, In::load::<I, LANES>(d.cast::<In::Stored>().add(at)));
            }
            left = combine::<I, _, C, LANES>(left, right);
        }
        Out::store::<I, LANES>(node.out.cast::<Out::Stored>().add(at), C::finish(left, node.divisor));
    }
}

/// Combines lane by lane, on a CPU that supports `I`.
#[inline(always)]
unsafe fn combine<I: Isa, T: Copy, C: Combine<T>, const LANES: usize>(
    mut a: [T; LANES],
    b: [T; LANES],
) -> [T; LANES] {
    each_lane!(lane < LANES => a[lane] = C::combine(a[lane], b[lane]));
    // SAFETY: the caller vouches for the CPU.
    unsafe { I::keep_order(a) }
}
