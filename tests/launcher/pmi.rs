//! The PMI-1 server, against a client that follows a script.

use std::{
    env,
    fs::File,
    io::{BufRead, BufReader, Write},
    os::fd::FromRawFd,
    process::exit,
};

use crate::{harness::*, hosts::over_ssh, store::said};

fn number(name: &str) -> usize {
    env::var(name).unwrap().parse().unwrap()
}

struct Client(BufReader<File>);

impl Client {
    fn init() -> Self {
        // SAFETY: the launcher opened this descriptor for us, and nothing else in this process uses it.
        let mut client = Self(BufReader::new(unsafe { File::from_raw_fd(number("PMI_FD") as i32) }));
        assert_eq!(
            client.ask("init pmi_version=1 pmi_subversion=2"),
            "response_to_init rc=0 pmi_version=1 pmi_subversion=1"
        );
        client
    }

    /// Writes in two pieces, since a socket may deliver a line so.
    fn ask(&mut self, request: &str) -> String {
        self.0.get_mut().write_all(b"cmd=").unwrap();
        self.0.get_mut().write_all(format!("{request}\n").as_bytes()).unwrap();
        let mut reply = String::new();
        self.0.read_line(&mut reply).unwrap();
        reply.strip_prefix("cmd=").unwrap().strip_suffix('\n').unwrap().into()
    }
}

#[test]
fn ranks_on_several_hosts_exchange_pairs_through_barriers() {
    if in_rank() {
        let (mut pmi, rank, size) = (Client::init(), number("PMI_RANK"), number("PMI_SIZE"));
        assert!(env::vars().all(|(name, _)| !name.starts_with("PMIX_") && name != "PMI_PORT"));
        assert_eq!(pmi.ask("get_maxes"), "maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max=1024");
        assert_eq!(pmi.ask("get_universe_size"), "universe_size rc=0 size=5");
        let space = pmi.ask("get_my_kvsname").strip_prefix("my_kvsname rc=0 ").unwrap().to_owned();
        assert_eq!(space, format!("kvsname={}", env::var("RANKWISE_JOB").unwrap()));
        assert!(pmi.ask(&format!("get {space} key=absent")).starts_with("get_result rc=1"));
        assert!(
            pmi.ask(&format!("put {space} key=long value={}", "x".repeat(1025)))
                .starts_with("put_result rc=1")
        );
        for round in 0..20 {
            let value = |rank| format!("a={rank}={round}={}", "x".repeat(1000));
            assert_eq!(
                pmi.ask(&format!("put {space} new=1 key=k{rank} value={}", value(rank))),
                "put_result rc=0"
            );
            assert_eq!(pmi.ask("barrier_in"), "barrier_out");
            for other in 0..size {
                assert_eq!(
                    pmi.ask(&format!("get {space} key=k{other}")),
                    format!("get_result rc=0 value={}", value(other))
                );
            }
            assert_eq!(pmi.ask("barrier_in"), "barrier_out");
        }
        println!(
            "> {rank} {} {}",
            pmi.ask("get_appnum"),
            pmi.ask(&format!("get {space} key=PMI_process_mapping"))
        );
        return assert_eq!(pmi.ask("finalize"), "finalize_ack");
    }
    let sandbox = Sandbox::new();
    let mut command = over_ssh(&sandbox, "--hosts a:2,localhost:2,b -n 1");
    command.args(this_test()).args([":", "-n", "4"]).args(this_test());
    command.envs([("PMIX_RANK", "7"), ("PMI_PORT", "outer"), ("PMI_RANK", "7")]);
    let line = |rank: usize| {
        format!("{rank} appnum rc=0 appnum={} get_result rc=0 value=(vector,(0,2,2),(2,1,1))", rank.min(1))
    };
    assert_eq!(said(&sandbox.start(&mut command).wait()), [0, 1, 2, 3, 4].map(line));
}

#[test]
fn a_rank_that_would_leave_the_others_waiting_ends_the_job() {
    if in_rank() {
        let deed = env::var("DEED").unwrap();
        if number("PMI_RANK") == 1 && deed == "no init" {
            exit(0);
        }
        let mut pmi = Client::init();
        match (number("PMI_RANK"), &*deed) {
            (0, _) => pmi.ask("barrier_in"),
            (_, "no finalize") => exit(0),
            (_, request) => pmi.ask(request),
        };
        panic!("there was a reply");
    }
    let (sandbox, long) = (Sandbox::new(), "x".repeat(5000));
    for (deed, status, words) in [
        ("abort exitcode=7", 7, "aborted the job with code 7"),
        ("abort exitcode=-1", 255, "aborted the job with code -1"),
        ("abort exitcode=256", 1, "aborted the job with code 256"),
        ("no finalize", 1, "exited without calling MPI_Finalize"),
        ("no init", 1, "wait for it in a PMI barrier"),
        ("publish_name service=\x1b", 1, "`cmd=publish_name service=\\u{1b}`, which rankwise does not serve"),
        (&long, 1, "a line of over 4096 bytes"),
    ] {
        let mut command = over_ssh(&sandbox, "--hosts localhost,a -x DEED");
        let ended = sandbox.start(command.args(this_test()).env("DEED", deed)).wait();
        ended.expect(status, &["rank 1 (a, pid", words]);
        assert!(!ended.err.contains("there was a reply"), "{ended:?}");
    }
}

#[test]
fn all_of_256_ranks_have_their_socket_below_a_soft_limit_of_1024() {
    let sandbox = Sandbox::new();
    let script = r#"ulimit -S -n 1024; exec "$0" run -n 256 sh -c 'test -S /dev/fd/$PMI_FD && echo $((PMI_FD < 1024))'"#;
    assert_eq!(
        sandbox.start(sandbox.command("sh").args(["-c", script, RANKWISE])).wait().lines(),
        ["1"; 256]
    );
}
