//! Every kernel against a plain loop that shares no code with it.

use ElementType::*;
use Op::*;
use half::{bf16, f16};

use super::table::Table;
use super::*;

const TYPES: [ElementType; 13] = [I8, I16, I32, I64, U8, U16, U32, U64, Usize, F32, F64, F16, Bf16];
const OPS: [Op; 8] = [Sum, Prod, Min, Max, Mean, BitAnd, BitOr, BitXor];
const WHOLE: Stage = Stage { first: true, last: true };

/// A value in the type that it is combined in.
#[derive(Clone, Copy, Debug)]
enum Number {
    Integer(i128),
    Single(f32),
    Double(f64),
}

fn decode(element: ElementType, bytes: &[u8]) -> Number {
    let (unsigned, signed) = match *bytes {
        [a] => (a.into(), (a as i8).into()),
        [a, b] => (u16::from_ne_bytes([a, b]).into(), i16::from_ne_bytes([a, b]).into()),
        [a, b, c, d] => (u32::from_ne_bytes([a, b, c, d]).into(), i32::from_ne_bytes([a, b, c, d]).into()),
        _ => (u64::from_ne_bytes(bytes.try_into().unwrap()), i64::from_ne_bytes(bytes.try_into().unwrap())),
    };
    match element {
        I8 | I16 | I32 | I64 => Number::Integer(signed.into()),
        U8 | U16 | U32 | U64 | Usize => Number::Integer(unsigned.into()),
        F16 => Number::Single(f16::from_bits(unsigned as u16).to_f32_const()),
        Bf16 => Number::Single(bf16::from_bits(unsigned as u16).to_f32_const()),
        F32 => Number::Single(f32::from_bits(unsigned as u32)),
        F64 => Number::Double(f64::from_bits(unsigned)),
    }
}

/// The element's bits, or `None` for any NaN.
fn bits(element: ElementType, number: Number) -> Option<u64> {
    match (number, element) {
        (Number::Integer(n), _) => Some(n as u64 & u64::MAX >> (64 - 8 * element.size())),
        (Number::Single(x), _) if x.is_nan() => None,
        (Number::Single(x), F16) => Some(f16::from_f32_const(x).to_bits().into()),
        (Number::Single(x), Bf16) => Some(bf16::from_f32_const(x).to_bits().into()),
        (Number::Single(x), _) => Some(x.to_bits().into()),
        (Number::Double(x), _) => (!x.is_nan()).then(|| x.to_bits()),
    }
}

fn apply(op: Op, a: Number, b: Number) -> Number {
    macro_rules! float {
        ($a:ident, $b:ident) => {
            match op {
                Prod => $a * $b,
                Min | Max if !$a.is_nan() && !$b.is_nan() => {
                    if $a.total_cmp(&$b).is_lt() == (op == Min) {
                        $a
                    } else {
                        $b
                    }
                }
                _ => $a + $b,
            }
        };
    }
    match (a, b) {
        (Number::Single(a), Number::Single(b)) => Number::Single(float!(a, b)),
        (Number::Double(a), Number::Double(b)) => Number::Double(float!(a, b)),
        (Number::Integer(a), Number::Integer(b)) => Number::Integer(match op {
            Sum | Mean => a.wrapping_add(b),
            Prod => a.wrapping_mul(b),
            Min => a.min(b),
            Max => a.max(b),
            BitAnd => a & b,
            BitOr => a | b,
            BitXor => a ^ b,
        }),
        _ => unreachable!(),
    }
}

/// Pairs neighbours, level by level, at each position.
fn plain_loop(element: ElementType, op: Op, inputs: &[Vec<u8>]) -> Vec<Option<u64>> {
    let size = element.size();
    let at = |start: usize| {
        let mut level: Vec<_> = inputs.iter().map(|input| decode(element, &input[start..][..size])).collect();
        while level.len() > 1 {
            level =
                level.chunks(2).map(|pair| pair.get(1).map_or(pair[0], |&b| apply(op, pair[0], b))).collect();
        }
        let result = match (op, level[0]) {
            (Mean, Number::Single(sum)) => Number::Single(sum / inputs.len() as f32),
            (Mean, Number::Double(sum)) => Number::Double(sum / inputs.len() as f64),
            (_, result) => result,
        };
        bits(element, result)
    };
    (0..inputs[0].len()).step_by(size).map(at).collect()
}

fn all_bits(element: ElementType, bytes: &[u8]) -> Vec<Option<u64>> {
    bytes.chunks(element.size()).map(|bytes| bits(element, decode(element, bytes))).collect()
}

/// Buffers that differ by input and position. Most floats are near 1, where the order of a sum
/// shows; some positions hold arbitrary bits, and some zeros, subnormals, infinities and NaNs.
fn random_inputs(element: ElementType, count: usize, len: usize, mut seed: u64) -> Vec<Vec<u8>> {
    let mut value = |position: usize, bytes: &mut Vec<u8>| {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        let random = (seed ^ seed >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32);
        let edges =
            [0.0, -0.0, 0.0, -0.0, 6e-8, 1e-39, -1e-310, 65504.0, f64::INFINITY, -f64::INFINITY, f64::NAN];
        let x = match position % 5 {
            3 => edges[random as usize % edges.len()],
            _ => random as i64 as f64 / 4e18,
        };
        match element {
            // Odd factors keep a long product from collapsing to zero.
            _ if position % 5 == 4 || !element.is_float() => {
                bytes.extend(&(random | (position as u64 & 1)).to_ne_bytes()[..element.size()]);
            }
            F16 => bytes.extend(f16::from_f64(x).to_ne_bytes()),
            Bf16 => bytes.extend(bf16::from_f64(x).to_ne_bytes()),
            F32 => bytes.extend((x as f32).to_ne_bytes()),
            _ => bytes.extend(x.to_ne_bytes()),
        }
    };
    let mut inputs = vec![Vec::new(); count];
    for input in &mut inputs {
        for position in 0..len {
            value(position, input);
        }
    }
    inputs
}

/// One reducer for each instruction set; none if the operator is not defined on the type.
fn reducers(element: ElementType, op: Op, ranks: usize) -> Vec<Reducer> {
    Table::supported().filter_map(|table| Reducer::with_table(table, element, op, ranks)).collect()
}

/// Folds unaligned copies of `inputs` into `bytes` bytes, which start as input `in_place`, if any.
fn fold(
    reducer: Reducer,
    inputs: &[Vec<u8>],
    in_place: Option<usize>,
    stage: Stage,
    bytes: usize,
) -> Vec<u8> {
    const FENCE: [u8; 3] = [0xa5; 3];
    let shifted: Vec<_> = inputs.iter().map(|input| [&[0][..], input].concat()).collect();
    let start = in_place.map_or_else(|| vec![0x5a; bytes], |index| inputs[index].clone());
    let mut out = [&FENCE[..], &start, &FENCE].concat();
    let input = |index: usize| (in_place != Some(index)).then(|| &shifted[index][1..]);
    reducer.fold(inputs.len(), &input, stage, &mut out[3..][..bytes]);
    assert_eq!([&out[..3], &out[3 + bytes..]], [FENCE; 2], "wrote outside the output");
    out[3..][..bytes].to_vec()
}

fn check(element: ElementType, op: Op, inputs: &[Vec<u8>], in_place: Option<usize>) {
    let reducers = reducers(element, op, inputs.len());
    if reducers.is_empty() {
        return;
    }
    let expected = plain_loop(element, op, inputs);
    for reducer in reducers {
        let out = fold(reducer, inputs, in_place, WHOLE, inputs[0].len());
        assert_eq!(
            all_bits(element, &out),
            expected,
            "{op:?} of {element}, {} inputs, {in_place:?}",
            inputs.len()
        );
    }
}

/// Folds aligned runs of `run` inputs, then pairs of those results, then the rest, as ranks would.
fn check_in_stages(element: ElementType, op: Op, inputs: &[Vec<u8>], run: usize) {
    let len = inputs[0].len() / element.size();
    for reducer in reducers(element, op, inputs.len()) {
        let partials = |inputs: &[Vec<u8>], run, first: bool| -> Vec<_> {
            let (stage, in_place) = (Stage { first, last: false }, (!first).then_some(0));
            inputs
                .chunks(run)
                .map(|run| fold(reducer, run, in_place, stage, len * element.wide_size()))
                .collect()
        };
        let upper = partials(&partials(inputs, run, true), 2, false);
        let out = fold(reducer, &upper, None, Stage { first: false, last: true }, inputs[0].len());
        assert_eq!(
            all_bits(element, &out),
            plain_loop(element, op, inputs),
            "{op:?} of {element}, runs of {run}"
        );
    }
}

/// What every instruction set makes of one value from each rank, in the vector body and the tail.
fn reduce_values<T: Element>(op: Op, values: &[T]) -> Vec<T> {
    let inputs: Vec<_> = values.iter().map(|&value| bytes_of(&[value; 67]).to_vec()).collect();
    let mut results = Vec::new();
    for reducer in reducers(type_of::<T>(), op, values.len()) {
        let mut out = [T::default(); 67];
        reducer.fold(inputs.len(), &|index| Some(&inputs[index]), WHOLE, bytes_of_mut(&mut out));
        results.extend(out);
    }
    assert!(!results.is_empty());
    results
}

#[track_caller]
fn assert_gives<T: Element>(op: Op, values: &[T], expected: T) {
    for result in reduce_values(op, values) {
        assert_eq!(bytes_of(&[result]), bytes_of(&[expected]), "{op:?} of {values:?} gave {result:?}");
    }
}

#[test]
fn every_type_and_operator_matches_the_plain_loop() {
    for element in TYPES {
        for count in [1, 2, 3, 4, 5, 6, 7, 8, 9, 17] {
            for len in [0, 1, 3, 64, 71] {
                let inputs = random_inputs(element, count, len, (count * 100 + len) as u64);
                let in_place = (len % 2 == 1).then_some(len % count);
                for op in OPS {
                    check(element, op, &inputs, in_place);
                }
            }
        }
    }
}

#[test]
fn the_output_may_be_any_input_across_several_tiles() {
    for (element, len) in [(U8, 4200), (F32, 1100), (F64, 530), (F16, 1100), (Bf16, 1100)] {
        for count in [2, 3, 4, 6, 10] {
            let inputs = random_inputs(element, count, len, 7);
            for index in 0..count {
                check(element, Sum, &inputs, Some(index));
            }
        }
    }
}

#[test]
fn a_pair_long_enough_to_be_walked_in_parts_matches_the_plain_loop() {
    for (element, op) in
        TYPES.into_iter().flat_map(|element| [(element, Sum), (element, Max), (element, Mean)])
    {
        for (bytes, in_place) in [(8 << 10, Some(0)), (9999, Some(1)), (20_001, None)] {
            check(element, op, &random_inputs(element, 2, bytes / element.size(), 7), in_place);
        }
        check_in_stages(element, op, &random_inputs(element, 6, 4500, 8), 2);
    }
}

#[test]
fn thousands_of_inputs_keep_the_tree_order() {
    for count in [63, 64, 65, 255, 1025, 4099] {
        check(F32, Mean, &random_inputs(F32, count, 3, 1), Some(count - 1));
    }
}

#[test]
fn folding_in_stages_gives_the_same_bits() {
    for element in [I16, F32, F64, F16, Bf16] {
        for (count, run) in [(1, 1), (3, 2), (6, 1), (13, 4), (21, 8)] {
            let inputs = random_inputs(element, count, 37, count as u64);
            for op in OPS {
                check_in_stages(element, op, &inputs, run);
            }
        }
    }
}

#[test]
fn every_half_precision_value_survives_widening_and_rounding() {
    let every: Vec<u16> = (0..=u16::MAX).collect();
    for element in [F16, Bf16] {
        for reducer in reducers(element, Sum, 1) {
            let out = fold(reducer, &[bytes_of(&every).to_vec()], None, WHOLE, 2 * every.len());
            assert!(all_bits(element, &out) == all_bits(element, bytes_of(&every)), "{element}");
        }
    }
}

/// Every 16-bit pattern beside edge values, beside its near neighbours of both signs, and beside
/// values so much smaller that only the rounding sees them. An unoptimised build takes a sample.
#[test]
fn pairs_of_half_precision_values_match_the_plain_loop() {
    let stride = if cfg!(debug_assertions) { 509 } else { 1 };
    for (element, infinity) in [(F16, f16::INFINITY.to_bits()), (Bf16, bf16::INFINITY.to_bits())] {
        let binade = 1 << infinity.trailing_zeros();
        let signed = |bits: u16| [bits, bits ^ 0x8000];
        let edges = [0, 1, binade - 1, binade, infinity - 1, infinity, infinity + 1, 0x7fff];
        let half_a_step = binade * (infinity.trailing_zeros() as u16 + 1);
        let gaps = [0, 1, binade, half_a_step - 1, half_a_step, half_a_step + 1];
        let (mut left, mut right) = (Vec::new(), Vec::new());
        for a in (0..=u16::MAX).step_by(stride).chain(edges.into_iter().flat_map(signed)) {
            let others = edges.into_iter().chain(gaps.map(|gap| a.wrapping_sub(gap)));
            // The odd count moves each case through all the lanes.
            for b in others.flat_map(signed).chain([a.wrapping_mul(40503)]) {
                left.push(a);
                right.push(b);
            }
        }
        let inputs = [left, right].map(|values| bytes_of(&values).to_vec());
        for op in [Sum, Mean, Prod, Min, Max] {
            let expected = plain_loop(element, op, &inputs);
            for reducer in reducers(element, op, 2) {
                for [a, b] in [[0, 1], [1, 0]] {
                    let mut out = inputs[0].clone();
                    let input = [None, Some(&inputs[1][..])];
                    reducer.fold(2, &|index| input[[a, b][index]], WHOLE, &mut out);
                    assert!(all_bits(element, &out) == expected, "{op:?} of {element}");
                }
            }
        }
    }
}

#[test]
fn a_pair_is_right_wherever_the_output_starts_in_a_cache_line() {
    for (element, op) in [(U8, Sum), (F32, Sum), (F64, Mean), (F16, Sum), (Bf16, Mean), (Bf16, Max)] {
        for bytes in [248, 256, 328, 1208] {
            let inputs = random_inputs(element, 2, bytes / element.size(), 11);
            let expected = plain_loop(element, op, &inputs);
            for reducer in reducers(element, op, 2) {
                for offset in [0, 1, 8, 16, 32, 48, 56] {
                    let mut memory = vec![0xa5; bytes + 192];
                    let start = memory.as_ptr().align_offset(64) + offset;
                    let out = &mut memory[start..][..bytes];
                    out.copy_from_slice(&inputs[1]);
                    reducer.fold(2, &|index| (index == 0).then_some(&inputs[0]), WHOLE, out);
                    assert!(
                        all_bits(element, out) == expected,
                        "{op:?} of {bytes} bytes of {element} at {offset}"
                    );
                    memory.drain(start..start + bytes);
                    assert!(memory.iter().all(|&byte| byte == 0xa5), "wrote outside the output");
                }
            }
        }
    }
}

#[test]
fn five_values_are_summed_pairwise() {
    // From left to right this is 4; in tree order both ones vanish beside 1e8.
    assert_gives(Sum, &[1e8f32, 1.0, -1e8, 1.0, 3.0], 3.0);
}

#[test]
fn half_precision_rounds_once_to_nearest_even() {
    for position in 0..8 {
        let mut values = [bf16::ONE; 8];
        values[position] = bf16::from_f32(256.0);
        assert_gives(Sum, &values, bf16::from_f32(264.0));
    }
    assert_gives(Sum, &[256.0, 1.0].map(bf16::from_f32), bf16::from_f32(256.0));
    assert_gives(Sum, &[2050.0, 1.0].map(f16::from_f32), f16::from_f32(2052.0));
    assert_gives(Sum, &[bf16::MAX; 2], bf16::INFINITY);
}

#[test]
fn half_precision_means_neither_overflow_nor_vanish() {
    for value in [f16::from_f32(60000.0), f16::MIN_POSITIVE_SUBNORMAL] {
        assert_gives(Mean, &[value; 2], value);
    }
}

#[test]
fn min_and_max_keep_a_nan_from_any_input() {
    for op in [Min, Max] {
        for position in 0..4 {
            let mut values = [1.0, 2.0, 3.0, 4.0];
            values[position] = f32::NAN;
            assert!(reduce_values(op, &values).iter().all(|x| x.is_nan()));
            assert!(reduce_values(op, &values.map(f64::from)).iter().all(|x| x.is_nan()));
            assert!(reduce_values(op, &values.map(f16::from_f32)).iter().all(|x| x.is_nan()));
            assert!(reduce_values(op, &values.map(bf16::from_f32)).iter().all(|x| x.is_nan()));
        }
    }
}

#[test]
fn negative_zero_is_below_positive_zero() {
    for zeros in [[0.0f32, -0.0], [-0.0, 0.0]] {
        assert_gives(Min, &zeros, -0.0);
        assert_gives(Max, &zeros, 0.0);
    }
}

#[test]
fn integers_wrap() {
    assert_gives(Sum, &[i8::MAX, 1], i8::MIN);
    assert_gives(Prod, &[u64::MAX, 2], u64::MAX - 1);
}

#[test]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[allow(unsafe_code)]
fn the_threads_float_mode_changes_nothing_and_is_kept() {
    use super::float_mode::register;

    // Flush to zero and round upwards; on x86-64 also read subnormals as zero.
    let unusual = if cfg!(target_arch = "x86_64") { 0x8000 | 0x4000 | 0x40 } else { 1 << 24 | 1 << 22 };
    for (element, count) in [(F32, 2), (F32, 3), (F64, 3), (F16, 2), (Bf16, 2), (Bf16, 3)] {
        let inputs = random_inputs(element, count, 600, 3);
        for op in OPS {
            for reducer in reducers(element, op, count) {
                let usual = register::read();
                // SAFETY: the bits are defined, and only the fold does arithmetic before they are reset.
                unsafe { register::write(usual | unusual) };
                let out = fold(reducer, &inputs, None, WHOLE, inputs[0].len());
                let after = register::read();
                // SAFETY: this is the mode in which the test began.
                unsafe { register::write(usual) };
                assert_eq!(after, usual | unusual);
                assert_eq!(all_bits(element, &out), plain_loop(element, op, &inputs), "{element}");
            }
        }
    }
}

#[test]
fn only_undefined_operators_are_refused() {
    for element in TYPES {
        let refused: Vec<_> = OPS.into_iter().filter(|&op| Reducer::new(element, op, 2).is_err()).collect();
        let is_float = element.to_string().contains('f');
        assert_eq!(refused, if is_float { vec![BitAnd, BitOr, BitXor] } else { vec![Mean] });
    }
    assert!(Reducer::new(I32, Mean, 2).unwrap_err().starts_with("Mean is not defined on i32"));
    assert!(Reducer::new(Bf16, BitOr, 2).unwrap_err().starts_with("BitOr is not defined on bf16"));
}

#[test]
fn codes_name_each_type_and_operator_once() {
    assert_eq!((0..=255).filter_map(ElementType::from_code).collect::<Vec<_>>(), TYPES);
    assert_eq!((0..=255).filter_map(Op::from_code).collect::<Vec<_>>(), OPS);
    assert!(TYPES.into_iter().all(|element| ElementType::from_code(element.code()) == Some(element)));
}

#[test]
#[should_panic(expected = "differ in length")]
fn a_short_input_is_never_read() {
    Reducer::new(F32, Sum, 2).unwrap().fold(2, &|_| Some(&[0; 4]), WHOLE, &mut [0; 8]);
}

#[test]
fn any_fold_matches_the_plain_loop() {
    for seed in 0..96 {
        println!("seed {seed}");
        let mut rng = fastrand::Rng::with_seed(seed);
        let (element, op) = (rng.choice(TYPES).unwrap(), rng.choice(OPS).unwrap());
        let count = rng.usize(1..24);
        let inputs = random_inputs(element, count, rng.usize(0..600), seed);
        check(element, op, &inputs, rng.bool().then(|| rng.usize(0..count)));
        check_in_stages(element, op, &inputs, 1 << rng.u32(0..4));
    }
}
