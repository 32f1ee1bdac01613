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
    AbortHandle, Buckets, Config, Datatype, Element, Gathered, HalfFloat, KeyValueStore, Op, Pending, Result,
    StepStart, TensorId,
    engine::Mode,
    launch::{self, Job},
    sys::block_on,
};

/// The ranks of a job, as one of them sees it, with calls that block the thread.
///
/// Every rank must make the same collective calls in the same order. A call returns `Ok` only if all did; otherwise
/// every rank gets an [`Error`](crate::Error) that names the ranks at fault. After an error the call's output is
/// unspecified, and the world returns that error from every collective.
///
/// It needs no async runtime, but works inside one too. [`crate::World`] has the same calls as futures, and its pages
/// add the rarer cases. `From` turns either into the other.
#[derive(Debug)]
#[repr(transparent)]
pub struct World(pub(super) crate::World);

/// Writes methods that call their namesakes on the async world, and pass the result through `$finish`. Each needs a
/// doc comment.
macro_rules! delegate {
    ([$($mutable:tt)?] $finish:path; $($methods:tt)*) => {
        delegate!(of "World" [$($mutable)?] $finish; $($methods)*);
    };
    (of $owner:literal $receiver:tt $finish:path; $($(#[$doc:meta])+ fn $name:ident $([$($generics:tt)*])? ($($argument:ident: $type:ty),*) $(-> $output:ty)?;)*) => {$(
        delegate!(@ $owner $receiver $finish; $(#[$doc])+ $name [$($($generics)*)?] ($($argument: $type),*) $($output)?);
    )*};
    (@ $owner:literal [$($mutable:tt)?] $finish:path; $(#[$doc:meta])+ $name:ident [$($generics:tt)*] ($($argument:ident: $type:ty),*) $($output:ty)?) => {
        $(#[$doc])+
        #[doc = concat!("\n The async form is [`crate::", $owner, "::", stringify!($name), "`].")]
        #[track_caller]
        pub fn $name<$($generics)*>(&$($mutable)? self, $($argument: $type),*) $(-> $output)? {
            $finish(self.0.$name($($argument),*))
        }
    };
}

impl World {
    /// Joins the job that started this process, and returns once all its ranks have. A process that no launcher started
    /// gets a world of one.
    ///
    /// The async form is [`crate::World::init`].
    pub fn init() -> Result<Self> {
        Self::init_with(Config::new())
    }

    /// [`init`](Self::init) with settings of your own, which win over the `RANKWISE_*` variables.
    ///
    /// The async form is [`crate::World::init_with`].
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
        /// This rank's number, from 0.
        fn rank() -> usize;
        /// The number of ranks.
        fn size() -> usize;
        /// This rank's number among the world's ranks on this host.
        fn local_rank() -> usize;
        /// The number of the world's ranks on this host.
        fn local_size() -> usize;
        /// The number that this world's `rank` had when the job was launched, or that it was given as a newcomer. It
        /// panics if `rank` is not in the world.
        fn job_rank(rank: usize) -> usize;
        /// Whether this process joined a running job, through the others' [`admit`](Self::admit).
        fn is_newcomer() -> bool;
        /// What [`set_name`](Self::set_name) has given this world.
        fn name() -> Option<String>;
        /// How long this rank's calls on this world may wait, without progress, for a rank that is alive.
        fn timeout() -> Duration;
        /// Fails the whole job: every rank's current or next call returns [`Aborted`](crate::ErrorKind::Aborted) with
        /// `reason`.
        fn abort(reason: impl fmt::Display);
        /// Has this rank leave the job at its next [`begin_step`](Self::begin_step). The others repeat no work.
        fn request_leave();
        /// Makes SIGTERM a [`request_leave`](Self::request_leave), for the rest of this process's life.
        fn leave_on_sigterm() -> Result<()>;
        /// A handle with which another thread can [`abort`](Self::abort) the job.
        fn abort_handle() -> AbortHandle;

        /// Text that all ranks of this job share, and no other job has.
        fn job_id() -> &str;
        /// The id of the job that [spawned](Self::spawn) this one, if one did.
        fn parent_job_id() -> Option<&str>;
        /// The number of this rank's program among the job's, from 0.
        fn program() -> usize;
        /// The name of this rank's host.
        fn host() -> &str;
        /// The name of `rank`'s host. It panics if `rank` is not in the world.
        fn host_of(rank: usize) -> &str;
        /// The world's ranks on this host, ascending, this one included.
        fn local_peers() -> Vec<usize>;
    }

    delegate! { [] block_on;
        /// Publishes `value`, of up to 1 MiB, under one of this rank's keys, for any rank to [`get`](Self::get). A key
        /// is put once.
        fn put(key: &str, value: &[u8]) -> Result<()>;
        /// Waits until `rank` has [`put`](Self::put) a value under `key`, and returns it.
        fn get(rank: usize, key: &str) -> Result<Vec<u8>>;
        /// [`get`](Self::get) from the job that [spawned](Self::spawn) this one. `rank` is a number in that job.
        fn get_from_parent(rank: usize, key: &str) -> Result<Vec<u8>>;
    }

    delegate! { [mut] block_on;
        /// Waits up to `timeout` until all ranks have reached a fence, and so have finished their earlier puts.
        fn fence(timeout: Duration) -> Result<()>;
        /// A [`fence`](Self::fence) that also returns each rank's keys and values, in rank order.
        fn fence_and_collect(timeout: Duration) -> Result<Vec<BTreeMap<String, Vec<u8>>>>;
    }

    /// Starts `job` as a new job with its own id and store, and returns once each of its ranks has started or failed
    /// to. Only this rank takes part.
    ///
    /// The async form is [`crate::World::spawn`].
    pub fn spawn(&self, job: &Job) -> Result<Child> {
        block_on(self.0.spawn(job)).map(Child)
    }

    delegate! { [mut] block_on;
        /// Returns once every rank has called it.
        fn barrier() -> Result<()>;
        /// Copies `root`'s `data` into every other rank's, which must be as long. The root too waits for all ranks.
        fn broadcast[T: Element](data: &mut [T], root: usize) -> Result<()>;
        /// Combines all ranks' `data` by `op`, element by element, in place. Every rank gets the same bits.
        ///
        /// ```
        /// # rankwise::testing::run(2, |mut world| {
        /// let mut gradient = [world.rank() as f32, 10.0];
        /// world.allreduce(&mut gradient, rankwise::Op::Mean).unwrap();
        /// assert_eq!(gradient, [0.5, 10.0]);
        /// # });
        /// ```
        fn allreduce[T: Element](data: &mut [T], op: Op) -> Result<()>;
        /// Combines all ranks' `value` by `op`, and returns the result.
        fn allreduce_one[T: Element](value: T, op: Op) -> Result<T>;
        /// [`allreduce`](Self::allreduce) out of place: `data` stays as it is, and `output` must be as long.
        fn allreduce_into[T: Element](data: &[T], output: &mut [T], op: Op) -> Result<()>;
        /// An inclusive prefix scan: replaces rank `r`'s `data` with the combination of that of ranks `0..=r`. The bits
        /// are those of an [`allreduce`](Self::allreduce) among just those ranks.
        fn scan[T: Element](data: &mut [T], op: Op) -> Result<()>;
        /// An exclusive prefix scan: replaces rank `r`'s `data` with what [`scan`](Self::scan) gives rank `r − 1`. Rank
        /// 0 gets the operator's identity, such as 0 for a sum.
        fn exscan[T: Element](data: &mut [T], op: Op) -> Result<()>;
        /// Returns all ranks' `data`, which must be equally long, joined in rank order.
        fn allgather[T: Element](data: &[T]) -> Result<Vec<T>>;
        /// [`allgather`](Self::allgather) into `output`, which must have `size() × data.len()` elements.
        fn allgather_into[T: Element](data: &[T], output: &mut [T]) -> Result<()>;
        /// [`allgather`](Self::allgather) where rank `r`'s part is already block `r` of `data`, whose length must be a
        /// multiple of `size()`.
        fn allgather_in_place[T: Element](data: &mut [T]) -> Result<()>;
        /// Returns all ranks' `data`, of any lengths, joined in rank order.
        fn allgatherv[T: Element](data: &[T]) -> Result<Gathered<T>>;
        /// [`allgatherv`](Self::allgatherv) into `output`, when all ranks know the `counts`. `data` must have
        /// `counts[rank()]` elements, and `output` their sum.
        fn allgatherv_into[T: Element](data: &[T], counts: &[usize], output: &mut [T]) -> Result<()>;
        /// [`allgatherv_into`](Self::allgatherv_into) where each rank's part is already in its place in `data`.
        fn allgatherv_in_place[T: Element](data: &mut [T], counts: &[usize]) -> Result<()>;

        /// Combines all ranks' `data` into `root`'s `output`. On other ranks `output` is left alone, and may be empty.
        fn reduce[T: Element](data: &[T], output: &mut [T], op: Op, root: usize) -> Result<()>;
        /// [`reduce`](Self::reduce) that leaves the result in `root`'s `data`. On other ranks `data` stays as it is.
        fn reduce_in_place[T: Element](data: &mut [T], op: Op, root: usize) -> Result<()>;
        /// Combines all ranks' `data`, and puts block `r` of the result in rank `r`'s `output`. `data` must have
        /// `size() × output.len()` elements.
        fn reduce_scatter[T: Element](data: &[T], output: &mut [T], op: Op) -> Result<()>;
        /// [`reduce_scatter`](Self::reduce_scatter) in which rank `r` gets `counts[r]` elements. All pass the same
        /// `counts`.
        fn reduce_scatterv[T: Element](data: &[T], counts: &[usize], output: &mut [T], op: Op) -> Result<()>;
        /// [`reduce_scatter`](Self::reduce_scatter) that leaves rank `r`'s result in block `r` of `data`, and the other
        /// blocks as they are. The length must be a multiple of `size()`.
        fn reduce_scatter_in_place[T: Element](data: &mut [T], op: Op) -> Result<()>;
        /// [`reduce_scatter_in_place`](Self::reduce_scatter_in_place) in which block `r` has `counts[r]` elements. All
        /// pass the same `counts`.
        fn reduce_scatterv_in_place[T: Element](data: &mut [T], counts: &[usize], op: Op) -> Result<()>;
        /// [`reduce_scatter`](Self::reduce_scatter) of `f16` or `bf16`, with the bits that the same values would give
        /// as `f32`. The elements travel as 16 bits.
        fn reduce_scatter_to_f32[T: HalfFloat](data: &[T], output: &mut [f32], op: Op) -> Result<()>;
        /// [`reduce_scatter_to_f32`](Self::reduce_scatter_to_f32) in which rank `r` gets `counts[r]` elements. All pass
        /// the same `counts`.
        fn reduce_scatterv_to_f32[T: HalfFloat](data: &[T], counts: &[usize], output: &mut [f32], op: Op) -> Result<()>;
        /// Gives `root` all ranks' `data`, which must be equally long, joined in rank order. The others get `None`.
        fn gather[T: Element](data: &[T], root: usize) -> Result<Option<Vec<T>>>;
        /// [`gather`](Self::gather) into `root`'s `output`, which must have `size() × data.len()` elements. On other
        /// ranks `output` is left alone, and may be empty.
        fn gather_into[T: Element](data: &[T], output: &mut [T], root: usize) -> Result<()>;
        /// Gives `root` all ranks' `data`, of any lengths, joined in rank order. The others get `None`.
        fn gatherv[T: Element](data: &[T], root: usize) -> Result<Option<Gathered<T>>>;
        /// [`gatherv`](Self::gatherv) into `root`'s `output`, where `counts[r]` must be the length of rank `r`'s
        /// `data`. On other ranks `counts` and `output` are ignored.
        fn gatherv_into[T: Element](data: &[T], counts: &[usize], output: &mut [T], root: usize) -> Result<()>;
        /// Puts block `r` of `root`'s `data`, which must have `size() × output.len()` elements, in rank `r`'s `output`.
        /// On other ranks `data` is ignored.
        fn scatter[T: Element](data: &[T], output: &mut [T], root: usize) -> Result<()>;
        /// Cuts `root`'s `data` into parts of `counts`, and returns this rank's. On other ranks both are ignored.
        fn scatterv[T: Element](data: &[T], counts: &[usize], root: usize) -> Result<Vec<T>>;
        /// [`scatterv`](Self::scatterv) into `output`, whose length must be `root`'s count for this rank.
        fn scatterv_into[T: Element](data: &[T], counts: &[usize], output: &mut [T], root: usize) -> Result<()>;
        /// Sends block `r` of `data` to rank `r`, and puts what comes from rank `r` in block `r` of `output`. Both have
        /// the same length, a multiple of `size()`.
        fn alltoall[T: Element](data: &[T], output: &mut [T]) -> Result<()>;
        /// Sends the next `counts[r]` elements of `data` to each rank `r` in turn, and returns what the ranks sent
        /// here.
        fn alltoallv[T: Element](data: &[T], counts: &[usize]) -> Result<Gathered<T>>;
        /// [`alltoallv`](Self::alltoallv) into `output`, where `output_counts[r]` must be what rank `r` sends here.
        fn alltoallv_into[T: Element](data: &[T], counts: &[usize], output: &mut [T], output_counts: &[usize]) -> Result<()>;

        /// Puts rank `r`'s `data` in `outputs[r]`, on every rank. Their lengths may differ, but all ranks pass the same
        /// ones. The list forms use each slice where it lies, with no joined copy.
        fn allgather_list[T: Element](data: &[T], outputs: &mut [impl AsMut<[T]>]) -> Result<()>;
        /// [`allgather_list`](Self::allgather_list) where rank `r`'s part is already `blocks[r]`.
        fn allgather_list_in_place[T: Element](blocks: &mut [impl AsMut<[T]>]) -> Result<()>;
        /// Combines all ranks' `inputs[r]` into rank `r`'s `output`. Their lengths may differ, but all ranks pass the
        /// same ones.
        fn reduce_scatter_list[T: Element](inputs: &[impl AsRef<[T]>], output: &mut [T], op: Op) -> Result<()>;
        /// [`reduce_scatter_list`](Self::reduce_scatter_list) that leaves rank `r`'s result in `blocks[r]`, and the
        /// other blocks as they are.
        fn reduce_scatter_list_in_place[T: Element](blocks: &mut [impl AsMut<[T]>], op: Op) -> Result<()>;
        /// Puts rank `r`'s `data` in `root`'s `outputs[r]`. All are equally long. On other ranks `outputs` is ignored.
        fn gather_list[T: Element](data: &[T], outputs: &mut [impl AsMut<[T]>], root: usize) -> Result<()>;
        /// Puts `root`'s `inputs[r]` in rank `r`'s `output`. All are equally long. On other ranks `inputs` is ignored.
        fn scatter_list[T: Element](inputs: &[impl AsRef<[T]>], output: &mut [T], root: usize) -> Result<()>;
        /// Sends `inputs[r]` to rank `r`, and puts what comes from rank `r` in `outputs[r]`, which must be as long as
        /// that.
        fn alltoall_list[T: Element](inputs: &[impl AsRef<[T]>], outputs: &mut [impl AsMut<[T]>]) -> Result<()>;

        /// An [`allreduce`](Self::allreduce) of each of `tensors`, in one call. **Only their lengths are compared,** so
        /// tensors of equal length that ranks list in different orders are mixed.
        /// [`allreduce_named`](Self::allreduce_named) prevents that.
        fn allreduce_many[T: Element](tensors: &mut [impl AsMut<[T]>], op: Op) -> Result<()>;
        /// An [`allreduce`](Self::allreduce) of each of `tensors`, which are matched by their names, in any order. A
        /// name or a length that differs between ranks is a mismatch.
        fn allreduce_named[T: Element](tensors: &mut [(impl AsRef<str>, impl AsMut<[T]>)], op: Op) -> Result<()>;
        /// Checks, by a checksum, that every rank's `tensors` have the same bits. If not, all get a
        /// [`Mismatch`](crate::ErrorKind::Mismatch) that names the ranks and the tensors that differ.
        fn check_same[T: Element](tensors: &[impl AsRef<[T]>]) -> Result<()>;
        /// Makes the [`Buckets`] for `tensors`, each a name and a length, which `op` will reduce. They fill in rank 0's
        /// order, each until it has `bucket_bytes`.
        fn register_buckets[T: Element](tensors: &[(impl AsRef<str>, usize)], op: Op, bucket_bytes: usize) -> Result<Buckets<T>>;
        /// Waits until all buckets are reduced, and clears the marks for the next step. Every tensor must have been
        /// [marked](Self::mark_ready).
        fn finish_buckets[T: Element](buckets: &mut Buckets<T>) -> Result<()>;

        /// Replaces every rank's `value` with `root`'s. It may encode to 1 GiB, and its type cannot use `serde`'s
        /// `untagged`, `flatten` or `skip_serializing_if`.
        fn broadcast_value[V: Serialize + DeserializeOwned](value: &mut V, root: usize) -> Result<()>;
        /// Returns every rank's `value`, in rank order. The limits are those of
        /// [`broadcast_value`](Self::broadcast_value).
        fn allgather_value[V: Serialize + DeserializeOwned](value: V) -> Result<Vec<V>>;
        /// Combines every rank's `value` with `combine`, lower ranks on the left. Every rank calls `combine` itself, so
        /// it should depend on its arguments alone.
        fn allreduce_with[V: Serialize + DeserializeOwned](value: V, combine: impl FnMut(V, V) -> V) -> Result<V>;

        /// Lets in the processes that wait to join the job, and returns their ranks, which follow the present ones.
        /// With nobody waiting it costs about a barrier.
        fn admit() -> Result<Vec<usize>>;
        /// After a [recoverable](crate::Error::is_recoverable) error, makes this the world of the survivors, and
        /// returns the old numbers of those that are gone. The job must run under `rankwise run --min-ranks M`. Every
        /// survivor must call it, and one that does not within the timeout is evicted.
        fn shrink() -> Result<Vec<usize>>;
        /// [Shrinks](Self::shrink), then gives the survivors that are behind the `step` and the `state` of the one that
        /// has come furthest. Returns the old numbers of the ranks that are gone.
        fn recover[V: Serialize + DeserializeOwned](step: &mut u64, state: &mut V) -> Result<Vec<usize>>;
        /// Copies the `step` and the slices of the rank that has come furthest to the ranks that are behind, newcomers
        /// among them, in place. If all are level it costs one small collective.
        fn sync_state[T: Element](step: &mut u64, state: &mut [impl AsMut<[T]>]) -> Result<()>;
        /// Gets the world from `init` ready for a step of training: shrinks after a recoverable error, admits newcomers,
        /// brings all to one step and state, and lets go of the ranks that want to leave. Any error is final.
        fn begin_step[T: Element](step: &mut u64, state: &mut [impl AsMut<[T]>]) -> Result<StepStart>;

        /// Sends `data` to rank `to`, whose [`recv`](Self::recv) with this `tag` gets it. Once 256 KiB are unreceived,
        /// it waits for that `recv`.
        fn send[T: Element](data: &[T], to: usize, tag: u32) -> Result<()>;
        /// Receives the oldest message with this `tag` from rank `from`. It must have the type and the length of
        /// `data`.
        fn recv[T: Element](data: &mut [T], from: usize, tag: u32) -> Result<()>;
        /// [`recv`](Self::recv) from whichever rank sends this `tag` first. Returns that rank.
        fn recv_any[T: Element](data: &mut [T], tag: u32) -> Result<usize>;
        /// Receives the oldest message with this `tag` from rank `from`, of any length.
        fn recv_vec[T: Element](from: usize, tag: u32) -> Result<Vec<T>>;
        /// Sends `data` to rank `to` while it receives `output` from rank `from`, so that a ring of these cannot
        /// deadlock.
        fn send_recv[T: Element, U: Element](data: &[T], to: usize, output: &mut [U], from: usize, tag: u32) -> Result<()>;
    }

    delegate! { [mut] block_on_world;
        /// Divides the ranks into new worlds, one for each `colour`, and returns this rank's. Ranks are numbered by
        /// `key`, then by their number here.
        fn split(colour: usize, key: usize) -> Result<World>;
        /// A new world of the same ranks, whose calls are independent of this one's.
        fn duplicate() -> Result<World>;
        /// A new world of the ranks on this host.
        fn split_by_host() -> Result<World>;
    }

    /// [`split`](Self::split) in which a rank with no `colour` stays out and gets `None`, as with `MPI_UNDEFINED`.
    ///
    /// The async form is [`crate::World::split_optional`].
    #[track_caller]
    pub fn split_optional(&mut self, colour: Option<usize>, key: usize) -> Result<Option<World>> {
        Ok(block_on(self.0.split_optional(colour, key))?.map(World::from))
    }

    delegate! { [mut] identity;
        /// Names this world for errors, `rankwise status` and traces. Each rank names its own side.
        fn set_name(name: &str);
        /// Changes the [`timeout`](Self::timeout) for this rank's side of this world. When any waiting rank's runs out,
        /// the call fails on all, so a longer one must be set on every rank that will wait. New subgroups inherit it.
        fn set_timeout(timeout: Duration);
        /// Says which [`Datatype`] the elements of this rank's next calls on this world hold, until it is set again.
        /// Ranks then compare that type.
        fn set_datatype(datatype: Option<Datatype>);
        /// Says that this step's gradient for `name` is written, starts the buckets that are then full, and returns at
        /// once.
        fn mark_ready[T: Element](buckets: &mut Buckets<T>, name: &str) -> Result<()>;
        /// [`mark_ready`](Self::mark_ready) by a tensor's handle.
        fn mark_ready_by_id[T: Element](buckets: &mut Buckets<T>, id: TensorId) -> Result<()>;
        /// Starts an [`allreduce`](Self::allreduce) of `buffer`, and returns at once. [`Pending::wait`] gives the
        /// buffer back. Collectives run in the order called, so an ordinary one first waits for those that were
        /// started. To lend a buffer instead of moving it, use a [`scope`](Self::scope).
        ///
        /// ```
        /// # rankwise::testing::run(2, |mut world| {
        /// let pending = world.start_allreduce(vec![1.0f32; 1024], rankwise::Op::Sum);
        /// // Compute the next layer's gradient here.
        /// assert_eq!(pending.wait().unwrap()[0], 2.0);
        /// # });
        /// ```
        fn start_allreduce[T: Element, B: AsMut<[T]> + Send + 'static](buffer: B, op: Op) -> Pending<B>;
        /// Starts an [`allreduce_one`](Self::allreduce_one), whose `Pending` gives the result.
        fn start_allreduce_one[T: Element](value: T, op: Op) -> Pending<T>;
        /// Starts an [`allreduce_into`](Self::allreduce_into), whose `Pending` gives `data` and `output` back.
        fn start_allreduce_into[T: Element, I: AsRef<[T]> + Send + 'static, O: AsMut<[T]> + Send + 'static](data: I, output: O, op: Op) -> Pending<(I, O)>;
        /// Starts a [`scan`](Self::scan), whose `Pending` gives `buffer` back.
        fn start_scan[T: Element, B: AsMut<[T]> + Send + 'static](buffer: B, op: Op) -> Pending<B>;
        /// Starts an [`exscan`](Self::exscan), whose `Pending` gives `buffer` back.
        fn start_exscan[T: Element, B: AsMut<[T]> + Send + 'static](buffer: B, op: Op) -> Pending<B>;
        /// Starts a [`barrier`](Self::barrier), whose `Pending` ends once every rank has arrived.
        fn start_barrier() -> Pending<()>;
        /// Starts a [`broadcast`](Self::broadcast), whose `Pending` gives `buffer` back.
        fn start_broadcast[T: Element, B: AsMut<[T]> + Send + 'static](buffer: B, root: usize) -> Pending<B>;
        /// Starts an [`allgather_into`](Self::allgather_into), whose `Pending` gives `data` and `output` back.
        fn start_allgather[T: Element, I: AsRef<[T]> + Send + 'static, O: AsMut<[T]> + Send + 'static](data: I, output: O) -> Pending<(I, O)>;
        /// Starts an [`allgather_in_place`](Self::allgather_in_place), whose `Pending` gives `buffer` back.
        fn start_allgather_in_place[T: Element, B: AsMut<[T]> + Send + 'static](buffer: B) -> Pending<B>;
        /// Starts an [`allgatherv`](Self::allgatherv), whose `Pending` gives `data` back, with all ranks' parts.
        fn start_allgatherv[T: Element, I: AsRef<[T]> + Send + 'static](data: I) -> Pending<(I, Gathered<T>)>;
        /// Starts an [`allgatherv_into`](Self::allgatherv_into), whose `Pending` gives `data` and `output` back.
        fn start_allgatherv_into[T: Element, I: AsRef<[T]> + Send + 'static, O: AsMut<[T]> + Send + 'static](data: I, counts: &[usize], output: O) -> Pending<(I, O)>;
        /// Starts an [`allgatherv_in_place`](Self::allgatherv_in_place), whose `Pending` gives `buffer` back.
        fn start_allgatherv_in_place[T: Element, B: AsMut<[T]> + Send + 'static](buffer: B, counts: &[usize]) -> Pending<B>;
        /// Starts a [`reduce`](Self::reduce), whose `Pending` gives `data` and `output` back.
        fn start_reduce[T: Element, I: AsRef<[T]> + Send + 'static, O: AsMut<[T]> + Send + 'static](data: I, output: O, op: Op, root: usize) -> Pending<(I, O)>;
        /// Starts a [`reduce_in_place`](Self::reduce_in_place), whose `Pending` gives `buffer` back.
        fn start_reduce_in_place[T: Element, B: AsMut<[T]> + Send + 'static](buffer: B, op: Op, root: usize) -> Pending<B>;
        /// Starts a [`reduce_scatter`](Self::reduce_scatter), whose `Pending` gives `data` and `output` back.
        fn start_reduce_scatter[T: Element, I: AsRef<[T]> + Send + 'static, O: AsMut<[T]> + Send + 'static](data: I, output: O, op: Op) -> Pending<(I, O)>;
        /// Starts a [`reduce_scatterv`](Self::reduce_scatterv), whose `Pending` gives `data` and `output` back.
        fn start_reduce_scatterv[T: Element, I: AsRef<[T]> + Send + 'static, O: AsMut<[T]> + Send + 'static](data: I, counts: &[usize], output: O, op: Op) -> Pending<(I, O)>;
        /// Starts a [`reduce_scatter_in_place`](Self::reduce_scatter_in_place), whose `Pending` gives `buffer` back.
        fn start_reduce_scatter_in_place[T: Element, B: AsMut<[T]> + Send + 'static](buffer: B, op: Op) -> Pending<B>;
        /// Starts a [`reduce_scatterv_in_place`](Self::reduce_scatterv_in_place), whose `Pending` gives `buffer` back.
        fn start_reduce_scatterv_in_place[T: Element, B: AsMut<[T]> + Send + 'static](buffer: B, counts: &[usize], op: Op) -> Pending<B>;
        /// Starts a [`reduce_scatter_to_f32`](Self::reduce_scatter_to_f32), whose `Pending` gives `data` and `output`
        /// back.
        fn start_reduce_scatter_to_f32[T: HalfFloat, I: AsRef<[T]> + Send + 'static, O: AsMut<[f32]> + Send + 'static](data: I, output: O, op: Op) -> Pending<(I, O)>;
        /// Starts a [`reduce_scatterv_to_f32`](Self::reduce_scatterv_to_f32), whose `Pending` gives `data` and `output`
        /// back.
        fn start_reduce_scatterv_to_f32[T: HalfFloat, I: AsRef<[T]> + Send + 'static, O: AsMut<[f32]> + Send + 'static](data: I, counts: &[usize], output: O, op: Op) -> Pending<(I, O)>;
        /// Starts a [`gather`](Self::gather), whose `Pending` gives `data` back, with the result on `root`.
        fn start_gather[T: Element, I: AsRef<[T]> + Send + 'static](data: I, root: usize) -> Pending<(I, Option<Vec<T>>)>;
        /// Starts a [`gather_into`](Self::gather_into), whose `Pending` gives `data` and `output` back.
        fn start_gather_into[T: Element, I: AsRef<[T]> + Send + 'static, O: AsMut<[T]> + Send + 'static](data: I, output: O, root: usize) -> Pending<(I, O)>;
        /// Starts a [`gatherv`](Self::gatherv), whose `Pending` gives `data` back, with the result on `root`.
        fn start_gatherv[T: Element, I: AsRef<[T]> + Send + 'static](data: I, root: usize) -> Pending<(I, Option<Gathered<T>>)>;
        /// Starts a [`gatherv_into`](Self::gatherv_into), whose `Pending` gives `data` and `output` back.
        fn start_gatherv_into[T: Element, I: AsRef<[T]> + Send + 'static, O: AsMut<[T]> + Send + 'static](data: I, counts: &[usize], output: O, root: usize) -> Pending<(I, O)>;
        /// Starts a [`scatter`](Self::scatter), whose `Pending` gives `data` and `output` back.
        fn start_scatter[T: Element, I: AsRef<[T]> + Send + 'static, O: AsMut<[T]> + Send + 'static](data: I, output: O, root: usize) -> Pending<(I, O)>;
        /// Starts a [`scatterv`](Self::scatterv), whose `Pending` gives `data` back, with this rank's part.
        fn start_scatterv[T: Element, I: AsRef<[T]> + Send + 'static](data: I, counts: &[usize], root: usize) -> Pending<(I, Vec<T>)>;
        /// Starts a [`scatterv_into`](Self::scatterv_into), whose `Pending` gives `data` and `output` back.
        fn start_scatterv_into[T: Element, I: AsRef<[T]> + Send + 'static, O: AsMut<[T]> + Send + 'static](data: I, counts: &[usize], output: O, root: usize) -> Pending<(I, O)>;
        /// Starts an [`alltoall`](Self::alltoall), whose `Pending` gives `data` and `output` back.
        fn start_alltoall[T: Element, I: AsRef<[T]> + Send + 'static, O: AsMut<[T]> + Send + 'static](data: I, output: O) -> Pending<(I, O)>;
        /// Starts an [`alltoallv`](Self::alltoallv), whose `Pending` gives `data` back, with what the ranks sent here.
        fn start_alltoallv[T: Element, I: AsRef<[T]> + Send + 'static](data: I, counts: &[usize]) -> Pending<(I, Gathered<T>)>;
        /// Starts an [`alltoallv_into`](Self::alltoallv_into), whose `Pending` gives `data` and `output` back.
        fn start_alltoallv_into[T: Element, I: AsRef<[T]> + Send + 'static, O: AsMut<[T]> + Send + 'static](data: I, counts: &[usize], output: O, output_counts: &[usize]) -> Pending<(I, O)>;
        /// Starts an [`allgather_list`](Self::allgather_list), whose `Pending` gives `data` and `outputs` back.
        fn start_allgather_list[T: Element, I: AsRef<[T]> + Send + 'static, O: AsMut<[T]> + Send + 'static](data: I, outputs: Vec<O>) -> Pending<(I, Vec<O>)>;
        /// Starts an [`allgather_list_in_place`](Self::allgather_list_in_place), whose `Pending` gives `blocks` back.
        fn start_allgather_list_in_place[T: Element, B: AsMut<[T]> + Send + 'static](blocks: Vec<B>) -> Pending<Vec<B>>;
        /// Starts a [`reduce_scatter_list`](Self::reduce_scatter_list), whose `Pending` gives `inputs` and `output`
        /// back.
        fn start_reduce_scatter_list[T: Element, I: AsRef<[T]> + Send + 'static, O: AsMut<[T]> + Send + 'static](inputs: Vec<I>, output: O, op: Op) -> Pending<(Vec<I>, O)>;
        /// Starts a [`reduce_scatter_list_in_place`](Self::reduce_scatter_list_in_place), whose `Pending` gives
        /// `blocks` back.
        fn start_reduce_scatter_list_in_place[T: Element, B: AsMut<[T]> + Send + 'static](blocks: Vec<B>, op: Op) -> Pending<Vec<B>>;
        /// Starts a [`gather_list`](Self::gather_list), whose `Pending` gives `data` and `outputs` back.
        fn start_gather_list[T: Element, I: AsRef<[T]> + Send + 'static, O: AsMut<[T]> + Send + 'static](data: I, outputs: Vec<O>, root: usize) -> Pending<(I, Vec<O>)>;
        /// Starts a [`scatter_list`](Self::scatter_list), whose `Pending` gives `inputs` and `output` back.
        fn start_scatter_list[T: Element, I: AsRef<[T]> + Send + 'static, O: AsMut<[T]> + Send + 'static](inputs: Vec<I>, output: O, root: usize) -> Pending<(Vec<I>, O)>;
        /// Starts an [`alltoall_list`](Self::alltoall_list), whose `Pending` gives `inputs` and `outputs` back.
        fn start_alltoall_list[T: Element, I: AsRef<[T]> + Send + 'static, O: AsMut<[T]> + Send + 'static](inputs: Vec<I>, outputs: Vec<O>) -> Pending<(Vec<I>, Vec<O>)>;
        /// Starts an [`allreduce_many`](Self::allreduce_many), whose `Pending` gives `tensors` back.
        fn start_allreduce_many[T: Element, B: AsMut<[T]> + Send + 'static](tensors: Vec<B>, op: Op) -> Pending<Vec<B>>;
        /// Starts an [`allreduce_named`](Self::allreduce_named), whose `Pending` gives `tensors` back.
        fn start_allreduce_named[T: Element, N: AsRef<str> + Send + 'static, B: AsMut<[T]> + Send + 'static](tensors: Vec<(N, B)>, op: Op) -> Pending<Vec<(N, B)>>;
        /// Starts a [`check_same`](Self::check_same), whose `Pending` gives `tensors` back.
        fn start_check_same[T: Element, B: AsRef<[T]> + Send + 'static](tensors: Vec<B>) -> Pending<Vec<B>>;
        /// Starts a [`register_buckets`](Self::register_buckets), whose `Pending` gives the buckets.
        fn start_register_buckets[T: Element](tensors: &[(impl AsRef<str>, usize)], op: Op, bucket_bytes: usize) -> Pending<Buckets<T>>;
        /// Starts a [`broadcast_value`](Self::broadcast_value), whose `Pending` gives `root`'s value.
        fn start_broadcast_value[V: Serialize + DeserializeOwned + Send + 'static](value: V, root: usize) -> Pending<V>;
        /// Starts an [`allgather_value`](Self::allgather_value), whose `Pending` gives `value` back, with every rank's.
        fn start_allgather_value[V: Serialize + DeserializeOwned + Send + 'static](value: V) -> Pending<(V, Vec<V>)>;
        /// Starts an [`allreduce_with`](Self::allreduce_with), whose `Pending` gives the result.
        fn start_allreduce_with[V: Serialize + DeserializeOwned + Send + 'static](value: V, combine: impl FnMut(V, V) -> V + Send + 'static) -> Pending<V>;
        /// Starts a [`recv`](Self::recv) into `buffer`, and returns at once. Receives match in the order called.
        fn start_recv[T: Element, B: AsMut<[T]> + Send + 'static](buffer: B, from: usize, tag: u32) -> Pending<B>;
        /// Starts a [`recv_any`](Self::recv_any), whose `Pending` gives `buffer` back, with the sender.
        fn start_recv_any[T: Element, B: AsMut<[T]> + Send + 'static](buffer: B, tag: u32) -> Pending<(B, usize)>;
        /// Starts a [`send`](Self::send) of `buffer`, and returns at once. No other call waits for it, except
        /// [`close`](Self::close).
        fn start_send[T: Element, B: AsRef<[T]> + Send + 'static](buffer: B, to: usize, tag: u32) -> Pending<B>;
    }

    /// Starts a [`split`](Self::split), whose `Pending` gives the new world, which is `None` only beside an error.
    ///
    /// The async form is [`crate::World::start_split`].
    #[track_caller]
    pub fn start_split(&mut self, colour: usize, key: usize) -> Pending<Option<World>> {
        self.start_split_optional(Some(colour), key)
    }

    /// Starts a [`split_optional`](Self::split_optional), whose `Pending` gives the new world, if this rank has one.
    ///
    /// The async form is [`crate::World::start_split_optional`].
    #[track_caller]
    pub fn start_split_optional(&mut self, colour: Option<usize>, key: usize) -> Pending<Option<World>> {
        self.0.start_dividing(Division::Split { colour, key })
    }

    /// Starts a [`duplicate`](Self::duplicate), whose `Pending` gives the new world, which is `None` only beside an
    /// error.
    ///
    /// The async form is [`crate::World::start_duplicate`].
    #[track_caller]
    pub fn start_duplicate(&mut self) -> Pending<Option<World>> {
        self.0.start_dividing(Division::Duplicate)
    }

    /// Starts a [`split_by_host`](Self::split_by_host), whose `Pending` gives the new world, which is `None` only
    /// beside an error.
    ///
    /// The async form is [`crate::World::start_split_by_host`].
    #[track_caller]
    pub fn start_split_by_host(&mut self) -> Pending<Option<World>> {
        self.0.start_dividing(Division::ByHost)
    }

    /// Waits for the calls that were started, leaves the job, and returns the error that broke the world, if one did.
    /// Prefer it to dropping the world: under other launchers, rank 0 keeps the job's coordinator running until all
    /// ranks have left.
    ///
    /// The async form is [`crate::World::close`].
    pub fn close(self) -> Result<()> {
        block_on(self.0.close())
    }
}

/// A job that [`World::spawn`] has started, with calls that block the thread. Dropping it kills the job.
#[derive(Debug)]
#[must_use = "dropping a child kills its job"]
pub struct Child(launch::Child);

impl Child {
    delegate! { of "launch::Child" [] identity;
        /// What its ranks get from [`World::job_id`].
        fn job_id() -> &str;
        /// The number of ranks.
        fn size() -> usize;
        /// The process id of `rank` on its host, or why it did not start.
        fn pid(rank: usize) -> Result<u32>;
        /// What `rank` has written to its standard output since the last call. A rank that is 8 MiB ahead waits.
        fn take_stdout(rank: usize) -> Vec<u8>;
        /// [`take_stdout`](Self::take_stdout), for standard error.
        fn take_stderr(rank: usize) -> Vec<u8>;
        /// Kills every rank and its descendants, on every host.
        fn kill();
    }

    delegate! { of "launch::Child" [] block_on;
        /// Waits until `rank` has put a value under `key` in the child's store, and returns it, after the job's end
        /// too.
        fn get(rank: usize, key: &str) -> Result<Vec<u8>>;
        /// Waits up to `timeout` for the job's end, and returns each rank's status. After a timeout the ranks still
        /// run.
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
