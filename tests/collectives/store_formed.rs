//! Worlds that their members form through a store of their own, and aborting from another thread.

use std::{
    collections::HashMap,
    io,
    sync::{Barrier, Mutex},
    thread,
    time::Duration,
};

use rankwise::{Config, ErrorKind, KeyValueStore, Op, Result, Transport, blocking::World, testing};

use crate::common::DEADLINE;

type Pairs = Mutex<HashMap<String, Vec<u8>>>;

/// The keys of `Pairs` under a prefix.
struct Prefixed<'a>(&'a Pairs, &'a str);

impl KeyValueStore for Prefixed<'_> {
    fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        self.0.lock().unwrap().insert(format!("{}/{key}", self.1), value.into());
        Ok(())
    }

    fn get(&mut self, key: &str) -> io::Result<Option<Vec<u8>>> {
        Ok(self.0.lock().unwrap().get(&format!("{}/{key}", self.1)).cloned())
    }
}

fn config() -> Config {
    Config::new().interface("127.0.0.1").timeout(DEADLINE)
}

fn join(pairs: &Pairs, prefix: &str, rank: usize, size: usize) -> Result<World> {
    World::init_with_store(&mut Prefixed(pairs, prefix), rank, size, config())
}

fn on_threads(count: usize, member: impl Fn(usize) + Sync) {
    thread::scope(|scope| {
        for number in 0..count {
            let member = &member;
            scope.spawn(move || member(number));
        }
    });
}

#[test]
fn one_key_serves_many_worlds_whether_or_not_the_earlier_ones_are_open() {
    for secret in ["", "a secret that all of the worlds share"] {
        let pairs = Pairs::default();
        on_threads(3, |rank| {
            let mut kept = Vec::new();
            for round in 0..9 {
                let transport = if round % 2 == 0 { Transport::Auto } else { Transport::Tcp };
                let config = config().secret(secret).transport(transport);
                let mut world = World::init_with_store(&mut Prefixed(&pairs, ""), rank, 3, config).unwrap();
                assert_eq!(world.allreduce_one(round * rank, Op::Sum).unwrap(), 3 * round);
                match round % 3 {
                    0 => kept.push(world),
                    _ => world.close().unwrap(),
                }
            }
            for mut world in kept {
                assert_eq!(world.allgather(&[rank]).unwrap(), [0, 1, 2]);
                world.close().unwrap();
            }
        });
        let stored = String::from_utf8(pairs.into_inner().unwrap().into_values().next().unwrap()).unwrap();
        assert!(!stored.contains("a secret"), "{stored}");
    }
}

#[test]
fn ranks_of_a_job_form_another_whose_failure_leaves_theirs_whole() {
    let pairs = Pairs::default();
    testing::run(3, |mut outer| {
        if outer.rank() > 0 {
            let mut inner = join(&pairs, "pair", 2 - outer.rank(), 2).unwrap();
            assert_eq!(inner.allgather(&[outer.rank()]).unwrap(), [2, 1]);
            let error = inner.allreduce(&mut vec![0u8; outer.rank()], Op::Sum).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Mismatch);
        }
        assert_eq!(join(&pairs, "alone", 0, 1).unwrap().size(), 1);
        assert_eq!(outer.allreduce_one(outer.rank(), Op::Sum).unwrap(), 3);
    });
}

#[test]
fn a_failing_or_garbled_store_a_missing_member_and_a_wrong_rank_are_named() {
    struct Unreachable;

    impl KeyValueStore for Unreachable {
        fn set(&mut self, _: &str, _: &[u8]) -> io::Result<()> {
            Err(io::Error::other("the store is down"))
        }

        fn get(&mut self, _: &str) -> io::Result<Option<Vec<u8>>> {
            Err(io::Error::other("the store is down"))
        }
    }

    for rank in 0..2 {
        let error = World::init_with_store(&mut Unreachable, rank, 2, config()).unwrap_err();
        assert!(error.kind() == ErrorKind::Io && error.to_string().contains("the store is down"), "{error}");

        let impatient = config().timeout(Duration::from_millis(200));
        let error =
            World::init_with_store(&mut Prefixed(&Pairs::default(), ""), rank, 2, impatient).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Timeout, "{error}");
    }
    let pairs = Pairs::default();
    Prefixed(&pairs, "").set("rankwise/contact", b"\xff\0").unwrap();
    assert_eq!(join(&pairs, "", 1, 2).unwrap_err().kind(), ErrorKind::Config);
    assert_eq!(join(&pairs, "", 2, 2).unwrap_err().kind(), ErrorKind::InvalidArgument);
}

#[test]
fn another_thread_aborts_a_call_that_waits_and_a_late_abort_does_nothing() {
    let (pairs, ended) = (Pairs::default(), Barrier::new(2));
    on_threads(2, |rank| {
        let mut world = join(&pairs, "", rank, 2).unwrap();
        let handle = world.abort_handle();
        let mut error = None;
        if rank == 1 {
            let handle = handle.clone();
            thread::spawn(move || {
                thread::sleep(Duration::from_millis(50));
                handle.abort("enough");
            });
            error = world.barrier().err();
        }
        // Rank 0 is busy elsewhere until rank 1's call has ended.
        ended.wait();
        let error = error.or_else(|| world.recv(&mut [0u8], 1, 0).err()).unwrap();
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::Aborted, &[1][..]));
        assert!(error.to_string().contains("enough"), "{error}");
        ended.wait();
        drop(world);
        handle.abort("too late");
    });

    let mut alone = join(&pairs, "alone", 0, 1).unwrap();
    alone.abort_handle().abort("enough");
    assert_eq!(alone.barrier().unwrap_err().kind(), ErrorKind::Aborted);
}
