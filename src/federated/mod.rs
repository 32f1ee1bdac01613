//! Collectives through a server, for sites that can dial out but cannot reach each other.
//!
//! The protocol is XGBoost's, over gRPC: its clients train through a [`Server`], and a [`Client`]
//! works with its server.
//!
//! ```
//! use rankwise::Op;
//! use rankwise::federated::{Client, ClientConfig, Server, ServerConfig};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> rankwise::Result<()> {
//! let server = Server::start(ServerConfig::new(2))?;
//! let site = async |rank: usize| {
//!     let mut client = Client::connect(ClientConfig::new(server.address().to_string(), rank, 2)).await?;
//!     let mut rows = [100 + rank];
//!     client.allreduce(&mut rows, Op::Sum).await.map(|()| rows)
//! };
//! assert_eq!(tokio::try_join!(site(0), site(1))?, ([201], [201]));
//! # Ok(())
//! # }
//! ```

mod call;
mod causes;
mod client;
mod matcher;
mod server;
mod service;
mod stream;
mod tls;
mod transfer;
mod wire;

pub use client::{Client, ClientConfig};
pub use server::{Server, ServerConfig};
pub use tls::Tls;
