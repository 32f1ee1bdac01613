//! An agent in a process of its own: started by ssh, or by the user as a node other than 0.

use std::{
    io::Read,
    net::SocketAddr,
    ops::ControlFlow,
    os::fd::{AsFd, OwnedFd},
    time::Duration,
};

use tokio::{
    sync::{mpsc::unbounded_channel, watch},
    time::timeout,
};

use super::{
    agent::Agent,
    job::Job,
    layout::Layout,
    link,
    protocol::{AddressedCommand, Command, Event, Hello, LaunchSpec, Route, Setup, Summary},
    runtime::run_on_own_thread,
    signals::{STOPPING, Signals},
    ssh::{AgentStart, VERSION},
    tree::SetupReply,
};
use crate::{
    Config, Error, ErrorKind, Result,
    config::Secret,
    net::{
        Connection, codec,
        handshake::{Purpose, Refusal},
        retry::{Backoff, within},
        socket,
    },
    sys::process::DescriptorLimit,
    text::{escape, list, seconds, signal_name},
};

/// How long one attempt to dial the launcher may take.
const DIAL: Duration = Duration::from_secs(15);

/// An agent's connection to the one above it.
struct Parent {
    connection: Connection,
    route: Route,
    /// For setting keepalives, once the parent has said how long it may be silent.
    socket: OwnedFd,
}

/// The far end of ssh, for a launcher of `version`. This is `rankwise agent`: it is for the binary only,
/// and may change in any release.
pub fn serve_as_agent(version: &str) -> Result<i32> {
    if version != VERSION {
        let theirs = escape(version);
        return Err(Error::config(format!("this host has rankwise {VERSION}, but the launcher is {theirs}")));
    }
    let mut input = Vec::new();
    let read = std::io::stdin().take(1 << 20).read_to_end(&mut input);
    run_on_own_thread(|| async move {
        let start = read.and(codec::read::<AgentStart>(&mut &input[..]).await);
        let start = start
            .map_err(|cause| Error::io("read the launcher's message; --ssh must pass input on", cause))?;
        let secret = Secret::new(start.secret);
        let parent = dial(&start.parent, &secret, start.host, DIAL).await.map_err(|problem| {
            let tried = list(start.parent.iter().map(|(ip, port)| format!("{ip} port {port}")));
            lost(format!(
                "cannot call the launcher back at {tried}: {problem}; see --interface and --port-range"
            ))
        })?;
        serve(parent, secret, &mut Signals::catch(&[])?, |_| Ok(())).await.map(|_| 0)
    })
}

/// The secret of a job whose launchers are started by hand.
pub(super) fn shared_secret(config: &Config) -> Result<Secret> {
    let missing = "--nnodes needs RANKWISE_SECRET, set to the same long random text on every node";
    config.secret.clone().ok_or_else(|| Error::config(missing))
}

/// Serves as node `node`, waiting for node 0 to come up at `addr`.
pub(super) async fn join(job: &Job, layout: Layout, node: usize, addr: &str) -> Result<i32> {
    let mut signals = Signals::catch(&[])?;
    loop {
        let summary = join_once(job, &layout, node, addr, &mut signals).await?;
        for line in &summary.lines {
            eprintln!("rankwise: {}", escape(line));
        }
        if !summary.restart {
            return Ok(summary.status);
        }
    }
}

async fn join_once(
    job: &Job,
    layout: &Layout,
    node: usize,
    addr: &str,
    signals: &mut Signals,
) -> Result<Summary> {
    let config = Config::from_env()?;
    let secret = shared_secret(&config)?;
    let (host, port) = socket::split_address(addr)?;
    let root = [(host.to_owned(), port)];
    let join_timeout = job.timeout.map_or(config.timeout, |limit| limit.min(config.timeout));
    let attempt = |left: Duration| dial(&root, &secret, node, left.clamp(Duration::from_secs(1), DIAL));
    let backoff = Backoff::new(join_timeout, Duration::from_millis(500));
    let dialled = tokio::select! {
        dialled = backoff.run(attempt, |refusal| matches!(refusal, Refusal::Io(_))) => dialled,
        signal = signals.next_stop() => {
            let line = format!("stopped by {} while waiting for node 0", signal_name(signal));
            return Ok(Summary { status: 128 + signal, lines: vec![line], restart: false });
        }
    };
    let parent = dialled.map_err(|refusal| match refusal {
        Refusal::Io(_) => Error::new(
            ErrorKind::Timeout,
            format!("node 0 did not come up at {} within {}: {refusal}", escape(addr), seconds(join_timeout)),
        ),
        _ => Error::config(format!("node 0 at {}: {refusal}", escape(addr))),
    })?;

    // Each node runs its own command line, which may name its own files.
    let adapt = |setup: &mut Setup| {
        setup.spec = LaunchSpec { dirs: Vec::new(), ..LaunchSpec::of(job) };
        let (ours, theirs) = (layout.shape(), escape(&setup.shape));
        if ours == setup.shape {
            Ok(())
        } else {
            Err(format!("node {node} expects {ours}, but node 0 has {theirs}"))
        }
    };
    serve(parent, secret, signals, adapt).await
}

async fn dial(
    parent: &[(String, u16)],
    secret: &Secret,
    host: usize,
    limit: Duration,
) -> Result<Parent, Refusal> {
    let attempt = async {
        let stream = socket::dial_any(parent, secret, Purpose::Agent { index: host as u32 }).await?;
        let (peer, own) = (stream.peer_addr()?, stream.local_addr()?.ip());
        let (ip, zone) = (peer.ip(), if let SocketAddr::V6(peer) = peer { peer.scope_id() } else { 0 });
        let socket = stream.as_fd().try_clone_to_owned()?;
        let mut connection = Connection::from(stream);
        // The parent may have answered at several addresses. This says which connection we keep.
        connection.send(&Hello).await?;
        Ok(Parent {
            connection,
            route: Route { ip, zone, within_host: ip == own || ip.is_loopback(), from: own.to_canonical() },
            socket,
        })
    };
    within(limit, attempt).await
}

fn lost(message: String) -> Error {
    Error::new(ErrorKind::RankLost, message)
}

/// Runs an agent for `parent`. If `adapt` objects to the setup, the job fails with its message.
async fn serve(
    Parent { mut connection, route, socket }: Parent,
    secret: Secret,
    signals: &mut Signals,
    adapt: impl FnOnce(&mut Setup) -> Result<(), String>,
) -> Result<Summary> {
    let reply = timeout(DIAL, connection.receive::<SetupReply>()).await.ok().and_then(Result::ok);
    let reply = reply.ok_or_else(|| lost("the launcher ended before the job began".into()))?;
    let mut setup = reply.map_err(|refusal| Error::config(escape(&refusal)))?;
    let (host, dead_after) = (setup.host, setup.network.dead_after);
    let (events, outgoing) = unbounded_channel();
    let (commands, inbox) = unbounded_channel();
    if let Err(problem) = adapt(&mut setup) {
        // The job has not counted on this node.
        if host != setup.node {
            return Err(Error::config(problem));
        }
        let _ = events.send(Event::Failed { host, problem, status: 2 });
    }

    socket::tune(&socket, dead_after, None).map_err(|cause| Error::io("keep the connection alive", cause))?;
    drop(socket);
    let (suspended, is_suspended) = watch::channel(false);
    let limit = DescriptorLimit::raise();
    let agent = Agent {
        setup,
        secret,
        limit,
        agent_listener: None,
        route: Some(route),
        events: events.clone(),
        suspended,
    }
    .serve(inbox);
    let deliver = |addressed| {
        let _ = commands.send(addressed);
        ControlFlow::Continue(())
    };
    // The parent hangs up once it has our last event. If we hung up first, a TCP reset could discard that event.
    let link = link::run(connection, dead_after, is_suspended, outgoing, deliver);
    tokio::pin!(agent, link);
    let mut summary = None;
    loop {
        tokio::select! {
            ended = &mut link => {
                let problem = ended.err().unwrap_or_default();
                return summary.flatten().ok_or_else(|| lost(format!("the launcher {problem}, so the ranks here were killed")));
            }
            served = &mut agent, if summary.is_none() => summary = Some(served?),
            signal = signals.next() => match STOPPING.contains(&signal) {
                true => _ = events.send(Event::Interrupted { host, signal }),
                false => _ = commands.send(AddressedCommand { host: Some(host), command: Command::Signal(signal) }),
            },
        }
    }
}
