//! Elastic jobs that lose a host, or a host's links: only its rank goes.

use std::{fs, time::Duration};

use rankwise::{Result, blocking::World};

use crate::{harness::*, rank::*};

/// Leaves its links idle until the test says "go", and then sums until a sum succeeds.
fn pause_and_go_on() -> Result<()> {
    let mut world = World::init()?;
    sum(&mut world, 100_000)?;
    announce(&world);
    eventually("the test", || fs::exists("go").unwrap().then_some(()));
    while let Err(error) = sum(&mut world, 100_000).and_then(|()| world.barrier()) {
        assert!(error.is_recoverable(), "{error}");
        world.shrink()?;
    }
    let members = Vec::from_iter((0..world.size()).map(|rank| world.job_rank(rank)));
    println!("went on with {members:?}");
    world.close()
}

/// Runs a rank on each of `b`, `c` and `d`, and has `cut` harm rank 0's host once the links have been idle.
fn run_without_rank_0(dead_after: u32, cut: impl Fn(&Cluster)) -> Ended {
    let cluster = Cluster::new(4);
    let mut command = cluster.run("a", "--hosts b,c,d --min-ranks 2");
    let job = cluster.start(command.args(this_test()).env("RANKWISE_DEAD_AFTER", dead_after.to_string()));
    cluster.await_ranks(3);
    // A link's silence counts from its last packet, so it fails this much before the heartbeats are missed.
    std::thread::sleep(Duration::from_millis(3300));
    cut(&cluster);
    cluster.write("go", "");
    let ended = job.wait();
    ended.expect(0, &["finished without rank 0"]);
    assert_eq!(ended.out.matches("went on with [1, 2]").count(), 2, "{ended:#?}");
    ended
}

#[test]
#[ignore = "second tier: needs root, sshd and nftables"]
fn only_the_rank_of_an_unplugged_host_goes() {
    ranks_run(pause_and_go_on);
    let ended = run_without_rank_0(20, |cluster| drop(cluster.sh("b", "ip link set eth0 down")));
    assert!(!ended.err.contains("both are alive"), "{ended:#?}");
}

#[test]
#[ignore = "second tier: needs root, sshd and nftables"]
fn rank_0_goes_when_it_reaches_the_launcher_but_no_other_rank() {
    ranks_run(pause_and_go_on);
    let rules = "ip saddr { 10.7.0.3, 10.7.0.4 } drop\nip6 saddr { fd07::3, fd07::4 } drop";
    run_without_rank_0(4, |cluster| cluster.filter("b", rules)).expect(0, &["is cut off from"]);
}
