//! A PMI-1 server, which is what a program that is linked with MPICH asks of its launcher.
//!
//! Each agent's [`Server`] answers its own ranks. The supervisor's [`Exchange`] counts ranks at a
//! barrier, and then hands every host what was put since the last, so a `get` never leaves its host.

mod exchange;
mod server;

pub(super) use exchange::{Exchange, Offence, mapping};
use serde::{Deserialize, Serialize};
pub(super) use server::Server;

/// What the server tells ranks of their job.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Facts {
    pub name: String,
    pub size: usize,
    pub mapping: Option<String>,
}

/// What a rank has done, for the supervisor.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Deed {
    Init,
    Put(String, String),
    Barrier,
    Finalize,
    Abort(i32),
    /// It sent this, which we do not serve.
    Unknown(String),
}

/// Some of the pairs of a barrier, for every agent. The last batch ends it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Batch {
    pairs: Vec<(String, String)>,
    last: bool,
}

/// The limits that we announce, in bytes.
const MAX_KEY: usize = 64;
const MAX_VALUE: usize = 1024;
