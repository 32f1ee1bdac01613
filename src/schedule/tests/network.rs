//! Times real plans on a model of a network, with no clock: each host has one link, of some bandwidth and delay.
//!
//! Work within a host is free, and a step starts as soon as those that it depends on are done. Frames keep
//! their order on each link. Headers are left out, so bounds here are 5% under what a real link is held to.

use super::{
    costs::Cluster,
    scale::{F32, LOGARITHMIC, call},
};
use crate::schedule::{Blocks, Collective, step::Step, tuning::Tuning};

/// Bytes a second each way, and seconds one way.
#[derive(Clone, Copy, Debug)]
struct Link {
    rate: f64,
    delay: f64,
}

fn link(megabits: f64, milliseconds: f64) -> Link {
    Link { rate: megabits * 1e6 / 8.0, delay: milliseconds / 1e3 }
}

/// Hosts with these numbers of consecutive ranks.
fn hosts(sizes: &[usize], tuning: Tuning) -> Cluster {
    let ranks = sizes.iter().enumerate().flat_map(|(host, &size)| std::iter::repeat_n(host, size));
    Cluster::tuned(ranks.collect(), tuning)
}

/// The times, in order, at which a host's link is bringing frames in.
#[derive(Clone, Default)]
struct Busy(Vec<(f64, f64)>);

impl Busy {
    /// Gives a frame the first `lasts` seconds that are free from `begins` on, and returns when it has arrived.
    /// A later step's frame may begin before an earlier step's from another rank.
    fn book(&mut self, begins: f64, lasts: f64) -> f64 {
        let first = self.0.partition_point(|&(_, until)| until < begins);
        let (mut joined, mut next) = ((begins, begins + lasts), first);
        while let Some(&(from, until)) = self.0.get(next).filter(|&&(from, _)| from < joined.1) {
            joined = (joined.0.min(from), joined.1 + until - from.max(begins));
            next += 1;
        }
        self.0.splice(first..next, [joined]);
        joined.1
    }
}

/// When the last rank is done with `calls`, which each makes one after the other.
fn seconds(Cluster { selectors, hosts }: &Cluster, link: Link, calls: &[Collective<'_>]) -> f64 {
    let size = selectors.len();
    // By rank: when it is free for its next call. By host: when it is next free to send, and when it receives.
    let mut free = vec![0.0f64; size];
    let (mut outgoing, mut incoming) = (vec![0.0f64; size], vec![Busy::default(); size]);
    // By sender and receiver within a host: when the last frame went.
    let (mut local, mut step) = (vec![vec![0.0f64; size]; size], Step::default());
    for collective in calls {
        let plans = Vec::from_iter(selectors.iter().map(|selector| selector.plan(collective)));
        // By rank: when its first steps were done, for each number of them.
        let mut done = Vec::from_iter(free.iter().map(|&free| vec![free]));
        for index in 0..plans[0].steps {
            let mut arrivals = Vec::new();
            for (rank, plan) in plans.iter().enumerate() {
                plan.write(index, &mut step);
                let start = done[rank][step.after.max((index + 1).saturating_sub(plan.window))];
                for send in &step.sends {
                    if hosts[send.peer] == hosts[rank] {
                        local[rank][send.peer] = local[rank][send.peer].max(start);
                        free[send.peer] = free[send.peer].max(local[rank][send.peer]);
                        continue;
                    }
                    let (leaves, lasts) =
                        (start.max(outgoing[hosts[rank]]), send.from.len as f64 / link.rate);
                    outgoing[hosts[rank]] = leaves + lasts;
                    arrivals.push((leaves + link.delay, lasts, send.peer));
                }
            }
            arrivals.sort_by(|one, other| one.0.total_cmp(&other.0));
            for (begins, lasts, rank) in arrivals {
                free[rank] = free[rank].max(incoming[hosts[rank]].book(begins, lasts));
            }
            for (done, &free) in done.iter_mut().zip(&free) {
                done.push(free);
            }
        }
    }
    free.into_iter().fold(0.0, f64::max)
}

/// The call's time over its floor: one delay, and the time for the bytes that the busiest host must move.
fn floors(cluster: &Cluster, link: Link, name: &str, len: usize) -> f64 {
    let (collective, len) = call(name, cluster.hosts.len(), len, F32);
    let size = cluster.hosts.len() as f64;
    let sizes =
        Vec::from_iter(cluster.hosts.chunk_by(|one, other| one == other).map(|ranks| ranks.len() as f64));
    let busiest =
        |lengths: &dyn Fn(f64) -> f64| sizes.iter().map(|&ranks| lengths(ranks)).fold(0.0, f64::max);
    let lengths = match name {
        "allreduce" => 2.0 - 2.0 / sizes.len() as f64,
        "broadcast" | "reduce" => 1.0,
        "alltoall" => busiest(&|ranks| ranks * (1.0 - ranks / size)),
        _ => busiest(&|ranks| 1.0 - ranks / size),
    };
    seconds(cluster, link, &[collective]) / (link.delay + len as f64 * lengths / link.rate)
}

/// Each of `names`, with `len` bytes on hosts of these `sizes`, takes from 1 to `most` floors.
fn check(sizes: &[usize], link: Link, names: &[&str], len: usize, most: f64) {
    let tuning =
        Tuning::across_hosts(sizes.len(), std::time::Duration::from_secs_f64(2.0 * link.delay + 1e-4), None);
    check_tuned(&hosts(sizes, tuning), link, names, len, most);
}

fn check_tuned(cluster: &Cluster, link: Link, names: &[&str], len: usize, most: f64) {
    for name in names {
        let floors = floors(cluster, link, name, len);
        let case = format!("{name} of {len} on {:?}, {link:?}: {floors:.3} floors", cluster.hosts);
        println!("{case}");
        assert!((1.0..=most).contains(&(floors + 1e-9)), "{case}");
    }
}

const LARGE: [&str; 5] = ["allreduce", "allgather", "broadcast", "reduce_scatter", "alltoall"];
const LENGTHS: [usize; 2] = [8_000_000, 9_876_548];

#[test]
fn large_calls_keep_short_links_busy() {
    for len in LENGTHS {
        check(&[1; 4], link(1000.0, 0.0), &LARGE, len, 1.07);
        check(&[1; 4], link(1000.0, 1.0), &LARGE, len, 1.07);
        check(&[1; 8], link(250.0, 0.5), &LARGE, len, 1.07);
    }
    for count in [2, 3, 5, 7, 12] {
        check(&vec![1; count], link(250.0, 0.5), &LARGE, LENGTHS[1], 1.09);
    }
}

#[test]
fn large_calls_keep_long_links_busy() {
    for len in LENGTHS {
        check(&[1; 4], link(500.0, 10.0), &LARGE, len, 1.17);
        check(&[1; 3], link(500.0, 10.0), &LARGE, len, 1.17);
    }
    check(&[1; 2], link(1000.0, 25.0), &LARGE, 40_000_000, 1.14);
    check(&[1; 4], link(10_000.0, 1.0), &LARGE, 64_000_000, 1.09);
}

#[test]
fn each_byte_enters_and_leaves_a_host_once_whatever_its_ranks() {
    let link = link(1000.0, 0.5);
    for len in LENGTHS {
        check(&[4; 2], link, &LARGE, len, 1.05);
    }
    for sizes in [&[3; 2][..], &[6; 2], &[12; 2], &[3; 4], &[5, 3], &[1, 7, 2], &[4; 3]] {
        check(sizes, link, &["allgather", "broadcast"], LENGTHS[1], 1.09);
    }
    for sizes in [&[4; 2][..], &[4; 3], &[4, 4, 1], &[4, 2, 2], &[1; 4]] {
        check(sizes, link, &["allreduce"], LENGTHS[1], 1.09);
        // A host with half of the ranks receives its half of the buffer from each of two others.
        check(sizes, link, &["reduce_scatter"], LENGTHS[1], if sizes == [4, 2, 2] { 1.4 } else { 1.09 });
        let cluster = hosts(sizes, Tuning::NETWORK);
        let costs = cluster.costs(call("reduce", cluster.hosts.len(), LENGTHS[0], F32).0);
        // Owners' ranges differ by an element.
        assert!(
            costs.host_sends.max(costs.host_receives) <= LENGTHS[0] + 16,
            "reduce on {sizes:?}: {costs:?}"
        );
        // The result leaves its owners behind the values that they have in flight for each other.
        check(sizes, link, &["reduce"], LENGTHS[1], if sizes.len() == 2 { 1.05 } else { 1.7 });
    }
}

/// Each such host has two subtrees, and both values must leave it.
#[test]
fn hosts_of_three_six_or_twelve_send_two_partial_sums() {
    let link = link(500.0, 0.0);
    check(&[3; 2], link, &["allreduce"], LENGTHS[0], 1.52);
    for sizes in [&[3; 2][..], &[6; 2], &[12; 2], &[3; 4]] {
        check(sizes, link, &["allreduce"], LENGTHS[1], 1.57);
        check(sizes, link, &["reduce_scatter"], LENGTHS[1], 2.1);
        check(sizes, link, &["reduce"], LENGTHS[1], if sizes.len() == 2 { 1.55 } else { 2.1 });
    }
}

#[test]
fn uneven_blocks_enter_a_host_once() {
    let (starts, link) = (super::starts((1..=6).map(|share| share * 400_004)), link(1000.0, 0.5));
    let allgatherv = Collective::Allgather { blocks: Blocks::Starts(&starts), in_place: false };
    let floor = link.delay + (starts[6] - starts[3]) as f64 / link.rate;
    let floors = seconds(&hosts(&[3; 2], Tuning::NETWORK), link, &[allgatherv]) / floor;
    assert!(floors < 1.05, "{floors:.3} floors");
}

#[test]
fn broadcasts_from_each_rank_in_turn_keep_the_links_busy() {
    for (count, link, most) in
        [(4, link(500.0, 10.0), 1.17), (8, link(250.0, 0.5), 1.07), (4, link(1000.0, 1.0), 1.07)]
    {
        let from =
            |rank| Collective::Allgather { blocks: Blocks::Only { rank, len: LENGTHS[0] }, in_place: true };
        let seconds = seconds(&Cluster::new(count, 1), link, &Vec::from_iter((0..count).map(from)));
        let floors = seconds / count as f64 / (link.delay + LENGTHS[0] as f64 / link.rate);
        println!("broadcasts in turn on {count} hosts, {link:?}: {floors:.3} floors");
        assert!(floors <= most, "{count} hosts, {link:?}: {floors:.3} floors");
    }
}

#[test]
fn a_scatter_and_allgather_takes_two_delays_however_many_hosts() {
    for sizes in [&[1; 4][..], &[1; 8], &[3; 4]] {
        let cluster = hosts(sizes, Tuning { chain_hosts: 0, ..Tuning::NETWORK });
        check_tuned(&cluster, link(500.0, 10.0), &["broadcast"], LENGTHS[0], 1.12);
    }
}

#[test]
fn small_calls_take_no_more_delays_than_a_barrier() {
    let link = Link { rate: f64::INFINITY, delay: 1.0 };
    let few_hosts = [(2, 1), (4, 1), (8, 1), (2, 3), (2, 4), (8, 3), (4, 6), (8, 8)];
    let cases = few_hosts.map(|case| (case, 1.0)).into_iter().chain([
        ((9, 1), 3.0),
        ((21, 1), 3.0),
        ((20, 4), 3.0),
        ((40, 1), 5.0),
    ]);
    for ((count, per_host), most) in cases {
        let cluster = Cluster::new(count * per_host, per_host);
        let delays = |name, len| seconds(&cluster, link, &[call(name, count * per_host, len, F32).0]);
        assert_eq!(delays("barrier", 0), most, "barrier on {count} × {per_host}");
        for name in LOGARITHMIC {
            for len in [8, 1024] {
                assert!(delays(name, len) <= most, "{name} of {len} on {count} × {per_host}");
            }
        }
    }
}

#[test]
fn hosts_of_several_ranks_keep_the_link_busy_while_they_combine() {
    let floors = floors(&Cluster::new(8, 4), link(1000.0, 10.0), "allreduce", 40_000_000);
    assert!(floors < 1.1, "{floors:.2} floors");
}

#[test]
fn a_plan_that_stops_and_waits_is_caught() {
    let cluster = hosts(&[1; 4], Tuning { in_flight: 0, ..Tuning::NETWORK });
    for name in ["allreduce", "allgather", "reduce_scatter", "alltoall"] {
        assert!(floors(&cluster, link(500.0, 10.0), name, 8_000_000) > 1.5, "{name}");
    }
}
