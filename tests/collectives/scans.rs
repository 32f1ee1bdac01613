//! Prefix scans.

use rankwise::{
    ErrorKind::{InvalidArgument, Mismatch},
    Op,
    blocking::World,
    half::bf16,
};

use crate::{
    job::{assert_fails, on_ranks},
    model::{Model, OPS, assert_same, data, each_type, reduced},
};

fn scans<T: Model>(world: &mut World, len: usize, op: Op) {
    let rank = world.rank();
    let Some(expected) = reduced::<T>(rank + 1, len, op) else { return };
    let (mut inclusive, mut exclusive) = (data::<T>(rank, len), data::<T>(rank, len));
    world.scan(&mut inclusive, op).unwrap();
    assert_same(&inclusive, &expected, ("scan", op));
    world.exscan(&mut exclusive, op).unwrap();
    let expected = if rank == 0 { vec![T::identity(op); len] } else { reduced(rank, len, op).unwrap() };
    assert_same(&exclusive, &expected, ("exscan", op));
}

#[test]
fn every_type_and_operator_gives_the_bits_of_an_allreduce_of_the_earlier_ranks() {
    on_ranks(&[1, 2, 3, 7], |mut world| {
        for (len, ops) in [(0, &OPS[..1]), (1, &OPS[..1]), (19, &OPS)] {
            for &op in ops {
                each_type!(scans(&mut world, len, op));
            }
        }
    });
}

#[test]
fn many_segments_and_thirteen_ranks_give_the_expected_bits() {
    on_ranks(&[3, 5, 13], |mut world| {
        let len = if world.size() == 13 { 3001 } else { 70_001 };
        scans::<f64>(&mut world, len, Op::Sum);
        scans::<bf16>(&mut world, len, Op::Mean);
    });
}

#[test]
fn the_last_ranks_mistake_fails_the_first_rank_too() {
    on_ranks(&[3, 5], |mut world| {
        let last = world.size() - 1;
        let odd = usize::from(world.rank() == last);
        let mut check = |kind, words: &[&str], call: &dyn Fn(&mut World) -> rankwise::Result<()>| {
            assert_fails(&mut world, (kind, &[last], words), call);
        };
        check(Mismatch, &["exscan(u8 × 2, Sum)", " scan(u8 × 2, Sum)"], &|world| match odd {
            0 => world.scan(&mut [1u8; 2], Op::Sum),
            _ => world.exscan(&mut [1u8; 2], Op::Sum),
        });
        check(Mismatch, &["scan(u8 × 0, Sum)"], &|world| {
            world.scan(&mut vec![1u8; [300_000, 0][odd]], Op::Sum)
        });
        check(Mismatch, &["exscan(u8 × 2, Max)"], &|world| {
            world.exscan(&mut [1u8; 2], [Op::Sum, Op::Max][odd])
        });
        check(InvalidArgument, &["Mean"], &|world| world.scan(&mut [1u8; 2], [Op::Sum, Op::Mean][odd]));
    });
}
