//! A message that was sent arrives however late it is asked for, at a cost that follows use.

use std::{fs, os::unix::fs::MetadataExt};

use rankwise::{
    ErrorKind::{RankLeft, Timeout},
    Op, Result,
    blocking::World,
};

use crate::harness::{Me, Setup, cross, each, os, part, sleep_ms, until};

const EAGER_LIMIT: usize = 256 << 10;
/// What each message counts against it, beside its bytes.
const OVERHEAD: usize = 64;

fn join(me: &Me) -> Result<World> {
    Ok(me.init()?.into_async().into())
}

fn message(number: usize, len: usize) -> Vec<u8> {
    Vec::from_iter((0..len).map(|at| ((number * 31 + at) % 251) as u8))
}

fn receive(world: &mut World, from: usize, tag: u32, number: usize, len: usize) -> Result<()> {
    let mut got = vec![0; len];
    world.recv(&mut got, from, tag)?;
    assert!(got == message(number, len), "message {number} of {len} bytes");
    Ok(())
}

/// Lists of lengths. All but the first fill the eager limit to the byte.
fn batches() -> [Vec<usize>; 5] {
    let mut mix = [0, 1, 32, 33, 700, 4097, 30_000].repeat(7);
    mix.push(EAGER_LIMIT - OVERHEAD - mix.iter().map(|len| len + OVERHEAD).sum::<usize>());
    [vec![8; 40], vec![0; 4096], vec![EAGER_LIMIT - OVERHEAD], vec![64; 2048], mix]
}

#[test]
fn whole_eager_limit_arrives_after_the_senders_process_has_gone() {
    let part = part(|me| {
        let (sender, ending) = me.variant.split_once(' ').unwrap();
        let sender: usize = sender.parse().unwrap();
        let mut worlds = vec![join(me)?];
        for _ in 1..2 * batches().len() {
            let group = worlds[0].duplicate()?;
            worlds.push(group);
        }
        // Half of the links are new. The others have carried just too little for any credit to have gone back.
        for world in &mut worlds[batches().len()..] {
            match me.rank == sender {
                true => world.send(&message(0, 65_000), 1 - sender, 9)?,
                false => receive(world, sender, 9, 0, 65_000)?,
            }
        }
        worlds[0].barrier()?;
        if me.rank != sender {
            me.wait_for("gone");
        }
        for (world, lengths) in worlds.iter_mut().zip(batches().iter().cycle()) {
            let mut messages = Vec::from_iter(lengths.iter().copied().enumerate());
            let tag = |number: usize| number as u32 % 3;
            if me.rank == sender {
                for (number, len) in messages {
                    world.send(&message(number, len), 1 - sender, tag(number))?;
                }
                continue;
            }
            messages.sort_by_key(|&(number, _)| 2 - tag(number));
            for (number, len) in messages {
                receive(world, sender, tag(number), number, len)?;
            }
        }
        match ending {
            _ if me.rank != sender => {
                let error = worlds[0].recv(&mut [0u8], sender, 0).unwrap_err();
                assert_eq!((error.kind(), error.ranks()), (RankLeft, &[sender][..]), "{error}");
            }
            "closes" => worlds.into_iter().try_for_each(World::close)?,
            "exits" => std::mem::forget(worlds),
            _ => {}
        }
        Ok(())
    });
    // With no launcher, rank 0's `close` waits for the others, and an exit with an open world is a crash.
    let possible = |(setup, case): &(Setup, &str)| setup.launched || !["0 closes", "1 exits"].contains(case);
    let cases = cross(Setup::pairs(), &["0 returns", "1 returns", "0 closes", "1 closes", "1 exits"]);
    let encrypted = cases.iter().filter(|(setup, _)| setup.tcp && setup.launched).map(|&case| (case, 1));
    each(
        cases.iter().copied().filter(possible).map(|case| (case, 0)).chain(encrypted),
        |((setup, case), encrypt)| {
            let mut job = part.job(setup, 2).variant(case).env("RANKWISE_ENCRYPT", encrypt).start();
            let sender = usize::from(case.starts_with('1'));
            job.outcome(sender).unwrap();
            let pid = job.pid(sender);
            until("the sender has gone", || os::state(pid).is_none_or(|state| state == 'Z'));
            job.open("gone");
            job.succeeds();
        },
    );
}

#[test]
fn slow_receiver_gets_all_that_a_sender_sent_before_it_closed() {
    let part = part(|me| {
        let mut world = join(me)?;
        for number in 0..50 {
            if me.rank == 0 {
                world.send(&message(number, 30_000), 1, 0)?;
            } else {
                receive(&mut world, 0, 0, number, 30_000)?;
                sleep_ms(5);
            }
        }
        if me.variant == "closes" { world.close() } else { Ok(()) }
    });
    each(cross(Setup::pairs(), &["closes", "returns"]), |(setup, ending)| {
        part.job(setup, 2).variant(ending).start().succeeds();
    });
}

#[test]
fn messages_for_which_no_call_waits_never_time_out() {
    let part = part(|me| {
        me.wait_for("go");
        let mut world = join(me)?;
        let (mut sends, mut receives) = (Vec::new(), Vec::new());
        if me.rank == 0 {
            sends.extend((0..400).map(|number| world.start_send(message(number, 1000), 1, 0)));
            (0..40).try_for_each(|number| world.send(&message(number, 8), 1, 1))?;
        } else {
            (0..400).try_for_each(|number| receive(&mut world, 0, 0, number, 1000))?;
        }
        // These stay unmatched for longer than the timeout.
        let mut idle = world.duplicate()?;
        for world in [&mut world, &mut idle].into_iter().filter(|_| me.rank == 0) {
            sends.push(world.start_send(message(7, 1 << 20), 1, 2));
            receives.push(world.start_recv(vec![0u8; 5], 1, 3));
        }
        let began = os::now();
        while world.allreduce_one((os::now() - began).as_secs(), Op::Min)? < 5 {
            sleep_ms(50);
        }
        if me.rank == 1 {
            (0..40).try_for_each(|number| receive(&mut world, 0, 1, number, 8))?;
            // The time before anybody waited does not count.
            sleep_ms(700);
            for world in [&mut idle, &mut world] {
                world.send(&message(8, 5), 0, 3)?;
                receive(world, 0, 2, 7, 1 << 20)?;
            }
        }
        for pending in receives.into_iter().rev() {
            assert_eq!(pending.wait()?, message(8, 5));
        }
        sends.into_iter().try_for_each(|pending| pending.wait().map(drop))?;
        idle.close().and(world.close())
    });
    each(Setup::pairs(), |setup| {
        let mut job = part.job(setup, 2).env("RANKWISE_TIMEOUT", 3).start();
        job.all_heard("pid");
        job.open("go");
        job.succeeds();
    });
}

#[test]
fn started_receive_times_out_once_somebody_waits_for_it() {
    let part = part(|me| {
        me.wait_for("go");
        let mut world = join(me)?;
        if me.rank == 1 {
            me.wait_for("never");
        }
        let pending = world.start_recv([0u8], 1, 4);
        if me.variant == "close" { world.close() } else { pending.wait().map(drop) }
    });
    each(cross(Setup::pairs(), &["wait", "close"]), |(setup, call)| {
        let mut job = part.job(setup, 2).variant(call).env("RANKWISE_TIMEOUT", 3).start();
        job.all_heard("pid");
        job.open("go");
        job.failure(0).is(Timeout, &[1], &["recv"]);
    });
}

#[test]
fn tags_that_are_received_in_reverse_take_linear_work() {
    const MANY: u32 = 26_000;
    /// For 16 times the tags, linear work grows 16 times and quadratic work up to 256.
    const LINEAR: f64 = 48.0;
    let part = part(|me| {
        let mut world = join(me)?;
        // The processor time of all ranks. Between two, few of the messages fit the eager limit.
        let mut cost = |tags: u32| {
            let before = os::cpu_time();
            if world.size() == 1 {
                // With no link in the way, matching is most of the work.
                (0..tags).for_each(|tag| drop(world.start_send([tag], 0, tag)));
                for tag in (0..tags).rev() {
                    assert_eq!(world.recv_vec::<u32>(0, tag)?, [tag]);
                }
            } else if me.rank == 0 {
                (0..tags).for_each(|tag| drop(world.start_send([tag; 256], 1, tag)));
            } else {
                // This one reads past all the others. They are started, since a round trip for each would
                // measure the scheduler.
                world.recv(&mut [0u32; 256], 0, tags - 1)?;
                let rest = (0..tags - 1).rev().map(|tag| (tag, world.start_recv(vec![0; 256], 0, tag)));
                for (tag, pending) in Vec::from_iter(rest) {
                    assert!(pending.wait()? == [tag; 256]);
                }
            }
            world.barrier()?;
            world.allreduce_one((os::cpu_time() - before).as_secs_f64(), Op::Sum)
        };
        // A busy machine can spoil a measurement.
        let mut best = f64::INFINITY;
        for _ in 0..4 {
            if best > LINEAR {
                best = best.min(cost(MANY)? / cost(MANY / 16)?);
            }
        }
        me.say("ratio", best);
        world.close()
    });
    for (setup, size) in [(Setup::BY_HAND, 1)].into_iter().chain(cross(Setup::by_hand(), &[2])) {
        let mut job = part.job(setup, size).start();
        job.succeeds();
        let ratio: f64 = job.heard(0, "ratio").text.parse().unwrap();
        assert!(ratio <= LINEAR, "16 times the tags took {ratio:.0} times the work");
    }
}

/// This process's share of the shared pages that it has touched, plus all that its shared files have allocated.
fn shared_bytes() -> u64 {
    let maps = fs::read_to_string("/proc/self/smaps").unwrap();
    let (mut is_shared, mut bytes) = (false, 0);
    for line in maps.lines() {
        match Vec::from_iter(line.split_whitespace())[..] {
            ["Pss:", kib, _] if is_shared => bytes += kib.parse::<u64>().unwrap() << 10,
            [first, ..] if !first.ends_with(':') => is_shared = line.contains("/memfd:"),
            _ => {}
        }
    }
    for path in fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path()) {
        if fs::read_link(&path).is_ok_and(|file| file.to_string_lossy().starts_with("/memfd:")) {
            bytes += fs::metadata(path).map_or(0, |file| 512 * file.blocks());
        }
    }
    bytes
}

#[test]
fn a_byte_between_each_pair_of_48_ranks_takes_under_100_mib_of_shared_memory() {
    let part = part(|me| {
        let mut world = join(me)?;
        let others = || (0..48).filter(|&peer| peer != me.rank);
        others().try_for_each(|peer| world.send(&message(me.rank + 2 * peer, 1), peer, 0))?;
        others().try_for_each(|peer| receive(&mut world, peer, 0, peer + 2 * me.rank, 1))?;
        world.barrier()?;
        me.say("bytes", world.allreduce_one(shared_bytes(), Op::Sum)?);
        world.close()
    });
    let mut job = part.job(Setup::BY_HAND, 48).start();
    job.succeeds();
    let bytes: u64 = job.heard(0, "bytes").text.parse().unwrap();
    println!("{} MiB", bytes >> 20);
    // Each link has touched a page at least.
    assert!((48 * 47 * 4096..100 << 20).contains(&bytes), "{} MiB", bytes >> 20);
}
