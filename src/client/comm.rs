//! One rank's place in one world.

use std::{
    cmp::Ordering,
    sync::{Arc, Mutex, OnceLock, atomic::AtomicUsize},
};

use super::{
    dialling,
    handle::ProcessHandle,
    inbox::{COLLECTIVES, Inbox},
    job_info::JobInfo,
    process::Membership,
};
use crate::{
    Config, Error, ErrorKind, Result, Transport,
    coordinator::protocol::{MessageCounts, ToCoordinator},
    job::{
        WorldId, WorldKey,
        fault::{Death, Fault},
        peers::{PeerInfo, PeerTable, RankNames},
    },
    net::handshake::LinkId,
    signature::{Signature, digest},
    sys::{ForkGuard, lock},
    telemetry::stats::CallStats,
    transport::{links::Link, shm},
};

/// The name and the inbox of a world that is about to be formed.
pub(crate) struct Reservation(WorldId, Arc<Inbox>);

pub(crate) struct Comm {
    pub key: WorldKey,
    pub rank: usize,
    /// The job rank of each of the world's ranks.
    pub members: Vec<usize>,
    pub peer_table: Arc<PeerTable>,
    pub inbox: Arc<Inbox>,
    /// A process that is a job by itself has none.
    pub process: Option<ProcessHandle>,
    pub job: Arc<JobInfo>,
    /// The job's ranks on this host, against its cores.
    pub load: Ordering,
    pub fork: ForkGuard,
    /// The first error, which every later call returns.
    pub error: OnceLock<Error>,
    /// How many of the world's pending calls somebody waits for.
    pub awaited: Arc<AtomicUsize>,
    /// How many announcements and answers this rank has addressed to each peer, by job rank.
    pub counts: Mutex<MessageCounts>,
}

impl Comm {
    /// Joins the job, and takes a comm in the world of all its ranks.
    pub async fn join(config: &Config) -> Result<Self> {
        let Some((process, membership)) = ProcessHandle::join(config).await? else {
            let peer_table = Arc::new(PeerTable(vec![Some(PeerInfo::ours(config))]));
            let job = JobInfo::new(config, &peer_table, None);
            return Self::new(
                WorldId { generation: 1, number: 0 },
                vec![0],
                peer_table,
                Inbox::new(),
                None,
                job,
            );
        };
        let job = JobInfo::new(config, &membership.peer_table, Some(&process));
        let comm = Self::admitted(process, membership, job)?;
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

    /// A comm in the first world of a generation.
    pub fn admitted(process: ProcessHandle, membership: Membership, job: Arc<JobInfo>) -> Result<Self> {
        let Membership { generation, members, peer_table, inbox } = membership;
        Self::new(WorldId { generation, number: 0 }, members, peer_table, inbox, Some(process), job)
    }

    fn new(
        id: WorldId,
        members: Vec<usize>,
        peer_table: Arc<PeerTable>,
        inbox: Arc<Inbox>,
        process: Option<ProcessHandle>,
        job: Arc<JobInfo>,
    ) -> Result<Self> {
        let job_rank = process.as_ref().map_or(0, |process| process.rank);
        let rank = members.iter().position(|&member| member == job_rank);
        let rank = rank.filter(|_| members.iter().all(|&member| peer_table.info(member).is_some()));
        let rank =
            rank.ok_or_else(|| Error::config("the job sent a list of members that cannot be right"))?;
        Ok(Self {
            key: WorldKey { id, first: members[0] },
            rank,
            load: peer_table.load(job_rank),
            members,
            peer_table,
            inbox,
            process,
            job,
            fork: ForkGuard::new(),
            error: OnceLock::new(),
            awaited: Arc::default(),
            counts: Mutex::default(),
        })
    }

    /// Prepares for the world that collective number `call` forms. Peers may dial as soon as that call ends.
    pub fn reserve(&self, call: u64) -> Reservation {
        let id = WorldId { number: digest([self.key.id.number, call]), ..self.key.id };
        Reservation(id, self.process.as_ref().map_or_else(Inbox::new, |process| process.open_inbox(id)))
    }

    /// A comm in the world of these of our `ranks`.
    pub fn subgroup(&self, Reservation(id, inbox): Reservation, ranks: &[usize]) -> Result<Self> {
        let members = ranks.iter().map(|&rank| self.members[rank]).collect();
        let comm =
            Self::new(id, members, self.peer_table.clone(), inbox, self.process.clone(), self.job.clone())?;
        comm.report(ToCoordinator::Formed(comm.key, comm.members.clone()));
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

    /// Breaks the world here, from collective number `from` on, and returns its first error.
    pub fn fail(&self, from: u64, fault: &Fault, call: &Signature) -> Error {
        let error = self.error.get_or_init(|| self.error(fault, &call.title())).clone();
        self.inbox.post_verdict(from, fault.clone());
        error
    }

    pub fn fail_job_if_panicking(&self) {
        if std::thread::panicking() {
            self.fail_job(Fault::Died { rank: self.job_rank(), how: Death::Panicked });
        }
    }

    /// A stats for this world's collectives, or for its messages.
    pub fn stats(&self, collectives: bool) -> Arc<CallStats> {
        let WorldKey { id, first } = self.key;
        let registry = self.process.as_ref().map_or_else(Arc::default, |process| process.registry.clone());
        registry.stats(digest([id.generation.into(), id.number, first as u64]), collectives)
    }

    /// Counts an announcement or an answer for `peer`.
    pub fn tell(&self, peer: usize) {
        *lock(&self.counts).sent.entry(self.members[peer]).or_default() += 1;
    }

    pub fn report_told(&self) {
        let counts = lock(&self.counts);
        self.report(ToCoordinator::MessageCounts(self.key, counts.clone()));
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.members.len()
    }

    pub fn job_rank(&self) -> usize {
        self.members[self.rank]
    }

    pub fn info(&self, rank: usize) -> &PeerInfo {
        self.peer_table.info(self.members[rank]).expect("`new` saw a card for every member")
    }

    pub fn share_memory(&self, one: usize, other: usize) -> bool {
        self.info(one).shares_memory_with(self.info(other))
    }

    /// The world's ranks on this host.
    pub fn local_ranks(&self) -> impl Iterator<Item = usize> {
        (0..self.size()).filter(|&rank| self.info(rank).host_id == self.info(self.rank).host_id)
    }

    pub fn names(&self) -> RankNames<'_> {
        RankNames { peer_table: &self.peer_table, members: &self.members }
    }

    /// The error for meeting `fault` in the call titled `during`.
    pub fn error(&self, fault: &Fault, during: &str) -> Error {
        fault.details(self.names(), during).into_error()
    }

    pub fn report(&self, report: ToCoordinator) {
        self.process.as_ref().inspect(|process| process.report(report));
    }

    /// Breaks this world for all, from collective number `from` on, through a fault of our own.
    pub fn confess(&self, from: u64, fault: Fault) {
        self.inbox.post_verdict(from, fault.clone());
        self.process
            .as_ref()
            .inspect(|process| process.report_now(ToCoordinator::Broke { world: self.key, from, fault }));
    }

    /// Breaks every world of the job, through a fault of our own.
    pub fn fail_job(&self, fault: Fault) {
        self.inbox.post_verdict(0, fault.clone());
        if let Some(process) = &self.process {
            process.fail(&fault);
            process.report_now(ToCoordinator::Failed(fault));
        }
    }

    /// The link to `peer`, or why there is none, if that has arrived.
    pub fn take_link(&self, lane: u16, peer: usize) -> Option<Result<Link, String>> {
        let link = self.inbox.take_link(lane, self.members[peer])?;
        if matches!(link, Ok(Link::Tcp(_))) && self.share_memory(self.rank, peer) {
            self.process.as_ref()?.fell_back.call_once(|| {
                tracing::warn!(target: "rankwise", "cannot share memory with rank {peer}, so the link uses TCP");
            });
        }
        Some(link)
    }

    /// Has the control thread open a link to `peer`, which arrives in the inbox.
    pub fn dial(&self, lane: u16, peer: usize) {
        let Some(process) = &self.process else { return };
        let WorldId { generation, number: world } = self.key.id;
        let id =
            LinkId { world, generation, from: self.job_rank() as u32, to: self.members[peer] as u32, lane };
        // Messages go one way on a link, so a tray would not come back.
        let tray_size = if lane == COLLECTIVES { shm::tray_size(self.local_ranks().count() - 1) } else { 0 };
        let dial =
            dialling::dial(process.share(), self.inbox.clone(), id, self.info(peer).clone(), tray_size);
        process.runtime.spawn(dial);
    }
}
