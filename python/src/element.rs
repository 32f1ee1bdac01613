//! Arrays' types and operators, in the library's terms.

use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    prelude::*,
};
use rankwise::{Datatype, Op};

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
pub struct Dtype {
    pub scalar: Scalar,
    /// What the scalars hold, unless they are the values themselves.
    pub datatype: Option<Datatype>,
    /// Bytes in one value.
    pub size: usize,
}

impl Dtype {
    pub const BYTE: Self = Self { scalar: Scalar::U8, datatype: None, size: 1 };

    pub fn from_dlpack(code: u8, bits: u8, lanes: u16) -> PyResult<Self> {
        use {Datatype::*, Scalar::*};
        let bits = usize::from(bits) * usize::from(lanes);
        let (scalar, datatype) = match (code, bits) {
            (0, 8) => (I8, None),
            (0, 16) => (I16, None),
            (0, 32) => (I32, None),
            (0, 64) => (I64, None),
            (1, 8) => (U8, None),
            (1, 16) => (U16, None),
            (1, 32) => (U32, None),
            (1, 64) => (U64, None),
            (2, 16) => (F16, None),
            (2, 32) => (F32, None),
            (2, 64) => (F64, None),
            (4, 16) => (Bf16, None),
            (5, 32) => (F16, Some(Complex32)),
            (5, 64) => (F32, Some(Complex64)),
            (5, 128) => (F64, Some(Complex128)),
            (6, 8) => (U8, Some(Bool)),
            (10, 8) => (U8, Some(Float8E4M3Fn)),
            (11, 8) => (U8, Some(Float8E4M3Fnuz)),
            (12, 8) => (U8, Some(Float8E5M2)),
            (13, 8) => (U8, Some(Float8E5M2Fnuz)),
            (14, 8) => (U8, Some(Float8E8M0Fnu)),
            (17, 8) => (U8, Some(Float4E2M1FnX2)),
            _ => {
                let why = format!("rankwise cannot carry elements of {bits} bits with DLPack code {code}");
                return Err(PyTypeError::new_err(why));
            }
        };
        Ok(Self { scalar, datatype, size: bits / 8 })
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
        let is_float = matches!(self.scalar, Scalar::F16 | Scalar::Bf16 | Scalar::F32 | Scalar::F64);
        let refused = match (self.datatype, op) {
            (Some(Datatype::Bool), Op::Sum) => return Ok(Op::BitOr),
            (Some(datatype), _) if !datatype.supports(op) => datatype.to_string(),
            (_, Op::Mean) if !is_float => "integers".into(),
            (_, Op::BitAnd | Op::BitOr | Op::BitXor) if is_float => "floats".into(),
            _ => return Ok(op),
        };
        Err(PyValueError::new_err(format!("cannot reduce {refused} with the operator {name:?}")))
    }
}
