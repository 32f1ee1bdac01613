//! The agents of nodes for which the tree has no branch: new ones, and those that have been started again.
//!
//! Each gets a host number that the job has never used, so nothing of an earlier agent can be taken for its own.

use std::ops::ControlFlow;

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::protocol::{AddressedCommand, Command, Setup};
use crate::{net::Connection, ordered::Map, sys::Tasks};

/// An agent's connection, and the number that its node claims.
pub(super) type Arrival = (Connection, usize);

/// Runs `serve` for each node that arrives, with a setup like `first` and the commands for its host, until the job
/// is over and all have ended.
pub(super) async fn run<F: Future<Output = ()> + Send + 'static>(
    first: Setup,
    mut arrivals: UnboundedReceiver<Arrival>,
    mut commands: UnboundedReceiver<AddressedCommand>,
    serve: impl Fn(Connection, Setup, UnboundedReceiver<AddressedCommand>) -> F,
) {
    let (mut nodes, mut routes, mut host) = (Tasks::new(), Map::default(), first.host);
    loop {
        tokio::select! {
            Some((connection, node)) = arrivals.recv() => {
                let (route, inbox) = unbounded_channel();
                routes.insert(host, route);
                let serving = serve(connection, Setup { host, node, ..first.clone() }, inbox);
                nodes.spawn(async move {
                    serving.await;
                    host
                });
                host += 1;
            }
            Some(Ok(ended)) = nodes.join_next() => {
                routes.remove(&ended);
            }
            Some(addressed) = commands.recv() => if forward(&routes, addressed).is_break() {
                break;
            },
            else => break,
        }
    }
    // Output is acknowledged until the last agent is done.
    while !nodes.is_empty() {
        tokio::select! {
            _ = nodes.join_next() => {}
            Some(addressed) = commands.recv() => {
                let _ = forward(&routes, addressed);
            }
        }
    }
}

/// Breaks if the command ends the job.
fn forward(
    routes: &Map<usize, UnboundedSender<AddressedCommand>>,
    addressed: AddressedCommand,
) -> ControlFlow<()> {
    for (_, route) in routes.iter().filter(|(host, _)| addressed.host.is_none_or(|only| only == **host)) {
        let _ = route.send(addressed.clone());
    }
    match addressed {
        AddressedCommand { host: None, command: Command::Finish(_) } => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    }
}
