//! MPI-style collectives for distributed training, over shared memory and TCP.

#![deny(unsafe_code)]

mod collective;
mod config;
mod control;
mod error;
#[cfg(feature = "federated")]
pub mod federated;
#[doc(hidden)]
pub mod inspect;
pub mod launch;
mod mail;
mod observe;
mod reduce;
pub mod service;
mod sys;
pub mod testing;
mod text;
mod transport;
mod world;

pub use config::{Config, Transport};
#[cfg(fuzzing)]
pub use control::fuzz;
pub use error::{Error, ErrorKind, Result};
pub use half;
pub use reduce::{Element, Op};
pub use world::{Buckets, Gathered, Pending, World, blocking};

#[cfg(doctest)]
#[doc = include_str!("../docs/training.md")]
struct TrainingGuide;

#[cfg(doctest)]
#[doc = include_str!("../docs/process-management.md")]
struct ProcessManagement;

#[cfg(all(doctest, feature = "federated"))]
#[doc = include_str!("../docs/federated.md")]
struct FederatedPage;
