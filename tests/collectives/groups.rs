//! Worlds made from worlds.

use std::thread;

use rankwise::{ErrorKind, Op, blocking::World};

use crate::{
    job::{assert_error, assert_fails, on_ranks},
    model::{assert_same, data, reduced},
};

fn members(world: &mut World, job_rank: usize) -> Vec<usize> {
    let members = world.allgather(&[job_rank]).unwrap();
    assert_eq!(members, Vec::from_iter((0..world.size()).map(|rank| world.job_rank(rank))));
    assert_eq!(members[world.rank()], job_rank);
    members
}

#[test]
fn ranks_are_ordered_by_key_and_groups_nest_and_outlive_their_parents() {
    on_ranks(&[7], |mut world| {
        let rank = world.rank();
        let mut half = world.split(rank % 2, 10 - rank).unwrap();
        assert_eq!(members(&mut half, rank), [&[6, 4, 2, 0][..], &[5, 3, 1]][rank % 2]);
        let mut quarter = half.split(half.rank() / 2, 0).unwrap();
        let mut host = half.split_by_host().unwrap();
        assert_eq!(members(&mut host, rank), members(&mut half, rank));
        half.close().unwrap();
        world.close().unwrap();
        let expected = [&[6, 4][..], &[2, 0], &[5, 3], &[1]].into_iter().find(|ranks| ranks.contains(&rank));
        assert_eq!(members(&mut quarter.duplicate().unwrap(), rank), expected.unwrap());
        quarter.close().unwrap();
    });
}

#[test]
fn ranks_with_no_colour_stay_out_of_a_split() {
    on_ranks(&[1, 5], |mut world| {
        let rank = world.rank();
        // No colour is set aside to stand for none.
        for colour in [0, usize::MAX] {
            let ours = (rank % 3 != 0).then_some(colour);
            let group = match rank {
                1 => world.split(colour, 10 - rank).map(Some),
                2 | 3 => world.start_split_optional(ours, 10 - rank).wait(),
                _ => world.split_optional(ours, 10 - rank),
            };
            let got = group.unwrap().map(|mut group| members(&mut group, rank));
            assert_eq!(got, ours.map(|_| vec![4, 2, 1]));
        }
        assert!(world.split_optional(None, 0).unwrap().is_none());
        if world.size() > 1 {
            assert_fails(&mut world, (ErrorKind::Mismatch, &[3], &["split()", "duplicate()"]), |world| {
                match rank {
                    3 => world.duplicate().map(drop),
                    _ => world.split_optional(None, 0).map(drop),
                }
            });
        }
        world.close().unwrap();
    });
}

#[test]
fn a_split_by_host_follows_the_hosts() {
    if let Ok(rank) = std::env::var("RANKWISE_RANK") {
        // SAFETY: a rank runs only this test, and has not started its world's threads.
        unsafe { std::env::set_var("RANKWISE_HOST", if rank == "1" { "b" } else { "a" }) };
    }
    on_ranks(&[3], |mut world| {
        let rank = world.rank();
        let mut host = world.split_by_host().unwrap();
        assert_eq!(members(&mut host, rank), [&[0, 2][..], &[1]][rank % 2]);
        assert_eq!((host.rank(), host.size()), (world.local_rank(), world.local_size()));
    });
}

#[test]
fn started_divisions_return_at_once_and_match_ordinary_ones() {
    on_ranks(&[1, 5], |mut world| {
        let (rank, size) = (world.rank(), world.size());
        let (mut half, mut copy, mut host, sum);
        if rank == 0 {
            // The others begin only once all of this rank's calls have been started.
            for other in 1..size {
                world.recv(&mut [0u8], other, 0).unwrap();
            }
            half = world.split(0, 10).unwrap();
            sum = world.allreduce_one(rank, Op::Sum).unwrap();
            copy = world.duplicate().unwrap();
            host = world.split_by_host().unwrap();
        } else {
            let (split, summing) =
                (world.start_split(rank % 2, 10 - rank), world.start_allreduce_one(rank, Op::Sum));
            let (duplicate, by_host) = (world.start_duplicate(), world.start_split_by_host());
            assert!(!split.is_finished());
            world.send(&[0u8], 0, 0).unwrap();
            [host, copy, half] = [by_host, duplicate, split].map(|group| group.wait().unwrap().unwrap());
            sum = summing.wait().unwrap();
        }
        world.close().unwrap();
        assert_eq!(sum, size * (size - 1) / 2);
        assert_eq!(members(&mut half, rank), Vec::from_iter((rank % 2..size).step_by(2).rev()));
        assert_eq!(members(&mut copy, rank), Vec::from_iter(0..size));
        let mut nested = host.start_duplicate().wait().unwrap().unwrap();
        assert_eq!(members(&mut nested, rank), Vec::from_iter(0..size));
    });
}

#[test]
fn an_async_world_from_a_started_division_does_not_block_its_thread() {
    on_ranks(&[2], |world| {
        let rank = world.rank();
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
            let mut world = rankwise::World::from(world);
            let mut copy = world.start_duplicate().await.unwrap().unwrap();
            if rank == 0 {
                tokio::try_join!(copy.barrier(), world.barrier()).unwrap();
            } else {
                world.barrier().await.unwrap();
                copy.barrier().await.unwrap();
            }
        });
    });
}

#[test]
fn a_started_division_that_fails_gives_no_world_and_one_that_is_dropped_leaves_it() {
    on_ranks(&[3], |mut world| {
        let rank = world.rank();
        assert_fails(&mut world, (ErrorKind::Mismatch, &[2], &["split(", "duplicate("]), |world| {
            let pending = if rank == 2 { world.start_split(0, 0) } else { world.start_duplicate() };
            let (group, result) = pending.wait_with_buffer();
            assert!(group.is_none());
            result
        });
        let pending = world.start_duplicate();
        if rank == 1 {
            drop(pending);
        } else {
            let error = pending.wait().unwrap().unwrap().barrier().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::RankLeft, "{error}");
            assert!(error.ranks().contains(&1), "{error}");
        }
        assert_eq!(world.allreduce_one(1, Op::Sum).unwrap(), 3);
    });
}

#[test]
fn groups_run_side_by_side_on_threads() {
    on_ranks(&[4], |mut world| {
        let rank = world.rank();
        let groups = [world.split(rank / 2, 0), world.split(rank % 2, 0), world.duplicate(), Ok(world)];
        thread::scope(|scope| {
            for mut group in groups.map(Result::unwrap) {
                scope.spawn(move || {
                    for len in [1, 40_000, 0, 7].repeat(2) {
                        let mut buffer = data::<i32>(group.rank(), len);
                        group.allreduce(&mut buffer, Op::Sum).unwrap();
                        assert_same(&buffer, &reduced(group.size(), len, Op::Sum).unwrap(), "sum");
                    }
                });
            }
        });
    });
}

#[test]
fn a_waiting_group_does_not_hold_up_another_task_on_its_thread() {
    on_ranks(&[2], |world| {
        let rank = world.rank();
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
            let mut first = rankwise::World::from(world);
            let mut second = first.duplicate().await.unwrap();
            let first = async move { first.allreduce_one(rank + 1, Op::Sum).await.unwrap() };
            let second = async move { second.allreduce_one(rank + 10, Op::Sum).await.unwrap() };
            // Rank 0 waits in the second group first, which rank 1 joins only once the first has finished.
            let sums = if rank == 0 {
                tokio::try_join!(tokio::spawn(second), tokio::spawn(first)).unwrap()
            } else {
                let first = first.await;
                (second.await, first)
            };
            assert_eq!(sums, (21, 3));
        });
    });
}

#[test]
fn an_error_names_job_ranks_too_and_breaks_only_its_group() {
    on_ranks(&[5], |mut world| {
        let rank = world.rank();
        let mut group = world.split(rank % 2, 0).unwrap();
        let outcome = group.allreduce_one(1, if rank == 4 { Op::Max } else { Op::Sum });
        match rank % 2 {
            0 => {
                assert_error(outcome.unwrap_err(), ErrorKind::Mismatch, &[2], &["rank 2 (rank 4 of the job"])
            }
            _ => assert_eq!(outcome.unwrap(), 2),
        }
        assert_eq!(world.allreduce_one(1, Op::Sum).unwrap(), 5);
    });
}

#[cfg(target_os = "linux")]
#[test]
fn a_thousand_groups_leak_nothing() {
    use std::{
        fs,
        time::{Duration, Instant},
    };

    /// Descriptors, threads, shared mappings, and bytes of heap.
    fn usage() -> [usize; 4] {
        let entries = |dir| fs::read_dir(dir).unwrap().count();
        let mappings = fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:").count();
        [entries("/proc/self/fd"), entries("/proc/self/task"), mappings, crate::heap::in_use()]
    }

    fn churn(world: &mut World, groups: usize) {
        for number in 0..groups {
            let mut group = world.split((world.rank() + number) % 4 / 3, 0).unwrap();
            let (rank, size) = (group.rank(), group.size());
            match number % 5 {
                0 => assert_eq!(group.allreduce_one(1, Op::Sum).unwrap(), size),
                1 => group.start_barrier().wait().unwrap(),
                2 => group.send_recv(&[1], (rank + 1) % size, &mut [0], (rank + size - 1) % size, 0).unwrap(),
                3 => group.close().unwrap(),
                _ => {}
            }
        }
        world.barrier().unwrap();
    }

    on_ranks(&[3], |mut world| {
        world.barrier().unwrap();
        let before = usage();
        churn(&mut world, 1000);
        // Tables may have grown, but not by a record for each group. Threads and dials end in their own time.
        let (allowed, began) = ([before[0], before[1], before[2], before[3] + 32_000], Instant::now());
        while usage().iter().zip(allowed).any(|(&used, allowed)| used > allowed) {
            assert!(began.elapsed() < Duration::from_secs(30), "from {before:?} to {:?}", usage());
            thread::sleep(Duration::from_millis(20));
        }
        world.barrier().unwrap();
    });
}
