//! However a job ends, its status says how, and nothing is left.

use std::{thread::sleep, time::Duration};

use libc::{SIGINT, SIGKILL, SIGSTOP, SIGTERM, SIGUSR1};

use crate::harness::*;

/// A rank with a child in its group, and one that has left it where the system can find those.
const FAMILY: &str = r#"
    sleep 300 & echo $! > child$RANKWISE_RANK
    $ESCAPE sh -c 'echo $$ > daemon$RANKWISE_RANK; exec sleep 300' > /dev/null 2>&1 &
    while ! test -s daemon$RANKWISE_RANK; do sleep 0.01; done
    echo $$ > rank$RANKWISE_RANK
"#;
const ESCAPE: &str = if cfg!(rankwise_portable) { "-x ESCAPE=" } else { "-x ESCAPE=setsid" };

fn families(sandbox: &Sandbox) -> Vec<u32> {
    ["rank0", "rank1", "child0", "child1", "daemon0", "daemon1"].map(|name| sandbox.pid(name)).into()
}

#[test]
fn a_failed_rank_is_named_and_the_others_are_stopped() {
    let sandbox = Sandbox::new();
    let ended =
        sandbox.script("-n 3 --grace 0.1", "test $RANKWISE_RANK = 1 && exit 7; exec sleep 300").wait();
    ended.expect(7, &["rank 1 (", "exited with status 7"]);
    assert_eq!(ended.err.lines().count(), 1);
    let ended =
        sandbox.script("-n 3 --grace 0.1", "test $RANKWISE_RANK = 2 && kill -9 $$; exec sleep 300").wait();
    ended.expect(137, &["rank 2 (", "was killed by SIGKILL"]);
}

#[test]
fn a_program_that_cannot_start_is_named_once() {
    let sandbox = Sandbox::new();
    sandbox.write("data", "");
    let ended = sandbox.start(&mut sandbox.run("-n 4 no-such-program")).wait();
    ended.expect(127, &["cannot start `no-such-program`"]);
    assert_eq!(ended.err.lines().count(), 1);
    sandbox.start(&mut sandbox.run("-n 2 ./data")).wait().expect(126, &["cannot start `./data`"]);
    sandbox.start(&mut sandbox.run("-n 2 sleep 300 : -n 1 ./absent")).wait().expect(127, &["./absent"]);
    sandbox.start(&mut sandbox.run("-n 2 --wdir absent true")).wait().expect(1, &["the directory absent"]);
}

#[test]
fn a_successful_job_leaves_no_descendant() {
    let sandbox = Sandbox::new();
    sandbox.script(&format!("-n 2 {ESCAPE}"), FAMILY).wait().expect(0, &[]);
    assert_gone(&families(&sandbox));
}

#[test]
fn a_killed_launcher_leaves_no_descendant() {
    let sandbox = Sandbox::new();
    let job = sandbox.script(&format!("-n 2 {ESCAPE}"), &format!("{FAMILY} wait"));
    let pids = families(&sandbox);
    job.signal(SIGKILL);
    assert_gone(&pids);
}

#[test]
fn ctrl_c_ends_wrapped_ranks_that_ignore_it() {
    let sandbox = Sandbox::new();
    let script = format!("test $RANKWISE_RANK = 0 && trap '' INT TERM; {FAMILY} wait");
    let job = sandbox.script(&format!("-n 2 --grace 0.2 {ESCAPE}"), &script);
    let pids = families(&sandbox);
    job.signal(SIGINT);
    job.wait().expect(130, &["stopped by SIGINT"]);
    assert_gone(&pids);
}

#[test]
fn a_second_ctrl_c_skips_the_grace_period() {
    let sandbox = Sandbox::new();
    let job = sandbox
        .script("-n 1 --grace 300", "trap 'echo $$ > heard' INT; echo $$ > up; while :; do sleep 0.1; done");
    sandbox.pid("up");
    job.signal(SIGINT);
    sandbox.pid("heard");
    sleep(Duration::from_millis(300));
    job.signal(SIGINT);
    job.wait().expect(130, &[]);
}

#[test]
fn a_signal_that_comes_twice_at_once_is_one_interrupt() {
    let save =
        "trap 'sleep 1; echo saved; exit 0' INT; echo $$ > up$RANKWISE_RANK; while :; do sleep 0.1; done";
    let sandbox = Sandbox::new();
    let job = sandbox.script("-n 2 --grace 300", save);
    let _ = (sandbox.pid("up0"), sandbox.pid("up1"));
    // As `timeout` does, with a pause that keeps the kernel from merging the two.
    job.signal(SIGINT);
    sleep(Duration::from_millis(2));
    job.signal(SIGINT);
    assert_eq!(job.wait().lines(), ["saved"; 2]);
}

#[test]
fn a_missing_interpreter_is_named() {
    let sandbox = Sandbox::new();
    let mut binary = std::fs::read("/bin/sh").unwrap();
    let loader = binary.windows(4).position(|bytes| bytes == b"/ld-").unwrap();
    binary[loader + 1] = b'X';
    for (name, contents) in [
        ("script", &b"#! /absent/python3 -u\n"[..]),
        ("dos", b"#!/bin/sh\r\ntrue\r\n"),
        ("nested", b"#!./script\n"),
        ("denied", b"#!/etc/passwd\n"),
        ("binary", &binary),
    ] {
        // A child of another test could inherit a file that we write, which then could not be run.
        sandbox.write("source", contents);
        sandbox.start(sandbox.command("install").args(["source", name])).wait().expect(0, &[]);
    }
    for (program, status, said) in [
        ("./script", 127, "`./script`: its interpreter `/absent/python3` does not exist"),
        ("-x PATH=/absent:. script", 127, "interpreter `/absent/python3`"),
        ("./nested", 127, "interpreter `/absent/python3`"),
        ("./dos", 127, "`/bin/sh\\r` does not exist; the script has Windows line endings"),
        ("./denied", 126, "interpreter `/etc/passwd` cannot be run"),
        ("./binary", 127, "/Xd-"),
        ("nested", 127, "start its name with ./"),
    ] {
        sandbox.start(&mut sandbox.run(&format!("-n 2 {program}"))).wait().expect(status, &[said]);
    }
}

#[test]
fn a_child_may_save_its_work_after_its_wrapper_has_died() {
    let sandbox = Sandbox::new();
    sandbox.write("work", "trap 'sleep 1; echo saved; exit' TERM; echo $$ > up; while :; do sleep 0.1; done");
    let job = sandbox.script("-n 1 --grace 300", "sh work; true");
    sandbox.pid("up");
    job.signal(SIGTERM);
    let ended = job.wait();
    assert_eq!((ended.status, &*ended.out), (143, "saved\n"));
}

#[test]
fn a_warning_signal_is_passed_on_and_ends_nothing() {
    let sandbox = Sandbox::new();
    let script = "trap 'echo warned; exit 0' USR1; echo $$ > up$RANKWISE_RANK; while :; do sleep 0.1; done";
    let job = sandbox.script("-n 2", script);
    let _ = (sandbox.pid("up0"), sandbox.pid("up1"));
    job.signal(SIGUSR1);
    assert_eq!(job.wait().lines(), ["warned"; 2]);
}

#[test]
fn a_stopped_rank_is_ended_without_waiting_out_the_grace() {
    let sandbox = Sandbox::new();
    let job = sandbox.script("-n 1 --grace 300", "echo $$ > up; exec sleep 300");
    let pid = sandbox.pid("up");
    signal(pid, SIGSTOP);
    eventually("the rank to stop", || is_stopped(pid).then_some(()));
    job.signal(SIGTERM);
    job.wait().expect(143, &[]);
}

#[test]
fn the_time_limit_stops_the_job() {
    Sandbox::new().script("-n 2 --timeout 0.2", "exec sleep 300").wait().expect(124, &["after 0.2 s"]);
}
