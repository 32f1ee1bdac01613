//! Ranks wait for each other through several worlds, or only seem to.

use std::{sync::mpsc, thread, time::Duration};

use rankwise::{ErrorKind, Op, Result, blocking::World};
use tokio::{io::AsyncReadExt, runtime::Builder};

use crate::harness::{Job, Part, Setup, cross, each, part, sleep_ms};

/// Long enough for several inquiries.
const A_WHILE: u64 = 2000;

fn start(part: Part, setup: Setup, size: usize, variant: &str) -> Job {
    // Otherwise the test harness's main thread has a timer, and for all we know it could make a call.
    part.job(setup, size).env("RUST_TEST_THREADS", 1).variant(variant).start()
}

fn two_worlds() -> Result<(World, World)> {
    let mut first = World::init()?;
    let mut second = first.duplicate()?;
    second.set_name("second");
    Ok((first, second))
}

#[test]
fn cycle_around_a_mesh_is_a_deadlock_that_names_each_world() {
    let part = part(|me| {
        let mut world = World::init()?;
        let (mut row, mut column) = (world.split(me.rank / 2, 0)?, world.split(me.rank % 2, 0)?);
        row.set_name("row\n");
        let outcome =
            if [0, 3].contains(&me.rank) { row.barrier() } else { column.allreduce(&mut [0f32; 3], Op::Sum) };
        // The worlds outside the cycle go on.
        world.barrier()?;
        world.close()?;
        outcome
    });
    each(Setup::by_hand(), |setup| {
        let mut job = start(part, setup, 4, "");
        let waits = [
            "in barrier() #1 of world \"row\\n\"",
            "in allreduce(f32 × 3, Sum) #1 of the world from split #2",
        ];
        job.fails(&[], ErrorKind::Deadlock, &[0, 1], &[waits[0], waits[1], "waits for rank 3 ("]);
        job.failure(0).is(ErrorKind::Deadlock, &[0, 1], &["in world \"row\\n\": deadlock: rank 0"]);
    });
}

#[test]
fn any_mix_of_waits_in_two_worlds_is_a_deadlock() {
    let part = part(|me| {
        let (mut first, mut second) = two_worlds()?;
        // The counts of a world that is idle must be right too.
        for world in [&mut first, &mut second] {
            world.send_recv(&[1u8], 1 - me.rank, &mut [0u8], 1 - me.rank, 9)?;
            world.send(&[1u8], 1 - me.rank, 8)?;
        }
        if me.rank == 0 {
            return first.recv(&mut [0u8; 2], 1, 0);
        }
        match &me.variant[..] {
            "barrier" => second.barrier(),
            "send" => second.send(&vec![0u8; 1 << 20], 0, 0),
            "recv_any" => second.recv_any(&mut [0u8], 0).map(drop),
            "started allreduce" => second.start_allreduce([0u8], Op::Max).wait().map(drop),
            "started recv" => second.start_recv([0u8], 0, 0).wait().map(drop),
            "started recv_any" => second.start_recv_any([0u8], 0).wait().map(drop),
            "same_world barrier" => first.start_barrier().wait(),
            "joined barrier" => thread::scope(|scope| scope.spawn(|| second.barrier()).join().unwrap()),
            "spawned barrier" => {
                let runtime = Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
                let mut second = rankwise::World::from(second);
                runtime.block_on(runtime.spawn(async move { second.barrier().await })).unwrap()
            }
            _ => {
                let runtime = Builder::new_current_thread().enable_all().build().unwrap();
                let (mut first, mut second) = (rankwise::World::from(first), rankwise::World::from(second));
                let both = runtime.block_on(async { tokio::join!(first.barrier(), second.barrier()) });
                both.0.and(both.1)
            }
        }
    });
    let variants = [
        "barrier",
        "send",
        "recv_any",
        "started allreduce",
        "started recv",
        "started recv_any",
        "same_world barrier",
        "joined barrier",
        "spawned barrier",
        "both barrier",
    ];
    each(Vec::from_iter(Setup::by_hand()).into_iter().cycle().zip(variants), |(setup, variant)| {
        let call = format!("in {}(", variant.rsplit(' ').next().unwrap());
        start(part, setup, 2, variant).fails(
            &[],
            ErrorKind::Deadlock,
            &[0, 1],
            &["in recv(u8 × 2) with tag 0", &call],
        );
    });
}

#[test]
fn launcher_shows_the_cycle() {
    let part = part(|me| {
        let (mut first, mut second) = two_worlds()?;
        if me.rank == 0 { first.barrier() } else { second.barrier() }
    });
    let mut job = start(part, Setup { launched: true, ..Setup::BY_HAND }, 2, "");
    job.launcher_says("in barrier() #2 of the world from init");
    job.launcher_says("in barrier() #1 of world \"second\"");
}

#[test]
fn call_that_another_thread_or_task_will_make_is_no_deadlock() {
    let part = part(|me| {
        let (mut first, mut second) = two_worlds()?;
        if me.rank == 0 {
            second.barrier()?;
            return first.barrier().and_then(|()| first.close());
        }
        let runtime = || Builder::new_current_thread().enable_all().build().unwrap();
        match &me.variant[..] {
            "task with a timer" => {
                let (mut first, mut second) = (rankwise::World::from(first), rankwise::World::from(second));
                let late = async {
                    tokio::time::sleep(Duration::from_millis(A_WHILE)).await;
                    second.barrier().await
                };
                runtime().block_on(async { tokio::try_join!(first.barrier(), late) }).map(drop)
            }
            "task with a child process" => {
                let (mut first, mut second) = (rankwise::World::from(first), rankwise::World::from(second));
                let late = async {
                    let mut child = tokio::process::Command::new("sleep");
                    let mut child = child.arg("2").stdout(std::process::Stdio::piped()).spawn().unwrap();
                    child.stdout.take().unwrap().read_to_end(&mut Vec::new()).await.unwrap();
                    child.wait().await.unwrap();
                    second.barrier().await
                };
                runtime().block_on(async { tokio::try_join!(first.barrier(), late) }).map(drop)
            }
            "wait with a limit" => {
                let pending = first.start_barrier();
                assert!(!pending.wait_timeout(Duration::from_millis(A_WHILE)));
                second.barrier().and_then(|()| pending.wait())
            }
            variant => thread::scope(|scope| {
                let (give, take) = mpsc::channel::<World>();
                let late = scope.spawn(move || {
                    let mut second = take.recv().unwrap();
                    let began = std::time::Instant::now();
                    while began.elapsed() < Duration::from_millis(A_WHILE) {
                        if variant == "busy thread" { thread::yield_now() } else { sleep_ms(A_WHILE) }
                    }
                    second.barrier()
                });
                give.send(second).unwrap();
                first.barrier().and(late.join().unwrap())
            }),
        }
    });
    let variants = [
        "task with a timer",
        "task with a child process",
        "wait with a limit",
        "sleeping thread",
        "busy thread",
    ];
    each(cross([Setup::BY_HAND].into_iter(), &variants), |(setup, variant)| {
        start(part, setup, 2, variant).succeeds()
    });
}

#[test]
fn process_that_also_waits_for_a_slow_rank_is_in_no_deadlock() {
    let part = part(|me| {
        let (mut first, mut second) = two_worlds()?;
        let mut third = first.duplicate()?;
        match me.rank {
            0 => second.recv(&mut [0u8], 1, 0).and_then(|()| first.send(&[0u8], 1, 0))?,
            1 => thread::scope(|scope| {
                let helper = scope.spawn(|| {
                    match &me.variant[..] {
                        "store" => third.get(2, "key").map(drop)?,
                        "started" => {
                            // It is awaited only after its engine has said that nobody waits.
                            let pending = third.start_recv([0u8], 2, 0);
                            sleep_ms(700);
                            pending.wait().map(drop)?
                        }
                        _ => third.recv(&mut [0u8], 2, 0)?,
                    }
                    second.send(&[0u8], 0, 0)
                });
                first.recv(&mut [0u8], 0, 0).and(helper.join().unwrap())
            })?,
            _ => {
                sleep_ms(A_WHILE + 1000);
                third.put("key", b"").and_then(|()| third.send(&[0u8], 1, 0))?
            }
        }
        first.barrier().and_then(|()| first.close())
    });
    each(["store", "started", "recv"], |variant| start(part, Setup::BY_HAND, 3, variant).succeeds());
}
