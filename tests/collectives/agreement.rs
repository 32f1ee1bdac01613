//! `check_same`, and `allreduce_named`.

use std::collections::HashMap;

use rankwise::{
    ErrorKind::{InvalidArgument, Mismatch},
    Op,
    half::bf16,
};

use crate::{
    job::{assert_error, assert_fails, on_ranks},
    model::{assert_same, data, reduced},
};

const LENS: [usize; 5] = [700, 0, 3, 700, 33_001];

fn weights() -> [Vec<f32>; 5] {
    std::array::from_fn(|number| data(number, LENS[number]))
}

#[test]
fn equal_tensors_pass_in_every_form() {
    on_ranks(&[1, 2, 5], |mut world| {
        let weights = weights();
        match world.rank() % 3 {
            0 => world.check_same(&weights).unwrap(),
            1 => drop(world.start_check_same(weights.to_vec())),
            _ => world
                .scope(|scope| scope.start_check_same(weights.iter().collect()).wait().map(drop))
                .unwrap(),
        }
        world.check_same(&[[f32::NAN, -0.0]]).unwrap();
        world.check_same(&[data::<bf16>(0, 67)]).unwrap();
        world.check_same::<u8>(&[[0; 0]; 0]).unwrap();
        world.close().unwrap();
    });
}

#[test]
fn drifted_rank_and_its_tensors_are_named() {
    on_ranks(&[4], |mut world| {
        let flip = |value: &mut f32| *value = f32::from_bits(value.to_bits() ^ 1);
        for (odd, model, tensor, at) in [(0, 1, 4, 33_000), (2, 0, 0, 0), (3, 0, 2, 1)] {
            let words = format!("differs from rank {model}'s in tensor {tensor} at {}", file!());
            assert_fails(&mut world, (Mismatch, &[odd], &["check_same(f32 × 34404)", &words]), |world| {
                let mut weights = weights();
                if world.rank() == odd {
                    flip(&mut weights[tensor][at]);
                }
                world.check_same(&weights)
            });
        }
        let words = ["rank 1's in tensors 0 and 3", "rank 1's in tensor 2"];
        assert_fails(&mut world, (Mismatch, &[0, 3], &words), |world| {
            let mut weights = weights();
            match world.rank() {
                0 => weights.swap(0, 3),
                3 => flip(&mut weights[2][0]),
                _ => {}
            }
            world.start_check_same(weights.to_vec()).wait().map(drop)
        });
        assert_fails(&mut world, (Mismatch, &[0, 1, 2, 3], &["in tensor 0"]), |world| {
            world.check_same(&[[[0.0f32, -0.0][world.rank() % 2]]])
        });
        assert_fails(&mut world, (Mismatch, &[1], &["counts 1 and 2", "counts 2 and 1"]), |world| {
            let mut tensors = [vec![0], vec![0, 0]];
            tensors.rotate_left((world.rank() == 1).into());
            world.check_same(&tensors)
        });

        // Ranks go by their numbers in the subgroup, and the other worlds are whole.
        let rank = world.rank();
        let mut group = world.split((rank == 0).into(), 9 - rank).unwrap();
        match group.check_same(&[[u8::from(rank == 3)]]) {
            Ok(()) => assert_eq!(rank, 0),
            Err(error) => assert_error(error, Mismatch, &[0], &["differs from rank 1's"]),
        }
        assert_eq!(group.barrier().is_ok(), rank == 0);
        world.barrier().unwrap();
    });
}

#[test]
fn named_tensors_are_matched_in_any_order() {
    on_ranks(&[1, 2, 3, 5], |mut world| {
        let (rank, total) = (world.rank(), LENS.iter().sum());
        let (own, expected) =
            (data::<f32>(rank, total), reduced::<f32>(world.size(), total, Op::Sum).unwrap());
        let range = |number: usize| LENS[..number].iter().sum()..LENS[..=number].iter().sum::<usize>();
        for form in 0..3 {
            let tensor = |number: usize| (format!("t{number}"), own[range(number)].to_vec());
            let mut tensors = HashMap::<_, _>::from_iter((0..LENS.len()).map(tensor));
            match (rank + form) % 3 {
                0 => world.allreduce_named(&mut Vec::from_iter(&mut tensors), Op::Sum).unwrap(),
                1 => {
                    let pending = world.start_allreduce_named(Vec::from_iter(tensors), Op::Sum);
                    tensors = HashMap::from_iter(pending.wait().unwrap());
                }
                _ => {
                    let named = Vec::from_iter(&mut tensors);
                    world
                        .scope(|scope| scope.start_allreduce_named(named, Op::Sum).wait().map(drop))
                        .unwrap();
                }
            }
            for number in 0..LENS.len() {
                assert_same(&tensors[&format!("t{number}")], &expected[range(number)], number);
            }
        }
        world.allreduce_named::<f32>(&mut [("", [0.0; 0]); 0], Op::Sum).unwrap();
        world.close().unwrap();
    });
}

#[test]
fn name_or_length_that_differs_is_an_error_that_names_the_tensor() {
    on_ranks(&[3], |mut world| {
        for (odd, tensors, kind, words) in [
            (2, &[("b", 5), ("a", 2)][..], Mismatch, "\"b\" of length 5 (rank 0 has 2)"),
            (1, &[("a", 2)], Mismatch, "no \"b\" (which rank 0 has)"),
            (0, &[("a", 2), ("c\n", 2)], Mismatch, "\"c\\n\" (which rank 1 lacks) and no \"b\""),
            (1, &[("b", 2), ("a", 2), ("b", 2)], InvalidArgument, "two tensors are named \"b\""),
        ] {
            assert_fails(&mut world, (kind, &[odd], &["allreduce_named", words]), |world| {
                let ours = if world.rank() == odd { tensors } else { &[("a", 2), ("b", 2)] };
                let mut ours = Vec::from_iter(ours.iter().map(|&(name, len)| (name, vec![1; len])));
                world.allreduce_named(&mut ours, Op::Sum)
            });
        }
        assert_fails(&mut world, (Mismatch, &[1], &["allreduce_named(i32, Max)"]), |world| {
            world.allreduce_named(&mut [("a", [1])], [Op::Sum, Op::Max][world.rank() % 2])
        });
    });
}
