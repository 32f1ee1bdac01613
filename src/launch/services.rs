//! What an agent offers its ranks: a cache of the job's store, and PMI.

use std::{io, process::Command};

use super::{pmi::server as pmi, protocol::Start, tree::Context};
use crate::{
    net::socket::split_address,
    store::link::{self, Uplink},
    sys::Tasks,
};

pub(super) struct Services {
    pub pmi: pmi::Server,
    /// The name of the cache's socket.
    cache: Option<String>,
    _tasks: Tasks,
}

impl Services {
    pub fn open(start: &Start, context: &Context) -> io::Result<Self> {
        let addresses = start.coordinator.split(',').filter_map(|address| split_address(address).ok());
        let coordinator = addresses.map(|(host, port)| (host.to_owned(), port)).collect();
        let uplink = Uplink { agent: None, coordinator, secret: context.secret.clone(), loss: None };
        let mut tasks = Tasks::new();
        let cache = link::relay(uplink, &mut tasks);
        Ok(Self { pmi: pmi::Server::new(start.pmi.clone(), context.events.clone())?, cache, _tasks: tasks })
    }

    pub fn attach(&mut self, command: &mut Command, rank: usize, program: usize) -> io::Result<()> {
        command.env("RANKWISE_CACHE", self.cache.as_deref().unwrap_or_default());
        self.pmi.attach(command, rank, program)
    }
}
