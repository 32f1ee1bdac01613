//! Scopes in which a rank panics, dies or is late.

use std::{
    mem::forget,
    panic::{AssertUnwindSafe, catch_unwind},
};

use rankwise::{
    ErrorKind::{RankLost, Timeout},
    Op,
    blocking::World,
};
use rustix::process::Signal;

use crate::harness::{Setup, cross, each, part};

#[test]
fn panic_ends_the_calls_at_once_and_nothing_touches_their_buffers_later() {
    let part = part(|me| {
        let mut world = World::from(me.init()?.into_async());
        let (mut sum, mut message) = (vec![me.rank; 300_000], vec![me.rank; 300_000]);
        if me.rank == 1 {
            me.wait_for("caught");
            let outcome = world.send(&message, 0, 0).and(world.allreduce(&mut sum, Op::Sum));
            me.say("tried", "");
            return outcome;
        }
        let scoped = catch_unwind(AssertUnwindSafe(|| {
            world.scope::<()>(|scope| {
                forget(scope.start_recv(&mut message, 1, 0));
                forget(scope.start_allreduce(&mut sum, Op::Sum));
                panic!("the body's own panic")
            })
        }));
        assert_eq!(scoped.unwrap_err().downcast_ref(), Some(&"the body's own panic"));
        me.say("caught", "");
        me.wait_for("tried");
        assert!(sum.iter().chain(&message).all(|&value| value == 0));
        world.barrier()
    });
    each(Setup::by_hand(), |setup| {
        let mut job = part.job(setup, 2).start();
        job.heard(0, "caught");
        job.open("caught");
        job.heard(1, "tried");
        job.open("tried");
        job.fails(&[], RankLost, &[0], &["panicked"]);
    });
}

#[test]
fn call_that_panics_in_the_background_fails_the_scope() {
    let part = part(|me| {
        let mut world = World::from(me.init()?.into_async());
        let rank = me.rank;
        world.scope(|scope| {
            let combine = move |left: u8, _| if rank == 0 { panic!("a closure's own panic") } else { left };
            forget(scope.start_allreduce_with(1, combine));
            if me.rank == 1 {
                drop(scope.start_barrier());
                scope.barrier()?;
            }
            Ok(())
        })
    });
    each(Setup::by_hand(), |setup| part.job(setup, 2).start().fails(&[], RankLost, &[0], &["panicked"]));
}

#[test]
fn killed_rank_ends_the_scope() {
    let part = part(|me| {
        let mut world = World::from(me.init()?.into_async());
        let mut data = vec![1u8; 1 << 20];
        world.barrier()?;
        if me.rank == 2 {
            me.say("ready", "");
            me.wait_for("never");
        }
        world.scope(|scope| {
            match &*me.variant {
                "collective" => forget(scope.start_allreduce(&mut data, Op::Max)),
                "send" => forget(scope.start_send(&data, 2, 0)),
                _ => forget(scope.start_recv(&mut data, 2, 0)),
            }
            me.say("ready", "");
            Ok(())
        })
    });
    each(cross(Setup::by_hand(), &["collective", "send", "recv"]), |(setup, case)| {
        let mut job = part.job(setup, 3).variant(case).start();
        for rank in 0..3 {
            job.heard(rank, "ready");
        }
        job.signal(2, Signal::KILL);
        job.fails(&[2], RankLost, &[2], &[]);
    });
}

#[test]
fn buffer_that_panics_as_a_failed_call_drops_it_holds_up_no_other_call() {
    struct PanicsOnDrop<'a>(&'a mut [u8]);

    impl AsMut<[u8]> for PanicsOnDrop<'_> {
        fn as_mut(&mut self) -> &mut [u8] {
            self.0
        }
    }

    impl Drop for PanicsOnDrop<'_> {
        fn drop(&mut self) {
            panic!("a buffer's own panic")
        }
    }

    let part = part(|me| {
        let mut world = World::from(me.init()?.into_async());
        let (mut message, mut sum) = ([0u8], [0u8]);
        world.barrier()?;
        if me.rank == 1 {
            me.say("ready", "");
            me.wait_for("never");
        }
        world.scope(|scope| {
            drop(scope.start_recv(PanicsOnDrop(&mut message), 1, 0));
            let sum = scope.start_allreduce(&mut sum, Op::Sum);
            me.say("ready", "");
            sum.wait().map(drop)
        })
    });
    each(Setup::by_hand(), |setup| {
        let mut job = part.job(setup, 2).start();
        job.heard(0, "ready");
        job.heard(1, "ready");
        job.signal(1, Signal::KILL);
        job.fails(&[1], RankLost, &[1], &[]);
    });
}

#[test]
fn message_that_only_the_scope_waits_for_times_out() {
    let part = part(|me| {
        let mut world = World::init()?;
        if me.rank == 1 {
            me.wait_for("end");
            return Ok(());
        }
        let mut data = [0u8];
        world.scope(|scope| {
            drop(scope.start_recv(&mut data, 1, 0));
            Ok(())
        })
    });
    let mut job = part.job(Setup::BY_HAND, 2).env("RANKWISE_TIMEOUT", 4).start();
    job.failure(0).is(Timeout, &[1], &[file!()]);
    job.open("end");
}
