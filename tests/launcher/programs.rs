//! Ranks that use the library. Each test runs itself again as the ranks.

use std::{
    io::Write,
    process::{Stdio, exit},
    thread::sleep,
    time::Duration,
};

use rankwise::{Op, blocking::World, launch::replicate};

use crate::{harness::*, hosts::over_ssh};

/// Sums the ranks, and prints the sum.
fn sum() {
    let mut world = World::init().unwrap();
    println!("sum {}", world.allreduce_one(world.rank(), Op::Sum).unwrap());
    world.close().unwrap();
}

#[track_caller]
fn expect_sum(ended: &Ended, size: usize) {
    let sum = format!("sum {}", size * (size - 1) / 2);
    assert_eq!(ended.lines().into_iter().filter(|line| *line == sum).count(), size, "{ended:?}");
}

fn announce(world: &World) {
    std::fs::write(format!("up{}", world.rank()), format!("{}\n", std::process::id())).unwrap();
}

#[test]
fn jobs_start_side_by_side() {
    if in_rank() {
        return sum();
    }
    let sandboxes = [(); 12].map(|()| Sandbox::new());
    let jobs = sandboxes.each_ref().map(|sandbox| sandbox.start(sandbox.run("-n 3").args(this_test())));
    for job in jobs {
        expect_sum(&job.wait(), 3);
    }
}

#[test]
fn ranks_on_several_hosts_meet() {
    if in_rank() {
        return sum();
    }
    let sandbox = Sandbox::new();
    expect_sum(&sandbox.start(over_ssh(&sandbox, "--hosts a:2,localhost,b:2").args(this_test())).wait(), 5);
}

#[test]
fn replicate_works_inside_and_outside_a_runtime() {
    let work = || {
        replicate(3).unwrap();
        sum();
    };
    let runtime = |mut builder: tokio::runtime::Builder| {
        builder.enable_all().build().unwrap().block_on(async { work() })
    };
    match std::env::var("CALLER").as_deref() {
        Ok("plain") => return work(),
        Ok("one thread") => return runtime(tokio::runtime::Builder::new_current_thread()),
        Ok(_) => return runtime(tokio::runtime::Builder::new_multi_thread()),
        Err(_) => {}
    }
    let sandbox = Sandbox::new();
    let [binary, args @ ..] = this_test();
    for caller in ["plain", "one thread", "many threads"] {
        expect_sum(
            &sandbox.start(sandbox.command(&binary).args(&args).env("CALLER", caller).env("PATH", "")).wait(),
            3,
        );
    }
    expect_sum(&sandbox.start(sandbox.run("-n 2 -x CALLER=plain").args(this_test())).wait(), 2);
    assert_eq!(replicate(0).unwrap_err().kind(), rankwise::ErrorKind::Config);
}

#[test]
fn the_culprit_gives_the_status_although_it_exits_last() {
    if in_rank() {
        let mut world = World::init().unwrap();
        if world.rank() == 1 {
            drop(world);
            await_file("failed");
            sleep(Duration::from_millis(100));
            exit(9);
        }
        assert_eq!(world.barrier().unwrap_err().ranks(), [1]);
        std::fs::write("failed", "").unwrap();
        exit(1);
    }
    let sandbox = Sandbox::new();
    sandbox.start(sandbox.run("-n 3").args(this_test())).wait().expect(9, &["rank 1 (", "status 9"]);
}

#[test]
fn a_rank_that_is_stopped_for_good_is_ended() {
    if in_rank() {
        let mut world = World::init().unwrap();
        announce(&world);
        while world.barrier().is_ok() {
            sleep(Duration::from_millis(5));
        }
        exit(1);
    }
    let sandbox = Sandbox::new();
    let job = sandbox.start(sandbox.run("-n 2").args(this_test()).env("RANKWISE_DEAD_AFTER", "2"));
    let pid = sandbox.pid("up1");
    signal(pid, libc::SIGSTOP);
    job.wait().expect(137, &["rank 1 (", "no heartbeat"]);
    assert_gone(&[pid]);
}

#[test]
fn collectives_work_during_the_grace_period() {
    if in_rank() {
        let mut world = World::init().unwrap();
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let mut term = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate()).unwrap();
            announce(&world);
            term.recv().await;
        });
        return println!("sum {}", world.allreduce_one(world.rank(), Op::Sum).unwrap());
    }
    let sandbox = Sandbox::new();
    let job = sandbox.start(sandbox.run("-n 2 --grace 300").args(this_test()));
    let _ = (sandbox.pid("up0"), sandbox.pid("up1"));
    job.signal(libc::SIGTERM);
    expect_sum(&job.wait(), 2);
}

#[test]
fn ranks_meet_while_the_output_is_stuck() {
    if in_rank() {
        std::thread::spawn(|| while std::io::stdout().write_all(&[b'\n'; 4096]).is_ok() {});
        sleep(Duration::from_millis(300));
        let mut world = World::init().unwrap();
        world.barrier().unwrap();
        announce(&world);
        loop {
            std::thread::park();
        }
    }
    let sandbox = Sandbox::new();
    let job = sandbox.start(sandbox.run("-n 2").args(this_test()).stdout(Stdio::piped()));
    let pids = [sandbox.pid("up0"), sandbox.pid("up1")];
    drop(job);
    assert_gone(&pids);
}

#[test]
fn a_job_suspended_past_the_heartbeat_limit_goes_on() {
    if in_rank() {
        let mut world = World::init().unwrap();
        announce(&world);
        while world.allreduce_one(u8::from(std::fs::exists("go").unwrap()), Op::Min).unwrap() == 0 {
            sleep(Duration::from_millis(5));
        }
        return;
    }
    let sandbox = Sandbox::new();
    let job = sandbox
        .start(over_ssh(&sandbox, "--hosts localhost,a").args(this_test()).env("RANKWISE_DEAD_AFTER", "2"));
    let pids = [sandbox.pid("up0"), sandbox.pid("up1"), job.child.id()];
    job.signal(libc::SIGTSTP);
    eventually("the job to stop", || pids.into_iter().all(is_stopped).then_some(()));
    sleep(Duration::from_secs(3));
    sandbox.write("go", "");
    job.signal(libc::SIGCONT);
    job.wait().expect(0, &[]);
}
