//! A world's links, which open when they are first needed.

use std::sync::Arc;

use crate::{
    client::{comm::Comm, inbox::Lane},
    transport::links::Links,
};

/// The link of the collectives to a peer has that peer's rank for its number. The other lanes follow.
pub(super) struct Endpoint {
    pub comm: Arc<Comm>,
    pub links: Links,
    dialled: Vec<bool>,
}

impl Endpoint {
    pub fn new(comm: Arc<Comm>) -> Self {
        Self { links: Links::new(3 * comm.size()), dialled: vec![false; 2 * comm.size()], comm }
    }

    #[inline]
    pub fn link(&self, lane: Lane, peer: usize) -> usize {
        lane as usize * self.comm.size() + peer
    }

    pub fn is_for_collectives(&self, link: usize) -> bool {
        link < self.comm.size()
    }

    /// The job rank at the other end of `link`.
    pub fn job_rank(&self, link: usize) -> usize {
        self.comm.members[link % self.comm.size()]
    }

    /// Has the link opened, if that is this rank's part: the lower rank dials for collectives, and the sender for messages.
    #[inline]
    pub fn dial(&mut self, lane: Lane, peer: usize) {
        let link = self.link(lane, peer);
        if (lane == Lane::Outgoing || peer > self.comm.rank)
            && !std::mem::replace(&mut self.dialled[link], true)
        {
            self.comm.dial(lane, peer);
        }
    }

    /// Installs the links that the control thread has opened, and returns whether there were any.
    #[inline]
    pub fn install_links(&mut self) -> bool {
        let any = self.comm.inbox.has_links();
        if any {
            self.install();
        }
        any
    }

    #[cold]
    fn install(&mut self) {
        for (lane, peer, link) in self.comm.take_links() {
            self.links.install(self.link(lane, peer), link);
        }
    }
}
