//! A client of PMI-1, for one value.

use std::{io, sync::OnceLock};

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
};

use crate::text::escape;

const KEY: &str = "rankwise-contact";

/// Puts `ours` if there is one, waits for all ranks, and gets what was put, of up to `max_len` bytes. The server
/// then hangs up. It also learns the number of this rank's `program`, if the server knows it.
pub(super) async fn exchange(
    socket: std::os::unix::net::UnixStream,
    ours: Option<&str>,
    program: &OnceLock<usize>,
    max_len: usize,
) -> io::Result<String> {
    socket.set_nonblocking(true)?;
    let mut client =
        PmiClient { stream: BufReader::new(UnixStream::from_std(socket)?), max_line: 2 * max_len as u64 };
    client.ask("init pmi_version=1 pmi_subversion=1", "response_to_init").await.map_err(|cause| {
        let hint = "it serves each rank once, so for a second `init` set RANKWISE_ADDR and RANKWISE_SECRET";
        io::Error::other(format!("{cause}; {hint}"))
    })?;
    let space = field(&client.ask("get_my_kvsname", "my_kvsname").await?, "kvsname")?;
    if let Some(value) = ours {
        client.ask(&format!("put kvsname={space} key={KEY} value={value}"), "put_result").await?;
    }
    client.ask("barrier_in", "barrier_out").await?;
    let value = field(&client.ask(&format!("get kvsname={space} key={KEY}"), "get_result").await?, "value")?;
    if let Ok(number) = field(&client.ask("get_appnum", "appnum").await?, "appnum")?.parse() {
        let _ = program.set(number);
    }
    // Without this, MPICH's launcher takes our exit for a crash and kills the others.
    client.ask("finalize", "finalize_ack").await?;
    Ok(value)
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
