//! What each operator means, written with none of the library's code.

use rankwise::{
    Element, Op,
    half::{bf16, f16},
};

pub const OPS: [Op; 8] = [Op::Sum, Op::Prod, Op::Min, Op::Max, Op::Mean, Op::BitAnd, Op::BitOr, Op::BitXor];

pub trait Model: Element {
    fn sample(noise: u64) -> Self;
    /// `None` if the operator does not apply to the type.
    fn reduce(values: &[Self], op: Op) -> Option<Self>;
    /// The result for no values.
    fn identity(op: Op) -> Self;
    fn bits(self) -> u64;
}

/// Data that differs by rank and by position.
pub fn data<T: Model>(rank: usize, len: usize) -> Vec<T> {
    (0..len).map(|at| element(rank, at)).collect()
}

pub fn element<T: Model>(rank: usize, at: usize) -> T {
    let noise = (((rank as u64 + 1) << 40) + at as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    T::sample((noise ^ noise >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 7 ^ noise)
}

/// The reduction of every rank's [`data`].
pub fn reduced<T: Model>(size: usize, len: usize, op: Op) -> Option<Vec<T>> {
    T::reduce(&[T::default()], op)?;
    (0..len).map(|at| T::reduce(&Vec::from_iter((0..size).map(|rank| element(rank, at))), op)).collect()
}

#[track_caller]
pub fn assert_same<T: Model>(got: &[T], expected: &[T], what: impl std::fmt::Debug) {
    assert_eq!(got.len(), expected.len(), "{what:?}");
    if let Some(at) = (0..got.len()).find(|&at| got[at].bits() != expected[at].bits()) {
        let (name, len) = (std::any::type_name::<T>(), got.len());
        panic!("{what:?} of {name} × {len}: element {at} is {:?}, not {:?}", got[at], expected[at]);
    }
}

pub fn pairwise<T: Clone>(values: &[T], combine: &impl Fn(T, T) -> T) -> T {
    if let [only] = values {
        return only.clone();
    }
    let (left, right) = values.split_at(values.len().next_power_of_two() / 2);
    combine(pairwise(left, combine), pairwise(right, combine))
}

macro_rules! integers {
    ($($type:ty)*) => {$(
        impl Model for $type {
            fn sample(noise: u64) -> Self {
                noise as Self
            }

            fn reduce(values: &[Self], op: Op) -> Option<Self> {
                let combine: fn(Self, Self) -> Self = match op {
                    Op::Sum => Self::wrapping_add,
                    Op::Prod => Self::wrapping_mul,
                    Op::Min => Self::min,
                    Op::Max => Self::max,
                    Op::BitAnd => |a, b| a & b,
                    Op::BitOr => |a, b| a | b,
                    Op::BitXor => |a, b| a ^ b,
                    _ => return None,
                };
                values.iter().copied().reduce(combine)
            }

            fn identity(op: Op) -> Self {
                match op {
                    Op::Prod => 1,
                    Op::Min => Self::MAX,
                    Op::Max => Self::MIN,
                    Op::BitAnd => !0,
                    _ => 0,
                }
            }

            fn bits(self) -> u64 {
                self as u64
            }
        }
    )*};
}

macro_rules! floats {
    ($($type:ty, $wide:ty, $round:expr;)*) => {$(
        impl Model for $type {
            fn sample(noise: u64) -> Self {
                $round((noise % 400_009) as $wide / 100_003.0 - 2.0)
            }

            fn reduce(values: &[Self], op: Op) -> Option<Self> {
                let combine: fn($wide, $wide) -> $wide = match op {
                    Op::Sum | Op::Mean => |a, b| a + b,
                    Op::Prod => |a, b| a * b,
                    Op::Min => |a, b| if a.total_cmp(&b).is_le() { a } else { b },
                    Op::Max => |a, b| if a.total_cmp(&b).is_ge() { a } else { b },
                    _ => return None,
                };
                let total = pairwise(&Vec::from_iter(values.iter().map(|&value| <$wide>::from(value))), &combine);
                Some($round(if op == Op::Mean { total / values.len() as $wide } else { total }))
            }

            fn identity(op: Op) -> Self {
                $round(match op {
                    Op::Prod => 1.0,
                    Op::Min => <$wide>::INFINITY,
                    Op::Max => <$wide>::NEG_INFINITY,
                    _ => 0.0,
                })
            }

            fn bits(self) -> u64 {
                self.to_bits().into()
            }
        }
    )*};
}

integers!(i8 i16 i32 i64 u8 u16 u32 u64 usize);
floats! {
    f32, f32, std::convert::identity;
    f64, f64, std::convert::identity;
    f16, f32, f16::from_f32;
    bf16, f32, bf16::from_f32;
}

/// Calls a generic function once for each element type.
macro_rules! each_type {
    ($function:ident $arguments:tt) => {
        each_type!(@ $function $arguments i8, i16, i32, i64, u8, u16, u32, u64, usize, f32, f64, rankwise::half::f16, rankwise::half::bf16)
    };
    (@ $function:ident $arguments:tt $($type:ty),*) => {{ $($function::<$type> $arguments;)* }};
}
pub(crate) use each_type;
