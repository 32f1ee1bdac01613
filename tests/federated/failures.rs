//! Every mistake ends in an error that says who made it, and the server keeps running.

use std::{net::TcpListener, time::Duration};

use rankwise::federated::{Client, Server, ServerConfig};
use rankwise::{ErrorKind, Op, half::bf16};
use tokio::time::{sleep, timeout};

use crate::calls::every_call;
use crate::common::reserve_port;
use crate::harness::{DEADLINE, assert_says, config, server, site, sites};

const MOMENT: Duration = Duration::from_millis(100);

#[tokio::test]
async fn every_site_is_told_who_disagrees() {
    let server = server(3);
    let odd_calls = ["(f32 × 998, Sum)", "(f32 × 1000, Max)", "(i32 × 1000, Sum)", "broadcast(root 1)"];
    for (case, odd_call) in odd_calls.into_iter().enumerate() {
        let errors = sites(server.address(), 3, |mut client| async move {
            match (client.rank(), case) {
                (1, 0) => client.allreduce(&mut [0f32; 998], Op::Sum).await,
                (1, 1) => client.allreduce(&mut [0f32; 1000], Op::Max).await,
                (1, 2) => client.allreduce(&mut [0i32; 1000], Op::Sum).await,
                (1, _) => client.broadcast(&mut [0f32; 1000], 1).await,
                _ => client.allreduce(&mut [0f32; 1000], Op::Sum).await,
            }
        });
        for error in errors.await.into_iter().map(Result::unwrap_err) {
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::Mismatch, &[1][..]));
            assert_says(&error, "ranks 0 and 2 called allreduce(f32 × 1000, Sum) #0");
            assert_says(&error, odd_call);
        }
    }
    sites(server.address(), 3, every_call).await;
}

#[tokio::test]
async fn two_roots_and_unequal_gathers_are_mismatches() {
    let server = server(2);
    for gather in [false, true] {
        let errors = sites(server.address(), 2, |mut client| async move {
            let rank = client.rank();
            if gather {
                client.allgather(&vec![1u8; rank]).await.map(drop)
            } else {
                client.broadcast(&mut [1u8], rank).await
            }
        });
        for error in errors.await.into_iter().map(Result::unwrap_err) {
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::Mismatch, &[0, 1][..]));
        }
    }
}

#[tokio::test]
async fn a_reply_of_the_wrong_length_is_not_copied() {
    let server = server(2);
    let results = sites(server.address(), 2, |mut client| async move {
        let mut data = vec![client.rank() as u8; 4 - client.rank()];
        (client.broadcast(&mut data, 0).await.map_err(|error| error.kind()), data)
    });
    assert_eq!(results.await, [(Ok(()), vec![0; 4]), (Err(ErrorKind::Mismatch), vec![1; 3])]);
}

#[tokio::test]
async fn a_duplicate_or_unknown_rank_is_refused_and_the_run_goes_on() {
    let server = server(2);
    let address = server.address();
    let gather = |rank, size| async move { site(address, rank, size).await.allgather(&[rank]).await };
    assert_says(gather(2, 3).await.unwrap_err(), "claims rank 2, but the server has ranks 0 to 1");

    let mut twins = tokio::task::JoinSet::from_iter([gather(0, 2), gather(0, 2)]);
    let error = twins.join_next().await.unwrap().unwrap().unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Config, &[0][..]));
    assert_says(error, "two sites claim rank 0");
    assert_eq!(gather(1, 2).await.unwrap(), [0, 1]);
    assert_eq!(twins.join_next().await.unwrap().unwrap().unwrap(), [0, 1]);
}

#[tokio::test]
async fn missing_sites_are_named_after_the_timeout() {
    let server = Server::start(ServerConfig::new(3).timeout(MOMENT)).unwrap();
    let error = site(server.address(), 1, 3).await.allgatherv(&[1u8]).await.unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Timeout, &[0, 2][..]));
    assert_eq!(error.to_string(), "ranks 0 and 2 did not arrive at allgatherv #0 within 0.1 s");
    server.stop();
    assert_eq!(server.wait(DEADLINE).await.unwrap_err().ranks(), [0, 2]);
}

#[tokio::test]
async fn a_site_that_hangs_up_in_a_call_is_named_at_once() {
    let server = server(3);
    let under_way =
        sites(server.address(), 3, |mut client| async { client.allgather(&[0u8]).await.map(|_| client) });
    let [mut waiting, mut leaving, mut late] =
        <[_; 3]>::try_from(under_way.await).unwrap().map(Result::unwrap);
    let (waited, left) =
        tokio::join!(waiting.allgather(&[1u8]), timeout(Duration::from_secs(2), leaving.allgather(&[1u8])));
    assert!(left.is_err());
    for error in [waited.unwrap_err(), late.allgather(&[1u8]).await.unwrap_err()] {
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::RankLost, &[1][..]));
    }
    assert_eq!(leaving.allgather(&[1u8]).await.unwrap_err().kind(), ErrorKind::Cancelled);
    sites(server.address(), 3, every_call).await;
}

#[tokio::test]
async fn a_refused_argument_does_not_end_the_run() {
    let server = server(1);
    let mut client = site(server.address(), 0, 1).await;
    for result in [
        client.allreduce(&mut [1f32], Op::Mean).await,
        client.allreduce(&mut [1f32], Op::BitOr).await,
        client.allreduce(&mut [bf16::ONE], Op::Sum).await,
        client.broadcast(&mut [1u8], 1).await,
        client.allgather(&vec![0u8; 1 << 31]).await.map(drop),
    ] {
        assert_eq!(result.unwrap_err().kind(), ErrorKind::InvalidArgument);
    }
    every_call(client).await;
}

#[tokio::test]
async fn a_call_and_a_wait_each_have_a_deadline() {
    let server = server(2);
    let mut impatient = Client::connect(config(server.address(), 0, 2).timeout(MOMENT)).await.unwrap();
    assert_says(impatient.allgather(&[1u8]).await.unwrap_err(), "no reply within 0.1 s");
    assert_says(server.wait(MOMENT).await.unwrap_err(), "still running after 0.1 s");
}

#[tokio::test]
async fn a_client_waits_for_a_server_that_starts_late() {
    let (_reserved, address) = reserve_port([127, 0, 0, 1]);
    let error = Client::connect(config(address, 0, 1).retry_for(MOMENT)).await.unwrap_err();
    assert_says(error, &format!("cannot reach the server at {address} within 0.1 s"));

    let (client, _server) = tokio::join!(site(address, 0, 1), async {
        sleep(3 * MOMENT).await;
        Server::start(ServerConfig::new(1).listen(address.to_string())).unwrap()
    });
    every_call(client).await;
}

#[tokio::test]
async fn bad_settings_are_named() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    for (settings, cause) in [
        (ServerConfig::new(0), "1 to 1024 ranks, not 0"),
        (ServerConfig::new(1025), "not 1025"),
        (ServerConfig::new(2).listen("9091"), "write host:port"),
        (ServerConfig::new(2).listen(taken.local_addr().unwrap().to_string()), "already in use"),
    ] {
        assert_says(Server::start(settings).unwrap_err(), cause);
    }
    assert_says(Client::connect(config(taken.local_addr().unwrap(), 2, 2)).await.unwrap_err(), "rank 2 of 2");
}
