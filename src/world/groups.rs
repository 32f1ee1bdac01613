//! Worlds made from worlds.

use std::time::Duration;

use super::{World, collectives::gather, started::store_in};
use crate::{
    Pending, Result,
    engine::Mode,
    job::fault::Fault,
    ordered::sort_by_key,
    schedule::Blocks,
    signature::{Kind, Signature},
};

/// The call that makes new worlds.
#[derive(Clone, Copy)]
pub(super) enum Division {
    /// With no colour, this rank stays out.
    Split {
        colour: Option<usize>,
        key: usize,
    },
    Duplicate,
    ByHost,
}

impl World {
    /// Names this world for errors, `rankwise status` and traces, as `MPI_Comm_set_name` does.
    ///
    /// It is no collective: each rank names its own side. The first 128 characters count, and an empty name is none.
    /// The name outlasts a `shrink`, but subgroups do not inherit it.
    ///
    /// ```
    /// # rankwise::testing::run(2, |mut world| {
    /// let mut row = world.split(world.rank() / 2, 0).unwrap();
    /// row.set_name("row");
    /// assert_eq!((row.name().as_deref(), world.name()), (Some("row"), None));
    /// # });
    /// ```
    pub fn set_name(&mut self, name: &str) {
        self.comm.set_name(name);
    }

    /// What [`set_name`](Self::set_name) has given it.
    pub fn name(&self) -> Option<String> {
        self.comm.name().given
    }

    /// Divides the ranks into new worlds, one for each `colour`, and returns this rank's.
    ///
    /// Ranks are numbered by `key`, then by their number here. A new world has links of its own, so it can be
    /// used from another task or thread, and may outlive this one.
    ///
    /// ```
    /// let sizes = rankwise::testing::run(3, |mut world| world.split(world.rank() % 2, 0).unwrap().size());
    /// assert_eq!(sizes, [2, 1, 2]);
    /// ```
    #[inline]
    #[track_caller]
    pub fn split(&mut self, colour: usize, key: usize) -> impl Future<Output = Result<World>> {
        self.engine.note_caller();
        self.join_group(Division::Split { colour: Some(colour), key })
    }

    /// [`split`](Self::split) in which a rank with no `colour` stays out and gets `None`, as with `MPI_UNDEFINED`.
    ///
    /// Ranks that have a colour may call `split` instead.
    ///
    /// ```
    /// let sizes = rankwise::testing::run(3, |mut world| {
    ///     let workers = world.split_optional((world.rank() > 0).then_some(0), 0).unwrap();
    ///     workers.map(|workers| workers.size())
    /// });
    /// assert_eq!(sizes, [None, Some(2), Some(2)]);
    /// ```
    #[inline]
    #[track_caller]
    pub fn split_optional(
        &mut self,
        colour: Option<usize>,
        key: usize,
    ) -> impl Future<Output = Result<Option<World>>> {
        self.engine.note_caller();
        self.divide(Division::Split { colour, key }, self.engine.mode, self.timeout())
    }

    /// A new world of the same ranks, whose calls are independent of this one's.
    #[inline]
    #[track_caller]
    pub fn duplicate(&mut self) -> impl Future<Output = Result<World>> {
        self.engine.note_caller();
        self.join_group(Division::Duplicate)
    }

    /// A new world of the ranks on this host.
    #[inline]
    #[track_caller]
    pub fn split_by_host(&mut self) -> impl Future<Output = Result<World>> {
        self.engine.note_caller();
        self.join_group(Division::ByHost)
    }

    /// Starts a [`split`](Self::split), as [`start_allreduce`](Self::start_allreduce) does.
    ///
    /// The new world is `None` only beside an error, as [`Pending::with_buffer`] and [`Pending::on_finish`] give
    /// it. Dropping the `Pending` drops the new world once it is formed.
    ///
    /// ```
    /// # rankwise::testing::run(3, |mut world| {
    /// let pending = world.start_split(world.rank() % 2, 0);
    /// // Load the model here.
    /// let group = pending.wait().unwrap().expect("the call has succeeded");
    /// assert_eq!(group.size(), 2 - world.rank() % 2);
    /// # });
    /// ```
    #[track_caller]
    pub fn start_split(&mut self, colour: usize, key: usize) -> Pending<Option<World>> {
        self.start_split_optional(Some(colour), key)
    }

    /// Starts a [`split_optional`](Self::split_optional), as [`start_split`](Self::start_split) does.
    #[track_caller]
    pub fn start_split_optional(&mut self, colour: Option<usize>, key: usize) -> Pending<Option<World>> {
        self.start_dividing(Division::Split { colour, key })
    }

    /// Starts a [`duplicate`](Self::duplicate), as [`start_split`](Self::start_split) does.
    #[track_caller]
    pub fn start_duplicate(&mut self) -> Pending<Option<World>> {
        self.start_dividing(Division::Duplicate)
    }

    /// Starts a [`split_by_host`](Self::split_by_host), as [`start_split`](Self::start_split) does.
    #[track_caller]
    pub fn start_split_by_host(&mut self) -> Pending<Option<World>> {
        self.start_dividing(Division::ByHost)
    }

    /// `W` is the async or the blocking world.
    #[track_caller]
    pub(super) fn start_dividing<W>(&mut self, how: Division) -> Pending<Option<W>>
    where
        W: From<World> + Send + 'static,
    {
        let (mode, timeout) = (self.engine.mode, self.timeout());
        self.start(None, move |world, group| {
            store_in(group, async move { Ok(world.divide(how, mode, timeout).await?.map(W::from)) })
        })
    }

    /// [`divide`](Self::divide), for a rank that does not stay out.
    async fn join_group(&mut self, how: Division) -> Result<World> {
        let group = self.divide(how, self.engine.mode, self.timeout()).await?;
        Ok(group.expect("a rank with a colour gets a world"))
    }

    /// Returns this rank's new world, which waits as `mode` and `timeout` say.
    async fn divide(&mut self, how: Division, mode: Mode, timeout: Duration) -> Result<Option<World>> {
        let (kind, colour, key) = match how {
            Division::Split { colour, key } => (Kind::Split, colour.map(|colour| colour as u64), key),
            Division::Duplicate => (Kind::Duplicate, Some(0), 0),
            Division::ByHost => (Kind::SplitByHost, Some(self.comm.info(self.rank()).host_id), 0),
        };
        self.engine.wait_for_started().await?;
        self.engine.begin(Signature::new(kind), Ok(()))?;
        let reservation = colour.map(|_| self.comm.reserve(kind, self.engine.signature().number));
        // Every number is a colour, so a word of its own says whether there is one.
        let ours = [colour.is_some().into(), colour.unwrap_or(0), key as u64];
        let mut choices = vec![[0; 3]; self.size()];
        let blocks = Blocks::Equal(size_of_val(&ours));
        self.engine.finish(&mut gather(Some(&ours), choices.as_flattened_mut(), blocks)).await?;
        let Some(reservation) = reservation else { return Ok(None) };
        let mut ranks = Vec::from_iter((0..self.size()).filter(|&rank| choices[rank][..2] == ours[..2]));
        sort_by_key(&mut ranks, |&rank| choices[rank][2]);
        let comm = self.comm.subgroup(reservation, &ranks, timeout);
        comm.and_then(|comm| Self::new(comm, None, mode).map(Some))
            .map_err(|error| self.engine.fail(Fault::unable_after(self.comm.job_rank(), &error), None))
    }
}
