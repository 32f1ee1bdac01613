//! Systems that are short of something.

use std::{error::Error, fs::File, io, net::TcpListener, process::Command, time::Duration};

use rankwise::ErrorKind::{Config, Io};
use rustix::{
    process::Resource,
    thread::{
        CapabilitySet, CapabilitySets, CpuSet, UnshareFlags, capabilities, sched_getaffinity,
        sched_setaffinity, set_capabilities,
    },
};

use crate::harness::{PROMPT, Setup, cross, each, os, part, sleep_ms};

#[test]
fn denied_shared_memory_falls_back_to_tcp_with_one_warning() {
    let part = part(|me| {
        match &*me.variant {
            "memfd" => os::deny(&[libc::SYS_memfd_create]),
            "memfd on 1" if me.rank == 1 => os::deny(&[libc::SYS_memfd_create]),
            "pages" => os::deny(&[libc::SYS_fallocate]),
            "file size" => os::limit(Resource::Fsize, 64 << 10),
            "reads" => os::deny(&[libc::SYS_process_vm_readv]),
            _ => {}
        }
        let mut world = me.init()?;
        [1, 300_000].into_iter().try_for_each(|len| world.sum(len))?;
        let all = world.allgather(&vec![me.rank as u8; 2 << 20])?;
        assert!(all.chunks(2 << 20).zip(0..).all(|(part, rank)| part == vec![rank; 2 << 20]));
        world.close()
    });
    let cases =
        [("memfd", [1, 1, 1]), ("memfd on 1", [0, 1, 0]), ("pages", [1, 1, 1]), ("file size", [1, 1, 1])];
    each(cross(Setup::by_hand(), &cases), |(setup, (variant, warnings))| {
        let mut job = part.job(setup, 3).variant(variant).env("RANKWISE_TRANSPORT", "auto").start();
        job.succeeds();
        assert_eq!([0, 1, 2].map(|rank| job.warnings(rank).len()), warnings);
        assert!(job.warnings(1)[0].contains("TCP"));
    });
    let mut job = part.job(Setup::BY_HAND, 3).variant("reads").start();
    job.succeeds();
    assert!(job.warnings(0).len() <= 1);
    // Asked for by name, it does not fall back.
    let mut job = part.job(Setup::BY_HAND, 3).variant("memfd").empty();
    job.add(0, &[]);
    job.failure(0).is(Io, &[], &["cannot use shared memory"]);
}

#[test]
#[ignore = "second tier: needs root"]
fn tiny_or_read_only_dev_shm_does_not_matter() {
    let part = part(|me| {
        // SAFETY: only the mounts are unshared, not the descriptors.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }.unwrap();
        for args in [&["--make-rprivate", "/"][..], &["-t", "tmpfs", "-o", &me.variant, "tmpfs", "/dev/shm"]]
        {
            assert!(Command::new("mount").args(args).status().unwrap().success());
        }
        let mut world = me.init()?;
        world.sum(2_000_000)?;
        world.close()
    });
    let setups = Setup::pairs().filter(|setup| !setup.tcp);
    each(cross(setups, &["size=1m", "ro"]), |(setup, options)| {
        part.job(setup, 4).variant(options).start().succeeds()
    });
}

/// Sets the limit as it is for any user: root may have more descriptors in flight between processes.
fn limit_descriptors(to: u64) {
    os::limit(Resource::Nofile, to);
    let sets = CapabilitySets { effective: CapabilitySet::empty(), ..capabilities(None).unwrap() };
    set_capabilities(None, sets).unwrap();
}

/// Sets a limit of 200 descriptors, and takes all that are free.
fn take_all_descriptors() -> Vec<File> {
    os::limit(Resource::Nofile, 200);
    Vec::from_iter(std::iter::from_fn(|| File::open("/dev/null").ok()))
}

fn stated_need(message: &str) -> usize {
    let need = message.split_once("needs ").and_then(|(_, rest)| rest.split_once(';')?.0.parse().ok());
    need.expect(message)
}

#[test]
fn too_few_descriptors_give_the_limit_and_the_need() {
    let part = part(|me| {
        // The first to fail has the launcher end the others, which must be ready for that.
        me.wait_for("go");
        limit_descriptors(me.variant.parse().unwrap());
        let mut world = me.init()?;
        world.sum(100_000)?;
        world.close()
    });
    each(Setup::pairs(), |setup| {
        let under = |limit: usize| {
            let mut job = part.job(setup, 6).variant(limit).start();
            job.all_heard("pid");
            job.open("go");
            job
        };
        let need = |limit: usize| {
            let failure = under(limit).failure(0);
            failure.is(Io, &[], &[&format!("the limit is {limit}, and this job needs "), "ulimit -n"]);
            stated_need(&failure.message)
        };
        let stated: usize = need(8);
        assert_eq!(need(stated - 1), stated);
        under(stated).succeeds();
    });
}

#[test]
fn launcher_runs_with_just_the_descriptors_that_it_asks_for() {
    let under = |limit: usize| {
        let script = format!("ulimit -n {limit}; exec \"$0\" bench -n 12 --ops barrier");
        let mut shell = Command::new("timeout");
        shell.args(["90", "sh", "-c", &script, env!("CARGO_BIN_EXE_rankwise")]).output().unwrap()
    };
    let refusal = String::from_utf8(under(20).stderr).unwrap();
    let ended = under(stated_need(&refusal));
    assert!(ended.status.success(), "{ended:?}");
}

#[test]
fn rank_with_room_for_a_socket_but_not_for_the_shared_memory_is_named() {
    let part = part(|me| {
        let mut world = me.init()?;
        world.barrier()?;
        // Its last two descriptors are enough for a socket and the next `accept`, but not for two files.
        let _taken = (me.rank == 1).then(|| take_all_descriptors().split_off(2));
        world.barrier()?;
        if me.rank == 1 {
            // The others hear of it although this rank is in no call.
            me.wait_for("told");
        }
        let mut world = rankwise::blocking::World::from(world.into_async());
        if me.rank == 0 {
            world.send(&[0u8], 1, 0)?;
        }
        world.barrier()
    });
    each(Setup::pairs().filter(|setup| !setup.tcp), |setup| {
        let mut job = part.job(setup, 3).start();
        job.fails(&[1], Io, &[1], &["cannot accept a link", "the limit is 200 file descriptors"]);
        job.open("told");
    });
}

#[test]
fn descriptors_that_the_program_uses_up_give_an_error_and_no_spinning() {
    let part = part(|me| {
        let _early = (me.variant == "init").then(take_all_descriptors);
        let say_source = |error: &rankwise::Error| {
            let cause = error.source().map(|cause| cause.downcast_ref::<io::Error>().unwrap());
            me.say("source", format_args!("{:?}", cause.map(io::Error::raw_os_error)));
        };
        let mut world = me.init()?;
        world.barrier()?;
        let _late = (me.variant == me.rank.to_string()).then(take_all_descriptors);
        world.barrier()?;
        // This needs links that the barrier did not.
        let outcome = world.sum(300_000).inspect_err(say_source);
        let used = os::cpu_time();
        sleep_ms(1000);
        assert!(os::cpu_time() - used < Duration::from_millis(200));
        outcome
    });
    let mut job = part.job(Setup::BY_HAND, 2).variant("init").start();
    job.fails(&[], Io, &[], &["the limit is 200, and this job needs"]);
    // Of two ranks the lower dials, so rank 1 cannot dial and rank 9 cannot answer.
    each(cross(Setup::pairs(), &[1, 9]), |(setup, short)| {
        let mut job = part.job(setup, 10).variant(short).start();
        job.fails(&[], Io, &[short], &["the limit is 200 file descriptors"]);
        assert_eq!(job.heard(short, "source").text, format!("Some(Some({}))", libc::EMFILE));
        assert_eq!(job.heard(0, "source").text, "None");
    });
}

#[test]
fn eight_ranks_on_one_core_do_1000_barriers_promptly() {
    let part = part(|me| {
        let (allowed, mut one) = (sched_getaffinity(None).unwrap(), CpuSet::new());
        one.set((0..CpuSet::MAX_CPU).find(|&cpu| allowed.is_set(cpu)).unwrap());
        sched_setaffinity(None, &one).unwrap();
        let mut world = me.init()?;
        (0..1000).try_for_each(|_| world.barrier())?;
        me.say("cpu", os::cpu_time().as_secs_f64());
        world.close()
    });
    for setup in Setup::by_hand() {
        let mut job = part.job(setup, 8).start();
        job.succeeds();
        // Other programs may hold the core, so count what the ranks used.
        let used: f64 = (0..8).map(|rank| job.heard(rank, "cpu").text.parse::<f64>().unwrap()).sum();
        println!("{setup:?}: {used:.2} s of CPU");
        assert!(used < 5.0);
    }
}

#[test]
fn fifty_jobs_run_at_once() {
    let part = part(|me| {
        let mut world = me.init()?;
        me.wait_for("go");
        world.sum(1000)?;
        world.close()
    });
    let mut jobs = Vec::from_iter(
        Setup::all().collect::<Vec<_>>().iter().cycle().take(50).map(|&setup| part.job(setup, 2).start()),
    );
    jobs.iter_mut().for_each(|job| _ = job.all_heard("joined"));
    jobs.iter().for_each(|job| job.open("go"));
    jobs.iter_mut().for_each(|job| job.succeeds());
}

#[test]
fn twenty_jobs_in_a_row_use_one_port() {
    let part = part(|me| {
        for round in 0..me.variant.parse().unwrap() {
            let mut world = me.init()?;
            world.sum(10)?;
            // The others dial for the next job while rank 0 still hosts this one.
            if me.rank == round % 3 {
                sleep_ms(10);
            }
            if round % 2 == 0 {
                world.close()?;
            }
        }
        Ok(())
    });
    each(Setup::by_hand(), |setup| {
        let plan = part.job(setup, 3);
        (0..20).for_each(|_| plan.clone().variant(1).start().succeeds());
        plan.variant(20).start().succeeds();
    });
}

#[test]
fn port_that_is_taken_is_named_at_once() {
    let part = part(|me| me.init().map(drop));
    let mut job = part.job(Setup::BY_HAND, 2).empty();
    let _holder = TcpListener::bind(job.plan.addr).unwrap();
    job.add(0, &[]);
    let phrase = format!("port {} is already in use", job.plan.addr.port());
    job.failure(0).is(Config, &[], &[&phrase]);
    assert!(job.heard(0, "end").at - job.heard(0, "pid").at < PROMPT);
}

#[test]
fn fast_sender_does_not_grow_a_slow_receivers_memory() {
    let part = part(|me| {
        let (mut world, mut data) = (me.init()?, vec![me.rank as u8 + 1; 64 << 20]);
        world.broadcast(&mut data[..1 << 20], 0)?;
        let before = os::private_memory();
        if me.rank == 1 {
            sleep_ms(500);
        }
        let waiting = os::private_memory();
        world.broadcast(&mut data, 0)?;
        assert!(data == vec![1; 64 << 20]);
        me.say("grew", waiting.max(os::private_memory()).saturating_sub(before));
        world.close()
    });
    each(Setup::by_hand(), |setup| {
        let mut job = part.job(setup, 2).start();
        job.succeeds();
        assert!((0..2).all(|rank| job.heard(rank, "grew").text.parse::<usize>().unwrap() < 4096));
    });
}
