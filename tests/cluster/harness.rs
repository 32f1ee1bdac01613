//! A cluster that exists only for one test.
//!
//! Hosts `a`, `b`… have the addresses 10.7.0.1, 10.7.0.2… and fd07::1, fd07::2… on `eth0`. Each has its own
//! name, `/etc/hosts`, `/dev/shm` and `sshd`. They share one directory, in which commands start, and one
//! process namespace, so that nothing can outlive the test.

use std::{
    cell::Cell,
    ffi::OsStr,
    fs::{self, File},
    path::PathBuf,
    process::{Child, Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

pub use crate::common::{Ended, eventually, exit_status};

pub const RANKWISE: &str = env!("CARGO_BIN_EXE_rankwise");

const PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Cluster {
    switch: Child,
    /// The name of each host, and what runs its `sshd`.
    hosts: Vec<(String, Child)>,
    started: Cell<usize>,
    dir: TempDir,
}

impl Cluster {
    pub fn new(hosts: usize) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let mut switch = Command::new("unshare");
        switch.args(["--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]);
        switch.args(["sh", "-c", include_str!("switch.sh")]).env_clear().env("PATH", PATH);
        let switch = switch.current_dir(dir.path()).stdin(Stdio::piped()).spawn().unwrap();
        let mut this = Self { switch, hosts: Vec::new(), started: Cell::new(0), dir };
        eventually("the switch", || {
            assert!(this.switch.try_wait().unwrap().is_none(), "needs root, iproute2 and OpenSSH");
            this.path("switch.up").exists().then_some(())
        });

        let names = Vec::from_iter(('a'..='z').take(hosts).map(String::from));
        let table =
            String::from_iter(names.iter().zip(1..).map(|(name, at)| format!("10.7.0.{at} {name}\n")));
        for (name, number) in names.into_iter().zip(1..) {
            this.resolve(&name, &table);
            let mut host = this.enter(this.switch.id());
            host.args([
                "unshare",
                "--net",
                "--uts",
                "--mount",
                "sh",
                "-c",
                include_str!("host.sh"),
                "host.sh",
            ]);
            let mut host = host.arg(&name).arg(number.to_string()).spawn().unwrap();
            eventually("sshd", || {
                let log = this.read(&format!("{name}.sshd"));
                assert!(host.try_wait().unwrap().is_none(), "host {name} did not come up: {log}");
                log.contains("listening on ::").then_some(())
            });
            this.hosts.push((name, host));
        }
        this
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).into_owned()
    }

    /// Waits for the files `up0`, `up1`… that the first `ranks` ranks make.
    #[track_caller]
    pub fn await_ranks(&self, ranks: usize) {
        eventually("ranks", || (0..ranks).all(|rank| self.path(&format!("up{rank}")).exists()).then_some(()));
    }

    /// Replaces a host's `/etc/hosts`.
    pub fn resolve(&self, host: &str, table: &str) {
        self.write(&format!("{host}.hosts"), format!("127.0.0.1 localhost\n{table}\n"));
    }

    /// Runs the words that are added to it in the namespaces of the child of `keeper`.
    fn enter(&self, keeper: u32) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--net", "--uts", "--mount", "--pid", "--target", &child_of(keeper).to_string()]);
        command.args(["env", "--chdir"]).arg(self.dir.path()).stdin(Stdio::null());
        command.env_clear().env("PATH", PATH).env("HOME", self.dir.path()).env("TMPDIR", self.dir.path());
        command
    }

    fn keeper(&self, host: &str) -> u32 {
        self.hosts.iter().find(|(name, _)| name == host).unwrap().1.id()
    }

    /// `program` on `host`, in a bare environment.
    pub fn command(&self, host: &str, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.enter(self.keeper(host));
        command.arg(program);
        command
    }

    /// `rankwise run` on `host`, with `options` split at spaces.
    pub fn run(&self, host: &str, options: &str) -> Command {
        let mut command = self.command(host, RANKWISE);
        command.arg("run").args(options.split_whitespace());
        command
    }

    /// Starts `command` with its output going to files.
    pub fn start(&self, command: &mut Command) -> Running<'_> {
        let number = self.started.replace(self.started.get() + 1);
        let file = |stream| File::create(self.path(&format!("{stream}{number}"))).unwrap();
        let child = command.stdout(file("out")).stderr(file("err")).spawn().unwrap();
        Running { cluster: self, child, number }
    }

    /// The output of a script that must succeed.
    #[track_caller]
    pub fn sh(&self, host: &str, script: &str) -> String {
        let ended = self.start(self.command(host, "sh").args(["-ec", script])).wait();
        ended.expect(0, &[]);
        ended.out
    }

    /// Joins two hosts with a cable of their own, which has the address `{network}.1` on the first and `.2` on the second.
    #[track_caller]
    pub fn cable(&self, name: &str, hosts: [&str; 2], network: &str) {
        let sshd = self.sh(hosts[1], "ss -Hltp 'sport = :22' | sed -n '1s/.*pid=\\([0-9]*\\).*/\\1/p'");
        self.sh(hosts[0], &format!("ip link add name {name} type veth peer name {name} netns {sshd}"));
        for (host, number) in hosts.into_iter().zip(1..) {
            self.sh(host, &format!("ip address add {network}.{number}/24 dev {name}; ip link set {name} up"));
        }
    }

    /// Adds nftables `rules`, one per line, for the packets that reach `host`.
    #[track_caller]
    pub fn filter(&self, host: &str, rules: &str) {
        let chain = format!("chain incoming {{\ntype filter hook input priority 0\n{rules}\n}}");
        self.write("rules", format!("table inet test {{\n{chain}\n}}\n"));
        self.sh(host, "nft -f rules");
    }

    /// The id and the command line of each process on `host`, apart from its listening `sshd`.
    pub fn processes(&self, host: &str) -> Vec<(u32, String)> {
        let sshd = child_of(self.keeper(host));
        let network = |pid| fs::read_link(format!("/proc/{pid}/ns/net")).ok();
        let ours = network(sshd);
        let words =
            |pid| Some((pid, fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?.replace('\0', " ")));
        all_processes().filter(|&pid| pid != sshd && network(pid) == ours).filter_map(words).collect()
    }

    /// Waits until no host has a process, a listening port or shared memory beyond what it began with.
    #[track_caller]
    pub fn assert_clean(&self) {
        let began = Instant::now();
        for (host, _) in &self.hosts {
            while let left @ [_, ..] = &self.processes(host)[..] {
                assert!(began.elapsed() < Duration::from_secs(20), "left on {host}: {left:?}");
                sleep(Duration::from_millis(20));
            }
            assert_eq!(self.sh(host, "ss -Hltx 'not sport = :22'; ls -A /dev/shm"), "", "left on {host}");
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // Waiting closes the input of the namespace's first process.
        let _ = self.switch.wait();
        self.hosts.iter_mut().for_each(|(_, keeper)| _ = keeper.wait());
    }
}

pub struct Running<'a> {
    cluster: &'a Cluster,
    /// The `nsenter` whose child is the command, and which ends as that does.
    child: Child,
    number: usize,
}

impl Running<'_> {
    pub fn signal(&self, number: Signal) {
        signal(child_of(self.child.id()), number);
    }

    #[track_caller]
    pub fn wait(mut self) -> Ended {
        let status = exit_status(&mut self.child);
        Ended { status, out: self.stream("out"), err: self.stream("err") }
    }

    pub fn stream(&self, name: &str) -> String {
        self.cluster.read(&format!("{name}{}", self.number))
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("command {} said:\n{}{}", self.number, self.stream("out"), self.stream("err"));
        }
    }
}

pub fn signal(pid: u32, number: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), number).unwrap();
}

fn all_processes() -> impl Iterator<Item = u32> {
    fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

fn child_of(parent: u32) -> u32 {
    let line = format!("\nPPid:\t{parent}\n");
    let is_child =
        |pid: &u32| fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|all| all.contains(&line));
    eventually("a child process", || all_processes().find(is_child))
}

/// The words that run the calling test again, as a rank.
pub fn this_test() -> Vec<String> {
    let binary = std::env::current_exe().unwrap();
    let thread = std::thread::current();
    let words = [binary.to_str().unwrap(), thread.name().unwrap(), AS_RANK];
    words.into_iter().chain(["--exact", "--ignored", "--nocapture", "--quiet"]).map(String::from).collect()
}

/// An argument that the test runner takes for the name of a test.
const AS_RANK: &str = "as-rank";

/// In a process started with [`this_test`], runs `program` and exits.
pub fn ranks_run(program: impl FnOnce() -> rankwise::Result<()>) {
    if std::env::args().any(|word| word == AS_RANK) {
        let Err(error) = program() else { std::process::exit(0) };
        // In one piece, since some launchers mix lines.
        let line = format!("failed with {:?} {:?}: {error}\n", error.kind(), error.ranks());
        eprint!("{line}");
        std::process::exit(3);
    }
}
