//! The connection between an agent and its parent, with heartbeats both ways.
//!
//! Both ends also turn keepalives on, which find a cut link while the job is suspended.

use std::{io, ops::ControlFlow, time::Duration};

use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::{mpsc::UnboundedReceiver, watch};

use crate::{
    net::{Connection, connection::Lost, heartbeat::Heartbeat, record::Damage},
    text::seconds,
};

/// Heartbeats per limit of silence.
const BEATS: u32 = 6;

/// [`Connection::run`], where silence is no failure while `suspended`. An error is the rest of a sentence
/// that starts with the peer's name.
pub(super) async fn run<In: DeserializeOwned>(
    connection: Connection,
    dead_after: Option<Duration>,
    suspended: watch::Receiver<bool>,
    mut outgoing: UnboundedReceiver<impl Serialize + Send + 'static>,
    deliver: impl FnMut(In) -> ControlFlow<()> + Send,
) -> Result<(), String> {
    let interval =
        dead_after.map_or(Duration::from_secs(60), |limit| (limit / BEATS).min(Duration::from_secs(86_400)));
    let heartbeat = Heartbeat::expect(interval, move || dead_after.filter(|_| !*suspended.borrow()));
    connection.run(&mut outgoing, Some(heartbeat.and_send()), deliver).await.map_err(|lost| match lost {
        Lost::Silent => format!("sent no heartbeat for {}", seconds(dead_after.unwrap_or_default())),
        Lost::Io(error) if Damage::of(&error).is_some() => format!("was cut off: {error}"),
        Lost::Io(error) => match error.kind() {
            io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset => "hung up".into(),
            _ => format!("cannot be reached: {error}"),
        },
    })
}
