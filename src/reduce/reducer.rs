//! Combining any number of buffers in tree order.
//!
//! A kernel takes four inputs, which is two levels of the pairwise tree. More inputs are combined a
//! tile at a time, through partial results on the stack, so memory is still read only once.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr;

use super::float_mode::DefaultMode;
use super::kernel::{FAN_IN, Node};
use super::table::{Entry, Table};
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
    entry: &'static Entry,
    /// What the last stage divides by.
    divisor: usize,
}

impl Reducer {
    /// Fails, with a sentence for the user, if `op` is not defined on `element`.
    #[inline]
    pub(crate) fn new(element: ElementType, op: Op, ranks: usize) -> Result<Self, String> {
        Self::with_table(Table::fastest(), element, op, ranks).ok_or_else(|| refusal(element, op).into())
    }

    #[inline]
    pub(super) fn with_table(
        table: &'static Table,
        element: ElementType,
        op: Op,
        ranks: usize,
    ) -> Option<Self> {
        Some(Self { entry: table.get(element, op)?, divisor: if op == Op::Mean { ranks } else { 1 } })
    }

    /// Combines `input(0)` to `input(count - 1)` into `out`, in tree order.
    ///
    /// An input of `None` stands for what `out` holds now. Nothing needs to be aligned. With more
    /// than four inputs, `input` is asked again for each tile, so it should be cheap.
    ///
    /// # Panics
    ///
    /// If `count` is 0, or if an input does not hold as many values as `out`.
    #[inline(always)]
    pub(crate) fn fold<'a>(
        &self,
        count: usize,
        input: &dyn Fn(usize) -> Option<&'a [u8]>,
        stage: Stage,
        out: &mut [u8],
    ) {
        assert!(count > 0, "a fold needs an input");
        let len = out.len() >> self.log_width(stage.last);
        assert!(len << self.log_width(stage.last) == out.len(), "a fold's output ends inside a value");
        let in_bytes = len << self.log_width(stage.first);
        let (out_bytes, out) = (out.len(), out.as_mut_ptr());
        let leaf = move |index| {
            let (start, bytes) =
                input(index).map_or((out.cast_const(), out_bytes), |input| (input.as_ptr(), input.len()));
            assert!(bytes == in_bytes, "a fold's input and output differ in length");
            start
        };

        let _mode = self.entry.is_float.then(DefaultMode::enter);
        // SAFETY: `leaf` checks that each input holds `len` values. Since `out` is borrowed mutably,
        // an input either is `out` itself or does not overlap it.
        unsafe {
            if count <= FAN_IN {
                self.node(count, leaf, stage, out, out_bytes);
            } else {
                self.tiled(count, leaf, stage, out, len);
            }
        }
    }

    /// The base-2 logarithm of the bytes in an element, or else in a partial result.
    #[inline]
    fn log_width(&self, element: bool) -> u8 {
        self.entry.log_widths[usize::from(element)]
    }

    /// Combines many leaves. They and `out` must hold `len` values and meet a kernel's conditions.
    #[inline(never)]
    unsafe fn tiled(
        &self,
        count: usize,
        leaf: impl Fn(usize) -> *const u8,
        stage: Stage,
        out: *mut u8,
        len: usize,
    ) {
        let tile = TILE >> self.log_width(false);
        for at in (0..len).step_by(tile) {
            let leaf = |index| leaf(index).wrapping_add(at << self.log_width(stage.first));
            let out = out.wrapping_add(at << self.log_width(stage.last));
            // SAFETY: the tile ends within `len`; the caller vouches for the rest.
            unsafe { self.subtree(0..count, &leaf, stage, out, tile.min(len - at)) };
        }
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
        let bytes = values << self.log_width(stage.last);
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
        let kernel = self.entry.kernels[usize::from(stage.first)][usize::from(stage.last)];
        // SAFETY: a table holds only what the CPU supports; the caller vouches for the buffers.
        unsafe { kernel(&node, bytes) }
    }
}

/// The result is boxed so that it comes back in registers, and [`Reducer::new`] touches no memory.
#[cold]
fn refusal(element: ElementType, op: Op) -> Box<str> {
    let advice = match op {
        Op::Mean => "use Sum and divide, or reduce floats",
        _ => "bit operators need an integer type",
    };
    format!("{op:?} is not defined on {element}: {advice}").into()
}
