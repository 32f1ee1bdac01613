//! The loops that combine buffers.

#![allow(unsafe_code)]

use std::hint::black_box;
use std::marker::PhantomData;

use super::combine::Combine;
use super::format::Format;
use super::isa::{Body, Isa, prefetch};
use super::node::{FAN_IN, Node};
use super::walk::{CACHE_LINE, PARTS, part_len};

/// How many bytes of each of two inputs are prefetched.
///
/// One input is usually in another core's cache. Conversions fill the CPU's queues, and keep it from
/// running ahead to the next loads: an exchange of 512 bytes of `bf16` took a third longer without this.
const PREFETCH_DISTANCE: usize = 1024;

/// From this many bytes, two inputs are walked in [`PARTS`].
const LONG_INPUT: usize = 8 << 10;

/// Computes one node of the tree: combines 1 to [`FAN_IN`] inputs into the `bytes` at `out`, and
/// divides by `divisor`, which is 1 except in the last step of a mean.
///
/// # Safety
///
/// The CPU must support the kernel's instructions. The output must be writable, and each input must
/// hold as many values as it does. An input either is the output, with values of the same width,
/// or does not overlap it. Nothing needs to be aligned.
pub(super) type Kernel = unsafe fn(inputs: &[*const u8], out: *mut u8, bytes: usize, divisor: u32);

/// A [`Kernel`] for two inputs, with the same conditions. All its arguments travel in registers.
pub(super) type PairKernel = unsafe fn(*const u8, *const u8, out: *mut u8, bytes: usize, divisor: u32);

/// Reads `In`, combines with `C` and writes `Out`: `LONG` values to a step while it can, then
/// `SHORT`, then one. A long step reads at most a cache line of each input.
pub(super) struct Loop<In, Out, C, const LONG: usize, const SHORT: usize>(PhantomData<(In, Out, C)>);

impl<In, Out, C, const LONG: usize, const SHORT: usize> Body for Loop<In, Out, C, LONG, SHORT>
where
    In: Format,
    Out: Format<Value = In::Value>,
    C: Combine<In::Value>,
{
    #[inline(always)]
    unsafe fn any<I: Isa>(inputs: &[*const u8], out: *mut u8, bytes: usize, divisor: u32) {
        let node = Node::<I, In, Out, C, FAN_IN>::new(inputs, out, divisor);
        let (mut at, len) = (0, bytes / size_of::<Out::Stored>());
        // SAFETY: the buffers hold `len` values; the caller guarantees the rest.
        unsafe {
            if const { !I::COMPACT && C::FLOAT_SUM } {
                // With the count a constant, the pointers stay in registers.
                at = match *inputs {
                    [a, b, c] => {
                        Node::<I, In, Out, C, 4>::new(&[a, b, c], out, divisor).steps::<LONG>(at, len)
                    }
                    [a, b, c, d] => {
                        Node::<I, In, Out, C, 4>::new(&[a, b, c, d], out, divisor).steps::<LONG>(at, len)
                    }
                    _ => node.steps::<LONG>(at, len),
                };
            } else if const { !I::COMPACT } {
                at = node.steps::<LONG>(at, len);
            }
            at = node.steps::<SHORT>(at, len);
            node.steps::<1>(at, len);
        }
    }

    #[inline(always)]
    unsafe fn pair<I: Isa>(a: *const u8, b: *const u8, out: *mut u8, bytes: usize, divisor: u32) {
        // SAFETY: the caller meets the same conditions.
        unsafe {
            if const { !I::COMPACT } {
                if const { !C::FLOAT_SUM } || divisor == 1 {
                    return Self::pair_loop::<I>([a, b], out, bytes, 1);
                }
                if const { C::FLOAT_SUM } && divisor == 2 {
                    return Self::pair_loop::<I>([a, b], out, bytes, 2);
                }
            }
            I::any::<Self>(&[a, b], out, bytes, divisor);
        }
    }
}

impl<In, Out, C, const LONG: usize, const SHORT: usize> Loop<In, Out, C, LONG, SHORT>
where
    In: Format,
    Out: Format<Value = In::Value>,
    C: Combine<In::Value>,
{
    /// A [`PairKernel`], compiled once for each constant `divisor`.
    #[inline(always)]
    unsafe fn pair_loop<I: Isa>(inputs: [*const u8; 2], out: *mut u8, bytes: usize, divisor: u32) {
        let node = Node::<I, In, Out, C, 2>::new(&inputs, out, divisor);
        let (in_width, out_width) = (size_of::<In::Stored>(), size_of::<Out::Stored>());
        let (mut at, len) = (0, bytes / out_width);
        let prefetch_both = |offset| {
            prefetch(inputs[0].wrapping_add(offset));
            prefetch(inputs[1].wrapping_add(offset));
        };
        // SAFETY: the buffers hold `len` values, which is more than the steps that align the output
        // cover. The parts are whole lines, and so whole steps, and the last loop's condition leaves `LONG` values.
        // The caller guarantees the rest.
        unsafe {
            if len >= LONG {
                if len * in_width >= 4 * CACHE_LINE {
                    for line in 0..PREFETCH_DISTANCE.min(len * in_width).div_ceil(CACHE_LINE) {
                        prefetch_both(line * CACHE_LINE);
                        black_box(());
                    }
                    // A store across two cache lines costs double, and a `Vec` is aligned to 16 bytes.
                    at = node.steps::<SHORT>(at, out.addr().wrapping_neg() % CACHE_LINE / out_width);
                }
                if len * in_width >= LONG_INPUT {
                    let part = part_len((len - at) * in_width) / in_width;
                    for first in (at..at + part).step_by(LONG) {
                        for index in 0..PARTS {
                            node.step::<LONG>(first + index * part);
                        }
                    }
                    at += PARTS * part;
                }
                // Memory past the end is not prefetched, since a peer may be about to write there.
                let prefetch_until = len.saturating_sub(PREFETCH_DISTANCE / in_width);
                while at <= len - LONG {
                    if at < prefetch_until {
                        prefetch_both(at * in_width + PREFETCH_DISTANCE);
                    }
                    node.step::<LONG>(at);
                    at += LONG;
                }
            }
            at = node.steps::<SHORT>(at, len);
            node.steps::<1>(at, len);
        }
    }
}
