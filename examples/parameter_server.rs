//! A parameter server and its workers, as one job of two programs.
//!
//! ```text
//! rankwise run -n 1 target/debug/examples/parameter_server server : -n 3 target/debug/examples/parameter_server worker
//! ```
//!
//! Workers do not wait for each other: each pushes a gradient, and gets the weights as they then are.

pub mod digits;

use std::sync::{Arc, Mutex};

use rankwise::{
    World,
    service::{Client, Server},
};

use digits::{Random, model};

const BATCH: usize = 32;
const EPOCHS: usize = 40;
const LEARNING_RATE: f32 = 0.3;

async fn serve(mut world: World) -> rankwise::Result<()> {
    let weights = Arc::new(Mutex::new(model::initial_weights(&mut Random(1))));
    let shared = weights.clone();
    // An empty gradient only fetches the weights.
    let push = move |rate: f32, gradient: Vec<f32>| {
        let mut weights = shared.lock().expect("no push panics");
        for (weight, slope) in weights.iter_mut().zip(gradient) {
            *weight -= rate * slope;
        }
        std::future::ready(Ok(((), weights.clone())))
    };
    let host = if world.local_size() == world.size() { "localhost" } else { world.host() }.to_owned();
    let server =
        Server::new().handle_tensor("push", push).fan_in(world.size() - 1).bind(&format!("{host}:0")).await?;
    world.broadcast_value(&mut format!("{host}:{}", server.address().port()), 0).await?;
    server.wait().await?;

    let (weights, (_, test)) = (weights.lock().expect("no push panics").clone(), digits::load());
    let predictions = Vec::from_iter(test.iter().map(|sample| model::predict(&weights, sample)));
    println!("weights checksum: {:016x}", model::checksum(&weights));
    println!("test accuracy: {:.3}", model::accuracy(&predictions, &test));
    world.close().await
}

async fn work(mut world: World) -> rankwise::Result<()> {
    let mut address = String::new();
    world.broadcast_value(&mut address, 0).await?;
    let client = Client::builder().worker(format!("rank {}", world.rank())).connect(&address).await?;
    let ((), mut weights): ((), Vec<f32>) = client.call_tensor("push", &0.0f32, &[0.0f32; 0]).await?;

    let (mut train, mut order, mut gradient) = (digits::load().0, Random(2), vec![0.0; model::WEIGHTS]);
    for epoch in 0..EPOCHS {
        order.shuffle(&mut train);
        let rate = LEARNING_RATE * (1.0 - epoch as f32 / EPOCHS as f32) / BATCH as f32;
        for batch in digits::shard(&train, world.rank() - 1, world.size() - 1).chunks(BATCH) {
            model::gradient(&weights, batch, &mut gradient);
            ((), weights) = client.call_tensor("push", &rate, &gradient).await?;
        }
    }
    client.stop().await?;
    world.close().await
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let world = World::init().await?;
    match (std::env::args().nth(1).as_deref(), world.rank(), world.size()) {
        (Some("server"), 0, 2..) => Ok(serve(world).await?),
        (Some("worker"), 1.., _) => Ok(work(world).await?),
        _ => {
            Err("run it as `rankwise run -n 1 parameter_server server : -n 3 parameter_server worker`".into())
        }
    }
}
