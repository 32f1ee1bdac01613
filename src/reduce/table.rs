//! Which kernel serves which type and operator, worked out at compile time.

use std::sync::LazyLock;

use half::{bf16, f16};

use super::combine::{And, Max, Min, OnBits, Or, Prod, Sum, Xor};
use super::format::{Bf16, F16, Format, PairedBf16, Plain};
use super::isa::{self, Body, Isa};
use super::kernel::{Kernel, Loop, PairKernel};
use super::{ElementType, Op};

/// One stage of one operator on one type.
#[derive(Clone, Copy, Debug)]
pub(super) struct Kernels {
    pub any: Kernel,
    pub pair: PairKernel,
}

impl Kernels {
    const fn of<I: Isa, B: Body>() -> Self {
        Self { any: I::any::<B>, pair: I::pair::<B> }
    }
}

/// All that a fold needs to know of one operator on one type.
#[derive(Clone, Copy, Debug)]
pub(super) struct Entry {
    /// By whether the stage is the first, then by whether it is the last.
    pub kernels: [[Kernels; 2]; 2],
    /// The base-2 logarithms of the bytes in a value that is read, by whether the stage is the first, and in one
    /// that is written, by whether it is the last.
    pub log_read: [u8; 2],
    pub log_written: [u8; 2],
    pub is_float: bool,
}

/// The kernels of one instruction set, which this CPU supports.
pub(super) struct Table {
    rows: [Row; ElementType::COUNT],
    /// For `f16` and `bf16`, with results in `f32`.
    widening: [Row; 2],
}

/// By operator.
type Row = [Option<Entry>; Op::ALL.len()];

impl Table {
    /// The table of every instruction set that this CPU supports, slowest first.
    pub(super) fn supported() -> impl Iterator<Item = &'static Self> {
        let tables = [
            (true, &const { Self::of::<isa::Baseline>() }),
            #[cfg(target_arch = "x86_64")]
            (isa::Avx2::is_supported(), &const { Self::of::<isa::Avx2>() }),
            #[cfg(target_arch = "x86_64")]
            (isa::Avx512::is_supported(), &const { Self::of::<isa::Avx512>() }),
        ];
        tables.into_iter().filter_map(|(supported, table)| supported.then_some(table))
    }

    #[inline]
    pub(super) fn fastest() -> &'static Self {
        static FASTEST: LazyLock<&Table> =
            LazyLock::new(|| Table::supported().last().expect("every CPU has the baseline"));
        *FASTEST
    }

    /// `None` if `op` is not defined on `element`.
    #[inline]
    pub(super) fn get(&self, element: ElementType, op: Op) -> Option<&Entry> {
        self.rows[usize::from(element.code() - 1)][usize::from(op.code() - 1)].as_ref()
    }

    /// [`get`](Self::get), with results that stay as wide as partial results.
    #[inline]
    pub(super) fn get_widening(&self, element: ElementType, op: Op) -> Option<&Entry> {
        match element {
            ElementType::F16 => self.widening[0][usize::from(op.code() - 1)].as_ref(),
            ElementType::Bf16 => self.widening[1][usize::from(op.code() - 1)].as_ref(),
            _ => self.get(element, op),
        }
    }

    const fn of<I: Isa>() -> Self {
        let mut rows = [[None; Op::ALL.len()]; ElementType::COUNT];
        let mut cell = 0;
        while cell < rows.len() * Op::ALL.len() {
            let (row, column) = (cell / Op::ALL.len(), cell % Op::ALL.len());
            let element = ElementType::from_code(row as u8 + 1).expect("codes have no gaps");
            rows[row][column] = entry::<I>(element, Op::ALL[column]);
            cell += 1;
        }
        let [f16, bf16] = [ElementType::F16.code() as usize - 1, ElementType::Bf16.code() as usize - 1];
        Self { rows, widening: [widening(rows[f16]), widening(rows[bf16])] }
    }
}

/// `row`, with a last stage that writes what the other stages do.
const fn widening(mut row: Row) -> Row {
    let mut column = 0;
    while column < row.len() {
        if let Some(Entry { kernels, log_written, .. }) = &mut row[column] {
            *kernels = [[kernels[0][0]; 2], [kernels[1][0]; 2]];
            *log_written = [log_written[0]; 2];
        }
        column += 1;
    }
    row
}

const fn entry<I: Isa>(element: ElementType, op: Op) -> Option<Entry> {
    let log_widths = [element.wide_size().ilog2() as u8, element.size().ilog2() as u8];
    match (op, element.is_float()) {
        (Op::Mean, false) | (Op::BitAnd | Op::BitOr | Op::BitXor, true) => None,
        (_, is_float) => Some(Entry {
            kernels: [
                [select::<I>(element, op, false, false), select::<I>(element, op, false, true)],
                [select::<I>(element, op, true, false), select::<I>(element, op, true, true)],
            ],
            log_read: log_widths,
            log_written: log_widths,
            is_float,
        }),
    }
}

/// The kernels for an operator that `element` supports.
const fn select<I: Isa>(element: ElementType, op: Op, first: bool, last: bool) -> Kernels {
    use ElementType as E;

    // A long step reads one cache line of each input. A short step covers 16 bytes of elements.
    macro_rules! kernels {
        ($isa:ty, $op:ty, $in:ty => $out:ty) => {{
            const IN: usize = size_of::<<$in as Format>::Stored>();
            const OUT: usize = size_of::<<$out as Format>::Stored>();
            Kernels::of::<$isa, Loop<$in, $out, $op, { 64 / IN }, { 16 / if IN < OUT { IN } else { OUT } }>>()
        }};
        ($op:ty, $type:ty) => {
            kernels!(I::ForRareOps, $op, Plain<$type> => Plain<$type>)
        };
    }
    macro_rules! integer {
        ($unsigned:ty, $ordered:ty) => {
            match op {
                // Sums and products have the same bits whatever the sign; bit operators, whatever the width.
                Op::Sum | Op::Mean => kernels!(Sum, $unsigned),
                Op::Prod => kernels!(Prod, $unsigned),
                Op::Min => kernels!(Min, $ordered),
                Op::Max => kernels!(Max, $ordered),
                Op::BitAnd => kernels!(And, u8),
                Op::BitOr => kernels!(Or, u8),
                Op::BitXor => kernels!(Xor, u8),
            }
        };
    }
    macro_rules! float {
        ($in:ty => $out:ty) => {
            float!($in => $out, kernels!(I::ForRareOps, Min, $in => $out), kernels!(I::ForRareOps, Max, $in => $out))
        };
        ($half:ident as $format:ty) => {{
            const INFINITY: u16 = $half::INFINITY.to_bits();
            float!($format => $format, kernels!(OnBits<Min, INFINITY>, i16), kernels!(OnBits<Max, INFINITY>, i16))
        }};
        ($in:ty => $out:ty, $min:expr, $max:expr) => {
            match op {
                Op::Sum | Op::Mean => kernels!(I, Sum, $in => $out),
                Op::Prod => kernels!(I::ForRareOps, Prod, $in => $out),
                Op::Min => $min,
                Op::Max => $max,
                Op::BitAnd | Op::BitOr | Op::BitXor => unreachable!(),
            }
        };
    }

    match (element, first, last) {
        (E::I8, ..) => integer!(u8, i8),
        (E::I16, ..) => integer!(u16, i16),
        (E::I32, ..) => integer!(u32, i32),
        (E::I64, ..) => integer!(u64, i64),
        (E::U8, ..) => integer!(u8, u8),
        (E::U16, ..) => integer!(u16, u16),
        (E::U32, ..) => integer!(u32, u32),
        (E::Usize, ..) if usize::BITS == 32 => integer!(u32, u32),
        (E::U64 | E::Usize, ..) => integer!(u64, u64),
        (E::F64, ..) => float!(Plain<f64> => Plain<f64>),
        (E::F32, ..) | (E::F16 | E::Bf16, false, false) => float!(Plain<f32> => Plain<f32>),
        (E::F16, true, true) => float!(f16 as F16),
        (E::F16, true, false) => float!(F16 => Plain<f32>),
        (E::F16, false, true) => float!(Plain<f32> => F16),
        (E::Bf16, true, true) => float!(bf16 as PairedBf16),
        (E::Bf16, true, false) => float!(Bf16 => Plain<f32>),
        (E::Bf16, false, true) => float!(Plain<f32> => Bf16),
    }
}
