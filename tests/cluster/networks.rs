//! Networks as people really have them, and what crosses them.

use std::{
    fs,
    time::{Duration, Instant},
};

use rankwise::blocking::World;

use crate::{
    harness::*,
    rank::*,
    starting::{by_hand, node},
};

/// Runs a job on `a` and `b` in each of the three ways. None may take as long as a wait for a dead address.
#[track_caller]
fn every_start_works(cluster: &Cluster, addr: &str) {
    let check = |jobs: Vec<Running>| {
        let began = Instant::now();
        expect_greetings(&Vec::from_iter(jobs.into_iter().map(Running::wait)), "aabb");
        assert!(began.elapsed() < Duration::from_secs(14), "the job was delayed");
    };
    check(vec![cluster.start(cluster.run("a", "--hosts a:2,b:2").args(this_test()))]);
    check([("a", 0), ("b", 1)].map(|(host, at)| cluster.start(&mut node(cluster, host, at, addr))).into());
    let start = |(rank, host)| cluster.start(&mut by_hand(cluster, host, rank, 4, addr));
    let early = [(1, "a"), (2, "b"), (3, "b")].map(start);
    // Their first try is refused.
    std::thread::sleep(Duration::from_millis(300));
    check([start((0, "a"))].into_iter().chain(early).collect());
}

/// Gives `a` and `b` the bridge that Docker would.
pub fn add_docker_bridges(cluster: &Cluster) {
    for host in ["a", "b"] {
        cluster.sh(host, "ip link add name docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0");
    }
}

#[test]
#[ignore = "second tier: needs root and sshd"]
fn a_hosts_own_name_may_resolve_to_loopback() {
    ranks_run(greet);
    let cluster = Cluster::new(2);
    cluster.resolve("a", "127.0.1.1 a\n10.7.0.2 b");
    cluster.resolve("b", "127.0.1.1 b\n10.7.0.1 a");
    every_start_works(&cluster, "a:7000");
}

#[test]
#[ignore = "second tier: needs root and sshd"]
fn hosts_may_have_a_bridge_with_the_same_address() {
    ranks_run(greet);
    let cluster = Cluster::new(2);
    add_docker_bridges(&cluster);
    every_start_works(&cluster, "a:7000");
    // Ranks on `a` now reach the coordinator by an address that means another place to `b`.
    cluster.resolve("a", "172.17.0.1 a\n10.7.0.2 b");
    every_start_works(&cluster, "a:7000");
}

#[test]
#[ignore = "second tier: needs root and sshd"]
fn ipv6_alone_is_enough() {
    ranks_run(greet);
    let cluster = Cluster::new(2);
    for host in ["a", "b"] {
        cluster.sh(host, "ip -4 address flush dev eth0; ip -4 address flush dev lo");
        cluster.resolve(host, "fd07::1 a\nfd07::2 b");
    }
    every_start_works(&cluster, "[fd07::1]:7000");
    expect_greetings(&[cluster.start(cluster.run("a", "-n 2").args(this_test())).wait()], "aa");
}

#[test]
#[ignore = "second tier: needs root and sshd"]
fn ipv6_may_be_switched_off() {
    ranks_run(greet);
    let cluster = Cluster::new(2);
    for host in ["a", "b"] {
        cluster.sh(host, "echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6");
    }
    every_start_works(&cluster, "a:7000");
}

#[test]
#[ignore = "second tier: needs root, sshd and nftables"]
fn a_dead_address_and_a_dead_name_server_cost_no_time() {
    ranks_run(greet);
    let cluster = Cluster::new(3);
    cluster.filter("c", "drop");
    cluster.write("resolv.conf", "nameserver 10.7.0.3\noptions timeout:30\n");
    // The launcher offers this address to its agents too.
    cluster.sh("a", "ip address add 10.7.0.9/24 dev eth0");
    cluster.filter("a", "ip daddr 10.7.0.9 drop");
    cluster.resolve("a", "10.7.0.3 head\nfd07::1 head\n10.7.0.2 b");
    cluster.resolve("b", "10.7.0.3 head\nfd07::1 head");
    every_start_works(&cluster, "head:7000");
}

#[test]
#[ignore = "second tier: needs root and sshd"]
fn containers_with_one_name_use_tcp() {
    ranks_run(|| {
        let mut world = World::init()?;
        assert_eq!(world.local_size(), 1);
        sum(&mut world, 100_000)
    });
    let cluster = Cluster::new(2);
    cluster.sh("b", "hostname a");
    for (transport, status, said) in [("auto", 0, ""), ("shm", 3, "on another host")] {
        let ranks = [("a", 0), ("b", 1)].map(|(host, rank)| {
            cluster.start(by_hand(&cluster, host, rank, 2, "a:7000").env("RANKWISE_TRANSPORT", transport))
        });
        for rank in ranks {
            rank.wait().expect(status, &[said]);
        }
    }
}

#[test]
#[ignore = "second tier: needs root, sshd and nftables"]
fn a_firewall_need_admit_only_the_port_range() {
    ranks_run(greet);
    let cluster = Cluster::new(2);
    for host in ["a", "b"] {
        cluster.filter(host, "tcp flags & (syn | ack) == syn tcp dport != { 22, 5000-5003 } drop");
    }
    let run = |range| {
        cluster
            .start(cluster.run("a", &format!("--hosts a:2,b:2 --port-range {range}")).args(this_test()))
            .wait()
    };
    // The second finds the first one's connections lingering.
    (0..2).for_each(|_| expect_greetings(&[run("5000-5003")], "aabb"));
    run("5000-5002").expect(3, &["the port range 5000-5002 is too small"]);
    run("5000-5000").expect(1, &["host a", "port 5000 is already in use"]);
    cluster.assert_clean();
}

/// The bytes that this host has sent on an interface, headers and acknowledgements included.
fn sent_on(interface: &str) -> u64 {
    let table = fs::read_to_string("/proc/self/net/dev").unwrap();
    let row = table.lines().find_map(|line| line.trim().strip_prefix(interface)?.strip_prefix(':'));
    row.unwrap().split_whitespace().nth(8).unwrap().parse().unwrap()
}

#[test]
#[ignore = "second tier: needs root and sshd"]
fn the_chosen_interface_carries_the_job() {
    ranks_run(|| {
        let mut world = World::init()?;
        let before = ["eth0", "fast0"].map(sent_on);
        sum(&mut world, 1 << 18)?;
        world.barrier()?;
        assert!(sent_on("eth0") - before[0] < 1 << 16 && sent_on("fast0") - before[1] >= 1 << 20);
        world.close()
    });
    let cluster = Cluster::new(2);
    cluster.cable("fast0", ["a", "b"], "10.8.0");
    for interface in ["fast0", "10.8.0.0/16"] {
        let mut command = cluster.run("a", &format!("--hosts a,b --interface {interface}"));
        cluster.start(command.args(this_test())).wait().expect(0, &[]);
    }
    let ranks = [("a", 0), ("b", 1)].map(|(host, rank)| {
        cluster.start(by_hand(&cluster, host, rank, 2, "a:7000").env("RANKWISE_INTERFACE", "fast0"))
    });
    for rank in ranks {
        rank.wait().expect(0, &[]);
    }
}

#[test]
#[ignore = "second tier: needs root and sshd"]
fn an_allreduce_shares_memory_within_hosts_and_sends_under_twice_its_length_from_each() {
    const BYTES: usize = 4 << 20;
    ranks_run(|| {
        let mut world = World::init()?;
        let before = ["eth0", "lo"].map(sent_on);
        world.barrier()?;
        sum(&mut world, BYTES / 4)?;
        world.barrier()?;
        if world.local_rank() == 0 {
            println!("sent {} {}", sent_on("eth0") - before[0], sent_on("lo") - before[1]);
        }
        world.close()
    });
    let cluster = Cluster::new(4);
    let ended = cluster.start(cluster.run("a", "--hosts a,b,c,d --ppn 4").args(this_test())).wait();
    ended.expect(0, &[]);
    let counts = ended.out.lines().filter_map(|line| line.strip_prefix("sent ")?.split_once(' '));
    let share = |count: &str| count.parse::<f64>().unwrap() / BYTES as f64;
    let shares = Vec::from_iter(counts.map(|(outward, inward)| (share(outward), share(inward))));
    println!("sent to other hosts and over loopback, as multiples of the length: {shares:.3?}");
    assert_eq!(shares.len(), 4);
    assert!(shares.iter().all(|&(outward, inward)| (1.0..=2.0).contains(&outward) && inward < 0.05));
}

#[test]
#[ignore = "second tier: needs root and sshd"]
fn bbr_runs_on_the_links_between_hosts_and_never_on_those_within_one() {
    ranks_run(sum_until_error);
    let cluster = Cluster::new(2);
    let start = |(rank, host)| {
        cluster.start(by_hand(&cluster, host, rank, 3, "a:7000").env("RANKWISE_TRANSPORT", "tcp"))
    };
    let _ranks = [(0, "a"), (1, "b"), (2, "b")].map(start);
    cluster.await_ranks(3);
    let default = cluster.sh("b", "cat /proc/sys/net/ipv4/tcp_congestion_control");
    let within = if default.starts_with("bbr") { "reno\n" } else { &default };
    let algorithms = |host, sockets: &str| {
        let sockets = format!("ss -HtinO {sockets} and not sport = :22");
        cluster.sh(host, &format!("{sockets} | grep -owE 'reno|{}' | sort -u", default.trim()))
    };
    // A connection begins with its listener's.
    assert_eq!(algorithms("b", "-l sport != :7000"), within);
    assert_eq!(algorithms("b", "dst 10.7.0.2"), within);
    assert_eq!(algorithms("b", "dst 10.7.0.1"), default);
    assert_eq!(algorithms("a", "dst 10.7.0.2"), default);
}
