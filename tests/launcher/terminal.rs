//! The launcher as a terminal's foreground job.

use std::{fs::File, io::Write, os::unix::process::CommandExt};

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

use crate::harness::*;

#[test]
fn rank_0_reads_the_terminal_and_its_keys_reach_the_whole_job() {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let mut keyboard = File::from(openpt(flags).unwrap());
    unlockpt(&keyboard).unwrap();
    let sandbox = Sandbox::new();
    let mut command = sandbox.run("-n 2 sh -c");
    command.arg(
        "test -t 0 && printf 'name? ' && read name && echo $name; echo $$ > up$RANKWISE_RANK; exec sleep 300",
    );
    command.stdin(ioctl_tiocgptpeer(&keyboard, flags).unwrap());
    let take_terminal = || {
        rustix::process::setsid()?;
        Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?)
    };
    // SAFETY: the closure only makes system calls.
    let job = sandbox.start(unsafe { command.pre_exec(take_terminal) });

    eventually("the prompt", || (sandbox.read("out") == "name? ").then_some(()));
    keyboard.write_all(b"Ada\n").unwrap();
    let pids = [sandbox.pid("up0"), sandbox.pid("up1"), job.child.id()];
    keyboard.write_all(b"\x1a").unwrap();
    eventually("Ctrl-Z", || pids.into_iter().all(is_stopped).then_some(()));
    job.signal(libc::SIGCONT);
    eventually("the job to resume", || (!pids.into_iter().any(is_stopped)).then_some(()));
    keyboard.write_all(b"\x03").unwrap();
    let ended = job.wait();
    assert_eq!((ended.status, &*ended.out), (130, "name? Ada\n"));
}
