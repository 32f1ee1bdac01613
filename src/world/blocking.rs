//! The same calls without `await`, for programs that have no async runtime.
//!
//! ```
//! use rankwise::{Op, blocking::World};
//!
//! let mut world = World::init()?;
//! let ranks = world.allreduce_one(1usize, Op::Sum)?;
//! assert_eq!(ranks, world.size());
//! world.close()?;
//! # Ok::<(), rankwise::Error>(())
//! ```

use std::fmt;

use crate::{Config, Element, Gathered, Op, Result, transport::wait::block_on};

/// [`crate::World`], with calls that block the thread. They also work inside a runtime.
#[derive(Debug)]
pub struct World(crate::World);

/// Each method is its async namesake, run to the end.
macro_rules! blocking {
    ($(fn $name:ident $(<$($generic:ident: $bound:path),*>)? ($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        #[doc = concat!("See [`crate::World::", stringify!($name), "`].")]
        pub fn $name $(<$($generic: $bound),*>)? (&mut self, $($argument: $type),*) -> Result<$output> {
            block_on(self.0.$name($($argument),*))
        }
    )*};
}

/// Each method is its namesake, which does not wait.
macro_rules! plain {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $output:ty)?;)*) => {$(
        #[doc = concat!("See [`crate::World::", stringify!($name), "`].")]
        pub fn $name(&self, $($argument: $type),*) $(-> $output)? {
            self.0.$name($($argument),*)
        }
    )*};
}

impl World {
    /// See [`crate::World::init`].
    pub fn init() -> Result<Self> {
        Self::init_with(Config::new())
    }

    /// See [`crate::World::init_with`].
    pub fn init_with(config: Config) -> Result<Self> {
        block_on(crate::World::init_with(config)).map(Self::from)
    }

    plain! {
        fn rank() -> usize;
        fn size() -> usize;
        fn local_rank() -> usize;
        fn local_size() -> usize;
        fn job_rank(rank: usize) -> usize;
        fn abort(reason: impl fmt::Display);
    }

    blocking! {
        fn barrier() -> ();
        fn broadcast<T: Element>(data: &mut [T], root: usize) -> ();
        fn allreduce<T: Element>(data: &mut [T], op: Op) -> ();
        fn allreduce_one<T: Element>(value: T, op: Op) -> T;
        fn allgather<T: Element>(data: &[T]) -> Vec<T>;
        fn allgather_into<T: Element>(data: &[T], output: &mut [T]) -> ();
        fn allgatherv<T: Element>(data: &[T]) -> Gathered<T>;
        fn allgatherv_into<T: Element>(data: &[T], counts: &[usize], output: &mut [T]) -> ();
        fn allgatherv_in_place<T: Element>(data: &mut [T], counts: &[usize]) -> ();
    }

    /// See [`crate::World::close`].
    pub fn close(self) -> Result<()> {
        block_on(self.0.close())
    }
}

impl From<crate::World> for World {
    fn from(mut world: crate::World) -> Self {
        world.engine.set_blocking(true);
        Self(world)
    }
}

impl From<World> for crate::World {
    fn from(World(mut world): World) -> Self {
        world.engine.set_blocking(false);
        world
    }
}
