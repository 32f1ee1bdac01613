//! The smallest job: `rankwise run -n 4 target/debug/examples/hello`.

#[tokio::main]
async fn main() -> rankwise::Result<()> {
    let mut world = rankwise::World::init().await?;
    let sum = world.allreduce_one(world.rank(), rankwise::Op::Sum).await?;
    assert_eq!(sum, (0..world.size()).sum());
    println!("hello from rank {} of {}: the ranks sum to {sum}", world.rank(), world.size());
    world.close().await
}
