//! `testing::run`.

use std::{
    panic::catch_unwind,
    thread,
    time::{Duration, Instant},
};

use rankwise::{ErrorKind, Op, blocking::World, testing};

use crate::job::assert_error;

fn panic_of(size: usize, rank: fn(World)) -> String {
    *catch_unwind(|| testing::run(size, rank)).unwrap_err().downcast::<String>().unwrap()
}

#[test]
fn jobs_run_in_parallel_and_return_their_results_in_rank_order() {
    thread::scope(|scope| {
        for size in 1..=6 {
            scope.spawn(move || {
                let results = testing::run(size, |mut world| {
                    (world.rank(), world.allreduce_one(100 * size + world.rank(), Op::Max).unwrap())
                });
                assert_eq!(results, Vec::from_iter((0..size).map(|rank| (rank, 101 * size - 1))));
            });
        }
    });
}

#[test]
fn the_environment_of_a_job_around_it_is_ignored() {
    crate::job::on_ranks(&[2], |_| assert_eq!(testing::run(3, |world| world.size()), [3; 3]));
}

#[tokio::test]
async fn it_runs_inside_a_runtime() {
    assert_eq!(testing::run(2, |mut world| world.allreduce_one(1, Op::Sum).unwrap()), [2; 2]);
}

#[test]
fn the_first_panic_is_the_one_reported() {
    /// Holds up the unwinding, so that the ranks which this one fails end before it.
    struct Slow;

    impl Drop for Slow {
        fn drop(&mut self) {
            thread::sleep(Duration::from_millis(300));
        }
    }

    let message = panic_of(4, |world| {
        let _slow = (world.rank() == 2).then(|| Slow);
        let mut world = world;
        assert!(world.rank() != 2, "rank {} is wrong", world.rank());
        world.barrier().unwrap();
    });
    assert_eq!(message, "rank 2 is wrong");

    let message = panic_of(3, |mut world| {
        let rank = world.rank();
        if rank == 1 {
            drop(world);
            thread::sleep(Duration::from_millis(300));
            panic!("rank {rank} left and is wrong");
        }
        world.barrier().unwrap();
    });
    assert_eq!(message, "rank 1 left and is wrong");
}

#[test]
fn a_deadlock_across_two_worlds_fails_within_seconds_and_lists_the_waits() {
    let began = Instant::now();
    let errors = testing::run(3, |mut world| {
        let mut other = world.duplicate().unwrap();
        match world.rank() {
            0 => world.recv(&mut [0u8; 4], 1, 7),
            1 => other.allreduce(&mut [0f32; 5], Op::Sum),
            _ => {
                drop(world.start_barrier());
                world.barrier()
            }
        }
        .unwrap_err()
    });
    assert!(began.elapsed() < Duration::from_secs(30));
    for error in errors {
        let waits = ["in recv(u8 × 4) with tag 7", "in allreduce(f32 × 5, Sum) #1", "in barrier() #2"];
        assert_error(error, ErrorKind::Deadlock, &[0, 1, 2], &waits);
    }
}

#[test]
fn a_slow_rank_is_no_deadlock() {
    let sums = testing::run(2, |mut world| {
        thread::sleep(Duration::from_secs(4) * world.rank() as u32);
        world.allreduce_one(1, Op::Sum).unwrap()
    });
    assert_eq!(sums, [2; 2]);
}
