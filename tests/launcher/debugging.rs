//! Input for any rank, debuggers, and the report of a rank that fails.

use std::{fs::File, process::exit, ptr::null_mut, thread::sleep, time::Duration};

use libc::{SIGCONT, SIGSTOP};
use rankwise::{Op, blocking::World};

use crate::{harness::*, hosts::over_ssh, terminal::Terminal};

/// Reduces until the file `go` exists.
fn reduce_until_told() {
    let mut world = World::init().unwrap();
    std::fs::write(format!("up{}", world.rank()), format!("{}\n", std::process::id())).unwrap();
    let exists = |name: &str| std::fs::exists(name).unwrap();
    while world.allreduce_one(u8::from(exists("go")), Op::Min).unwrap() == 0 {
        sleep(Duration::from_millis(5));
    }
    world.close().unwrap();
}

/// Keeps a process stopped and traced during `meanwhile`, as a debugger does.
fn while_traced(pid: u32, meanwhile: impl FnOnce() + Send) {
    signal(pid, SIGSTOP);
    eventually("the rank to stop", || is_stopped(pid).then_some(()));
    // The end of this thread detaches it.
    std::thread::scope(|scope| {
        scope.spawn(|| {
            // SAFETY: this request touches no memory.
            let attached =
                unsafe { libc::ptrace(libc::PTRACE_SEIZE, pid, null_mut::<u8>(), null_mut::<u8>()) };
            assert_eq!(attached, 0, "{}", std::io::Error::last_os_error());
            meanwhile();
        });
    });
    eventually("the tracer to go", || status_field(pid, "TracerPid").filter(|tracer| tracer == "0"));
    signal(pid, SIGCONT);
}

/// Well beyond a `RANKWISE_DEAD_AFTER` of 2.
const LONG_STOP: Duration = Duration::from_secs(5);

#[test]
fn input_goes_to_the_chosen_rank_on_any_host_or_to_none() {
    let sandbox = Sandbox::new();
    sandbox.write("in", "text\n");
    for (choice, lines) in [("1", &["[1] text"][..]), ("3", &["[3] text"]), ("none", &[])] {
        let mut command =
            over_ssh(&sandbox, &format!("--hosts localhost:2,a:2 --stdin {choice} --tag-output cat"));
        assert_eq!(
            sandbox.start(command.stdin(File::open(sandbox.path("in")).unwrap())).wait().lines(),
            lines
        );
    }
}

#[test]
fn the_debugger_has_ctrl_c_on_any_host_until_it_exits() {
    for rank in [1, 2] {
        let (sandbox, terminal) = (Sandbox::new(), Terminal::new());
        sandbox.write(
            "debugger",
            r#"trap 'heard=1' INT; echo "rank $RANKWISE_RANK of $*" > /dev/tty
               until test "$heard"; do sleep 0.01; done; printf '(stopped) '; read word; echo "got $word""#,
        );
        let mut command = over_ssh(&sandbox, &format!("--hosts localhost:2,a --debug {rank} --debugger"));
        let job = terminal.start(&sandbox, command.args(["sh debugger", "sleep", "300"]));
        terminal.await_text(&format!("rank {rank} of sleep 300"));
        terminal.press("\x03");
        terminal.await_text("(stopped) ");
        terminal.press("quit\r");
        terminal.await_text("got quit");
        eventually("the terminal's mode", || terminal.is_in_normal_mode().then_some(()));
        terminal.press("\x03");
        job.wait().expect(130, &["stopped by SIGINT"]);
    }
}

#[test]
fn a_failed_job_waits_for_its_debugger_and_a_signal_restores_the_terminal() {
    let (sandbox, terminal) = (Sandbox::new(), Terminal::new());
    let mut command = sandbox.run("-n 2 --grace 0.1 --debug 1 --debugger");
    let job = terminal.start(&sandbox, command.args(["sh -c 'echo ready; exec cat'", "false"]));
    terminal.await_text("ready");
    eventually("the notice", || sandbox.read("err").contains("when the debugger of rank 1").then_some(()));
    assert!(!terminal.is_in_normal_mode());
    job.signal(libc::SIGTERM);
    job.wait().expect(1, &["rank 0 ("]);
    assert!(terminal.is_in_normal_mode());
}

#[test]
#[ignore = "second tier: needs gdb"]
fn gdb_is_interrupted_and_continued_and_the_job_succeeds() {
    if in_rank() {
        return reduce_until_told();
    }
    for hosts in ["localhost:2", "localhost,a"] {
        let (sandbox, terminal) = (Sandbox::new(), Terminal::new());
        let mut command =
            over_ssh(&sandbox, &format!("--hosts {hosts} --debug 1 -x TERM=dumb -x DEBUGINFOD_URLS="));
        command.args(this_test()).arg("--ignored").env("RANKWISE_DEAD_AFTER", "2");
        let job = terminal.start(&sandbox, &mut command);
        terminal.await_text("(gdb) ");
        terminal.press("set pagination off\rrun\r");
        sandbox.pid("up1");
        terminal.press("\x03");
        terminal.await_text("received signal SIGINT");
        sleep(LONG_STOP);
        sandbox.write("go", "");
        terminal.press("continue\r");
        terminal.await_text("exited normally");
        terminal.press("quit\r");
        job.wait().expect(0, &[]);
        assert!(terminal.is_in_normal_mode());
    }
}

#[test]
#[ignore = "second tier: needs gdb, and the right to attach"]
fn gdb_may_attach_for_long() {
    if in_rank() {
        return reduce_until_told();
    }
    let (sandbox, other) = (Sandbox::new(), Sandbox::new());
    let mut command = sandbox.run("-n 3");
    let job = sandbox.start(command.args(this_test()).arg("--ignored").env("RANKWISE_DEAD_AFTER", "2"));
    let mut gdb = other.command("gdb");
    gdb.args(["-batch", "-ex", "shell sleep 5", "-ex", "thread apply all bt", "-p"]);
    let ended = other.start(gdb.arg(sandbox.pid("up1").to_string()).env("DEBUGINFOD_URLS", "")).wait();
    assert!(ended.out.contains("reduce_until_told"), "{ended:?}");
    sandbox.write("go", "");
    job.wait().expect(0, &[]);
}

#[test]
#[cfg(not(rankwise_portable))]
fn a_traced_rank_is_not_declared_dead_even_behind_a_wrapper_on_another_host() {
    if in_rank() {
        return reduce_until_told();
    }
    let sandbox = Sandbox::new();
    let mut command = over_ssh(&sandbox, "--hosts localhost,a sh -c");
    command.args([r#""$@"; exit $?"#, "sh"]).args(this_test()).env("RANKWISE_DEAD_AFTER", "2");
    let job = sandbox.start(&mut command);
    while_traced(sandbox.pid("up1"), || sleep(LONG_STOP));
    sandbox.write("go", "");
    job.wait().expect(0, &[]);
}

#[test]
#[cfg(not(rankwise_portable))]
fn with_no_launcher_either_rank_may_be_traced() {
    if in_rank() {
        return reduce_until_told();
    }
    let (sandbox, (_reserved, addr)) = (Sandbox::new(), reserve_port([127, 0, 0, 1]));
    let [binary, args @ ..] = this_test();
    let ranks = ["0", "1"].map(|rank| {
        let mut command = sandbox.command(&binary);
        command.args(&args).env("RANKWISE_RANK", rank).env("RANKWISE_SIZE", "2");
        sandbox.start(command.env("RANKWISE_ADDR", addr.to_string()).env("RANKWISE_DEAD_AFTER", "2"))
    });
    for pid in ["up0", "up1"].map(|name| sandbox.pid(name)) {
        while_traced(pid, || sleep(LONG_STOP));
    }
    sandbox.write("go", "");
    for rank in ranks {
        rank.wait().expect(0, &[]);
    }
}

#[test]
#[cfg(not(rankwise_portable))]
fn a_traced_rank_is_kept_when_another_dies() {
    if in_rank() {
        return reduce_until_told();
    }
    let sandbox = Sandbox::new();
    let job = sandbox.start(sandbox.run("-n 2").args(this_test()).env("RANKWISE_DEAD_AFTER", "2"));
    let [victim, traced] = ["up0", "up1"].map(|name| sandbox.pid(name));
    while_traced(traced, || {
        sleep(Duration::from_secs(1));
        signal(victim, libc::SIGKILL);
        eventually("the notice", || {
            sandbox.read("err").contains("when the debugger of rank 1").then_some(())
        });
    });
    job.wait().expect(137, &["rank 0 ("]);
}

#[test]
fn a_rank_that_dies_behind_a_wrapper_is_reported_once() {
    if in_rank() {
        let mut world = World::init().unwrap();
        if world.rank() == 1 {
            exit(9);
        }
        return assert_eq!(world.barrier().unwrap_err().ranks(), [1]);
    }
    let sandbox = Sandbox::new();
    let mut command = sandbox.run("-n 2 sh -c");
    let ended = sandbox.start(command.args([r#""$@"; exit $?"#, "sh"]).args(this_test())).wait();
    assert_eq!((ended.status, ended.err.matches("exited with status 9").count()), (9, 1), "{ended:?}");
}

#[test]
fn a_rank_that_returns_an_error_is_reported_with_its_last_lines() {
    if in_rank() {
        let mut world = World::init().unwrap();
        let (rank, mut group) = (world.rank(), world.duplicate().unwrap());
        if rank == 1 {
            // As when `main` returns `Err`, but so slowly that the others exit first.
            drop((group, world));
            await_file("failed");
            sleep(Duration::from_millis(100));
            eprintln!("Error: no shard 7");
            exit(4);
        }
        let used = if std::env::var("WORLD").unwrap() == "first" { &mut world } else { &mut group };
        assert_eq!(used.barrier().unwrap_err().ranks(), [1]);
        std::fs::write("failed", "").unwrap();
        exit(1);
    }
    for world in ["first", "duplicate"] {
        let sandbox = Sandbox::new();
        let ended =
            sandbox.start(sandbox.run("-n 3 --output-dir logs").args(this_test()).env("WORLD", world)).wait();
        let log = sandbox.read("logs/launcher.log");
        let [failure, last] = Vec::from_iter(log.lines())[..] else { panic!("{log}") };
        assert!(
            failure.starts_with("rankwise: rank 1 (") && failure.ends_with("exited with status 4"),
            "{log}"
        );
        assert_eq!(last, "rankwise:   rank 1 wrote: Error: no shard 7");
        assert_eq!((ended.status, ended.err), (4, format!("Error: no shard 7\n{log}")));

        sandbox.start(&mut sandbox.run("-n 1 --output-dir logs true")).wait().expect(0, &[]);
        assert!(!sandbox.path("logs/launcher.log").exists());
    }
}
