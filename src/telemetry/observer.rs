//! The protocol between an observer (`rankwise status` or `profile`) and a job or a service.
//!
//! From elsewhere an observer authenticates with the secret. On the same host it can instead use a Unix
//! socket with an abstract name, which leaves no file behind, and on which each end checks the other's user id.

use std::{io, net::SocketAddr, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::{
    net::{UnixListener, UnixStream},
    sync::{mpsc, oneshot},
    time::timeout,
};

use super::{
    profile::{Profile, Row},
    status::Status,
};
use crate::{
    net::{Connection, handshake::VERSION},
    sys::{self, Tasks},
};

/// How long either side waits for the other.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(30);
/// Records in one message.
const CHUNK: usize = 16_384;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Question {
    Status,
    StartRecording,
    StopRecording,
}

pub(crate) enum Answer {
    Status(Status),
    Started,
    Profile(Profile),
    Refused(String),
}

/// An answer on the wire. A profile is any number of rows, then `End`.
#[derive(Serialize, Deserialize)]
enum Part {
    Status(Status),
    Started,
    Refused(String),
    Row(Row),
    End,
}

/// Passes questions to the task that has the aggregator.
pub(crate) type QuerySender = mpsc::UnboundedSender<(Question, oneshot::Sender<Answer>)>;

/// Answers one question.
pub(crate) async fn serve(mut connection: Connection, queries: QuerySender) {
    let exchange = async {
        let (reply, answer) = oneshot::channel();
        queries.send((connection.receive().await.ok()?, reply)).ok()?;
        let last = match answer.await.ok()? {
            Answer::Status(status) => Part::Status(status),
            Answer::Started => Part::Started,
            Answer::Refused(why) => Part::Refused(why),
            Answer::Profile(Profile(rows)) => {
                for mut row in rows {
                    for chunk in row.records.chunks(CHUNK).chain([&[][..]]) {
                        let (host, names) = (row.host.clone(), std::mem::take(&mut row.names));
                        let part = Row { records: chunk.to_vec(), host, names, ..row };
                        connection.send(&Part::Row(part)).await.ok()?;
                    }
                }
                Part::End
            }
        };
        connection.send(&last).await.ok()
    };
    let _ = timeout(TIMEOUT, exchange).await;
}

pub(crate) async fn ask(mut connection: Connection, question: Question) -> io::Result<Answer> {
    connection.send(&question).await?;
    let mut rows: Vec<Row> = Vec::new();
    loop {
        match connection.receive().await? {
            Part::Status(status) => return Ok(Answer::Status(status)),
            Part::Started => return Ok(Answer::Started),
            Part::Refused(why) => return Ok(Answer::Refused(why)),
            Part::End => return Ok(Answer::Profile(Profile(rows))),
            Part::Row(more) => match rows.last_mut().filter(|row| row.rank == more.rank) {
                Some(row) => row.records.extend(more.records),
                None => rows.push(more),
            },
        }
    }
}

/// How observers know a listener. One on every interface goes by its host's name.
pub(crate) fn address(bound: SocketAddr) -> String {
    if bound.ip().is_unspecified() {
        format!("{:.50}:{}", sys::host_name(), bound.port())
    } else {
        bound.to_string()
    }
}

fn prefix() -> String {
    format!("rankwise-observer-{VERSION}-{}-", rustix::process::geteuid().as_raw())
}

fn is_ours(stream: &UnixStream) -> bool {
    stream.peer_cred().is_ok_and(|peer| peer.uid() == rustix::process::geteuid().as_raw())
}

/// Serves this user's observers on this host, where the system allows it. `address` is how they know us.
pub(crate) async fn serve_locally(address: String, queries: QuerySender) {
    let Ok(listener) = UnixListener::bind(format!("\0{}{}-{address}", prefix(), std::process::id())) else {
        return;
    };
    let mut connections = Tasks::new();
    loop {
        match listener.accept().await {
            Ok((stream, _)) if is_ours(&stream) => {
                connections.spawn(serve(stream.into(), queries.clone()));
            }
            Ok(_) => {}
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
        connections.reap();
    }
}

/// A job or a service of this user's on this host.
pub(crate) struct LocalTarget {
    pub pid: u32,
    pub address: String,
}

impl LocalTarget {
    pub fn all() -> Vec<Self> {
        let prefix = prefix();
        let parse = |name: &String| {
            let (pid, address) = name.strip_prefix(&prefix)?.split_once('-')?;
            Some(Self { pid: pid.parse().ok()?, address: address.into() })
        };
        sys::abstract_sockets().iter().filter_map(parse).collect()
    }

    pub async fn connect(&self) -> io::Result<UnixStream> {
        let stream = UnixStream::connect(format!("\0{}{}-{}", prefix(), self.pid, self.address)).await?;
        if is_ours(&stream) { Ok(stream) } else { Err(io::Error::other("it belongs to another user")) }
    }
}
