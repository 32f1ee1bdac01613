//! One host's agent: it obeys the orders for its host, and passes on those for the hosts below.

use std::{net::TcpListener, time::Duration};

use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{
        mpsc::{UnboundedReceiver, UnboundedSender},
        watch,
    },
};

use super::{
    after,
    protocol::{Command, Event, Order, Report, Route, Setup},
    ranks::Ranks,
    tree::{Context, Tree},
    until,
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
    /// Where the hosts below call, if the user chose it.
    pub door: Option<TcpListener>,
    pub route: Option<Route>,
    pub events: UnboundedSender<Event>,
    /// Tells this agent's links when to expect no heartbeat.
    pub suspended: watch::Sender<bool>,
}

impl Agent {
    /// Serves until the job is over, and returns its report unless `orders` ended first. Dropping
    /// this kills the ranks and cuts off the hosts below, which kill theirs.
    pub async fn serve(self, mut orders: UnboundedReceiver<Order>) -> Result<Option<Report>> {
        let Self { setup, secret, limit, door, route, events, suspended } = self;
        let host = setup.host;
        let tell = |event| _ = events.send(event);
        let mut exits = signal(SignalKind::child()).map_err(|cause| Error::io("watch processes", cause))?;
        let context = Context { secret, limit, events: events.clone(), suspended: suspended.subscribe() };
        let mut tree = match Tree::grow(&setup, door, &context) {
            Ok(tree) => {
                tell(Event::Ready { host, name: sys::host_name(), route });
                tree
            }
            Err(error) => {
                tell(Event::Failed { host, problem: error.to_string(), status: 1 });
                Tree::default()
            }
        };
        let mut ranks = Ranks::new(host, setup.recipe, context);

        let (mut report, mut linger) = (None, None);
        loop {
            let over = report.is_some();
            let order = tokio::select! {
                order = orders.recv() => order,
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
            let Some(order) = order else { return Ok(None) };
            if order.host != Some(host) {
                tree.forward(&order);
            }
            if order.host.is_some_and(|other| other != host) {
                continue;
            }
            match order.command {
                Command::Start(start) => ranks.start(start),
                Command::Signal(signal) => ranks.signal(signal),
                Command::Interrupt(signal) => ranks.interrupt(signal),
                Command::Kill(rank) => ranks.kill(rank),
                Command::Suspend => {
                    suspended.send_replace(true);
                    ranks.signal(libc::SIGSTOP);
                    tell(Event::Suspended);
                }
                Command::Resume => {
                    suspended.send_replace(false);
                    ranks.signal(libc::SIGCONT);
                }
                Command::Written(source) => ranks.written(source),
                Command::Input(bytes) => ranks.input(bytes),
                Command::Pmi(batch) => _ = ranks.services.as_ref().map(|services| services.pmi.learn(batch)),
                Command::Finish(last) => {
                    (report, linger) = (Some(last), after(LINGER));
                    ranks.wind_down();
                }
            }
        }
        tell(Event::Done);
        Ok(report)
    }
}
