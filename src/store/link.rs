//! The connections between stores. Each opens when it is first needed, so a job that has no use for
//! the store pays nothing.

use std::{io, ops::ControlFlow};

use tokio::net::UnixListener;

use super::{Failure, Requests, Store};
use crate::{
    config::Secret,
    net::{
        Connection,
        acceptor::Acceptor,
        connection::Lost,
        handshake::{Purpose, Refusal},
        record::Damage,
        retry::{dial_local, retry},
        socket,
    },
    sys::{self, Tasks},
};

/// The connection from a cache to the origin.
pub(crate) struct Uplink {
    /// The socket of this host's agent, which is tried first.
    pub agent: Option<String>,
    pub coordinator: Vec<(String, u16)>,
    pub secret: Secret,
    /// The failure to report if the other end hangs up, in place of "out of reach".
    pub loss: Option<Failure>,
}

impl Uplink {
    /// Sends the requests of `store`, and closes it when the connection fails.
    pub async fn run(self, store: Store, mut requests: Requests) {
        let Some(first) = requests.recv().await else { return };
        let forward = async {
            let mut connection = self.dial().await?;
            connection.send(&first).await?;
            let deliver = |reply| {
                store.on_reply(reply);
                ControlFlow::Continue(())
            };
            match connection.run(&mut requests, None, deliver).await {
                Err(Lost::Io(cause)) => Err(cause.into()),
                _ => Ok::<_, Refusal>(()),
            }
        };
        let cause = forward.await.err().unwrap_or(Refusal::Io(io::ErrorKind::BrokenPipe.into()));
        let is_known = matches!(&cause, Refusal::Io(cause) if sys::is_out_of_descriptors(cause) || Damage::of(cause).is_some());
        let unreachable = Failure::Closed(format!("the job's store is out of reach: {cause}"));
        store.close(self.loss.filter(|_| !is_known).unwrap_or(unreachable));
    }

    async fn dial(&self) -> Result<Connection, Refusal> {
        // A rank in a container of its own may not reach the agent.
        if let Some(agent) = &self.agent
            && let Ok(socket) = dial_local(&format!("\0{agent}"), &self.secret, Purpose::Store).await
        {
            return Ok(socket.into());
        }
        Ok(retry(|| socket::dial_any(&self.coordinator, &self.secret, Purpose::Store)).await?.into())
    }
}

/// Answers a cache until it hangs up.
pub(crate) async fn serve(store: Store, connection: Connection) {
    let (peer, mut replies) = store.connect();
    let deliver = |request| {
        peer.request(request);
        ControlFlow::Continue(())
    };
    let _ = connection.run(&mut replies, None, deliver).await;
}

/// Runs the cache of one host's ranks in `tasks`, and returns the name of its socket. Where there are no
/// abstract sockets there is none, and ranks ask the origin.
pub(crate) fn relay(uplink: Uplink, tasks: &mut Tasks) -> Option<String> {
    let name = format!("rankwise-{}", sys::random_hex().ok()?);
    let mut acceptor = Acceptor::new(UnixListener::bind(format!("\0{name}")).ok()?, uplink.secret.clone());
    let (store, requests) = Store::cache();
    tasks.spawn(uplink.run(store.clone(), requests));
    tasks.spawn(async move {
        let mut ranks = Tasks::new();
        loop {
            if let (socket, Purpose::Store) = acceptor.next().await {
                ranks.reap();
                ranks.spawn(serve(store.clone(), socket.stream.into()));
            }
        }
    });
    Some(name)
}
