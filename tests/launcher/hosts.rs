//! Agents: started by a stand-in for ssh, or by hand.

use std::{ffi::OsStr, fs, net::SocketAddr, os::unix::ffi::OsStrExt, path::Path, process::Command};

use libc::{SIGCONT, SIGINT, SIGKILL, SIGSTOP, SIGTERM};

use crate::harness::*;

/// Like ssh, this joins its words for a shell, in another directory and a bare environment.
const SSH: &str = r#"
    sandbox=$(dirname "$0")
    test "$1" = -p && { echo "$3 $2" >> "$sandbox/ports"; shift 2; }
    host=$1; shift
    echo "${HOST:-launcher} $host $*" >> "$sandbox/calls"
    case $host in
        refusing) until test -e "$sandbox/refuse"; do sleep 0.01; done; echo 'Connection refused' >&2; exit 255;;
        busy*) if test $host = busy-for-good || test $(grep -c " $host " "$sandbox/calls") -lt 3; then
            echo 'kex_exchange_identification: read: Connection reset by peer' >&2; exit 255; fi;;
        down) printf 'channel 0: open failed: connect failed\nConnection closed by UNKNOWN port 65535\n' >&2; exit 255;;
        moved) rm "$sandbox/link";;
        silent) exec sleep 300;;
        old) set -- "${*% *} 0.0.0";;
    esac
    cd /
    env -i PATH="$PATH" HOST="$host" sh -c "echo \$\$ > '$sandbox/agent-$host'; $*"
    exit $?
"#;

const SLEEP: &str = "sleep 300 & echo $! > child$RANKWISE_RANK; echo $$ > rank$RANKWISE_RANK; wait";

pub fn over_ssh(sandbox: &Sandbox, options: &str) -> Command {
    sandbox.write("ssh", SSH);
    let mut command = sandbox.run("--interface lo --ssh");
    command.arg(format!("sh '{}'", sandbox.path("ssh").display())).args(options.split_whitespace());
    command
}

/// Starts a sleeping rank on each of the hosts `a` and `b`, and returns their processes and agents too.
fn sleepers<'a>(sandbox: &'a Sandbox, dead_after: &str) -> (Running<'a>, [u32; 6]) {
    let mut command = over_ssh(sandbox, "--hosts a,b --grace 0.1 sh -c");
    let job = sandbox.start(command.arg(SLEEP).env("RANKWISE_DEAD_AFTER", dead_after));
    (job, ["rank0", "rank1", "child0", "child1", "agent-a", "agent-b"].map(|name| sandbox.pid(name)))
}

#[test]
fn arguments_and_variables_arrive_as_typed() {
    let sandbox = Sandbox::new();
    let words = [&b"a  b"[..], b"'\"", b"$HOME; `id`", b"", b"*\\\n\xff"].map(OsStr::from_bytes);
    let script = r#"printf '%s|' "$HOST" "$A" "$RANKWISE_TRANSPORT" "$@" > got; echo "$RANKWISE_SECRET""#;
    let mut command = over_ssh(&sandbox, "--hosts me@a -x A sh -c");
    command.args([script, "sh"]).args(words).env("A", "$(x) 'y").env("RANKWISE_TRANSPORT", "tcp");
    let ended = sandbox.start(&mut command).wait();
    assert!(!sandbox.read("calls").contains(ended.lines()[0]), "the secret is on a command line");
    assert_eq!(fs::read(sandbox.path("got")).unwrap(), b"me@a|$(x) 'y|tcp|a  b|'\"|$HOME; `id`||*\\\n\xff|");
}

#[test]
fn input_output_and_status_cross_hosts() {
    let sandbox = Sandbox::new();
    let text = String::from_iter((0..100_000).map(|line| format!("{line}\n")));
    sandbox.write("in", &text);
    let mut command = over_ssh(&sandbox, "--hosts a:2,b sh -c");
    command.arg("cat; test $RANKWISE_RANK != 2 || { until test -e done; do sleep 0.01; done; exit 5; }; test $RANKWISE_RANK = 1 || : > done");
    let ended = sandbox.start(command.stdin(fs::File::open(sandbox.path("in")).unwrap())).wait();
    assert!(ended.out == text);
    ended.expect(5, &["rank 2 (b, pid"]);
}

#[test]
fn input_that_comes_before_rank_0_starts_is_kept() {
    let sandbox = Sandbox::new();
    sandbox.write("in", "early\n");
    for _ in 0..10 {
        let input = fs::File::open(sandbox.path("in")).unwrap();
        assert_eq!(sandbox.start(over_ssh(&sandbox, "--hosts a cat").stdin(input)).wait().lines(), ["early"]);
    }
}

#[test]
fn beyond_32_hosts_agents_start_agents() {
    let sandbox = Sandbox::new();
    sandbox.write("hosts", String::from_iter((0..70).map(|host| format!("h{host:02}\n"))));
    let ended = sandbox
        .start(over_ssh(&sandbox, "--hostfile hosts sh -c").arg("echo $HOST $RANKWISE_HOST $RANKWISE_RANK"))
        .wait();
    assert_eq!(ended.lines(), Vec::from_iter((0..70).map(|host| format!("h{host:02} h{host:02} {host}"))));
    let calls = sandbox.read("calls");
    assert_eq!(
        (calls.lines().filter(|call| call.starts_with("launcher ")).count(), calls.lines().count()),
        (32, 70)
    );
}

#[test]
fn a_host_that_refuses_is_named_and_nothing_starts() {
    let sandbox = Sandbox::new();
    let job = sandbox.start(&mut over_ssh(&sandbox, "--hosts a,refusing,silent,localhost touch started"));
    let agent = sandbox.pid("agent-a");
    sandbox.write("refuse", "");
    job.wait().expect(1, &["host refusing", "Connection refused"]);
    assert_gone(&[agent]);
    assert!(!sandbox.path("started").exists());
}

#[test]
fn other_start_up_faults_name_the_host_and_the_cause() {
    let sandbox = Sandbox::new();
    let run = |options| sandbox.start(&mut over_ssh(&sandbox, options)).wait();
    run("--hosts a,old true").expect(1, &["host old", "the launcher is 0.0.0"]);
    run("--hosts a --agent /absent/rankwise true").expect(1, &["host a has no rankwise"]);
    run("--hosts a no-such-program").expect(127, &["host a: cannot start `no-such-program`"]);
    let ended =
        sandbox.start(over_ssh(&sandbox, "--hosts silent true").env("RANKWISE_TIMEOUT", "0.2")).wait();
    ended.expect(1, &["host silent did not join within 0.2 s"]);
}

#[test]
fn only_a_login_that_a_busy_server_turns_away_is_tried_again() {
    let sandbox = Sandbox::new();
    let ended = sandbox.start(&mut over_ssh(&sandbox, "--hosts busy1,busy2 printenv HOST")).wait();
    assert_eq!(ended.lines(), ["busy1", "busy2"]);
    sandbox.start(&mut over_ssh(&sandbox, "--hosts down true")).wait().expect(1, &["connect failed"]);
    assert_eq!(sandbox.read("calls").matches(" down ").count(), 1);
    let mut command = over_ssh(&sandbox, "--hosts busy-for-good true");
    sandbox.start(command.env("RANKWISE_TIMEOUT", "4")).wait().expect(1, &["host busy-for-good"]);
}

#[test]
fn a_hostfiles_port_goes_to_ssh() {
    let sandbox = Sandbox::new();
    sandbox.write("hosts", "a cpu=2\nb port=2200 slots=1 username=me\nlocalhost port=2201\n");
    let ended = sandbox.start(&mut over_ssh(&sandbox, "-f hosts printenv HOST")).wait();
    assert_eq!(ended.lines(), ["a", "a", "localhost", "me@b"]);
    let ports = sandbox.read("ports");
    assert!(["me@b 2200\nlocalhost 2201\n", "localhost 2201\nme@b 2200\n"].contains(&&*ports), "{ports}");
}

#[test]
fn each_rank_knows_its_place_on_its_host() {
    let sandbox = Sandbox::new();
    let mut command = over_ssh(&sandbox, "--hosts localhost,a:2,127.0.0.1 -n 2 sh show : -n 2 sh show");
    sandbox.write("show", "echo $RANKWISE_RANK $RANKWISE_LOCAL_RANK/$RANKWISE_LOCAL_SIZE");
    assert_eq!(sandbox.start(&mut command).wait().lines(), ["0 0/2", "1 0/2", "2 1/2", "3 1/2"]);
}

#[test]
fn other_hosts_get_the_directory_as_typed_or_else_resolved() {
    let sandbox = Sandbox::new();
    fs::create_dir_all(sandbox.path("real/sub")).unwrap();
    let (link, real) = (sandbox.path("link"), sandbox.path("real").canonicalize().unwrap());
    std::os::unix::fs::symlink("real", &link).unwrap();
    for (options, shells, expected) in [
        ("--hosts a", &*link, link.clone()),
        ("--hosts a --wdir sub", &link, link.join("sub")),
        ("--hosts a", Path::new("/"), real.clone()),
        ("--hosts moved", &link, real.clone()),
    ] {
        let mut command = over_ssh(&sandbox, &format!("{options} sh -c pwd"));
        let ended = sandbox.start(command.current_dir(&link).env("PWD", shells)).wait();
        assert_eq!(ended.lines(), [expected.to_str().unwrap()]);
    }
}

#[test]
fn ctrl_c_ends_a_job_that_is_still_gathering() {
    let sandbox = Sandbox::new();
    let job = sandbox.start(&mut over_ssh(&sandbox, "--hosts a,silent true"));
    let agent = sandbox.pid("agent-a");
    job.signal(SIGINT);
    job.wait().expect(130, &[]);
    assert_gone(&[agent]);
}

#[test]
fn a_killed_agent_is_named_and_every_rank_ends() {
    for (how, status, said) in [(SIGKILL, 1, "host b was lost"), (SIGTERM, 143, "SIGTERM on host b")] {
        let sandbox = Sandbox::new();
        let (job, pids) = sleepers(&sandbox, "30");
        signal(sandbox.pid("agent-b"), how);
        job.wait().expect(status, &[said]);
        assert_gone(&pids);
    }
}

#[test]
fn a_silent_agent_is_named_and_every_rank_ends() {
    let sandbox = Sandbox::new();
    let (job, pids) = sleepers(&sandbox, "2");
    signal(sandbox.pid("agent-b"), SIGSTOP);
    job.wait().expect(1, &["host b was lost", "no heartbeat for 2 s", "rank 1"]);
    assert_gone(&pids);
}

#[test]
fn ctrl_c_does_not_wait_for_a_silent_agent() {
    let sandbox = Sandbox::new();
    let (job, pids) = sleepers(&sandbox, "0");
    signal(sandbox.pid("agent-b"), SIGSTOP);
    job.signal(SIGINT);
    job.wait().expect(130, &["rank 1 (b"]);
    assert_gone(&pids);
}

#[test]
fn a_killed_launcher_leaves_nothing_on_other_hosts() {
    let sandbox = Sandbox::new();
    let (job, pids) = sleepers(&sandbox, "30");
    job.signal(SIGKILL);
    assert_gone(&pids);
}

#[test]
fn agents_end_their_ranks_when_the_launcher_falls_silent() {
    let sandbox = Sandbox::new();
    let (job, pids) = sleepers(&sandbox, "2");
    job.signal(SIGSTOP);
    assert_gone(&pids);
    job.signal(SIGCONT);
    job.wait().expect(1, &["was lost"]);
}

fn node<'a>(
    sandbox: &'a Sandbox,
    addr: SocketAddr,
    options: &str,
    secret: &str,
    script: &str,
) -> Running<'a> {
    let mut command = sandbox.run(&format!("--addr {addr} {options} sh -c"));
    sandbox.start(command.arg(script).env("RANKWISE_SECRET", secret))
}

#[test]
fn nodes_start_in_any_order_and_share_the_status() {
    let (_reserved, addr) = reserve_port([127, 0, 0, 1]);
    let sandboxes = [(); 3].map(|()| Sandbox::new());
    let jobs = [2, 0, 1].map(|number| {
        std::thread::sleep(std::time::Duration::from_millis(100));
        let script =
            format!("echo {number} $RANKWISE_RANK/$RANKWISE_SIZE; test $RANKWISE_RANK != 3 || exit 6");
        node(&sandboxes[number], addr, &format!("--nnodes 3 --node-rank {number} -n 4"), "secret", &script)
    });
    let ended = jobs.map(Running::wait);
    ended.iter().for_each(|ended| ended.expect(6, &["rank 3 ("]));
    let mut lines = Vec::from_iter(ended[1].out.lines());
    lines.sort();
    assert_eq!(lines, ["0 0/4", "0 1/4", "1 2/4", "2 3/4"]);
}

#[test]
fn nodes_restart_on_their_fixed_port_after_growing_pauses() {
    let (_reserved, addr) = reserve_port([127, 0, 0, 1]);
    let (sandboxes, began) = ([(); 4].map(|()| Sandbox::new()), std::time::Instant::now());
    let jobs = [0, 1, 2, 3].map(|number| {
        let options = format!("--nnodes 4 --node_rank {number} --max_restarts 4");
        node(&sandboxes[number], addr, &options, "secret", "test $RANKWISE_ATTEMPT = 4")
    });
    for job in jobs {
        job.wait().expect(0, &["restart 4 of 4"]);
    }
    assert!(began.elapsed().as_millis() >= 100 + 200 + 400 + 800);
}

#[test]
fn a_job_restarts_within_a_range_of_one_port() {
    let (_reserved, addr) = reserve_port([127, 0, 0, 1]);
    let options = format!("-n 2 --max-restarts 2 --port-range {0}-{0}", addr.port());
    Sandbox::new().script(&options, "test $RANKWISE_ATTEMPT = 2").wait().expect(0, &["restart 2 of 2"]);
}

#[test]
fn a_node_that_waits_for_node_0_can_be_stopped() {
    let ((_reserved, addr), sandbox) = (reserve_port([127, 0, 0, 1]), Sandbox::new());
    let job = node(&sandbox, addr, "--nnodes 2 --node-rank 1", "secret", "true");
    let caught = || u64::from_str_radix(&status_field(job.child.id(), "SigCgt")?, 16).ok();
    eventually("the handler", || caught().filter(|mask| mask & 1 << (SIGTERM - 1) != 0));
    job.signal(SIGTERM);
    job.wait().expect(143, &["while waiting for node 0"]);
}

#[test]
fn a_wrong_node_is_told_why() {
    let (_reserved, addr) = reserve_port([127, 0, 0, 1]);
    let (first, other) = (Sandbox::new(), Sandbox::new());
    let root = node(&first, addr, "--nnodes 2 --node-rank 0", "secret", "true");
    node(&other, addr, "--nnodes 2 --node-rank 1", "wrong", "true").wait().expect(2, &["secrets differ"]);
    node(&other, addr, "--nnodes 3 --node-rank 2", "secret", "true").wait().expect(2, &["no node 2"]);
    node(&other, addr, "--nnodes 2 --node-rank 1 --ppn 2", "secret", "true")
        .wait()
        .expect(2, &["node 1 expects"]);
    root.wait().expect(2, &["node 1 expects"]);
}

#[test]
fn the_coordinator_keeps_to_the_port_range() {
    let (_reserved, addr) = reserve_port([127, 0, 0, 1]);
    let (sandbox, port) = (Sandbox::new(), addr.port());
    let range = format!("-n 1 --port-range {port}-{port}");
    let ended = sandbox.script(&range, "echo $RANKWISE_ADDR $RANKWISE_PORT_RANGE").wait();
    assert_eq!(ended.lines(), [format!("127.0.0.1:{port} {port}-{port}")]);
}
