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

use std::{collections::BTreeMap, convert::identity, fmt, process::ExitStatus, time::Duration};

use serde::{Serialize, de::DeserializeOwned};

use super::groups::Division;
use crate::{
    AbortHandle, Buckets, Config, Element, Gathered, KeyValueStore, Op, Pending, Result, TensorId,
    engine::Mode,
    launch::{self, Job},
    sys::block_on,
};

/// [`crate::World`], with calls that block the thread. They also work inside a runtime.
#[derive(Debug)]
#[repr(transparent)]
pub struct World(pub(super) crate::World);

/// Writes methods that call their namesakes on the async world, and pass the result through `$finish`.
macro_rules! delegate {
    ([$($mutable:tt)?] $finish:path; $($methods:tt)*) => {
        delegate!(of "World" [$($mutable)?] $finish; $($methods)*);
    };
    (of $owner:literal $receiver:tt $finish:path; $(fn $name:ident $([$($generics:tt)*])? ($($argument:ident: $type:ty),*) $(-> $output:ty)?;)*) => {$(
        delegate!(@ $owner $receiver $finish; $name [$($($generics)*)?] ($($argument: $type),*) $($output)?);
    )*};
    (@ $owner:literal [$($mutable:tt)?] $finish:path; $name:ident [$($generics:tt)*] ($($argument:ident: $type:ty),*) $($output:ty)?) => {
        #[doc = concat!("See [`crate::", $owner, "::", stringify!($name), "`].")]
        #[track_caller]
        pub fn $name<$($generics)*>(&$($mutable)? self, $($argument: $type),*) $(-> $output)? {
            $finish(self.0.$name($($argument),*))
        }
    };
}

impl World {
    /// See [`crate::World::init`].
    pub fn init() -> Result<Self> {
        Self::init_with(Config::new())
    }

    /// See [`crate::World::init_with`].
    pub fn init_with(config: Config) -> Result<Self> {
        block_on_world(crate::World::init_with(config))
    }

    /// Forms a job of `size` ranks that find each other through `store`, with no launcher, and returns once all have
    /// joined. [`crate::World::init_with_store`] has an example.
    pub fn init_with_store(
        store: &mut (impl KeyValueStore + ?Sized),
        rank: usize,
        size: usize,
        config: Config,
    ) -> Result<Self> {
        block_on_world(crate::World::init_with_store(store, rank, size, config))
    }

    delegate! { [] identity;
        fn rank() -> usize;
        fn size() -> usize;
        fn local_rank() -> usize;
        fn local_size() -> usize;
        fn job_rank(rank: usize) -> usize;
        fn name() -> Option<String>;
        fn abort(reason: impl fmt::Display);
        fn abort_handle() -> AbortHandle;

        fn job_id() -> &str;
        fn parent_job_id() -> Option<&str>;
        fn program() -> usize;
        fn host() -> &str;
        fn host_of(rank: usize) -> &str;
        fn local_peers() -> Vec<usize>;
    }

    delegate! { [] block_on;
        fn put(key: &str, value: &[u8]) -> Result<()>;
        fn get(rank: usize, key: &str) -> Result<Vec<u8>>;
        fn get_from_parent(rank: usize, key: &str) -> Result<Vec<u8>>;
    }

    delegate! { [mut] block_on;
        fn fence(timeout: Duration) -> Result<()>;
        fn fence_and_collect(timeout: Duration) -> Result<Vec<BTreeMap<String, Vec<u8>>>>;
    }

    /// See [`crate::World::spawn`].
    pub fn spawn(&self, job: &Job) -> Result<Child> {
        block_on(self.0.spawn(job)).map(Child)
    }

    delegate! { [mut] block_on;
        fn barrier() -> Result<()>;
        fn broadcast[T: Element](data: &mut [T], root: usize) -> Result<()>;
        fn allreduce[T: Element](data: &mut [T], op: Op) -> Result<()>;
        fn allreduce_one[T: Element](value: T, op: Op) -> Result<T>;
        fn allgather[T: Element](data: &[T]) -> Result<Vec<T>>;
        fn allgather_into[T: Element](data: &[T], output: &mut [T]) -> Result<()>;
        fn allgatherv[T: Element](data: &[T]) -> Result<Gathered<T>>;
        fn allgatherv_into[T: Element](data: &[T], counts: &[usize], output: &mut [T]) -> Result<()>;
        fn allgatherv_in_place[T: Element](data: &mut [T], counts: &[usize]) -> Result<()>;

        fn reduce[T: Element](data: &[T], output: &mut [T], op: Op, root: usize) -> Result<()>;
        fn reduce_scatter[T: Element](data: &[T], output: &mut [T], op: Op) -> Result<()>;
        fn reduce_scatterv[T: Element](data: &[T], counts: &[usize], output: &mut [T], op: Op) -> Result<()>;
        fn gather[T: Element](data: &[T], root: usize) -> Result<Option<Vec<T>>>;
        fn gatherv[T: Element](data: &[T], root: usize) -> Result<Option<Gathered<T>>>;
        fn scatter[T: Element](data: &[T], output: &mut [T], root: usize) -> Result<()>;
        fn scatterv[T: Element](data: &[T], counts: &[usize], root: usize) -> Result<Vec<T>>;
        fn alltoall[T: Element](data: &[T], output: &mut [T]) -> Result<()>;
        fn alltoallv[T: Element](data: &[T], counts: &[usize]) -> Result<Gathered<T>>;
        fn alltoallv_into[T: Element](data: &[T], counts: &[usize], output: &mut [T], output_counts: &[usize]) -> Result<()>;

        fn allreduce_many[T: Element](tensors: &mut [impl AsMut<[T]>], op: Op) -> Result<()>;
        fn allreduce_named[T: Element](tensors: &mut [(impl AsRef<str>, impl AsMut<[T]>)], op: Op) -> Result<()>;
        fn check_same[T: Element](tensors: &[impl AsRef<[T]>]) -> Result<()>;
        fn register_buckets[T: Element](tensors: &[(impl AsRef<str>, usize)], op: Op, bucket_bytes: usize) -> Result<Buckets<T>>;
        fn finish_buckets[T: Element](buckets: &mut Buckets<T>) -> Result<()>;

        fn broadcast_value[V: Serialize + DeserializeOwned](value: &mut V, root: usize) -> Result<()>;
        fn allgather_value[V: Serialize + DeserializeOwned](value: V) -> Result<Vec<V>>;
        fn allreduce_with[V: Serialize + DeserializeOwned](value: V, combine: impl FnMut(V, V) -> V) -> Result<V>;

        fn shrink() -> Result<Vec<usize>>;
        fn recover[V: Serialize + DeserializeOwned](step: &mut u64, state: &mut V) -> Result<Vec<usize>>;

        fn send[T: Element](data: &[T], to: usize, tag: u32) -> Result<()>;
        fn recv[T: Element](data: &mut [T], from: usize, tag: u32) -> Result<()>;
        fn recv_any[T: Element](data: &mut [T], tag: u32) -> Result<usize>;
        fn recv_vec[T: Element](from: usize, tag: u32) -> Result<Vec<T>>;
        fn send_recv[T: Element, U: Element](data: &[T], to: usize, output: &mut [U], from: usize, tag: u32) -> Result<()>;
    }

    delegate! { [mut] block_on_world;
        fn split(colour: usize, key: usize) -> Result<World>;
        fn duplicate() -> Result<World>;
        fn split_by_host() -> Result<World>;
    }

    delegate! { [mut] identity;
        fn set_name(name: &str);
        fn mark_ready[T: Element](buckets: &mut Buckets<T>, name: &str) -> Result<()>;
        fn mark_ready_by_id[T: Element](buckets: &mut Buckets<T>, id: TensorId) -> Result<()>;
        fn start_allreduce[T: Element, B: AsMut<[T]> + Send + 'static](buffer: B, op: Op) -> Pending<B>;
        fn start_allreduce_one[T: Element](value: T, op: Op) -> Pending<T>;
        fn start_barrier() -> Pending<()>;
        fn start_broadcast[T: Element, B: AsMut<[T]> + Send + 'static](buffer: B, root: usize) -> Pending<B>;
        fn start_allgather[T: Element, I: AsRef<[T]> + Send + 'static, O: AsMut<[T]> + Send + 'static](data: I, output: O) -> Pending<(I, O)>;
        fn start_allgatherv[T: Element, I: AsRef<[T]> + Send + 'static](data: I) -> Pending<(I, Gathered<T>)>;
        fn start_allgatherv_into[T: Element, I: AsRef<[T]> + Send + 'static, O: AsMut<[T]> + Send + 'static](data: I, counts: &[usize], output: O) -> Pending<(I, O)>;
        fn start_allgatherv_in_place[T: Element, B: AsMut<[T]> + Send + 'static](buffer: B, counts: &[usize]) -> Pending<B>;
        fn start_reduce[T: Element, I: AsRef<[T]> + Send + 'static, O: AsMut<[T]> + Send + 'static](data: I, output: O, op: Op, root: usize) -> Pending<(I, O)>;
        fn start_reduce_scatter[T: Element, I: AsRef<[T]> + Send + 'static, O: AsMut<[T]> + Send + 'static](data: I, output: O, op: Op) -> Pending<(I, O)>;
        fn start_reduce_scatterv[T: Element, I: AsRef<[T]> + Send + 'static, O: AsMut<[T]> + Send + 'static](data: I, counts: &[usize], output: O, op: Op) -> Pending<(I, O)>;
        fn start_gather[T: Element, I: AsRef<[T]> + Send + 'static](data: I, root: usize) -> Pending<(I, Option<Vec<T>>)>;
        fn start_gatherv[T: Element, I: AsRef<[T]> + Send + 'static](data: I, root: usize) -> Pending<(I, Option<Gathered<T>>)>;
        fn start_scatter[T: Element, I: AsRef<[T]> + Send + 'static, O: AsMut<[T]> + Send + 'static](data: I, output: O, root: usize) -> Pending<(I, O)>;
        fn start_scatterv[T: Element, I: AsRef<[T]> + Send + 'static](data: I, counts: &[usize], root: usize) -> Pending<(I, Vec<T>)>;
        fn start_alltoall[T: Element, I: AsRef<[T]> + Send + 'static, O: AsMut<[T]> + Send + 'static](data: I, output: O) -> Pending<(I, O)>;
        fn start_alltoallv[T: Element, I: AsRef<[T]> + Send + 'static](data: I, counts: &[usize]) -> Pending<(I, Gathered<T>)>;
        fn start_alltoallv_into[T: Element, I: AsRef<[T]> + Send + 'static, O: AsMut<[T]> + Send + 'static](data: I, counts: &[usize], output: O, output_counts: &[usize]) -> Pending<(I, O)>;
        fn start_allreduce_many[T: Element, B: AsMut<[T]> + Send + 'static](tensors: Vec<B>, op: Op) -> Pending<Vec<B>>;
        fn start_allreduce_named[T: Element, N: AsRef<str> + Send + 'static, B: AsMut<[T]> + Send + 'static](tensors: Vec<(N, B)>, op: Op) -> Pending<Vec<(N, B)>>;
        fn start_check_same[T: Element, B: AsRef<[T]> + Send + 'static](tensors: Vec<B>) -> Pending<Vec<B>>;
        fn start_register_buckets[T: Element](tensors: &[(impl AsRef<str>, usize)], op: Op, bucket_bytes: usize) -> Pending<Buckets<T>>;
        fn start_broadcast_value[V: Serialize + DeserializeOwned + Send + 'static](value: V, root: usize) -> Pending<V>;
        fn start_allgather_value[V: Serialize + DeserializeOwned + Send + 'static](value: V) -> Pending<(V, Vec<V>)>;
        fn start_allreduce_with[V: Serialize + DeserializeOwned + Send + 'static](value: V, combine: impl FnMut(V, V) -> V + Send + 'static) -> Pending<V>;
        fn start_recv[T: Element, B: AsMut<[T]> + Send + 'static](buffer: B, from: usize, tag: u32) -> Pending<B>;
        fn start_send[T: Element, B: AsRef<[T]> + Send + 'static](buffer: B, to: usize, tag: u32) -> Pending<B>;
    }

    /// See [`crate::World::start_split`].
    #[track_caller]
    pub fn start_split(&mut self, colour: usize, key: usize) -> Pending<Option<World>> {
        self.0.start_dividing(Division::Split { colour, key })
    }

    /// See [`crate::World::start_duplicate`].
    #[track_caller]
    pub fn start_duplicate(&mut self) -> Pending<Option<World>> {
        self.0.start_dividing(Division::Duplicate)
    }

    /// See [`crate::World::start_split_by_host`].
    #[track_caller]
    pub fn start_split_by_host(&mut self) -> Pending<Option<World>> {
        self.0.start_dividing(Division::ByHost)
    }

    /// See [`crate::World::close`].
    pub fn close(self) -> Result<()> {
        block_on(self.0.close())
    }
}

/// [`launch::Child`], with calls that block the thread. Dropping it kills the job.
#[derive(Debug)]
#[must_use = "dropping a child kills its job"]
pub struct Child(launch::Child);

impl Child {
    delegate! { of "launch::Child" [] identity;
        fn job_id() -> &str;
        fn size() -> usize;
        fn pid(rank: usize) -> Result<u32>;
        fn take_stdout(rank: usize) -> Vec<u8>;
        fn take_stderr(rank: usize) -> Vec<u8>;
        fn kill();
    }

    delegate! { of "launch::Child" [] block_on;
        fn get(rank: usize, key: &str) -> Result<Vec<u8>>;
        fn wait(timeout: Duration) -> Result<Vec<ExitStatus>>;
    }
}

fn block_on_world(future: impl Future<Output = Result<crate::World>>) -> Result<World> {
    block_on(future).map(World::from)
}

impl From<crate::World> for World {
    fn from(mut world: crate::World) -> Self {
        world.engine.mode = Mode::Blocking;
        Self(world)
    }
}

impl From<World> for crate::World {
    fn from(World(mut world): World) -> Self {
        world.engine.mode = Mode::Async;
        world
    }
}
