//! The state that a process's control thread and its worlds have in common.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{Arc, Mutex, Once, Weak},
};

use tokio::{runtime::Handle, sync::watch};

use super::inbox::Inbox;
use crate::{
    Config,
    config::Secret,
    job::{WorldId, fault::Fault, peers::PeerInfo},
    sys::lock,
    telemetry::stats::Registry,
    transport::shm::attach::InFlightLimit,
};

pub(crate) struct Shared {
    pub rank: usize,
    pub config: Config,
    pub runtime: Handle,
    pub registry: Arc<Registry>,
    pub(super) secret: Secret,
    pub(super) card: PeerInfo,
    pub(super) meeting_ip: IpAddr,
    pub(super) meeting_port: u16,
    pub(super) generation: watch::Sender<u32>,
    /// Guards the one warning that a link could not use shared memory.
    pub(super) fell_back: Once,
    pub(super) in_flight: InFlightLimit,
    pub(super) board: Mutex<Board>,
}

#[derive(Default)]
pub(super) struct Board {
    inboxes: HashMap<WorldId, Weak<Inbox>>,
    /// What broke every world of this generation.
    failure: Option<Fault>,
    closed: Option<Closed>,
}

/// How rank 0 took the meeting point away. From then on each rank judges for itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Closed {
    Cleanly,
    Abruptly,
}

impl Shared {
    /// Opens a world's inbox. That must happen before any peer can know that the world exists.
    pub fn open_inbox(&self, world: WorldId) -> Arc<Inbox> {
        let inbox = Inbox::new();
        let mut board = lock(&self.board);
        board.inboxes.retain(|_, inbox| inbox.strong_count() > 0);
        board.inboxes.insert(world, Arc::downgrade(&inbox));
        if let Some(fault) = &board.failure {
            inbox.post_verdict(0, fault.clone());
        }
        inbox
    }

    pub(super) fn inbox(&self, world: WorldId) -> Option<Arc<Inbox>> {
        lock(&self.board).inboxes.get(&world)?.upgrade()
    }

    /// Starts a generation, in which nothing is broken yet, and opens the inbox of its first world.
    pub(super) fn begin(&self, generation: u32) -> Arc<Inbox> {
        let mut board = lock(&self.board);
        // Links for the old worlds now find no inbox.
        board.inboxes.clear();
        board.failure = None;
        drop(board);
        let inbox = self.open_inbox(WorldId { generation, number: 0 });
        self.generation.send_replace(generation);
        inbox
    }

    /// Breaks every world.
    pub fn fail(&self, fault: &Fault) {
        let mut board = lock(&self.board);
        board.failure.get_or_insert_with(|| fault.clone());
        board
            .inboxes
            .values()
            .filter_map(Weak::upgrade)
            .for_each(|inbox| inbox.post_verdict(0, fault.clone()));
    }

    pub(super) fn adjourn(&self, how: Closed) {
        let mut board = lock(&self.board);
        board.closed.get_or_insert(how);
        board.inboxes.values().filter_map(Weak::upgrade).for_each(|inbox| inbox.ring_bells());
    }

    pub fn closed(&self) -> Option<Closed> {
        lock(&self.board).closed
    }
}
