//! The collectives that give each rank a different part of the result.

use rankwise::{
    ErrorKind::{InvalidArgument, Mismatch},
    HalfFloat, Op,
    blocking::World,
    half::{bf16, f16},
};

use crate::{
    job::{assert_fails, on_ranks},
    model::{Model, OPS, assert_same, data, each_type, element, reduced},
};

fn block<'a, T>(all: &'a [T], counts: &[usize], rank: usize) -> &'a [T] {
    &all[counts[..rank].iter().sum()..][..counts[rank]]
}

/// `all`, with `rank`'s block taken from `other`.
fn with_block<T: Copy>(all: &[T], other: &[T], counts: &[usize], rank: usize) -> Vec<T> {
    let start = counts[..rank].iter().sum();
    [&all[..start], block(other, counts, rank), &all[start + counts[rank]..]].concat()
}

fn uneven(size: usize, len: usize, shift: usize) -> Vec<usize> {
    (0..size).map(|rank| len * ((rank + shift) % 3) / 2).collect()
}

fn reductions<T: Model>(world: &mut World, len: usize, op: Op) {
    let (rank, size) = (world.rank(), world.size());
    let Some(expected) = reduced::<T>(size, size * len, op) else { return };
    let input = data::<T>(rank, size * len);

    let mut output = vec![T::default(); len];
    world.reduce_scatter(&input, &mut output, op).unwrap();
    assert_same(&output, &expected[rank * len..][..len], ("reduce_scatter", op));
    let mut whole = input.clone();
    world.allreduce(&mut whole, op).unwrap();
    assert_same(&world.allgather(&output).unwrap(), &whole, ("reduce_scatter, then allgather", op));

    // A rank may use another form of a call than its neighbours.
    let (mut in_place, mut apart) = (input.clone(), data::<T>(99, size * len));
    if rank % 3 == 1 {
        world.reduce_scatter(&input, &mut in_place[rank * len..][..len], op).unwrap();
        apart.copy_from_slice(&input);
        world.allreduce(&mut apart, op).unwrap();
    } else {
        world.reduce_scatter_in_place(&mut in_place, op).unwrap();
        world.allreduce_into(&input, &mut apart, op).unwrap();
    }
    assert_same(&apart, &expected, ("allreduce_into", op));
    let only_ours = with_block(&input, &expected, &vec![len; size], rank);
    assert_same(&in_place, &only_ours, ("reduce_scatter_in_place", op));
    world.allgather_in_place(&mut in_place).unwrap();
    assert_same(&in_place, &expected, ("allgather_in_place", op));

    let counts = uneven(size, len, 1);
    let mut in_place = input[..counts.iter().sum()].to_vec();
    let only_ours = with_block(&in_place, &expected, &counts, rank);
    world.reduce_scatterv_in_place(&mut in_place, &counts, op).unwrap();
    assert_same(&in_place, &only_ours, ("reduce_scatterv_in_place", op));
    let mut output = vec![T::default(); counts[rank]];
    world.reduce_scatterv(&input[..counts.iter().sum()], &counts, &mut output, op).unwrap();
    assert_same(&output, block(&expected, &counts, rank), ("reduce_scatterv", op));

    let (root, before) = (len % size, data::<T>(99, len));
    let mut output = before.clone();
    world.reduce(&input[..len], &mut output, op, root).unwrap();
    assert_same(&output, if rank == root { &expected[..len] } else { &before }, ("reduce", op));
    let mut in_place = input[..len].to_vec();
    match rank % 3 {
        1 => world.reduce(&input[..len], &mut in_place, op, root).unwrap(),
        _ => world.reduce_in_place(&mut in_place, op, root).unwrap(),
    }
    assert_same(&in_place, &(if rank == root { &expected } else { &input })[..len], ("reduce_in_place", op));
    assert_same(&input, &data(rank, size * len), "the input");
}

fn widening<T: Model + HalfFloat + Into<f32>>(world: &mut World, len: usize, op: Op) {
    let (rank, size) = (world.rank(), world.size());
    let column = |at| Vec::from_iter((0..size).map(|rank| element::<T>(rank, at).into()));
    let expected = Vec::from_iter((0..size * len).map(|at| f32::reduce(&column(at), op).unwrap()));
    let (input, mut output) = (data::<T>(rank, size * len), data(99, len));
    world.reduce_scatter_to_f32(&input, &mut output, op).unwrap();
    assert_same(&output, &expected[rank * len..][..len], ("reduce_scatter_to_f32", op));

    let counts = uneven(size, len, 1);
    let mut output = data(99, counts[rank]);
    world.reduce_scatterv_to_f32(&input[..counts.iter().sum()], &counts, &mut output, op).unwrap();
    assert_same(&output, block(&expected, &counts, rank), ("reduce_scatterv_to_f32", op));
}

fn rooted<T: Model>(world: &mut World, len: usize) {
    let (rank, size) = (world.rank(), world.size());
    let (root, counts, own) = ((len + 1) % size, uneven(size, len, 2), data::<T>(rank, len));

    let gathered = world.gather(&own, root).unwrap();
    let parts = world.gatherv(&own[..counts[rank]], root).unwrap();
    assert_eq!([gathered.is_some(), parts.is_some()], [rank == root; 2]);
    if let (Some(gathered), Some(parts)) = (gathered, parts) {
        assert_same(&gathered, &Vec::from_iter((0..size).flat_map(|from| data(from, len))), "gather");
        assert_eq!(parts.counts(), counts);
        (0..size).for_each(|from| assert_same(parts.part(from), &data(from, counts[from]), "gatherv"));
    }

    // Only the root's output changes.
    let expected = |counts: &[usize]| match rank == root {
        true => Vec::from_iter((0..size).flat_map(|from| data::<T>(from, counts[from]))),
        false => data(99, counts.iter().sum()),
    };
    let mut output = data(99, size * len);
    world.gather_into(&own, &mut output, root).unwrap();
    assert_same(&output, &expected(&vec![len; size]), "gather_into");
    let known = if rank == root { &counts[..] } else { &[] };
    let mut output = data(99, counts.iter().sum());
    world.gatherv_into(&own[..counts[rank]], known, &mut output, root).unwrap();
    assert_same(&output, &expected(&counts), "gatherv_into");

    let (all, mut output) = (data::<T>(root, size * len), vec![T::default(); len]);
    let input = if rank == root { all.clone() } else { Vec::new() };
    world.scatter(&input, &mut output, root).unwrap();
    assert_same(&output, &all[rank * len..][..len], "scatter");
    let part = world.scatterv(&input[..known.iter().sum()], known, root).unwrap();
    assert_same(&part, block(&all, &counts, rank), "scatterv");
    let mut output = data(99, counts[rank]);
    world.scatterv_into(&input[..known.iter().sum()], known, &mut output, root).unwrap();
    assert_same(&output, &part, "scatterv_into");
    assert_same(&own, &data(rank, len), "the input of a gather");
    assert_same(&input, &all[..input.len()], "the input of a scatter");
}

fn exchanges<T: Model>(world: &mut World, len: usize) {
    let (rank, size) = (world.rank(), world.size());
    let expected = |counts_of: &dyn Fn(usize) -> Vec<usize>| {
        Vec::from_iter((0..size).flat_map(|from| {
            let start: usize = counts_of(from)[..rank].iter().sum();
            (start..start + counts_of(from)[rank]).map(move |at| element::<T>(from, at))
        }))
    };
    let (input, mut output) = (data::<T>(rank, size * len), vec![T::default(); size * len]);
    world.alltoall(&input, &mut output).unwrap();
    assert_same(&output, &expected(&|_| vec![len; size]), "alltoall");

    let counts_of = |from| uneven(size, len, 2 * from + 1);
    let (counts, expected) = (counts_of(rank), expected(&counts_of));
    let (sent, incoming) =
        (&input[..counts.iter().sum()], Vec::from_iter((0..size).map(|from| counts_of(from)[rank])));
    let got = world.alltoallv(sent, &counts).unwrap();
    assert_eq!(got.counts(), incoming);
    assert_same(got.as_slice(), &expected, "alltoallv");
    let mut output = vec![T::default(); expected.len()];
    world.alltoallv_into(sent, &counts, &mut output, &incoming).unwrap();
    assert_same(&output, &expected, "alltoallv_into");
    assert_same(&input, &data(rank, size * len), "the input");
}

fn everything<T: Model>(world: &mut World, len: usize, ops: &[Op]) {
    ops.iter().for_each(|&op| reductions::<T>(world, len, op));
    rooted::<T>(world, len);
    exchanges::<T>(world, len);
}

#[test]
fn every_type_and_operator_gives_the_expected_bits() {
    on_ranks(&[1, 2, 3, 7], |mut world| {
        for (len, ops) in [(0, &OPS[..1]), (1, &OPS[..1]), (19, &OPS)] {
            each_type!(everything(&mut world, len, ops));
        }
    });
}

#[test]
fn blocks_of_many_segments_and_thirteen_ranks_give_the_expected_bits() {
    on_ranks(&[3, 13], |mut world| {
        let len = if world.size() == 3 { 70_001 } else { 40 };
        everything::<f64>(&mut world, len, &[Op::Sum]);
        everything::<bf16>(&mut world, 7, &[Op::Mean]);
    });
}

#[test]
fn halves_reduce_to_the_bits_of_the_same_values_in_f32() {
    on_ranks(&[1, 2, 3, 7, 13], |mut world| {
        for (len, ops) in [(0, &OPS[..1]), (1, &OPS[..1]), (19, &OPS[..5])] {
            for &op in ops {
                widening::<f16>(&mut world, len, op);
                widening::<bf16>(&mut world, len, op);
            }
        }
        if world.size() <= 3 {
            widening::<bf16>(&mut world, 140_001, Op::Mean);
        }
    });
}

#[test]
fn a_rank_that_differs_is_a_mismatch_for_all() {
    on_ranks(&[3], |mut world| {
        let odd = usize::from(world.rank() == 1);
        let mut check = |words: &[&str], call: &dyn Fn(&mut World) -> rankwise::Result<()>| {
            assert_fails(&mut world, (Mismatch, &[1], words), call);
        };
        let (op, input) = ([Op::Sum, Op::Max][odd], [1u8; 6]);
        check(&["reduce(u8 × 6, Max, root 0)"], &|world| world.reduce(&input, &mut [0; 6], op, 0));
        check(&["reduce_scatter(u8 × 3, Sum)", "u8 × 6"], &|world| {
            world.reduce_scatter(&input[3 * odd..], &mut [0; 2][odd..], Op::Sum)
        });
        check(&["counts 1, 2 and 3", "counts 3, 2 and 1"], &|world| {
            let counts = [[1, 2, 3], [3, 2, 1]][odd];
            world.reduce_scatterv(&input, &counts, &mut vec![0; counts[world.rank()]], Op::Sum)
        });
        check(&["allreduce(u8 × 6, Max)"], &|world| world.allreduce_into(&input, &mut [0; 6], op));
        check(&["reduce_scatter(u8 × 3, Sum)", "u8 × 6"], &|world| {
            world.reduce_scatter_in_place(&mut [0u8; 6][3 * odd..], Op::Sum)
        });
        check(&["allgather(u8 × 1)", "u8 × 2"], &|world| {
            world.allgather_in_place(&mut [0u8; 6][3 * odd..])
        });
        let (counts, halves) = ([[1, 2, 3], [3, 2, 1]][odd], [bf16::ONE; 6]);
        check(&["counts 1, 2 and 3", "counts 3, 2 and 1"], &|world| {
            world.reduce_scatterv_in_place(&mut [0u8; 6], &counts, Op::Sum)
        });
        check(&["reduce_scatterv_to_f32(bf16 × 6, Sum)", "counts 3, 2 and 1"], &|world| {
            world.reduce_scatterv_to_f32(&halves, &counts, &mut vec![0.0; counts[world.rank()]], Op::Sum)
        });
        check(&["reduce_scatter_to_f32(bf16 × 6, Sum)", "reduce_scatter(bf16 × 6, Sum)"], &|world| match odd
        {
            0 => world.reduce_scatter_to_f32(&halves, &mut [0.0; 2], Op::Sum),
            _ => world.reduce_scatter(&halves, &mut [bf16::ZERO; 2], Op::Sum),
        });
        check(&["gather(u8 × 5, root 2)"], &|world| world.gather_into(&input[odd..], &mut [0; 18], 2));
        check(&["gather(u8 × 5, root 2)"], &|world| world.gather(&input[odd..], 2).map(drop));
        check(&["gatherv(u8, root 1)"], &|world| world.gatherv(&input, odd).map(drop));
        check(&["scatter(u8 × 1, root 0)"], &|world| world.scatter(&input, &mut [0; 2][odd..], 0));
        check(&["scatterv(u8, root 1)"], &|world| world.scatterv(&input, &[2; 3], odd).map(drop));
        check(&["alltoall(u8 × 3)"], &|world| world.alltoall(&input[3 * odd..], &mut [0; 6][3 * odd..]));
        check(&["alltoallv(i8)", "alltoallv(u8)"], &|world| match odd {
            0 => world.alltoallv(&input, &[2; 3]).map(drop),
            _ => world.alltoallv(&[1i8; 6], &[2; 3]).map(drop),
        });
    });
}

#[test]
fn counts_that_one_pair_disagrees_on_fail_every_rank() {
    on_ranks(&[3], |mut world| {
        // Rank 0 exchanges nothing with the two that disagree, and must fail all the same.
        let (counts, incoming) =
            [([0, 0, 0], [0, 0, 0]), ([0, 0, 2], [0, 0, 0]), ([0, 0, 0], [0, 3, 0])][world.rank()];
        assert_fails(&mut world, (Mismatch, &[1, 2], &["sends u8 × 2", "expects u8 × 3"]), |world| {
            let (input, mut output) = (vec![0u8; counts[2]], vec![0; incoming[1]]);
            world.alltoallv_into(&input, &counts, &mut output, &incoming)
        });
        let ours = [0, 2, 0][world.rank()];
        assert_fails(
            &mut world,
            (Mismatch, &[1, 2], &["a gatherv", "sends u8 × 2", "expects u8 × 3"]),
            |world| world.gatherv_into(&vec![0u8; ours], &[0, 3, 0], &mut [0; 3], 2),
        );
        assert_fails(
            &mut world,
            (Mismatch, &[1, 2], &["a scatterv", "sends u8 × 3", "expects u8 × 2"]),
            |world| world.scatterv_into(&[0u8; 3], &[0, 3, 0], &mut vec![0; ours], 2),
        );
    });
}

#[test]
fn one_ranks_invalid_argument_is_named_by_all() {
    on_ranks(&[3], |mut world| {
        let odd = usize::from(world.rank() == 2);
        let mut check = |words: &str, call: &dyn Fn(&mut World) -> rankwise::Result<()>| {
            assert_fails(&mut world, (InvalidArgument, &[2], &[words]), call);
        };
        let (input, root) = ([1u8; 6], 3 * odd);
        check("the root is 3", &|world| world.reduce(&input, &mut [0; 6], Op::Sum, root));
        check("the output has 0", &|world| world.reduce(&input, &mut [], Op::Sum, 2));
        check("Mean", &|world| world.reduce_scatter(&input, &mut [0; 2], [Op::Sum, Op::Mean][odd]));
        check("the input has 5", &|world| world.reduce_scatter(&input[odd..], &mut [0; 2], Op::Sum));
        check("2 counts for 3 ranks", &|world| {
            world.reduce_scatterv(&input, &[2; 3][odd..], &mut [0; 2], Op::Sum)
        });
        check("the output has 5", &|world| world.allreduce_into(&input, &mut [0; 6][odd..], Op::Sum));
        check("do not divide evenly", &|world| world.reduce_scatter_in_place(&mut [0u8; 6][odd..], Op::Sum));
        check("do not divide evenly", &|world| world.allgather_in_place(&mut [0u8; 6][odd..]));
        check("it must have 7", &|world| {
            world.reduce_scatterv_in_place(&mut [0u8; 6], &[2, 2, 2 + odd], Op::Sum)
        });
        let halves = [f16::ONE; 6];
        check("BitOr", &|world| {
            world.reduce_scatter_to_f32(&halves, &mut [0.0; 2], [Op::Sum, Op::BitOr][odd])
        });
        check("the input has 5", &|world| {
            world.reduce_scatter_to_f32(&halves[odd..], &mut [0.0; 2], Op::Sum)
        });
        check("the output has 1", &|world| {
            world.reduce_scatterv_to_f32(&halves, &[2; 3], &mut [0.0; 2][odd..], Op::Sum)
        });
        check("the root is 3", &|world| world.gather_into(&input, &mut [0; 18], root));
        check("the output has 0", &|world| world.gather_into(&input, &mut [], 2));
        check("the output has 0", &|world| world.gatherv_into(&input, &[6; 3], &mut [], 2));
        check("the input has 5", &|world| world.gatherv_into(&input[odd..], &[6; 3], &mut [0; 18], 2));
        check("the output has 1", &|world| world.scatterv_into(&input, &[2; 3], &mut [0; 2][odd..], 2));
        check("the root is 3", &|world| world.gather(&input, root).map(drop));
        check("the root is 3", &|world| world.gatherv(&input, root).map(drop));
        check("the input has 5", &|world| world.scatter(&input[1..], &mut [0; 2], 2));
        check("more than any buffer", &|world| world.scatterv(&input, &[usize::MAX; 3], 2).map(drop));
        check("do not divide evenly", &|world| world.alltoall(&input[odd..], &mut [0; 6][odd..]));
        check("it must have 7", &|world| world.alltoallv(&input, &[2, 2, 2 + odd]).map(drop));
        check("the output has 5", &|world| {
            world.alltoallv_into(&input, &[2; 3], &mut [0; 6][odd..], &[2; 3])
        });
    });
}
