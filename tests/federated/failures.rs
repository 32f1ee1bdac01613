//! Every mistake ends in an error that says who made it, and the server keeps running.

use std::{net::TcpListener, time::Duration};

use rankwise::federated::{Client, Server, ServerConfig};
use rankwise::{ErrorKind, Op, half::bf16};
use tokio::time::{sleep, timeout};

use crate::calls::every_call;
use crate::common::reserve_port;
use crate::harness::{DEADLINE, assert_says, config, relay, server, site, sites};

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
async fn a_site_that_dies_during_its_upload_or_download_is_named_at_once() {
    let server = server(3);
    for (doomed, up, down, words) in [
        (0, 1 << 20, u64::MAX, "rank 0 hung up while sending call #1"),
        (2, 1 << 20, u64::MAX, "rank 2 hung up while sending call #1"),
        // Not one frame of this request is whole.
        (1, 10_000, u64::MAX, "rank 1 hung up while sending call #1"),
        (1, u64::MAX, 1 << 20, "rank 1 hung up while receiving the result of broadcast(root 1) #1"),
    ] {
        let relay = relay(server.address(), up, down).await;
        let work = async |rank| {
            let address = if rank == doomed { relay.clone() } else { server.address().to_string() };
            let mut client = site(address, rank, 3).await;
            client.allgather(&[0u8]).await.unwrap();
            client.broadcast(&mut vec![0u8; 48 << 20], doomed).await?;
            client.allgather(&[0u8]).await
        };
        let errors = <[_; 3]>::from(tokio::join!(work(0), work(1), work(2))).map(Result::unwrap_err);
        for error in (0..3).filter(|&rank| rank != doomed).map(|rank| &errors[rank]) {
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::RankLost, &[doomed][..]), "{error}");
            assert_says(error, words);
        }
    }
    sites(server.address(), 3, every_call).await;
}

#[tokio::test]
async fn a_site_that_dies_during_its_first_upload_is_reported_and_may_come_back() {
    let (report, mut reports) = tokio::sync::mpsc::unbounded_channel();
    let settings = ServerConfig::new(2).on_error(move |error| _ = report.send(error.clone()));
    let server = Server::start(settings).unwrap();
    let mut waiting = site(server.address(), 0, 2).await;
    let twice = async {
        let mut doomed = site(relay(server.address(), 1 << 20, u64::MAX).await, 1, 2).await;
        doomed.allgatherv(&vec![0u8; 4 << 20]).await.unwrap_err();
        let report = timeout(DEADLINE, reports.recv()).await.unwrap().unwrap();
        assert_says(report, "rank 1 hung up while sending call #0");
        site(server.address(), 1, 2).await.allgatherv(&[8u8, 9]).await
    };
    assert_eq!(tokio::try_join!(waiting.allgatherv(&[7u8]), twice).unwrap(), (vec![7, 8, 9], vec![7, 8, 9]));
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
