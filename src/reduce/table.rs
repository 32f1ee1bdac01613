//! Which kernel serves which type and operator, worked out at compile time.

use std::sync::LazyLock;

use super::combine::{And, Max, Min, Or, Prod, Sum, Xor};
use super::format::{Bf16, F16, Plain};
use super::isa::{self, Isa};
use super::kernel::Kernel;
use super::{ElementType, Op};

/// All that a fold needs to know of one operator on one type.
#[derive(Clone, Copy, Debug)]
pub(super) struct Entry {
    /// By whether the stage is the first, then by whether it is the last.
    pub kernels: [[Kernel; 2]; 2],
    /// The base-2 logarithms of the bytes in a partial result and in an element.
    pub log_widths: [u8; 2],
    pub is_float: bool,
}

/// The kernels of one instruction set, which this CPU supports.
pub(super) struct Table([[Option<Entry>; Op::ALL.len()]; ElementType::COUNT]);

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
        self.0[usize::from(element.code() - 1)][usize::from(op.code() - 1)].as_ref()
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
        Self(rows)
    }
}

const fn entry<I: Isa>(element: ElementType, op: Op) -> Option<Entry> {
    match (op, element.is_float()) {
        (Op::Mean, false) | (Op::BitAnd | Op::BitOr | Op::BitXor, true) => None,
        (_, is_float) => Some(Entry {
            kernels: [
                [select::<I>(element, op, false, false), select::<I>(element, op, false, true)],
                [select::<I>(element, op, true, false), select::<I>(element, op, true, true)],
            ],
            log_widths: [element.wide_size().ilog2() as u8, element.size().ilog2() as u8],
            is_float,
        }),
    }
}

/// The kernel for an operator that `element` supports. The numbers are lanes to a step.
const fn select<I: Isa>(element: ElementType, op: Op, first: bool, last: bool) -> Kernel {
    use ElementType as E;

    macro_rules! integer {
        ($unsigned:ty, $ordered:ty, $lanes:literal) => {
            match op {
                // Sums and products have the same bits whatever the sign; bit operators, whatever the width.
                Op::Sum | Op::Mean => I::run::<Plain<$unsigned>, Plain<$unsigned>, Sum, $lanes>,
                Op::Prod => I::run::<Plain<$unsigned>, Plain<$unsigned>, Prod, $lanes>,
                Op::Min => I::run::<Plain<$ordered>, Plain<$ordered>, Min, $lanes>,
                Op::Max => I::run::<Plain<$ordered>, Plain<$ordered>, Max, $lanes>,
                Op::BitAnd => I::run::<Plain<u8>, Plain<u8>, And, 64>,
                Op::BitOr => I::run::<Plain<u8>, Plain<u8>, Or, 64>,
                Op::BitXor => I::run::<Plain<u8>, Plain<u8>, Xor, 64>,
            }
        };
    }
    macro_rules! float {
        ($in:ty, $out:ty, $lanes:literal) => {
            match op {
                Op::Sum | Op::Mean => I::run::<$in, $out, Sum, $lanes>,
                Op::Prod => I::run::<$in, $out, Prod, $lanes>,
                Op::Min => I::run::<$in, $out, Min, $lanes>,
                Op::Max => I::run::<$in, $out, Max, $lanes>,
                Op::BitAnd | Op::BitOr | Op::BitXor => {
                    unreachable!()
                }
            }
        };
    }

    match (element, first, last) {
        (E::I8, ..) => integer!(u8, i8, 64),
        (E::I16, ..) => integer!(u16, i16, 32),
        (E::I32, ..) => integer!(u32, i32, 16),
        (E::I64, ..) => integer!(u64, i64, 8),
        (E::U8, ..) => integer!(u8, u8, 64),
        (E::U16, ..) => integer!(u16, u16, 32),
        (E::U32, ..) => integer!(u32, u32, 16),
        (E::Usize, ..) if usize::BITS == 32 => integer!(u32, u32, 16),
        (E::U64 | E::Usize, ..) => integer!(u64, u64, 8),
        (E::F64, ..) => float!(Plain<f64>, Plain<f64>, 8),
        (E::F32, ..) | (E::F16 | E::Bf16, false, false) => float!(Plain<f32>, Plain<f32>, 16),
        (E::F16, true, true) => float!(F16, F16, 16),
        (E::F16, true, false) => float!(F16, Plain<f32>, 16),
        (E::F16, false, true) => float!(Plain<f32>, F16, 16),
        (E::Bf16, true, true) => float!(Bf16<true>, Bf16<true>, 32),
        (E::Bf16, true, false) => float!(Bf16<false>, Plain<f32>, 16),
        (E::Bf16, false, true) => float!(Plain<f32>, Bf16<false>, 16),
    }
}
