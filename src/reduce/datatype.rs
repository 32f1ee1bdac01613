//! Types that travel as other elements, and are compared by their own names.

use std::fmt;

use super::{Element, ElementType, Op, type_of};

macro_rules! datatypes {
    ($($(#[$doc:meta])+ $variant:ident($name:literal, $element:ident) = $code:literal,)*) => {
        /// A type that is no [`Element`], and whose values a buffer of elements holds.
        ///
        /// [`set_datatype`](crate::World::set_datatype) has ranks compare it, so that none takes booleans for bytes,
        /// or one format of floats for another. It displays as PyTorch's name for the type.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Datatype {
            $($(#[$doc])+ $variant,)*
        }

        impl Datatype {
            /// Its number on the wire. These follow the element types', and a signature has room up to 30.
            #[inline]
            fn code(self) -> u8 {
                match self { $(Self::$variant => $code,)* }
            }

            fn from_code(code: u8) -> Option<Self> {
                match code {
                    $($code => Some(Self::$variant),)*
                    _ => None,
                }
            }

            /// What it travels as.
            #[inline]
            fn element(self) -> ElementType {
                match self { $(Self::$variant => ElementType::$element,)* }
            }
        }

        impl fmt::Display for Datatype {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.pad(match self { $(Self::$variant => $name,)* })
            }
        }
    };
}

datatypes! {
    /// 0 or 1 in a `u8`.
    Bool("bool", U8) = 14,
    /// Two `f16`.
    Complex32("complex32", F16) = 15,
    /// Two `f32`.
    Complex64("complex64", F32) = 16,
    /// Two `f64`.
    Complex128("complex128", F64) = 17,
    /// A float in a `u8`, with 4 bits of exponent and no infinities.
    Float8E4M3Fn("float8_e4m3fn", U8) = 18,
    /// A float in a `u8`, with 4 bits of exponent, no infinities and no −0.
    Float8E4M3Fnuz("float8_e4m3fnuz", U8) = 19,
    /// A float in a `u8`, with 5 bits of exponent.
    Float8E5M2("float8_e5m2", U8) = 20,
    /// A float in a `u8`, with 5 bits of exponent, no infinities and no −0.
    Float8E5M2Fnuz("float8_e5m2fnuz", U8) = 21,
    /// A power of two in a `u8`.
    Float8E8M0Fnu("float8_e8m0fnu", U8) = 22,
    /// Two floats of 4 bits in a `u8`.
    Float4E2M1FnX2("float4_e2m1fn_x2", U8) = 23,
}

impl Datatype {
    /// Whether `op`, applied to the elements, does the same to values of this type. A reduction by any other
    /// operator is an invalid argument.
    ///
    /// Complex numbers take `Sum` and `Mean`, and booleans all but those. The small floats take none.
    pub fn supports(self, op: Op) -> bool {
        let adds = matches!(op, Op::Sum | Op::Mean);
        if self == Self::Bool { !adds } else { self.is_complex() && adds }
    }

    fn is_complex(self) -> bool {
        matches!(self, Self::Complex32 | Self::Complex64 | Self::Complex128)
    }
}

/// The type by which ranks compare a buffer: its elements', or a datatype that those hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WireType {
    pub element: ElementType,
    pub datatype: Option<Datatype>,
}

impl WireType {
    /// The `datatype` counts only if it travels as `element`.
    #[inline]
    pub fn new(element: ElementType, datatype: Option<Datatype>) -> Self {
        Self { element, datatype: datatype.filter(|datatype| datatype.element() == element) }
    }

    #[inline]
    pub fn of<T: Element>(datatype: Option<Datatype>) -> Self {
        Self::new(type_of::<T>(), datatype)
    }

    #[inline]
    pub fn code(self) -> u8 {
        self.datatype.map_or(self.element.code(), Datatype::code)
    }

    #[inline]
    pub fn from_code(code: u8) -> Option<Self> {
        match ElementType::from_code(code) {
            Some(element) => Some(Self { element, datatype: None }),
            None => Datatype::from_code(code).map(|datatype| Self::new(datatype.element(), Some(datatype))),
        }
    }

    /// "f32 × 1000", given the number of elements. With none, it is the name alone.
    pub fn describe(self, len: Option<u64>) -> String {
        let name = self.datatype.map_or(self.element.to_string(), |datatype| datatype.to_string());
        match len {
            None => name,
            Some(len) if self.datatype.is_some_and(Datatype::is_complex) => {
                format!("{name} × {}", len as f64 / 2.0)
            }
            Some(len) => format!("{name} × {len}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_type_has_a_code_and_a_name_of_its_own() {
        let types = Vec::from_iter((0..=255).filter_map(WireType::from_code));
        assert!(types.iter().map(|wire| wire.code()).eq(1..=23));
        let names = std::collections::HashSet::<_>::from_iter(types.iter().map(|wire| wire.describe(None)));
        assert_eq!(names.len(), types.len());
    }
}
