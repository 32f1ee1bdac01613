//! Arrays' types and operators, in the library's terms.

use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    prelude::*,
};
use rankwise::Op;

/// The [`rankwise::Element`] as which an array travels.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scalar {
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    F16,
    Bf16,
    F32,
    F64,
}

/// Evaluates `$body` with `$T` as the type that `$scalar` stands for.
macro_rules! with_type {
    ($scalar:expr, $T:ident => $body:expr) => {
        $crate::element::with_type!(@ $scalar, $T, $body;
            I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64,
            F16 rankwise::half::f16, Bf16 rankwise::half::bf16, F32 f32, F64 f64)
    };
    (@ $scalar:expr, $T:ident, $body:expr; $($variant:ident $type:ty),*) => {
        match $scalar {
            $($crate::element::Scalar::$variant => {
                type $T = $type;
                $body
            })*
        }
    };
}
pub(crate) use with_type;

impl Scalar {
    pub fn size(self) -> usize {
        with_type!(self, T => size_of::<T>())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dtype {
    Real(Scalar),
    /// Two of these.
    Complex(Scalar),
    Bool,
    /// Any float of 8 bits, by its DLPack code.
    Float8(u8),
}

impl Dtype {
    pub fn from_dlpack(code: u8, bits: u8, lanes: u16) -> PyResult<Self> {
        use Scalar::*;
        Ok(match (code, u32::from(bits) * u32::from(lanes)) {
            (0, 8) => Self::Real(I8),
            (0, 16) => Self::Real(I16),
            (0, 32) => Self::Real(I32),
            (0, 64) => Self::Real(I64),
            (1, 8) => Self::Real(U8),
            (1, 16) => Self::Real(U16),
            (1, 32) => Self::Real(U32),
            (1, 64) => Self::Real(U64),
            (2, 16) => Self::Real(F16),
            (2, 32) => Self::Real(F32),
            (2, 64) => Self::Real(F64),
            (4, 16) => Self::Real(Bf16),
            (5, 32) => Self::Complex(F16),
            (5, 64) => Self::Complex(F32),
            (5, 128) => Self::Complex(F64),
            (6, 8) => Self::Bool,
            (7.., 8) => Self::Float8(code),
            (_, bits) => {
                let why = format!("rankwise cannot carry elements of {bits} bits with DLPack code {code}");
                return Err(PyTypeError::new_err(why));
            }
        })
    }

    pub fn scalar(self) -> Scalar {
        match self {
            Self::Real(scalar) | Self::Complex(scalar) => scalar,
            Self::Bool | Self::Float8(_) => Scalar::U8,
        }
    }

    /// Bytes in one element.
    pub fn size(self) -> usize {
        self.scalar().size() * if matches!(self, Self::Complex(_)) { 2 } else { 1 }
    }

    /// The operator on scalars that does to this type what `name` says.
    pub fn op(self, name: &str) -> PyResult<Op> {
        let op = match name {
            "sum" => Op::Sum,
            "prod" => Op::Prod,
            "min" => Op::Min,
            "max" => Op::Max,
            "mean" => Op::Mean,
            "and" => Op::BitAnd,
            "or" => Op::BitOr,
            "xor" => Op::BitXor,
            _ => {
                let why = format!("the operator is {name:?}, not sum, prod, min, max, mean, and, or or xor");
                return Err(PyValueError::new_err(why));
            }
        };
        let is_float = matches!(self.scalar(), Scalar::F16 | Scalar::Bf16 | Scalar::F32 | Scalar::F64);
        let refused = match (self, op) {
            (Self::Bool, Op::Sum) => return Ok(Op::BitOr),
            (Self::Bool, Op::Prod) => return Ok(Op::BitAnd),
            (Self::Bool, Op::Mean) => "booleans",
            (Self::Complex(_), Op::Sum | Op::Mean) => return Ok(op),
            (Self::Complex(_), _) => "complex numbers",
            (Self::Float8(_), _) => "floats of 8 bits",
            (_, Op::Mean) if !is_float => "integers",
            (_, Op::BitAnd | Op::BitOr | Op::BitXor) if is_float => "floats",
            _ => return Ok(op),
        };
        Err(PyValueError::new_err(format!("cannot reduce {refused} with the operator {name:?}")))
    }
}
