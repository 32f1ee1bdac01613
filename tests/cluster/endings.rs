//! Cut links, lost hosts and signals: every rank ends, and the cause is named.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use rankwise::{Op, blocking::World};
use rustix::process::Signal;

use crate::{harness::*, rank::*, starting::node};

const DEAD_AFTER: u64 = 4;

/// Starts the calling test's ranks from `a`, and waits until they are at work.
fn working<'a>(cluster: &'a Cluster, options: &str, ranks: usize) -> Running<'a> {
    let mut command = cluster.run("a", options);
    let job = cluster.start(command.args(this_test()).env("RANKWISE_DEAD_AFTER", DEAD_AFTER.to_string()));
    cluster.await_ranks(ranks);
    job
}

/// Waits for a job that has just been harmed, which must not take much longer than the heartbeat limit.
#[track_caller]
fn soon(job: Running) -> Ended {
    let began = Instant::now();
    let ended = job.wait();
    assert!(began.elapsed().as_secs() < 4 * DEAD_AFTER, "after {:?}: {ended:#?}", began.elapsed());
    ended
}

#[test]
#[ignore = "second tier: needs root, sshd and nftables"]
fn a_host_cut_off_in_mid_allreduce_is_named_and_ends_its_own_ranks() {
    ranks_run(sum_until_error);
    let cluster = Cluster::new(3);
    let job = working(&cluster, "--hosts a,b,c:2", 4);
    cluster.filter("c", "iifname eth0 drop");
    ["a", "b"]
        .into_iter()
        .for_each(|host| cluster.filter(host, "ip saddr 10.7.0.3 drop\nip6 saddr fd07::3 drop"));
    let ended = soon(job);
    ended.expect(1, &["host c was lost", "ranks 2 and 3"]);
    let blames_c = |line: &&str| line.starts_with("failed with RankLost") && line.contains(" (c, pid");
    assert_eq!(ended.err.lines().filter(blames_c).count(), 2, "{ended:#?}");
    // Only sshd's own session is still waiting for the network.
    eventually("c to empty", || {
        cluster.processes("c").iter().all(|(_, words)| words.starts_with("sshd")).then_some(())
    });
}

#[test]
#[ignore = "second tier: needs root, sshd and nftables"]
fn a_data_link_that_drops_everything_has_both_ends_named() {
    ranks_run(sum_until_error);
    let cluster = Cluster::new(3);
    let job = working(&cluster, "--hosts a,b,c", 3);
    cluster.filter("b", "ip saddr 10.7.0.3 drop\nip6 saddr fd07::3 drop");
    let ended = soon(job);
    ended.expect(3, &["the link between", "rank 1 (b", "rank 2 (c"]);
    assert_eq!(ended.err.matches("failed with RankLost [1, 2]").count(), 3, "{ended:#?}");
    cluster.assert_clean();
}

#[test]
#[ignore = "second tier: needs root, sshd and nftables"]
fn idle_links_carry_keepalives() {
    ranks_run(|| {
        let mut world = World::init()?;
        sum(&mut world, 3)?;
        announce(&world);
        eventually("the test", || std::fs::exists("go").unwrap().then_some(()));
        sum(&mut world, 3)
    });
    let cluster = Cluster::new(3);
    let job = working(&cluster, "--hosts b,c", 2);
    cluster.filter(
        "b",
        "ip saddr 10.7.0.3 meta l4proto tcp counter\nip6 saddr fd07::3 meta l4proto tcp counter",
    );
    eventually("packets on the idle link", || {
        sleep(Duration::from_millis(500));
        let rules = cluster.sh("b", "nft list ruleset");
        let counts = rules.split("packets ").skip(1).map(|rest| rest.split(' ').next().unwrap());
        (counts.map(|count| count.parse::<u32>().unwrap()).sum::<u32>() >= 3).then_some(())
    });
    cluster.write("go", "");
    job.wait().expect(0, &[]);
}

#[test]
#[ignore = "second tier: needs root and sshd"]
fn a_killed_agent_has_its_host_named_and_leaves_nothing() {
    ranks_run(sum_until_error);
    let cluster = Cluster::new(3);
    let job = working(&cluster, "--hosts a,b:2,c", 4);
    let agents = cluster.processes("b").into_iter().filter(|(_, words)| words.contains("rankwise agent"));
    // Its guard is a copy of it, under another name.
    let is_agent = |pid: &u32| std::fs::read_to_string(format!("/proc/{pid}/comm")).unwrap() == "rankwise\n";
    signal(agents.map(|(pid, _)| pid).find(is_agent).unwrap(), Signal::KILL);
    soon(job).expect(1, &["host b was lost", "ranks 1 and 2"]);
    cluster.assert_clean();
}

#[test]
#[ignore = "second tier: needs root and sshd"]
fn a_killed_launcher_leaves_nothing_whether_ranks_work_or_sleep() {
    ranks_run(sum_until_error);
    let cluster = Cluster::new(3);
    working(&cluster, "--hosts a,b,c", 3).signal(Signal::KILL);
    cluster.assert_clean();

    cluster.sh("a", "rm up?");
    let script = "trap '' TERM HUP; setsid sleep 300 & : > up$RANKWISE_RANK; sleep 300";
    let job = cluster.start(cluster.run("a", "--hosts a,b,c sh -c").arg(script));
    cluster.await_ranks(3);
    job.signal(Signal::KILL);
    cluster.assert_clean();
}

#[test]
#[ignore = "second tier: needs root and sshd"]
fn a_killed_node_ends_the_other_whichever_it_is() {
    ranks_run(sum_until_error);
    for (victim, said) in [(0, "the launcher"), (1, "host b was lost")] {
        let cluster = Cluster::new(2);
        let start = |(host, number)| cluster.start(&mut node(&cluster, host, number, "a:7000"));
        let mut nodes = Vec::from([("a", 0), ("b", 1)].map(start));
        cluster.await_ranks(4);
        nodes.remove(victim).signal(Signal::KILL);
        soon(nodes.remove(0)).expect(1, &[said]);
        cluster.assert_clean();
    }
}

#[test]
#[ignore = "second tier: needs root and sshd"]
fn ctrl_c_ends_remote_ranks_that_ignore_it_and_their_children() {
    let cluster = Cluster::new(3);
    let script =
        "test $RANKWISE_RANK = 0 && trap '' INT TERM; sh -c 'sleep 300; :' & : > up$RANKWISE_RANK; wait";
    let job = cluster.start(cluster.run("a", "--hosts b,c --grace 0.5 sh -c").arg(script));
    cluster.await_ranks(2);
    job.signal(Signal::INT);
    soon(job).expect(130, &["SIGINT"]);
    cluster.assert_clean();
}

#[test]
#[ignore = "second tier: needs root and sshd"]
fn remote_ranks_get_a_schedulers_warnings_and_can_still_reduce() {
    use tokio::signal::unix::{SignalKind, signal};
    ranks_run(|| {
        let mut world = World::init()?;
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let mut signals =
                [SignalKind::user_defined1(), SignalKind::terminate()].map(|kind| signal(kind).unwrap());
            announce(&world);
            for signal in &mut signals {
                signal.recv().await;
            }
        });
        println!("saved {}", world.allreduce_one(world.rank() + 1, Op::Sum)?);
        world.close()
    });
    let cluster = Cluster::new(3);
    let job = working(&cluster, "--hosts b,c --grace 300", 2);
    job.signal(Signal::USR1);
    job.signal(Signal::TERM);
    let ended = job.wait();
    ended.expect(0, &[]);
    assert_eq!(ended.out.matches("saved 3\n").count(), 2);
}

#[test]
#[ignore = "second tier: needs root and sshd"]
fn remote_output_is_whole_and_a_reader_may_leave() {
    let cluster = Cluster::new(3);
    cluster.write("talk", r#"seq 10000 | while read -r n; do printf "$RANKWISE_RANK "; echo "$n"; done"#);
    let out = cluster.sh("a", &format!("'{RANKWISE}' run --hosts b:2,c:2 sh talk | {{ sleep 1; cat; }}"));
    for rank in 0..4 {
        let own = out.lines().filter_map(|line| line.strip_prefix(&format!("{rank} ")));
        assert!(own.eq((1..=10_000).map(|number| number.to_string())), "rank {rank}");
    }
    assert_eq!(cluster.sh("a", &format!("{{ '{RANKWISE}' run --hosts b,c yes | head -1; }} 2>&1")), "y\n");
    cluster.assert_clean();
}
