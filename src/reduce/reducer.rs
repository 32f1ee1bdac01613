//! Combining any number of buffers in tree order.
//!
//! A kernel takes eight inputs, which is three levels of the pairwise tree. More inputs are combined a
//! tile at a time, through partial results on the stack, so memory is still read only once.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr;

use super::float_mode::{self, DefaultMode};
use super::node::FAN_IN;
use super::table::{Entry, Kernels, Table};
use super::{ElementType, Op};

/// Bytes of partial results in a tile. A node's tiles fit inside the first-level cache.
const TILE: usize = 2048;

#[repr(align(64))]
struct Tiles([[MaybeUninit<u8>; TILE]; FAN_IN]);

/// Where in the whole tree a fold lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stage {
    /// The inputs are elements rather than partial results.
    pub first: bool,
    /// The output is the final result rather than a partial one.
    pub last: bool,
}

/// An operator on an element type, for a world of a given size.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reducer {
    entry: &'static Entry,
    /// What the last stage divides by.
    divisor: u32,
}

impl Reducer {
    /// Fails, with a sentence for the user, if `op` is not defined on `element`.
    #[inline]
    pub(crate) fn new(element: ElementType, op: Op, ranks: usize) -> Result<Self, String> {
        Self::with_table(Table::fastest(), element, op, ranks)
            .ok_or_else(|| undefined_op_message(element, op).into())
    }

    #[inline]
    pub(super) fn with_table(
        table: &'static Table,
        element: ElementType,
        op: Op,
        ranks: usize,
    ) -> Option<Self> {
        Some(Self::with_entry(table.get(element, op)?, op, ranks))
    }

    /// [`new`](Self::new), with final results that are as wide as partial ones: halves give `f32`.
    #[inline]
    pub(crate) fn widening(element: ElementType, op: Op, ranks: usize) -> Result<Self, String> {
        let entry = Table::fastest().get_widening(element, op);
        Ok(Self::with_entry(entry.ok_or_else(|| undefined_op_message(element, op))?, op, ranks))
    }

    #[inline]
    fn with_entry(entry: &'static Entry, op: Op, ranks: usize) -> Self {
        Self { entry, divisor: if op == Op::Mean { ranks as u32 } else { 1 } }
    }

    /// Combines `input(0)` to `input(count - 1)` into `out`, in tree order.
    ///
    /// An input of `None` stands for what `out` holds now. Nothing needs to be aligned. `input` may be
    /// asked again for each tile, so it should be cheap.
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
        if !(2..=FAN_IN).contains(&count) || self.entry.is_float && !float_mode::is_default() {
            return self.fold_tiled(count, input, stage, out);
        }
        let leaves @ Leaves { out, out_bytes, .. } = self.leaves(stage, out);
        let leaf = |index| leaves.start(input(index));
        // SAFETY: a table holds only what the CPU supports, and `leaves` checks the buffers' lengths.
        unsafe {
            if count == 2 {
                (self.kernels(stage).pair)(leaf(0), leaf(1), out, out_bytes, self.divisor(stage));
            } else {
                self.node(count, leaf, stage, out, out_bytes);
            }
        }
    }

    /// [`fold`](Self::fold) for any number of inputs and any floating-point mode, a tile at a time.
    #[inline(never)]
    fn fold_tiled<'a>(
        self,
        count: usize,
        input: &dyn Fn(usize) -> Option<&'a [u8]>,
        stage: Stage,
        out: &mut [u8],
    ) {
        assert!(count > 0, "a fold needs an input");
        let leaves = self.leaves(stage, out);
        let (from, to) = (self.log_read(stage.first), self.log_written(stage.last));
        let (len, tile) = (leaves.out_bytes >> to, TILE >> self.log_written(false));
        let _mode = self.entry.is_float.then(DefaultMode::enter);
        // Even with no values, the inputs' lengths are checked.
        for at in (0..len.max(1)).step_by(tile) {
            let leaf = |index| leaves.start(input(index)).wrapping_add(at << from);
            let out = leaves.out.wrapping_add(at << to);
            // SAFETY: the tile ends within `len`, and `leaves` checks the buffers' lengths.
            unsafe { self.subtree(0..count, &leaf, stage, out, tile.min(len - at)) };
        }
    }

    #[inline(always)]
    fn leaves(&self, stage: Stage, out: &mut [u8]) -> Leaves {
        let (from, to) = (self.log_read(stage.first), self.log_written(stage.last));
        debug_assert!(out.len().is_multiple_of(1 << to), "a fold's output ends inside a value");
        // Where the widths are the same so are the lengths, since bit operators work on bytes.
        let bytes = if from == to { out.len() } else { out.len() >> to << from };
        Leaves { bytes, out_bytes: out.len(), out: out.as_mut_ptr() }
    }

    #[inline]
    fn kernels(&self, stage: Stage) -> &'static Kernels {
        &self.entry.kernels[usize::from(stage.first)][usize::from(stage.last)]
    }

    #[inline]
    fn divisor(&self, stage: Stage) -> u32 {
        if stage.last { self.divisor } else { 1 }
    }

    /// The base-2 logarithm of the bytes in an element, or else in a partial result.
    #[inline]
    fn log_read(&self, first: bool) -> u8 {
        self.entry.log_read[usize::from(first)]
    }

    /// The base-2 logarithm of the bytes in a final result, or else in a partial one.
    #[inline]
    fn log_written(&self, last: bool) -> u8 {
        self.entry.log_written[usize::from(last)]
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
        let bytes = values << self.log_written(stage.last);
        if leaves.len() <= FAN_IN {
            // SAFETY: the caller meets the same conditions.
            return unsafe { self.node(leaves.len(), |index| leaf(leaves.start + index), stage, out, bytes) };
        }
        // Every child but the last is a full subtree: the largest power of eight below the number of leaves.
        let span = FAN_IN.pow((leaves.len() - 1).ilog(FAN_IN));
        let mut tiles = Tiles([[MaybeUninit::uninit(); TILE]; FAN_IN]);
        let tiles = tiles.0.as_mut_ptr();
        let child = |index: usize| {
            let start = leaves.start + index * span;
            let tile = tiles.wrapping_add(index).cast::<u8>();
            // SAFETY: each of the at most eight children has its own tile, with room for `values`.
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
        let mut inputs = [ptr::null(); FAN_IN];
        let inputs = &mut inputs[..count];
        for (index, start) in inputs.iter_mut().enumerate() {
            *start = input(index);
        }
        // SAFETY: a table holds only what the CPU supports; the caller guarantees valid buffers.
        unsafe { (self.kernels(stage).any)(inputs, out, bytes, self.divisor(stage)) }
    }
}

/// Turns a fold's inputs into pointers that meet a kernel's conditions.
///
/// Since the output is borrowed mutably, an input either is the output or does not overlap it.
#[derive(Clone, Copy)]
struct Leaves {
    /// The length of each input.
    bytes: usize,
    out: *mut u8,
    out_bytes: usize,
}

impl Leaves {
    #[inline(always)]
    fn start(&self, input: Option<&[u8]>) -> *const u8 {
        let (start, bytes) =
            input.map_or((self.out.cast_const(), self.out_bytes), |input| (input.as_ptr(), input.len()));
        assert!(bytes == self.bytes, "a fold's input and output differ in length");
        start
    }
}

/// The result is boxed so that it comes back in registers, and [`Reducer::new`] touches no memory.
#[cold]
fn undefined_op_message(element: ElementType, op: Op) -> Box<str> {
    let advice = match op {
        Op::Mean => "use Sum and divide, or reduce floats",
        _ => "bit operators need an integer type",
    };
    format!("{op:?} is not defined on {element}: {advice}").into()
}
