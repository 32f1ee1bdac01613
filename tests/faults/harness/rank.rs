//! The rank's side.

use std::{env, fmt, path::PathBuf, process};

use rankwise::{Element, Gathered, Op, Result, blocking};
use tokio::runtime::{Builder, Runtime};

use super::{os, until};
use crate::common::Warnings;

/// The name of the test that the ranks run.
#[derive(Clone, Copy)]
pub struct Part(pub(super) &'static str);

/// In a rank, runs `body`, says how it ended and exits: with 1 after an error, or 101 after a panic.
/// It must be a closure at the start of a test.
pub fn part<F: FnOnce(&Me) -> Result<()>>(body: F) -> Part {
    let Some(dir) = env::var_os("FAULTS_DIR") else {
        let path = std::any::type_name::<F>().split_once("::").unwrap().1;
        return Part(path.strip_suffix("::{{closure}}").unwrap());
    };
    let number = |name| env::var(name).ok().and_then(|text| text.parse().ok());
    let me = Me {
        rank: number("FAULTS_NAME").or(number("RANKWISE_RANK")).unwrap(),
        variant: env::var("FAULTS_VARIANT").unwrap(),
        blocking: env::var("FAULTS_BLOCKING").unwrap() == "true",
        dir: dir.into(),
    };
    // However slow the machine, a survivor gets to tell its error before the launcher ends it.
    os::interrupt_on(libc::SIGTERM);
    let rank = me.rank;
    tracing::subscriber::set_global_default(Warnings(move |text: &str| say(rank, "warning", text))).unwrap();
    me.say("pid", process::id());
    let outcome = body(&me);
    match &outcome {
        Ok(()) => me.say("end", "ok"),
        Err(error) => me.say("end", format_args!("{:?}|{:?}|{error}", error.kind(), error.ranks())),
    }
    process::exit(outcome.is_err().into())
}

pub struct Me {
    pub rank: usize,
    pub variant: String,
    blocking: bool,
    dir: PathBuf,
}

impl Me {
    pub fn say(&self, word: &str, text: impl fmt::Display) {
        say(self.rank, word, text);
    }

    /// Waits until the test opens `gate`, or has ended.
    pub fn wait_for(&self, gate: &str) {
        until(gate, || self.dir.join(gate).exists() || !self.dir.exists());
    }

    /// Joins the job, through the API of its setup.
    pub fn init(&self) -> Result<World> {
        let api = if self.blocking {
            Api::Blocking(blocking::World::init()?)
        } else {
            let runtime = Builder::new_current_thread().build().unwrap();
            Api::Async(runtime.block_on(rankwise::World::init())?, runtime)
        };
        self.say("joined", "");
        Ok(World { api, name: self.rank })
    }
}

fn say(rank: usize, word: &str, text: impl fmt::Display) {
    let line = format!("\n@ {rank} {} {word} {text}\n", os::now().as_micros());
    let _ = rustix::io::retry_on_intr(|| rustix::io::write(std::io::stdout(), line.as_bytes()));
}

/// A world of either API. It says "failed" on an error, and checks that the error sticks.
pub struct World {
    api: Api,
    name: usize,
}

enum Api {
    Blocking(blocking::World),
    Async(rankwise::World, Runtime),
}

macro_rules! call {
    ($api:expr, $name:ident($($argument:expr),*)) => {
        match $api {
            Api::Blocking(world) => world.$name($($argument),*),
            Api::Async(world, runtime) => runtime.block_on(world.$name($($argument),*)),
        }
    };
}

macro_rules! collectives {
    ($(fn $name:ident $(<$generic:ident>)? ($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        pub fn $name $(<$generic: Element>)? (&mut self, $($argument: $type),*) -> Result<$output> {
            call!(&mut self.api, $name($($argument),*)).inspect_err(|error| self.failed(error))
        }
    )*};
}

impl World {
    collectives! {
        fn barrier() -> ();
        fn broadcast<T>(data: &mut [T], root: usize) -> ();
        fn allreduce<T>(data: &mut [T], op: Op) -> ();
        fn allgather<T>(data: &[T]) -> Vec<T>;
        fn allgather_into<T>(data: &[T], output: &mut [T]) -> ();
        fn allgatherv<T>(data: &[T]) -> Gathered<T>;
        fn allgatherv_into<T>(data: &[T], counts: &[usize], output: &mut [T]) -> ();
    }

    fn failed(&mut self, error: &rankwise::Error) {
        say(self.name, "failed", "");
        let again = [call!(&mut self.api, barrier()), call!(&mut self.api, allreduce(&mut [0u8], Op::Max))];
        again
            .into_iter()
            .for_each(|again| assert_eq!(format!("{:?}", again.unwrap_err()), format!("{error:?}")));
    }

    /// An allreduce of `len` elements, with its result checked.
    pub fn sum(&mut self, len: usize) -> Result<()> {
        let (rank, size) = self.place();
        let mut data = Vec::from_iter((0..len).map(|at| (rank + 1) * (at + 1)));
        self.allreduce(&mut data, Op::Sum)?;
        assert!(data.iter().enumerate().all(|(at, &sum)| sum == size * (size + 1) / 2 * (at + 1)));
        Ok(())
    }

    /// The rank and the size.
    pub fn place(&self) -> (usize, usize) {
        match &self.api {
            Api::Blocking(world) => (world.rank(), world.size()),
            Api::Async(world, _) => (world.rank(), world.size()),
        }
    }

    pub fn abort(&self, reason: &str) {
        match &self.api {
            Api::Blocking(world) => world.abort(reason),
            Api::Async(world, _) => world.abort(reason),
        }
    }

    pub fn close(self) -> Result<()> {
        call!(self.api, close())
    }

    pub fn into_async(self) -> rankwise::World {
        match self.api {
            Api::Blocking(world) => world.into(),
            Api::Async(world, _) => world,
        }
    }
}
