//! Real links at settings that users cannot choose: 64-byte segments, 4 KiB socket buffers and made-up
//! hosts, which reach every entry of the table, every partial write and every mix of transports.

use std::{sync::mpsc, thread, time::Duration};

use half::bf16;

use crate::{Config, Op, Transport, blocking::World, collective::table::Switches, testing::run_tuned};

const TINY: Switches = Switches {
    segment: 64,
    fan: 2,
    top: 3,
    reduction_rides: 100,
    pair_rides: 200,
    gather_rides: 100,
    direct_ranks: 4,
};

fn value(rank: usize, at: usize) -> f32 {
    ((rank * 7919 + at * 104_729) % 10_007) as f32 / 3.0 - 1500.0
}

fn pairwise(values: &[f32]) -> f32 {
    match values.len() {
        1 => values[0],
        len => {
            let (left, right) = values.split_at(len.next_power_of_two() / 2);
            pairwise(left) + pairwise(right)
        }
    }
}

fn exercise(mut world: World, lengths: &[usize]) {
    let (rank, size) = (world.rank(), world.size());
    let data = |rank, len| Vec::from_iter((0..len).map(|at| value(rank, at)));
    let sum =
        |at, round: fn(f32) -> f32| pairwise(&Vec::from_iter((0..size).map(|rank| round(value(rank, at)))));
    for &len in lengths {
        let mut sums = data(rank, len);
        world.allreduce(&mut sums, Op::Sum).unwrap();
        assert!((0..len).all(|at| sums[at] == sum(at, |x| x)), "f32 sums of {len}");

        let mut means = Vec::from_iter(data(rank, len).into_iter().map(bf16::from_f32));
        world.allreduce(&mut means, Op::Mean).unwrap();
        let mean = |at| bf16::from_f32(sum(at, |x| bf16::from_f32(x).to_f32()) / size as f32);
        assert!((0..len).all(|at| means[at] == mean(at)), "bf16 means of {len}");

        let mut copy = data(rank, len);
        world.broadcast(&mut copy, len % size).unwrap();
        assert!(copy == data(len % size, len), "broadcast of {len}");

        let count = |rank: usize| len * (rank % 3) / 2;
        let all = world.allgatherv(&data(rank, count(rank))).unwrap();
        assert!((0..size).all(|rank| all.part(rank) == data(rank, count(rank))), "allgatherv of {len}");
        world.barrier().unwrap();
    }
    world.close().unwrap();
}

fn check(
    size: usize,
    configure: fn(usize, Config) -> Config,
    switches: Option<Switches>,
    lengths: &'static [usize],
) {
    let (done, finished) = mpsc::channel();
    thread::spawn(move || done.send(run_tuned(size, configure, switches, |world| exercise(world, lengths))));
    assert_eq!(finished.recv_timeout(Duration::from_secs(300)).expect("a rank failed or hung").len(), size);
}

fn narrow_tcp(_: usize, mut config: Config) -> Config {
    config.socket_buffer = Some(4096);
    config.transport(Transport::Tcp)
}

fn hosts_of<const N: usize>(rank: usize, mut config: Config) -> Config {
    config.host = Some(format!("node-{}", rank / N));
    config
}

#[test]
fn tiny_segments_give_exact_results_on_every_mix_of_transports() {
    for size in [1, 2, 3, 7, 13] {
        for configure in [|_, config| config, narrow_tcp, hosts_of::<2>, hosts_of::<3>] {
            check(size, configure, Some(TINY), &[0, 1, 5, 24, 333]);
        }
    }
}

#[test]
fn frames_larger_than_the_socket_buffers_resume_after_partial_writes() {
    check(2, narrow_tcp, None, &[2047, 2049, 30_001]);
    check(3, narrow_tcp, None, &[2047, 2049, 30_001]);
}

#[test]
fn rings_wrap_and_fill_without_deadlock() {
    check(2, |_, config| config, None, &[700_001]);
    check(3, |_, config| config, None, &[400_003]);
    check(6, hosts_of::<4>, None, &[200_003]);
    check(19, |_, config| config, None, &[9001]);
}
