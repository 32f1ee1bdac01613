//! `rankwise federated`.

use std::{error::Error, path::PathBuf, time::Duration};

use rankwise::federated::{Server, ServerConfig, Tls};
use tokio::signal::unix::{SignalKind, signal};

#[derive(clap::Args)]
pub struct Args {
    /// The number of sites
    #[arg(short = 'n', long, value_name = "N")]
    ranks: usize,
    /// Where to listen; port 0 picks a free one
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:0")]
    listen: String,
    /// How long a call waits for the other sites
    #[arg(long, value_name = "TIME", default_value = "1800", value_parser = crate::run::seconds)]
    timeout: Duration,
    /// For mutual TLS: the server's private key
    #[arg(long, value_name = "PEM", requires_all = ["server_cert", "client_cert"])]
    server_key: Option<PathBuf>,
    /// For mutual TLS: the server's certificate chain
    #[arg(long, value_name = "PEM", requires_all = ["server_key", "client_cert"])]
    server_cert: Option<PathBuf>,
    /// For mutual TLS: the sites' certificates, or their authority's
    #[arg(long, value_name = "PEM", requires_all = ["server_key", "server_cert"])]
    client_cert: Option<PathBuf>,
    /// Listen beyond loopback without TLS, where anyone can read the data and pose as a site
    #[arg(long, conflicts_with = "server_key")]
    allow_plaintext: bool,
}

/// Serves until a signal comes. The status is 1 if the latest run failed or was cut short.
pub fn run(args: Args) -> Result<i32, Box<dyn Error>> {
    let mut config = ServerConfig::new(args.ranks)
        .listen(args.listen)
        .timeout(args.timeout)
        .allow_plaintext(args.allow_plaintext)
        .on_error(|error| _ = crate::output::complain(error));
    if let (Some(key), Some(certificate), Some(trusted)) =
        (args.server_key, args.server_cert, args.client_cert)
    {
        config = config.tls(Tls::new(key, certificate, trusted));
    }
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let server = Server::start(config)?;
        crate::output::print(format!("listening on {}\n", server.address()).as_bytes());
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            result = server.wait(Duration::MAX) => result?,
        }
        server.stop();
        Ok(server.wait(Duration::MAX).await.is_err().into())
    })
}
