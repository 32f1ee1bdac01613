//! The operators of a reduction.

/// How a reduction combines the ranks' values, position by position.
///
/// Values are always combined in one order, a pairwise tree over rank numbers: five ranks give
/// `((x0 + x1) + (x2 + x3)) + x4`. So for a given world size a result depends on the inputs alone,
/// down to the last bit (a NaN's sign and payload aside). `f16` and `bf16` are combined as `f32`
/// and rounded once, to nearest even.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// The sum. Integers wrap.
    Sum,
    /// The product. Integers wrap.
    Prod,
    /// The least value. Any NaN gives NaN, and −0 is less than +0.
    Min,
    /// The greatest value. Any NaN gives NaN, and +0 is greater than −0.
    Max,
    /// The sum, divided once by the number of ranks. Floats only.
    Mean,
    /// Bitwise and. Integers only.
    BitAnd,
    /// Bitwise or. Integers only.
    BitOr,
    /// Bitwise exclusive or. Integers only.
    BitXor,
}

impl Op {
    /// In the order of their codes.
    pub(super) const ALL: [Self; 8] =
        [Self::Sum, Self::Prod, Self::Min, Self::Max, Self::Mean, Self::BitAnd, Self::BitOr, Self::BitXor];

    /// The operator's number on the wire: 1 to 8.
    #[inline]
    pub(crate) const fn code(self) -> u8 {
        self as u8 + 1
    }

    /// The operator whose [`code`](Self::code) this is.
    pub(crate) fn from_code(code: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|op| op.code() == code)
    }
}
