//! Named handlers: for parameter servers, and for workers that hand a stage to another machine.
//!
//! A [`Server`] has an async handler for each message name, and a [`Client`] runs any number of calls at once
//! over one connection. A call carries a `serde` value and, if it likes, a tensor, which goes from the caller's
//! slice to the socket and from there into a `Vec` with no other copy, unless it is encrypted. Both ends need a tokio runtime with I/O
//! and time enabled.
//!
//! ```
//! use rankwise::service::{Client, Server};
//!
//! # tokio::runtime::Runtime::new().unwrap().block_on(async {
//! let server = Server::new()
//!     .handle_tensor("scale", async |by: f32, mut tensor: Vec<f32>| {
//!         tensor.iter_mut().for_each(|value| *value *= by);
//!         Ok(((), tensor))
//!     })
//!     .fan_in(1)
//!     .bind("localhost:0")
//!     .await?;
//!
//! let client = Client::builder().worker("first").connect(&server.address().to_string()).await?;
//! let ((), scaled): ((), Vec<f32>) = client.call_tensor("scale", &2.0f32, &[1.0f32, 2.0]).await?;
//! assert_eq!(scaled, [2.0, 4.0]);
//! client.stop().await?;
//! server.wait().await
//! # }).unwrap();
//! ```

mod client;
mod connection;
#[cfg(fuzzing)]
pub(crate) mod fuzz;
mod handler;
mod message;
mod server;
mod state;
mod unsent;

pub use client::{Client, ClientBuilder};
pub use handler::HandlerError;
pub use server::{Running, Server};
