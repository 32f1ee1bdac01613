//! Connections that are not the job's own. They go only to ports that the test's own job has opened.

use std::{
    fs,
    io::{ErrorKind::ConnectionReset, Read, Write},
    net::{SocketAddr, TcpStream},
};

use rankwise::ErrorKind::Config;

use crate::harness::{DEADLINE, Job, Me, PROMPT, Relay, Setup, World, each, os, part, until};

const SECRET: &str = "correct horse battery staple";

/// Sends `bytes`, and returns all that comes back before the connection is dropped.
fn send_raw(addr: SocketAddr, bytes: &[u8]) -> Vec<u8> {
    let mut stream = TcpStream::connect(addr).unwrap();
    let _ = stream.write_all(bytes);
    answer(stream)
}

fn answer(mut stream: TcpStream) -> Vec<u8> {
    stream.set_read_timeout(Some(DEADLINE)).unwrap();
    let mut answer = Vec::new();
    if let Err(error) = stream.read_to_end(&mut answer) {
        assert_eq!(error.kind(), ConnectionReset);
    }
    answer
}

/// Returns the connections that are still open.
fn connect_as_strangers(addr: SocketAddr) -> Vec<TcpStream> {
    assert_eq!(send_raw(addr, b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"), b"");
    let noise = Vec::from_iter((1..20_000u32).map(|at| (at.wrapping_mul(0x9e37_79b9) >> 13) as u8));
    assert_eq!(send_raw(addr, &noise), b"");
    drop(TcpStream::connect(addr).unwrap());
    let mut open = Vec::from_iter((0..201).map(|_| TcpStream::connect(addr).unwrap()));
    open[200].write_all(b"ran").unwrap();
    // The oldest is dropped long before its deadline.
    let began = os::now();
    assert_eq!(answer(open.remove(0)), b"");
    assert!(os::now() - began < PROMPT);
    open
}

/// The coordinator and the listeners of `ranks`.
fn ports(job: &mut Job, launched: bool, ranks: &[usize]) -> Vec<SocketAddr> {
    let mut pids = Vec::from_iter(ranks.iter().map(|&rank| job.pid(rank)));
    pids.extend(job.roots().first().filter(|_| launched));
    let find = || Vec::from_iter(pids.iter().flat_map(|&pid| os::listeners(pid)));
    until("the job listens", || find().len() > ranks.len());
    find()
}

/// Links other than those of the signature exchange are dialled only after the gate.
fn work_at_the_gate(mut world: World, me: &Me) -> rankwise::Result<()> {
    world.barrier()?;
    me.wait_for("work");
    world.sum(100_000)?;
    world.close()
}

#[test]
fn strangers_are_dropped_and_neither_delay_nor_harm_the_job() {
    let part = part(|me| {
        if me.rank == 4 {
            me.wait_for("join");
        }
        work_at_the_gate(me.init()?, me)
    });
    // The connections of all setups at once would need more descriptors than a usual limit allows.
    for (setup, rank) in Setup::pairs().zip([1, 2, 3, 1]) {
        let mut job = part.job(setup, 5).start();
        let targets = ports(&mut job, setup.launched, &[0, rank]);
        for (gate, done) in [("join", "joined"), ("work", "end")] {
            let _connections = Vec::from_iter(targets.iter().map(|&addr| connect_as_strangers(addr)));
            let opened = os::now();
            job.open(gate);
            assert!(job.all_heard(done) - opened < PROMPT);
        }
        job.succeeds();
    }
}

#[test]
#[ignore = "second tier: needs over ten seconds"]
fn lone_silent_connection_is_dropped_at_the_deadline() {
    let part = part(|me| work_at_the_gate(me.init()?, me));
    let mut job = part.job(Setup::BY_HAND, 2).start();
    each(ports(&mut job, false, &[0, 1]), |addr| assert_eq!(send_raw(addr, b"ran"), b""));
    job.open("work");
    job.succeeds();
}

#[test]
fn rank_of_another_job_is_refused_during_start_up_and_later() {
    let part = part(|me| work_at_the_gate(me.init()?, me));
    each(Setup::by_hand(), |setup| {
        let mut job = part.job(setup, 2).env("RANKWISE_SECRET", SECRET).empty();
        let intrude = |job: &mut Job, name, secret| {
            job.add(name, &[("RANKWISE_RANK", "1"), ("RANKWISE_SECRET", secret)]);
            job.failure(name).is(Config, &[], &["the secrets differ", "RANKWISE_SECRET"]);
        };
        job.add(0, &[]);
        intrude(&mut job, 10, "another job's");
        intrude(&mut job, 11, "");
        job.add(1, &[]);
        job.all_heard("joined");
        intrude(&mut job, 12, "another job's");
        job.open("work");
        job.succeeds();
    });
}

#[test]
fn secret_is_not_on_the_wire_and_a_recorded_handshake_is_refused() {
    let part = part(|me| work_at_the_gate(me.init()?, me));
    let mut job = part.job(Setup::BY_HAND, 2).env("RANKWISE_SECRET", SECRET).empty();
    let relay = Relay::to(job.plan.addr);
    job.add(0, &[]);
    job.add(1, &[("RANKWISE_ADDR", &relay.addr)]);
    job.all_heard("joined");
    let [sent, received] = relay.recordings();
    for recording in [&sent, &received] {
        assert!(recording.starts_with(b"rankwise") && !String::from_utf8_lossy(recording).contains(SECRET));
    }
    // A greeting and a socket id, then the byte that refuses.
    for addr in ports(&mut job, false, &[0, 1]) {
        assert_eq!(send_raw(addr, &sent[..28 + 25 + 32 + 48])[28 + 16..], [0]);
    }
    job.open("work");
    job.succeeds();
}

#[test]
fn launchers_secret_is_on_no_command_line_and_in_no_output() {
    let part = part(|me| {
        me.say("secret", std::env::var("RANKWISE_SECRET").unwrap().chars().rev().collect::<String>());
        me.say("config", format_args!("{:?}", rankwise::Config::new()));
        let world = me.init()?;
        me.wait_for("go");
        world.abort("to make the launcher talk");
        world.close()
    });
    let mut job = part.job(Setup { launched: true, ..Setup::BY_HAND }, 2).start();
    job.all_heard("joined");
    let secret = String::from_iter(job.heard(0, "secret").text.chars().rev());
    assert!(secret.len() >= 32);
    for pid in [job.roots()[0], job.pid(0), job.pid(1)] {
        assert!(!fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap().contains(&secret));
    }
    job.open("go");
    job.launcher_says("aborted");
    assert!(!job.printed().contains(&secret));
}

#[test]
fn job_beyond_loopback_refuses_to_start_without_a_secret() {
    let part = part(|me| {
        // Should the guard ever fail, no packet may leave and no port open.
        os::deny(&[libc::SYS_socket]);
        me.init().map(drop)
    });
    each([0, 1], |rank| {
        let mut job = part.job(Setup::BY_HAND, 2).env("RANKWISE_TIMEOUT", 1).empty();
        job.add(rank, &[("RANKWISE_ADDR", "0.0.0.0:10000")]);
        job.failure(rank).is(Config, &[], &["beyond loopback needs a secret"]);
    });
}

#[test]
fn host_name_from_a_peer_is_escaped() {
    let part = part(|me| me.init()?.broadcast(&mut [0u8], me.rank));
    let mut job = part.job(Setup { tcp: true, ..Setup::BY_HAND }, 2).empty();
    job.add(0, &[]);
    job.add(1, &[("RANKWISE_HOST", "b\r\n\x1b[1A")]);
    job.fails(&[], rankwise::ErrorKind::Mismatch, &[0, 1], &["rank 1 (b\\r\\n\\u{1b}[1A, pid"]);
}
