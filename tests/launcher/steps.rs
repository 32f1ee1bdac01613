//! `begin_step` in real processes: SIGTERM, errors, stuck ranks and deaths.

use std::{env, fs, process, time::Duration};

use libc::SIGTERM;
use rankwise::{Op, StepStart, blocking::World};

use crate::{
    elastic::{die, members, run_this_test},
    harness::{Sandbox, await_file, in_rank, signal, status_field, this_test},
    recovery::{hang, job_rank},
};

/// Sums the steps' numbers until `is_done`, and prints how that went. Each step begins with `before`.
fn train(before: impl Fn(&mut World, u64), is_done: impl Fn(&World, u64) -> bool) {
    let mut world = World::init().unwrap();
    world.leave_on_sigterm().unwrap();
    let (mut step, mut total, mut failed) = (0, [0], 0);
    let how = loop {
        match world.begin_step(&mut step, &mut [&mut total]) {
            Ok(StepStart::Left) => break "left",
            Ok(_) if is_done(&world, step) => break "finished",
            Ok(_) => before(&mut world, step),
            Err(error) => panic!("{error:?}"),
        }
        match world.allreduce_one(step, Op::Max) {
            Ok(value) => (step, total[0]) = (step + 1, total[0] + value),
            Err(error) if error.is_recoverable() => failed += 1,
            Err(error) => panic!("{error:?}"),
        }
    };
    assert_eq!(total[0], (0..step).sum::<u64>());
    println!("{how} with {:?} after {failed} failed steps, at {step}", members(&world));
    if how == "left" && env::var_os("SLOW_TO_SAVE").is_some() {
        await_file("finished");
    }
    fs::write(how, "").unwrap();
    world.close().unwrap();
}

#[test]
fn rank_that_is_sent_sigterm_leaves_at_an_agreed_step_and_nobody_waits_for_its_exit() {
    if in_rank() {
        let before = |_: &mut World, step| {
            if (job_rank(), step) == (0, 4) {
                signal(process::id(), SIGTERM);
                // Another thread may be the one to run the handler.
                crate::harness::eventually("the signal", || {
                    status_field(process::id(), "ShdPnd").filter(|mask| mask.trim_matches('0').is_empty())
                });
            }
        };
        return train(before, |world, step| step >= 10 && world.size() == 2);
    }
    let ended = run_this_test("-n 3 --min-ranks 2 -x SLOW_TO_SAVE=1");
    ended.expect(0, &["rank 0", "left on request"]);
    assert_eq!(ended.out.matches("left with [0, 1, 2] after 0 failed steps").count(), 1, "{ended:#?}");
    assert_eq!(ended.out.matches("finished with [1, 2] after 0 failed steps").count(), 2, "{ended:#?}");
}

/// Says where each rank is, once it would catch the signal.
fn announce(_: &mut World, step: u64) {
    if step == 0 {
        fs::write(format!("pid{}", job_rank()), format!("{}\n", process::id())).unwrap();
    }
    std::thread::sleep(Duration::from_millis(2));
}

#[test]
fn sigterm_to_a_host_takes_its_ranks_out_and_costs_no_step() {
    if in_rank() {
        return train(announce, |world, _| world.size() == 2);
    }
    let sandbox = Sandbox::new();
    let job =
        sandbox.start(crate::hosts::over_ssh(&sandbox, "--hosts a:2,b:2 --min-ranks 2").args(this_test()));
    let pids = [0, 1, 2, 3].map(|rank| sandbox.pid(&format!("pid{rank}")));
    signal(status_field(pids[0], "PPid").unwrap().parse().unwrap(), SIGTERM);
    let ended = job.wait();
    ended.expect(0, &["left on request"]);
    assert_eq!(ended.out.matches("finished with [2, 3] after 0 failed steps").count(), 2, "{ended:#?}");
}

#[test]
fn sigterm_to_the_launcher_has_every_rank_leave_with_a_whole_state() {
    if in_rank() {
        return train(announce, |_, _| false);
    }
    let sandbox = Sandbox::new();
    let job = sandbox.start(sandbox.run("-n 3 --min-ranks 1 --grace 100").args(this_test()));
    for rank in 0..3 {
        sandbox.pid(&format!("pid{rank}"));
    }
    job.signal(SIGTERM);
    let ended = job.wait();
    ended.expect(0, &["stopped by SIGTERM"]);
    assert_eq!(ended.out.matches("left with").count(), 3, "{ended:#?}");
}

#[test]
fn one_job_outlives_a_death_an_error_and_a_stuck_rank() {
    if in_rank() {
        let before = |world: &mut World, step| match (job_rank(), step) {
            (0, 2) => die(),
            (3, 4) => process::exit(1),
            (1, 6) => hang(),
            (_, 6) if members(world).contains(&1) => world.set_timeout(Duration::from_secs(3)),
            _ => world.set_timeout(Duration::from_secs(600)),
        };
        return train(before, |_, step| step == 9);
    }
    let ended = run_this_test("-n 5 --min-ranks 2");
    ended.expect(0, &["evicted", "without rank 0", "without rank 1", "without rank 3"]);
    assert_eq!(ended.out.matches("finished with [2, 4]").count(), 2, "{ended:#?}");
}
