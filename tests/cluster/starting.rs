//! Starting a job on several hosts: through ssh, with `--nnodes`, and by hand.

use std::{ffi::OsStr, fs, os::unix::ffi::OsStrExt, process::Command, thread::sleep, time::Duration};

use crate::{harness::*, rank::*};

/// One rank that no launcher starts.
pub fn by_hand(cluster: &Cluster, host: &str, rank: usize, size: usize, addr: &str) -> Command {
    let mut command = cluster.command(host, "env");
    command.env("RANKWISE_RANK", rank.to_string()).env("RANKWISE_SIZE", size.to_string());
    command.env("RANKWISE_ADDR", addr).env("RANKWISE_SECRET", "secret").args(this_test());
    command
}

/// One of two nodes, with two ranks.
pub fn node(cluster: &Cluster, host: &str, number: usize, addr: &str) -> Command {
    let mut command = cluster.run(host, &format!("--nnodes 2 --node-rank {number} --addr {addr} --ppn 2"));
    command.env("RANKWISE_SECRET", "secret").args(this_test());
    command
}

#[test]
#[ignore = "second tier: needs root and sshd"]
fn a_hostfile_places_ranks_with_or_without_the_launchers_host() {
    ranks_run(greet);
    let cluster = Cluster::new(3);
    for (file, hosts) in [("b slots=2\na:1\nroot@c slots=2\n", "bbacc"), ("[fd07::3]:2\n10.7.0.2\n", "ccb")] {
        cluster.write("hostfile", file);
        expect_greetings(&[cluster.start(cluster.run("a", "-f hostfile").args(this_test())).wait()], hosts);
    }
    cluster.assert_clean();
}

#[test]
#[ignore = "second tier: needs root and sshd"]
fn every_name_of_this_host_needs_no_ssh_but_its_namesake_does() {
    let cluster = Cluster::new(2);
    cluster.resolve("a", "127.0.1.1 a.example.org a\n10.7.0.1 head\n10.7.0.2 a.other.org");
    let hosts = "--hosts A.example.org,a.example.org.,head,fd07:0::1,a.other.org sh -c";
    let ended = cluster
        .start(cluster.run("a", hosts).arg("echo $RANKWISE_RANK $(hostname) ${SSH_CLIENT%% *}"))
        .wait();
    assert_eq!(ended.lines(), ["0 a", "1 a", "2 a", "3 a", "4 b 10.7.0.1"]);
}

#[test]
#[ignore = "second tier: needs root and sshd"]
fn many_hosts_start_through_one_busy_jump_host() {
    let cluster = Cluster::new(2);
    cluster.resolve("b", &String::from_iter((0..12).map(|number| format!("10.7.0.2 h{number}\n"))));
    cluster.sh("b", "sed 's/MaxStartups.*/MaxStartups 3/' sshd_config > jump_config");
    cluster.sh("b", "/usr/sbin/sshd -f $PWD/jump_config -p 2200 -E $PWD/jump.log");
    cluster.sh("b", "/usr/sbin/sshd -f $PWD/sshd_config -p 2201");
    cluster.write("hostfile", String::from_iter((0..12).map(|number| format!("h{number} port=2201\n"))));
    let mut command = cluster.run("a", "-f hostfile --ssh");
    let ended =
        cluster.start(command.args(["ssh -J 10.7.0.2:2200", "sh", "-c", "echo ${SSH_CLIENT##* }"])).wait();
    assert_eq!(ended.lines(), ["2201"; 12]);
    assert!(cluster.read("jump.log").contains("MaxStartups"));
}

#[test]
#[ignore = "second tier: needs root and sshd"]
fn beyond_32_hosts_agents_log_in_to_the_rest() {
    let cluster = Cluster::new(2);
    let names = Vec::from_iter((0..34).map(|number| format!("h{number}")));
    let table = String::from_iter(names.iter().map(|name| format!("10.7.0.2 {name}\n")));
    for host in ["a", "b"] {
        cluster.resolve(host, &table);
    }
    let mut command = cluster.run("a", &format!("--hosts {} sh -c", names.join(",")));
    let ended = cluster.start(command.arg("echo $SSH_CLIENT")).wait();
    ended.expect(0, &[]);
    assert_eq!(["10.7.0.1 ", "10.7.0.2 "].map(|client| ended.out.matches(client).count()), [32, 2]);
    cluster.assert_clean();
}

#[test]
#[ignore = "second tier: needs root and sshd"]
fn arguments_variables_and_input_cross_ssh_as_typed() {
    let cluster = Cluster::new(2);
    cluster.write("in", "input");
    let words = [&b"a  b"[..], b"'\"", b"$HOME; `id`", b"", b"*\\\n\xff"].map(OsStr::from_bytes);
    let mut command = cluster.run("a", "--hosts b -x A sh -c");
    command.args([r#"printf '%s|' "$(hostname)" "$(cat)" "$A" "$@" > got"#, "sh"]).args(words);
    command.env("A", "$(x) 'y").stdin(fs::File::open(cluster.path("in")).unwrap());
    cluster.start(&mut command).wait().expect(0, &[]);
    assert_eq!(fs::read(cluster.path("got")).unwrap(), b"b|input|$(x) 'y|a  b|'\"|$HOME; `id`||*\\\n\xff|");

    let ended = cluster.start(&mut cluster.run("a", "--hosts=b,-oProxyCommand=true true")).wait();
    ended.expect(2, &["-oProxyCommand"]);
}

#[test]
#[ignore = "second tier: needs root, sshd and nftables"]
fn a_host_that_cannot_start_is_named_with_the_cause_and_nothing_is_left() {
    let cluster = Cluster::new(3);
    let expect = |command: &str, status, said: &[&str]| {
        cluster.start(&mut cluster.run("a", command)).wait().expect(status, said);
        cluster.assert_clean();
    };
    let sleep = "--hosts a,b,c sleep 300";
    expect("--hosts a,b,nowhere sleep 300", 1, &["host nowhere", "Could not resolve"]);
    expect("--hosts a,b,stranger@c sleep 300", 1, &["host c", "Permission denied"]);

    cluster.sh("a", "mkdir bin; cp /bin/sleep bin");
    cluster.sh("c", "mount -t tmpfs tmpfs bin");
    expect("--hosts a,b,c bin/sleep 300", 127, &["host c", "bin/sleep"]);

    // To this binary, the launcher is of another version.
    cluster.write("other", format!("#!/bin/sh\nexec '{}' agent 0.0.0\n", cluster.path("real").display()));
    cluster.sh("c", &format!("chmod +x other; : > real; mount --bind '{RANKWISE}' real"));
    cluster.sh("c", &format!("mount --bind other '{RANKWISE}'"));
    expect(sleep, 1, &["host c", "this host has rankwise", "the launcher is 0.0.0"]);

    cluster.sh("c", &format!("mount --bind /dev/null '{RANKWISE}'"));
    expect(sleep, 1, &["host c has no rankwise"]);

    cluster.filter("c", "tcp dport 22 reject with tcp reset");
    expect(sleep, 1, &["host c", "Connection refused"]);
}

#[test]
#[ignore = "second tier: needs root and sshd"]
fn the_coordinator_and_its_name_may_come_ten_seconds_late() {
    ranks_run(greet);
    let cluster = Cluster::new(2);
    let rank = |host, rank, addr| cluster.start(&mut by_hand(&cluster, host, rank, 2, addr));
    let node = |host, number, addr| cluster.start(&mut node(&cluster, host, number, addr));

    let unnamed_ranks = [rank("a", 0, "head:7000"), rank("b", 1, "head:7000")];
    let unnamed_nodes = [node("a", 0, "head:7001"), node("b", 1, "head:7001")];
    let (early_rank, early_node) = (rank("b", 1, "a:7002"), node("b", 1, "a:7003"));
    sleep(Duration::from_secs(10));
    for host in ["a", "b"] {
        cluster.resolve(host, "10.7.0.1 a head");
    }

    expect_greetings(&[rank("a", 0, "a:7002"), early_rank].map(Running::wait), "ab");
    expect_greetings(&[node("a", 0, "a:7003"), early_node].map(Running::wait), "aabb");
    expect_greetings(&unnamed_ranks.map(Running::wait), "ab");
    expect_greetings(&unnamed_nodes.map(Running::wait), "aabb");
    cluster.assert_clean();
}
