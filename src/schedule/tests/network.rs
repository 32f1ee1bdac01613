//! Times real plans on a model of a network, with no clock: each host has one link, of some bandwidth and delay.
//!
//! Work within a host is free, and a step starts as soon as those that it depends on are done.

use super::{
    costs::Cluster,
    scale::{F32, call},
};
use crate::schedule::{Collective, selector::Selector, step::Step, tuning::Tuning};

/// Bytes a second each way, and seconds one way.
#[derive(Clone, Copy, Debug)]
struct Link {
    rate: f64,
    delay: f64,
}

fn link(megabits: f64, milliseconds: f64) -> Link {
    Link { rate: megabits * 1e6 / 8.0, delay: milliseconds / 1e3 }
}

/// When the last rank is done.
fn seconds(Cluster { selectors, per_host }: &Cluster, link: Link, collective: Collective<'_>) -> f64 {
    let (size, host) = (selectors.len(), |rank: usize| rank / per_host);
    let plans = Vec::from_iter(selectors.iter().map(|selector| selector.plan(&collective)));
    // By rank: when its first steps were done, for each number of them. By host: when its link is next free.
    let mut done = vec![vec![0.0f64]; size];
    let (mut outgoing, mut incoming) = (vec![0.0f64; size], vec![0.0f64; size]);
    let mut step = Step::default();
    for index in 0..plans[0].steps {
        let mut ends = Vec::from_iter(done.iter().map(|done| done[index]));
        let mut arrivals = Vec::new();
        for (rank, plan) in plans.iter().enumerate() {
            plan.write(index, &mut step);
            let start = done[rank][step.after.max((index + 1).saturating_sub(plan.window))];
            for send in &step.sends {
                if host(send.peer) == host(rank) {
                    ends[send.peer] = ends[send.peer].max(start);
                    continue;
                }
                let (leaves, lasts) = (start.max(outgoing[host(rank)]), send.from.len as f64 / link.rate);
                outgoing[host(rank)] = leaves + lasts;
                arrivals.push((leaves + link.delay, lasts, send.peer));
            }
        }
        arrivals.sort_by(|one, other| one.0.total_cmp(&other.0));
        for (begins, lasts, rank) in arrivals {
            incoming[host(rank)] = begins.max(incoming[host(rank)]) + lasts;
            ends[rank] = ends[rank].max(incoming[host(rank)]);
        }
        for (done, end) in done.iter_mut().zip(ends) {
            done.push(end);
        }
    }
    done.iter().map(|done| done[done.len() - 1]).fold(0.0, f64::max)
}

/// The call's time over its floor: one delay, and the time for the bytes that the busiest host must move.
fn floors(cluster: &Cluster, link: Link, name: &str, len: usize) -> f64 {
    let (collective, len) = call(name, cluster.selectors.len(), len, F32);
    let away = 1.0 - cluster.per_host as f64 / cluster.selectors.len() as f64;
    let lengths = match name {
        "allreduce" => 2.0 * away,
        "broadcast" => 1.0,
        "alltoall" => cluster.per_host as f64 * away,
        _ => away,
    };
    seconds(cluster, link, collective) / (link.delay + len as f64 * lengths / link.rate)
}

#[test]
fn large_calls_keep_long_links_busy() {
    let cases = [
        (4, 1, link(500.0, 10.0), 8),
        (2, 1, link(1000.0, 25.0), 40),
        (8, 1, link(250.0, 0.5), 8),
        (4, 1, link(10_000.0, 1.0), 64),
    ];
    for (hosts, per_host, link, megabytes) in cases {
        let cluster = Cluster::new(hosts * per_host, per_host);
        for name in ["allreduce", "allgather", "broadcast", "reduce_scatter", "alltoall"] {
            let floors = floors(&cluster, link, name, megabytes * 1_000_000);
            println!("{name} on {hosts} × {per_host}, {link:?}: {floors:.2} floors");
            assert!(
                (1.0..1.25).contains(&(floors + 1e-9)),
                "{name} on {hosts} × {per_host}, {link:?}: {floors:.2} floors"
            );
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
    let hosts = Vec::from_iter((0..4).map(Some));
    let selectors = Selector::new(0, &hosts, Tuning { in_flight: 0, ..Tuning::NETWORK }).of_every_rank();
    let cluster = Cluster { selectors, per_host: 1 };
    for name in ["allreduce", "allgather", "reduce_scatter", "alltoall"] {
        assert!(floors(&cluster, link(500.0, 10.0), name, 8_000_000) > 1.5, "{name}");
    }
}
