//! A communicator: one rank's membership of one world, and the world's first error.

use std::{
    cmp::Ordering,
    sync::{Arc, Mutex, Once, OnceLock},
    time::Duration,
};

use super::{
    dialling,
    handle::ProcessHandle,
    inbox::{Inbox, Lane},
    job_info::JobInfo,
    process::Membership,
    snapshot::WorldView,
};
use crate::{
    Config, Error, ErrorKind, Result, Transport,
    bootstrap::caller_store::CallerStore,
    coordinator::protocol::ToCoordinator,
    job::{
        WorldId, WorldKey, WorldName,
        fault::Fault,
        peers::{PeerInfo, PeerTable, RankNames},
    },
    net::handshake::LinkId,
    signature::{Kind, digest},
    sys::{self, ForkGuard, lock},
    telemetry::stats::CallStats,
    transport::{links::Link, shm::Layout},
};

/// The most characters in a world's name.
const MAX_NAME: usize = 128;

/// The id and the inbox of a world that is about to be formed, and the title of the call that forms it.
pub(crate) struct Reservation(WorldId, Arc<Inbox>, String);

/// Who must hear of a failure from this rank.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tell {
    /// It is a verdict, which the others get too.
    Nobody,
    World,
    /// It breaks every world.
    Job,
}

pub(crate) struct Comm {
    pub key: WorldKey,
    pub rank: usize,
    /// The job rank of each of the world's ranks.
    pub members: Vec<usize>,
    pub peer_table: Arc<PeerTable>,
    pub inbox: Arc<Inbox>,
    pub view: Arc<WorldView>,
    /// A process that is a job by itself has none.
    pub process: Option<ProcessHandle>,
    pub job: Arc<JobInfo>,
    /// The job's ranks on this host, against its cores.
    pub load: Ordering,
    pub fork: ForkGuard,
    /// The first error, which every later call returns.
    pub error: OnceLock<Error>,
    /// Guards the one warning that messages have kept newcomers out.
    pub postponed: Once,
    /// The world that the call in progress is forming, which the others may already have.
    forming: Mutex<Option<WorldId>>,
    timeout: Mutex<Duration>,
}

impl Comm {
    /// Joins the job, and returns the communicator of the world of all its ranks.
    pub async fn join(config: &Config, store: Option<CallerStore>) -> Result<Self> {
        let Some((process, membership)) = ProcessHandle::join(config, store).await? else {
            let peer_table = Arc::new(PeerTable([PeerInfo::ours(config)].into_iter().collect()));
            let job = JobInfo::new(config, &peer_table, None);
            return Self::new(
                WorldId { generation: 1, number: 0 },
                vec![0],
                peer_table,
                Inbox::new(),
                None,
                job,
                config.timeout,
            );
        };
        let job = JobInfo::new(config, &membership.peer_table, Some(&process));
        let comm = Self::admitted(process, membership, job, config.timeout)?;
        match (0..comm.size())
            .find(|&peer| config.transport == Transport::Shm && !comm.share_memory(comm.rank, peer))
        {
            Some(peer) => {
                let peer = comm.names().name(comm.members[peer]);
                Err(Error::config(format!(
                    "RANKWISE_TRANSPORT is shm, but {peer} is on another host or offers no shared memory"
                )))
            }
            None => Ok(comm),
        }
    }

    /// The communicator of the first world of a generation.
    pub fn admitted(
        process: ProcessHandle,
        membership: Membership,
        job: Arc<JobInfo>,
        timeout: Duration,
    ) -> Result<Self> {
        let Membership { generation, members, peer_table, inbox } = membership;
        let name = lock(&process.world_name).clone();
        let comm = Self::new(
            WorldId { generation, number: 0 },
            members,
            peer_table,
            inbox,
            Some(process),
            job,
            timeout,
        )?;
        if let Some(name) = name {
            comm.set_name(&name);
        }
        Ok(comm)
    }

    fn new(
        id: WorldId,
        members: Vec<usize>,
        peer_table: Arc<PeerTable>,
        inbox: Arc<Inbox>,
        process: Option<ProcessHandle>,
        job: Arc<JobInfo>,
        timeout: Duration,
    ) -> Result<Self> {
        let job_rank = process.as_ref().map_or(0, |process| process.rank);
        let rank = members.iter().position(|&member| member == job_rank);
        let rank = rank.filter(|_| members.iter().all(|&member| peer_table.info(member).is_some()));
        let rank =
            rank.ok_or_else(|| Error::config("the job sent a list of members that cannot be right"))?;
        let key = WorldKey { id, first: members[0] };
        let registry = process.as_ref().map_or_else(Arc::default, |process| process.registry.clone());
        let view = WorldView::new(key, registry.world(key.digest(), WorldName::default()));
        if let Some(process) = &process {
            process.views.add(&view);
        }
        Ok(Self {
            key,
            view,
            rank,
            load: peer_table.load(job_rank),
            members,
            peer_table,
            inbox,
            process,
            job,
            fork: ForkGuard::new(),
            error: OnceLock::new(),
            postponed: Once::new(),
            forming: Mutex::default(),
            timeout: Mutex::new(timeout),
        })
    }

    /// Prepares for the world that collective number `call` forms. Peers may dial as soon as that call ends.
    pub fn reserve(&self, kind: Kind, call: u64) -> Reservation {
        let id = WorldId { number: digest([self.key.id.number, call]), ..self.key.id };
        *lock(&self.forming) = Some(id);
        let inbox = self.process.as_ref().map_or_else(Inbox::new, |process| process.open_inbox(id));
        Reservation(id, inbox, format!("{} #{call}", kind.name()))
    }

    /// The communicator of the world of these of our `ranks`.
    pub fn subgroup(
        &self,
        Reservation(id, inbox, origin): Reservation,
        ranks: &[usize],
        timeout: Duration,
    ) -> Result<Self> {
        let members = ranks.iter().map(|&rank| self.members[rank]).collect();
        let comm = Self::new(
            id,
            members,
            self.peer_table.clone(),
            inbox,
            self.process.clone(),
            self.job.clone(),
            timeout,
        )?;
        comm.report(ToCoordinator::Formed(comm.key, comm.members.clone()));
        lock(&comm.view.stats.name).origin = Some(origin);
        if comm.rank == 0 {
            comm.report(ToCoordinator::Named(comm.key, comm.name()));
        }
        *lock(&self.forming) = None;
        Ok(comm)
    }

    /// Fails if the world is broken, or is not this process's.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.fork.in_child() {
            let why = "this world belongs to the parent process; a forked child cannot use it";
            return Err(Error::new(ErrorKind::InvalidArgument, why));
        }
        self.error.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Fails the world, from collective number `from` on, and returns its first error. `during` is a call's title.
    ///
    /// Every failure goes through here. The engine then finds the verdict in the inbox, and ends its requests.
    #[cold]
    pub fn fail(&self, tell: Tell, from: u64, fault: Fault, during: &str) -> Error {
        let error = self.error.get_or_init(|| self.error(&fault, during)).clone();
        self.inbox.post_verdict(from, fault.clone());
        let Some(process) = &self.process else { return error };
        if let Some(id) = lock(&self.forming).take() {
            process.report_now(ToCoordinator::NotFormed(id, fault.clone()));
        }
        match tell {
            Tell::Nobody => {}
            Tell::World => process.report_now(ToCoordinator::Broke { world: self.key, from, fault }),
            Tell::Job => process.fail_job(fault),
        }
        error
    }

    /// The statistics of this world's collectives, or of its messages.
    pub fn stats(&self, collectives: bool) -> Arc<CallStats> {
        self.view.stats.calls(collectives)
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.members.len()
    }

    pub fn job_rank(&self) -> usize {
        self.members[self.rank]
    }

    pub fn info(&self, rank: usize) -> &PeerInfo {
        self.peer_table.info(self.members[rank]).expect("`new` saw the entry of every member")
    }

    pub fn share_memory(&self, one: usize, other: usize) -> bool {
        self.info(one).shares_memory_with(self.info(other))
    }

    /// The world's ranks on this host.
    pub fn local_ranks(&self) -> impl Iterator<Item = usize> {
        (0..self.size()).filter(|&rank| self.info(rank).host_id == self.info(self.rank).host_id)
    }

    pub fn name(&self) -> WorldName {
        lock(&self.view.stats.name).clone()
    }

    /// An empty `name` is none.
    pub fn set_name(&self, name: &str) {
        // The parent's threads may have held these locks.
        if self.fork.in_child() {
            return;
        }
        let name = Some(String::from_iter(name.chars().take(MAX_NAME))).filter(|name| !name.is_empty());
        if let Some(process) = self.process.as_ref().filter(|_| self.key.id.number == 0) {
            lock(&process.world_name).clone_from(&name);
        }
        lock(&self.view.stats.name).given = name;
        self.report(ToCoordinator::Named(self.key, self.name()));
    }

    /// How long a call of this world may wait without progress.
    pub fn timeout(&self) -> Duration {
        *lock(&self.timeout)
    }

    pub fn set_timeout(&self, timeout: Duration) {
        // The parent's threads may have held the lock.
        if !self.fork.in_child() {
            *lock(&self.timeout) = timeout;
        }
    }

    pub fn names(&self) -> RankNames<'_> {
        RankNames { peer_table: &self.peer_table, members: &self.members }
    }

    /// The error for `fault` in the call titled `during`.
    pub fn error(&self, fault: &Fault, during: &str) -> Error {
        self.job.recovery.note(self.key.id.generation, fault);
        let mut details = fault.details(self.names(), during);
        details.message = self.name().prefix(details.message);
        details.caused_by(fault.cause_at(self.job_rank()))
    }

    pub fn report(&self, report: ToCoordinator) {
        if let Some(process) = &self.process {
            process.report(report);
        }
    }

    /// The links that have opened, or failed to, since the last call, each with its peer.
    pub fn take_links(&self) -> impl Iterator<Item = (Lane, usize, Link)> {
        self.inbox.take_links().into_iter().filter_map(|(lane, job_rank, link)| {
            let peer = self.names().rank_of(job_rank)?;
            if matches!(link, Link::Tcp(_)) && self.share_memory(self.rank, peer) {
                self.process.as_ref()?.fell_back.call_once(|| {
                    tracing::warn!(target: "rankwise", "cannot share memory with rank {peer}, so the link uses TCP");
                });
            }
            // Messages must fit in their link, and within a host no link is shared.
            let shares_link = lane == Lane::Collectives && self.info(peer).host_id != self.info(self.rank).host_id;
            Some((lane, peer, match link {
                Link::Tcp(tcp) if shares_link => Link::Tcp(tcp.limiting_unsent()),
                link => link,
            }))
        })
    }

    /// Has the control thread open a link to `peer`, which arrives in the inbox.
    pub fn dial(&self, lane: Lane, peer: usize) {
        let Some(process) = &self.process else { return };
        let messages = lane != Lane::Collectives;
        let layout =
            if messages { Layout::Messages } else { Layout::for_collectives(self.local_ranks().count() - 1) };
        let WorldId { generation, number: world } = self.key.id;
        let (from, to) = (self.job_rank() as u32, self.members[peer] as u32);
        let id = LinkId { world, generation, from, to, messages, connection: 0, connections: 1 };
        let dial = dialling::dial(process.share(), self.inbox.clone(), id, self.info(peer).clone(), layout);
        sys::spawn_on(&process.runtime, dial);
    }
}
