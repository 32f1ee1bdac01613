//! The launcher as a terminal's foreground job.

use std::{
    fs::File,
    io::{Read, Write},
    os::{fd::OwnedFd, unix::process::CommandExt},
    process::Command,
    sync::{Arc, Mutex},
};

use rustix::{
    pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt},
    termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize},
};

use crate::{harness::*, hosts::over_ssh};

/// A terminal of 24 lines of 100 columns, with the test as its user.
pub struct Terminal {
    keyboard: File,
    device: OwnedFd,
    /// What has been shown since the last text that was awaited.
    screen: Arc<Mutex<String>>,
}

impl Terminal {
    pub fn new() -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let keyboard = File::from(openpt(flags).unwrap());
        unlockpt(&keyboard).unwrap();
        tcsetwinsize(&keyboard, Winsize { ws_row: 24, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
        let device = ioctl_tiocgptpeer(&keyboard, flags).unwrap();
        let screen = Arc::new(Mutex::new(String::new()));
        let (mut output, shown) = (keyboard.try_clone().unwrap(), screen.clone());
        std::thread::spawn(move || {
            let mut chunk = [0; 4096];
            while let Ok(read @ 1..) = output.read(&mut chunk) {
                *shown.lock().unwrap() += &String::from_utf8_lossy(&chunk[..read]);
            }
        });
        Self { keyboard, device, screen }
    }

    /// Makes `command` the foreground job, with the terminal as its input and output.
    pub fn start<'a>(&self, sandbox: &'a Sandbox, command: &mut Command) -> Running<'a> {
        command.stdin(self.device.try_clone().unwrap()).stdout(self.device.try_clone().unwrap());
        let take_terminal = || {
            rustix::process::setsid()?;
            Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?)
        };
        // SAFETY: the closure only makes system calls.
        sandbox.start(unsafe { command.pre_exec(take_terminal) })
    }

    pub fn press(&self, keys: &str) {
        (&self.keyboard).write_all(keys.as_bytes()).unwrap();
    }

    #[track_caller]
    pub fn await_text(&self, text: &str) {
        eventually(text, || {
            let mut screen = self.screen.lock().unwrap();
            let end = screen.find(text)? + text.len();
            screen.drain(..end);
            Some(())
        });
    }

    pub fn is_in_normal_mode(&self) -> bool {
        let normal = LocalModes::ICANON | LocalModes::ECHO | LocalModes::ISIG;
        tcgetattr(&self.device).unwrap().local_modes.contains(normal)
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the terminal shows:\n{}", self.screen.lock().unwrap());
        }
    }
}

#[test]
fn the_chosen_rank_reads_the_terminal_and_its_keys_reach_the_whole_job() {
    for (option, reader) in [("", 0), ("--stdin 1", 1)] {
        let (sandbox, terminal) = (Sandbox::new(), Terminal::new());
        let mut command = sandbox.run(&format!("-n 2 {option} sh -c"));
        command.arg(
            "test -t 0 && printf 'name? ' && read name && echo $RANKWISE_RANK: $name
             echo $$ > up$RANKWISE_RANK; exec sleep 300",
        );
        let job = terminal.start(&sandbox, &mut command);
        terminal.await_text("name? ");
        terminal.press("Ada\n");
        terminal.await_text(&format!("{reader}: Ada"));
        let pids = [sandbox.pid("up0"), sandbox.pid("up1"), job.child.id()];
        terminal.press("\x1a");
        eventually("Ctrl-Z", || pids.into_iter().all(is_stopped).then_some(()));
        job.signal(libc::SIGCONT);
        eventually("the job to resume", || (!pids.into_iter().any(is_stopped)).then_some(()));
        terminal.press("\x03");
        job.wait().expect(130, &[]);
    }
}

#[test]
fn a_line_that_stdio_would_hold_back_is_seen_although_its_rank_is_stopped() {
    for hosts in ["localhost:2", "a:2"] {
        let (sandbox, terminal) = (Sandbox::new(), Terminal::new());
        let mut command = over_ssh(&sandbox, &format!("--hosts {hosts} --grace 0.1 sh -c"));
        // sed writes through stdio, and its input stays open.
        command.arg(
            "test $RANKWISE_RANK = 0 && { stty size <&1; (echo step one; sleep 300) | sed s/one/1/; }
             until test -e seen; do sleep 0.01; done; exit 3",
        );
        let job = terminal.start(&sandbox, &mut command);
        terminal.await_text("24 100\r\nstep 1\r\n");
        sandbox.write("seen", "");
        job.wait().expect(3, &["rank 1 ("]);
    }
}

#[test]
fn output_for_a_terminal_is_whole_and_unchanged() {
    let (sandbox, terminal) = (Sandbox::new(), Terminal::new());
    let job = terminal.start(&sandbox, &mut sandbox.run("-n 3 --output-dir logs seq 50000"));
    job.wait().expect(0, &[]);
    let text = String::from_iter((1..=50_000).map(|line| format!("{line}\n")));
    assert!((0..3).all(|rank| sandbox.read(&format!("logs/rank-{rank}.log")) == text));
}

#[test]
#[ignore = "second tier: needs Python"]
fn a_python_ranks_line_outlives_another_ranks_failure() {
    let program = "import os, time\n\
        if os.environ['RANKWISE_RANK'] == '0': print('step 1'); open('printed', 'w'); time.sleep(300)\n\
        while not os.path.exists('printed'): time.sleep(0.01)\n\
        exit(3)";
    let command = |sandbox: &Sandbox| {
        let mut command = sandbox.run("-n 2 --grace 0.1 python3 -c");
        command.arg(program).env_remove("PYTHONUNBUFFERED");
        command
    };
    let (sandbox, terminal) = (Sandbox::new(), Terminal::new());
    terminal.start(&sandbox, &mut command(&sandbox)).wait().expect(3, &[]);
    terminal.await_text("step 1");
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.start(&mut command(&sandbox)).wait().out, "step 1\n");
}
