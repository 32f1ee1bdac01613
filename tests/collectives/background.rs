//! Collectives that go on while the caller does something else.

use std::{
    pin::pin,
    task::{Context, Waker},
};

use rankwise::{ErrorKind, Op};

use crate::{
    job::{assert_error, assert_fails, on_ranks},
    messages::LARGE,
    model::{assert_same, data, reduced},
};

#[test]
fn started_calls_are_awaited_in_any_order_and_mix_with_ordinary_ones() {
    on_ranks(&[1, 2, 3], |mut world| {
        let (rank, size) = (world.rank(), world.size());
        let lens = [3, 100_000, 0, 1, 5000];
        let mut sums =
            Vec::from(lens.map(|len| (len, world.start_allreduce(data::<f32>(rank, len), Op::Sum))));
        drop(world.start_barrier());
        let broadcast = world.start_broadcast(data::<u8>(rank, 9), size - 1);
        let gather = world.start_allgather([rank], vec![0; size]);
        let scatter = world.start_reduce_scatter(data::<f64>(rank, size), [0.0], Op::Mean);
        let exchange =
            world.start_alltoall(Vec::from_iter((0..size).map(|to| 10 * rank + to)), vec![0; size]);
        let count = match rank {
            0 => world.allreduce_one(1, Op::Sum).unwrap(),
            _ => world.start_allreduce([1], Op::Sum).wait().unwrap()[0],
        };
        assert_eq!(count, size);

        assert_eq!(exchange.wait().unwrap().1, Vec::from_iter((0..size).map(|from| 10 * from + rank)));
        assert_same(
            &scatter.wait().unwrap().1,
            &reduced(size, size, Op::Mean).unwrap()[rank..=rank],
            "scatter",
        );
        assert_eq!(gather.wait().unwrap(), ([rank], Vec::from_iter(0..size)));
        assert_eq!(broadcast.wait().unwrap(), data::<u8>(size - 1, 9));
        sums.rotate_left(rank + 1);
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        for (len, pending) in sums.into_iter().rev() {
            assert_same(&runtime.block_on(pending).unwrap(), &reduced(size, len, Op::Sum).unwrap(), "sum");
        }
        world.close().unwrap();
    });
}

#[test]
fn a_started_call_progresses_while_its_caller_is_elsewhere() {
    on_ranks(&[2], |mut world| {
        let mut elsewhere = world.duplicate().unwrap();
        let pending = world.start_allreduce(vec![1u64; 1 << 20], Op::Sum);
        // Rank 1 reaches the barrier only once rank 0's allreduce has got there by itself.
        if world.rank() == 0 {
            elsewhere.barrier().unwrap();
        }
        assert!(pending.wait().unwrap().iter().all(|&sum| sum == 2));
        if world.rank() == 1 {
            elsewhere.barrier().unwrap();
        }
    });
}

#[test]
fn a_failure_reaches_every_later_call_even_if_its_pending_was_dropped() {
    on_ranks(&[3], |mut world| {
        drop(world.start_allreduce(vec![1; 4 + world.rank() / 2], Op::Sum));
        let later = world.start_barrier();
        for error in [world.barrier(), later.wait(), world.start_barrier().wait(), world.close()] {
            assert_error(error.unwrap_err(), ErrorKind::Mismatch, &[2], &["#1", "i32 × 5"]);
        }
    });
}

#[test]
fn a_mistake_behind_queued_calls_fails_the_ranks_that_wait_in_them() {
    on_ranks(&[2], |mut world| {
        let mut signal = world.duplicate().unwrap();
        assert_fails(&mut world, (ErrorKind::InvalidArgument, &[0], &["the receiver is 9"]), |world| {
            if world.rank() == 1 {
                signal.barrier().unwrap();
                return (0..3).try_for_each(|_| world.barrier());
            }
            (0..3).for_each(|_| drop(world.start_barrier()));
            let outcome = world.send(&[1], 9, 0);
            signal.barrier().unwrap();
            outcome
        });
    });
}

#[test]
fn dropping_a_call_that_waits_for_started_ones_breaks_the_world() {
    on_ranks(&[2], |mut world| {
        let mut doomed = rankwise::World::from(world.duplicate().unwrap());
        if world.rank() == 0 {
            drop(doomed.start_barrier());
            assert!(pin!(doomed.barrier()).poll(&mut Context::from_waker(Waker::noop())).is_pending());
        }
        world.barrier().unwrap();
        let mut doomed = rankwise::blocking::World::from(doomed);
        let error = doomed.barrier().and_then(|()| doomed.barrier()).unwrap_err();
        assert_error(error, ErrorKind::Cancelled, &[0], &["dropped"]);
        world.barrier().unwrap();
    });
}

#[test]
fn every_started_form_gives_the_result_of_its_collective() {
    on_ranks(&[1, 3], |mut world| {
        let (rank, size) = (world.rank(), world.size());
        let (root, is_root) = (size - 1, rank == size - 1);
        // Rank `r` has a block of `r` elements, and sends `r + to` to rank `to`.
        let counts = Vec::from_iter(0..size);
        let block = |rank| data::<u32>(rank, rank);
        let blocks = Vec::from_iter((0..size).flat_map(block));
        let ours = rank * rank.saturating_sub(1) / 2..rank * (rank + 1) / 2;
        let mut in_place = vec![0; blocks.len()];
        in_place[ours.clone()].copy_from_slice(&block(rank));
        let pair = |from: usize, to: usize| data::<u32>(10 * from + to, from + to);
        let pair_counts = Vec::from_iter((0..size).map(|peer| rank + peer));
        let outgoing = Vec::from_iter((0..size).flat_map(|to| pair(rank, to)));
        let incoming = Vec::from_iter((0..size).flat_map(|from| pair(from, rank)));
        let sums = |len| reduced::<u32>(size, len, Op::Sum).unwrap();

        let allgatherv = world.start_allgatherv(block(rank));
        let allgatherv_into = world.start_allgatherv_into(block(rank), &counts, vec![0; blocks.len()]);
        let allgatherv_in_place = world.start_allgatherv_in_place(in_place, &counts);
        let reduce = world.start_reduce(data::<u32>(rank, 5), vec![0; 5], Op::Sum, root);
        let reduce_scatterv =
            world.start_reduce_scatterv(data::<u32>(rank, blocks.len()), &counts, vec![0; rank], Op::Sum);
        let gather = world.start_gather([10 * rank], root);
        let gatherv = world.start_gatherv(block(rank), root);
        let scatter = world.start_scatter(data::<u32>(rank, size), [0], root);
        let scatterv = world.start_scatterv(if is_root { blocks.clone() } else { Vec::new() }, &counts, root);
        let alltoallv = world.start_alltoallv(outgoing.clone(), &pair_counts);
        let alltoallv_into =
            world.start_alltoallv_into(outgoing.clone(), &pair_counts, vec![0; incoming.len()], &pair_counts);
        let many = world.start_allreduce_many(vec![data::<u32>(rank, 3), data(rank, 40_000)], Op::Sum);
        let broadcast_value = world.start_broadcast_value(rank.to_string(), root);
        let allgather_value = world.start_allgather_value(Some(rank));
        let with = world.start_allreduce_with(rank.to_string(), |left, right| format!("({left} {right})"));

        assert_eq!(with.wait().unwrap(), if size == 1 { "0" } else { "((0 1) 2)" });
        assert_eq!(allgather_value.wait().unwrap(), (Some(rank), Vec::from_iter((0..size).map(Some))));
        assert_eq!(broadcast_value.wait().unwrap(), root.to_string());
        assert!(many.wait().unwrap() == [sums(3), sums(40_000)]);
        assert_eq!(alltoallv_into.wait().unwrap(), (outgoing, incoming.clone()));
        let exchanged = alltoallv.wait().unwrap().1;
        assert_eq!((exchanged.as_slice(), exchanged.counts()), (&incoming[..], &pair_counts[..]));
        assert_eq!(scatterv.wait().unwrap().1, block(rank));
        assert_eq!(scatter.wait().unwrap().1, [data::<u32>(root, size)[rank]]);
        let gathered = gatherv.wait().unwrap().1;
        assert_eq!(gathered.as_ref().map(|all| all.as_slice()), is_root.then_some(&blocks[..]));
        assert_eq!(
            gather.wait().unwrap().1,
            is_root.then(|| Vec::from_iter((0..size).map(|rank| 10 * rank)))
        );
        assert_eq!(reduce_scatterv.wait().unwrap().1, sums(blocks.len())[ours]);
        assert_eq!(reduce.wait().unwrap().1, if is_root { sums(5) } else { vec![0; 5] });
        assert_eq!(allgatherv_in_place.wait().unwrap(), blocks);
        assert_eq!(allgatherv_into.wait().unwrap(), (block(rank), blocks.clone()));
        let all = allgatherv.wait().unwrap().1;
        assert_eq!((all.as_slice(), all.counts()), (&blocks[..], &counts[..]));
        world.close().unwrap();
    });
}

#[test]
fn ordinary_messages_pass_the_started_collectives_that_are_queued() {
    on_ranks(&[2], |mut world| {
        let (rank, peer) = (world.rank(), 1 - world.rank());
        let start = |world: &mut rankwise::blocking::World| {
            [3, LARGE].map(|len| (len, world.start_allreduce(data::<u64>(rank, len), Op::Sum)))
        };
        let early = (rank == 0).then(|| start(&mut world));
        for len in [1, LARGE] {
            let mut got = vec![0u64; len];
            world.send_recv(&data::<u64>(rank, len), peer, &mut got, peer, 0).unwrap();
            assert_same(&got, &data(peer, len), "message");
        }
        for (len, pending) in early.unwrap_or_else(|| start(&mut world)) {
            assert_same(&pending.wait().unwrap(), &reduced(2, len, Op::Sum).unwrap(), "sum");
        }
    });
}
