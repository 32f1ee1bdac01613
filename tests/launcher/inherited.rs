//! The launcher works whatever state it is started in.

use std::{mem::MaybeUninit, os::unix::process::CommandExt, process::Command, ptr::null_mut};

use libc::{SIGCHLD, SIGINT, SIGPIPE, SIGTERM};

use crate::{harness::*, hosts::over_ssh};

fn block_all() -> std::io::Result<()> {
    let mut all = MaybeUninit::uninit();
    // SAFETY: `sigfillset` initialises the set before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::sigprocmask(libc::SIG_BLOCK, all.as_ptr(), null_mut());
    }
    Ok(())
}

fn ignore_some() -> std::io::Result<()> {
    for signal in [SIGCHLD, SIGINT, SIGTERM, SIGPIPE] {
        // SAFETY: no handler is involved.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    Ok(())
}

fn close_input() -> std::io::Result<()> {
    // SAFETY: only the child's descriptors change.
    unsafe { libc::close(0) };
    Ok(())
}

#[test]
fn blocked_or_ignored_signals_and_a_closed_input_change_nothing() {
    for state in [block_all, ignore_some, close_input] {
        let sandbox = Sandbox::new();
        // SAFETY: each of the functions only makes system calls.
        let start = |command: &mut Command| sandbox.start(unsafe { command.pre_exec(state) });
        start(&mut sandbox.run("-n 2 cat")).wait().expect(0, &[]);
        start(&mut over_ssh(&sandbox, "--hosts localhost,a false")).wait().expect(1, &["status 1"]);
        let ended = start(&mut sandbox.run("-n 1 grep SigBlk /proc/self/status")).wait();
        assert_eq!(ended.out, "SigBlk:\t0000000000000000\n");

        let job = start(sandbox.run("-n 1 --grace 300 sh -c").arg("echo $$ > up; exec sleep 300"));
        sandbox.pid("up");
        job.signal(SIGTERM);
        job.wait().expect(143, &[]);
    }
}

/// Leaves an orphan, and waits until that has been reaped.
const ORPHAN: &str = "(sleep 0.1 & echo $! > orphan$RANKWISE_RANK)
    while test -e /proc/$(cat orphan$RANKWISE_RANK); do sleep 0.01; done";

#[test]
#[cfg(not(rankwise_portable))]
fn a_launcher_that_adopts_orphans_reaps_them() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.run("-n 2 sh -c");
    command.arg(format!("{ORPHAN}; exit $((RANKWISE_RANK * 7))"));
    let adopt = || Ok(rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?);
    // SAFETY: the closure only makes system calls.
    sandbox.start(unsafe { command.pre_exec(adopt) }).wait().expect(7, &["rank 1 ("]);
}

#[test]
#[ignore = "second tier: needs root"]
fn as_a_containers_first_process_it_reaps_orphans_and_stops_on_a_signal() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.command("unshare");
    command.args("--pid --fork --kill-child --mount-proc env --block-signal".split(' '));
    command.args([RANKWISE, "run", "-n", "1", "--grace", "300", "sh", "-c"]);
    command.arg(format!("{ORPHAN}; echo $PPID; kill -TERM $PPID; exec sleep 300"));
    let ended = sandbox.start(&mut command).wait();
    assert_eq!((ended.status, &*ended.out), (143, "1\n"));
}
