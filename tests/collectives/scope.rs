//! Started calls on borrowed buffers.

use std::{
    mem::forget,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread::sleep,
    time::Duration,
};

use rankwise::{
    ErrorKind::{Deadlock, InvalidArgument, Mismatch},
    Op,
    half::bf16,
    testing,
};

use crate::{
    job::{assert_error, assert_fails, on_ranks},
    model::{assert_same, data, reduced},
};

#[test]
fn scope_waits_for_calls_that_are_kept_dropped_or_forgotten() {
    on_ranks(&[1, 2, 3], |mut world| {
        let (rank, size) = (world.rank(), world.size());
        let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
        for block in [0, 5, 70_000] {
            let len = block * size;
            let (own, sum) = (data::<f32>(rank, len), reduced::<f32>(size, len, Op::Sum).unwrap());
            let (mut reduced, mut copied) = (own.clone(), own.clone());
            let [mut gathered, mut swapped, mut received] = [(); 3].map(|()| vec![0.0; len]);
            let (mut scattered, counts) = (vec![0.0; block], vec![block; size]);
            let kept = world.scope(|scope| {
                forget(scope.start_recv(&mut received[..], previous, 1));
                forget(scope.start_allreduce(&mut reduced[..], Op::Sum));
                drop(scope.start_broadcast(&mut copied, size - 1));
                forget(scope.start_allgatherv_into(&own[..block], &counts, &mut gathered));
                assert_eq!(scope.allreduce_one(1, Op::Sum)?, size);
                drop(scope.start_alltoallv_into(&own, &counts, &mut swapped, &counts));
                forget(scope.start_reduce_scatter(own.clone(), &mut scattered, Op::Sum));
                forget(scope.start_send(&own[..], next, 1));
                Ok((scope.start_alltoallv(&own, &counts), scope.start_barrier()))
            });
            let (kept, barrier) = kept.unwrap();
            assert!(kept.is_finished() && barrier.is_finished());
            let blocks = |index: usize| {
                (0..size).flat_map(move |from| data(from, len).into_iter().skip(index * block).take(block))
            };
            assert_same(kept.wait().unwrap().1.as_slice(), &Vec::from_iter(blocks(rank)), "alltoallv");
            assert_same(&swapped, &Vec::from_iter(blocks(rank)), "alltoallv_into");
            assert_same(&gathered, &Vec::from_iter(blocks(0)), "allgatherv_into");
            assert_same(&reduced, &sum, "allreduce");
            assert_same(&scattered, &sum[rank * block..][..block], "reduce_scatter");
            assert_same(&copied, &data(size - 1, len), "broadcast");
            assert_same(&received, &data(previous, len), "recv");
        }
        world.close().unwrap();
    });
}

#[test]
fn a_sharded_step_borrows_its_buffers() {
    on_ranks(&[1, 3], |mut world| {
        let (rank, size, block) = (world.rank(), world.size(), 5001);
        let (own, sum) = (data::<f32>(rank, block * size), reduced(size, block * size, Op::Sum).unwrap());
        let (mut whole, mut apart, mut prefix) = (own.clone(), vec![0.0; own.len()], own.clone());
        let (halves, mut shard) = (vec![bf16::from_f32([256.0, 1.0, 0.5][rank]); size], [0.0]);
        let step = world.scope(|scope| {
            let scattered = scope.start_reduce_scatter_in_place(&mut whole[..], Op::Sum);
            drop(scope.start_allreduce_into(&own[..], &mut apart[..], Op::Sum));
            drop(scope.start_reduce_scatter_to_f32(&halves[..], &mut shard, Op::Sum));
            drop(scope.start_scan(&mut prefix[..], Op::Sum));
            drop(scope.start_allgather_in_place(scattered.wait()?));
            Ok(())
        });
        step.unwrap();
        assert_same(&whole, &sum, "reduce_scatter_in_place, then allgather_in_place");
        assert_same(&apart, &sum, "allreduce_into");
        assert_same(&prefix, &reduced(rank + 1, own.len(), Op::Sum).unwrap(), "scan");
        assert_eq!(shard, [if size == 1 { 256.0 } else { 257.5 }]);
    });
}

#[test]
fn one_slice_comes_back_while_the_next_call_goes_on() {
    on_ranks(&[2], |mut world| {
        let (rank, mut elsewhere) = (world.rank(), world.duplicate().unwrap());
        let mut layers = [rank + 1; 6];
        let (first, second) = layers.split_at_mut(3);
        if rank == 0 {
            let scoped = world.scope(|scope| {
                let [first, second] = [first, second].map(|layer| scope.start_allreduce(layer, Op::Sum));
                let first = first.wait()?;
                first[0] *= 10;
                assert!(!second.is_finished());
                // Rank 1 makes the second call between these, so it ends with no call of ours on that world.
                elsewhere.barrier()?;
                elsewhere.barrier()?;
                drop(scope.start_broadcast(first, 0));
                Ok(())
            });
            scoped.unwrap();
        } else {
            world.allreduce(first, Op::Sum).unwrap();
            elsewhere.barrier().unwrap();
            world.allreduce(second, Op::Sum).unwrap();
            elsewhere.barrier().unwrap();
            world.broadcast(first, 0).unwrap();
        }
        assert_eq!(layers, [30, 3, 3, 3, 3, 3]);
    });
}

#[test]
fn scopes_nest_over_subgroups_and_wait_only_for_their_own_calls() {
    on_ranks(&[4], |mut world| {
        let rank = world.rank();
        let mut rows = world.split(rank / 2, rank).unwrap();
        let mut columns = rankwise::World::from(world.split(rank % 2, rank).unwrap());
        let mut buckets = rows.register_buckets::<usize>(&[("w", 1)], Op::Sum, 0).unwrap();
        let later = rows.start_recv([0], 1 - rank % 2, 0);
        let mut values = [1 << rank; 200];
        let scoped = rows.scope(|rows| {
            buckets.get_mut("w")?.fill(rank);
            rows.mark_ready(&mut buckets, "w")?;
            let sums = Vec::from_iter(values.chunks_mut(1).map(|value| rows.start_allreduce(value, Op::Sum)));
            columns.scope(|columns| {
                for sum in sums {
                    forget(columns.start_allreduce(sum.wait()?, Op::Sum));
                }
                Ok(())
            })?;
            rows.finish_buckets(&mut buckets)
        });
        scoped.unwrap();
        assert_eq!(values, [15; 200]);
        assert_eq!(buckets.get("w").unwrap(), [[1, 5][rank / 2]]);
        rows.send(&[rank], 1 - rank % 2, 0).unwrap();
        assert_eq!(later.wait().unwrap(), [rank ^ 1]);
        world.barrier().unwrap();
    });
}

#[test]
fn failure_of_a_forgotten_call_is_the_scope_s_error() {
    on_ranks(&[3], |mut world| {
        let mut data = [0u8; 4];
        assert_fails(&mut world, (Mismatch, &[1], &["allreduce(u8 × 3, Sum)"]), |world| {
            let (data, unsent) = data.split_at_mut(2 + world.rank() % 2);
            world.scope(|scope| {
                forget(scope.start_allreduce(data, Op::Sum));
                forget(scope.start_recv(unsent, 0, 0));
                Ok(())
            })
        });
        assert_fails(&mut world, (InvalidArgument, &[2], &["the receiver is 3"]), |world| {
            world.scope(|scope| {
                if scope.rank() == 2 {
                    forget(scope.start_send(&data, 3, 0));
                }
                forget(scope.start_allgatherv(&data));
                Ok(())
            })
        });
    });
}

#[test]
fn waiting_at_the_end_of_a_scope_can_be_a_deadlock() {
    let errors = testing::run(2, |mut world| {
        let mut data = [0u8; 4];
        world.scope(|scope| {
            match scope.rank() {
                0 => forget(scope.start_recv(&mut data, 1, 7)),
                _ => forget(scope.start_allreduce(&mut data, Op::Sum)),
            }
            Ok(())
        })
    });
    for error in errors {
        assert_error(
            error.unwrap_err(),
            Deadlock,
            &[0, 1],
            &["recv(u8 × 4) with tag 7", "allreduce(u8 × 4, Sum)"],
        );
    }
}

#[test]
fn early_return_still_waits_and_a_dropped_call_s_buffer_is_dropped_within_the_scope() {
    struct Slow<'a>(&'a mut [u8], &'a AtomicBool);

    impl AsMut<[u8]> for Slow<'_> {
        fn as_mut(&mut self) -> &mut [u8] {
            self.0
        }
    }

    impl Drop for Slow<'_> {
        fn drop(&mut self) {
            sleep(Duration::from_millis(50));
            self.1.store(true, Relaxed);
        }
    }

    on_ranks(&[2], |mut world| {
        let buckets = world.register_buckets::<u8>(&[("w", 1)], Op::Sum, 0).unwrap();
        for is_message in [false, true] {
            if world.rank() == 1 {
                world.recv(&mut [0u8], 0, 0).unwrap();
                if is_message { world.send(&[7u8], 0, 0) } else { world.broadcast(&mut [7u8], 1) }.unwrap();
                continue;
            }
            let (mut data, dropped) = ([0], AtomicBool::new(false));
            let scoped = world.scope(|scope| {
                let slow = Slow(&mut data, &dropped);
                drop(if is_message { scope.start_recv(slow, 1, 0) } else { scope.start_broadcast(slow, 1) });
                scope.send(&[0u8], 1, 0)?;
                buckets.get("x")
            });
            assert!(dropped.load(Relaxed) && data == [7]);
            assert_error(scoped.unwrap_err(), InvalidArgument, &[], &["no tensor"]);
        }
        world.close().unwrap();
    });
}

#[test]
fn scope_waits_even_if_its_world_is_swapped_out_and_forgotten() {
    let results = testing::run(2, |mut world| {
        let (mut other, mut data) = (world.duplicate().unwrap(), vec![world.rank() + 1; 100_000]);
        let scoped = other.scope(|scope| {
            sleep(Duration::from_millis(100) * scope.rank() as u32);
            forget(scope.start_allreduce(&mut data, Op::Sum));
            forget(std::mem::replace(&mut **scope, world));
            Ok(())
        });
        scoped.map(|()| data.iter().all(|&sum| sum == 3)).unwrap()
    });
    assert_eq!(results, [true; 2]);
}

#[test]
fn async_world_does_not_block_after_its_scope() {
    testing::run(2, |mut world| {
        let mut group = rankwise::World::from(world.duplicate().unwrap());
        let mut sum = [1];
        group.scope(|scope| scope.start_allreduce(&mut sum, Op::Sum).wait().map(drop)).unwrap();
        assert_eq!(sum, [2]);
        let panicked = std::panic::AssertUnwindSafe(|| group.scope::<()>(|_| panic!("with no call running")));
        assert!(std::panic::catch_unwind(panicked).is_err());

        // The ranks begin two calls in opposite orders, which blocking calls could not survive.
        let mut other = rankwise::World::from(world.duplicate().unwrap());
        if world.rank() == 1 {
            std::mem::swap(&mut group, &mut other);
        }
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(async { tokio::try_join!(group.barrier(), other.barrier()) }).unwrap();
    });
}
