//! Rounding, special values and extreme lengths.

use rankwise::{
    Op,
    half::{bf16, f16},
};

use crate::{
    job::on_ranks,
    model::{assert_same, data, reduced},
};

#[test]
fn bf16_sums_round_once() {
    on_ranks(&[8], |mut world| {
        for len in [1, 40_001] {
            let mut values = vec![bf16::from_f32(if world.rank() == 0 { 256.0 } else { 1.0 }); len];
            world.allreduce(&mut values, Op::Sum).unwrap();
            assert!(values.iter().all(|value| value.to_f32() == 264.0));
        }
    });
}

#[test]
fn f16_means_neither_overflow_nor_underflow() {
    on_ranks(&[2], |mut world| {
        let input = [f16::from_f32(60000.0), f16::MIN_POSITIVE_SUBNORMAL];
        let mut values = input;
        world.allreduce(&mut values, Op::Mean).unwrap();
        assert_same(&values, &input, "mean");
    });
}

#[test]
fn min_and_max_carry_nan_from_any_rank_and_position() {
    on_ranks(&[4], |mut world| {
        for (op, holder) in
            [Op::Min, Op::Max].into_iter().flat_map(|op| (0..4).map(move |holder| (op, holder)))
        {
            let mut values = [world.rank() as f32 + 1.0; 131];
            if world.rank() == holder {
                (values[3], values[130]) = (f32::NAN, f32::NAN);
            }
            world.allreduce(&mut values, op).unwrap();
            assert_eq!(Vec::from_iter((0..131).filter(|&at| values[at].is_nan())), [3, 130]);
        }
    });
}

#[test]
fn buckets_give_the_bits_of_the_whole() {
    on_ranks(&[3, 5, 6], |mut world| {
        let mut whole = data::<f32>(world.rank(), 50_000);
        let mut bucketed = whole.clone();
        world.allreduce(&mut whole, Op::Sum).unwrap();
        for bucket in [0, 1, 10, 777, 6000, 50_000].windows(2) {
            world.allreduce(&mut bucketed[bucket[0]..bucket[1]], Op::Sum).unwrap();
        }
        assert_same(&bucketed, &whole, "buckets");
        assert_same(&whole, &reduced(world.size(), 50_000, Op::Sum).unwrap(), "whole");
    });
}

#[test]
#[cfg(target_arch = "x86_64")]
fn flush_to_zero_on_one_rank_changes_nothing() {
    on_ranks(&[3], |mut world| {
        let mut values = [f32::from_bits(5); 70];
        if world.rank() == 1 {
            const FLUSH_AND_DENORMALS_ARE_ZERO: u32 = 0x1f80 | 0x8040;
            // SAFETY: the mode is valid, and this thread does no arithmetic on floats of its own afterwards.
            unsafe { std::arch::asm!("ldmxcsr [{}]", in(reg) &FLUSH_AND_DENORMALS_ARE_ZERO) };
        }
        world.allreduce(&mut values, Op::Sum).unwrap();
        assert_eq!(values.map(f32::to_bits), [15; 70]);
    });
}

#[test]
fn a_rank_may_give_nothing_to_an_allgatherv() {
    on_ranks(&[3], |mut world| {
        let parts: [&[u8]; 3] = [b"first", b"", b"last"];
        let all = world.allgatherv(parts[world.rank()]).unwrap();
        assert_eq!((all.counts(), all.as_slice()), (&[5, 0, 4][..], &b"firstlast"[..]));
    });
}

/// A byte that depends on the high bits of its position too, so that an offset cut to 32 bits shows.
fn byte(rank: usize, at: usize) -> u8 {
    (at + (at >> 13) + (at >> 29) * 7 + rank * 101) as u8
}

#[test]
#[ignore = "full tier: needs 13 GiB of memory"]
fn lengths_beyond_32_bits_are_exact() {
    on_ranks(&[2], |mut world| {
        let rank = world.rank();
        let part = (1 << 31) + 1;
        let mut own = Vec::from_iter((0..part).map(|at| byte(rank, at)));
        let all = world.allgatherv(&own).unwrap();
        assert!((0..2).all(|rank| all.part(rank).iter().enumerate().all(|(at, &got)| got == byte(rank, at))));

        world.broadcast(&mut own, 1).unwrap();
        assert!(own == all.part(1));
        drop(own);

        let mut all = all.into_vec();
        all.iter_mut().enumerate().for_each(|(at, value)| *value = byte(rank, at));
        world.allreduce(&mut all, Op::Sum).unwrap();
        assert!(all.iter().enumerate().all(|(at, &got)| got == byte(0, at).wrapping_add(byte(1, at))));
    });
}
