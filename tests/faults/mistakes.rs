//! Programs that are wrong.

use std::{
    env,
    io::{Read, Write},
    net::TcpListener,
    process::{self, Command},
    task::{Context, Poll, Waker},
    time::Duration,
};

use rankwise::{ErrorKind::*, Op, Result, World, blocking};
use tokio::runtime::Builder;

use crate::harness::{PROMPT, Setup, cross, each, os, part, sleep_ms};

#[test]
fn ranks_that_disagree_all_get_a_mismatch_with_both_sides() {
    let part = part(|me| {
        let mut world = me.init()?;
        world.barrier()?;
        me.say("calling", "");
        let pick = |pair: [usize; 2]| pair[me.rank];
        match (&*me.variant, me.rank) {
            ("length", _) => world.allreduce(&mut vec![0f32; pick([1000, 998])], Op::Sum),
            ("algorithm", _) => world.allreduce(&mut vec![0f32; pick([1, 1_000_000])], Op::Sum),
            ("empty", _) => world.allreduce(&mut vec![0f32; pick([0, 1])], Op::Sum),
            ("operator", 1) => world.allreduce(&mut [0f32], Op::Max),
            ("type", 1) => world.allreduce(&mut [0i32], Op::Sum),
            ("kind", 1) => world.barrier(),
            ("root", rank) => world.broadcast(&mut [0u8; 8], rank),
            ("counts", _) => world.allgatherv_into(&[0u8], &[pick([1, 2]), pick([2, 1])], &mut [0; 3]),
            _ => world.allreduce(&mut [0f32], Op::Sum),
        }
    });
    let cases = [
        ("length", ["f32 × 1000,", "f32 × 998,"]),
        ("algorithm", ["f32 × 1,", "f32 × 1000000,"]),
        ("empty", ["f32 × 0,", "f32 × 1,"]),
        ("operator", ["Sum", "Max"]),
        ("type", ["f32", "i32"]),
        ("kind", ["allreduce(", "barrier()"]),
        ("root", ["root 0", "root 1"]),
        ("counts", ["counts 1 and 2", "counts 2 and 1"]),
    ];
    each(Setup::all(), |setup| {
        for (variant, [one, other]) in cases {
            let mut job = part.job(setup, 2).variant(variant).start();
            job.fails(&[], Mismatch, &[0, 1], &["collective #2", one, other]);
            let last_call = job.all_heard("calling");
            job.failed_promptly(&[], last_call);
        }
    });
}

#[test]
fn the_one_rank_of_eight_that_differs_is_named() {
    let part = part(|me| {
        let len = if me.variant == me.rank.to_string() { 100_000 } else { 3 };
        me.init()?.broadcast(&mut vec![0u64; len], 0)
    });
    for odd in [0, 5] {
        each(Setup::pairs(), |setup| {
            let mut job = part.job(setup, 8).variant(odd).start();
            job.fails(&[], Mismatch, &[odd], &["u64 × 100000", "u64 × 3", &format!("rank {odd} (")]);
        });
    }
}

#[test]
fn rank_with_an_extra_batch_learns_when_the_other_left() {
    let part = part(|me| {
        let (how, extra) = me.variant.split_once(' ').unwrap();
        let mut world = me.init()?;
        (0..3).try_for_each(|_| world.sum(10))?;
        match how {
            _ if extra == me.rank.to_string() => world.sum(10),
            "close" => world.close(),
            "drop" => Ok(()),
            _ => process::exit(0),
        }
    });
    for how in ["close", "drop", "exit"] {
        each(cross(Setup::all(), &[0, 1]), |(setup, extra)| {
            let failure = part.job(setup, 2).variant(format!("{how} {extra}")).start().failure(extra);
            if how == "exit" && !setup.launched {
                // Only a launcher can tell an exit from a crash.
                failure.is(RankLost, &[1 - extra], &["without a goodbye", "allreduce #4"]);
            } else {
                failure.is(RankLeft, &[1 - extra], &["after collective #3", "allreduce #4"]);
            }
        });
    }
}

#[test]
fn invalid_argument_on_one_rank_is_named_by_all() {
    let part = part(|me| {
        let mut world = me.init()?;
        me.say("calling", "");
        match &*me.variant {
            "root" => world.broadcast(&mut [0u8], if me.rank == 0 { 3 } else { 1 }),
            _ => world.allgather_into(&[0u8; 2], &mut vec![0; if me.rank == 2 { 5 } else { 6 }]),
        }
    });
    let cases =
        [("root", 0, "the root is 3"), ("output", 2, "the output has 5 elements, but it must have 6")];
    each(cross(Setup::all(), &cases), |(setup, (variant, culprit, why))| {
        let mut job = part.job(setup, 3).variant(variant).start();
        job.fails(&[], InvalidArgument, &[culprit], &[why, &format!("rank {culprit} (")]);
        let last_call = job.all_heard("calling");
        job.failed_promptly(&[], last_call);
    });
}

#[test]
fn call_that_is_dropped_or_forgotten_midway_breaks_the_world_for_all() {
    let part = part(|me| {
        let mut world = me.init()?;
        if me.rank != 1 {
            me.wait_for("go");
            world.sum(500_000)?;
            return world.barrier();
        }
        let (mut world, mut data) = (world.into_async(), vec![0usize; 500_000]);
        Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
            let (mut call, moment) =
                (Box::pin(world.allreduce(&mut data, Op::Sum)), Duration::from_millis(20));
            match &*me.variant {
                "timeout" => drop(tokio::time::timeout(moment, call).await.unwrap_err()),
                "select" => tokio::select! {
                    biased;
                    _ = call => unreachable!(),
                    () = tokio::time::sleep(moment) => {}
                },
                _ => {
                    tokio::time::timeout(moment, &mut call).await.unwrap_err();
                    std::mem::forget(call);
                }
            }
            drop(data);
            me.say("dropped", "");
            world.barrier().await
        })
    });
    each(cross(Setup::pairs(), &["timeout", "select", "forget"]), |(setup, how)| {
        let mut job = part.job(setup, 3).variant(how).start();
        job.heard(1, "dropped");
        job.open("go");
        job.fails(&[], Cancelled, &[1], &["dropped allreduce #1 midway"]);
    });
}

#[test]
fn call_that_is_dropped_before_its_first_poll_has_no_effect() {
    let sums = rankwise::testing::run(2, |world| {
        let mut world = World::from(world);
        if world.rank() == 1 {
            drop(world.barrier());
        }
        blocking::World::from(world).allreduce_one(1, Op::Sum).unwrap()
    });
    assert_eq!(sums, [2, 2]);
}

#[test]
fn both_apis_work_on_any_thread_and_in_any_runtime() {
    fn with_blocking() -> Result<()> {
        let mut world = blocking::World::init()?;
        for round in 0..world.size() {
            // The others get as far as sleeping.
            if round == world.rank() {
                sleep_ms(10);
            }
            assert_eq!(world.allreduce_one(world.rank(), Op::Sum)?, 21);
        }
        world.close()
    }
    async fn with_async() -> Result<()> {
        let mut world = World::init().await?;
        for _ in 0..world.size() {
            assert_eq!(world.allreduce_one(world.rank(), Op::Sum).await?, 21);
        }
        world.close().await
    }
    let part = part(|me| {
        let one = Builder::new_current_thread().enable_all().build().unwrap();
        let many = Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
        match (me.rank + me.variant.parse::<usize>().unwrap()) % 7 {
            0 => one.block_on(async { with_blocking() }),
            1 => many.block_on(many.spawn(async { with_blocking() })).unwrap(),
            2 => many.block_on(many.spawn_blocking(with_blocking)).unwrap(),
            3 => std::thread::spawn(with_blocking).join().unwrap(),
            4 => one.block_on(with_async()),
            5 => many.block_on(many.spawn(with_async())).unwrap(),
            _ => {
                let mut job = std::pin::pin!(with_async());
                loop {
                    if let Poll::Ready(outcome) = job.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                        break outcome;
                    }
                    sleep_ms(1);
                }
            }
        }
    });
    // Each takes a turn as rank 0, which may host the coordinator.
    each((0..7).zip(Setup::pairs().collect::<Vec<_>>().into_iter().cycle()), |(shift, setup)| {
        part.job(setup, 7).variant(shift).start().succeeds();
    });
}

#[test]
fn child_that_inherits_a_rank_is_refused_and_the_job_goes_on() {
    let part = part(|me| {
        let mut world = me.init()?;
        let mut child = Command::new(env::current_exe().unwrap());
        child.args(env::args().skip(1)).env("FAULTS_NAME", (me.rank + 10).to_string()).status().unwrap();
        world.sum(100)?;
        world.close()
    });
    each(Setup::pairs(), |setup| {
        let mut job = part.job(setup, 2).start();
        job.failure(10).is(Config, &[], &["claim", "rank 0"]);
        job.failure(11).is(Config, &[], &["two processes claim rank 1", "child"]);
        job.succeeds();
    });
}

#[test]
fn processes_that_contradict_each_other_are_all_refused() {
    let part = part(|me| me.init().map(drop));
    let cases = [
        ([("RANKWISE_RANK", "1")], "two processes claim rank 1"),
        ([("RANKWISE_SIZE", "5")], "is rank 2 of 5, but the job has 4 ranks"),
    ];
    each(cases, |(env, cause)| {
        let mut job = part.job(Setup::BY_HAND, 4).empty();
        (0..2).for_each(|rank| job.add(rank, &[]));
        job.joining(&[0, 1]);
        let contradicted = os::now();
        job.add(2, &env);
        job.fails(&[3], Config, &[], &[cause]);
        // Rank 0 stays a moment, to tell latecomers too.
        assert!(job.heard(0, "end").at - contradicted >= Duration::from_millis(500));
    });
}

#[test]
fn bad_setting_is_an_error_that_names_it() {
    let part = part(|me| me.init().map(drop));
    let cases = [
        ("RANKWISE_TIMEOUT", "soon", "RANKWISE_TIMEOUT is `soon`"),
        ("RANKWISE_TIMEOUT", "0", "positive"),
        ("RANKWISE_DEAD_AFTER", "-1", "RANKWISE_DEAD_AFTER is `-1`"),
        ("RANKWISE_TRANSPORT", "\x1b[2Jrdma", "`\\u{1b}[2Jrdma`"),
        ("RANKWISE_RANK", "2", "less than RANKWISE_SIZE"),
        ("RANKWISE_SIZE", "65537", "1 to 65536 ranks"),
        ("RANKWISE_ADDR", "", "lacks RANKWISE_ADDR"),
        ("RANKWISE_ADDR", "localhost", "is not an address"),
    ];
    each(cases, |(name, value, cause)| {
        let mut job = part.job(Setup::BY_HAND, 2).empty();
        job.add(0, &[(name, value)]);
        job.failure(0).is(Config, &[], &[cause]);
    });
}

#[test]
fn the_longest_limits_are_as_good_as_none() {
    let part = part(|me| {
        let config = rankwise::Config::new().timeout(Duration::MAX).dead_after(Duration::MAX);
        let mut world = blocking::World::init_with(config)?;
        sleep_ms(600 * me.rank as u64);
        world.barrier()?;
        world.close()
    });
    each(Setup::pairs(), |setup| part.job(setup, 2).env("RANKWISE_DEAD_AFTER", "1.8e19").start().succeeds());
}

#[test]
fn coordinator_of_another_version_or_program_is_named_at_once() {
    let part = part(|me| me.init().map(drop));
    let newer = [&b"rankwise"[..], &999u32.to_le_bytes(), &[0; 16]].concat();
    each(
        [(&newer[..], "protocol version 999"), (b"SSH-2.0-OpenSSH\r\n", "is not rankwise")],
        |(answer, cause)| {
            let mut job = part.job(Setup::BY_HAND, 2).empty();
            let listener = TcpListener::bind(job.plan.addr).unwrap();
            job.add(1, &[]);
            let (mut stream, _) = listener.accept().unwrap();
            stream.read_exact(&mut [0; 28]).unwrap();
            stream.write_all(answer).unwrap();
            let answered = os::now();
            job.failure(1).is(Config, &[], &[cause]);
            assert!(os::now() - answered < PROMPT);
        },
    );
}

#[test]
fn second_init_under_the_launcher_is_refused_in_plain_words() {
    let part = part(|me| {
        me.init()?.close()?;
        me.init().map(drop)
    });
    let mut job = part.job(Setup { launched: true, ..Setup::BY_HAND }, 2).start();
    job.fails(&[], Config, &[], &["called init twice"]);
}
