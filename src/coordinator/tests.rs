//! The meeting point in virtual time.

use super::{
    protocol::{Join, Wait},
    *,
};
use crate::{
    Config, ErrorKind,
    job::{WorldId, peers::PeerInfo},
    signature::{Kind, Signature},
};

const TICK: Duration = Duration::from_millis(100);
const WORLD: WorldKey = WorldKey { id: WorldId { generation: 1, number: 0 }, first: 0 };

/// A meeting with the default limits, whose ranks answer every heartbeat unless they are `silent`.
struct Scene {
    meeting: Coordinator,
    silent: Vec<usize>,
    orders: Vec<(Vec<usize>, ToRank)>,
    notices: Vec<Notice>,
}

fn join(rank: usize, size: usize) -> Join {
    let mut info = PeerInfo::ours(&Config::isolated());
    (info.host, info.pid) = (format!("host-{rank}"), 100 + rank as u32);
    Join { rank, size, timeout: Config::isolated().timeout, info }
}

fn call(number: u64, len: usize) -> Signature {
    let mut call = Signature::new(Kind::Allreduce).len(len);
    call.number = number;
    call
}

impl Scene {
    fn gathering(size: usize, supervised: bool, present: impl IntoIterator<Item = usize>) -> Self {
        let mut meeting =
            Coordinator::new(Rules { supervised, ..Rules::supervised(size, Config::isolated().dead_after) });
        present.into_iter().for_each(|rank| meeting.join(join(rank, size)).unwrap());
        Self { meeting, silent: Vec::new(), orders: Vec::new(), notices: Vec::new() }
    }

    fn running(size: usize, supervised: bool) -> Self {
        let mut scene = Self::gathering(size, supervised, 0..size);
        scene.pass(0.0);
        assert!(matches!(scene.orders[..], [(_, ToRank::Welcome { .. })]));
        scene.orders.clear();
        scene
    }

    fn pass(&mut self, seconds: f64) -> &mut Self {
        for tick in 0..=(seconds * 10.0).round() as u32 {
            if tick > 0 {
                self.meeting.tick(TICK);
            }
            for action in self.meeting.take_actions() {
                match action {
                    Action::Send(ranks, ToRank::Beat(_)) => ranks
                        .into_iter()
                        .filter(|rank| !self.silent.contains(rank))
                        .for_each(|rank| self.meeting.receive(rank, ToCoordinator::Beat)),
                    Action::Send(ranks, order) => self.orders.push((ranks, order)),
                    Action::Notify(notice) => self.notices.push(notice),
                }
            }
        }
        self
    }

    /// `rank` is stuck on `peer`, with whom its link may be `broken`.
    fn wait(&mut self, rank: usize, call: Signature, peer: usize, broken: bool) {
        let broken = broken.then(|| (peer, "reset".into()));
        let wait = Wait {
            call,
            note: String::new(),
            all_arrived: false,
            on: vec![peer],
            waited: TICK,
            broken,
            awaited_by: AwaitedBy::Caller,
        };
        self.meeting.receive(rank, ToCoordinator::CollectiveWait(WORLD, Some(wait)));
    }

    fn leave(&mut self, rank: usize, after: u64) {
        self.meeting.receive(rank, ToCoordinator::Left(WORLD, after));
        self.meeting.receive(rank, ToCoordinator::Goodbye);
        self.meeting.disconnected(rank);
    }

    /// Each verdict so far: the first call that it breaks, its kind and its culprits.
    fn verdicts(&self) -> Vec<(u64, ErrorKind, Vec<usize>)> {
        let verdict = |(_, order): &(_, ToRank)| match order {
            ToRank::Broken { from, fault, .. } => Some((*from, fault.kind(), fault.culprits())),
            ToRank::Failed(fault) => Some((0, fault.kind(), fault.culprits())),
            ToRank::Refused(refusal) => Some((0, refusal.kind, refusal.ranks.clone())),
            _ => None,
        };
        self.orders.iter().filter_map(verdict).collect()
    }

    fn message(&self) -> &str {
        match &self.notices[0] {
            Notice::Verdict { message, .. } | Notice::Warning(message) => message,
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn only_the_first_death_is_told() {
    let mut scene = Scene::running(4, true);
    scene.wait(0, call(7, 1), 1, false);
    for (rank, ending) in [(3, Ending::Signal(libc::SIGSEGV)), (1, Ending::Status(1))] {
        scene.meeting.disconnected(rank);
        scene.meeting.ended(rank, ending);
    }
    assert_eq!(scene.pass(100.0).verdicts(), [(0, ErrorKind::RankLost, vec![3])]);
    assert_eq!(scene.orders[0].0, [0, 1, 2]);
    assert_eq!(scene.message(), "rank 3 (host-3, pid 103) was killed by SIGSEGV during allreduce #7");
}

#[test]
fn last_words_beat_an_exit_status_that_overtakes_them() {
    let mut scene = Scene::running(2, true);
    scene.meeting.ended(1, Ending::Status(3));
    scene
        .pass(0.1)
        .meeting
        .receive(1, ToCoordinator::Failed(Fault::Aborted { rank: 1, reason: "no".into() }));
    assert_eq!(scene.pass(1.0).verdicts(), [(0, ErrorKind::Aborted, vec![1])]);
}

#[test]
fn vanished_rank_is_a_fault_only_once_it_is_needed_and_then_within_a_second() {
    for (supervised, link_broke, delay) in [(false, true, 0.0), (false, false, 0.5), (true, false, 0.5)] {
        let mut scene = Scene::running(3, supervised);
        scene.meeting.disconnected(2);
        assert_eq!(scene.pass(100.0).verdicts(), []);
        scene.wait(0, call(1, 1), if link_broke { 2 } else { 1 }, link_broke);
        assert_eq!(scene.pass(delay).verdicts(), [(0, ErrorKind::RankLost, vec![2])]);
    }
}

#[test]
fn silent_rank_is_lost_after_the_limit_and_within_two_seconds_more() {
    for phase in 0..10 {
        let mut scene = Scene::running(3, true);
        scene.pass(f64::from(phase) / 10.0).silent.push(1);
        assert_eq!(scene.pass(30.0).verdicts(), []);
        assert_eq!(scene.pass(2.0).verdicts(), [(0, ErrorKind::RankLost, vec![1])]);
        assert!(matches!(scene.notices[..], [Notice::Verdict { .. }, Notice::Silent(1)]));
    }
}

#[test]
fn suspended_job_neither_dies_nor_times_out() {
    let mut scene = Scene::running(3, true);
    scene.wait(0, call(1, 1), 1, false);
    scene.silent = vec![0, 1, 2];
    // Ranks resume one by one.
    for seconds in [4000.0, 5.0, 5.0] {
        scene.pass(seconds).silent.pop();
    }
    assert!(scene.pass(40.0).orders.is_empty(), "{:?}", scene.orders);
}

#[test]
fn late_ranks_get_one_warning_at_a_minute_and_an_error_at_the_timeout() {
    for during in ["init", "allreduce #3"] {
        let present = [0, 1, 3, 4, 6, 7];
        let mut scene =
            if during == "init" { Scene::gathering(8, true, present) } else { Scene::running(8, true) };
        // Each waits on a neighbour that is only waiting too.
        present.into_iter().for_each(|rank| scene.wait(rank, call(3, 1), rank ^ 7, false));
        assert!(scene.pass(59.0).orders.is_empty());
        assert!(matches!(&scene.pass(2.0).orders[..], [(ranks, ToRank::Warning(_))] if *ranks == present));
        assert!(scene.message().ends_with(&format!("have not arrived at {during} after 60 s of waiting")));
        assert_eq!(scene.pass(1738.0).orders.len(), 1);
        let from = if during == "init" { 0 } else { 3 };
        assert_eq!(scene.pass(2.0).verdicts(), [(from, ErrorKind::Timeout, vec![2, 5])]);
    }
}

#[test]
fn progress_restarts_the_clock() {
    let mut scene = Scene::running(2, true);
    for _ in 0..40 {
        scene.wait(0, call(1, 1), 1, false);
        scene.pass(50.0).meeting.receive(0, ToCoordinator::CollectiveWait(WORLD, None));
    }
    assert!(scene.orders.is_empty());
}

#[test]
fn mismatch_is_judged_as_soon_as_all_have_called() {
    for (lengths, culprits) in
        [([1, 2, 1, 1], vec![1]), ([1, 1, 2, 3], vec![2, 3]), ([1, 1, 2, 2], vec![0, 1, 2, 3])]
    {
        let mut scene = Scene::running(4, false);
        for (rank, len) in lengths.into_iter().enumerate() {
            assert_eq!(scene.pass(1.0).verdicts(), []);
            scene.wait(rank, call(5, len), rank ^ 1, false);
        }
        assert_eq!(scene.pass(0.0).verdicts(), [(5, ErrorKind::Mismatch, culprits)]);
    }
}

#[test]
fn rank_that_left_breaks_only_the_calls_that_it_missed() {
    let mut scene = Scene::running(3, false);
    scene.leave(2, 4);
    scene.wait(0, call(4, 1), 1, false);
    assert_eq!(scene.pass(10.0).verdicts(), []);
    scene.wait(0, call(5, 1), 1, false);
    assert_eq!(scene.pass(0.0).verdicts(), [(5, ErrorKind::RankLeft, vec![2])]);
}

#[test]
fn wait_that_an_exit_has_left_behind_hides_no_later_call() {
    let mut scene = Scene::running(2, true);
    scene.wait(0, call(1, 1), 1, false);
    scene.meeting.disconnected(0);
    scene.meeting.ended(0, Ending::Status(0));
    scene.wait(1, call(4, 1), 0, true);
    assert_eq!(scene.pass(0.0).verdicts(), [(4, ErrorKind::RankLeft, vec![0])]);
}

#[test]
fn link_is_blamed_only_if_both_ends_stay_alive() {
    for (dies, culprits) in [(false, vec![0, 2]), (true, vec![0])] {
        let mut scene = Scene::running(3, false);
        scene.wait(2, call(1, 1), 0, true);
        assert_eq!(scene.pass(1.0).verdicts(), []);
        if dies {
            scene.meeting.disconnected(0);
        }
        assert_eq!(scene.pass(1.0).verdicts(), [(u64::from(!dies), ErrorKind::RankLost, culprits)]);
    }
}

#[test]
fn earlier_call_is_still_judged_after_a_later_one_has_broken() {
    let mut scene = Scene::running(3, false);
    let fault = Fault::Invalid { rank: 0, call: "broadcast #5".into(), why: "no".into() };
    scene.meeting.receive(0, ToCoordinator::Broke { world: WORLD, from: 5, fault });
    scene.meeting.disconnected(1);
    scene.wait(2, call(4, 1), 1, true);
    let verdicts = [(5, ErrorKind::InvalidArgument, vec![0]), (0, ErrorKind::RankLost, vec![1])];
    assert_eq!(scene.pass(0.0).verdicts(), verdicts);
}

#[test]
fn pretender_stops_a_gathering_job_but_not_a_running_one() {
    for (rank, size) in [(1, 3), (2, 4), (usize::MAX, 3)] {
        let pretender = || Join { rank, ..join(0, size) };
        let mut scene = Scene::gathering(3, false, [0, 1]);
        assert_eq!(scene.meeting.join(pretender()).unwrap_err().kind, ErrorKind::Config);
        assert_eq!(scene.pass(0.0).verdicts(), [(0, ErrorKind::Config, vec![])]);
        assert!(scene.meeting.join(join(2, 3)).is_err());

        let mut scene = Scene::running(3, false);
        assert!(!scene.meeting.is_for_next_job(rank) && scene.meeting.join(pretender()).is_err());
        assert!(scene.pass(1.0).orders.is_empty());
    }
}

#[test]
fn meeting_is_over_when_all_have_left() {
    let mut scene = Scene::running(2, false);
    scene.leave(1, 0);
    assert!(scene.meeting.is_for_next_job(1) && !scene.meeting.is_over());
    scene.leave(0, 0);
    assert!(
        scene.meeting.is_over() && scene.meeting.groups.is_empty() && scene.pass(100.0).orders.is_empty()
    );
}
