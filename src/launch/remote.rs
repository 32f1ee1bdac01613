//! An agent in a process of its own: started by ssh, or by the user as a node other than 0.

use std::{io::Read, time::Duration};

use tokio::{
    net::TcpStream,
    sync::{mpsc::unbounded_channel, watch},
    time::{sleep, timeout},
};

use super::{
    after,
    agent::Agent,
    job::Job,
    layout::Layout,
    link,
    protocol::{Command, Event, Order, Recipe, Report, Route, Setup},
    run_apart,
    signals::{STOPPING, Signals},
    ssh::{Ticket, VERSION},
    tree::Welcome,
    until,
};
use crate::{
    Config, Error, ErrorKind, Result,
    config::Secret,
    net::{
        codec,
        handshake::{Purpose, Refusal},
        socket,
    },
    sys::process::DescriptorLimit,
    text::{escape, list, seconds},
};

/// How long one attempt to call the launcher may take.
const CALL: Duration = Duration::from_secs(15);

/// The far end of ssh, for a launcher of `version`. This is `rankwise agent`: it serves the binary only,
/// and may change in any release.
pub fn serve_as_agent(version: &str) -> Result<i32> {
    if version != VERSION {
        let theirs = escape(version);
        return Err(Error::config(format!("this host has rankwise {VERSION}, but the launcher is {theirs}")));
    }
    let mut input = Vec::new();
    let read = std::io::stdin().take(1 << 20).read_to_end(&mut input);
    run_apart(|| async move {
        let ticket = read.and(codec::read::<Ticket>(&mut &input[..]).await);
        let ticket = ticket
            .map_err(|cause| Error::io("read the launcher's message; --ssh must pass input on", cause))?;
        let secret = Secret::new(ticket.secret);
        let stream = call(&ticket.parent, &secret, ticket.host).await.map_err(|(problem, _)| {
            let tried = list(ticket.parent.iter().map(|(ip, port)| format!("{ip} port {port}")));
            lost(format!(
                "cannot call the launcher back at {tried}: {problem}; see --interface and --port-range"
            ))
        })?;
        serve(stream, secret, |_| Ok(())).await.map(|_| 0)
    })
}

/// The secret of a job whose launchers are started by hand.
pub(super) fn shared_secret(config: &Config) -> Result<Secret> {
    let missing = "--nnodes needs RANKWISE_SECRET, set to the same long random text on every node";
    config.secret.clone().ok_or_else(|| Error::config(missing))
}

/// Serves as node `node`, waiting for node 0 to come up at `addr`.
pub(super) async fn join(job: &Job, layout: Layout, node: usize, addr: &str) -> Result<i32> {
    loop {
        let report = join_once(job, &layout, node, addr).await?;
        report.lines.iter().for_each(|line| eprintln!("rankwise: {}", escape(line)));
        if !report.again {
            return Ok(report.status);
        }
    }
}

async fn join_once(job: &Job, layout: &Layout, node: usize, addr: &str) -> Result<Report> {
    let config = Config::from_env()?;
    let secret = shared_secret(&config)?;
    let (host, port) = socket::split_address(addr)?;
    let root = [(host.to_owned(), port)];
    let mut last = "no answer".to_owned();
    let keep_calling = async {
        let mut pause = Duration::from_millis(10);
        loop {
            match call(&root, &secret, node).await {
                Ok(stream) => return Ok(stream),
                Err((problem, true)) => last = problem,
                Err((problem, false)) => {
                    return Err(Error::config(format!("node 0 at {}: {problem}", escape(addr))));
                }
            }
            sleep(pause).await;
            pause = (2 * pause).min(Duration::from_millis(500));
        }
    };
    let patience = job.timeout.map_or(config.timeout, |limit| limit.min(config.timeout));
    let called = tokio::select! {
        stream = keep_calling => Some(stream?),
        () = until(after(patience)) => None,
    };
    let late = || format!("node 0 did not come up at {} within {}: {last}", escape(addr), seconds(patience));
    let stream = called.ok_or_else(|| Error::new(ErrorKind::Timeout, late()))?;

    // Each node runs its own command line, which may name its own files.
    let adapt = |setup: &mut Setup| {
        setup.recipe = Recipe { dir: None, ..Recipe::of(job) };
        let (ours, theirs) = (layout.shape(), escape(&setup.shape));
        if ours == setup.shape {
            Ok(())
        } else {
            Err(format!("node {node} expects {ours}, but node 0 has {theirs}"))
        }
    };
    serve(stream, secret, adapt).await
}

/// An error says whether it may pass.
async fn call(parent: &[(String, u16)], secret: &Secret, host: usize) -> Result<TcpStream, (String, bool)> {
    let call = async {
        let mut stream = socket::dial_any(parent, secret, Purpose::Agent { index: host as u32 }).await?;
        // The parent may have answered at several addresses. This says which connection we keep.
        tokio::io::AsyncWriteExt::write_u8(&mut stream, 0).await?;
        Ok(stream)
    };
    match timeout(CALL, call).await {
        Ok(called) => {
            called.map_err(|refusal: Refusal| (refusal.to_string(), matches!(refusal, Refusal::Io(_))))
        }
        Err(_) => Err((format!("no answer in {}", seconds(CALL)), true)),
    }
}

fn lost(message: String) -> Error {
    Error::new(ErrorKind::RankLost, message)
}

/// Runs an agent over `stream`. If `adapt` objects to the setup, the job fails with its message.
async fn serve(
    mut stream: TcpStream,
    secret: Secret,
    adapt: impl FnOnce(&mut Setup) -> Result<(), String>,
) -> Result<Report> {
    let welcome = timeout(CALL, codec::read::<Welcome>(&mut stream)).await.ok().and_then(Result::ok);
    let welcome = welcome.ok_or_else(|| lost("the launcher ended before the job began".into()))?;
    let mut setup = welcome.map_err(|refusal| Error::config(escape(&refusal)))?;
    let (host, dead_after) = (setup.host, setup.network.dead_after);
    let (events, outgoing) = unbounded_channel();
    let (orders, inbox) = unbounded_channel();
    if let Err(problem) = adapt(&mut setup) {
        let _ = events.send(Event::Failed { host, problem, status: 2 });
    }

    let ends = stream.peer_addr().and_then(|peer| Ok((peer.ip(), stream.local_addr()?.ip())));
    let route = ends.ok().map(|(ip, own)| Route { ip, within_host: ip == own });
    let mut signals = Signals::catch(&[])?;
    let (suspended, is_suspended) = watch::channel(false);
    let limit = DescriptorLimit::raise();
    let agent =
        Agent { setup, secret, limit, door: None, route, events: events.clone(), suspended }.serve(inbox);
    let deliver = |order| {
        let _ = orders.send(order);
        true
    };
    // The parent hangs up once it has our last event. Were we first, a reset could destroy it.
    let link = link::carry(stream, dead_after, is_suspended, outgoing, deliver);
    tokio::pin!(agent, link);
    let mut report = None;
    loop {
        tokio::select! {
            ended = &mut link => {
                let problem = ended.err().unwrap_or_default();
                return report.flatten().ok_or_else(|| lost(format!("the launcher {problem}, so the ranks here were killed")));
            }
            served = &mut agent, if report.is_none() => report = Some(served?),
            signal = signals.next() => match STOPPING.contains(&signal) {
                true => _ = events.send(Event::Interrupted { host, signal }),
                false => _ = orders.send(Order { host: Some(host), command: Command::Signal(signal) }),
            },
        }
    }
}
