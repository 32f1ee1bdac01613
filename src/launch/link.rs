//! The connection between two agents, with heartbeats both ways.

use std::{
    io,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    io::BufReader,
    net::TcpStream,
    sync::{mpsc::UnboundedReceiver, watch},
    time::{sleep, timeout},
};

use crate::{
    net::{codec, socket},
    text::seconds,
};

/// Heartbeats per limit of silence.
const BEATS: u32 = 6;

/// Sends `outgoing` and hands what arrives to `deliver`, until that returns false or the link
/// fails. An error reads on from the peer's name. Silence is no failure while `suspended`.
pub(super) async fn carry<In: DeserializeOwned, Out: Serialize>(
    mut stream: TcpStream,
    dead_after: Option<Duration>,
    suspended: watch::Receiver<bool>,
    mut outgoing: UnboundedReceiver<Out>,
    mut deliver: impl FnMut(In) -> bool,
) -> Result<(), String> {
    // Keepalives find a cut link while heartbeats are off.
    socket::tune(&stream, dead_after, None).map_err(describe)?;
    let (reader, mut writer) = stream.split();
    let beat =
        dead_after.map_or(Duration::from_secs(60), |limit| (limit / BEATS).min(Duration::from_secs(86_400)));
    let missed = AtomicU32::new(0);

    let receive = async {
        let mut reader = BufReader::new(reader);
        loop {
            let message: Option<In> = codec::read(&mut reader).await.map_err(describe)?;
            missed.store(0, Relaxed);
            if message.is_some_and(|message| !deliver(message)) {
                return Ok(());
            }
        }
    };
    let send = async {
        loop {
            let message = match timeout(beat, outgoing.recv()).await {
                Ok(None) => break,
                Ok(message) => message,
                Err(_) => None,
            };
            if codec::write(&mut writer, &message).await.is_err() {
                break;
            }
        }
        // The reading half says how it ended, after what has already arrived.
        std::future::pending().await
    };
    let listen = async {
        // Beats are counted, not seconds, so that time in which we were stopped too does not count.
        loop {
            sleep(beat).await;
            match dead_after.filter(|_| !*suspended.borrow()) {
                None => missed.store(0, Relaxed),
                Some(limit) if missed.fetch_add(1, Relaxed) >= BEATS => {
                    return Err(format!("sent no heartbeat for {}", seconds(limit)));
                }
                Some(_) => {}
            }
        }
    };
    tokio::select! {
        biased;
        ended = receive => ended,
        ended = send => ended,
        ended = listen => ended,
    }
}

fn describe(error: io::Error) -> String {
    match error.kind() {
        io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset => "hung up".into(),
        _ => format!("cannot be reached: {error}"),
    }
}
