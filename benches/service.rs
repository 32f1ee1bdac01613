//! A small call's round trip, beside that of a bare tokio TCP echo: `cargo bench --bench service`.
//!
//! The servers share a thread with a runtime of its own, as if in another process. The two take turns.

use std::{
    sync::mpsc,
    time::{Duration, Instant},
};

use rankwise::service::{Client, Server};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const ROUNDS: usize = 21;
const CALLS: u32 = 2000;

#[tokio::main(flavor = "current_thread")]
async fn serve(addresses: mpsc::Sender<[String; 2]>) -> Result<()> {
    let server = Server::new().handle("echo", async |value: u64| Ok(value)).bind("localhost:0").await?;
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    addresses.send([server.address(), listener.local_addr()?].map(|address| address.to_string()))?;
    let (mut stream, _) = listener.accept().await?;
    stream.set_nodelay(true)?;
    // A short read tells tokio that the socket is empty, which spares it a system call.
    let mut buffer = [0; 1024];
    while let len @ 1.. = stream.read(&mut buffer).await? {
        stream.write_all(&buffer[..len]).await?;
    }
    Ok(())
}

async fn time(mut echo: impl AsyncFnMut(u64) -> Result<u64>) -> Result<Duration> {
    let began = Instant::now();
    for value in 0..CALLS.into() {
        assert_eq!(echo(value).await?, value);
    }
    Ok(began.elapsed() / CALLS)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let (sender, addresses) = mpsc::channel();
    std::thread::spawn(|| serve(sender));
    let [ours, bare] = addresses.recv()?;
    let (client, mut stream) = (Client::connect(&ours).await?, TcpStream::connect(bare).await?);
    stream.set_nodelay(true)?;
    let mut buffer = [0; 1024];
    let mut bare_echo = async |value: u64| {
        stream.write_u64(value).await?;
        assert_eq!(stream.read(&mut buffer).await?, 8);
        Ok(u64::from_be_bytes(buffer[..8].try_into()?))
    };
    let (mut ours, mut bare) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        ours.push(time(async |value| Ok(client.call("echo", &value).await?)).await?);
        bare.push(time(&mut bare_echo).await?);
    }
    ours.sort();
    bare.sort();
    let (ours, bare) = (ours[ROUNDS / 2], bare[ROUNDS / 2]);
    println!("service {ours:.1?}, bare echo {bare:.1?}: {:.2}x", ours.div_duration_f64(bare));
    Ok(())
}
