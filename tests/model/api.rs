//! One way to call both APIs, and every way to wait for a started call.

use std::{
    sync::{LazyLock, mpsc},
    thread::sleep,
    time::Duration,
};

use rankwise::Pending;
use tokio::runtime::{Builder, Runtime};

use crate::program::Waiting;

pub enum World {
    Async(rankwise::World),
    Blocking(rankwise::blocking::World),
}

impl World {
    pub fn split_optional(&mut self, colour: Option<usize>, key: usize, started: bool) -> Option<Self> {
        match self {
            Self::Async(world) if started => {
                world.start_split_optional(colour, key).wait().unwrap().map(Self::Async)
            }
            Self::Async(world) => {
                RUNTIME.block_on(world.split_optional(colour, key)).unwrap().map(Self::Async)
            }
            Self::Blocking(world) if started => {
                world.start_split_optional(colour, key).wait().unwrap().map(Self::Blocking)
            }
            Self::Blocking(world) => world.split_optional(colour, key).unwrap().map(Self::Blocking),
        }
    }
}

pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Builder::new_current_thread().build().unwrap());

/// Makes a call that waits.
macro_rules! call {
    ($world:ident.$($call:tt)*) => {
        match $world {
            $crate::api::World::Async(world) => $crate::api::RUNTIME.block_on(world.$($call)*),
            $crate::api::World::Blocking(world) => world.$($call)*,
        }
    };
}

/// Makes a call that gives a new world.
macro_rules! new_world {
    ($world:ident.$($call:tt)*) => {
        match $world {
            World::Async(world) => World::Async($crate::api::RUNTIME.block_on(world.$($call)*).unwrap()),
            World::Blocking(world) => World::Blocking(world.$($call)*.unwrap()),
        }
    };
}

/// Starts such a call, and waits for it.
macro_rules! started_world {
    ($world:ident.$($call:tt)*) => {
        match $world {
            World::Async(world) => World::Async(world.$($call)*.wait().unwrap().unwrap()),
            World::Blocking(world) => World::Blocking(world.$($call)*.wait().unwrap().unwrap()),
        }
    };
}

/// Makes a call that is a plain function in both APIs.
macro_rules! plain {
    ($world:ident.$($call:tt)*) => {
        match $world {
            $crate::api::World::Async(world) => world.$($call)*,
            $crate::api::World::Blocking(world) => world.$($call)*,
        }
    };
}
pub(crate) use {call, new_world, plain, started_world};

/// Waits for a started call, and checks what it gives.
pub type Started = Box<dyn FnOnce(Waiting)>;

pub fn started<B: Send + 'static>(pending: Pending<B>, check: impl FnOnce(B) + 'static) -> Started {
    Box::new(|how| check(wait(pending, how).unwrap()))
}

fn wait<B: Send + 'static>(pending: Pending<B>, how: Waiting) -> rankwise::Result<B> {
    match how {
        Waiting::Wait => pending.wait(),
        Waiting::Await => RUNTIME.block_on(pending),
        Waiting::IsFinished => {
            while !pending.is_finished() {
                sleep(Duration::from_micros(200));
            }
            pending.wait()
        }
        Waiting::Timeout => {
            while !pending.wait_timeout(Duration::from_millis(1)) {}
            assert!(pending.is_finished());
            pending.wait()
        }
        Waiting::WithBuffer => {
            let (buffer, result) = pending.wait_with_buffer();
            result.map(|()| buffer)
        }
        Waiting::Callback => {
            let (sender, results) = mpsc::channel();
            pending.on_finish(move |buffer, result| sender.send(result.map(|()| buffer)).unwrap());
            results.recv().expect("the callback runs")
        }
    }
}
