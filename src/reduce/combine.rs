//! The arithmetic on one pair of values, written so that it compiles to vector instructions.

use std::marker::PhantomData;

/// An operator on values of type `T`.
pub(super) trait Combine<T> {
    /// Whether this is a sum of floats. Gradients are, so it gets more loops, at a cost in compile time.
    const FLOAT_SUM: bool = false;

    /// Whether results are rounded, so that the order of combining shows in the bits.
    const ROUNDS: bool = false;

    fn combine(a: T, b: T) -> T;

    /// Divides the sums of a mean. Other operators leave the values as they are.
    #[inline(always)]
    fn finish<const LANES: usize>(values: [T; LANES], _divisor: u32) -> [T; LANES] {
        values
    }
}

pub(super) struct Sum;
pub(super) struct Prod;
pub(super) struct Min;
pub(super) struct Max;
pub(super) struct And;
pub(super) struct Or;
pub(super) struct Xor;

/// Runs `$body` for each `$lane` below `$count`. Unoptimised, an iterator is several times slower.
macro_rules! each_lane {
    ($lane:ident < $count:expr => $body:expr) => {{
        let mut $lane = 0;
        while $lane < $count {
            $body;
            $lane += 1;
        }
    }};
}
pub(super) use each_lane;

macro_rules! combine {
    ($op:ident for $($type:ident)*: |$a:ident, $b:ident| $body:expr) => {$(
        impl Combine<$type> for $op {
            #[inline(always)]
            fn combine($a: $type, $b: $type) -> $type {
                $body
            }
        }
    )*};
}

combine!(Sum for u8 u16 u32 u64: |a, b| a.wrapping_add(b));
combine!(Prod for u8 u16 u32 u64: |a, b| a.wrapping_mul(b));
combine!(Min for u8 u16 u32 u64 i8 i16 i32 i64: |a, b| if a < b { a } else { b });
combine!(Max for u8 u16 u32 u64 i8 i16 i32 i64: |a, b| if a > b { a } else { b });
combine!(And for u8: |a, b| a & b);
combine!(Or for u8: |a, b| a | b);
combine!(Xor for u8: |a, b| a ^ b);
combine!(Max for f32 f64: |a, b| -Min::combine(-a, -b));

macro_rules! floats {
    ($($type:ident: $bits:ident),*) => {$(
        impl Combine<$type> for Sum {
            const FLOAT_SUM: bool = true;
            const ROUNDS: bool = true;

            #[inline(always)]
            fn combine(a: $type, b: $type) -> $type {
                a + b
            }

            #[inline(always)]
            fn finish<const LANES: usize>(mut sums: [$type; LANES], divisor: u32) -> [$type; LANES] {
                if divisor == 1 {
                    return sums;
                }
                if divisor & (divisor - 1) == 0 {
                    // The reciprocal of a power of two is exact, so this gives a division's bits.
                    let exponent = $type::MIN_POSITIVE.to_bits() * $bits::from(divisor.trailing_zeros());
                    let reciprocal = $type::from_bits($type::to_bits(1.0) - exponent);
                    each_lane!(lane < LANES => sums[lane] *= reciprocal);
                } else {
                    each_lane!(lane < LANES => sums[lane] /= divisor as $type);
                }
                sums
            }
        }

        impl Combine<$type> for Prod {
            const ROUNDS: bool = true;

            #[inline(always)]
            fn combine(a: $type, b: $type) -> $type {
                a * b
            }
        }

        impl Combine<$type> for Min {
            /// The two comparisons pick different sides only for a NaN or for equal values. Merging
            /// the bits then keeps the NaN, or the sign of −0.
            #[inline(always)]
            fn combine(a: $type, b: $type) -> $type {
                let one = if a < b { a } else { b };
                let other = if b < a { b } else { a };
                $type::from_bits(one.to_bits() | other.to_bits())
            }
        }
    )*};
}

floats!(f32: u32, f64: u64);

/// `Min` or `Max` on the bits of a 16-bit float whose infinity is `INFINITY`.
///
/// The result is one of the operands or a NaN, so nothing needs widening or rounding. As integers,
/// floats are in order unless both are negative, when the order is reversed.
pub(super) struct OnBits<C, const INFINITY: u16>(PhantomData<C>);

impl<const INFINITY: u16> Combine<i16> for OnBits<Min, INFINITY> {
    #[inline(always)]
    fn combine(a: i16, b: i16) -> i16 {
        // With a negative operand the least has the greatest unsigned bits, as has a negative NaN.
        let greatest: u16 = Max::combine(a as u16, b as u16);
        let negative = greatest & (greatest as i16 >> 15) as u16;
        let least = Max::combine(Min::combine(a, b) as u16, negative) as i16;
        let positive_nan = Max::combine(a, b) > INFINITY as i16;
        least | -(positive_nan as i16)
    }
}

impl<const INFINITY: u16> Combine<i16> for OnBits<Max, INFINITY> {
    #[inline(always)]
    fn combine(a: i16, b: i16) -> i16 {
        OnBits::<Min, INFINITY>::combine(a ^ i16::MIN, b ^ i16::MIN) ^ i16::MIN
    }
}
