//! `set_datatype`.

use rankwise::{
    Datatype::{self, Bool, Complex64, Float8E4M3Fn, Float8E5M2},
    ErrorKind::{InvalidArgument, Mismatch},
    Op, Result,
    blocking::World,
    testing::Scenario,
};

use crate::job::{assert_fails, on_ranks};

/// Calls on four bytes, which rank 1 sends if they are messages.
const CALLS: [fn(&mut World) -> Result<()>; 9] = [
    |world| world.broadcast(&mut [1u8; 4], 0),
    |world| world.start_broadcast([1u8; 4], 0).wait().map(drop),
    |world| world.allgatherv(&[1u8; 4]).map(drop),
    |world| world.allgather_list(&[1u8; 4], &mut [[0; 4]; 2]),
    |world| world.check_same(&[[1u8; 4]]),
    |world| message(world, |world| world.recv(&mut [0u8; 4], 1, 0)),
    |world| message(world, |world| world.recv_vec::<u8>(1, 0).map(drop)),
    |world| message(world, |world| world.recv_any(&mut [0u8; 4], 0).map(drop)),
    |world| message(world, |world| world.start_recv([0u8; 4], 1, 0).wait().map(drop)),
];

fn message(world: &mut World, receive: fn(&mut World) -> Result<()>) -> Result<()> {
    if world.rank() == 1 { world.send(&[1u8; 4], 0, 0) } else { receive(world) }?;
    world.barrier()
}

#[test]
fn ranks_that_differ_in_datatype_all_get_a_mismatch_that_names_both() {
    on_ranks(&[2], |mut world| {
        for datatypes in [[Some(Bool), None], [None, Some(Bool)], [Some(Float8E5M2), Some(Float8E4M3Fn)]] {
            let names =
                datatypes.map(|datatype| datatype.map_or("u8".into(), |datatype| datatype.to_string()));
            for call in CALLS {
                let mut doomed = world.duplicate().unwrap();
                doomed.set_datatype(datatypes[world.rank()]);
                let error = call(&mut doomed).unwrap_err();
                assert_eq!(error.kind(), Mismatch, "{error}");
                assert!(names.iter().all(|name| error.to_string().contains(name)), "{error}");
                world.barrier().unwrap();
            }
        }
    });
}

#[test]
fn ranks_that_agree_in_datatype_make_every_call() {
    on_ranks(&[2], |mut world| {
        world.set_datatype(Some(Float8E5M2));
        CALLS.iter().for_each(|call| call(&mut world).unwrap());
        // Beyond the eager limit.
        let (peer, mut theirs) = (1 - world.rank(), vec![0; 1 << 20]);
        world.send_recv(&vec![world.rank() as u8 + 1; 1 << 20], peer, &mut theirs, peer, 0).unwrap();
        assert_eq!(theirs, vec![peer as u8 + 1; 1 << 20]);
    });
}

#[test]
fn complex_numbers_are_counted_as_such_in_errors() {
    on_ranks(&[3], |mut world| {
        let words = ["allreduce(complex64 × 2, Sum)", "allreduce(f32 × 4, Sum)"];
        assert_fails(&mut world, (Mismatch, &[1], &words), |world| {
            world.set_datatype((world.rank() == 1).then_some(Complex64));
            world.allreduce(&mut [1.0f32; 4], Op::Sum)
        });
    });
}

#[test]
fn datatype_holds_only_for_its_own_elements_and_for_calls_made_under_it() {
    on_ranks(&[2], |mut world| {
        let rank = world.rank();
        world.set_datatype(Some([Bool, Complex64][rank]));
        assert_eq!(world.allreduce_one(1.5f64, Op::Sum).unwrap(), 3.0);
        assert_eq!(world.allgather_value(rank.to_string()).unwrap(), ["0", "1"]);
        assert_eq!(world.duplicate().unwrap().allreduce_one(1u8, Op::Sum).unwrap(), 2);

        // Rank 0's second call cannot begin until it has moved on to another datatype, and then sent.
        if rank == 1 {
            world.recv(&mut [0i32], 0, 0).unwrap();
        }
        world.set_datatype(Some(Bool));
        drop(world.start_barrier());
        let any = world.start_allreduce([rank as u8], Op::Max);
        if rank == 0 {
            world.set_datatype(Some(Float8E5M2));
            world.send(&[0i32], 1, 0).unwrap();
        }
        assert_eq!(any.wait().unwrap(), [1]);
    });
}

#[test]
fn exscan_of_booleans_gives_rank_0_a_boolean() {
    on_ranks(&[2], |mut world| {
        world.set_datatype(Some(Bool));
        for (op, identity) in [(Op::Min, 1), (Op::BitAnd, 1), (Op::Prod, 1), (Op::Max, 0), (Op::BitOr, 0)] {
            let mut flags = [0u8, 1];
            world.exscan(&mut flags, op).unwrap();
            assert_eq!(flags, [[identity; 2], [0, 1]][world.rank()], "{op:?}");
        }
    });
}

#[test]
fn datatype_outlasts_a_shrink() {
    let kinds = Scenario::new(3).kill(2, 1).run(|mut world| {
        world.set_datatype((world.rank() == 0).then_some(Bool));
        world.barrier().unwrap_err();
        world.shrink().unwrap();
        world.broadcast(&mut [1u8], 0).unwrap_err().kind()
    });
    assert_eq!(kinds, [Some(Mismatch), Some(Mismatch), None]);
}

#[test]
fn operator_that_would_give_wrong_values_of_a_datatype_is_refused() {
    fn refuse<T: rankwise::Element>(world: &mut World, datatype: Datatype, op: Op) {
        let words = format!("{op:?} is not defined on {datatype}");
        assert_fails(world, (InvalidArgument, &[0], &[&words]), |world| {
            world.set_datatype(Some(datatype));
            world.allreduce(&mut [T::default(); 2], op)
        });
    }
    on_ranks(&[1], |mut world| {
        refuse::<u8>(&mut world, Bool, Op::Sum);
        refuse::<u8>(&mut world, Float8E5M2, Op::Max);
        refuse::<f32>(&mut world, Complex64, Op::Prod);
    });
}
