//! The agents below this one.
//!
//! An agent starts at most [`FAN_OUT`] others. Each heads a run of consecutive hosts and starts the
//! rest of its run in the same way, so a command finds its host by number alone.

use std::{
    collections::HashMap,
    net::TcpListener,
    ops::{ControlFlow, Range},
    time::Duration,
};

use tokio::{
    sync::{
        mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
        oneshot, watch,
    },
    time::timeout,
};

use super::{
    late_nodes::{self, Arrival},
    link,
    protocol::{AddressedCommand, Command, Event, Hello, Login, Setup},
    runtime::{after, until},
    ssh::{self, AgentStart},
};
use crate::{
    Error, Result,
    config::{MAX_RANKS, Secret},
    net::{Connection, acceptor::Acceptor, handshake::Purpose, socket},
    sys::{Tasks, process::DescriptorLimit},
    text::seconds,
};

const FAN_OUT: usize = 32;

/// The host number of the first node that the job has no place for.
const FIRST_LATE_HOST: usize = MAX_RANKS;

/// How long ssh may run on after its agent's last event.
const SSH_EXIT: Duration = Duration::from_secs(2);

/// The answer to an authenticated agent: its setup, or why it is refused.
pub(super) type SetupReply = std::result::Result<Setup, String>;

/// What every branch shares.
#[derive(Clone)]
pub(super) struct Context {
    pub secret: Secret,
    pub limit: DescriptorLimit,
    pub events: UnboundedSender<Event>,
    pub suspended: watch::Receiver<bool>,
}

#[derive(Default)]
pub(super) struct Tree {
    /// The first host of each branch, ascending, and its queue of commands.
    routes: Vec<(usize, UnboundedSender<AddressedCommand>)>,
    branches: Tasks,
    /// The task that accepts agents. It ends with the job.
    accepting: Tasks,
    finished: watch::Sender<bool>,
}

impl Tree {
    /// Brings up the hosts below `setup.host`. They connect to `listener`, or to a port that we choose.
    pub fn start(setup: &Setup, listener: Option<TcpListener>, context: &Context) -> Result<Self> {
        let mut tree = Self::default();
        let takes_nodes = setup.network.takes_nodes && listener.is_some();
        if setup.below.is_empty() && !takes_nodes {
            return Ok(tree);
        }
        let listener = listener.map_or_else(|| listen(setup), Ok)?;
        let failed = |cause| Error::io("listen for agents", cause);
        let address = listener.local_addr().map_err(failed)?;
        let acceptor = Acceptor::new(
            tokio::net::TcpListener::from_std(listener).map_err(failed)?,
            context.secret.clone(),
        );
        let ips = socket::candidates(address.ip())?;
        let parent = Vec::from_iter(ips.iter().map(|ip| (ip.to_string(), address.port())));

        // Hosts that the user starts know only the root's address.
        let count = setup.below.len();
        let runs = runs(count, if matches!(setup.below.first(), Some(Some(_))) { FAN_OUT } else { count });
        let mut expected = HashMap::new();
        for Range { start: head, end } in runs {
            let host = setup.host + 1 + head;
            let (commands, inbox) = unbounded_channel();
            let (arrived, arrival) = oneshot::channel();
            let branch = Branch {
                setup: Setup {
                    host,
                    node: host,
                    below: setup.below[head + 1..end].to_vec(),
                    network: setup.network.clone(),
                    spec: setup.spec.clone(),
                    shape: setup.shape.clone(),
                },
                login: setup.below[head].clone(),
                start: AgentStart { host, parent: parent.clone(), secret: context.secret.expose().into() },
                finished: tree.finished.subscribe(),
            };
            tree.branches.spawn(branch.run(arrival, inbox, context.clone()));
            tree.routes.push((host, commands));
            expected.insert(host, Some(arrived));
        }
        let late = takes_nodes.then(|| tree.add_late_nodes(setup, context));
        tree.accepting.spawn(accept(acceptor, expected, late, setup.network.dead_after));
        Ok(tree)
    }

    /// Adds one branch for all the host numbers after those of `setup`, and returns where its agents go.
    fn add_late_nodes(&mut self, setup: &Setup, context: &Context) -> UnboundedSender<Arrival> {
        // No node can dial by such a number, so each of these knows that it is late.
        let first = Setup { host: FIRST_LATE_HOST, below: Vec::new(), ..setup.clone() };
        let ((commands, inbox), (late, arrivals)) = (unbounded_channel(), unbounded_channel());
        let context = context.clone();
        let serve = move |connection, setup, commands| {
            let context = context.clone();
            async move { _ = serve(connection, setup, commands, &context).await }
        };
        self.routes.push((first.host, commands));
        self.branches.spawn(late_nodes::run(first, arrivals, inbox, serve));
        late
    }

    /// Passes a command on to those that it concerns.
    pub fn forward(&mut self, addressed: &AddressedCommand) {
        let routes = match addressed.host {
            Some(host) => {
                let end = self.routes.partition_point(|(first, _)| *first <= host);
                &self.routes[end.saturating_sub(1)..end]
            }
            None => &self.routes,
        };
        for (_, commands) in routes {
            // The loss of a branch has been reported already.
            let _ = commands.send(addressed.clone());
        }
        if matches!(addressed, AddressedCommand { host: None, command: Command::Finish(_) }) {
            self.finished.send_replace(true);
            // A node that comes back for the next attempt must not be taken for a second one in this.
            self.accepting.abort_all();
        }
    }

    /// Waits until every branch is done or lost. Cancel safe.
    pub async fn ended(&mut self) {
        while self.branches.join_next().await.is_some() {}
    }
}

/// Cuts `count` hosts into at most `most` even runs.
fn runs(count: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    let runs = count.min(most);
    (0..runs).map(move |run| run * count / runs..(run + 1) * count / runs)
}

/// Whether the root itself starts `host`, in a job of `hosts` hosts that ssh starts.
pub(super) fn is_below_root(host: usize, hosts: usize) -> bool {
    runs(hosts - 1, FAN_OUT).any(|run| run.start + 1 == host)
}

fn listen(setup: &Setup) -> Result<TcpListener> {
    let ip = setup.network.interface.as_deref().map_or(Ok(socket::ANYWHERE), socket::address_on)?;
    socket::listen(ip, setup.network.ports.clone())
}

/// Hands each agent's connection to its branch, or else to `late`.
async fn accept(
    mut acceptor: Acceptor,
    mut expected: HashMap<usize, Option<oneshot::Sender<Connection>>>,
    late: Option<UnboundedSender<Arrival>>,
    dead_after: Option<Duration>,
) {
    // An agent dials all our addresses at once, and sends `Hello` on the one connection that it keeps.
    let mut dialled = Tasks::new();
    loop {
        let (mut connection, index) = tokio::select! {
            (stream, purpose) = acceptor.next() => {
                if let Purpose::Agent { index } = purpose
                    && socket::tune(&*stream, dead_after, None).is_ok()
                {
                    let mut connection = Connection::from(stream);
                    dialled.spawn(async move { connection.receive().await.map(|Hello| (connection, index)) });
                }
                continue;
            }
            Some(greeted) = dialled.join_next() => match greeted {
                Ok(Ok(kept)) => kept,
                _ => continue,
            },
        };
        let refusal = match expected.get_mut(&(index as usize)).map(Option::take) {
            Some(Some(branch)) if !branch.is_closed() => {
                let _ = branch.send(connection);
                continue;
            }
            Some(Some(_)) => format!("the job has given node {index} up"),
            Some(None) => format!("node {index} has joined already"),
            None => format!("the job has no node {index}"),
        };
        match &late {
            Some(late) if index > 0 => _ = late.send((connection, index as usize)),
            _ => _ = connection.send(&SetupReply::Err(refusal)).await,
        }
    }
}

struct Branch {
    setup: Setup,
    login: Option<Login>,
    start: AgentStart,
    finished: watch::Receiver<bool>,
}

impl Branch {
    async fn run(
        self,
        arrival: oneshot::Receiver<Connection>,
        commands: UnboundedReceiver<AddressedCommand>,
        context: Context,
    ) {
        let Self { setup, login, start, mut finished } = self;
        let (host, below, network) = (setup.host, setup.below.len(), setup.network.clone());
        let lose = |problem| _ = context.events.send(Event::Lost { host, below, problem });

        let mut ssh = Tasks::new();
        if let Some(login) = login {
            ssh.spawn(ssh::run(network.clone(), login, start, context.limit));
        }
        let connection = tokio::select! {
            biased;
            Ok(connection) = arrival => connection,
            Some(Ok(problem)) = ssh.join_next() => return lose(problem),
            () = until(after(network.join_timeout)) => {
                return lose(format!("did not join within {}", seconds(network.join_timeout)));
            }
            () = async { _ = finished.wait_for(|finished| *finished).await } => return,
        };
        if serve(connection, setup, commands, &context).await {
            let _ = timeout(SSH_EXIT, ssh.join_next()).await;
        }
    }
}

/// Passes commands to an agent, and its events up. Returns whether it has ended well; if not, its loss is reported.
async fn serve(
    mut connection: Connection,
    setup: Setup,
    commands: UnboundedReceiver<AddressedCommand>,
    context: &Context,
) -> bool {
    let (host, below, dead_after) = (setup.host, setup.below.len(), setup.network.dead_after);
    let pass_up = |event| match !matches!(event, Event::Done) && context.events.send(event).is_ok() {
        true => ControlFlow::Continue(()),
        false => ControlFlow::Break(()),
    };
    let problem = match connection.send(&SetupReply::Ok(setup)).await {
        Err(cause) => format!("hung up: {cause}"),
        Ok(()) => match link::run(connection, dead_after, context.suspended.clone(), commands, pass_up).await
        {
            Ok(()) => return true,
            Err(problem) => format!("was lost: its agent {problem}"),
        },
    };
    let _ = context.events.send(Event::Lost { host, below, problem });
    false
}
