//! Starting an agent on another host.
//!
//! The remote shell sees one fixed command. The secret goes to its standard input, and all that the
//! user typed follows over the agent's link.

use std::{process::Stdio, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::Command,
};

use super::{
    directory,
    job::{Job, split_command},
    protocol::{Login, Network},
};
use crate::{
    Error, Result,
    net::{codec, retry::Backoff},
    sys::{
        self,
        process::{self, DescriptorLimit, Keys},
    },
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
    split_command("--ssh", job.ssh.as_deref().unwrap_or("ssh -x -T -o BatchMode=yes"))
}

/// The remote command: the binary that the user named, or else the one at our own path or in `PATH`.
pub(super) fn agent_command(job: &Job) -> Result<String> {
    let paths = directory::program_paths();
    let is_rankwise = paths.last().is_some_and(|path| path.ends_with("rankwise"));
    let own = Vec::from_iter(paths.iter().filter(|_| is_rankwise).filter_map(|path| path.to_str()));
    // The login shell may be any, so the choice is left to `sh`.
    let choose =
        r#"p=$1; shift; for f in "$p" "$0"; do test -x "$f" && exec "$f" "$@"; done; exec rankwise "$@""#;
    let binary = match (&job.agent, &own[..]) {
        (Some(named), _) => vec![named.as_str()],
        (None, [typed, resolved]) => vec!["sh", "-c", choose, typed, resolved],
        (None, [only]) => vec!["sh", "-c", choose, only, only],
        (None, _) => vec!["rankwise"],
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
pub(super) async fn run(network: Network, login: Login, start: AgentStart, limit: DescriptorLimit) -> String {
    // The last attempt needs time too.
    let mut backoff = Backoff::new(network.join_timeout / 2, Duration::from_secs(2));
    loop {
        let problem = run_once(&network, &login, &start, limit).await;
        if !was_turned_away(&problem) || !backoff.wait().await {
            return problem;
        }
        // Logins that were turned away together must not return together.
        let [spread] = sys::random().unwrap_or_default();
        tokio::time::sleep(Duration::from_millis(50 + 2 * u64::from(spread))).await;
    }
}

/// Whether a server, the host's or a jump host's, had too many logins at once (`MaxStartups`, `MaxSessions`).
/// No command has run then. ssh exits with 255 for every failure, so only its words tell.
fn was_turned_away(problem: &str) -> bool {
    const BUSY: [&str; 6] = [
        "_exchange_identification",
        "banner exchange",
        "MaxStartups",
        "Connection closed by ",
        "Connection reset by ",
        "Session open refused",
    ];
    // A failure at or behind a jump host ends in the same words as a busy one.
    const OTHER: [&str; 9] = [
        "Permission denied",
        "Host key verification failed",
        "Could not resolve",
        "connect to host",
        "open failed",
        "not found",
        "invalid format",
        "Read from remote host",
        "client_loop",
    ];
    let says = |words: &&str| problem.contains(words);
    problem.contains("exited with status 255") && BUSY.iter().any(says) && !OTHER.iter().any(says)
}

async fn run_once(network: &Network, login: &Login, start: &AgentStart, limit: DescriptorLimit) -> String {
    let Some((program, options)) = network.ssh.split_first() else { return "has no ssh command".into() };
    let mut command = Command::new(program);
    command.args(options);
    if let Some(port) = login.port {
        command.args(["-p", &port.to_string()]);
    }
    command.arg(&login.name).arg(&network.agent).env_remove("RANKWISE_SECRET");
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    process::detach(command.as_std_mut(), Keys::None, limit, None);
    let program = escape(program);
    let mut child = match command.spawn() {
        Ok(child) => child,
        Err(cause) => return format!("did not start: cannot run `{program}`: {cause}"),
    };
    let mut group = ProcessGroup(child.id());
    if let Some(mut input) = child.stdin.take() {
        // If ssh is gone already, its status says more.
        let _ = input.write_all(&codec::encode(start).unwrap_or_default()).await;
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
                let _ = tokio::time::timeout(Duration::from_millis(100), gather).await;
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
