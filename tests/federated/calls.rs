//! The four calls give the right bytes.

use std::time::Duration;

use rankwise::federated::Client;
use rankwise::{Element, Op, half::f16};
use tokio::time::sleep;

use crate::harness::{server, sites};

/// Every call, with data that differs by rank and position, on the types that XGBoost's server has too.
pub async fn every_call(mut client: Client) {
    let (rank, size) = (client.rank(), client.size());
    for length in [0, 1, 1001] {
        let data = |rank: usize| Vec::from_iter((0..length).map(|at| (at * 37 + rank * 1009) as i64 - 500));
        assert_eq!(client.allgather(&data(rank)).await.unwrap(), Vec::from_iter((0..size).flat_map(data)));

        let mut copy = data(rank);
        client.broadcast(&mut copy, size - 1).await.unwrap();
        assert_eq!(copy, data(size - 1));

        let part = |rank: usize| Vec::from_iter((0..(rank + 1) % 3 * length).map(|at| (at + rank) as u16));
        assert_eq!(client.allgatherv(&part(rank)).await.unwrap(), Vec::from_iter((0..size).flat_map(part)));

        for (op, combine) in [
            (Op::Sum, i64::wrapping_add as fn(i64, i64) -> i64),
            (Op::Min, i64::min),
            (Op::Max, i64::max),
            (Op::BitAnd, |a, b| a & b),
            (Op::BitOr, |a, b| a | b),
            (Op::BitXor, |a, b| a ^ b),
        ] {
            let all = Vec::from_iter((0..size).map(data));
            let expected = (0..length).map(|at| all.iter().map(|data| data[at]).reduce(combine).unwrap());
            let mut result = data(rank);
            client.allreduce(&mut result, op).await.unwrap();
            assert_eq!(result, Vec::from_iter(expected), "{op:?}");
        }
    }
    macro_rules! each_type {
        ($($type:ty)*) => { $(check_type(&mut client, |value| value as $type).await;)* };
    }
    each_type!(i8 i32 i64 u8 u32 u64 usize f32 f64);
}

/// Values on both sides of zero tell signed from unsigned, and floats from integers.
async fn check_type<T: Element>(client: &mut Client, convert: fn(i32) -> T) {
    let data = |rank: usize| [convert(rank as i32 - 1), convert(-2 - rank as i32), convert(rank as i32 * 9)];
    let larger = |a: T, b: T| if a > b { a } else { b };
    let expected = [0, 1, 2].map(|at| (0..client.size()).map(|rank| data(rank)[at]).reduce(larger).unwrap());
    let mut result = data(client.rank());
    client.allreduce(&mut result, Op::Max).await.unwrap();
    assert_eq!(result, expected, "{}", std::any::type_name::<T>());
}

#[tokio::test]
async fn every_call_works_and_so_does_a_second_run() {
    for size in [1, 3, 7] {
        let server = server(size);
        for _ in 0..2 {
            sites(server.address(), size, every_call).await;
        }
    }
}

#[tokio::test]
async fn sums_follow_the_tree_whatever_the_order_of_arrival() {
    const X: [f32; 5] = [1e8, 2.0, -1e8, 5.0, 0.25];
    let tree = ((X[0] + X[1]) + (X[2] + X[3])) + X[4];
    let server = server(5);
    for order in [[0, 1, 2, 3, 4], [4, 3, 2, 1, 0], [0, 2, 4, 1, 3]] {
        assert_ne!(order.map(|rank| X[rank]).iter().sum::<f32>(), tree);
        let sums = sites(server.address(), 5, |mut client| async move {
            let turn = order.iter().position(|&rank| rank == client.rank()).unwrap();
            sleep(Duration::from_millis(20 * turn as u64)).await;
            let mut sum = [X[client.rank()]];
            client.allreduce(&mut sum, Op::Sum).await.map(|()| sum[0]).unwrap()
        });
        assert_eq!(sums.await, [tree; 5]);
    }
}

#[tokio::test]
async fn half_precision_is_rounded_once() {
    let server = server(3);
    let sums = sites(server.address(), 3, |mut client| async move {
        let mut sum = [f16::from_f32([2048.0, 1.0, 1.0][client.rank()])];
        client.allreduce(&mut sum, Op::Sum).await.map(|()| sum[0].to_f32()).unwrap()
    });
    assert_eq!(sums.await, [2050.0; 3]);
}

#[tokio::test]
async fn sixteen_bit_integers_are_reduced() {
    let server = server(3);
    sites(server.address(), 3, |mut client| async move {
        check_type(&mut client, |value| value as i16).await;
        check_type(&mut client, |value| value as u16).await;
    })
    .await;
}
