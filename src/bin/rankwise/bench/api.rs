//! The async and the blocking world behind one type, so that the sweep is written once.

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use rankwise::{Config, World, blocking};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Api {
    Async,
    Blocking,
}

impl Api {
    /// Runs `sweep` as this API's users would: on a tokio runtime, or with none.
    pub fn run(self, sweep: impl Future<Output = Result<()>>) -> Result<()> {
        match self {
            Self::Async => {
                tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(sweep)
            }
            Self::Blocking => match pin!(sweep).poll(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(result) => result,
                Poll::Pending => unreachable!("a blocking world's calls are never awaited"),
            },
        }
    }
}

pub enum AnyWorld {
    Async(World),
    Blocking(blocking::World),
}

impl AnyWorld {
    pub async fn init(api: Api, config: Config) -> rankwise::Result<Self> {
        Ok(match api {
            Api::Async => Self::Async(World::init_with(config).await?),
            Api::Blocking => Self::Blocking(blocking::World::init_with(config)?),
        })
    }

    /// This rank's number and the number of ranks.
    pub fn place(&self) -> (usize, usize) {
        match self {
            Self::Async(world) => (world.rank(), world.size()),
            Self::Blocking(world) => (world.rank(), world.size()),
        }
    }
}

/// Calls a method that both worlds have, and awaits it if need be.
macro_rules! call {
    ($world:ident, $($call:tt)*) => {
        match $world {
            AnyWorld::Async(world) => world.$($call)*.await,
            AnyWorld::Blocking(world) => world.$($call)*,
        }
    };
}
pub(super) use call;
