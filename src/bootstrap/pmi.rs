//! A client of PMI-1, for one value at each `init`.
//!
//! After `finalize`, MPICH's launcher no longer ends the job when a rank dies. So the last word waits until the
//! process exits, and is `abort` if it has failed.

use std::{
    io::{self, BufRead, Read},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net,
    },
    sync::{Mutex, OnceLock},
    time::{Duration, Instant},
};

use rustix::fs::{FileType, fstat};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
};

use super::variables::Variables;
use crate::{
    sys::{self, lock},
    text::escape,
};

/// This process's connection to the server, between exchanges.
struct Session {
    socket: net::UnixStream,
    /// A fork's exit must not end the session.
    pid: u32,
    exchanges: u64,
}

/// The longest that an exit waits for the launcher, for each of two things.
const PATIENCE: Duration = Duration::from_secs(2);

static SESSION: Mutex<Option<Session>> = Mutex::new(None);

/// Puts `ours` if there is one, waits for all ranks, and gets what was put, of up to `max_len` bytes.
/// It also learns the number of this rank's `program`, if the server knows it.
pub(super) async fn exchange(
    socket: net::UnixStream,
    ours: Option<&str>,
    program: &OnceLock<usize>,
    max_len: usize,
) -> io::Result<String> {
    socket.set_nonblocking(true)?;
    let mut client =
        PmiClient { stream: BufReader::new(UnixStream::from_std(socket)?), max_line: 2 * max_len as u64 };
    let exchanges = lock(&SESSION).take().map_or(0, |session| session.exchanges);
    if exchanges == 0 {
        client.ask("init pmi_version=1 pmi_subversion=1", "response_to_init").await.map_err(|cause| {
            let hint =
                "it serves each rank once, so for a second program set RANKWISE_ADDR and RANKWISE_SECRET";
            io::Error::other(format!("{cause}; {hint}"))
        })?;
    }
    let space = field(&client.ask("get_my_kvsname", "my_kvsname").await?, "kvsname")?;
    // A key cannot be put twice.
    let entry = format!("kvsname={space} key=rankwise-contact-{exchanges}");
    if let Some(value) = ours {
        client.ask(&format!("put {entry} value={value}"), "put_result").await?;
    }
    client.ask("barrier_in", "barrier_out").await?;
    let value = field(&client.ask(&format!("get {entry}"), "get_result").await?, "value")?;
    if let Ok(number) = field(&client.ask("get_appnum", "appnum").await?, "appnum")?.parse() {
        let _ = program.set(number);
    }
    let socket = client.stream.into_inner().into_std()?;
    *lock(&SESSION) = Some(Session { socket, pid: std::process::id(), exchanges: exchanges + 1 });
    sys::at_exit(|status| _ = end_session(status));
    Ok(value)
}

fn end_session(status: i32) -> io::Result<()> {
    // In a fork, a thread that no longer exists may hold the lock.
    let session = SESSION.try_lock().ok().and_then(|mut session| session.take());
    let Some(Session { socket, .. }) = session.filter(|session| session.pid == std::process::id()) else {
        return Ok(());
    };
    socket.set_nonblocking(false)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    // Slurm sees the status itself, and `--kill-on-bad-exit` says what follows.
    let command = if status != 0 && Variables::ours().is_under_hydra() {
        wait_for_output();
        format!("cmd=abort exitcode={status}\n")
    } else {
        "cmd=finalize\n".into()
    };
    rustix::net::send(&socket, command.as_bytes(), sys::SEND)?;
    // The server takes it badly if its answer finds the socket closed.
    io::BufReader::new(Read::take(&socket, 1024)).skip_until(b'\n')?;
    Ok(())
}

/// Waits until the launcher has read this process's last words, which an abort would cut off.
fn wait_for_output() {
    let began = Instant::now();
    let is_unread = |stream: BorrowedFd| {
        let is_pipe = fstat(stream).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode) == FileType::Fifo);
        is_pipe && rustix::io::ioctl_fionread(stream).is_ok_and(|bytes| bytes > 0)
    };
    while (is_unread(io::stdout().as_fd()) || is_unread(io::stderr().as_fd())) && began.elapsed() < PATIENCE {
        std::thread::sleep(Duration::from_millis(1));
    }
}

struct PmiClient {
    stream: BufReader<UnixStream>,
    max_line: u64,
}

impl PmiClient {
    /// Slurm takes each command from one read, so it goes in one write, and none before the last reply.
    async fn ask(&mut self, command: &str, expected: &str) -> io::Result<String> {
        self.stream.write_all(format!("cmd={command}\n").as_bytes()).await?;
        let mut reply = String::new();
        if (&mut self.stream).take(self.max_line).read_line(&mut reply).await? == 0 {
            return Err(io::Error::other("it hung up"));
        }
        let (name, code) = (field(&reply, "cmd")?, field(&reply, "rc").unwrap_or("0".into()));
        if reply.ends_with('\n') && name == expected && code == "0" {
            return Ok(reply);
        }
        // The rest of a reply may hold the secret.
        Err(io::Error::other(escape(&format!(
            "it answered {name} with rc={code}, and not a good {expected}"
        ))))
    }
}

fn field(reply: &str, key: &str) -> io::Result<String> {
    let value = reply.split_whitespace().find_map(|token| token.strip_prefix(key)?.strip_prefix('='));
    value.map(String::from).ok_or_else(|| io::Error::other(format!("its answer has no `{key}`")))
}
