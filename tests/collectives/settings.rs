//! `Config`, and the timeout after `init`.

use std::{
    env, error::Error, io, net::TcpListener, ops::RangeInclusive, panic::catch_unwind, thread::sleep,
    time::Duration,
};

use rankwise::{
    Config,
    ErrorKind::{self, Timeout},
    Op, Transport,
    blocking::World,
    launch::{Job, Program},
    testing,
};

use crate::job::{assert_error, on_ranks};

const SHORT: Duration = Duration::from_millis(300);

#[test]
fn one_ranks_shorter_timeout_fails_every_kind_of_wait_in_that_world_alone() {
    on_ranks(&[3], |mut world| {
        let usual = world.timeout();
        for wait in ["collective", "message", "started"] {
            let mut hasty = world.duplicate().unwrap();
            // Rank 2 never comes, and rank 1 has half an hour.
            if world.rank() < 2 {
                let pending = (wait == "started").then(|| hasty.start_barrier());
                if world.rank() == 0 {
                    // By now a started call has reported its stall with the old timeout.
                    sleep(SHORT);
                    hasty.set_timeout(SHORT);
                }
                let outcome = match pending {
                    Some(pending) => pending.wait(),
                    None if wait == "message" => hasty.recv(&mut [0u8], 2, 0),
                    None => hasty.barrier(),
                };
                // On a busy machine rank 1 may be late too.
                let error = outcome.unwrap_err();
                assert!(error.kind() == Timeout && matches!(error.ranks(), [2] | [1, 2]), "{error}");
                world.put(wait, &[]).unwrap();
            } else {
                world.get(0, wait).unwrap();
            }
            assert_eq!(world.timeout(), usual);
            world.barrier().unwrap();
        }
        world.set_timeout(SHORT);
        let error = world.get((world.rank() + 1) % 3, "never put").unwrap_err();
        world.set_timeout(usual);
        assert_eq!(error.kind(), Timeout, "{error}");
        world.barrier().unwrap();
    });
}

#[test]
fn a_longer_timeout_outlasts_a_slow_rank_and_passes_to_subgroups() {
    const AT_INIT: Duration = Duration::from_secs(4);
    testing::run_with(2, Config::new().timeout(AT_INIT), |mut world| {
        assert_eq!(world.timeout(), AT_INIT);
        world.set_timeout(Duration::MAX);
        let pending = world.start_duplicate();
        world.set_timeout(AT_INIT);
        let mut patient = pending.wait().unwrap().unwrap();
        assert_eq!((patient.timeout(), world.split(0, 0).unwrap().timeout()), (Duration::MAX, AT_INIT));
        sleep((AT_INIT + 3 * SHORT) * world.rank() as u32);
        assert_eq!(patient.allreduce_one(1, Op::Sum).unwrap(), 2);
    });
}

#[test]
fn setters_win_over_malformed_variables_and_a_surrounding_job_is_ignored() {
    on_ranks(&[2], |world| {
        world.close().unwrap();
        for name in ["PORT_RANGE", "INTERFACE", "CONNECTIONS", "WINDOW", "HOST", "PROGRAM", "RANK", "SIZE"] {
            // SAFETY: a rank runs only this test, and its world is closed.
            unsafe { env::set_var(format!("RANKWISE_{name}"), "nonsense") };
        }
        let config = Config::new().port_range(10_000..=30_000).interface("").connections(3).window(1 << 20);
        let seen = testing::run_with(3, config.host("node-b").program(4), |mut world| {
            let mut ones = vec![1u32; 300_000];
            world.allreduce(&mut ones, Op::Sum).unwrap();
            assert!(ones.iter().all(|&sum| sum == 3));
            (world.rank(), world.host().to_owned(), world.program())
        });
        assert_eq!(seen, [0, 1, 2].map(|rank| (rank, "node-b".to_owned(), 4)));
    });
}

#[test]
fn a_rank_listens_within_the_port_range() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    let config = Config::new().transport(Transport::Tcp).port_range(port..=port);
    let panic = catch_unwind(|| testing::run_with(2, config, drop)).unwrap_err();
    let said = panic.downcast::<String>().unwrap();
    assert!(said.contains(&format!("port {port} is already in use")), "{said}");
}

#[test]
fn a_value_out_of_range_fails_init_until_it_is_set_again() {
    let bad = |config: Config, words| {
        let error = World::init_with(config.clone()).unwrap_err();
        assert!(error.source().is_none());
        assert_error(error, ErrorKind::Config, &[], &[words]);
        World::init_with(config.port_range(1..=65_535).connections(16).window(256 << 20)).unwrap();
    };
    bad(Config::new().port_range(0..=9), "Config::port_range is 0..=9");
    bad(Config::new().port_range(RangeInclusive::new(9, 8)), "Config::port_range is 9..=8");
    bad(Config::new().connections(0), "Config::connections is 0, but it must be from 1 to 16");
    bad(Config::new().connections(17), "Config::connections is 17");
    bad(Config::new().window((256 << 20) + 1), "Config::window is 268435457");
}

#[test]
fn the_source_of_an_error_is_what_the_system_said() {
    let folder = tempfile::tempdir().unwrap();
    let job = Job::new().hostfile(folder.path().join("missing")).program(Program::new("true"));
    let error = World::init().unwrap().spawn(&job).unwrap_err();
    let cause = error.source().and_then(|cause| cause.downcast_ref::<io::Error>());
    assert_eq!(cause.map(io::Error::kind), Some(io::ErrorKind::NotFound), "{error}");
}

#[test]
fn errors_give_the_places_of_calls_unless_that_is_turned_off() {
    for call_sites in [true, false] {
        testing::run_with(2, Config::new().call_sites(call_sites), |mut world| {
            world.allreduce_one(1, Op::Sum).unwrap();
            let error = match world.rank() {
                0 => world.barrier().unwrap_err(),
                _ => world.start_allreduce([1u8], Op::Sum).wait().unwrap_err(),
            };
            assert_eq!(error.to_string().matches(".rs:").count(), if call_sites { 2 } else { 0 }, "{error}");
        });
    }
}
