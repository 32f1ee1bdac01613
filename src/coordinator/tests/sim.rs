//! A coordinator with the default limits, and ranks that answer every heartbeat unless they are silent.

use std::time::Duration;

use crate::{
    Config, ErrorKind,
    coordinator::{
        Action, Coordinator, Notice, Rules,
        protocol::{AwaitedBy, Join, MessageCounts, MessageWait, ToCoordinator, ToRank, Wait},
    },
    job::{WorldId, WorldKey, fault::Ending, peers::PeerInfo},
    signature::{Kind, Signature},
};

const TICK: Duration = Duration::from_millis(100);
pub const WORLD: WorldKey = WorldKey { id: WorldId { generation: 1, number: 0 }, first: 0 };

pub struct Sim {
    pub coordinator: Coordinator,
    pub silent: Vec<usize>,
    /// Each rank that has been asked for a snapshot, as often as it has.
    pub asked: Vec<usize>,
    /// All but heartbeats and those questions.
    pub sent: Vec<(Vec<usize>, ToRank)>,
    pub notices: Vec<Notice>,
}

pub fn join(rank: usize, size: usize) -> Join {
    thread_local!(static INFO: PeerInfo = PeerInfo::ours(&Config::isolated()));
    let mut info = INFO.with(PeerInfo::clone);
    (info.host, info.pid) = (format!("host-{rank}"), 100 + rank as u32);
    Join { rank, size, timeout: Config::isolated().timeout, info, job: None }
}

pub fn rules(size: usize) -> Rules {
    Rules::supervised(size, Config::isolated().dead_after)
}

pub fn call(number: u64, len: usize) -> Signature {
    let mut call = Signature::new(Kind::Allreduce).len(len);
    call.number = number;
    call
}

pub fn wait(call: Signature, on: &[usize]) -> Wait {
    let (note, on) = (String::new(), on.to_vec());
    Wait {
        call,
        note,
        site: None,
        all_arrived: false,
        on,
        waited: TICK,
        timeout: Config::isolated().timeout,
        broken: None,
        awaited_by: AwaitedBy::Caller,
    }
}

/// A caller's wait for a further call of each of `on`.
pub fn recv(on: &[usize]) -> (Wait, MessageWait) {
    (
        wait(Signature::new(Kind::Recv), on),
        MessageWait { collectives: 0, needs_call: on.to_vec(), any: false },
    )
}

pub fn recv_any(on: &[usize]) -> (Wait, MessageWait) {
    let (wait, message) = recv(on);
    (wait, MessageWait { any: true, ..message })
}

impl Sim {
    fn new(rules: Rules, present: impl IntoIterator<Item = usize>) -> Self {
        let (size, mut coordinator) = (rules.size, Coordinator::new(rules));
        for rank in present {
            coordinator.join(join(rank, size)).unwrap();
        }
        Self { coordinator, silent: Vec::new(), asked: Vec::new(), sent: Vec::new(), notices: Vec::new() }
    }

    pub fn starting(size: usize, supervised: bool, present: impl IntoIterator<Item = usize>) -> Self {
        Self::new(Rules { supervised, ..rules(size) }, present)
    }

    pub fn running(size: usize, supervised: bool) -> Self {
        Self::running_with(Rules { supervised, ..rules(size) })
    }

    pub fn running_with(rules: Rules) -> Self {
        let mut sim = Self::new(rules.clone(), 0..rules.size);
        assert!(matches!(sim.pass(0.0).sent[..], [(_, ToRank::Welcome { .. })]));
        sim.sent.clear();
        sim
    }

    pub fn pass(&mut self, seconds: f64) -> &mut Self {
        for tick in 0..=(seconds * 10.0).round() as u32 {
            if tick > 0 {
                self.coordinator.tick(TICK);
            }
            for action in self.coordinator.take_actions() {
                match action {
                    Action::Send(ranks, ToRank::Beat(_)) => {
                        for rank in ranks.into_iter().filter(|rank| !self.silent.contains(rank)) {
                            self.coordinator.receive(rank, ToCoordinator::Beat);
                        }
                    }
                    Action::Send(ranks, ToRank::Inquire) => self.asked.extend(ranks),
                    Action::Send(ranks, message) => self.sent.push((ranks, message)),
                    Action::Notify(notice) => self.notices.push(notice),
                }
            }
        }
        self
    }

    pub fn report(&mut self, rank: usize, report: ToCoordinator) {
        self.coordinator.receive(rank, report);
    }

    /// `rank` is stuck on `peer` in a collective, and their link may be `broken`.
    pub fn wait(&mut self, rank: usize, call: Signature, peer: usize, broken: bool) {
        let wait = Wait { broken: broken.then(|| (peer, "reset".into())), ..wait(call, &[peer]) };
        self.report(rank, ToCoordinator::CollectiveWait(WORLD, Some(wait)));
    }

    pub fn counts(&mut self, rank: usize, sent: &[(usize, u64)], read: &[(usize, u64)]) {
        let counts =
            MessageCounts { sent: sent.iter().copied().collect(), read: read.iter().copied().collect() };
        self.report(rank, ToCoordinator::MessageCounts(WORLD, counts));
    }

    pub fn message_wait(&mut self, rank: usize, wait: (Wait, MessageWait)) {
        self.report(rank, ToCoordinator::MessageWait(WORLD, Some(wait)));
    }

    /// The wait of a rank that has sent and read nothing yet.
    pub fn first_message_wait(&mut self, rank: usize, wait: (Wait, MessageWait)) {
        self.counts(rank, &[], &Vec::from_iter(wait.0.on.iter().map(|&peer| (peer, 0))));
        self.message_wait(rank, wait);
    }

    pub fn leave(&mut self, rank: usize, after: u64) {
        self.report(rank, ToCoordinator::Left(WORLD, after));
        self.report(rank, ToCoordinator::Goodbye);
        self.coordinator.disconnected(rank);
    }

    /// The process of `rank` ends with its worlds still open.
    pub fn end(&mut self, rank: usize, ending: Ending) {
        self.coordinator.disconnected(rank);
        self.coordinator.ended(rank, ending);
    }

    /// Each verdict so far: the first call that it breaks, its kind and its culprits.
    pub fn verdicts(&self) -> Vec<(u64, ErrorKind, Vec<usize>)> {
        let verdict = |(_, message): &(_, ToRank)| match message {
            ToRank::Broken { from, fault, .. } => Some((*from, fault.kind(), fault.culprits())),
            ToRank::Failed(fault) => Some((0, fault.kind(), fault.culprits())),
            ToRank::Refused(refusal) => Some((0, refusal.kind, refusal.ranks.clone())),
            _ => None,
        };
        self.sent.iter().filter_map(verdict).collect()
    }

    /// The first line that the launcher is given.
    pub fn message(&self) -> &str {
        match self.notices.iter().find(|notice| !matches!(notice, Notice::Left(_))).unwrap() {
            Notice::Verdict { message, .. } | Notice::Warning(message) => message,
            other => panic!("{other:?}"),
        }
    }
}
