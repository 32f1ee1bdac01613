//! Collectives of `serde` values.

use std::collections::BTreeMap;

use rankwise::ErrorKind::{InvalidArgument, Mismatch};
use serde::{Deserialize, Serialize};

use crate::{
    job::{assert_fails, on_ranks},
    model::pairwise,
};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Settings {
    name: String,
    rates: BTreeMap<String, Option<f64>>,
}

/// Their encodings are from a few bytes to several segments long.
fn settings(rank: usize) -> Settings {
    let rates = (0..rank).map(|at| (at.to_string(), (at % 2 == 0).then_some(at as f64 / 3.0))).collect();
    Settings { name: "é".repeat(rank % 3 * 100_000), rates }
}

#[test]
fn values_of_any_length_are_broadcast_and_gathered() {
    on_ranks(&[1, 2, 5], |mut world| {
        let (rank, size) = (world.rank(), world.size());
        for root in 0..size {
            let mut value = settings(rank);
            world.broadcast_value(&mut value, root).unwrap();
            assert!(value == settings(root));
        }
        assert!(world.allgather_value(settings(rank)).unwrap() == Vec::from_iter((0..size).map(settings)));
        assert_eq!(world.allgather_value(()).unwrap().len(), size);
    });
}

#[test]
fn allreduce_with_combines_in_tree_order() {
    on_ranks(&[1, 2, 5, 7], |mut world| {
        let combine = |left, right| format!("({left}+{right})");
        let names = Vec::from_iter((0..world.size()).map(|rank| rank.to_string()));
        let result = world.allreduce_with(world.rank().to_string(), combine).unwrap();
        assert_eq!(result, pairwise(&names, &combine));
        assert!(world.size() != 5 || result == "(((0+1)+(2+3))+4)");
    });
}

#[test]
fn a_field_may_be_skipped_always_but_not_on_a_condition() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Metrics {
        #[serde(skip)]
        cache: u8,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        loss: Option<u8>,
    }

    on_ranks(&[2], |mut world| {
        let all = world.allgather_value(Metrics { cache: 1, loss: Some(2) }).unwrap();
        assert_eq!(all, [0, 1].map(|_| Metrics { cache: 0, loss: Some(2) }));
        let error = world.allgather_value(Metrics { cache: 1, loss: None }).unwrap_err();
        assert_eq!(error.kind(), InvalidArgument, "{error}");
    });
}

#[test]
fn a_different_type_a_bad_root_and_a_type_that_cannot_travel_fail_every_rank() {
    #[derive(Debug, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Untagged {
        Number(u8),
    }

    on_ranks(&[3], |mut world| {
        let odd = world.rank() == 1;
        assert_fails(&mut world, (Mismatch, &[1], &["with u32", "with i32"]), |world| {
            if odd { world.allgather_value(1u32).map(drop) } else { world.allgather_value(1i32).map(drop) }
        });
        assert_fails(&mut world, (InvalidArgument, &[1], &["the root is 18446744073709551615"]), |world| {
            world.broadcast_value(&mut 1, if odd { usize::MAX } else { 0 })
        });
        let error = world.allgather_value(Untagged::Number(1)).unwrap_err();
        assert_eq!(error.kind(), InvalidArgument, "{error}");
        assert!(error.to_string().contains("cannot be decoded as"), "{error}");
    });
}
