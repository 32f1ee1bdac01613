//! MPI-style collectives for distributed training, over shared memory and TCP.
//!
//! Each process of a job is a *rank*, and a world is a group of ranks. Start with [`blocking::World`], or with
//! [`World`] in async code. `rankwise run -n 4 PROGRAM` or [`launch::replicate`] starts the ranks, and
//! [`testing::run`] runs them inside `cargo test`.
//!
//! ```
//! use rankwise::{Op, blocking::World};
//!
//! fn main() -> rankwise::Result<()> {
//!     let mut world = World::init()?;
//!     let ranks = world.allreduce_one(1, Op::Sum)?;
//!     assert_eq!(ranks, world.size());
//!     world.close()
//! }
//! ```
//!
//! [`service`] has named handlers for parameter servers. The `federated` feature adds a module of that name, with a
//! server and a client for XGBoost's protocol.
//!
//! # Compatibility
//!
//! What these pages show is kept from release to release. Hidden items, which serve the `rankwise` binary, are not,
//! and neither is the wording of errors: match on [`Error::kind`]. The only other crates in this API are `serde`
//! and [`half`].

#![deny(unsafe_code)]

mod bootstrap;
mod client;
mod config;
mod coordinator;
mod engine;
mod error;
#[cfg(feature = "federated")]
pub mod federated;
#[cfg(fuzzing)]
pub mod fuzz;
#[doc(hidden)]
pub mod inspect;
mod job;
pub mod launch;
mod net;
mod ordered;
mod reduce;
mod schedule;
pub mod service;
mod signature;
mod store;
mod sys;
mod telemetry;
pub mod testing;
mod text;
mod transport;
mod world;

pub use bootstrap::caller_store::KeyValueStore;
#[doc(hidden)]
pub use config::parse_duration;
pub use config::{Config, Transport};
pub use engine::Pending;
pub use error::{Error, ErrorKind, Result};
pub use half;
pub use reduce::{Datatype, Element, HalfFloat, Op};
pub use world::{AbortHandle, Buckets, Gathered, Scope, StepStart, TensorId, World, blocking};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/elastic.md")]
struct Elastic;

#[cfg(doctest)]
#[doc = include_str!("../docs/services.md")]
struct Services;

#[cfg(doctest)]
#[doc = include_str!("../docs/training.md")]
struct TrainingGuide;

#[cfg(doctest)]
#[doc = include_str!("../docs/calls.md")]
struct Calls;

#[cfg(doctest)]
#[doc = include_str!("../docs/launcher.md")]
struct Launcher;

#[cfg(all(doctest, feature = "federated"))]
#[doc = include_str!("../docs/federated.md")]
struct FederatedPage;
