//! Jobs that grow: `admit`, `--respawn` and `--max-ranks`.

use std::{
    env, fs,
    net::SocketAddr,
    process,
    thread::sleep,
    time::{Duration, Instant},
};

use libc::{SIGKILL, SIGSTOP, SIGTERM};
use rankwise::{ErrorKind, Op, blocking::World};
use serde_json::Value;

use crate::{
    elastic::{die, members},
    harness::{
        Ended, Running, Sandbox, assert_gone, await_file, eventually, in_rank, reserve_port, signal,
        status_field, this_test,
    },
    live::{rankwise, status_when},
};

fn variable(name: &str) -> usize {
    env::var(format!("RANKWISE_{name}")).unwrap().parse().unwrap()
}

fn own_rank() -> usize {
    variable("RANK")
}

fn run_this_test(options: &str) -> Ended {
    let sandbox = Sandbox::new();
    sandbox.start(sandbox.run(options).args(this_test())).wait()
}

/// Tells the test and the other ranks this one's process id.
fn note_pid() {
    fs::write(format!("pid{}", own_rank()), format!("{}\n", process::id())).unwrap();
}

fn shrink_after_loss(world: &mut World) -> Vec<usize> {
    let error = std::iter::repeat_with(|| world.barrier()).find_map(Result::err).unwrap();
    assert_eq!(error.kind(), ErrorKind::RankLost, "{error}");
    world.shrink().unwrap()
}

/// Admits, and shrinks past any loss, until all ranks find that they are `done`.
fn grow_until(world: &mut World, mut done: impl FnMut(&World) -> bool) {
    let mut round = |world: &mut World| -> rankwise::Result<bool> {
        let all_are_done = world.allreduce_one(u8::from(done(world)), Op::Min)? == 1;
        if all_are_done {
            return Ok(true);
        }
        sleep(Duration::from_millis(2));
        let before = world.size();
        assert!(world.admit()?.into_iter().eq(before..world.size()));
        Ok(false)
    };
    loop {
        match round(world) {
            Ok(true) => return,
            Ok(false) => {}
            Err(error) => {
                assert!(matches!(error.kind(), ErrorKind::RankLost | ErrorKind::RankLeft), "{error}");
                world.shrink().unwrap();
            }
        }
    }
}

/// The ranks that `status` shows in `state`.
fn ranks_in(status: &Value, state: &str) -> Vec<u64> {
    let ranks = status["ranks"].as_array().into_iter().flatten().filter(|rank| rank["state"] == state);
    ranks.map(|rank| rank["rank"].as_u64().unwrap()).collect()
}

#[track_caller]
fn await_waiting(launcher: u32, ranks: &[u64]) {
    status_when(launcher, |status| ranks_in(status, "waiting") == ranks);
}

#[test]
fn a_replacement_waits_until_it_is_admitted_and_then_takes_part_in_everything() {
    if in_rank() {
        let mut world = World::init().unwrap();
        assert_eq!(world.is_newcomer(), own_rank() == 3);
        let mut old_pair = None;
        if !world.is_newcomer() {
            world.set_name("all");
            world.put("from", &[own_rank() as u8]).unwrap();
            assert!(world.admit().unwrap().is_empty());
            if world.barrier().is_ok() && world.rank() == 0 {
                die();
            }
            assert_eq!(shrink_after_loss(&mut world), [0]);
            let mut pair = world.duplicate().unwrap();
            assert_eq!(pair.admit().unwrap_err().kind(), ErrorKind::InvalidArgument);
            await_file("go");
            assert_eq!((world.admit().unwrap(), world.name().as_deref()), (vec![2], Some("all")));
            old_pair = Some(pair);
        } else {
            assert_eq!((variable("LOCAL_RANK"), variable("LOCAL_SIZE"), variable("SIZE")), (0, 3, 3));
            world.put("from", &[3]).unwrap();
            println!("the newcomer is in");
        }
        assert_eq!(members(&world), [1, 2, 3]);
        assert_eq!(world.allgather(&[own_rank()]).unwrap(), [1, 2, 3]);
        assert_eq!(world.get(2, "from").unwrap(), [3]);
        let stored = world.fence_and_collect(Duration::from_secs(100)).unwrap();
        assert_eq!(Vec::from_iter(stored.iter().map(|pairs| pairs["from"][0])), [1, 2, 3]);
        let mut ends = world.split(world.rank() % 2, 0).unwrap();
        assert_eq!(ends.allreduce_one(own_rank(), Op::Sum).unwrap(), [4, 2][world.rank() % 2]);
        // A subgroup from before still opens links, forms worlds and gets verdicts.
        if let Some(mut pair) = old_pair {
            let (other, mut heard) = (1 - pair.rank(), [0]);
            pair.send_recv(&[own_rank()], other, &mut heard, other, 0).unwrap();
            assert_eq!(heard, [other + 1]);
            let error = pair.duplicate().unwrap().allreduce(&mut vec![0; other], Op::Sum).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Mismatch);
        }
        assert!(world.admit().unwrap().is_empty());
        return world.close().unwrap();
    }
    let sandbox = Sandbox::new();
    let job = sandbox.start(sandbox.run("-n 3 --respawn 1 --tag-output --output-dir logs").args(this_test()));
    await_waiting(job.child.id(), &[3]);
    let table = rankwise(&format!("status {}", job.child.id()), "").out;
    let row = table.lines().find(|line| line.ends_with("waiting to be admitted"));
    assert!(row.is_some_and(|row| row.trim().starts_with("3 ")) && !table.contains("holding"), "{table}");
    sandbox.write("go", "");
    let ended = job.wait();
    ended.expect(0, &["in place of rank 0 (respawn 1 of 1)", "admitted rank 3, and has 3", "without rank 0"]);
    assert!(
        ended.out.contains("[3] the newcomer is in") && sandbox.read("logs/rank-3.log").contains("is in")
    );
}

#[test]
fn admit_is_a_checked_collective_in_a_job_that_cannot_grow() {
    let kinds = rankwise::testing::run(3, |mut world| {
        assert_eq!((world.admit().unwrap(), world.is_newcomer()), (vec![], false));
        let outcome = if world.rank() == 1 { world.barrier() } else { world.admit().map(drop) };
        outcome.unwrap_err().to_string()
    });
    assert!(kinds.iter().all(|error| error.contains("called admit()")), "{kinds:?}");
}

#[test]
fn newcomers_that_come_out_of_order_follow_the_present_ranks() {
    if in_rank() {
        if own_rank() == 4 {
            await_file("later");
        }
        let mut world = World::init().unwrap();
        if own_rank() < 4 && world.barrier().is_ok() && own_rank() > 0 {
            die();
        }
        // Two are admitted by one call, and the one with the lowest number by another.
        if own_rank() == 0 {
            while world.size() > 1 {
                shrink_after_loss(&mut world);
            }
            await_file("go");
            assert_eq!(world.admit().unwrap(), [1, 2]);
            fs::write("later", "").unwrap();
        }
        grow_until(&mut world, |world| world.size() == 4);
        assert_eq!(members(&world), [0, 5, 6, 4]);
        if world.barrier().is_ok() && own_rank() == 5 {
            die();
        }
        assert_eq!((shrink_after_loss(&mut world), members(&world)), (vec![1], vec![0, 6, 4]));
        return world.fence(Duration::from_secs(100)).unwrap();
    }
    let sandbox = Sandbox::new();
    let job = sandbox.start(sandbox.run("-n 4 --respawn 3").args(this_test()));
    await_waiting(job.child.id(), &[5, 6]);
    sandbox.write("go", "");
    let ended = job.wait();
    ended.expect(0, &["admitted ranks 5 and 6", "without rank 5"]);
    assert!(!ended.err.contains("rank 7"), "{}", ended.err);
}

#[test]
fn a_newcomer_that_dies_freezes_or_times_out_while_it_waits_disturbs_nobody() {
    if in_rank() {
        note_pid();
        if own_rank() == 5 {
            let error =
                World::init_with(rankwise::Config::new().timeout(Duration::from_millis(200))).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Timeout);
            eprintln!("{error}");
            process::exit(9);
        }
        let mut world = World::init().unwrap();
        if !world.is_newcomer() {
            if world.barrier().is_ok() && world.rank() == 2 {
                die();
            }
            shrink_after_loss(&mut world);
            while world.allreduce_one(u8::from(fs::exists("go").unwrap()), Op::Min).unwrap() == 0 {
                sleep(Duration::from_millis(5));
            }
            assert_eq!(world.admit().unwrap(), [2]);
        }
        return assert_eq!(world.allgather(&[own_rank()]).unwrap(), [0, 1, 6]);
    }
    let sandbox = Sandbox::new();
    let job =
        sandbox.start(sandbox.run("-n 3 --respawn 9").args(this_test()).env("RANKWISE_DEAD_AFTER", "4"));
    for (rank, fate) in [(3, SIGKILL), (4, SIGSTOP)] {
        await_waiting(job.child.id(), &[rank]);
        signal(sandbox.pid(&format!("pid{rank}")), fate);
    }
    await_waiting(job.child.id(), &[6]);
    sandbox.write("go", "");
    let ended = job.wait();
    ended
        .expect(0, &["SIGKILL before it was admitted", "no heartbeat", "rank 5 has not been admitted after"]);
    assert_eq!(ended.err.matches("finished without").count(), 1, "{}", ended.err);
}

#[test]
fn a_job_that_never_admits_ends_quietly_and_leaves_nothing() {
    if in_rank() {
        note_pid();
        let mut world = World::init().unwrap();
        if world.barrier().is_ok() && world.rank() == 1 {
            die();
        }
        shrink_after_loss(&mut world);
        return await_file("go");
    }
    let sandbox = Sandbox::new();
    let job = sandbox.start(sandbox.run("-n 2 --respawn 1").args(this_test()));
    await_waiting(job.child.id(), &[2]);
    sandbox.write("go", "");
    let ended = job.wait();
    ended.expect(0, &["ended without admitting rank 2"]);
    assert!(!ended.err.contains("panicked"), "{}", ended.err);
    assert_gone(&[sandbox.pid("pid2")]);
}

#[test]
fn nobody_is_admitted_until_every_message_has_been_received() {
    if in_rank() {
        let mut world = World::init().unwrap();
        if !world.is_newcomer() {
            if world.barrier().is_ok() && world.rank() == 2 {
                die();
            }
            shrink_after_loss(&mut world);
            await_file("go");
            let (rank, other) = (world.rank(), 1 - world.rank());
            for peer in [other, rank] {
                world.send(&[7u8], peer, 1).unwrap();
                assert!(world.admit().unwrap().is_empty());
                assert_eq!(world.recv_vec::<u8>(peer, 1).unwrap(), [7]);
            }
            let posted = world.start_recv(vec![0u8; 1 << 20], other, 2);
            assert!(world.admit().unwrap().is_empty());
            world.send(&vec![7u8; 1 << 20], other, 2).unwrap();
            assert!(posted.wait().unwrap().iter().all(|&byte| byte == 7));
            assert_eq!(world.admit().unwrap(), [2]);
        }
        return world.barrier().unwrap();
    }
    for transport in ["shm", "tcp"] {
        let sandbox = Sandbox::new();
        let job = sandbox
            .start(sandbox.run("-n 3 --respawn 1").args(this_test()).env("RANKWISE_TRANSPORT", transport));
        await_waiting(job.child.id(), &[3]);
        sandbox.write("go", "");
        job.wait().expect(0, &["admitted rank 3"]);
    }
}

#[test]
fn a_replacement_takes_the_program_of_a_lost_hosts_rank_to_a_host_with_room() {
    if in_rank() {
        let mut world = World::init().unwrap();
        if !world.is_newcomer() {
            world.barrier().unwrap();
            note_pid();
        }
        grow_until(&mut world, |world| members(world).iter().filter(|&&rank| rank >= 3).count() == 2);
        return println!("ran {} on {} at {}", world.program(), world.host(), variable("LOCAL_RANK"));
    }
    let sandbox = Sandbox::new();
    let mut command = crate::hosts::over_ssh(&sandbox, "--hosts a:2,b:2,c:1 --respawn 2 -n 1");
    let job = sandbox.start(command.args(this_test()).args([":", "-n", "2"]).args(this_test()));
    let pids = [0, 1, 2].map(|rank| sandbox.pid(&format!("pid{rank}")));
    signal(status_field(pids[0], "PPid").unwrap().parse().unwrap(), SIGKILL);
    let ended = job.wait();
    let ran = Vec::from_iter(ended.lines().into_iter().filter(|line| line.starts_with("ran ")));
    assert_eq!(ran, ["ran 0 on b at 1", "ran 1 on b at 0", "ran 1 on c at 0"]);
}

fn footprint(pid: u32) -> (usize, usize) {
    let resident = status_field(pid, "RssAnon").unwrap();
    (
        fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count(),
        resident.trim_end_matches(" kB").parse().unwrap(),
    )
}

/// `CHURN` sets the number of replacements.
#[test]
fn replacing_a_rank_again_and_again_takes_no_more_descriptors_or_memory() {
    let count: usize = env::var("CHURN").map_or(90, |text| text.parse().unwrap());
    if in_rank() {
        let mut world = World::init().unwrap();
        let launcher: u32 = status_field(process::id(), "PPid").unwrap().parse().unwrap();
        let mut footprints = Vec::new();
        // Every round ends with the death of the last rank.
        for last in own_rank().max(2)..2 + count {
            grow_until(&mut world, |world| members(world) == [0, 1, last]);
            world.fence(Duration::from_secs(100)).unwrap();
            footprints.push([launcher, process::id()].map(footprint));
            // The samples of a long run would themselves take memory.
            if footprints.len() > 60 {
                footprints.remove(45);
            }
            // The last rank may have finished this and died.
            let _ = world.duplicate();
            if own_rank() == last {
                eprint!("an unfinished line");
                die();
            }
        }
        grow_until(&mut world, |world| members(world) == [0, 1, 2 + count]);
        if own_rank() == 0 {
            // Of 15 rounds, since a sample may catch something that is about to close.
            let median = |first: usize, who: usize| {
                let (mut descriptors, mut memory): (Vec<_>, Vec<_>) =
                    footprints[first..][..15].iter().map(|both| both[who]).unzip();
                descriptors.sort();
                memory.sort();
                (descriptors[7], memory[7])
            };
            for (who, name) in ["the launcher", "rank 0"].into_iter().enumerate() {
                let (early, late) = (median(30, who), median(45, who));
                println!("descriptors and kB of {name}: {early:?}, then {late:?}");
                // One descriptor or 10 kB for each replacement would be far beyond this.
                assert!(late.0 <= early.0 + 4 && late.1 <= early.1 + 300);
            }
            let status = status_when(launcher, |_| true);
            assert!(status["ranks"].as_array().unwrap().len() <= 20, "{status}");
            let children = fs::read_dir(format!("/proc/{launcher}/task")).unwrap();
            let children = children.map(|task| fs::read_to_string(task.unwrap().path().join("children")));
            assert!(children.flatten().map(|list| list.split_whitespace().count()).sum::<usize>() < 10);
        }
        return world.barrier().unwrap();
    }
    let sandbox = Sandbox::new();
    let mut job =
        sandbox.start(sandbox.run(&format!("-n 3 --respawn {count} --output-dir logs")).args(this_test()));
    // A long run may take more than one deadline.
    for respawn in (0..count).step_by(200) {
        let has_begun = || sandbox.path(&format!("logs/rank-{respawn}.log")).exists();
        eventually("a replacement", || {
            (has_begun() || job.child.try_wait().unwrap().is_some()).then_some(())
        });
    }
    let ended = job.wait();
    for line in ended.out.lines().filter(|line| line.starts_with("descriptors")) {
        println!("{line}");
    }
    ended.expect(0, &[&format!("it also lost {} earlier newcomers", count - 17)]);
}

#[test]
fn a_process_that_the_launcher_did_not_start_is_refused_and_the_job_goes_on() {
    if in_rank() {
        let mut world = match World::init() {
            Ok(world) => world,
            Err(error) => return eprintln!("{:?}: {error}", error.kind()),
        };
        if world.rank() == 0 {
            let settings =
                ["ADDR", "SECRET", "JOB"].map(|name| env::var(format!("RANKWISE_{name}")).unwrap());
            fs::write("settings", settings.join(" ") + "\n").unwrap();
        }
        if !world.is_newcomer() && world.barrier().is_ok() && world.rank() == 1 {
            die();
        }
        grow_until(&mut world, |_| fs::exists("done").unwrap());
        return assert_eq!(members(&world), [0, 2]);
    }
    let (sandbox, other) = (Sandbox::new(), Sandbox::new());
    let job = sandbox.start(sandbox.run("-n 2 --respawn 1").args(this_test()));
    eventually("the admission", || sandbox.read("err").contains("admitted rank 2").then_some(()));
    let settings = sandbox.read("settings");
    let [addr, secret, id] = Vec::from_iter(settings.split_whitespace())[..] else { panic!("{settings}") };
    for (rank, secret, id, reason) in [
        ("3", "wrong", id, "the secrets differ"),
        ("3", secret, id, "launcher has not started"),
        ("1", secret, id, "was declared lost"),
        ("2", secret, id, "two processes claim rank 2"),
        ("3", secret, "earlier", "an earlier attempt"),
    ] {
        let [binary, args @ ..] = this_test();
        let mut command = other.command(binary);
        for (name, value) in [("RANK", rank), ("SIZE", "2"), ("ADDR", addr), ("SECRET", secret), ("JOB", id)]
        {
            command.env(format!("RANKWISE_{name}"), value);
        }
        other.start(command.args(args)).wait().expect(0, &["Config: ", reason]);
    }
    sandbox.write("done", "");
    job.wait().expect(0, &[]);
}

#[test]
fn bad_limits_are_refused_and_useless_ones_warned_of() {
    let run = |options| Sandbox::new().script(options, "true").wait();
    run("-n 3 --max-ranks 2").expect(2, &["--max-ranks is 2"]);
    run("-n 2 --max-ranks 3").expect(0, &["--max-ranks has no effect"]);
    run("-n 2 --min-ranks 2 --respawn 1").expect(0, &["--respawn has no effect"]);
    run("--nnodes 2 --node-rank 2 --addr 127.0.0.1:1").expect(2, &["needs --max-ranks"]);
}

#[test]
fn a_newcomer_that_fails_answers_for_the_jobs_status() {
    if in_rank() {
        let mut world = World::init().unwrap();
        if !world.is_newcomer() && world.barrier().is_ok() && world.rank() == 1 {
            die();
        }
        grow_until(&mut world, |world| members(world) == [0, 2]);
        world.close().unwrap();
        process::exit(if own_rank() == 2 { 7 } else { 0 });
    }
    run_this_test("-n 2 --respawn 5").expect(7, &["rank 2 (", "status 7"]);
}

/// The launchers of one job under `--nnodes`, whose ranks share a directory.
struct Nodes {
    shared: Sandbox,
    sandboxes: [Sandbox; 25],
    started: std::cell::Cell<usize>,
    addr: (socket2::Socket, SocketAddr),
    options: &'static str,
}

impl Nodes {
    fn new(options: &'static str) -> Self {
        let (shared, sandboxes) = (Sandbox::new(), std::array::from_fn(|_| Sandbox::new()));
        Self { shared, sandboxes, started: 0.into(), addr: reserve_port([127, 0, 0, 1]), options }
    }

    fn start_with(&self, node: usize, more: &str, secret: &str) -> Running<'_> {
        let sandbox = &self.sandboxes[self.started.replace(self.started.get() + 1)];
        let mut command =
            sandbox.run(&format!("{} --node-rank {node} --addr {} {more}", self.options, self.addr.1));
        command
            .current_dir(self.shared.path(""))
            .env("RANKWISE_SECRET", secret)
            .env("RANKWISE_DEAD_AFTER", "5");
        sandbox.start(command.args(this_test()))
    }

    fn start(&self, node: usize) -> Running<'_> {
        self.start_with(node, "", "secret")
    }

    /// Waits until the ranks that run [`report_members`] are these.
    #[track_caller]
    fn await_members(&self, members: &[usize]) {
        let (began, expected) = (Instant::now(), format!("{members:?}"));
        eventually(&expected, || {
            assert!(began.elapsed().as_secs() < 100, "never {expected}: {}", self.sandboxes[0].read("err"));
            (self.shared.read("members") == expected).then_some(())
        });
    }
}

/// Grows and shrinks until the file `done` appears.
fn report_members() {
    note_pid();
    let mut world = World::init().unwrap();
    let mut reported = Vec::new();
    grow_until(&mut world, |world| {
        let mut members = members(world);
        members.sort();
        if world.rank() == 0 && members != reported {
            fs::write("members", format!("{members:?}")).unwrap();
            reported = members;
        }
        fs::exists("done").unwrap()
    });
    world.close().unwrap();
}

#[test]
fn a_killed_node_joins_again_with_the_same_command() {
    if in_rank() {
        return report_members();
    }
    let nodes = Nodes::new("--nnodes 3 --ppn 1 --min-ranks 2");
    let [root, second, mut third] = [0, 1, 2].map(|node| nodes.start(node));
    nodes.await_members(&[0, 1, 2]);
    nodes.start(2).wait().expect(2, &["node 2 has joined already"]);
    // The old agent may seem alive for a moment, or, if it is silent, until its heartbeats are missed.
    for (fate, rank) in [(SIGKILL, 3), (SIGSTOP, 4)] {
        third.signal(fate);
        let _old = std::mem::replace(&mut third, nodes.start(2));
        nodes.await_members(&[0, 1, rank]);
    }
    third.signal(SIGTERM);
    third.wait().expect(128 + SIGTERM, &["has left the job after SIGTERM"]);
    let third = nodes.start(2);
    nodes.await_members(&[0, 1, 5]);
    nodes.shared.write("done", "");
    for node in [root, second, third] {
        node.wait().expect(0, &["without rank 2", "without rank 3", "without rank 4"]);
    }
}

#[test]
fn nodes_that_have_come_and_gone_keep_no_descriptor_of_the_launcher() {
    if in_rank() {
        return report_members();
    }
    let nodes = Nodes::new("--nnodes 1 --ppn 1 --max-ranks 2");
    let root = nodes.start(0);
    nodes.await_members(&[0]);
    let before = footprint(root.child.id()).0;
    for rank in 1..25 {
        let _killed = nodes.start(1);
        nodes.await_members(&[0, rank]);
    }
    eventually("the descriptors to close", || (footprint(root.child.id()).0 <= before).then_some(()));
    nodes.await_members(&[0]);
    nodes.shared.write("done", "");
    root.wait().expect(0, &["without rank 24", "it also lost 8 earlier newcomers"]);
}

#[test]
fn new_nodes_join_up_to_max_ranks_and_the_rest_are_told_why_not() {
    if in_rank() {
        return report_members();
    }
    let nodes = Nodes::new("--nnodes 1 --max-ranks 5");
    let start = |node| nodes.start_with(node, "--ppn 2", "secret");
    let root = start(0);
    nodes.await_members(&[0, 1]);
    nodes.start_with(1, "--ppn 2", "wrong").wait().expect(2, &["the secrets differ"]);
    nodes.start_with(1, "--ppn 3", "secret").wait().expect(2, &["node 1 expects"]);
    nodes.start_with(1, "--ppn 2 ./absent", "secret").wait().expect(127, &["absent"]);
    // Every further node may run the very same command. The last has room for one rank.
    let others = [start(1), start(1)];
    nodes.await_members(&[0, 1, 4, 5, 6]);
    start(7).wait().expect(2, &["the job is full", "--max-ranks is 5"]);
    nodes.shared.write("done", "");
    for node in others.into_iter().chain([root]) {
        node.wait().expect(0, &[]);
    }
}

#[test]
fn a_job_restarts_with_the_nodes_that_are_present() {
    if in_rank() {
        let mut world = World::init().unwrap();
        world.barrier().unwrap();
        let attempt = rankwise::launch::attempt();
        if world.rank() == 0 {
            fs::write("members", format!("{:?}", members(&world))).unwrap();
        }
        await_file(&format!("end{attempt}"));
        process::exit(i32::from(attempt < 2));
    }
    let nodes = Nodes::new("--nnodes 3 --ppn 1 --min-ranks 2 --max-ranks 4 --max-restarts 2");
    let [root, second, third] = [0, 1, 2].map(|node| nodes.start(node));
    nodes.await_members(&[0, 1, 2]);
    drop(second);
    nodes.shared.write("end0", "");
    nodes.await_members(&[0, 2]);
    // A node of another number takes the missing one's place at the next restart.
    let fourth = nodes.start(9);
    eventually("the node", || nodes.sandboxes[0].read("err").contains("node 9 has joined").then_some(()));
    nodes.shared.write("end1", "");
    nodes.await_members(&[0, 1, 2]);
    nodes.shared.write("end2", "");
    root.wait().expect(0, &["starts without rank 1", "restart 2 of 2"]);
    for node in [third, fourth] {
        node.wait().expect(0, &["restart 2 of 2"]);
    }
}
