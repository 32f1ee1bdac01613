//! Instruction sets: the same kernels compiled once for each.

#![allow(unsafe_code)]

use super::convert;

/// The bodies of the two kernels, for an [`Isa`] to compile. Their safety conditions are those
/// of a [`Kernel`](super::kernel::Kernel).
pub(super) trait Body {
    unsafe fn any<I: Isa>(inputs: &[*const u8], out: *mut u8, bytes: usize, divisor: u32);

    unsafe fn pair<I: Isa>(a: *const u8, b: *const u8, out: *mut u8, bytes: usize, divisor: u32);
}

/// An instruction set. Its functions may be called only on a CPU that supports it.
pub(super) trait Isa {
    /// The instruction set for all kernels but sums of floats. The rest do too little arithmetic, or
    /// are too rare, to repay the time that a third copy takes to compile.
    type ForRareOps: Isa;

    /// Whether this set gets only the simplest loops, because few CPUs have nothing better.
    const COMPACT: bool;

    /// A [`Kernel`](super::kernel::Kernel).
    unsafe fn any<B: Body>(inputs: &[*const u8], out: *mut u8, bytes: usize, divisor: u32);

    /// A [`PairKernel`](super::kernel::PairKernel).
    unsafe fn pair<B: Body>(a: *const u8, b: *const u8, out: *mut u8, bytes: usize, divisor: u32);

    unsafe fn widen_f16<const LANES: usize>(stored: [u16; LANES]) -> [f32; LANES];

    /// Rounds to nearest even.
    unsafe fn narrow_f16<const LANES: usize>(values: [f32; LANES]) -> [u16; LANES];

    /// Returns `values` by way of vector registers, at no cost.
    ///
    /// Left to itself, the compiler reorders lanes between operations and pays for it in shuffles:
    /// a sum of four `bf16` buffers took twice as long.
    #[inline(always)]
    unsafe fn pin_lanes<T: Copy, const LANES: usize>(values: [T; LANES]) -> [T; LANES] {
        values
    }
}

macro_rules! isa {
    ($(#[doc = $doc:literal])* $name:ident, rare_ops: $rare_ops:ident, compact: $compact:expr, $convert:ident $(, $vector:ident in $class:ident, $features:literal)?) => {
        $(#[doc = $doc])*
        pub(super) struct $name;

        impl Isa for $name {
            type ForRareOps = $rare_ops;
            const COMPACT: bool = $compact;

            #[inline(never)]
            $(#[target_feature(enable = $features)])?
            unsafe fn any<B: Body>(inputs: &[*const u8], out: *mut u8, bytes: usize, divisor: u32) {
                // SAFETY: the caller meets the same conditions.
                unsafe { B::any::<Self>(inputs, out, bytes, divisor) }
            }

            $(#[target_feature(enable = $features)])?
            unsafe fn pair<B: Body>(a: *const u8, b: *const u8, out: *mut u8, bytes: usize, divisor: u32) {
                // SAFETY: the caller meets the same conditions.
                unsafe { B::pair::<Self>(a, b, out, bytes, divisor) }
            }

            #[inline]
            $(#[target_feature(enable = $features)])?
            unsafe fn widen_f16<const LANES: usize>(stored: [u16; LANES]) -> [f32; LANES] {
                convert::$convert::widen(stored)
            }

            #[inline]
            $(#[target_feature(enable = $features)])?
            unsafe fn narrow_f16<const LANES: usize>(values: [f32; LANES]) -> [u16; LANES] {
                convert::$convert::narrow(values)
            }

            $(
                #[inline]
                #[target_feature(enable = $features)]
                unsafe fn pin_lanes<T: Copy, const LANES: usize>(mut values: [T; LANES]) -> [T; LANES] {
                    use std::arch::{asm, x86_64::$vector};
                    let vectors = values.as_mut_ptr().cast::<$vector>();
                    // SAFETY: only whole vectors within `values` are read, and written back unchanged.
                    unsafe {
                        super::combine::each_lane!(index < const { size_of::<[T; LANES]>() / size_of::<$vector>() } => {
                            let mut vector = vectors.add(index).read_unaligned();
                            asm!("/* {} */", inout($class) vector, options(pure, nomem, nostack, preserves_flags));
                            vectors.add(index).write_unaligned(vector);
                        });
                    }
                    values
                }
            )?
        }
    };
}

isa!(
    /// What every CPU of the target has: SSE2 on x86-64, NEON on AArch64.
    Baseline, rare_ops: Baseline, compact: cfg!(target_arch = "x86_64"), portable
);
#[cfg(target_arch = "x86_64")]
isa!(Avx2, rare_ops: Avx2, compact: false, f16c, __m256 in ymm_reg, "avx2,f16c");
#[cfg(target_arch = "x86_64")]
isa!(Avx512, rare_ops: Avx2, compact: false, f16c, __m512 in zmm_reg, "avx2,f16c,avx512f,avx512bw,avx512dq,avx512vl");

#[cfg(target_arch = "x86_64")]
impl Avx2 {
    pub(super) fn is_supported() -> bool {
        is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
    }
}

#[cfg(target_arch = "x86_64")]
impl Avx512 {
    pub(super) fn is_supported() -> bool {
        Avx2::is_supported()
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
    }
}

/// Hints that the cache line at `address`, which need not be valid, will soon be read.
#[inline(always)]
pub(super) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE, and a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
