//! Jobs that a rank starts.

use std::{env, os::unix::process::ExitStatusExt, process::ExitStatus, time::Duration};

use rankwise::{
    ErrorKind, Op,
    blocking::World,
    launch::{Job, Program},
};

use crate::{
    harness::*,
    hosts::over_ssh,
    store::{LONG, expect, said},
};

/// A job that reaches other hosts as [`over_ssh`] does, which must have been called on `dir`.
fn remote(dir: &std::path::Path) -> Job {
    Job::new().ssh(format!("sh '{}'", dir.join("ssh").display())).agent(RANKWISE).interface("lo")
}

fn shell(script: &str) -> Program {
    Program::new("sh").args(["-c", script])
}

fn this_program() -> Program {
    let [binary, args @ ..] = this_test();
    Program::new(binary).args(args)
}

fn codes(statuses: Vec<ExitStatus>) -> Vec<i32> {
    statuses.iter().map(|status| status.code().unwrap_or_else(|| -status.signal().unwrap())).collect()
}

/// Runs the calling test again as a world of one, so that what `spawn` changes stays in that process.
fn in_own_process(test: impl FnOnce(World, Job)) {
    if env::var_os("APART").is_some() {
        test(World::init().unwrap(), remote(&env::current_dir().unwrap()));
        return println!("> done");
    }
    let (sandbox, [binary, args @ ..]) = (Sandbox::new(), this_test());
    over_ssh(&sandbox, "");
    sandbox.write("in", "the parent's input\n");
    let input = std::fs::File::open(sandbox.path("in")).unwrap();
    assert_eq!(
        said(&sandbox.start(sandbox.command(binary).args(args).env("APART", "1").stdin(input)).wait()),
        ["done"]
    );
}

#[test]
fn programs_run_on_their_own_hosts_and_each_job_reads_the_others_store() {
    if !in_rank() {
        let sandbox = Sandbox::new();
        sandbox.write("hosts", "b slots=1\nlocalhost\nc slots=1\n");
        let ended = sandbox.start(over_ssh(&sandbox, "--hosts localhost,a").args(this_test())).wait();
        return assert_eq!(said(&ended), ["done"]);
    }
    let mut world = World::init().unwrap();
    if let Some(parent) = world.parent_job_id().map(String::from) {
        assert_eq!(world.get_from_parent(0, "before").unwrap(), b"seed");
        world.put("me", format!("{} {}", std::process::id(), world.job_id()).as_bytes()).unwrap();
        assert_eq!(world.get_from_parent(0, "after").unwrap(), b"live");
        expect(
            world.get_from_parent(0, "never").unwrap_err(),
            ErrorKind::RankLeft,
            &[],
            "rank 0 of the parent job left",
        );
        expect(world.get_from_parent(2, "k").unwrap_err(), ErrorKind::InvalidArgument, &[], "no rank 2");
        assert!(world.fence_and_collect(LONG).unwrap().iter().all(|pairs| pairs.keys().eq(["me"])));
        let sum = world.allreduce_one(world.rank(), Op::Sum).unwrap();
        return eprint!("{parent} {} {} {:?} {sum}", world.program(), world.host(), world.local_peers());
    }
    if world.rank() == 0 {
        world.put("before", b"seed").unwrap();
        world.fence(LONG).unwrap();
        world.get(1, "spawned").unwrap();
        return world.put("after", b"live").unwrap();
    }
    world.fence(LONG).unwrap();
    let job = remote(&env::current_dir().unwrap())
        .hosts("d:2")
        .program(this_program().hosts("c:4").ranks(1))
        .program(this_program().hostfile("hosts"))
        .program(this_program().ranks(1));
    let child = world.spawn(&job).unwrap();
    assert!(child.size() == 5 && child.job_id() != world.job_id());
    for rank in 0..5 {
        assert_eq!(
            child.get(rank, "me").unwrap(),
            format!("{} {}", child.pid(rank).unwrap(), child.job_id()).as_bytes()
        );
    }
    world.put("spawned", b"").unwrap();
    let statuses = codes(child.wait(LONG).unwrap());
    let reports = Vec::from_iter((0..5).map(|rank| String::from_utf8(child.take_stderr(rank)).unwrap()));
    let places = ["0 c [0, 3]", "1 b [1]", "1 localhost [2]", "1 c [0, 3]", "2 d [4]"];
    assert_eq!(reports, places.map(|place| format!("{} {place} 10", world.job_id())));
    assert_eq!(statuses, [0; 5]);
    assert!(child.get(4, "me").is_ok());
    expect(
        child.get(4, "never").unwrap_err(),
        ErrorKind::RankLeft,
        &[4],
        "rank 4 of the spawned job (d, pid",
    );
    println!("> done");
}

#[test]
fn a_childs_store_is_seeded_and_outlasts_the_parents_world() {
    if in_rank() {
        let world = World::init().unwrap();
        expect(world.get_from_parent(0, "never").unwrap_err(), ErrorKind::RankLost, &[], "has left its own");
        return assert_eq!(world.get_from_parent(0, "seed").unwrap(), b"kept");
    }
    in_own_process(|world, job| {
        world.put("seed", b"kept").unwrap();
        let child = world.spawn(&job.program(this_program().ranks(1))).unwrap();
        drop(world);
        assert_eq!(
            codes(child.wait(LONG).unwrap()),
            [0],
            "{}",
            String::from_utf8_lossy(&child.take_stderr(0))
        );
    });
}

#[test]
fn the_parent_gets_statuses_and_all_output_and_keeps_its_input() {
    in_own_process(|world, job| {
        let script = "cat; printf 'out %s' $RANKWISE_RANK; printf '\\377' >&2; exit $((3 * RANKWISE_RANK))";
        let child = world.spawn(&job.clone().program(shell(script).hosts("localhost,a"))).unwrap();
        assert_eq!(codes(child.wait(LONG).unwrap()), [0, 3]);
        assert_eq!([child.take_stdout(0), child.take_stdout(1)], [b"out 0", b"out 1"]);
        assert_eq!([child.take_stderr(1), child.take_stderr(1)], [&b"\xff"[..], b""]);

        let child = world.spawn(&job.program(shell("head -c 20000000 /dev/zero").ranks(1))).unwrap();
        expect(
            child.wait(Duration::from_secs(1)).unwrap_err(),
            ErrorKind::Timeout,
            &[0],
            "has not ended after 1 s",
        );
        let mut pieces = Vec::new();
        eventually("the output", || {
            let ended = child.wait(Duration::ZERO).ok();
            pieces.push(child.take_stdout(0).len());
            ended
        });
        assert!(
            pieces.iter().sum::<usize>() == 20_000_000 && pieces.iter().all(|&len| len < 10 << 20),
            "{pieces:?}"
        );
    });
}

#[test]
fn each_rank_has_a_pid_or_the_reason_why_not() {
    in_own_process(|world, job| {
        let sleeper = || Program::new("sleep").args(["300"]);
        let mixed = job.clone().program(sleeper().ranks(1)).program(Program::new("./absent").hosts("a"));
        let child = world.spawn(&mixed).unwrap();
        expect(child.pid(1).unwrap_err(), ErrorKind::Io, &[1], "(a) did not start: cannot start `./absent`");
        assert_eq!(codes(child.wait(LONG).unwrap()), [-libc::SIGTERM, 127]);
        assert_gone(&[child.pid(0).unwrap()]);

        std::fs::write("refuse", "").unwrap();
        let child = world.spawn(&job.clone().program(sleeper().hosts("refusing"))).unwrap();
        expect(child.pid(0).unwrap_err(), ErrorKind::Io, &[0], "Connection refused");
        assert_eq!(codes(child.wait(LONG).unwrap()), [1]);

        let refused = |job: Job, words| expect(world.spawn(&job).unwrap_err(), ErrorKind::Config, &[], words);
        refused(job.clone().program(sleeper().hosts("a").ranks(2)), "2 ranks do not fit");
        refused(job.clone().program(sleeper().ranks(1)).tag_output(true), "tag_output");
        refused(job.clone().program(sleeper().hosts("a")).min_ranks(2), "--min-ranks");
        refused(job.program(sleeper().ranks(1)).interface("nowhere0"), "nowhere0");
    });
}

/// Ignores SIGTERM, and leaves a grandchild in a session of its own.
const STUBBORN: &str =
    "trap '' TERM; setsid sleep 300 & echo $! > child$RANKWISE_RANK; echo $$ > rank$RANKWISE_RANK; wait";
const PID_FILES: [&str; 4] = ["rank0", "rank1", "child0", "child1"];

#[test]
fn kill_and_drop_end_every_process_with_async_calls() {
    in_own_process(|world, job| {
        let (world, job) = (rankwise::World::from(world), job.program(shell(STUBBORN).hosts("localhost,a")));
        let take_pid = |name| {
            let pid =
                eventually(name, || std::fs::read_to_string(name).ok()?.strip_suffix('\n')?.parse().ok());
            std::fs::remove_file(name).unwrap();
            pid
        };
        let work = async move {
            let child = world.spawn(&job).await.unwrap();
            let pids = PID_FILES.map(take_pid);
            assert_eq!([child.pid(0).unwrap(), child.pid(1).unwrap()], pids[..2]);
            expect(
                child.wait(Duration::from_millis(10)).await.unwrap_err(),
                ErrorKind::Timeout,
                &[0, 1],
                "have not ended",
            );
            child.kill();
            expect(child.get(1, "k").await.unwrap_err(), ErrorKind::RankLost, &[1], "SIGKILL");
            assert_eq!(codes(child.wait(LONG).await.unwrap()), [-libc::SIGKILL; 2]);
            assert_gone(&pids);

            let child = world.spawn(&job).await.unwrap();
            let pids = PID_FILES.map(take_pid);
            drop(child);
            assert_gone(&pids);
        };
        let runtime = tokio::runtime::Runtime::new().unwrap();
        runtime.block_on(runtime.spawn(work)).unwrap();
    });
}

#[test]
fn children_die_with_the_parents_job_however_that_ends() {
    if env::var_os("PARENT").is_some() {
        let job = remote(&env::current_dir().unwrap()).program(shell(STUBBORN).hosts("localhost,a"));
        std::mem::forget(World::init().unwrap().spawn(&job).unwrap());
        return await_file("return");
    }
    for (launched, killed) in [(true, true), (true, false), (false, true), (false, false)] {
        let (sandbox, [binary, args @ ..]) = (Sandbox::new(), this_test());
        let mut launcher = over_ssh(&sandbox, "-n 1");
        let mut alone = sandbox.command(&binary);
        let command = if launched { launcher.arg(&binary) } else { &mut alone };
        let parent = sandbox.start(command.args(&args).env("PARENT", "1"));
        let pids = Vec::from_iter(PID_FILES.iter().chain(&["agent-a"]).map(|name| sandbox.pid(name)));
        if killed {
            parent.signal(libc::SIGKILL)
        } else {
            sandbox.write("return", "")
        }
        assert_eq!(parent.wait().status, if killed { -libc::SIGKILL } else { 0 });
        assert_gone(&pids);
    }
}
