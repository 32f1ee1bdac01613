//! The job's key-value store.

use std::{collections::BTreeMap, future::pending, panic::Location, time::Duration};

use super::World;
use crate::{
    Error, ErrorKind, Result,
    client::{job_info::within, process::Closed},
    job::{
        fault::{Death, Fault, at_site},
        numbered::Numbered,
    },
    store::{Arrival, Failure, Name, Operation, Pairs, only_value, put_action},
    sys::{Site, describe_site},
    telemetry::ControlCall,
    text::seconds,
};

const LAST_WORDS: Duration = Duration::from_secs(2);

impl World {
    /// Publishes `value` under one of this rank's keys. Once it returns, any rank can [`get`](Self::get) it.
    ///
    /// A key is put once, and has at most 256 bytes. A value has at most 1 MiB, and a job's store 256 MiB.
    /// No call of the store breaks the world, when it fails or when it is dropped.
    ///
    /// ```
    /// let heard = rankwise::testing::run(2, |world| {
    ///     world.put("greeting", format!("from {}", world.rank()).as_bytes()).unwrap();
    ///     world.get(1 - world.rank(), "greeting").unwrap()
    /// });
    /// assert_eq!(heard, [b"from 1", b"from 0"]);
    /// ```
    pub async fn put(&self, key: &str, value: &[u8]) -> Result<()> {
        let ask = Operation::put(self.comm.job_rank(), key, value);
        let pairs = self.consult("put", ask, Duration::ZERO, None).await?;
        pairs.map(drop).map_err(|failure| self.blame(failure, &put_action(key), None))
    }

    /// The value that `rank` puts under `key`. It needs no fence, and waits until the value is put.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::RankLeft`] or [`ErrorKind::RankLost`] if `rank` ends first, and [`ErrorKind::Timeout`] after
    /// the world's [`timeout`](Self::timeout). Asking for a key that this rank itself has not put is
    /// [`ErrorKind::InvalidArgument`].
    #[track_caller]
    pub fn get(&self, rank: usize, key: &str) -> impl Future<Output = Result<Vec<u8>>> {
        self.fetch(rank, key, Some(Location::caller()))
    }

    async fn fetch(&self, rank: usize, key: &str, site: Site) -> Result<Vec<u8>> {
        let absent = || Failure::Refused(format!("there is no rank {rank} in a world of {}", self.size()));
        let name = self.comm.members.get(rank).ok_or_else(absent).and_then(|&rank| Name::new(rank, key));
        let is_own = rank == self.rank() && !self.comm.fork.in_child();
        let ask = name.and_then(|name| match is_own && self.comm.job.store.peek(&name).is_none() {
            true => {
                Err(Failure::Refused(format!("this rank has not put `{key}`, and would wait for itself")))
            }
            false => Ok(Operation::Get(name)),
        });
        let pairs = self.consult("get", ask, Duration::ZERO, site).await?;
        pairs.map(only_value).map_err(|failure| self.blame(failure, &put_action(key), site))
    }

    /// [`get`](Self::get), from the job that [spawned](Self::spawn) this one. `rank` is a number in that job.
    #[track_caller]
    pub fn get_from_parent(&self, rank: usize, key: &str) -> impl Future<Output = Result<Vec<u8>>> {
        self.fetch_from_parent(rank, key, Some(Location::caller()))
    }

    async fn fetch_from_parent(&self, rank: usize, key: &str, site: Site) -> Result<Vec<u8>> {
        let ask = match self.parent_job_id() {
            Some(_) => Name::new(rank, key).map(|name| Operation::Get(Name { in_parent: true, ..name })),
            None => Err(Failure::Refused("this job has no parent: no rank spawned it".into())),
        };
        let pairs = self.consult("get_from_parent", ask, Duration::ZERO, site).await?;
        let name = |rank| (format!("rank {rank} of the parent job"), None);
        pairs.map(only_value).map_err(|failure| self.locate(failure.into_error(&put_action(key), name), site))
    }

    /// Waits until all of the world's ranks have reached a fence, and so have finished their earlier puts.
    ///
    /// When the first `timeout` runs out, all that have arrived get [`ErrorKind::Timeout`] with the ranks
    /// that have not, and may try again. A call that is dropped still counts as an arrival.
    #[track_caller]
    pub fn fence(&mut self, timeout: Duration) -> impl Future<Output = Result<()>> {
        let site = Some(Location::caller());
        async move { self.meet(timeout, false, site).await.map(drop) }
    }

    /// A [`fence`](Self::fence) that also fetches everything, and returns each rank's pairs in rank order.
    /// Other ranks may call the plain one.
    #[track_caller]
    pub fn fence_and_collect(
        &mut self,
        timeout: Duration,
    ) -> impl Future<Output = Result<Vec<BTreeMap<String, Vec<u8>>>>> {
        let site = Some(Location::caller());
        async move {
            let mut by_rank = Numbered::empty(self.comm.peer_table.0.launched());
            for &member in &self.comm.members {
                by_rank.insert(member, BTreeMap::new());
            }
            for (name, value) in self.meet(timeout, true, site).await? {
                if let Some(pairs) = by_rank.get_mut(name.rank) {
                    pairs.insert(name.key, value.into());
                }
            }
            Ok(self.comm.members.iter().map(|&member| std::mem::take(&mut by_rank[member])).collect())
        }
    }

    async fn meet(&self, timeout: Duration, collect: bool, site: Site) -> Result<Pairs> {
        let comm = &self.comm;
        let launched = comm.peer_table.0.launched();
        let is_as_launched = comm.size() == launched && comm.members.iter().all(|&member| member < launched);
        let members = (!is_as_launched).then(|| comm.members.clone());
        let arrival = Arrival { world: comm.key, members, rank: comm.job_rank(), timeout, collect };
        let pairs = self.consult("fence", Ok(Operation::Fence(arrival)), timeout, site).await?;
        pairs.map_err(|failure| self.blame(failure, "reached the fence", site))
    }

    /// All that has been put in this job so far.
    pub(super) async fn store_snapshot(&self) -> Result<Pairs> {
        let pairs = self.consult("spawn", Ok(Operation::Collect), Duration::ZERO, None).await?;
        pairs.map_err(|failure| self.blame(failure, "answered", None))
    }

    /// Asks the store, which may take `longer` than other calls. The outer error is a broken world's.
    async fn consult(
        &self,
        call: &str,
        ask: Result<Operation, Failure>,
        longer: Duration,
        site: Site,
    ) -> Result<Result<Pairs, Failure>> {
        let comm = &self.comm;
        let check = || comm.inbox.message_verdict().map_or(Ok(()), |fault| Err(comm.error(&fault, call)));
        if comm.fork.in_child() {
            comm.check()?;
        }
        check()?;
        let ask = match ask {
            Ok(ask) => ask,
            Err(failure) => return Ok(Err(failure)),
        };
        let awaited = if let Operation::Get(name) = &ask { Some(name.rank) } else { None };
        let _shown = match &ask {
            Operation::Get(name) => self.show(ControlCall::Get, awaited.filter(|_| !name.in_parent), site),
            Operation::Fence(_) => self.show(ControlCall::Fence, None, site),
            _ => None,
        };
        let answer = comm.job.store.ask(ask);
        // In a job of one, no call waits.
        let Some(process) = &comm.process else { return Ok(answer.await) };
        let (limit, inbox) = (comm.timeout().saturating_add(longer), comm.inbox.clone());
        match within(&process.runtime, limit, move || inbox.message_verdict().is_some(), answer).await {
            Some(Ok(pairs)) => Ok(Ok(pairs)),
            Some(Err(Failure::HostLeft)) => {
                // Whether rank 0 said goodbye is told on another connection.
                let shared = process.share();
                within(&process.runtime, LAST_WORDS, move || shared.closed().is_some(), pending::<()>())
                    .await;
                check()?;
                match process.closed() {
                    Some(Closed::Cleanly) => Ok(Err(Failure::HostLeft)),
                    _ => Err(comm.error(&Fault::Died { rank: 0, how: Death::Vanished }, call)),
                }
            }
            Some(Err(failure)) => check().map(|()| Err(failure)),
            None => check().and_then(|()| {
                let silent = || format!("the job's store has not answered {call} after {}", seconds(limit));
                let late = awaited.ok_or_else(|| Error::new(ErrorKind::Timeout, silent()))?;
                Ok(Err(Failure::Late(vec![late], limit)))
            }),
        }
    }

    fn blame(&self, failure: Failure, deed: &str, site: Site) -> Error {
        if let Some(fault) = failure.fault() {
            self.comm.job.recovery.note(self.comm.key.id.generation, &fault);
        }
        let names = self.comm.names();
        self.locate(failure.into_error(deed, |rank| (names.name(rank), names.rank_of(rank))), site)
    }

    /// Adds the world's name to `error`, and to a timeout the place of the call.
    fn locate(&self, error: Error, site: Site) -> Error {
        let mut message = self.comm.name().prefix(error.to_string());
        if error.kind() == ErrorKind::Timeout && site.is_some() {
            message += &format!("; rank {} is waiting{}", self.rank(), at_site(&describe_site(site)));
        }
        Error::blaming(error.kind(), error.ranks().to_vec(), message)
    }
}
