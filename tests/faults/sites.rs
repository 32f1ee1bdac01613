//! Errors say where in the program each side's call is, and in which world.

use std::time::Duration;

use rankwise::{ErrorKind, Op, blocking::World};
use tokio::runtime::Builder;

use crate::harness::{Job, Setup, each, part};

/// Says the line that it is on, and makes a call there.
macro_rules! here {
    ($me:expr, $call:expr) => {{
        $me.say("site", format_args!("{}:{}", file!(), line!()));
        $call
    }};
}

fn site(job: &mut Job, rank: usize) -> String {
    job.heard(rank, "site").text
}

#[test]
fn mismatch_gives_the_line_of_each_side_s_call() {
    let part = part(|me| {
        let mut world = World::init()?;
        world.set_name("all");
        let mut buckets = world.register_buckets::<f32>(&[("w", 3)], Op::Sum, 1)?;
        let runtime = Builder::new_current_thread().build().unwrap();
        let outcome = match &me.variant[..] {
            _ if me.rank == 0 => here!(me, world.barrier()),
            "blocking" => here!(me, world.allreduce_one(1, Op::Sum)).map(drop),
            "value" => here!(me, world.allgather_value("text".to_owned())).map(drop),
            "split" => here!(me, world.split(0, 0)).map(drop),
            "started split" => here!(me, world.start_duplicate()).wait().map(drop),
            "started" => {
                let pending = here!(me, world.start_allgatherv([1u8]));
                drop(world.start_barrier());
                pending.wait().map(drop)
            }
            "scoped" => world.scope(|scope| here!(me, scope.start_allgatherv(&[1u8])).wait().map(drop)),
            "same" => here!(me, world.check_same(&[[1u8]])),
            "named" => here!(me, world.allreduce_named(&mut [("w", [1u8])], Op::Sum)),
            "id" => {
                let id = buckets.id("w")?;
                here!(me, world.mark_ready_by_id(&mut buckets, id))?;
                world.finish_buckets(&mut buckets)
            }
            "buckets" => {
                here!(me, world.mark_ready(&mut buckets, "w"))?;
                world.finish_buckets(&mut buckets)
            }
            _ => {
                let mut world = rankwise::World::from(world);
                // A future that is never polled is no call.
                drop(world.barrier());
                let call = here!(me, world.allreduce_one(1, Op::Sum));
                return runtime.block_on(call).map(drop);
            }
        };
        outcome.and(world.close())
    });
    each(
        [
            "blocking",
            "value",
            "split",
            "started split",
            "started",
            "scoped",
            "same",
            "named",
            "id",
            "buckets",
            "async",
        ],
        |variant| {
            let mut job = part.job(Setup::BY_HAND, 2).variant(variant).start();
            let first = format!("called barrier() at {} and rank 1", site(&mut job, 0));
            let second = format!(" at {}", site(&mut job, 1));
            job.fails(
                &[],
                ErrorKind::Mismatch,
                &[0, 1],
                &["in world \"all\": ranks disagree", &first, &second],
            );
        },
    );
}

#[test]
fn mismatch_of_a_message_or_a_block_gives_both_lines() {
    let part = part(|me| {
        let mut world = World::init()?;
        // The message that does not fit is neither the first nor the last that its sender sends.
        if me.rank == 0 {
            world.send(&[0u8], 1, 1)?;
        }
        let outcome = match (me.rank, &me.variant[..]) {
            (0, "block") => here!(me, world.alltoallv(&[0u8; 2], &[0, 2])).map(drop),
            (0, "started") => here!(me, world.start_send([0u8; 2], 1, 0)).wait().map(drop),
            (0, "long") => here!(me, world.send(&vec![0u8; 1 << 20], 1, 0)),
            (0, _) => here!(me, world.send(&[0u8; 2], 1, 0)).and_then(|()| world.send(&[0u8], 1, 2)),
            (_, "block") => here!(me, world.alltoallv_into::<u8>(&[], &[0, 0], &mut [0; 3], &[3, 0])),
            (_, "started") => here!(me, world.start_recv([0u8; 3], 0, 0)).wait().map(drop),
            _ => world.recv(&mut [0u8], 0, 1).and_then(|()| here!(me, world.recv(&mut [0u8; 3], 0, 0))),
        };
        outcome.and_then(|()| world.barrier()).and(world.close())
    });
    for transport in ["shm", "tcp"] {
        each(["started", "ordinary", "long", "block"], |variant| {
            let job = part.job(Setup::BY_HAND, 2).env("RANKWISE_TRANSPORT", transport);
            let mut job = job.variant(variant).start();
            let sends = format!(" at {}, but ", site(&mut job, 0));
            let expects = format!("expects u8 × 3 at {}", site(&mut job, 1));
            job.failure(0).is(ErrorKind::Mismatch, &[0, 1], &[&sends, &expects]);
            let known = if variant == "block" { "sends u8 × 2, but " } else { &sends };
            job.failure(1).is(ErrorKind::Mismatch, &[0, 1], &[known, &expects]);
        });
    }
}

#[test]
fn timeout_says_where_the_waiting_rank_and_the_late_one_are() {
    let part = part(|me| {
        let mut world = World::init()?;
        if me.rank == 1 {
            here!(me, world.allreduce_one(1u8, Op::Max))?;
            me.wait_for("end");
            return Ok(());
        }
        world.allreduce_one(1u8, Op::Max)?;
        match &me.variant[..] {
            "collective" => here!(me, world.barrier()),
            "message" => here!(me, world.recv(&mut [0u8], 1, 0)),
            _ => here!(me, world.start_recv([0u8], 1, 0)).wait().map(drop),
        }
    });
    each(["collective", "message", "started"], |variant| {
        let mut job = part.job(Setup::BY_HAND, 2).env("RANKWISE_TIMEOUT", 4).variant(variant).start();
        let waiting = format!("; rank 0 is waiting at {}", site(&mut job, 0));
        let late = format!("; rank 1 is past allreduce(u8 × 1, Max) #1 at {}", site(&mut job, 1));
        job.failure(0).is(ErrorKind::Timeout, &[1], &[&waiting, &late]);
        job.open("end");
    });
}

#[test]
fn timeout_says_where_a_late_rank_waits_for_the_store_or_for_a_started_message() {
    let part = part(|me| {
        let mut world = World::init()?;
        let mut pair = world.split(usize::from(world.rank() == 2), 0)?;
        match (me.rank, &me.variant[..]) {
            (0, _) => return pair.barrier(),
            (1, "fence") => drop(here!(me, world.fence(Duration::MAX))),
            (1, _) => drop(here!(me, world.start_recv([0u8], 2, 0)).wait_timeout(Duration::from_secs(600))),
            _ => me.wait_for("end"),
        }
        Ok(())
    });
    each(["fence", "recv(u8 × 1)"], |variant| {
        let mut job = part.job(Setup::BY_HAND, 3).env("RANKWISE_TIMEOUT", 4).variant(variant).start();
        let (call, site) = (format!("; rank 1 is in {variant} "), format!(" at {}", site(&mut job, 1)));
        job.failure(0).is(ErrorKind::Timeout, &[1], &[&call, &site]);
        job.open("end");
    });
}

#[test]
fn timeout_in_the_store_gives_the_line_and_the_world() {
    let part = part(|me| {
        let mut world = World::init()?;
        world.set_name("all");
        match &me.variant[..] {
            _ if me.rank == 0 => me.wait_for("end"),
            "get" => drop(here!(me, world.get(0, "key"))?),
            "fence" => here!(me, world.fence(Duration::from_millis(100)))?,
            _ => drop(here!(me, world.fence_and_collect(Duration::from_millis(100)))?),
        }
        Ok(())
    });
    each(["get", "fence", "collect"], |variant| {
        let mut job = part.job(Setup::BY_HAND, 2).env("RANKWISE_TIMEOUT", 4).variant(variant).start();
        let waiting = format!("; rank 1 is waiting at {}", site(&mut job, 1));
        job.failure(1).is(ErrorKind::Timeout, &[0], &["in world \"all\": ", &waiting]);
        job.open("end");
    });
}

#[test]
fn deadlock_gives_the_line_of_each_wait() {
    let part = part(|me| {
        let mut world = World::init()?;
        match me.rank {
            0 => here!(me, world.barrier()),
            _ => here!(me, world.start_recv([0u8], 0, 4)).wait().map(drop),
        }
        .and(world.close())
    });
    let mut job = part.job(Setup::BY_HAND, 2).env("RUST_TEST_THREADS", 1).start();
    let first = format!("in barrier() #1 at {}", site(&mut job, 0));
    let second = format!("with tag 4 at {}", site(&mut job, 1));
    job.fails(&[], ErrorKind::Deadlock, &[0, 1], &[&first, &second]);
}
