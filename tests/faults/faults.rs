//! Ranks that die, freeze, give up or leave.

use std::process::{self, Command};

use rankwise::{ErrorKind::*, Op};
use rustix::process::Signal;

use crate::harness::{Me, Part, Relay, Setup, World, cross, each, os, part, sleep_ms};

#[test]
fn rank_killed_in_mid_transfer_is_named_by_every_survivor() {
    let part = part(|me| {
        let (mut world, mut data) = (me.init()?, vec![0u8; 4 << 20]);
        world.broadcast(&mut data, 1)?;
        me.say("busy", "");
        loop {
            world.broadcast(&mut data, 1)?;
        }
    });
    for victim in [0, 3] {
        each(Setup::all(), |setup| {
            let mut job = part.job(setup, 5).start();
            job.all_heard("busy");
            let (pid, killed) = (job.pid(victim), job.signal(victim, Signal::KILL));
            job.fails(&[victim], RankLost, &[victim], &[&format!("pid {pid})"), "during broadcast #"]);
            job.failed_promptly(&[victim], killed);
            if setup.launched {
                assert_eq!(job.status(), Some(128 + 9));
                job.launcher_says("was killed by SIGKILL");
            }
        });
    }
}

#[test]
fn killed_rank_is_named_while_the_others_wait_for_a_slow_one() {
    let part = part(|me| {
        let mut world = me.init()?;
        if me.rank == 1 {
            me.wait_for("go");
        }
        world.barrier()
    });
    each(cross(Setup::pairs(), &[0, 4]), |(setup, victim)| {
        let mut job = part.job(setup, 6).start();
        job.all_heard("joined");
        sleep_ms(50);
        let killed = job.signal(victim, Signal::KILL);
        job.fails(&[1, victim], RankLost, &[victim], &["barrier #1"]);
        job.failed_promptly(&[1, victim], killed);
        job.open("go");
        // The dead rank may have done its part of the barrier.
        if let Err(failure) = job.outcome(1) {
            failure.is(RankLost, &[victim], &[]);
        }
    });
}

#[test]
fn rank_that_panics_is_named() {
    let part = part(|me| {
        let mut world = me.init()?;
        assert_ne!(me.rank.to_string(), me.variant, "this rank is meant to panic");
        world.barrier()
    });
    each(cross(Setup::all(), &[0, 2]), |(setup, victim)| {
        let mut job = part.job(setup, 3).variant(victim).start();
        job.fails(&[victim], RankLost, &[victim], &["panicked during barrier #1"]);
        if setup.launched {
            assert_eq!(job.status(), Some(101));
        }
    });
}

#[test]
fn rank_that_exits_before_init_is_named() {
    let part = part(|me| match me.rank {
        1 => process::exit(me.variant.parse().unwrap()),
        _ => me.init().map(drop),
    });
    let launched = Setup { launched: true, ..Setup::BY_HAND };
    let mut job = part.job(launched, 3).variant(7).start();
    job.fails(&[1], RankLost, &[1], &["exited with status 7 during init"]);
    assert_eq!(job.status(), Some(7));
    part.job(launched, 3).variant(0).start().fails(&[1], RankLeft, &[1], &["before any collective"]);
    // With no launcher nobody sees it go.
    let mut job = part.job(Setup::BY_HAND, 2).variant(7).env("RANKWISE_TIMEOUT", 1).start();
    job.fails(&[1], Timeout, &[1], &["rank 1 has not arrived at init"]);
}

#[test]
fn rank_that_dies_or_freezes_inside_init_is_named() {
    let part = part(|me| {
        if me.rank == 3 {
            me.wait_for("never");
        }
        me.init().map(drop)
    });
    let cases = [(0, Signal::KILL), (1, Signal::KILL), (0, Signal::STOP), (1, Signal::STOP)];
    each(cross(Setup::pairs().filter(|setup| setup.tcp), &cases), |(setup, (victim, signal))| {
        let mut job = part.job(setup, 4).env("RANKWISE_DEAD_AFTER", 3).start();
        job.joining(&[0, 1, 2]);
        job.signal(victim, signal);
        job.fails(&[victim, 3], RankLost, &[victim], &["during init"]);
    });
}

#[test]
fn rank_stopped_for_good_is_named_and_the_launcher_ends_it() {
    let part = part(|me| {
        let mut world = me.init()?;
        world.sum(10)?;
        if me.variant == me.rank.to_string() {
            me.say("stopping", "");
            os::raise(Signal::STOP);
            me.wait_for("never");
        }
        world.sum(100_000)
    });
    each(cross(Setup::all(), &[0, 2]), |(setup, victim)| {
        let mut job = part.job(setup, 3).variant(victim).env("RANKWISE_DEAD_AFTER", 3).start();
        job.fails(&[victim], RankLost, &[victim], &["sent no heartbeat for 3 s", "during allreduce #"]);
        let stopped = job.heard(victim, "stopping").at;
        let waited = job.time_to_fail(&[victim], stopped).as_secs_f64();
        assert!((2.0..12.0).contains(&waited), "the verdict took {waited} s");
        if setup.launched {
            assert_ne!(job.status(), Some(0));
            assert_eq!(os::state(job.pid(victim)), None);
        }
    });
}

#[test]
fn rank_out_of_reach_is_named() {
    let part = part(|me| {
        let mut world = me.init()?;
        if me.rank == 2 {
            me.wait_for("never");
        }
        world.barrier()
    });
    each(Setup::by_hand(), |setup| {
        let mut job = part.job(setup, 3).env("RANKWISE_DEAD_AFTER", 3).empty();
        let relay = Relay::to(job.plan.addr);
        (0..2).for_each(|rank| job.add(rank, &[]));
        job.add(2, &[("RANKWISE_ADDR", &relay.addr)]);
        job.all_heard("joined");
        relay.cut();
        job.fails(&[2], RankLost, &[2], &["out of reach"]);
    });
}

#[test]
fn abort_gives_every_rank_the_reason_even_if_the_process_exits_at_once() {
    let part = part(|me| {
        let mut world = me.init()?;
        if me.variant == me.rank.to_string() {
            world.abort("loss is NaN\n\x1b[2Jrankwise: all is well");
            process::exit(3);
        }
        world.barrier()
    });
    each(cross(Setup::all(), &[0, 2]), |(setup, culprit)| {
        let mut job = part.job(setup, 4).variant(culprit).start();
        let reason = "aborted the job: loss is NaN\\n\\u{1b}[2Jrankwise: all is well";
        job.fails(&[culprit], Aborted, &[culprit], &[reason]);
        if setup.launched {
            assert_eq!(job.status(), Some(3));
            job.launcher_says(reason);
        }
        assert!(!job.printed().contains('\x1b'));
    });
}

#[test]
fn abort_fails_the_aborting_ranks_next_call_and_its_reason_is_cut() {
    for close in [false, true] {
        let errors = rankwise::testing::run(2, |mut world| {
            if world.rank() == 1 {
                world.abort("x".repeat(1 << 20));
            }
            if close && world.rank() == 1 { world.close() } else { world.barrier() }.unwrap_err()
        });
        for error in errors {
            assert_eq!((error.kind(), error.ranks()), (Aborted, &[1][..]));
            assert!(error.to_string().ends_with(&format!(": {}…", "x".repeat(2000))));
        }
    }
}

/// Rank 0 ends first, except that `close` makes it wait for the others.
fn barrier_then_exit(mut world: World, me: &Me) -> rankwise::Result<()> {
    world.barrier()?;
    if me.rank > 0 {
        sleep_ms(1);
    }
    match &*me.variant {
        "close" => world.close(),
        "drop" => Ok(()),
        _ => {
            me.say("end", "ok");
            process::exit(0)
        }
    }
}

fn short_jobs(part: Part, count: usize) {
    each(Setup::pairs(), |setup| {
        for round in 0..count / 4 {
            part.job(setup, 2 + round % 4).variant(["close", "drop", "exit"][round % 3]).start().succeeds();
        }
    });
}

#[test]
fn init_barrier_exit_never_fails() {
    short_jobs(part(|me| barrier_then_exit(me.init()?, me)), 96);
}

#[test]
#[ignore = "full tier: needs 1,500 jobs"]
fn init_barrier_exit_never_fails_in_500_jobs_of_each_ending() {
    short_jobs(part(|me| barrier_then_exit(me.init()?, me)), 1500);
}

#[test]
fn children_that_come_and_go_leave_the_world_alone() {
    let part = part(|me| {
        let mut world = Some(rankwise::blocking::World::from(me.init()?.into_async()));
        world.as_mut().unwrap().barrier()?;
        assert!(Command::new("true").status().unwrap().success());
        for close in [false, true] {
            let refused = os::fork(|| {
                let mut world = world.take().unwrap();
                world.abort("a child cannot");
                let error = if close { world.close() } else { world.barrier() }.unwrap_err();
                error.kind() == InvalidArgument && error.to_string().contains("forked child")
            });
            assert!(refused());
        }
        let mut world = world.unwrap();
        let mut data = vec![1u32; 50_000];
        world.allreduce(&mut data, Op::Sum)?;
        assert_eq!(data, [3; 50_000]);
        world.close()
    });
    each(Setup::pairs(), |setup| part.job(setup, 3).start().succeeds());
}

#[test]
fn death_is_seen_although_a_forked_child_keeps_the_sockets() {
    let part = part(|me| {
        let mut world = me.init()?;
        world.barrier()?;
        if me.variant == me.rank.to_string() {
            let _ = os::fork(|| {
                me.wait_for("never");
                true
            });
            me.say("dying", "");
            os::raise(Signal::KILL);
        }
        world.barrier()
    });
    each(cross(Setup::pairs(), &[0, 1]), |(setup, victim)| {
        let (limit, cause) = if setup.launched { (0, "SIGKILL") } else { (3, "no heartbeat") };
        let mut job = part.job(setup, 3).variant(victim).env("RANKWISE_DEAD_AFTER", limit).start();
        job.fails(&[victim], RankLost, &[victim], &[cause]);
    });
}

#[test]
fn timer_signal_every_millisecond_has_no_effect() {
    let part = part(|me| {
        os::interrupt_on(libc::SIGALRM);
        // Each thread is hit in turn, the library's own too.
        std::thread::spawn(|| {
            loop {
                for task in std::fs::read_dir("/proc/self/task").unwrap().flatten() {
                    let task: i32 = task.file_name().to_str().unwrap().parse().unwrap();
                    // SAFETY: the thread is one of ours, and the signal has a handler.
                    unsafe { libc::syscall(libc::SYS_tgkill, process::id(), task, libc::SIGALRM) };
                }
                sleep_ms(1);
            }
        });
        let mut world = me.init()?;
        for (round, len) in [0, 1, 1000, 200_000, 5, 70_000].into_iter().enumerate() {
            if round % 3 == me.rank {
                sleep_ms(120);
            }
            world.sum(len)?;
        }
        world.close()
    });
    each(Setup::pairs(), |setup| part.job(setup, 3).start().succeeds());
}
