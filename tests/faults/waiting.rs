//! Ranks that are slow or suspended are not taken for dead.

use std::time::Duration;

use rankwise::ErrorKind::Timeout;
use rustix::process::Signal;

use crate::harness::{Setup, cross, each, os, part, sleep_ms};

#[test]
fn ranks_that_never_arrive_are_named_with_the_call_and_the_time() {
    let part = part(|me| {
        let late = [2, 5].contains(&me.rank);
        // Starting 64 processes must not count against the limit.
        me.wait_for(if late && me.variant == "init" { "never" } else { "go" });
        let mut world = me.init()?;
        if late {
            me.wait_for("never");
        }
        world.sum(1000)
    });
    each(cross(Setup::pairs(), &["init", "allreduce #1"]), |(setup, call)| {
        let mut job = part.job(setup, 8).variant(call).env("RANKWISE_TIMEOUT", 5).start();
        job.all_heard("pid");
        job.open("go");
        job.fails(
            &[2, 5],
            Timeout,
            &[2, 5],
            &["rank 2", "rank 5", &format!("not arrived at {call} after 5")],
        );
    });
}

#[test]
fn rank_0_that_never_comes_up_is_named() {
    let part = part(|me| me.init().map(drop));
    each([false, true], |frozen| {
        let mut job = part.job(Setup::BY_HAND, 2).env("RANKWISE_TIMEOUT", 1).empty();
        let _silent = frozen.then(|| std::net::TcpListener::bind(job.plan.addr).unwrap());
        job.add(1, &[]);
        job.failure(1).is(Timeout, &[0], &["rank 0 has not arrived at init after 1 s"]);
    });
}

#[test]
fn job_outlives_a_pause_a_suspension_and_a_long_computation() {
    let part = part(|me| {
        let mut world = me.init()?;
        world.barrier()?;
        me.say("ready", "");
        if me.rank == 0 {
            me.wait_for("go");
        }
        world.sum(100_000)?;
        world.close()
    });
    each(
        cross(Setup::pairs(), &["pause 0", "pause 1", "ranks", "everything", "compute"]),
        |(setup, case)| {
            let mut job = part.job(setup, 3).env("RANKWISE_DEAD_AFTER", 3).start();
            job.all_heard("ready");
            let ranks = Vec::from_iter((0..3).map(|rank| job.pid(rank)));
            let (stopped, time) = match case {
                "pause 0" => (vec![ranks[0]], 500),
                "pause 1" => (vec![ranks[1]], 500),
                "ranks" => (ranks, 5000),
                "everything" => ([job.roots(), ranks].concat(), 5000),
                _ => (Vec::new(), 5000),
            };
            stopped.iter().for_each(|&pid| os::signal(pid, Signal::STOP));
            sleep_ms(time);
            stopped.iter().for_each(|&pid| os::signal(pid, Signal::CONT));
            sleep_ms(300);
            job.open("go");
            job.succeeds();
        },
    );
}

#[test]
fn rank_that_waits_long_uses_under_two_percent_of_a_core() {
    let part = part(|me| {
        let mut world = me.init()?;
        world.sum(100_000)?;
        let (began, used) = (os::now(), os::cpu_time());
        // With a broadcast, the root waits for room and the other for data.
        if me.rank == 2 {
            sleep_ms(4000);
        }
        world.broadcast(&mut vec![0u8; 1 << 20], 0)?;
        me.say("cpu", (os::cpu_time() - used).as_secs_f64() / (os::now() - began).as_secs_f64());
        world.close()
    });
    each(Setup::all(), |setup| {
        let mut job = part.job(setup, 3).start();
        job.succeeds();
        let shares = [0, 1].map(|rank| job.heard(rank, "cpu").text.parse::<f64>().unwrap() * 100.0);
        println!("{setup:?}: {shares:.2?} % of a core");
        assert!(shares.iter().all(|&share| share < 2.0));
    });
}

#[test]
#[ignore = "full tier: needs over a minute"]
fn after_a_minute_the_launcher_and_tracing_say_who_is_awaited() {
    let part = part(|me| {
        if me.rank == 0 && me.variant == "init" {
            me.wait_for("go");
        }
        let mut world = me.init()?;
        if me.rank == 0 {
            me.wait_for("go");
        }
        world.barrier()?;
        world.close()
    });
    each(cross(Setup::pairs(), &["init", "barrier #1"]), |(setup, call)| {
        let mut job = part.job(setup, 3).variant(call).start();
        let began = job.all_heard("pid");
        for rank in [1, 2] {
            let warning = job.heard(rank, "warning");
            assert!(
                warning.text.starts_with("rank 0")
                    && warning.text.contains(&format!("not arrived at {call}"))
            );
            assert!(warning.at - began > Duration::from_secs(55));
        }
        if setup.launched {
            job.launcher_says(&format!("not arrived at {call} after 60"));
        }
        job.open("go");
        job.succeeds();
        assert_eq!(job.warnings(1).len(), 1);
    });
}
