//! Started calls whose buffers panic, or whose process forks.

use rankwise::{
    ErrorKind::{InvalidArgument, RankLost},
    Op,
    blocking::World,
};

use crate::harness::{Setup, cross, each, os, part};

/// A buffer that panics once it has been looked at this many times.
struct Brittle(usize, [u8; 4]);

impl AsMut<[u8]> for Brittle {
    fn as_mut(&mut self) -> &mut [u8] {
        self.0 = self.0.checked_sub(1).expect("a buffer's own panic");
        &mut self.1
    }
}

#[test]
fn buffer_that_panics_fails_every_call_of_every_rank() {
    let part = part(|me| {
        let mut world = World::from(me.init()?.into_async());
        if me.rank == 1 {
            world.send(&[1u8; 4], 0, 0)?;
            world.send(&[1u8; 4], 0, 1)?;
            return world.recv(&mut [0u8], 0, 9);
        }
        let bystander = world.start_recv([0u8], 1, 9);
        let brittle = match &*me.variant {
            "collective" => world.start_allreduce(Brittle(0, [0; 4]), Op::Sum),
            "peer's message" => world.start_recv(Brittle(1, [0; 4]), 1, 0),
            // The ordinary send finds the receive, and so runs the buffer's code.
            _ => {
                world.recv(&mut [0u8; 4], 1, 1)?;
                let brittle = world.start_recv(Brittle(1, [0; 4]), 0, 0);
                assert_eq!(world.send(&[1u8; 4], 0, 0).unwrap_err().kind(), RankLost);
                brittle
            }
        };
        assert!(brittle.wait_with_buffer().1.is_err());
        assert_eq!(bystander.wait().unwrap_err().kind(), RankLost);
        world.barrier()
    });
    each(cross(Setup::by_hand(), &["collective", "peer's message", "own message"]), |(setup, case)| {
        part.job(setup, 2).variant(case).start().fails(&[], RankLost, &[0], &["panicked"]);
    });
}

#[test]
fn forked_child_is_refused_the_started_calls_and_leaves_them_to_its_parent() {
    let part = part(|me| {
        let (mut world, peer) = (World::from(me.init()?.into_async()), 1 - me.rank);
        if me.rank == 1 {
            me.wait_for("forked");
        }
        let sum = world.start_allreduce([me.rank + 1], Op::Sum);
        let mut held = Some((world.start_recv([0], peer, 0), sum, world));
        if me.rank == 0 {
            let refused = os::fork(|| {
                let (message, sum, mut world) = held.take().unwrap();
                let outcomes = [message.wait(), sum.wait(), world.start_send([0], peer, 0).wait()];
                outcomes
                    .into_iter()
                    .all(|outcome| outcome.is_err_and(|error| error.kind() == InvalidArgument))
                    && world.close().is_err()
            });
            assert!(refused());
            me.say("forked", "");
        }
        let (message, sum, mut world) = held.unwrap();
        world.send(&[10 + me.rank], peer, 0)?;
        assert_eq!((message.wait()?, sum.wait()?), ([10 + peer], [3]));
        world.close()
    });
    each(Setup::pairs(), |setup| {
        let mut job = part.job(setup, 2).start();
        job.heard(0, "forked");
        job.open("forked");
        job.succeeds();
    });
}
