//! Collectives that go on while the caller does something else.

use std::{
    pin::pin,
    task::{Context, Waker},
};

use rankwise::{ErrorKind, Op};

use crate::{
    job::{assert_error, assert_fails, on_ranks},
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
