//! Links of several TCP connections.

use std::{net::SocketAddr, os::fd::BorrowedFd};

use rankwise::ErrorKind::{Config, RankLost};
use rustix::net::{Shutdown, getpeername, getsockname, shutdown};

use crate::harness::{Setup, cross, each, part};

/// This process's connected sockets.
pub fn sockets() -> Vec<BorrowedFd<'static>> {
    // SAFETY: the descriptors are only used while the world that has them is open, and a closed one gives an error.
    let all = (3..256).map(|number| unsafe { BorrowedFd::borrow_raw(number) });
    all.filter(|&socket| matches!(getpeername(socket), Ok(Some(_)))).collect()
}

/// The `N` connections of this process's only link. They share the listener's address, whichever end has it.
fn connections<const N: usize>() -> [BorrowedFd<'static>; N] {
    let ends = |socket| {
        let ours = SocketAddr::try_from(getsockname(socket).ok()?).ok()?;
        Some((socket, ours, SocketAddr::try_from(getpeername(socket).ok()??).ok()?))
    };
    let all = Vec::from_iter(sockets().into_iter().filter_map(ends));
    let link = all.iter().filter(|(_, ours, theirs)| {
        all.iter().filter(|other| other.1 == *ours).count() == N
            || all.iter().filter(|other| other.2 == *theirs).count() == N
    });
    Vec::from_iter(link.map(|&(socket, ..)| socket)).try_into().unwrap()
}

fn over_tcp() -> impl Iterator<Item = Setup> {
    Setup::pairs().filter(|setup| setup.tcp)
}

#[test]
fn frames_keep_their_order_across_connections_and_messages_outlive_their_sender() {
    let part = part(|me| {
        let mut world = me.init()?;
        [1, 3000, 700_001, 5, 90_000].into_iter().try_for_each(|len| world.sum(len))?;
        me.say("sockets", sockets().len());
        let mut world = rankwise::blocking::World::from(world.into_async());
        let message = |len: usize| Vec::from_iter((0..len).map(|at| (at * len) as u32));
        for len in [400_000, 3, 9000, 0, 20_000, 9001, 7] {
            if me.rank == 1 {
                world.send(&message(len), 0, 0)?;
                continue;
            }
            if len == 3 {
                me.wait_for("gone");
            }
            assert!(world.recv_vec::<u32>(1, 0)? == message(len));
        }
        Ok(())
    });
    each(over_tcp(), |setup| {
        let sockets = [(1, 0), (4, 0), (4, 1)].map(|(connections, encrypt)| {
            let plan = part.job(setup, 2).env("RANKWISE_CONNECTIONS", connections);
            let mut job = plan.env("RANKWISE_ENCRYPT", encrypt).start();
            job.heard(1, "end");
            job.open("gone");
            job.succeeds();
            job.heard(1, "sockets").text.parse::<usize>().unwrap()
        });
        assert_eq!(sockets[1..], [sockets[0] + 3; 2]);
    });
}

#[test]
fn the_loss_of_any_one_connection_is_the_loss_of_the_link() {
    let part = part(|me| {
        let mut world = me.init()?;
        world.sum(500_000)?;
        if me.rank == 1 {
            let lost = connections::<3>()[me.variant.parse::<usize>().unwrap()];
            shutdown(lost, Shutdown::Both).unwrap();
        }
        world.sum(2_000_000)
    });
    each(cross(over_tcp(), &[0, 1, 2]), |(setup, lost)| {
        let mut job = part.job(setup, 2).variant(lost).env("RANKWISE_CONNECTIONS", 3).start();
        job.fails(&[], RankLost, &[0, 1], &["the link between", "allreduce #"]);
    });
}

#[test]
fn ranks_that_set_different_windows_come_to_one_plan() {
    let part = part(|me| me.init()?.sum(1_000_000));
    let mut job = part.job(Setup { tcp: true, ..Setup::BY_HAND }, 3).empty();
    for (rank, host, window) in [(0, "a", "0"), (1, "b", "1000000"), (2, "c", "")] {
        job.add(rank, &[("RANKWISE_HOST", host), ("RANKWISE_WINDOW", window)]);
    }
    job.succeeds();
}

#[test]
fn too_many_connections_are_refused() {
    let part = part(|me| me.init().map(drop));
    let mut job = part.job(Setup::BY_HAND, 2).env("RANKWISE_CONNECTIONS", 17).start();
    job.fails(&[], Config, &[], &["RANKWISE_CONNECTIONS is `17`", "from 1 to 16"]);
}
