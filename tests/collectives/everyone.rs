//! The collectives that give every rank the whole result.

use fastrand::Rng;
use rankwise::{Op, blocking::World, half::bf16};

use crate::{
    job::on_ranks,
    model::{Model, OPS, assert_same, data, each_type, reduced},
};

fn allreduce<T: Model>(world: &mut World, len: usize, ops: &[Op]) {
    for &op in ops {
        let Some(expected) = reduced::<T>(world.size(), len, op) else { continue };
        let mut buffer = data::<T>(world.rank(), len);
        if let [first, ..] = buffer[..] {
            assert_same(&[world.allreduce_one(first, op).unwrap()], &expected[..1], op);
        }
        world.allreduce(&mut buffer, op).unwrap();
        assert_same(&buffer, &expected, op);
    }
}

fn broadcast<T: Model>(world: &mut World, len: usize, root: usize) {
    let mut buffer = data::<T>(world.rank(), len);
    world.broadcast(&mut buffer, root).unwrap();
    assert_same(&buffer, &data(root, len), "broadcast");
}

fn allgather<T: Model>(world: &mut World, len: usize) {
    let (own, all) =
        (data::<T>(world.rank(), len), Vec::from_iter((0..world.size()).flat_map(|rank| data(rank, len))));
    assert_same(&world.allgather(&own).unwrap(), &all, "allgather");
    let mut output = vec![T::default(); all.len()];
    world.allgather_into(&own, &mut output).unwrap();
    assert_same(&output, &all, "allgather_into");
}

fn allgatherv<T: Model>(world: &mut World, counts: &[usize]) {
    let rank = world.rank();
    let own = data::<T>(rank, counts[rank]);
    let all = Vec::from_iter(counts.iter().enumerate().flat_map(|(rank, &count)| data(rank, count)));
    let gathered = world.allgatherv(&own).unwrap();
    assert_eq!(gathered.counts(), counts);
    assert_same(gathered.part(rank), &own, "part");
    assert_same(&gathered.into_vec(), &all, "allgatherv");

    let mut output = vec![T::default(); all.len()];
    world.allgatherv_into(&own, counts, &mut output).unwrap();
    assert_same(&output, &all, "allgatherv_into");

    output.fill(T::default());
    output[counts[..rank].iter().sum()..][..own.len()].copy_from_slice(&own);
    world.allgatherv_in_place(&mut output, counts).unwrap();
    assert_same(&output, &all, "allgatherv_in_place");
}

fn everything<T: Model>(world: &mut World, len: usize, ops: &[Op]) {
    let size = world.size();
    allreduce::<T>(world, len, ops);
    broadcast::<T>(world, len, len % size);
    allgather::<T>(world, len);
    allgatherv::<T>(world, &Vec::from_iter((0..size).map(|rank| len * ((rank + 1) % 3) / 2)));
    world.barrier().unwrap();
}

#[test]
fn every_collective_type_and_operator_gives_the_expected_bits() {
    on_ranks(&[1, 2, 3, 7], |mut world| {
        for len in [0, 1, 2, 131] {
            each_type!(everything(&mut world, len, &OPS));
        }
    });
}

#[test]
fn thirteen_ranks_agree() {
    on_ranks(&[13], |mut world| {
        for len in [0, 5, 2500] {
            everything::<f64>(&mut world, len, &[Op::Sum]);
            everything::<bf16>(&mut world, len, &[Op::Mean]);
        }
    });
}

#[test]
fn random_lengths_across_the_switch_points_give_the_expected_bits() {
    on_ranks(&[2, 4], |mut world| {
        // The same seed draws the same cases on every rank.
        let mut rng = Rng::with_seed(2);
        let length = |rng: &mut Rng| rng.usize(0..1 << 16) >> rng.u32(0..17);
        for _ in 0..24 {
            let (len, root) = (length(&mut rng), rng.usize(0..world.size()));
            let counts = Vec::from_iter((0..world.size()).map(|_| length(&mut rng)));
            allreduce::<f64>(&mut world, len, &[Op::Sum]);
            broadcast::<u64>(&mut world, len, root);
            allgatherv::<i64>(&mut world, &counts);
        }
    });
}
