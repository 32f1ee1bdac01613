//! The types that collectives carry.

use std::fmt;

use half::{bf16, f16};

use super::Op;

/// A number that collectives can carry and reduce.
///
/// These are `i8` to `i64`, `u8` to `u64`, `usize`, `f32`, `f64`, [`half::f16`] and
/// [`half::bf16`]. The trait is sealed: other crates cannot add to the list, and what they
/// can reach through `Sealed` may change in any release.
pub trait Element: Sealed + Copy + Default + fmt::Debug + PartialOrd + Send + Sync + 'static {}

/// A 16-bit float: [`half::f16`] or [`half::bf16`].
pub trait HalfFloat: Element {}

impl HalfFloat for f16 {}
impl HalfFloat for bf16 {}

/// The private half of [`Element`].
pub trait Sealed: bytemuck::Pod {
    #[doc(hidden)]
    const TYPE: ElementType;
    /// One, the least value and the greatest.
    #[doc(hidden)]
    const IDENTITIES: [Self; 3];
}

macro_rules! identities {
    (f16) => {
        [f16::ONE, f16::NEG_INFINITY, f16::INFINITY]
    };
    (bf16) => {
        [bf16::ONE, bf16::NEG_INFINITY, bf16::INFINITY]
    };
    (f32) => {
        [1.0, f32::NEG_INFINITY, f32::INFINITY]
    };
    (f64) => {
        [1.0, f64::NEG_INFINITY, f64::INFINITY]
    };
    ($integer:ident) => {
        [1, $integer::MIN, $integer::MAX]
    };
}

macro_rules! elements {
    ($($variant:ident($type:ident) = $code:literal,)*) => {
        /// An [`Element`] type as a value. The numbers go on the wire.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum ElementType {
            $($variant = $code,)*
        }

        impl ElementType {
            /// How many types there are.
            pub(super) const COUNT: usize = [$($code),*].len();

            /// The type whose [`code`](Self::code) this is.
            pub(crate) const fn from_code(code: u8) -> Option<Self> {
                match code {
                    $($code => Some(Self::$variant),)*
                    _ => None,
                }
            }

            /// Bytes in one element.
            #[inline]
            pub(crate) const fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$type>(),)*
                }
            }
        }

        impl fmt::Display for ElementType {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.pad(match self {
                    $(Self::$variant => stringify!($type),)*
                })
            }
        }

        $(
            impl Element for $type {}
            impl Sealed for $type {
                const TYPE: ElementType = ElementType::$variant;
                const IDENTITIES: [Self; 3] = identities!($type);
            }
        )*
    };
}

elements! {
    I8(i8) = 1,
    I16(i16) = 2,
    I32(i32) = 3,
    I64(i64) = 4,
    U8(u8) = 5,
    U16(u16) = 6,
    U32(u32) = 7,
    U64(u64) = 8,
    Usize(usize) = 9,
    F32(f32) = 10,
    F64(f64) = 11,
    F16(f16) = 12,
    Bf16(bf16) = 13,
}

impl ElementType {
    /// The type's number on the wire: 1 to 13.
    #[inline]
    pub(crate) const fn code(self) -> u8 {
        self as u8
    }

    /// Bytes in one partial result: half-precision types are combined as `f32`.
    #[inline]
    pub(crate) const fn wide_size(self) -> usize {
        match self {
            Self::F16 | Self::Bf16 => size_of::<f32>(),
            _ => self.size(),
        }
    }

    #[inline]
    pub(super) const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64 | Self::F16 | Self::Bf16)
    }
}

/// `T` as a value.
pub(crate) const fn type_of<T: Element>() -> ElementType {
    T::TYPE
}

/// What `op` makes of no values at all.
pub(crate) fn identity<T: Element>(op: Op) -> T {
    let [one, least, greatest] = T::IDENTITIES;
    match op {
        Op::Sum | Op::Mean | Op::BitOr | Op::BitXor => T::default(),
        Op::Prod => one,
        Op::Min => greatest,
        Op::Max => least,
        Op::BitAnd => bytemuck::pod_read_unaligned(&[u8::MAX; 8][..size_of::<T>()]),
    }
}

/// The memory of `elements`.
#[inline]
pub(crate) fn bytes_of<T: Element>(elements: &[T]) -> &[u8] {
    bytemuck::cast_slice(elements)
}

/// The memory of `elements`, for writing.
#[inline]
pub(crate) fn bytes_of_mut<T: Element>(elements: &mut [T]) -> &mut [u8] {
    bytemuck::cast_slice_mut(elements)
}
