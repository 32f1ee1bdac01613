//! Random jobs with random mishaps. Every rank must end with exact results or the right error.
//!
//! `CHAOS_SEED` is the first schedule, `CHAOS_COUNT` their number, and `CHAOS_LANES` how many run side by side.
//! `CHAOS_MISHAP` keeps only those with one mishap.
//! A new mishap needs an arm in [`inject`], which the victim runs, and one in [`check`].

pub mod schedule;

use std::{
    collections::BTreeMap,
    env,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::pin,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering},
    },
    task::{Context, Poll, Waker},
    thread,
    time::Duration,
};

use rankwise::{ErrorKind, Op, Result};
use rustix::process::Signal;

use self::schedule::{Mishap, Schedule};
use crate::harness::{Job, Me, PROMPT, Part, World, each, os, part, until};

/// `RANKWISE_DEAD_AFTER` where a rank freezes.
const DEAD_AFTER: Duration = Duration::from_secs(2);

#[test]
fn every_rank_ends_with_the_exact_result_or_the_right_error() {
    let part = part(|me| play(me, &Schedule::new(me.variant.parse().unwrap())));
    let setting = |name, default| env::var(name).map_or(default, |text| text.parse().expect(name));
    let (first, count) = (setting("CHAOS_SEED", 0), setting("CHAOS_COUNT", 100));
    let (next, times, failed) = (AtomicU64::new(first), Mutex::new(BTreeMap::new()), Mutex::new(Vec::new()));
    each(0..setting("CHAOS_LANES", 4), |_| {
        while let Some(seed) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|seed| seed - first < count)
        {
            let schedule = Schedule::new(seed);
            if env::var("CHAOS_MISHAP").is_ok_and(|only| only != format!("{:?}", schedule.mishap)) {
                continue;
            }
            match catch_unwind(AssertUnwindSafe(|| run(part, seed, &schedule))) {
                Ok(time) => times.lock().unwrap().entry(schedule.mishap).or_insert_with(Vec::new).push(time),
                Err(_) => {
                    eprintln!("CHAOS_SEED={seed} CHAOS_COUNT=1 repeats {schedule:?}");
                    failed.lock().unwrap().push(seed);
                }
            }
        }
    });
    let times = times.into_inner().unwrap();
    println!("mishap    schedules  median ms  longest ms   (until the last rank has its error)");
    for (mishap, mut times) in times.clone() {
        times.sort();
        let [median, longest] = [times.len() / 2, times.len() - 1]
            .map(|at| times[at].map_or("-".into(), |time: Duration| time.as_millis().to_string()));
        println!("{:<9} {:>9} {median:>10} {longest:>11}", format!("{mishap:?}"), times.len());
    }
    assert_eq!(failed.into_inner().unwrap(), [0u64; 0], "these seeds failed");
    assert!(!times.is_empty(), "no schedule was chosen");
}

fn run(part: Part, seed: u64, schedule: &Schedule) -> Option<Duration> {
    let dead_after = if schedule.mishap == Mishap::Freeze { DEAD_AFTER.as_secs() } else { 30 };
    let plan = part.job(schedule.setup, schedule.size).variant(seed).env("RANKWISE_DEAD_AFTER", dead_after);
    check(&mut plan.start(), schedule)
}

/// One rank's part.
fn play(me: &Me, schedule: &Schedule) -> Result<()> {
    let mut world = Some(me.init()?);
    let outcome = thread::scope(|scope| {
        for (at, &(call, late, delay)) in schedule.calls.iter().enumerate() {
            if late == me.rank {
                thread::sleep(delay);
            }
            if at == schedule.at {
                me.say("calling", "");
                if me.rank == schedule.victim {
                    inject(me, schedule, &mut world, scope)?;
                }
                while let (Mishap::Cancel, Some(world)) = (schedule.mishap, &mut world) {
                    world.allreduce(&mut cancelled_data(schedule), Op::Min)?;
                }
            }
            let Some(world) = &mut world else { return Ok(()) };
            call.make(world, at)?;
        }
        Ok(())
    });
    // The signal has come by now, so no job ends well before its mishap.
    let outcome = outcome.and_then(|()| world.as_mut().map_or(Ok(()), World::barrier));
    match world {
        Some(world) if outcome.is_ok() => world.close(),
        Some(world) if schedule.abrupt => {
            std::mem::forget(world);
            outcome
        }
        _ => outcome,
    }
}

fn inject<'a>(
    me: &'a Me,
    schedule: &'a Schedule,
    world: &mut Option<World>,
    scope: &'a thread::Scope<'a, '_>,
) -> Result<()> {
    let signal = |signal| {
        scope.spawn(move || {
            thread::sleep(schedule.delay);
            me.say("struck", "");
            os::raise(signal);
            if schedule.mishap != Mishap::Pause {
                me.wait_for("never");
            }
        });
    };
    let live = world.as_mut().unwrap();
    match schedule.mishap {
        Mishap::Nothing => {}
        Mishap::Pause | Mishap::Freeze => signal(Signal::STOP),
        Mishap::Kill => signal(Signal::KILL),
        Mishap::Panic => panic!("this rank is meant to panic"),
        Mishap::Abort => live.abort("chaos"),
        Mishap::Leave => drop(world.take()),
        Mishap::Mismatch => live.allreduce(&mut vec![0i8; schedule.calls[0].0.len], Op::Min)?,
        Mishap::Invalid => live.broadcast(&mut [0u8], schedule.size)?,
        Mishap::Cancel => {
            let mut world = world.take().unwrap().into_async();
            let (mut data, context) = (cancelled_data(schedule), &mut Context::from_waker(Waker::noop()));
            loop {
                let mut call = pin!(world.allreduce(&mut data, Op::Min));
                match call.as_mut().poll(context) {
                    Poll::Ready(outcome) => outcome?,
                    Poll::Pending => break me.say("struck", ""),
                }
            }
        }
    }
    Ok(())
}

/// All ranks reduce this again and again, until the victim drops a call that has to wait.
fn cancelled_data(schedule: &Schedule) -> Vec<u32> {
    vec![0; schedule.calls[0].0.len]
}

/// Checks every rank's end, and returns how long the verdict took.
fn check(job: &mut Job, schedule: &Schedule) -> Option<Duration> {
    let &Schedule { mishap, victim, size, setup, .. } = schedule;
    let (gone, both) = ([victim], [0, 1]);
    let mismatched: &[usize] = if size == 2 { &both } else { &gone };
    let (kind, culprits, except): (_, &[usize], &[usize]) = match mishap {
        Mishap::Nothing | Mishap::Pause => {
            if mishap == Mishap::Pause {
                let pid = job.pid(victim);
                until("the victim stops", || os::state(pid) == Some('T'));
                thread::sleep(schedule.pause);
                job.signal(victim, Signal::CONT);
            }
            job.succeeds();
            return None;
        }
        Mishap::Kill | Mishap::Freeze | Mishap::Panic => (ErrorKind::RankLost, &gone, &gone),
        Mishap::Abort => (ErrorKind::Aborted, &gone, &[]),
        Mishap::Leave => (ErrorKind::RankLeft, &gone, &gone),
        Mishap::Mismatch => (ErrorKind::Mismatch, mismatched, &[]),
        Mishap::Invalid => (ErrorKind::InvalidArgument, &gone, &[]),
        Mishap::Cancel => (ErrorKind::Cancelled, &gone, &gone),
    };
    job.fails(except, kind, culprits, &[&format!("rank {victim} (")]);
    let since = match mishap {
        Mishap::Kill | Mishap::Freeze | Mishap::Cancel => job.heard(victim, "struck").at,
        Mishap::Mismatch => job.all_heard("calling"),
        _ => job.heard(victim, "calling").at,
    };
    let time = job.time_to_fail(except, since);
    assert!(time < DEAD_AFTER + PROMPT, "the verdict took {time:?}");
    if setup.launched {
        let status = job.status();
        match mishap {
            Mishap::Kill | Mishap::Freeze => assert_eq!(status, Some(128 + 9)),
            Mishap::Panic => assert_eq!(status, Some(101)),
            _ => assert_eq!(status, Some(1)),
        }
    }
    Some(time)
}
