//! Elastic jobs in which a rank fails, leaves or is stuck.

use std::{env, fs, net::Shutdown, process, thread::sleep, time::Duration};

use rankwise::{Error, ErrorKind, Op, blocking::World};

use crate::{
    elastic::{die, members, run_this_test},
    harness::{await_file, in_rank, signal},
};

/// For the calls that are to time out.
const SHORT: Duration = Duration::from_secs(1);

pub fn job_rank() -> usize {
    env::var("RANKWISE_RANK").unwrap().parse().unwrap()
}

pub fn hang() -> ! {
    loop {
        sleep(Duration::from_secs(600));
    }
}

/// Shrinks after `error`, and checks that the ranks `left` can work together.
#[track_caller]
fn go_on(mut world: World, error: Error, kind: ErrorKind, left: &[usize]) {
    assert!(error.kind() == kind && error.is_recoverable(), "{error:?}");
    world.set_timeout(Duration::from_secs(600));
    world.shrink().unwrap();
    assert_eq!(members(&world), left);
    assert_eq!(world.allgather(&[job_rank()]).unwrap(), left);
    world.close().unwrap();
}

#[test]
fn others_go_on_when_a_rank_returns_an_error() {
    fn train() -> Result<(), Box<dyn std::error::Error>> {
        let mut world = World::init()?;
        let (mut step, mut total) = (0, 0);
        while step < 10 {
            if step == 4 && job_rank() == 1 {
                return Err("no such file".into());
            }
            match world.allreduce_one(1, Op::Sum) {
                Ok(sum) => (step, total) = (step + 1, total + sum),
                Err(error) if error.is_recoverable() => drop(world.recover(&mut step, &mut total)?),
                Err(error) => return Err(error.into()),
            }
        }
        assert_eq!(total, 4 * 3 + 6 * 2);
        Ok(world.close()?)
    }
    if in_rank() {
        process::exit(train().is_err().into());
    }
    run_this_test("-n 3 --min-ranks 2").expect(0, &["finished without rank 1", "status 1"]);
}

#[test]
fn shrink_is_accepted_when_a_failing_rank_has_so_far_left_only_a_subgroup() {
    if in_rank() {
        let mut world = World::init().unwrap();
        let mut copy = world.duplicate().unwrap();
        if world.rank() == 0 {
            drop(copy);
            // It holds on to the job until the others' `shrink` has broken that.
            world.barrier().unwrap_err();
            drop(world);
            process::exit(1);
        }
        return go_on(world, copy.barrier().unwrap_err(), ErrorKind::RankLeft, &[1, 2]);
    }
    run_this_test("-n 3 --min-ranks 2").expect(0, &["finished without rank 0"]);
}

#[test]
fn stuck_rank_is_evicted_whichever_call_has_timed_out() {
    if in_rank() {
        let mut world = World::init().unwrap();
        let mut pair = world.split(world.rank() / 2, 0).unwrap();
        world.barrier().unwrap();
        let error = match (&env::var("CALL").unwrap()[..], world.rank()) {
            (_, 1) => hang(),
            ("collective", _) => {
                world.set_timeout(SHORT);
                world.allreduce_one(1, Op::Sum).unwrap_err()
            }
            ("subgroup", 0) => {
                pair.set_timeout(SHORT);
                pair.barrier().unwrap_err()
            }
            ("message", 0) => {
                world.set_timeout(SHORT);
                world.recv(&mut [0], 1, 0).unwrap_err()
            }
            // These wait for a healthy rank too.
            _ => world.barrier().unwrap_err(),
        };
        return go_on(world, error, ErrorKind::Timeout, &[0, 2, 3]);
    }
    for call in ["collective", "subgroup", "message"] {
        run_this_test(&format!("-n 4 --min-ranks 2 -x CALL={call}"))
            .expect(0, &["so it is evicted", "finished without rank 1"]);
    }
}

#[test]
fn rank_that_a_fence_has_timed_out_on_stays_if_it_comes_to_the_shrink() {
    if in_rank() {
        let mut world = World::init().unwrap();
        if world.rank() == 1 {
            let error = world.recv(&mut [0], 0, 0).unwrap_err();
            return go_on(world, error, ErrorKind::Timeout, &[0, 1]);
        }
        // This timeout breaks no world.
        let error = world.fence(Duration::from_millis(100)).unwrap_err();
        return go_on(world, error, ErrorKind::Timeout, &[0, 1]);
    }
    run_this_test("-n 2 --min-ranks 1").expect(0, &[]);
}

#[test]
fn stuck_rank_does_not_keep_a_job_alive_whose_other_ranks_have_given_up() {
    if in_rank() {
        let mut world = World::init().unwrap();
        if world.rank() == 1 {
            hang();
        }
        world.set_timeout(SHORT);
        assert_eq!(world.barrier().unwrap_err().kind(), ErrorKind::Timeout);
        if env::var_os("SHRINK").is_some() {
            assert_eq!(world.shrink().unwrap_err().kind(), ErrorKind::Timeout);
        }
        drop(world);
        process::exit(5);
    }
    for options in ["--min-ranks 1", "--min-ranks 3 -x SHRINK=1"] {
        run_this_test(&format!("-n 3 {options}")).expect(5, &["rank 1", "not arrived"]);
    }
}

#[test]
fn job_starts_without_a_rank_that_freezes_before_init() {
    if in_rank() {
        fs::write(format!("up{}", job_rank()), "").unwrap();
        if job_rank() == 0 {
            signal(process::id(), libc::SIGSTOP);
        }
        await_file("up1");
        await_file("up2");
        let mut world = World::init_with(rankwise::Config::new().timeout(3 * SHORT)).unwrap();
        world.set_timeout(Duration::from_secs(600));
        return assert_eq!(world.allgather(&[job_rank()]).unwrap(), [1, 2]);
    }
    run_this_test("-n 3 --min-ranks 2").expect(0, &["not arrived at init", "finished without rank 0"]);
}

#[test]
fn nobody_is_ended_for_a_link_that_can_be_opened_again() {
    /// The TCP connections of this process, apart from those to the launcher.
    fn links() -> Vec<std::mem::ManuallyDrop<std::net::TcpStream>> {
        use std::os::fd::FromRawFd;
        let launcher = env::var("RANKWISE_ADDR").unwrap();
        // SAFETY: the streams never close their descriptors, and one that is no open socket only gives errors.
        let all = (3..256)
            .map(|number| std::mem::ManuallyDrop::new(unsafe { std::net::TcpStream::from_raw_fd(number) }));
        all.filter(|stream| {
            stream.peer_addr().is_ok_and(|peer| !launcher.contains(&format!(":{}", peer.port())))
        })
        .collect()
    }
    if in_rank() {
        let mut world = World::init().unwrap();
        let mut error = world.barrier().err();
        if world.rank() == 2 {
            links()[0].shutdown(Shutdown::Both).unwrap();
        }
        while error.is_none() {
            error = world.alltoall(&[0; 3], &mut [0; 3]).err();
        }
        return go_on(world, error.unwrap(), ErrorKind::RankLost, &[0, 1, 2]);
    }
    let ended = run_this_test("-n 3 --min-ranks 2 -x RANKWISE_TRANSPORT=tcp");
    ended.expect(0, &["the link between"]);
    assert!(!ended.err.contains("without"), "{}", ended.err);
}

#[test]
fn buckets_serve_the_world_of_the_survivors() {
    const TENSORS: [(&str, usize); 3] = [("a", 3), ("b", 70_000), ("c", 5)];
    if in_rank() {
        let mut world = World::init().unwrap();
        let mut buckets = world.register_buckets::<usize>(&TENSORS, Op::Sum, 0).unwrap();
        let mut step = 0;
        while step < 4 {
            let mut take_step = || {
                for (number, (name, _)) in TENSORS.into_iter().enumerate() {
                    // One dies before the last mark of a step. The other dies while a call on another world fails it.
                    if (job_rank(), step, number) == (0, 1, 2) {
                        die();
                    }
                    if (step, number) == (2, 1) {
                        let mut copy = world.duplicate()?;
                        if job_rank() == 2 {
                            die();
                        }
                        copy.barrier()?;
                    }
                    buckets.get_mut(name).unwrap().fill(number + 10 * job_rank());
                    world.mark_ready(&mut buckets, name)?;
                }
                world.finish_buckets(&mut buckets)
            };
            if let Err(error) = take_step() {
                assert!(error.is_recoverable(), "{error}");
                world.recover(&mut step, &mut ()).unwrap();
                continue;
            }
            for (number, (name, len)) in TENSORS.into_iter().enumerate() {
                let sum = members(&world).iter().map(|member| number + 10 * member).sum::<usize>();
                assert!(buckets.get(name).unwrap() == vec![sum; len]);
            }
            step += 1;
        }
        return assert_eq!(members(&world), [1, 3]);
    }
    run_this_test("-n 4 --min-ranks 2").expect(0, &["without rank 0", "without rank 2"]);
}
