//! Real links at settings that users cannot choose: 64-byte segments, 4 KiB send buffers and made-up
//! hosts, which reach every entry of the selector, every partial write and every mix of transports.

use std::{
    sync::{Barrier, mpsc},
    task::{Context, Waker},
    thread,
    time::Duration,
};

use half::bf16;

use crate::{
    Config, ErrorKind, Op, Transport,
    blocking::World,
    schedule::{
        selector::coverage::{Coverage, NARROW, WIDE},
        tuning::Tuning,
    },
    sys::block_on,
    testing::run_tuned,
};

/// The lengths of the symbolic tests' tuning, for elements of several bytes.
fn tiny(tuning: Tuning) -> Tuning {
    Tuning {
        segment: 64,
        in_flight: 320,
        piggyback_allreduce: 100,
        piggyback_pair: 200,
        piggyback_half_pair: 100,
        piggyback_gather: 100,
        piggyback_scatter: 100,
        ring_block: 80,
        host_block: 40,
        broadcast_segment: 48,
        bruck_block: 24,
        direct_root_block: 80,
        zero_copy_above: 300,
        beyond_cache: 1000,
        ..tuning
    }
}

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

        let (step_of, source) = (|rank| u64::from(rank == len % size || rank % 3 == 2), (len % size).min(2));
        let (mut step, mut state) = (step_of(rank), data(rank, len));
        world.sync_state(&mut step, &mut [&mut state]).unwrap();
        assert!(state == data(if step_of(rank) == 1 { rank } else { source }, len), "sync_state of {len}");

        let count = |rank: usize| len * (rank % 3) / 2;
        let all = world.allgatherv(&data(rank, count(rank))).unwrap();
        assert!((0..size).all(|rank| all.part(rank) == data(rank, count(rank))), "allgatherv of {len}");

        let (root, counts) = ((len + 1) % size, Vec::from_iter((0..size).map(count)));
        let gathered = world.gatherv(&data(rank, count(rank)), root).unwrap();
        assert!(gathered.as_ref() == Some(&all).filter(|_| rank == root), "gatherv of {len}");
        let part =
            world.scatterv(gathered.as_ref().map_or(&[], |all| all.as_slice()), &counts, root).unwrap();
        assert!(part == all.part(rank), "scatterv of {len}");

        let mut reduced = vec![0.0; len];
        world.reduce(&data(rank, len), &mut reduced, Op::Sum, root).unwrap();
        assert!(reduced == if rank == root { sums } else { vec![0.0; len] }, "reduce of {len}");

        let block = len / size;
        let (ours, mut scattered) = (rank * block..(rank + 1) * block, vec![bf16::ZERO; block]);
        let halves = Vec::from_iter(data(rank, block * size).into_iter().map(bf16::from_f32));
        world.reduce_scatter(&halves, &mut scattered, Op::Mean).unwrap();
        assert!(scattered == means[ours.clone()], "reduce_scatter of {len}");

        let mut in_place = halves.clone();
        world.reduce_scatter_in_place(&mut in_place, Op::Mean).unwrap();
        let expected = [&halves[..ours.start], &scattered, &halves[ours.end..]].concat();
        assert!(in_place == expected, "reduce_scatter_in_place of {len}");

        let mut wide = vec![0.0; block];
        world.reduce_scatter_to_f32(&halves, &mut wide, Op::Mean).unwrap();
        let expected = ours.clone().map(|at| sum(at, |x| bf16::from_f32(x).to_f32()) / size as f32);
        assert!(wide.into_iter().eq(expected), "reduce_scatter_to_f32 of {len}");

        let mut apart = vec![0.0; len];
        world.allreduce_into(&data(rank, len), &mut apart, Op::Sum).unwrap();
        assert!((0..len).all(|at| apart[at] == sum(at, |x| x)), "allreduce_into of {len}");

        let mut prefixes = data(rank, len);
        world.scan(&mut prefixes, Op::Sum).unwrap();
        let prefix = |at| pairwise(&Vec::from_iter((0..=rank).map(|rank| value(rank, at))));
        assert!((0..len).all(|at| prefixes[at] == prefix(at)), "scan of {len}");

        let mut exchanged = vec![0.0; block * size];
        world.alltoall(&data(rank, block * size), &mut exchanged).unwrap();
        let expected = (0..size).flat_map(|from| ours.clone().map(move |at| value(from, at)));
        assert!(exchanged.into_iter().eq(expected), "alltoall of {len}");
        exercise_lists(&mut world, &vec![block; size], root);
        exercise_lists(&mut world, &counts, root);
        world.barrier().unwrap();
    }
    world.close().unwrap();
}

fn exercise_lists(world: &mut World, counts: &[usize], root: usize) {
    let (rank, size) = (world.rank(), world.size());
    let block = |from, to| Vec::from_iter((0..counts[to]).map(|at| value(from, at * size + to)));
    let blank = |len| vec![0.0; len];
    let (ours, blanks) =
        (Vec::from_iter((0..size).map(|to| block(rank, to))), counts.iter().copied().map(blank));

    let (mut all, everyones) = (Vec::from_iter(blanks), Vec::from_iter((0..size).map(|of| block(of, of))));
    let mut in_place = all.clone();
    world.allgather_list(&ours[rank], &mut all).unwrap();
    assert!(all == everyones, "allgather_list of {counts:?}");
    in_place[rank].clone_from(&ours[rank]);
    world.allgather_list_in_place(&mut in_place).unwrap();
    assert!(in_place == everyones, "allgather_list_in_place of {counts:?}");

    let column = Vec::from_iter((0..size).map(|from| block(from, rank)));
    let sum = |at: usize| pairwise(&Vec::from_iter(column.iter().map(|block| block[at])));
    let (mut sums, mut expected) = (blank(counts[rank]), ours.clone());
    expected[rank] = (0..counts[rank]).map(sum).collect();
    world.reduce_scatter_list(&ours, &mut sums, Op::Sum).unwrap();
    assert!(sums == expected[rank], "reduce_scatter_list of {counts:?}");
    let mut in_place = ours.clone();
    world.reduce_scatter_list_in_place(&mut in_place, Op::Sum).unwrap();
    assert!(in_place == expected, "reduce_scatter_list_in_place of {counts:?}");

    let mut exchanged = vec![blank(counts[rank]); size];
    world.alltoall_list(&ours, &mut exchanged).unwrap();
    assert!(exchanged == column, "alltoall_list of {counts:?}");

    if counts.iter().all(|&count| count == counts[0]) {
        let (mut gathered, mut part) = (vec![blank(counts[0]); size], blank(counts[0]));
        world.gather_list(&ours[rank], &mut gathered, root).unwrap();
        assert!(rank != root || gathered == everyones, "gather_list of {counts:?}");
        world.scatter_list(&ours, &mut part, root).unwrap();
        assert!(part == column[root], "scatter_list of {counts:?}");
    }
}

/// Returns the entries of the selector that rank 0 has run.
fn check(
    size: usize,
    configure: fn(usize, Config) -> Config,
    tuning: Option<Tuning>,
    lengths: &'static [usize],
) -> Coverage {
    let play = move |world: World| match world.rank() {
        0 => Coverage::of(|| exercise(world, lengths)),
        _ => {
            exercise(world, lengths);
            Coverage::default()
        }
    };
    let (done, finished) = mpsc::channel();
    thread::spawn(move || done.send(run_tuned(size, configure, tuning, play)).is_ok());
    finished.recv_timeout(Duration::from_secs(300)).expect("a rank failed or hung").swap_remove(0)
}

fn narrow_tcp(_: usize, mut config: Config) -> Config {
    config.send_buffer = Some(4096);
    config.transport(Transport::Tcp)
}

fn hosts_of<const N: usize>(rank: usize, config: Config) -> Config {
    config.host(format!("node-{}", rank / N))
}

#[test]
fn every_entry_of_the_selector_gives_exact_results_on_every_mix_of_transports() {
    let mut coverage = Coverage::default();
    let mut run = |size, configure, tuning| {
        coverage.add(check(size, configure, Some(tiny(tuning)), &[0, 1, 5, 40, 333]));
    };
    for size in [1, 2, 3, 5, 7, 13] {
        for configure in [|_, config| config, narrow_tcp, hosts_of::<2>, hosts_of::<3>] {
            run(size, configure, NARROW);
        }
    }
    for tuning in [NARROW, WIDE] {
        run(9, hosts_of::<4>, tuning);
    }
    run(7, narrow_tcp, WIDE);
    assert_eq!(coverage.missing(), [""; 0]);
}

#[test]
fn frames_larger_than_the_socket_buffers_resume_after_partial_writes() {
    check(2, narrow_tcp, None, &[2047, 2049, 30_001]);
    check(3, narrow_tcp, None, &[2047, 2049, 30_001]);
}

#[test]
fn encrypted_frames_resume_after_partial_writes_on_one_connection_or_several() {
    let encrypted = |rank, config| narrow_tcp(rank, config).encrypt(true);
    check(3, encrypted, Some(tiny(NARROW)), &[0, 1, 40]);
    check(2, encrypted, Some(Tuning { zero_copy_above: 0, ..Tuning::NETWORK }), &[2047, 40_001]);
    let striped = |rank, mut config: Config| {
        config.connections = Some(3);
        hosts_of::<2>(rank, config).encrypt(true)
    };
    check(4, striped, None, &[100_003]);
}

#[test]
fn zero_copy_frames_resume_after_partial_writes_and_share_calls_with_shared_memory() {
    let tuning = Some(Tuning { zero_copy_above: 0, ..Tuning::NETWORK });
    check(2, narrow_tcp, tuning, &[40_001]);
    check(5, hosts_of::<2>, tuning, &[100_003]);
}

#[test]
fn what_a_rank_overwrites_after_forgetting_its_call_is_never_a_result() {
    const LEN: usize = 40 << 10;
    let tuning = Some(Tuning { zero_copy_above: 0, piggyback_gather: 0, ..Tuning::LOOPBACK });
    let turn = Barrier::new(2);
    let play = |mut world: World| {
        world.barrier().unwrap();
        let (mut world, mut data) = (crate::World::from(world), vec![1u8; LEN]);
        let root = world.rank() == 0;
        let mut call = Box::pin(world.broadcast(&mut data, 0));
        // The receiver opens the call. The root sends, and goes as far as it can while its frame is unread.
        for goes in [!root, root] {
            assert!(!goes || call.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
            turn.wait();
        }
        if root {
            std::mem::forget(call);
            data.fill(2);
            turn.wait();
            block_on(world.barrier())
        } else {
            turn.wait();
            block_on(call)
        }
    };
    let outcomes = run_tuned(2, |_, config| config.transport(Transport::Tcp), tuning, play);
    assert!(outcomes.into_iter().all(|outcome| outcome.unwrap_err().kind() == ErrorKind::Cancelled));
}

#[test]
fn call_that_is_dropped_while_it_yields_to_the_runtime_breaks_the_world() {
    let mut world = block_on(crate::World::init_with(Config::isolated())).unwrap();
    let mut poll = || std::pin::pin!(world.barrier()).poll(&mut Context::from_waker(Waker::noop()));
    assert!((0..1000).any(|_| poll().is_pending()));
    assert_eq!(block_on(world.barrier()).unwrap_err().kind(), ErrorKind::Cancelled);
}

#[test]
fn rings_wrap_and_fill_without_deadlock() {
    check(2, |_, config| config, None, &[16_641, 33_025, 700_001]);
    check(3, |_, config| config, None, &[400_003]);
    check(6, hosts_of::<4>, None, &[200_003]);
    check(19, |_, config| config, None, &[9001]);
}

#[test]
fn whole_eager_limit_passes_tiny_socket_buffers_while_the_receiver_makes_no_call() {
    let batches = [(4096, 0), (1, (256 << 10) - 64), (128, 1984)];
    for ((count, len), encrypt) in batches.into_iter().flat_map(|batch| [(batch, false), (batch, true)]) {
        let message = |number: usize| Vec::from_iter((0..len).map(|at| ((number + at) % 251) as u8));
        let (dropped, is_dropped) = mpsc::channel();
        let is_dropped = std::sync::Mutex::new(is_dropped);
        run_tuned(
            2,
            |rank, config| narrow_tcp(rank, config).encrypt(encrypt),
            None,
            |mut world| {
                if world.rank() == 0 {
                    (0..count).for_each(|number| world.send(&message(number), 1, number as u32).unwrap());
                    drop(world);
                    return dropped.send(()).unwrap();
                }
                is_dropped.lock().unwrap().recv_timeout(Duration::from_secs(120)).expect("a send has waited");
                for number in (0..count).rev() {
                    assert!(
                        world.recv_vec::<u8>(0, number as u32).unwrap() == message(number),
                        "{number} of {count}"
                    );
                }
            },
        );
    }
}
