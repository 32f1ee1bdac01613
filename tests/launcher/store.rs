//! What a rank can ask about its job, and the job's store.

use std::{
    collections::{BTreeMap, HashSet},
    fs,
    process::exit,
    thread::sleep,
    time::{Duration, Instant},
};

use rankwise::{Config, Error, ErrorKind, blocking::World, testing};

use crate::{harness::*, hosts::over_ssh};

pub const LONG: Duration = Duration::from_secs(50);

#[track_caller]
pub fn expect(error: Error, kind: ErrorKind, ranks: &[usize], words: &str) {
    assert!(error.kind() == kind && error.ranks() == ranks && error.to_string().contains(words), "{error:?}");
}

/// The lines that start with `> `, of a job that must have succeeded.
#[track_caller]
pub fn said(ended: &Ended) -> Vec<&str> {
    ended.lines().into_iter().filter_map(|line| line.strip_prefix("> ")).collect()
}

/// `size` copies of the calling test, with no launcher. Returns what each said.
fn by_hand(size: usize) -> Vec<String> {
    let (_reserved, addr) = reserve_port([127, 0, 0, 1]);
    let (sandboxes, [binary, args @ ..]) = (Vec::from_iter((0..size).map(|_| Sandbox::new())), this_test());
    let ranks = Vec::from_iter(sandboxes.iter().enumerate().map(|(rank, sandbox)| {
        let place = [
            ("RANKWISE_RANK", rank.to_string()),
            ("RANKWISE_SIZE", size.to_string()),
            ("RANKWISE_ADDR", addr.to_string()),
        ];
        sandbox.start(sandbox.command(&binary).args(&args).envs(place))
    }));
    ranks.into_iter().map(|rank| said(&rank.wait()).concat()).collect()
}

/// Uses every call of the store, and returns the job's id.
fn exchange(mut world: World) -> String {
    let (rank, size) = (world.rank(), world.size());
    let value = |rank: usize| Vec::from_iter((0..=70_000 * rank).map(|at| (at * 7 + rank) as u8));
    // Each waits for the one before, with no fence.
    if rank > 0 {
        assert!(world.get(rank - 1, "chain").unwrap() == value(rank - 1));
    }
    world.put("chain", &value(rank)).unwrap();
    world.put(&format!("naïve {rank}"), b"").unwrap();
    let pairs = |rank| BTreeMap::from([("chain".into(), value(rank)), (format!("naïve {rank}"), vec![])]);
    assert!(world.fence_and_collect(LONG).unwrap() == Vec::from_iter((0..size).map(pairs)));
    world.fence(LONG).unwrap();

    // A subgroup has its own numbers and fences, and the job's store.
    let mut group = world.split(rank % 2, size - rank).unwrap();
    let members = Vec::from_iter((0..group.size()).map(|rank| group.job_rank(rank)));
    assert!(group.get(0, "chain").unwrap() == value(members[0]));
    if rank % 2 == 0 {
        assert!(group.fence_and_collect(LONG).unwrap() == Vec::from_iter(members.into_iter().map(pairs)));
    }
    assert_eq!(group.job_id(), world.job_id());
    let id = world.job_id().to_owned();
    drop(group);
    world.close().unwrap();
    id
}

#[test]
fn the_store_works_whoever_hosts_the_coordinator() {
    if in_rank() {
        return println!("> {}", exchange(World::init().unwrap()));
    }
    let sandbox = Sandbox::new();
    let launched = sandbox.start(over_ssh(&sandbox, "--hosts a:2,localhost,b:2").args(this_test())).wait();
    let alone = || vec![exchange(World::init_with(Config::new()).unwrap())];
    let jobs = [
        said(&launched).into_iter().map(String::from).collect(),
        by_hand(3),
        testing::run(3, exchange),
        testing::run(1, exchange),
        alone(),
        alone(),
    ];
    assert_eq!(jobs.each_ref().map(Vec::len), [5, 3, 3, 1, 1, 1]);
    assert!(jobs.iter().all(|ids| ids.iter().all(|id| *id == ids[0])), "{jobs:?}");
    assert_eq!(HashSet::<_>::from_iter(jobs.iter().map(|ids| &ids[0])).len(), jobs.len(), "{jobs:?}");
}

#[test]
fn ranks_know_their_program_and_who_runs_where() {
    let describe = |world: World| {
        let hosts = Vec::from_iter((0..world.size()).map(|rank| world.host_of(rank))).join(",");
        assert_eq!(world.parent_job_id(), None);
        format!("{} {} {} {:?} {hosts}", world.rank(), world.program(), world.host(), world.local_peers())
    };
    if in_rank() {
        let world = World::init().unwrap();
        assert_eq!(world.job_id(), std::env::var("RANKWISE_JOB").unwrap());
        return println!("> {}", describe(world));
    }
    let sandbox = Sandbox::new();
    let mut command = over_ssh(&sandbox, "--hosts a:2,b -n 1");
    let ended = sandbox.start(command.args(this_test()).args([":", "-n", "2"]).args(this_test())).wait();
    assert_eq!(said(&ended), ["0 0 a [0, 1] a,a,b", "1 1 a [0, 1] a,a,b", "2 1 b [2] a,a,b"]);
    let name = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    assert_eq!(describe(World::init().unwrap()), format!("0 0 {0} [0] {0}", name.trim()));
}

/// With the launcher stopped, only the agent can answer.
#[test]
fn a_host_asks_once_and_a_collecting_fence_leaves_nothing_to_ask() {
    if in_rank() {
        let mut world = World::init().unwrap();
        world.put("early", &[world.rank() as u8]).unwrap();
        match world.rank() {
            1 => {
                world.fence_and_collect(LONG).unwrap();
            }
            _ => world.fence(LONG).unwrap(),
        }
        world.barrier().unwrap();
        match world.rank() {
            0 => world.put("late", b"fetched").unwrap(),
            1 => fs::write("asked", world.get(0, "late").unwrap()).unwrap(),
            _ => {
                await_file("stopped");
                fs::write("cached", [world.get(0, "late").unwrap(), world.get(0, "early").unwrap()].concat())
                    .unwrap();
            }
        }
        return world.close().unwrap();
    }
    let sandbox = Sandbox::new();
    let job =
        sandbox.start(over_ssh(&sandbox, "--hosts a,b:2").args(this_test()).env("RANKWISE_DEAD_AFTER", "0"));
    eventually("the first get", || (sandbox.read("asked") == "fetched").then_some(()));
    job.signal(libc::SIGSTOP);
    eventually("the launcher to stop", || is_stopped(job.child.id()).then_some(()));
    sandbox.write("stopped", "");
    eventually("the second get", || (sandbox.read("cached") == "fetched\0").then_some(()));
    job.signal(libc::SIGCONT);
    job.wait().expect(0, &[]);
}

#[test]
fn waits_end_when_the_rank_that_they_need_does() {
    if in_rank() {
        let mut world = World::init().unwrap();
        match world.rank() {
            0 => {}
            1 => return world.put("will", b"kept").unwrap(),
            2 => exit(0),
            _ => {
                world.get(0, "go").unwrap();
                return signal(std::process::id(), libc::SIGKILL);
            }
        }
        expect(world.get(1, "never").unwrap_err(), ErrorKind::RankLeft, &[1], "left, and never put `never`");
        expect(world.get(2, "never").unwrap_err(), ErrorKind::RankLeft, &[2], "rank 2 (b, pid");
        assert_eq!(world.get(1, "will").unwrap(), b"kept");
        expect(world.fence(LONG).unwrap_err(), ErrorKind::RankLeft, &[1], "never reached the fence");
        let lost = world.put("go", b"").and_then(|()| world.get(3, "never"));
        expect(lost.unwrap_err(), ErrorKind::RankLost, &[3], "SIGKILL");
        return fs::write("checked", "all").unwrap();
    }
    let sandbox = Sandbox::new();
    let ended = sandbox.start(over_ssh(&sandbox, "--hosts a:2,b:2").args(this_test())).wait();
    assert!(ended.status == 137 && sandbox.read("checked") == "all", "{ended:?}");
}

#[test]
fn the_store_goes_with_a_rank_0_that_hosts_it_and_does_not_close() {
    if in_rank() {
        let world = World::init().unwrap();
        if world.rank() == 1 {
            expect(world.get(0, "never").unwrap_err(), ErrorKind::RankLeft, &[0], "rank 0 (");
            let lost =
                eventually("the store to go", || world.put(&format!("{:?}", Instant::now()), b"").err());
            expect(lost, ErrorKind::RankLeft, &[0], "it must call close");
        }
        return println!("> done");
    }
    assert_eq!(by_hand(2), ["done"; 2]);
}

/// Rank 0 closes its world, goes on using a subgroup, and lets go of that with `end`.
fn close_while_a_subgroup_lives(end: fn(World)) {
    if !in_rank() {
        return assert_eq!(by_hand(2), ["done"; 2]);
    }
    let mut world = World::init().unwrap();
    let mut group = world.duplicate().unwrap();
    if world.rank() == 0 {
        world.put("kept", b"value").unwrap();
        world.close().unwrap();
        group.barrier().unwrap();
        end(group);
    } else {
        group.barrier().unwrap();
        // This returns only once rank 0 has let go of its last world.
        expect(world.get(0, "never").unwrap_err(), ErrorKind::RankLeft, &[0], "rank 0 (");
        assert_eq!(world.get(0, "kept").unwrap(), b"value");
        world.put("late", b"").unwrap();
    }
    println!("> done");
}

#[test]
fn a_rank_0_that_closes_and_then_drops_a_subgroup_serves_until_the_others_have_left() {
    close_while_a_subgroup_lives(drop);
}

#[test]
fn a_rank_0_that_closes_and_then_closes_a_subgroup_serves_until_the_others_have_left() {
    close_while_a_subgroup_lives(|group| group.close().unwrap());
}

#[test]
fn a_rank_0_that_hosts_the_store_and_vanishes_is_lost() {
    if in_rank() {
        let world = World::init().unwrap();
        if world.rank() == 0 {
            world.get(1, "connected").unwrap();
            exit(0);
        }
        let lost = world.put("connected", b"").and_then(|()| world.get(0, "never"));
        expect(lost.unwrap_err(), ErrorKind::RankLost, &[0], "hung up without a goodbye");
        return println!("> done");
    }
    assert_eq!(by_hand(2), ["", "done"]);
}

#[test]
fn a_get_gives_up_on_a_live_rank_and_hears_an_abort() {
    if in_rank() {
        let rank_0 = std::env::var("RANKWISE_RANK").unwrap() == "0";
        if rank_0 {
            await_file("joining");
        } else {
            fs::write("joining", "").unwrap();
        }
        let world =
            World::init_with(Config::new().timeout(if rank_0 { Duration::from_secs(3) } else { LONG }))
                .unwrap();
        if rank_0 {
            expect(world.get(1, "k").unwrap_err(), ErrorKind::Timeout, &[1], "has not put `k` after 3 s");
            world.abort("enough");
            return await_file("heard");
        }
        expect(world.get(0, "k").unwrap_err(), ErrorKind::Aborted, &[0], "enough");
        return fs::write("heard", "it").unwrap();
    }
    let sandbox = Sandbox::new();
    let ended = sandbox.start(sandbox.run("-n 2").args(this_test())).wait();
    assert_eq!((ended.status, &*sandbox.read("heard")), (0, "it"), "{ended:?}");
}

#[test]
fn a_fence_that_times_out_names_the_missing_and_can_be_tried_again() {
    testing::run(3, |mut world| {
        if world.rank() == 0 {
            let (began, limit) = (Instant::now(), Duration::from_millis(300));
            expect(
                world.fence(limit).unwrap_err(),
                ErrorKind::Timeout,
                &[1, 2],
                "have not reached the fence after 0.3 s",
            );
            assert!(began.elapsed() >= limit);
            world.put("again", b"").unwrap();
        }
        world.get(0, "again").unwrap();
        world.fence(Duration::MAX).unwrap();
        world.barrier().unwrap();
    });
}

#[test]
fn mistakes_are_refused_and_leave_the_world_whole() {
    let mistakes = |mut world: World| {
        let refused = |error, words| expect(error, ErrorKind::InvalidArgument, &[], words);
        let (key, value) = ("k".repeat(256), vec![7; 1 << 20]);
        world.put(&key, &value).unwrap();
        refused(world.put(&key, b"new").unwrap_err(), "only once");
        refused(world.put(&"k".repeat(257), b"").unwrap_err(), "257 bytes is over the limit of 256");
        refused(world.put("big", &vec![0; (1 << 20) + 1]).unwrap_err(), "over the limit of 1048576");
        refused(world.get(9, "k").unwrap_err(), "no rank 9");
        refused(world.get(world.rank(), "a\nb").unwrap_err(), "`a\\nb`, and would wait for itself");
        refused(world.get_from_parent(0, "k").unwrap_err(), "no parent");
        assert!(world.get(0, &key).unwrap() == value);
        world.barrier().unwrap();
    };
    mistakes(World::init().unwrap());
    testing::run(2, mistakes);
}

#[test]
fn an_async_get_can_be_dropped_and_sent_to_a_task() {
    testing::run(2, |world| {
        let mut world = rankwise::World::from(world);
        let work = async move {
            let other = 1 - world.rank();
            assert!(tokio::time::timeout(Duration::from_millis(20), world.get(other, "k")).await.is_err());
            world.fence(LONG).await.unwrap();
            sleep(Duration::from_millis(20 * other as u64));
            let mine = [world.rank() as u8];
            let (got, put) = tokio::join!(world.get(other, "k"), world.put("k", &mine));
            assert_eq!((got.unwrap(), put.unwrap()), (vec![other as u8], ()));
        };
        let runtime = tokio::runtime::Runtime::new().unwrap();
        runtime.block_on(runtime.spawn(work)).unwrap();
    });
}

#[test]
fn the_store_lasts_through_a_shrink() {
    if in_rank() {
        let mut world = World::init().unwrap();
        let (id, rank) = (world.job_id().to_owned(), world.rank() as u8);
        world.put("old", &[rank]).unwrap();
        // The others may hear of the death before this fence has returned.
        let fenced = world.fence(LONG);
        if rank == 0 {
            signal(std::process::id(), libc::SIGKILL);
        }
        expect(fenced.and_then(|()| world.fence(LONG)).unwrap_err(), ErrorKind::RankLost, &[0], "SIGKILL");
        world.shrink().unwrap();
        world.put("new", &[10 + rank]).unwrap();
        assert_eq!(world.job_id(), id);
        return println!("> {:?}", world.fence_and_collect(LONG).unwrap());
    }
    let sandbox = Sandbox::new();
    let ended = sandbox.start(sandbox.run("-n 3 --min-ranks 2").args(this_test())).wait();
    assert_eq!(said(&ended), [r#"[{"new": [11], "old": [1]}, {"new": [12], "old": [2]}]"#; 2]);
}
