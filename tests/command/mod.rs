//! Running a program to its end, within a deadline.

use std::fs::{self, File};
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

/// Long enough for a cold build on a busy machine.
const DEADLINE: Duration = Duration::from_secs(600);

/// The standard output of a command that must succeed. Its standard error is the test's.
pub fn succeed(command: &mut Command) -> String {
    let output = tempfile::NamedTempFile::new().unwrap();
    let mut child =
        command.stdin(Stdio::null()).stdout(File::create(output.path()).unwrap()).spawn().unwrap();
    let start = Instant::now();
    while child.try_wait().unwrap().is_none() && start.elapsed() < DEADLINE {
        thread::sleep(Duration::from_millis(10));
    }
    child.kill().unwrap();
    let status = child.wait().unwrap();
    assert!(status.success(), "{command:?} ended with {status} after {:?}", start.elapsed());
    fs::read_to_string(output.path()).unwrap()
}
