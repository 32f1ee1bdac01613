//! Where to dial is not what to bind, and not every address of a host leads to it from everywhere.

use std::process::Command;

use crate::{
    harness::*,
    rank::*,
    starting::{by_hand, node},
};

fn run_all(cluster: &Cluster, commands: impl IntoIterator<Item = Command>) -> Vec<Ended> {
    let started = Vec::from_iter(commands.into_iter().map(|mut command| cluster.start(&mut command)));
    started.into_iter().map(Running::wait).collect()
}

/// Runs two ranks on each of `a` and `b`, which have these names for the meeting address: by hand, with PyTorch's
/// variables, and with `--nnodes`.
#[track_caller]
fn they_meet(cluster: &Cluster, names: [&str; 2]) {
    let hosts = ["a", "b"];
    let addr = |host: usize| format!("[{}]:7000", names[host]);
    let ranks = (0..4).map(|rank| by_hand(cluster, hosts[rank / 2], rank, 4, &addr(rank / 2)));
    expect_greetings(&run_all(cluster, ranks), "aabb");

    let ranks = (0..4).map(|rank| {
        let mut command = cluster.command(hosts[rank / 2], "env");
        command.args(["WORLD_SIZE=4", "MASTER_PORT=7000", "RANKWISE_SECRET=secret"]).args(this_test());
        command.env("RANK", rank.to_string()).env("MASTER_ADDR", names[rank / 2]);
        command
    });
    expect_greetings(&run_all(cluster, ranks), "aabb");

    expect_greetings(&run_all(cluster, (0..2).map(|at| node(cluster, hosts[at], at, &addr(at)))), "aabb");
}

#[test]
#[ignore = "second tier: needs root and sshd"]
fn rank_0_may_know_its_host_by_another_address_than_the_others() {
    ranks_run(greet);
    let cluster = Cluster::new(2);
    for own in ["localhost", "127.0.0.1", "fd07::1", "0.0.0.0"] {
        they_meet(&cluster, [own, "a"]);
    }
}

#[test]
#[ignore = "second tier: needs root and sshd"]
fn with_no_secret_or_with_the_loopback_interface_a_job_listens_on_loopback_only() {
    ranks_run(sum_until_error);
    for (name, value) in [("RANKWISE_SECRET", ""), ("RANKWISE_INTERFACE", "lo")] {
        let cluster = Cluster::new(1);
        let start = |rank| cluster.start(by_hand(&cluster, "a", rank, 2, "localhost:7000").env(name, value));
        let _ranks = [0, 1].map(start);
        cluster.await_ranks(2);
        let listening = cluster.sh("a", "ss -Hltn 'not sport = :22' | awk '{ print $4 }' | cut -d: -f1");
        assert_eq!(listening, "127.0.0.1\n".repeat(3));
    }
}

#[test]
#[ignore = "second tier: needs root, sshd and nftables"]
fn the_meeting_address_may_be_one_that_no_interface_has() {
    ranks_run(greet);
    let cluster = Cluster::new(2);
    let translate = |matching: &str| {
        let chain =
            format!("type nat hook output priority -100; ip daddr 10.9.0.1 {matching} dnat to 10.7.0.1;");
        cluster.sh("b", &format!("nft flush ruleset; nft 'table ip nat {{ chain out {{ {chain} }}; }}'"));
    };
    // Neither address works from `a` itself. A service forwards one port.
    cluster.sh("b", "ip route add 10.9.0.1 dev eth0");
    translate("tcp dport 7000");
    they_meet(&cluster, ["10.9.0.1"; 2]);
    // A public address forwards all, and is the only way in.
    translate("");
    cluster.sh("b", "ip -6 address flush dev eth0");
    cluster.sh(
        "b",
        "nft 'table ip bar { chain out { type filter hook output priority -200; \
        ip daddr 10.7.0.1 tcp flags & (syn | ack) == syn drop; }; }'",
    );
    they_meet(&cluster, ["10.9.0.1"; 2]);
}

#[test]
#[ignore = "second tier: needs root and sshd"]
fn a_link_local_address_works_with_each_hosts_own_interface() {
    ranks_run(greet);
    let cluster = Cluster::new(2);
    for (host, number) in [("a", 1), ("b", 2)] {
        cluster
            .sh(host, &format!("ip address flush dev eth0; ip address add fe80::{number}/64 dev eth0 nodad"));
    }
    cluster.sh(
        "b",
        "ip link set eth0 down; ip link set eth0 name wire up; ip address replace fe80::2/64 dev wire nodad",
    );
    they_meet(&cluster, ["fe80::1%eth0", "fe80::1%wire"]);
    for (addr, said) in [("[fe80::1]:7000", "[fe80::1%eth0]"), ("[fe80::1%eth0]:7000", "does not have")] {
        cluster.start(&mut by_hand(&cluster, "b", 1, 2, addr)).wait().expect(3, &[said]);
    }
}

/// One rank on each of three hosts, which know `a` by its end of their cable to it.
fn by_cable(cluster: &Cluster) -> impl Iterator<Item = Command> {
    let ranks =
        [("a", "10.1.0.1:7000"), ("b", "10.1.0.1:7000"), ("c", "10.2.0.1:7000")].into_iter().enumerate();
    ranks.map(|(rank, (host, addr))| {
        let mut command = by_hand(cluster, host, rank, 3, addr);
        command.env("RANKWISE_PORT_RANGE", "5000-5000").env("RANKWISE_DEAD_AFTER", "10");
        command
    })
}

#[test]
#[ignore = "second tier: needs root and sshd"]
fn each_pair_of_hosts_may_have_a_cable_of_its_own() {
    ranks_run(greet);
    let cluster = Cluster::new(3);
    for (name, hosts, network) in
        [("ab", ["a", "b"], "10.1.0"), ("ac", ["a", "c"], "10.2.0"), ("bc", ["b", "c"], "10.3.0")]
    {
        cluster.cable(name, hosts, network);
    }
    // The shared network is now listed last.
    for (host, number) in [("a", 1), ("b", 2), ("c", 3)] {
        cluster.sh(
            host,
            &format!(
                "ip address flush dev eth0; ip link add link eth0 name lan up type macvlan; \
            ip address add 10.7.0.{number}/24 dev lan"
            ),
        );
    }
    for _ in 0..3 {
        expect_greetings(&[cluster.start(cluster.run("a", "--hosts a,b,c").args(this_test())).wait()], "abc");
    }
    expect_greetings(&run_all(&cluster, by_cable(&cluster)), "abc");

    // With the cables alone, and with a default route that loses all that is sent to it.
    for host in ["a", "b", "c"] {
        cluster.sh(host, "ip address flush dev lan; ip link set lan arp off; ip route add default dev lan");
    }
    expect_greetings(&run_all(&cluster, by_cable(&cluster)), "abc");
}

#[test]
#[ignore = "second tier: needs root and sshd"]
fn an_offered_address_may_lead_to_another_rank() {
    ranks_run(greet);
    let cluster = Cluster::new(3);
    // Each of `b` and `c` finds its own rank, on the same port, at the address that the other offers first.
    cluster.cable("ab", ["a", "b"], "10.1.0");
    cluster.cable("ac", ["a", "c"], "10.2.0");
    cluster.sh("b", "ip address add 10.2.0.2/32 dev lo");
    cluster.sh("c", "ip address add 10.1.0.2/32 dev lo");
    expect_greetings(&run_all(&cluster, by_cable(&cluster)), "abc");
}

#[test]
#[ignore = "second tier: needs root and sshd"]
fn hosts_with_no_route_between_them_are_told_of_the_interface_option() {
    ranks_run(greet);
    let cluster = Cluster::new(3);
    cluster.cable("ab", ["a", "b"], "10.1.0");
    cluster.cable("ac", ["a", "c"], "10.2.0");
    for host in ["b", "c"] {
        cluster.sh(host, "ip address flush dev eth0");
    }
    for ended in &run_all(&cluster, by_cable(&cluster))[1..] {
        ended.expect(3, &["Network is unreachable", "--interface"]);
    }
    let mut lost = by_hand(&cluster, "b", 1, 2, "10.2.0.1:7000");
    cluster
        .start(lost.env("RANKWISE_TIMEOUT", "1"))
        .wait()
        .expect(3, &["Network is unreachable", "--interface"]);
}
