//! The collectives on lists of slices. `src/world/tests.rs` runs them under every algorithm.

use rankwise::{
    ErrorKind::{InvalidArgument, Mismatch},
    Op,
    half::bf16,
};

use crate::{
    job::{assert_fails, on_ranks},
    model::{assert_same, data, reduced},
};

fn cut<T: Clone>(joined: &[T], size: usize) -> Vec<Vec<T>> {
    let len = joined.len() / size;
    (0..size).map(|rank| joined[rank * len..][..len].to_vec()).collect()
}

#[test]
fn ranks_with_lists_and_ranks_with_joined_buffers_make_one_call() {
    on_ranks(&[1, 2, 5, 9], |mut world| {
        let (rank, size) = (world.rank(), world.size());
        for (len, has_list) in [0, 1, 301, 70_001].into_iter().flat_map(|len| [(len, 0), (len, 1)]) {
            let (own, root) = (data::<bf16>(rank, len * size), len % size);
            let (inputs, block) = (cut(&own, size), rank * len..(rank + 1) * len);
            let (mut gathered, mut at_root, mut swapped) = (own.clone(), own.clone(), own.clone());
            let (mut sums, mut part) = (inputs[0].clone(), inputs[0].clone());
            if rank % 2 == has_list {
                let mut lists = [(); 3].map(|()| inputs.clone());
                world.allgather_list(&inputs[0], &mut lists[0]).unwrap();
                world.gather_list(&inputs[0], &mut lists[1], root).unwrap();
                world.alltoall_list(&inputs, &mut lists[2]).unwrap();
                world.reduce_scatter_list(&inputs, &mut sums, Op::Sum).unwrap();
                world.scatter_list(&inputs, &mut part, root).unwrap();
                [gathered, at_root, swapped] = lists.map(|list| list.concat());
            } else {
                let counts = vec![len; size];
                world.allgather_into(&inputs[0], &mut gathered).unwrap();
                world.gather_into(&inputs[0], &mut at_root, root).unwrap();
                world.alltoallv_into(&own, &counts, &mut swapped, &counts).unwrap();
                world.reduce_scatter(&own, &mut sums, Op::Sum).unwrap();
                world.scatter(&own, &mut part, root).unwrap();
            }
            let everyones = Vec::from_iter((0..size).flat_map(|from| data::<bf16>(from, len)));
            let sent_here = |from| data::<bf16>(from, block.end).split_off(block.start);
            assert_same(&gathered, &everyones, len);
            assert_same(&at_root, if rank == root { &everyones } else { &own }, len);
            assert_same(&swapped, &Vec::from_iter((0..size).flat_map(sent_here)), len);
            assert_same(&sums, &reduced(size, block.end, Op::Sum).unwrap()[block.start..], len);
            assert_same(&part, &sent_here(root), len);
        }
    });
}

#[test]
fn uneven_lists_match_the_calls_that_take_counts() {
    on_ranks(&[2], |mut world| {
        let (rank, counts) = (world.rank(), [1, 2]);
        if rank == 0 {
            let mut blocks = [vec![1], vec![0, 0]];
            world.allgather_list_in_place(&mut blocks).unwrap();
            world.reduce_scatter_list_in_place(&mut blocks, Op::Sum).unwrap();
            assert_eq!(blocks, [vec![2], vec![2, 3]]);
        } else {
            let mut joined = [0, 2, 3];
            world.allgatherv_in_place(&mut joined, &counts).unwrap();
            world.reduce_scatterv_in_place(&mut joined, &counts, Op::Sum).unwrap();
            assert_eq!(joined, [1, 4, 6]);
        }
    });
}

#[test]
fn list_that_does_not_fit_fails_every_rank() {
    on_ranks(&[3], |mut world| {
        let is_odd = world.rank() == 1;
        let list = |odd: &[usize]| {
            let lens = if is_odd { odd } else { &[2; 3] };
            Vec::from_iter(lens.iter().map(|&len| vec![0i32; len]))
        };
        assert_fails(
            &mut world,
            (InvalidArgument, &[1], &["the output has 0 slices for 3 ranks"]),
            |world| world.allgather_list_in_place(&mut list(&[])),
        );
        assert_fails(
            &mut world,
            (InvalidArgument, &[1], &["the input has 2 elements, but it must have 3"]),
            |world| world.allgather_list(&[0; 2], &mut list(&[3; 3])),
        );
        assert_fails(&mut world, (InvalidArgument, &[1], &["the input has 2 slices for 3 ranks"]), |world| {
            world.reduce_scatter_list(&list(&[2; 2]), &mut [0; 2], Op::Sum)
        });
        assert_fails(
            &mut world,
            (InvalidArgument, &[1], &["the output for rank 2 has 5 elements"]),
            |world| world.gather_list(&[0; 2], &mut list(&[2, 2, 5]), 1),
        );
        assert_fails(&mut world, (InvalidArgument, &[1], &["the input has 4 slices for 3 ranks"]), |world| {
            world.scatter_list(&list(&[2; 4]), &mut [0; 2], 1)
        });
        assert_fails(
            &mut world,
            (InvalidArgument, &[1], &["the output has 1 slices for 3 ranks"]),
            |world| world.alltoall_list(&list(&[2; 3]), &mut list(&[6])),
        );
        assert_fails(&mut world, (Mismatch, &[1], &["counts 1, 2 and 3"]), |world| {
            world.reduce_scatter_list_in_place(&mut list(&[1, 2, 3]), Op::Sum)
        });
    });
}
