//! The connections between stores. Each opens when it is first needed, so a job that has no use for
//! the store pays nothing.

use std::io;

use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader, BufWriter},
    net::{UnixListener, UnixStream},
    sync::mpsc::UnboundedReceiver,
    task::JoinSet,
};

use super::{Failure, Hub, Requests};
use crate::{
    config::Secret,
    net::{
        acceptor::Acceptor,
        codec,
        handshake::{Purpose, Refusal},
        retry::{dial_local, retry},
        socket,
    },
    sys,
};

/// The way from a cache to the origin.
pub(crate) struct Uplink {
    /// The socket of this host's agent, which is tried first.
    pub agent: Option<String>,
    pub meeting: Vec<(String, u16)>,
    pub secret: Secret,
    /// What a hang-up means, if more than that the store is out of reach.
    pub loss: Option<Failure>,
}

impl Uplink {
    /// Carries the requests of `hub`, and closes it when the connection fails.
    pub async fn run(self, hub: Hub, mut requests: Requests) {
        let Some(first) = requests.recv().await else { return };
        let (first, heard) = (Some(first), |reply| hub.heard(reply));
        let cause = match self.dial_agent().await {
            Some(stream) => carry(stream, first, &mut requests, heard).await.into(),
            None => match retry(|| socket::dial_any(&self.meeting, &self.secret, Purpose::Store)).await {
                Ok(stream) => carry(stream, first, &mut requests, heard).await.into(),
                Err(refusal) => refusal,
            },
        };
        let ours = matches!(&cause, Refusal::Io(cause) if sys::is_out_of_descriptors(cause));
        let unreachable = Failure::Closed(format!("the job's store is out of reach: {cause}"));
        hub.close(self.loss.filter(|_| !ours).unwrap_or(unreachable));
    }

    /// A rank in a container of its own may not reach the agent.
    async fn dial_agent(&self) -> Option<UnixStream> {
        dial_local(&format!("\0{}", self.agent.as_ref()?), &self.secret, Purpose::Store).await.ok()
    }
}

/// Answers a cache until it hangs up.
pub(crate) async fn serve(hub: Hub, stream: impl AsyncRead + AsyncWrite) {
    let (line, mut replies) = hub.connect();
    carry(stream, None, &mut replies, |request| line.request(request)).await;
}

/// Runs the cache of one host's ranks in `tasks`, and returns the name of its socket. Where there are no
/// abstract sockets there is none, and ranks ask the origin.
pub(crate) fn relay(uplink: Uplink, tasks: &mut JoinSet<()>) -> Option<String> {
    let name = format!("rankwise-{}", sys::random_hex().ok()?);
    let mut door = Acceptor::new(UnixListener::bind(format!("\0{name}")).ok()?, uplink.secret.clone());
    let (hub, requests) = Hub::cache();
    tasks.spawn(uplink.run(hub.clone(), requests));
    tasks.spawn(async move {
        let mut ranks = JoinSet::new();
        loop {
            if let (socket, Purpose::Store) = door.next().await {
                while ranks.try_join_next().is_some() {}
                ranks.spawn(serve(hub.clone(), socket));
            }
        }
    });
    Some(name)
}

/// Sends `first` and `outgoing`, and hands what arrives to `deliver`. Returns why that ended.
async fn carry<In: DeserializeOwned, Out: Serialize>(
    stream: impl AsyncRead + AsyncWrite,
    first: Option<Out>,
    outgoing: &mut UnboundedReceiver<Out>,
    deliver: impl Fn(In),
) -> io::Error {
    let (reader, writer) = tokio::io::split(stream);
    let (mut reader, mut writer) = (BufReader::new(reader), BufWriter::new(writer));
    let receive = async {
        loop {
            match codec::read(&mut reader).await {
                Ok(message) => deliver(message),
                Err(cause) => return cause,
            }
        }
    };
    let send = async {
        let mut next = first;
        loop {
            while let Some(message) = next.take().or_else(|| outgoing.try_recv().ok()) {
                writer.write_all(&codec::encode(&message)?).await?;
            }
            writer.flush().await?;
            next = Some(outgoing.recv().await.ok_or(io::ErrorKind::BrokenPipe)?);
        }
    };
    tokio::select! {
        biased;
        cause = receive => cause,
        Err::<std::convert::Infallible, _>(cause) = send => cause,
    }
}
