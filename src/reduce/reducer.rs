//! Combining any number of buffers in tree order.
//!
//! A kernel takes four inputs, which is two levels of the pairwise tree. More inputs are combined a
//! tile at a time, through partial results on the stack, so memory is still read only once.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr;

use super::float_mode::DefaultMode;
use super::isa::Kernels;
use super::kernel::{FAN_IN, Node};
use super::{ElementType, Op};

/// Bytes of partial results in a tile. A node's four tiles fit well inside the first-level cache.
const TILE: usize = 2048;

#[repr(align(64))]
struct Tiles([[MaybeUninit<u8>; TILE]; FAN_IN]);

/// Where in the whole tree a fold lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stage {
    /// The inputs are elements rather than partial results.
    pub first: bool,
    /// The output is the final result, in elements, rather than a partial one.
    pub last: bool,
}

/// An operator on an element type, for a world of a given size.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reducer {
    element: ElementType,
    op: Op,
    /// What the last stage divides by.
    divisor: usize,
    pub(super) kernels: Kernels,
}

impl Reducer {
    /// Fails, with a sentence for the user, if `op` is not defined on `element`.
    #[inline]
    pub(crate) fn new(element: ElementType, op: Op, ranks: usize) -> Result<Self, String> {
        let defined = match op {
            Op::Sum | Op::Prod | Op::Min | Op::Max => true,
            Op::Mean => element.is_float(),
            Op::BitAnd | Op::BitOr | Op::BitXor => !element.is_float(),
        };
        if !defined {
            return Err(refusal(element, op));
        }
        let divisor = if op == Op::Mean { ranks } else { 1 };
        Ok(Self { element, op, divisor, kernels: Kernels::fastest() })
    }

    /// Combines `input(0)` to `input(count - 1)` into `out`, in tree order.
    ///
    /// An input of `None` stands for what `out` holds now. Nothing needs to be aligned. With more
    /// than four inputs, `input` is asked again for each tile, so it should be cheap.
    ///
    /// # Panics
    ///
    /// If `count` is 0, or if an input does not hold as many values as `out`.
    #[inline]
    pub(crate) fn fold<'a>(
        &self,
        count: usize,
        input: &dyn Fn(usize) -> Option<&'a [u8]>,
        stage: Stage,
        out: &mut [u8],
    ) {
        assert!(count > 0, "a fold needs an input");
        let (in_width, out_width) = (self.width(stage.first), self.width(stage.last));
        // Widths are powers of two, and a division would be a large part of a small fold.
        let len = out.len() >> out_width.trailing_zeros();
        assert!(len * out_width == out.len(), "a fold's output ends inside a value");
        let (out_bytes, out) = (out.len(), out.as_mut_ptr());
        let leaf = |index| {
            let (start, bytes) =
                input(index).map_or((out.cast_const(), out_bytes), |input| (input.as_ptr(), input.len()));
            assert!(bytes == len * in_width, "a fold's input and output differ in length");
            start
        };

        let _mode = self.element.is_float().then(DefaultMode::enter);
        if count <= FAN_IN {
            // SAFETY: `leaf` checks that each input holds `len` values. Since `out` is borrowed
            // mutably, an input either is `out` itself or does not overlap it.
            return unsafe { self.node(count, leaf, stage, out, out_bytes) };
        }
        let tile = TILE >> self.element.wide_size().trailing_zeros();
        let mut at = 0;
        while at < len {
            let values = tile.min(len - at);
            let leaf = |index| leaf(index).wrapping_add(at * in_width);
            // SAFETY: as above, for the `values` positions from `at`, which end within `len`.
            unsafe { self.subtree(0..count, &leaf, stage, out.add(at * out_width), values) };
            at += values;
        }
    }

    /// Bytes in an element, or else in a partial result.
    #[inline]
    fn width(&self, element: bool) -> usize {
        if element { self.element.size() } else { self.element.wide_size() }
    }

    /// Combines one tile of `leaves`, writing `out` only after all of them have been read.
    ///
    /// # Safety
    ///
    /// The leaves and `out` must hold `values` values, at most a tile, and meet a kernel's conditions.
    unsafe fn subtree(
        &self,
        leaves: Range<usize>,
        leaf: &dyn Fn(usize) -> *const u8,
        stage: Stage,
        out: *mut u8,
        values: usize,
    ) {
        let bytes = values * self.width(stage.last);
        if leaves.len() <= FAN_IN {
            // SAFETY: the conditions are the caller's.
            return unsafe { self.node(leaves.len(), |index| leaf(leaves.start + index), stage, out, bytes) };
        }
        // Every child but the last is a full subtree: the largest power of four that leaves a rest.
        let span = FAN_IN.pow((leaves.len() - 1).ilog(FAN_IN));
        let mut tiles = Tiles([[MaybeUninit::uninit(); TILE]; FAN_IN]);
        let tiles = tiles.0.as_mut_ptr();
        let child = |index: usize| {
            let start = leaves.start + index * span;
            let tile = tiles.wrapping_add(index).cast::<u8>();
            // SAFETY: each of the at most four children has its own tile, with room for `values`.
            unsafe {
                self.subtree(
                    start..leaves.end.min(start + span),
                    leaf,
                    Stage { last: false, ..stage },
                    tile,
                    values,
                )
            };
            tile.cast_const()
        };
        // SAFETY: each child fills its tile with `values` partial results.
        unsafe { self.node(leaves.len().div_ceil(span), child, Stage { first: false, ..stage }, out, bytes) }
    }

    /// Runs one kernel, whose conditions the `count` inputs and the `bytes` at `out` must meet.
    #[inline(always)]
    unsafe fn node(
        &self,
        count: usize,
        input: impl Fn(usize) -> *const u8,
        stage: Stage,
        out: *mut u8,
        bytes: usize,
    ) {
        let divisor = if stage.last { self.divisor } else { 1 };
        let mut node = Node { inputs: [ptr::null(); FAN_IN], count, out, divisor };
        for index in 0..count {
            node.inputs[index] = input(index);
        }
        // SAFETY: `Kernels` offers only what the CPU supports; the caller vouches for the buffers.
        unsafe { self.kernels.select(self.element, self.op, stage)(&node, bytes) }
    }
}

#[cold]
fn refusal(element: ElementType, op: Op) -> String {
    match op {
        Op::Mean => {
            format!("Mean is not defined on {element}, an integer type: use Sum and divide, or reduce floats")
        }
        _ => format!("{op:?} is not defined on {element}: bit operators need an integer type"),
    }
}
