//! The test's side.

use std::{
    env, fmt, fs,
    io::{BufRead, BufReader, PipeWriter},
    net::{Ipv4Addr, SocketAddr},
    process::{Child, Command, Stdio},
    sync::{
        atomic::{AtomicU32, Ordering},
        mpsc,
    },
    thread,
    time::Duration,
};

use rankwise::ErrorKind;
use rustix::process::Signal;
use tempfile::TempDir;

use super::{DEADLINE, PROMPT, Part, Setup, os, until};

/// A job that has not started.
#[derive(Clone)]
pub struct Plan {
    part: Part,
    setup: Setup,
    size: usize,
    env: Vec<(&'static str, String)>,
    /// The coordinator's address, if it is started by hand.
    pub addr: SocketAddr,
}

impl Part {
    pub fn job(self, setup: Setup, size: usize) -> Plan {
        // No other job has this address: it holds our process id and a count, and the port is below
        // those that the kernel hands out.
        static JOBS: AtomicU32 = AtomicU32::new(0);
        let ip = Ipv4Addr::from_bits(127 << 24 | 1 << 22 | std::process::id());
        let addr = (ip, 10_000 + (JOBS.fetch_add(1, Ordering::Relaxed) % 20_000) as u16).into();
        Plan { part: self, setup, size, env: Vec::new(), addr }
            .env("RANKWISE_TRANSPORT", if setup.tcp { "tcp" } else { "shm" })
            .env("FAULTS_BLOCKING", setup.blocking)
            .variant("")
    }
}

impl Plan {
    pub fn env(mut self, name: &'static str, value: impl fmt::Display) -> Self {
        self.env.push((name, value.to_string()));
        self
    }

    pub fn variant(self, variant: impl fmt::Display) -> Self {
        self.env("FAULTS_VARIANT", variant)
    }

    /// A job with no process yet.
    pub fn empty(self) -> Job {
        let (reader, output) = std::io::pipe().unwrap();
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            let mut lines = BufReader::new(reader).split(b'\n').map_while(Result::ok);
            lines.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into_owned()))
        });
        let dir = tempfile::tempdir().unwrap();
        Job { plan: self, dir, children: Vec::new(), output, lines, said: Vec::new(), printed: String::new() }
    }

    pub fn start(self) -> Job {
        let mut job = self.empty();
        if job.plan.setup.launched {
            let mut launcher = Command::new(env!("CARGO_BIN_EXE_rankwise"));
            launcher.args(["run", "--grace", "60", "-n", &job.plan.size.to_string()]);
            job.spawn(launcher.arg(env::current_exe().unwrap()), &[]);
        } else {
            (0..job.plan.size).for_each(|rank| job.add(rank, &[]));
        }
        job
    }
}

/// A line that a rank printed with `say`.
#[derive(Clone)]
pub struct Event {
    pub rank: usize,
    pub at: Duration,
    pub word: String,
    pub text: String,
}

/// A rank's error.
#[derive(Debug)]
pub struct Failure {
    pub kind: String,
    pub ranks: String,
    pub message: String,
}

impl Failure {
    #[track_caller]
    pub fn is(&self, kind: ErrorKind, ranks: &[usize], phrases: &[&str]) {
        assert_eq!(
            (&self.kind, &self.ranks),
            (&format!("{kind:?}"), &format!("{ranks:?}")),
            "{}",
            self.message
        );
        for phrase in phrases {
            assert!(self.message.contains(phrase), "`{phrase}` is not in: {}", self.message);
        }
    }
}

/// Dropping it ends its processes, and in a panic shows what they printed.
pub struct Job {
    pub plan: Plan,
    dir: TempDir,
    children: Vec<Child>,
    output: PipeWriter,
    lines: mpsc::Receiver<String>,
    said: Vec<Event>,
    printed: String,
}

impl Job {
    /// Starts a process by hand. It goes by `name`, which is also its rank unless `env` says otherwise.
    pub fn add(&mut self, name: usize, env: &[(&str, &str)]) {
        let (name, size, addr) = (name.to_string(), self.plan.size.to_string(), self.plan.addr.to_string());
        let place = [
            ("FAULTS_NAME", &*name),
            ("RANKWISE_RANK", &name),
            ("RANKWISE_SIZE", &size),
            ("RANKWISE_ADDR", &addr),
        ];
        self.spawn(&mut Command::new(env::current_exe().unwrap()), &[&place, env].concat());
    }

    fn spawn(&mut self, command: &mut Command, env: &[(&str, &str)]) {
        command.args([self.plan.part.0, "--exact", "--include-ignored", "--nocapture", "--quiet"]);
        command
            .env_clear()
            .env("FAULTS_DIR", self.dir.path())
            .envs(env::var_os("PATH").map(|path| ("PATH", path)));
        command.envs(self.plan.env.iter().cloned()).envs(env.iter().copied()).stdin(Stdio::null());
        command.stdout(self.output.try_clone().unwrap()).stderr(self.output.try_clone().unwrap());
        self.children.push(command.spawn().unwrap());
    }

    pub fn open(&self, gate: &str) {
        fs::write(self.dir.path().join(gate), "").unwrap();
    }

    #[track_caller]
    fn read_until<T>(&mut self, what: &str, found: impl Fn(&Self) -> Option<T>) -> T {
        let deadline = os::now() + DEADLINE;
        loop {
            if let Some(found) = found(self) {
                return found;
            }
            match self.lines.recv_timeout(deadline.saturating_sub(os::now())) {
                Ok(line) => self.note(&line),
                Err(_) => panic!("gave up waiting for {what}"),
            }
        }
    }

    fn note(&mut self, line: &str) {
        if let ["@", rank, at, word, text] = line.splitn(5, ' ').collect::<Vec<_>>()[..] {
            let at = Duration::from_micros(at.parse().unwrap());
            self.said.push(Event { rank: rank.parse().unwrap(), at, word: word.into(), text: text.into() });
        }
        if !line.is_empty() && line != "running 1 test" {
            self.printed.extend([line, "\n"]);
        }
    }

    /// Waits until `rank` has said `word`.
    #[track_caller]
    pub fn heard(&mut self, rank: usize, word: &str) -> Event {
        let find = |job: &Self| job.said.iter().find(|said| said.rank == rank && said.word == word).cloned();
        self.read_until(&format!("rank {rank} to say `{word}`"), find)
    }

    /// Waits until all have said `word`, and returns when the last did.
    #[track_caller]
    pub fn all_heard(&mut self, word: &str) -> Duration {
        (0..self.plan.size).map(|rank| self.heard(rank, word).at).max().unwrap()
    }

    /// Waits for a line of the launcher's that holds `phrase`.
    #[track_caller]
    pub fn launcher_says(&mut self, phrase: &str) {
        let says = |line: &str| line.starts_with("rankwise: ") && line.contains(phrase);
        self.read_until(&format!("the launcher to say `{phrase}`"), |job| {
            job.printed.lines().any(says).then_some(())
        });
    }

    /// Waits until the coordinator has admitted `ranks`, which are still inside `init`.
    #[track_caller]
    pub fn joining(&self, ranks: &[usize]) {
        let mut status = Command::new(env!("CARGO_BIN_EXE_rankwise"));
        status.args(["status", &self.roots()[0].to_string()]);
        until("the ranks have asked to join", || {
            let table = String::from_utf8(status.output().unwrap().stdout).unwrap();
            let rows = table.lines().filter(|row| row.ends_with("  init"));
            rows.map(|row| row.split_whitespace().next().unwrap().parse()).eq(ranks.iter().copied().map(Ok))
        });
    }

    /// The `tracing` warnings of a rank that has ended.
    pub fn warnings(&mut self, rank: usize) -> Vec<String> {
        self.heard(rank, "end");
        let warnings = self.said.iter().filter(|said| said.rank == rank && said.word == "warning");
        warnings.map(|said| said.text.clone()).collect()
    }

    /// All output so far.
    pub fn printed(&self) -> &str {
        &self.printed
    }

    pub fn pid(&mut self, rank: usize) -> u32 {
        self.heard(rank, "pid").text.parse().unwrap()
    }

    /// The processes that were started directly: the launcher, or else the ranks.
    pub fn roots(&self) -> Vec<u32> {
        self.children.iter().map(Child::id).collect()
    }

    /// Returns when it was sent.
    pub fn signal(&mut self, rank: usize, signal: Signal) -> Duration {
        let (pid, now) = (self.pid(rank), os::now());
        os::signal(pid, signal);
        now
    }

    #[track_caller]
    pub fn outcome(&mut self, rank: usize) -> Result<(), Failure> {
        match self.heard(rank, "end").text.splitn(3, '|').collect::<Vec<_>>()[..] {
            [kind, ranks, message] => {
                Err(Failure { kind: kind.into(), ranks: ranks.into(), message: message.into() })
            }
            _ => Ok(()),
        }
    }

    #[track_caller]
    pub fn failure(&mut self, rank: usize) -> Failure {
        self.outcome(rank).expect_err("a rank that had to fail ended well")
    }

    pub fn others(&self, than: &[usize]) -> Vec<usize> {
        (0..self.plan.size).filter(|rank| !than.contains(rank)).collect()
    }

    /// Checks that all but `except` fail alike.
    #[track_caller]
    pub fn fails(&mut self, except: &[usize], kind: ErrorKind, ranks: &[usize], phrases: &[&str]) {
        for rank in self.others(except) {
            self.failure(rank).is(kind, ranks, phrases);
        }
    }

    /// How long after `since` the last rank outside `except` had a call fail.
    #[track_caller]
    pub fn time_to_fail(&mut self, except: &[usize], since: Duration) -> Duration {
        let times = self.others(except).into_iter().map(|rank| self.heard(rank, "failed").at);
        times.max().unwrap().saturating_sub(since)
    }

    #[track_caller]
    pub fn failed_promptly(&mut self, except: &[usize], since: Duration) {
        let time = self.time_to_fail(except, since);
        assert!(time < PROMPT, "the verdict took {time:?}");
    }

    /// Checks that every rank ends well, and the launcher too.
    #[track_caller]
    pub fn succeeds(&mut self) {
        for rank in 0..self.plan.size {
            self.outcome(rank).unwrap();
        }
        if self.plan.setup.launched {
            assert_eq!(self.status(), Some(0));
        }
    }

    /// Waits for the launcher's exit status.
    #[track_caller]
    pub fn status(&mut self) -> Option<i32> {
        let launcher = &mut self.children[0];
        until("the launcher exits", || launcher.try_wait().unwrap().is_some());
        launcher.wait().unwrap().code()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        for child in &mut self.children {
            let _ = child.kill();
            let _ = child.wait();
        }
        if thread::panicking() {
            while let Ok(line) = self.lines.try_recv() {
                self.note(&line);
            }
            eprintln!("{:?} with {:?} printed:\n{}", self.plan.setup, self.plan.env, self.printed);
        }
    }
}
