//! One node of the tree, computed a few values at a step.

#![allow(unsafe_code)]

use std::hint::black_box;
use std::marker::PhantomData;

use super::combine::{Combine, each_lane};
use super::format::Format;
use super::isa::Isa;

/// The most inputs that a node combines: three levels of the tree.
pub(super) const FAN_IN: usize = 8;

/// `out = (((a ∘ b) ∘ (c ∘ d)) ∘ …) / divisor`, for 1 to `MOST` inputs.
///
/// Their number is a branch in each step rather than a type parameter: it is always predicted, and
/// there is far less code to compile.
///
/// The unsafe functions need a [`Kernel`](super::kernel::Kernel)'s conditions, and buffers that
/// reach to the last position named.
pub(super) struct Node<'a, I, In, Out, C, const MOST: usize> {
    inputs: &'a [*const u8],
    out: *mut u8,
    divisor: u32,
    types: PhantomData<(I, In, Out, C)>,
}

/// Defines `$name`, which combines the up to `2 * $half` inputs from `first` out of two `$below`.
macro_rules! level {
    ($name:ident = 2 * $below:ident($half:literal)) => {
        #[inline(always)]
        unsafe fn $name<const LANES: usize>(&self, first: usize, at: usize) -> [In::Value; LANES] {
            // SAFETY: the caller meets the same conditions.
            unsafe {
                let mut left = self.$below::<LANES>(first, at);
                if const { MOST > $half } {
                    if self.inputs.len() <= first + $half {
                        return left;
                    }
                    left = Self::combine(left, self.$below::<LANES>(first + $half, at));
                }
                left
            }
        }
    };
}

impl<'a, I, In, Out, C, const MOST: usize> Node<'a, I, In, Out, C, MOST>
where
    I: Isa,
    In: Format,
    Out: Format<Value = In::Value>,
    C: Combine<In::Value>,
{
    #[inline(always)]
    pub(super) fn new(inputs: &'a [*const u8], out: *mut u8, divisor: u32) -> Self {
        Self { inputs, out, divisor, types: PhantomData }
    }

    /// Makes all the whole steps that fit from `at` to `end`, and returns where they stop.
    #[inline(always)]
    pub(super) unsafe fn steps<const LANES: usize>(&self, mut at: usize, end: usize) -> usize {
        while at + LANES <= end {
            // SAFETY: the step stops by `end`; the caller guarantees the rest.
            unsafe { self.step::<LANES>(at) };
            at += LANES;
        }
        at
    }

    /// Computes the `LANES` values from position `at`.
    ///
    /// It reads all its inputs before it writes, so it becomes vector instructions even though the
    /// output may be an input.
    #[inline(always)]
    pub(super) unsafe fn step<const LANES: usize>(&self, at: usize) {
        // SAFETY: the caller meets the same conditions.
        unsafe {
            let values = if const { MOST == 2 } {
                self.two::<LANES>(0, at)
            } else if const { C::ROUNDS } {
                self.eight::<LANES>(0, at)
            } else {
                self.left_to_right::<LANES>(at)
            };
            Out::store::<I, LANES>(self.out.cast::<Out::Stored>().add(at), C::finish(values, self.divisor));
        }
        // Keeps the compiler from also vectorising across steps.
        black_box(());
    }

    /// Combines from left to right, which is the least code where every order gives the same bits.
    #[inline(always)]
    unsafe fn left_to_right<const LANES: usize>(&self, at: usize) -> [In::Value; LANES] {
        // SAFETY: the caller meets the same conditions.
        unsafe {
            let mut values = self.one::<LANES>(0, at);
            let mut index = 1;
            while index < self.inputs.len() {
                values = Self::combine(values, self.one::<LANES>(index, at));
                index += 1;
                // Keeps the compiler from vectorising across inputs.
                black_box(());
            }
            values
        }
    }

    level!(eight = 2 * four(4));
    level!(four = 2 * two(2));
    level!(two = 2 * one(1));

    #[inline(always)]
    unsafe fn one<const LANES: usize>(&self, index: usize, at: usize) -> [In::Value; LANES] {
        // SAFETY: the caller meets the same conditions.
        unsafe { In::load::<I, LANES>(self.inputs[index].cast::<In::Stored>().add(at)) }
    }

    #[inline(always)]
    unsafe fn combine<const LANES: usize>(
        mut left: [In::Value; LANES],
        right: [In::Value; LANES],
    ) -> [In::Value; LANES] {
        each_lane!(lane < LANES => left[lane] = C::combine(left[lane], right[lane]));
        // SAFETY: the caller guarantees the CPU's support.
        unsafe { I::pin_lanes(left) }
    }
}
