//! Runs the launcher under a deadline.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use tempfile::TempDir;

pub use crate::common::{Ended, eventually, exit_status, reserve_port};

pub const RANKWISE: &str = env!("CARGO_BIN_EXE_rankwise");

/// A scratch directory to run in.
pub struct Sandbox(TempDir);

impl Sandbox {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).into_owned()
    }

    /// The process id that a rank writes to the file `name`.
    #[track_caller]
    pub fn pid(&self, name: &str) -> u32 {
        eventually(name, || self.read(name).strip_suffix('\n')?.parse().ok())
    }

    /// `program`, with its output going to files, and none of our settings.
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        for (name, _) in
            std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"RANKWISE_"))
        {
            command.env_remove(name);
        }
        command.current_dir(self.0.path()).stdin(Stdio::null());
        command
            .stdout(File::create(self.path("out")).unwrap())
            .stderr(File::create(self.path("err")).unwrap());
        command
    }

    /// `rankwise run`, with `options` split at spaces.
    pub fn run(&self, options: &str) -> Command {
        let mut command = self.command(RANKWISE);
        command.arg("run").args(options.split_whitespace());
        command
    }

    pub fn start(&self, command: &mut Command) -> Running<'_> {
        Running { sandbox: self, child: command.spawn().unwrap() }
    }

    /// Starts ranks that run `script`.
    pub fn script(&self, options: &str, script: &str) -> Running<'_> {
        self.start(self.run(options).args(["sh", "-c", script]))
    }
}

/// A launcher, which is killed if the test fails first.
pub struct Running<'a> {
    sandbox: &'a Sandbox,
    pub child: Child,
}

impl Running<'_> {
    pub fn signal(&self, number: i32) {
        signal(self.child.id(), number);
    }

    #[track_caller]
    pub fn wait(mut self) -> Ended {
        let status = exit_status(&mut self.child);
        Ended { status, out: self.sandbox.read("out"), err: self.sandbox.read("err") }
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn signal(pid: u32, number: i32) {
    use rustix::process::{Pid, Signal, kill_process};
    kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::from_named_raw(number).unwrap()).unwrap();
}

/// A field of the process's `/proc` status, unless it is gone.
pub fn status_field(pid: u32, name: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().to_owned()))
}

pub fn is_stopped(pid: u32) -> bool {
    status_field(pid, "State").is_some_and(|state| state.starts_with('T'))
}

#[track_caller]
pub fn assert_gone(pids: &[u32]) {
    let is_gone = |pid: &u32| status_field(*pid, "State").is_none_or(|state| state.starts_with(['Z', 'X']));
    eventually("processes to end", || pids.iter().all(is_gone).then_some(()));
}

/// Waits for a file that the test or another rank makes.
pub fn await_file(name: &str) {
    eventually(name, || fs::exists(name).unwrap().then_some(()));
}

/// The words that run the calling test again, in another process.
pub fn this_test() -> [String; 5] {
    let binary = std::env::current_exe().unwrap().to_str().unwrap().to_owned();
    let name = std::thread::current().name().unwrap().to_owned();
    [binary, name, "--exact".into(), "--nocapture".into(), "--quiet".into()]
}

/// Whether this process is such a copy, started by a launcher.
pub fn in_rank() -> bool {
    std::env::var_os("RANKWISE_RANK").is_some()
}
