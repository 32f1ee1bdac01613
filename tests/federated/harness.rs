//! Servers, sites, child processes, certificates and network namespaces.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use rankwise::federated::{Client, ClientConfig, Server, ServerConfig, Tls};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::{NamedTempFile, TempDir};
use tokio::io::{AsyncReadExt, copy};
use tokio::net::{TcpListener, TcpStream};

pub use crate::common::DEADLINE;

pub fn server(ranks: usize) -> Server {
    Server::start(ServerConfig::new(ranks).timeout(DEADLINE)).unwrap()
}

pub fn config(address: impl ToString, rank: usize, size: usize) -> ClientConfig {
    ClientConfig::new(address.to_string(), rank, size).timeout(DEADLINE)
}

pub async fn site(address: impl ToString, rank: usize, size: usize) -> Client {
    Client::connect(config(address, rank, size)).await.unwrap()
}

/// Runs `work` at each of `size` sites at once, and returns the results in rank order.
pub async fn sites<F>(address: impl ToString, size: usize, work: impl Fn(Client) -> F) -> Vec<F::Output>
where
    F: Future<Output: Send> + Send + 'static,
{
    let (mut tasks, mut results) = (Vec::new(), Vec::new());
    for rank in 0..size {
        tasks.push(tokio::spawn(work(site(address.to_string(), rank, size).await)));
    }
    for task in tasks {
        results.push(task.await.unwrap());
    }
    results
}

/// The address of a relay to `server` for one connection. It breaks that, as a site's death does, once it has
/// carried `up` bytes to the server or `down` bytes back.
pub async fn relay(server: impl ToString, up: u64, down: u64) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, server) = (listener.local_addr().unwrap().to_string(), server.to_string());
    tokio::spawn(async move {
        let (from_site, mut to_site) = listener.accept().await.unwrap().0.into_split();
        let (from_server, mut to_server) = TcpStream::connect(server).await.unwrap().into_split();
        let (mut from_site, mut from_server) = (from_site.take(up), from_server.take(down));
        tokio::select! {
            _ = copy(&mut from_site, &mut to_server) => {}
            _ = copy(&mut from_server, &mut to_site) => {}
        }
    });
    address
}

#[track_caller]
pub fn assert_says(text: impl ToString, words: &str) {
    let text = text.to_string();
    assert!(text.contains(words), "{text:?} lacks {words:?}");
}

/// A child that does not outlive its test.
pub struct Process {
    child: Child,
    lines: Receiver<String>,
    errors: NamedTempFile,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let errors = NamedTempFile::new().unwrap();
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(errors.reopen().unwrap());
        let mut child = command.spawn().unwrap_or_else(|cause| panic!("cannot start {command:?}: {cause}"));
        let (output, (sender, lines)) = (BufReader::new(child.stdout.take().unwrap()), channel());
        thread::spawn(move || output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Self { child, lines, errors }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn errors(&self) -> String {
        fs::read_to_string(self.errors.path()).unwrap()
    }

    /// The rest of the next line that starts with `prefix`.
    pub fn line_after(&self, prefix: &str) -> String {
        loop {
            let line = self.lines.recv_timeout(DEADLINE).unwrap_or_else(|_| panic!("{}", self.errors()));
            if let Some(rest) = line.strip_prefix(prefix) {
                return rest.into();
            }
        }
    }

    pub fn address(&self) -> String {
        self.line_after("listening on ")
    }

    pub fn wait(&mut self) -> ExitStatus {
        let start = Instant::now();
        loop {
            if let Some(status) = self.child.try_wait().unwrap() {
                return status;
            }
            assert!(start.elapsed() < 2 * DEADLINE, "the process did not end: {}", self.errors());
            thread::sleep(Duration::from_millis(10));
        }
    }

    pub fn succeed(&mut self) {
        assert!(self.wait().success(), "{}", self.errors());
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn stop(&mut self, signal: Signal) -> Option<i32> {
        self.signal(signal);
        self.wait().code()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn federated(arguments: &[&str]) -> Process {
    Process::start(Command::new(env!("CARGO_BIN_EXE_rankwise")).arg("federated").args(arguments))
}

/// Whether this process has a network of its own, with loopback alone. If not, this first runs the
/// calling test to success in a process that does.
pub fn isolated() -> bool {
    const MARK: &str = "FEDERATED_TEST_ISOLATED";
    if env::var_os(MARK).is_some() {
        Process::start(Command::new("ip").args(["link", "set", "lo", "up"])).succeed();
        return true;
    }
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--net"]).arg(env::current_exe().unwrap()).env(MARK, "1");
    let mut test = Process::start(command.args([
        "--ignored",
        "--nocapture",
        "--exact",
        thread::current().name().unwrap(),
    ]));
    test.succeed();
    assert_says(test.line_after("test result:"), " 1 passed");
    false
}

/// A folder of `NAME.key` and `NAME.pem` files.
pub struct Certificates(TempDir);

impl Certificates {
    /// Self-signed ones for `localhost`, made as XGBoost's users make them.
    pub fn self_signed(names: &[&str]) -> Self {
        let this = Self(tempfile::tempdir().unwrap());
        for name in names {
            this.openssl(&format!(
                "req -x509 -newkey rsa:2048 -days 7 -nodes -keyout {name}.key -out {name}.pem -subj /O={name}/CN=localhost"
            ));
        }
        this
    }

    /// One that `authority` signs for `host`.
    pub fn issue(&self, name: &str, authority: &str, host: &str) {
        self.openssl(&format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key -out {name}.pem \
             -subj /CN={name} -CA {authority}.pem -CAkey {authority}.key \
             -addext basicConstraints=CA:FALSE -addext subjectAltName={host}"
        ));
    }

    pub fn openssl(&self, arguments: &str) {
        Process::start(Command::new("openssl").current_dir(self.0.path()).args(arguments.split(' ')))
            .succeed();
    }

    pub fn path(&self, file: &str) -> String {
        self.0.path().join(file).to_str().unwrap().into()
    }

    /// The key and the certificate of `name`, and the certificate of `trusted`.
    pub fn files(&self, name: &str, trusted: &str) -> [String; 3] {
        [format!("{name}.key"), format!("{name}.pem"), format!("{trusted}.pem")].map(|file| self.path(&file))
    }

    pub fn tls(&self, name: &str, trusted: &str) -> Tls {
        let [key, certificate, trusted] = self.files(name, trusted);
        Tls::new(key, certificate, trusted)
    }
}
