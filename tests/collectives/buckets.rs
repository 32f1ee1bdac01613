//! Gradient buckets, and many tensors in one call.

use rankwise::{
    Buckets,
    ErrorKind::{InvalidArgument, Mismatch},
    Op,
    blocking::World,
    half::bf16,
};

use crate::{
    job::{assert_error, assert_fails, on_ranks},
    model::{Model, assert_same, data, reduced},
};

const LENS: [usize; 8] = [3, 0, 700, 1, 33_000, 64, 64, 9];
const SMALL: [(&str, usize); 3] = [("a", 2), ("b", 3), ("c", 4)];

/// Tensor `number`'s part of a buffer that holds them all.
fn part<T>(all: &[T], number: usize) -> &[T] {
    &all[LENS[..number].iter().sum()..][..LENS[number]]
}

fn steps<T: Model>(world: &mut World, op: Op) {
    let (rank, count, total) = (world.rank(), LENS.len(), LENS.iter().sum::<usize>());
    let (own, expected) = (data::<T>(rank, total + 1), reduced::<T>(world.size(), total + 1, op).unwrap());
    let shuffled = |by: usize| (0..count).map(move |at| (at * (2 * by + 1) + by) % count);
    let tensors = Vec::from_iter(shuffled(rank).map(|number| (number.to_string(), LENS[number])));
    for bucket_bytes in [0, 1000 + 500 * rank, usize::MAX] {
        let mut buckets = world.register_buckets::<T>(&tensors, op, bucket_bytes).unwrap();
        for step in 0..2 {
            for number in shuffled(rank + step + 1) {
                let name = number.to_string();
                buckets.get_mut(&name).unwrap().copy_from_slice(part(&own[step..], number));
                world.mark_ready(&mut buckets, &name).unwrap();
            }
            world.finish_buckets(&mut buckets).unwrap();
            for number in 0..count {
                assert_same(
                    buckets.get(&number.to_string()).unwrap(),
                    part(&expected[step..], number),
                    number,
                );
            }
        }
    }

    let mut tensors = Vec::from_iter((0..count).map(|number| part(&own, number).to_vec()));
    world.allreduce_many(&mut tensors, op).unwrap();
    assert_same(&tensors.concat(), &expected[..total], "allreduce_many");
}

#[test]
fn any_order_and_any_bucket_size_give_the_bits_of_one_allreduce() {
    on_ranks(&[1, 2, 3, 5, 6], |mut world| {
        steps::<f32>(&mut world, Op::Sum);
        if world.size() == 3 {
            steps::<bf16>(&mut world, Op::Mean);
        }
        let mut none = world.register_buckets::<f32>(&SMALL[..0], Op::Sum, 8).unwrap();
        world.finish_buckets(&mut none).unwrap();
        world.allreduce_many::<f32>(&mut [[0.0; 1]; 0], Op::Sum).unwrap();
        world.close().unwrap();
    });
}

#[test]
fn marked_buckets_are_reduced_before_the_finish() {
    on_ranks(&[2], |mut world| {
        let mut elsewhere = world.duplicate().unwrap();
        let mut buckets = world.register_buckets::<u8>(&SMALL, Op::Sum, 4).unwrap();
        buckets.get_mut("c").unwrap().fill(1);
        SMALL.iter().for_each(|(name, _)| world.mark_ready(&mut buckets, name).unwrap());
        // Rank 0 does not finish until rank 1 has.
        if world.rank() == 0 {
            elsewhere.barrier().unwrap();
        }
        world.finish_buckets(&mut buckets).unwrap();
        if world.rank() == 1 {
            elsewhere.barrier().unwrap();
        }
        assert_eq!(buckets.get("c").unwrap(), [2; 4]);
    });
}

#[test]
fn a_started_registration_returns_at_once_and_matches_an_ordinary_one() {
    on_ranks(&[3], |mut world| {
        let (rank, mut tensors) = (world.rank(), SMALL);
        tensors.rotate_left(rank);
        let mut buckets = if rank == 1 {
            world.recv(&mut [0u8], 0, 0).unwrap();
            let buckets = world.register_buckets::<usize>(&tensors, Op::Sum, 8).unwrap();
            world.send(&[0u8], 0, 0).unwrap();
            world.barrier().unwrap();
            buckets
        } else {
            let pending = world.start_register_buckets::<usize>(&tensors, Op::Sum, 8);
            if rank == 0 {
                world.send_recv(&[0u8], 1, &mut [0u8], 1, 0).unwrap();
            }
            world.barrier().unwrap();
            assert!(pending.is_finished());
            pending.wait().unwrap()
        };
        for (name, len) in tensors {
            buckets.get_mut(name).unwrap().fill(len + rank);
            world.mark_ready(&mut buckets, name).unwrap();
        }
        world.finish_buckets(&mut buckets).unwrap();
        for (name, len) in tensors {
            assert_eq!(buckets.get(name).unwrap(), vec![3 * len + 3; len]);
        }

        for (odd, kind, words) in [
            (&[("a", 2), ("c", 4)], Mismatch, "no \"b\" (which rank 0 has)"),
            (&[("a", 2), ("a", 2)], InvalidArgument, "two tensors are named \"a\""),
        ] {
            assert_fails(&mut world, (kind, &[1], &[words]), |world| {
                let tensors = if rank == 1 { &odd[..] } else { &SMALL };
                let (buckets, result) =
                    world.start_register_buckets::<f32>(tensors, Op::Sum, 8).wait_with_buffer();
                assert!(buckets.get("a").is_err());
                result
            });
        }
    });
}

#[test]
fn a_layout_that_differs_is_a_mismatch_that_names_the_tensor() {
    on_ranks(&[3], |mut world| {
        for (odd, tensors, words) in [
            (2, &[("c", 4), ("b", 5), ("a", 2)][..], "\"b\" of length 5 (rank 0 has 3)"),
            (1, &[("a", 2), ("c", 4)], "no \"b\" (which rank 0 has)"),
            (1, &[("a", 2), ("b", 3), ("d\n", 4)], "\"d\\n\" (which rank 0 lacks) and no \"c\""),
            (0, &[("a", 3), ("b", 2), ("c", 4)], "\"a\" of length 2 (rank 0 has 3)"),
        ] {
            assert_fails(&mut world, (Mismatch, &[odd], &[words]), |world| {
                world.register_buckets::<f32>(if world.rank() == odd { tensors } else { &SMALL }, Op::Sum, 8)
            });
        }
        assert_fails(&mut world, (Mismatch, &[1], &["register_buckets(f32, Mean)"]), |world| {
            world.register_buckets::<f32>(&SMALL, [Op::Sum, Op::Mean][world.rank() % 2], 8)
        });
        assert_fails(&mut world, (Mismatch, &[1], &["counts 1 and 2", "counts 2 and 1"]), |world| {
            let mut tensors = [vec![0], vec![0, 0]];
            tensors.rotate_left(world.rank() % 2);
            world.allreduce_many(&mut tensors, Op::Sum)
        });
        assert_fails(&mut world, (Mismatch, &[1], &["allreduce_bucket(f32 × 2, Sum)"]), |world| {
            let name = ["generator", "critic"][world.rank() % 2];
            let generator = world.register_buckets::<f32>(&[("generator", 2)], Op::Sum, 8)?;
            let critic = world.register_buckets::<f32>(&[("critic", 2)], Op::Sum, 8)?;
            let mut buckets = if name == "critic" { critic } else { generator };
            world.mark_ready(&mut buckets, name)?;
            world.finish_buckets(&mut buckets)
        });
    });
}

#[test]
fn a_wrong_mark_on_one_rank_is_an_error_on_all() {
    on_ranks(&[2], |mut world| {
        for (marks, words) in [
            (&["a", "b", "a"][..], "mark_ready: \"a\" is already marked ready"),
            (&["a", "x"], "mark_ready: no tensor is registered as \"x\""),
            (&["b"], "finish_buckets: this step has not marked \"a\" and \"c\" ready"),
        ] {
            assert_fails(&mut world, (InvalidArgument, &[1], &[words]), |world| {
                let mut buckets = world.register_buckets::<f32>(&SMALL, Op::Sum, 8)?;
                let marks = if world.rank() == 1 { marks } else { &["a", "b", "c"] };
                marks.iter().try_for_each(|name| world.mark_ready(&mut buckets, name))?;
                world.finish_buckets(&mut buckets)
            });
        }
        assert_fails(&mut world, (InvalidArgument, &[1], &["two tensors are named \"a\""]), |world| {
            world.register_buckets::<f32>(&[("a", 1), ("a", 1)][..=world.rank()], Op::Sum, 8)
        });
    });
}

#[test]
fn a_tensor_is_out_of_reach_from_its_mark_to_the_finish() {
    let mut world = World::init().unwrap();
    let mut buckets: Buckets<i32> = world.register_buckets(&SMALL, Op::Sum, 0).unwrap();
    assert_error(buckets.get("x").unwrap_err(), InvalidArgument, &[], &["no tensor is registered as \"x\""]);
    world.mark_ready(&mut buckets, "a").unwrap();
    assert_error(buckets.get_mut("a").unwrap_err(), InvalidArgument, &[], &["already marked"]);
    assert_eq!(buckets.get("b").unwrap(), [0; 3]);
    world.barrier().unwrap();

    let huge = world.register_buckets::<f32>(&[("huge", usize::MAX)], Op::Sum, 0).unwrap_err();
    assert_error(huge, rankwise::ErrorKind::Io, &[0], &["no memory"]);
}

#[test]
fn handles_and_iteration_follow_rank_0_s_order_on_every_rank() {
    on_ranks(&[1, 3], |mut world| {
        let (rank, total) = (world.rank(), LENS.iter().sum());
        let (own, expected) =
            (data::<f32>(rank, total), reduced::<f32>(world.size(), total, Op::Sum).unwrap());
        let names = Vec::from_iter((0..LENS.len()).map(|number| format!("t{}", 9 - number)));
        let mut tensors = Vec::from_iter(names.iter().zip(LENS));
        tensors.rotate_left(rank);
        for bucket_bytes in [0, 1000, usize::MAX] {
            let mut buckets = world.register_buckets::<f32>(&tensors, Op::Sum, bucket_bytes).unwrap();
            let ids = Vec::from_iter(buckets.ids());
            for (number, (name, tensor)) in
                Vec::from_iter(buckets.iter_mut().unwrap()).into_iter().enumerate()
            {
                assert_eq!(name, names[number]);
                tensor.copy_from_slice(part(&own, number));
            }
            for (id, name) in buckets.ids().zip(&names).rev() {
                assert_eq!((buckets.id(name).unwrap(), buckets.name(id).unwrap()), (id, &name[..]));
                if rank == 1 {
                    world.mark_ready(&mut buckets, name)
                } else {
                    world.mark_ready_by_id(&mut buckets, id)
                }
                .unwrap();
            }
            world.finish_buckets(&mut buckets).unwrap();
            let all = Vec::from_iter(buckets.iter().unwrap().map(|(_, tensor)| tensor));
            assert_same(&all.concat(), &expected, "iter");
            world.check_same(&all).unwrap();

            for one in 0..LENS.len() {
                assert_same(buckets.get_by_id(ids[one]).unwrap(), part(&expected, one), one);
                assert_same(buckets.get_mut_by_id(ids[one]).unwrap(), part(&expected, one), one);
                let numbers = [one, (one + 5) % LENS.len(), (one + 1) % LENS.len()];
                let lent = match one % 2 {
                    0 => buckets.get_disjoint_mut(numbers.map(|number| &names[number][..])),
                    _ => buckets.get_disjoint_mut_by_id(numbers.map(|number| ids[number])),
                };
                for (tensor, number) in lent.unwrap().into_iter().zip(numbers) {
                    assert_same(tensor, part(&expected, number), number);
                }
            }
        }
    });
}

#[test]
fn tensors_that_are_marked_repeated_or_of_other_buckets_are_not_lent() {
    on_ranks(&[2], |mut world| {
        let refused = |error: Option<_>, words| assert_error(error.unwrap(), InvalidArgument, &[], &[words]);
        let foreign = world.register_buckets::<u8>(&SMALL[1..], Op::Sum, 0).unwrap().id("b").unwrap();
        let earlier = world.register_buckets::<u8>(&SMALL, Op::Sum, 100).unwrap().id("c").unwrap();
        let mut buckets = world.register_buckets::<u8>(&SMALL, Op::Sum, 0).unwrap();
        refused(buckets.id("x").err(), "no tensor is registered as \"x\"");
        refused(buckets.get_disjoint_mut(["a", "x"]).err(), "no tensor is registered as \"x\"");
        refused(buckets.get_disjoint_mut(["a", "c", "a"]).err(), "\"a\" is asked for twice");
        refused(buckets.get_by_id(foreign).err(), "other tensors");
        refused(buckets.get_disjoint_mut_by_id([earlier, foreign]).err(), "other tensors");

        world.mark_ready(&mut buckets, "a").unwrap();
        refused(buckets.iter().err(), "\"a\" is already marked");
        refused(buckets.iter_mut().err(), "\"a\" is already marked");
        refused(buckets.get_disjoint_mut(["b", "a"]).err(), "\"a\" is already marked");
        let ids = [earlier, buckets.id("b").unwrap()];
        assert_eq!(buckets.get_disjoint_mut_by_id(ids).unwrap().map(|tensor| tensor.len()), [4, 3]);

        assert_fails(&mut world, (InvalidArgument, &[1], &["mark_ready: the TensorId"]), |world| {
            let mut buckets = world.register_buckets::<u8>(&SMALL, Op::Sum, 0)?;
            if world.rank() == 1 { world.mark_ready_by_id(&mut buckets, foreign) } else { world.barrier() }
        });
    });
}
