//! Data-parallel training for burn 0.22, over rankwise. Copy this folder into your crate as it is.
//!
//! Every rank goes through the same batches and computes on its share of each, so all ranks make equally many
//! steps, and a step is the one that a single process would make. Rank 0 computes the metrics and writes the files.

#![allow(dead_code, reason = "a program need not use all of this module")]

mod checkpoint;
mod data;
pub mod metrics;
mod training;
mod weights;

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use burn::module::Module;
use rankwise::blocking::World;

pub use training::Distribute;

/// The error is rankwise's, burn's or a message.
pub type Result<T, E = Box<dyn std::error::Error>> = std::result::Result<T, E>;

/// The ranks that train together. Every rank must make the same calls.
#[derive(Clone)]
pub struct Ranks {
    world: Arc<Mutex<World>>,
    rank: usize,
    size: usize,
}

impl Ranks {
    /// Joins the job. A program that is started alone is its only rank.
    pub fn init() -> Result<Self> {
        Ok(Self::new(World::init()?))
    }

    /// Trains on the ranks of `world`.
    pub fn new(world: World) -> Self {
        Self { rank: world.rank(), size: world.size(), world: Arc::new(Mutex::new(world)) }
    }

    /// For calls of your own.
    pub fn world(&self) -> MutexGuard<'_, World> {
        self.world.lock().expect("a thread panicked while it held the world")
    }

    /// Replaces `Module::save_file`. Rank 0 writes the file, and the others wait for it.
    pub fn save_file(&self, model: impl Module, path: impl AsRef<Path>) -> Result<()> {
        if self.rank == 0 {
            self.abort_on_error(model.save_file(path).map_err(Into::into))?;
        }
        Ok(self.world().barrier()?)
    }

    /// Leaves the job.
    pub fn close(self) -> Result<()> {
        let world = Arc::into_inner(self.world).ok_or("cannot close ranks that are still in use")?;
        Ok(world.into_inner().expect("a thread panicked while it held the world").close()?)
    }

    /// Tells the other ranks of an error that only this one may have seen.
    fn abort_on_error<T>(&self, result: Result<T>) -> Result<T> {
        if let Err(error) = &result
            && !error.is::<rankwise::Error>()
        {
            self.world().abort(error);
        }
        result
    }
}
