//! Starting an agent on another host.
//!
//! The remote shell sees one fixed command. The secret goes to its standard input, and all that the
//! user typed follows over the agent's link.

use std::{env, process::Stdio};

use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::Command,
};

use super::{job::Job, protocol::Network};
use crate::{
    Error, Result,
    net::codec,
    sys::process::{self, DescriptorLimit},
    text::escape,
};

pub(super) const VERSION: &str = env!("CARGO_PKG_VERSION");

/// How many bytes are kept from the end of ssh's standard error.
const TAIL: usize = 1024;

/// What an agent needs to connect to its parent.
#[derive(Serialize, Deserialize)]
pub(super) struct AgentStart {
    pub host: usize,
    pub parent: Vec<(String, u16)>,
    pub secret: String,
}

/// The words that come before the host.
pub(super) fn command(job: &Job) -> Result<Vec<String>> {
    // With many hosts at once, nobody could answer a prompt.
    let text = job.ssh.as_deref().unwrap_or("ssh -x -T -o BatchMode=yes");
    let words = shlex::split(text).filter(|words| !words.is_empty());
    words.ok_or_else(|| Error::config(format!("--ssh `{}` is empty or has an open quote", escape(text))))
}

/// The remote command: the binary that the user named, or else the one at our own path or in `PATH`.
pub(super) fn agent_command(job: &Job) -> Result<String> {
    let own = env::current_exe().ok().filter(|path| path.ends_with("rankwise"));
    // The login shell may be any, so the choice is left to `sh`.
    let choose = r#"test -x "$0" && exec "$0" "$@"; exec rankwise "$@""#;
    let binary = match (&job.agent, own.as_deref().and_then(|path| path.to_str())) {
        (Some(named), _) => vec![named.as_str()],
        (None, Some(own)) => vec!["sh", "-c", choose, own],
        (None, None) => vec!["rankwise"],
    };
    let words = ["exec"].into_iter().chain(binary).chain(["agent", VERSION]);
    shlex::try_join(words).map_err(|cause| Error::config(format!("the agent's path is unusable: {cause}")))
}

/// Kills a process group when dropped.
struct ProcessGroup(Option<u32>);

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        if let Some(leader) = self.0 {
            process::signal_group(leader, libc::SIGKILL);
        }
    }
}

/// Runs ssh to its end, and says why it ended, as the rest of a sentence that starts with the host's name.
/// Dropping this kills it.
pub(super) async fn run(
    network: Network,
    login: String,
    start: AgentStart,
    limit: DescriptorLimit,
) -> String {
    let Some((program, options)) = network.ssh.split_first() else { return "has no ssh command".into() };
    let mut command = Command::new(program);
    command.args(options).arg(login).arg(&network.agent).env_remove("RANKWISE_SECRET");
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    process::detach(command.as_std_mut(), limit, None);
    let program = escape(program);
    let mut child = match command.spawn() {
        Ok(child) => child,
        Err(cause) => return format!("did not start: cannot run `{program}`: {cause}"),
    };
    let mut group = ProcessGroup(child.id());
    if let Some(mut input) = child.stdin.take() {
        // If ssh is gone already, its status says more.
        let _ = input.write_all(&codec::encode(&start).unwrap_or_default()).await;
    }

    let (mut errors, mut tail, mut buffer) = (child.stderr.take(), Vec::new(), [0; TAIL]);
    let gather = async {
        while let Some(pipe) = &mut errors
            && let Ok(read @ 1..) = pipe.read(&mut buffer).await
        {
            tail.extend(&buffer[..read]);
            tail.drain(..tail.len().saturating_sub(TAIL));
        }
    };
    // A connection that ssh keeps for sharing holds the pipe open, so its end may never come.
    let status = {
        tokio::pin!(gather);
        tokio::select! {
            () = &mut gather => child.wait().await,
            status = child.wait() => {
                group.0 = None;
                let _ = tokio::time::timeout(std::time::Duration::from_millis(100), gather).await;
                status
            }
        }
    };
    group.0 = None;

    let tail = String::from_utf8_lossy(&tail);
    let stderr =
        escape(&Vec::from_iter(tail.lines().map(str::trim).filter(|line| !line.is_empty())).join("; "));
    let stderr = if stderr.is_empty() { stderr } else { format!(": {stderr}") };
    match status.ok().and_then(|status| status.code()) {
        Some(127) => {
            format!("has no rankwise binary (install it there, or give its path with --agent){stderr}")
        }
        Some(code) => format!("did not start: `{program}` exited with status {code}{stderr}"),
        None => format!("did not start: `{program}` was killed{stderr}"),
    }
}
