//! One host's agent: it carries out the commands for its host, and passes on those for the hosts below.

use std::{net::TcpListener, time::Duration};

use tokio::sync::{
    mpsc::{UnboundedReceiver, UnboundedSender},
    watch,
};

use super::{
    protocol::{AddressedCommand, Command, Event, Route, Setup, Summary},
    ranks::Ranks,
    runtime::{after, until},
    signals::catch_one,
    tree::{Context, Tree},
};
use crate::{
    Error, Result,
    config::Secret,
    sys::{self, process::DescriptorLimit},
};

/// How long the ranks' children may go on writing once the job is over, as a `tee` would.
const LINGER: Duration = Duration::from_millis(500);

pub(super) struct Agent {
    pub setup: Setup,
    pub secret: Secret,
    pub limit: DescriptorLimit,
    /// Where the hosts below connect, if the user chose it.
    pub agent_listener: Option<TcpListener>,
    pub route: Option<Route>,
    pub events: UnboundedSender<Event>,
    /// Tells this agent's links when to expect no heartbeat.
    pub suspended: watch::Sender<bool>,
}

impl Agent {
    /// Serves until the job is over, and returns its summary unless `commands` ended first. Dropping
    /// this kills the ranks and cuts off the hosts below, which kill theirs.
    pub async fn serve(self, mut commands: UnboundedReceiver<AddressedCommand>) -> Result<Option<Summary>> {
        let Self { setup, secret, limit, agent_listener, route, events, suspended } = self;
        let host = setup.host;
        let emit = |event| _ = events.send(event);
        let mut exits = catch_one(libc::SIGCHLD).map_err(|cause| Error::io("watch processes", cause))?;
        let context = Context { secret, limit, events: events.clone(), suspended: suspended.subscribe() };
        let mut tree = match Tree::start(&setup, agent_listener, &context) {
            Ok(tree) => {
                emit(Event::Ready { host, node: setup.node, name: sys::host_name(), route });
                tree
            }
            Err(error) => {
                emit(Event::Failed { host, problem: error.to_string(), status: 1 });
                Tree::default()
            }
        };
        let mut ranks = Ranks::new(host, setup.spec, context);

        let (mut summary, mut linger) = (None, None);
        loop {
            let over = summary.is_some();
            let addressed = tokio::select! {
                addressed = commands.recv() => addressed,
                _ = exits.recv() => {
                    ranks.look_for_exits();
                    continue;
                }
                more = ranks.advance(), if !ranks.is_idle() || linger.is_some() => {
                    if !more {
                        linger = None;
                        ranks.clear();
                    }
                    continue;
                }
                () = until(linger) => {
                    linger = None;
                    ranks.clear();
                    continue;
                }
                () = tree.ended(), if over && ranks.is_idle() && linger.is_none() => break,
            };
            let Some(addressed) = addressed else { return Ok(None) };
            if addressed.host != Some(host) {
                tree.forward(&addressed);
            }
            if addressed.host.is_some_and(|other| other != host) {
                continue;
            }
            match addressed.command {
                Command::Start(start) => ranks.start(start),
                Command::Signal(signal) => ranks.signal(signal),
                Command::Interrupt(signal) => ranks.interrupt(signal),
                Command::Kill(rank) => ranks.kill(rank),
                Command::Release(rank) => ranks.release(rank),
                Command::Probe => emit(Event::Alive(host)),
                Command::CheckTraced { rank, pid } => {
                    if sys::process::is_traced(pid) {
                        emit(Event::Traced(rank));
                    }
                }
                Command::Suspend => {
                    suspended.send_replace(true);
                    ranks.signal(libc::SIGSTOP);
                    emit(Event::Suspended);
                }
                Command::Resume => {
                    suspended.send_replace(false);
                    ranks.signal(libc::SIGCONT);
                }
                Command::Written(source) => ranks.written(source),
                Command::Input(bytes) => ranks.input(bytes),
                Command::Pmi(batch) => {
                    if let Some(services) = &ranks.services {
                        services.pmi.receive(batch);
                    }
                }
                Command::Finish(last) => {
                    (summary, linger) = (Some(last), after(LINGER));
                    ranks.drain();
                }
            }
        }
        emit(Event::Done);
        Ok(summary)
    }
}
