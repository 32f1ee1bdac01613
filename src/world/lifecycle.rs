//! A world, from `init` to `close`, and what its calls share.

use std::{fmt, sync::Arc, time::Duration};

use super::arguments;
use crate::{
    Config, Datatype, Element, Error, ErrorKind, Result,
    bootstrap::caller_store::{CallerStore, KeyValueStore},
    client::{comm::Comm, job_info::CallHook, process::Process},
    config::MAX_RANKS,
    engine::{Handle, Mode},
    job::fault::Fault,
    schedule::tuning::Tuning,
    signature::Signature,
    sys::Site,
    telemetry::{ControlCall, stats::CallStats},
};

/// The ranks of a job, as one of them sees it.
///
/// Every rank must make the same collective calls in the same order. A call returns `Ok` only if all
/// did; otherwise every rank gets an [`Error`](crate::Error) that names the ranks at fault. After an
/// error the call's output is unspecified, and the world returns that error from every collective.
///
/// The futures work on any runtime, and the caller's task does the work.
/// [`blocking::World`](crate::blocking::World) has the same calls without `await`.
///
/// # Cancel safety
///
/// Dropping a call before its first poll has no effect. Dropping it later breaks the world with
/// [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled), here and on the other ranks.
pub struct World {
    pub(super) comm: Arc<Comm>,
    pub(super) engine: Handle,
    /// Where blocks start, kept between calls so that they allocate nothing.
    pub(super) starts: Vec<usize>,
    /// Whether `begin_step` has brought these ranks to one step and state.
    pub(super) is_in_step: bool,
}

impl World {
    /// Joins the job that started this process, and returns once all its ranks have.
    ///
    /// A process that no launcher started gets a world of one.
    pub async fn init() -> Result<Self> {
        Self::init_with(Config::new()).await
    }

    /// [`init`](Self::init) with settings of your own.
    pub async fn init_with(config: Config) -> Result<Self> {
        Self::join(config, None).await
    }

    /// Forms a job of `size` ranks that find each other through `store`, and returns once all have joined.
    ///
    /// No launcher takes part, so any processes can do this, any number of times, and a failure of one such job
    /// leaves the others alone. Rank 0 hosts the coordinator. `store` is called only while this is polled.
    ///
    /// ```
    /// use std::{collections::HashMap, io, sync::Mutex, thread};
    /// use rankwise::{Config, KeyValueStore, Op, blocking::World};
    ///
    /// struct Shared<'a>(&'a Mutex<HashMap<String, Vec<u8>>>);
    ///
    /// impl KeyValueStore for Shared<'_> {
    ///     fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
    ///         self.0.lock().unwrap().insert(key.into(), value.into());
    ///         Ok(())
    ///     }
    ///
    ///     fn get(&mut self, key: &str) -> io::Result<Option<Vec<u8>>> {
    ///         Ok(self.0.lock().unwrap().get(key).cloned())
    ///     }
    /// }
    ///
    /// let pairs = &Mutex::default();
    /// thread::scope(|scope| {
    ///     for rank in 0..2 {
    ///         scope.spawn(move || {
    ///             let config = Config::new().interface("127.0.0.1");
    ///             let mut world = World::init_with_store(&mut Shared(pairs), rank, 2, config).unwrap();
    ///             assert_eq!(world.allreduce_one(1, Op::Sum).unwrap(), 2);
    ///             world.close().unwrap();
    ///         });
    ///     }
    /// });
    /// ```
    pub async fn init_with_store(
        store: &mut (impl KeyValueStore + ?Sized),
        rank: usize,
        size: usize,
        config: Config,
    ) -> Result<Self> {
        if size > MAX_RANKS || rank >= size {
            let why = format!(
                "this is rank {rank} of {size}, but a job has 1 to {MAX_RANKS} ranks, numbered from 0"
            );
            return Err(Error::new(ErrorKind::InvalidArgument, why));
        }
        let config = config.rank(rank).size(size).checked()?;
        let (proxy, requests) = CallerStore::new();
        Self::new(requests.serve_during(store, Comm::join(&config, Some(proxy))).await?, None, Mode::Async)
    }

    /// Only tests pass `tuning`.
    pub(crate) async fn join(config: Config, tuning: Option<Tuning>) -> Result<Self> {
        Self::new(Comm::join(&config.checked()?, None).await?, tuning, Mode::Async)
    }

    pub(super) fn new(comm: Comm, tuning: Option<Tuning>, mode: Mode) -> Result<Self> {
        let comm = Arc::new(comm);
        Ok(Self {
            engine: Handle::new(comm.clone(), tuning, mode)?,
            comm,
            starts: Vec::new(),
            is_in_step: false,
        })
    }

    /// Makes this the world of other ranks, after a shrink or an admission.
    pub(super) fn replace_comm(&mut self, comm: Comm) -> Result<()> {
        let datatype = self.engine.datatype;
        *self = Self::new(comm, None, self.engine.mode)?;
        self.set_datatype(datatype);
        Ok(())
    }

    /// This rank's number, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.comm.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.comm.size()
    }

    /// This rank's number among the world's ranks on this host.
    pub fn local_rank(&self) -> usize {
        self.comm.local_ranks().take_while(|&rank| rank < self.rank()).count()
    }

    /// The number of the world's ranks on this host.
    pub fn local_size(&self) -> usize {
        self.comm.local_ranks().count()
    }

    /// The number that this world's `rank` had when the job was launched, or that it was given as a newcomer.
    ///
    /// # Panics
    ///
    /// If `rank` is not in the world.
    pub fn job_rank(&self, rank: usize) -> usize {
        self.comm.members[rank]
    }

    /// How long this rank's calls on this world may wait, without progress, for a rank that is alive.
    pub fn timeout(&self) -> Duration {
        self.comm.timeout()
    }

    /// Changes the [`timeout`](Self::timeout), which starts as [`Config::timeout`].
    ///
    /// It is no collective. When the timeout of any rank that waits runs out, the call fails on all, so a longer one
    /// must be set on every rank that will wait. Started calls that are still waiting take it up within half a second.
    /// It holds for `shrink` and outlasts it, and a subgroup begins with what its parent had at the `split`.
    /// A rank reports its wait after 0.1 s, so no call times out sooner, and a timeout that short may blame a rank that has arrived.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # rankwise::testing::run(2, |mut world| {
    /// let usual = world.timeout();
    /// world.set_timeout(Duration::from_secs(4 * 3600));
    /// // Rank 0 evaluates the model here.
    /// world.barrier().unwrap();
    /// world.set_timeout(usual);
    /// # });
    /// ```
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.comm.set_timeout(timeout);
    }

    /// Says which [`Datatype`] the elements of this rank's next calls on this world hold, until it is set again.
    ///
    /// Collectives and messages are then compared by that type, and their errors name it. Lengths and counts are
    /// still in elements. Calls on elements that it does not travel as, calls that were started already, and
    /// subgroups are not affected.
    ///
    /// ```
    /// use rankwise::{Datatype, ErrorKind};
    ///
    /// # rankwise::testing::run(2, |mut world| {
    /// let format = [Datatype::Float8E5M2, Datatype::Float8E4M3Fn][world.rank()];
    /// world.set_datatype(Some(format));
    /// let error = world.broadcast(&mut [0x3c_u8; 4], 0).unwrap_err();
    /// assert_eq!(error.kind(), ErrorKind::Mismatch);
    /// # });
    /// ```
    #[inline]
    pub fn set_datatype(&mut self, datatype: Option<Datatype>) {
        self.engine.datatype = datatype;
    }

    /// Waits for the calls that were started, says goodbye, and returns the error that broke the world, if one did, or else any rank's abort.
    ///
    /// Dropping a world says goodbye too. The difference is at rank 0 of a job with no launcher of
    /// ours, which hosts the coordinator: `close` keeps that serving until the other ranks have left.
    /// If a subgroup is still in use, closing the world from `init` returns at once, and the last world
    /// to be closed or dropped does the waiting.
    ///
    /// A rank that has [left](crate::StepStart::Left) gets no recoverable error here, since the others mend that.
    pub async fn close(mut self) -> Result<()> {
        let outcome = self.engine.wait_for_all().await.and_then(|()| match self.comm.inbox.verdict(0) {
            Some(fault @ Fault::Aborted { .. }) => Err(self.comm.error(&fault, "close")),
            _ => Ok(()),
        });
        let outcome = match outcome {
            Err(error) if error.is_recoverable() && self.comm.job.recovery.has_left() => Ok(()),
            outcome => outcome,
        };
        let (process, from_init) = (self.comm.process.clone(), self.comm.key.id.number == 0);
        drop(self);
        if let Some(process) = process {
            if from_init {
                process.linger();
            }
            process.close().await;
        }
        outcome
    }
}

/// What the calls share.
impl World {
    /// For the test kit: has the hook that `make` returns run at each call on this process's worlds.
    pub(crate) fn set_call_hook(&mut self, make: impl FnOnce(Arc<Process>) -> CallHook) {
        if let Some(process) = &self.comm.process {
            self.comm.job.call_hook.get_or_init(|| make(process.share()));
            self.engine.expect_call_hook();
        }
    }

    /// Fails unless this is this process's world from `init`, the only one that can do `deed`.
    pub(super) fn check_from_init(&self, deed: &str) -> Result<()> {
        if self.comm.fork.in_child() {
            self.comm.check()?;
        }
        if self.comm.key.id.number == 0 {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::InvalidArgument,
            format!("only the world from init can {deed}, not a subgroup"),
        ))
    }

    /// Fails the world for an argument of this rank's to `call`, which is no collective.
    #[cold]
    pub(super) fn refuse(&mut self, call: Signature, why: String) -> Error {
        self.engine.fail(Fault::Invalid { rank: self.comm.job_rank(), call: call.title(), why }, Some(call))
    }

    /// Fails the world, during its latest collective, because the system has denied this rank something.
    #[cold]
    pub(super) fn fail_for_lack(&mut self, why: String) -> Error {
        self.engine.fail(Fault::Unable { rank: self.comm.job_rank(), why, errno: None }, None)
    }

    /// Lays out in `starts` blocks whose `counts` came from peers, and returns their elements.
    pub(super) fn lay_out<T>(&mut self, counts: &[usize]) -> Result<usize> {
        arguments::lay_out::<T>(counts, &mut self.starts).map_err(|why| self.fail_for_lack(why))
    }

    pub(super) fn allocate<T: Element>(&mut self, len: usize) -> Result<Vec<T>> {
        arguments::allocate(len).map_err(|why| self.fail_for_lack(why))
    }

    /// [`lay_out`](Self::lay_out), and a buffer for all the blocks.
    pub(super) fn allocate_blocks<T: Element>(&mut self, counts: &[usize]) -> Result<Vec<T>> {
        let len = self.lay_out::<T>(counts)?;
        self.allocate(len)
    }

    /// Shows `rankwise status` a wait for the coordinator, and for `peer`, until the result is dropped.
    pub(super) fn show(&self, call: ControlCall, peer: Option<usize>, site: Site) -> Option<Arc<CallStats>> {
        let stats = self.comm.process.as_ref()?.registry.stats(call as u64, peer.is_none());
        stats.site.set(site);
        if let Some(job_rank) = peer {
            stats.wait_for(job_rank);
        }
        Some(stats)
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("World")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}
