//! A world that Python's threads share, and the choice of a call for their arguments.

use std::{sync::Arc, time::Duration};

use pyo3::{
    exceptions::{PyRuntimeError, PyValueError},
    prelude::*,
    types::PyList,
};
use rankwise::{AbortHandle, Config, World, blocking};
use tokio::sync::{MappedMutexGuard, Mutex, MutexGuard};

use crate::{
    buffer::Arrays,
    call::{self, Call, Collective},
    error::Failure,
    fork::Owner,
    request::{Request, Task, Waiting},
    store::Store,
    wait,
};

type Capsule<'a, 'py> = &'a Bound<'py, PyAny>;

/// One capsule for all ranks, or a list with one for each.
type Blocks<'a, 'py> = &'a Bound<'py, PyAny>;

/// What a collective returns: its request if it was started, and nothing if it has ended.
type Reply = Result<Option<Request>, Failure>;

#[pyclass(frozen, module = "rankwise._native")]
pub struct Group {
    /// `None` once closed. A collective that is not started holds the lock to its end.
    state: Mutex<Option<State>>,
    abort: AbortHandle,
    owner: Owner,
    /// Each unfinished request has a clone.
    requests: Arc<()>,
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    size: usize,
    #[pyo3(get)]
    local_rank: usize,
    #[pyo3(get)]
    local_size: usize,
}

struct State {
    world: World,
    /// The collective that was started last, and so ends last.
    latest: Option<Request>,
}

#[pymethods]
impl Group {
    #[staticmethod]
    fn init(py: Python<'_>, timeout: Option<f64>) -> Result<Self, Failure> {
        Ok(Self::new(wait::block_on(py, World::init_with(config(timeout)))??))
    }

    #[staticmethod]
    fn init_with_store(
        py: Python<'_>,
        store: Py<PyAny>,
        rank: usize,
        size: usize,
        timeout: f64,
        name: &str,
    ) -> Result<Self, Failure> {
        let mut store = Store::new(store);
        let world =
            wait::block_on(py, World::init_with_store(&mut store, rank, size, config(Some(timeout))))?;
        let mut world =
            world.map_err(|error| store.exception.map_or(Failure::Library(error), Failure::Python))?;
        world.set_name(name);
        Ok(Self::new(world))
    }

    fn set_timeout(&self, py: Python<'_>, timeout: f64) -> Result<(), Failure> {
        wait::block_on(py, async {
            self.lock().await?.world.set_timeout(wait::duration(timeout));
            Ok(())
        })?
    }

    fn has_requests(&self) -> bool {
        Arc::strong_count(&self.requests) > 1
    }

    fn barrier(&self, py: Python<'_>, start: bool) -> Reply {
        self.collective(py, Collective::Barrier, Arrays::default(), Arrays::default(), start)
    }

    fn broadcast(&self, data: Capsule, root: i64, start: bool) -> Reply {
        let collective = Collective::Broadcast { root: self.member("root", root)? };
        self.collective(data.py(), collective, Arrays::default(), Arrays::one(data)?, start)
    }

    fn allreduce(&self, data: Capsule, op: &str, start: bool) -> Reply {
        let (py, data) = (data.py(), Arrays::one(data)?);
        self.collective(py, Collective::Allreduce(data.dtype()?.op(op)?), Arrays::default(), data, start)
    }

    fn allreduce_many(&self, data: &Bound<'_, PyList>, op: &str, start: bool) -> Reply {
        let (py, data) = (data.py(), Arrays::list(data)?);
        self.collective(py, Collective::AllreduceMany(data.dtype()?.op(op)?), Arrays::default(), data, start)
    }

    fn reduce(&self, input: Capsule, output: Capsule, op: &str, root: i64, start: bool) -> Reply {
        let (py, input, root) = (input.py(), Arrays::one(input)?, self.member("root", root)?);
        let output = if self.rank == root { Arrays::one(output)? } else { Arrays::default() };
        let op = input.dtype()?.op(op)?;
        if input.is_block_of(&output, 0, 1) {
            return self.collective(
                py,
                Collective::ReduceInPlace { op, root },
                Arrays::default(),
                output,
                start,
            );
        }
        self.collective(py, Collective::Reduce { op, root }, input, output, start)
    }

    fn allgather(&self, input: Capsule, output: Blocks, start: bool) -> Reply {
        use Collective::*;
        let (py, input, output) = (input.py(), Arrays::one(input)?, self.blocks(output)?);
        input.dtype_with(&output)?;
        let (collective, input) = match (input.is_block_of(&output, self.rank, self.size), output.is_list) {
            (false, false) => (Allgather, input),
            (false, true) => (AllgatherList, input),
            (true, false) => (AllgatherInPlace, Arrays::default()),
            (true, true) => (AllgatherListInPlace, Arrays::default()),
        };
        self.collective(py, collective, input, output, start)
    }

    fn reduce_scatter(&self, input: Blocks, output: Capsule, op: &str, start: bool) -> Reply {
        use Collective::*;
        let (py, input, output) = (input.py(), self.blocks(input)?, Arrays::one(output)?);
        let op = input.dtype_with(&output)?.op(op)?;
        let (collective, input, output) =
            match (output.is_block_of(&input, self.rank, self.size), input.is_list) {
                (false, false) => (ReduceScatter(op), input, output),
                (false, true) => (ReduceScatterList(op), input, output),
                (true, false) => (ReduceScatterInPlace(op), Arrays::default(), input),
                (true, true) => (ReduceScatterListInPlace(op), Arrays::default(), input),
            };
        self.collective(py, collective, input, output, start)
    }

    fn gather(&self, input: Capsule, output: Blocks, root: i64, start: bool) -> Reply {
        let root = self.member("root", root)?;
        let output = self.blocks_of_root(output, root)?;
        let collective =
            if output.is_list { Collective::GatherList { root } } else { Collective::Gather { root } };
        self.collective(input.py(), collective, Arrays::one(input)?, output, start)
    }

    fn scatter(&self, input: Blocks, output: Capsule, root: i64, start: bool) -> Reply {
        let root = self.member("root", root)?;
        let input = self.blocks_of_root(input, root)?;
        let collective =
            if input.is_list { Collective::ScatterList { root } } else { Collective::Scatter { root } };
        self.collective(output.py(), collective, input, Arrays::one(output)?, start)
    }

    fn alltoall(&self, input: Capsule, output: Capsule, start: bool) -> Reply {
        self.collective(input.py(), Collective::Alltoall, Arrays::one(input)?, Arrays::one(output)?, start)
    }

    fn alltoallv(&self, input: &Bound<'_, PyList>, output: &Bound<'_, PyList>, start: bool) -> Reply {
        self.collective(
            input.py(),
            Collective::AlltoallList,
            self.blocks(input)?,
            self.blocks(output)?,
            start,
        )
    }

    fn send(&self, data: Capsule, to: i64, tag: i64) -> Result<Request, Failure> {
        let (py, data) = (data.py(), Arrays::one(data)?);
        let (to, tag) = (self.member("receiver", to)?, wire_tag(tag)?);
        wait::block_on(py, async {
            Ok(self.request(call::start_send(&mut self.lock().await?.world, data, to, tag)?))
        })?
    }

    fn recv(&self, data: Capsule, sender: Option<i64>, tag: i64) -> Result<Request, Failure> {
        let from = sender.map(|sender| self.member("sender", sender)).transpose()?;
        let (py, data, tag) = (data.py(), Arrays::one(data)?, wire_tag(tag)?);
        wait::block_on(py, async {
            Ok(self.request(call::start_recv(&mut self.lock().await?.world, data, from, tag)?))
        })?
    }

    fn abort(&self, py: Python<'_>, reason: &str) {
        py.detach(|| self.abort.abort(reason));
    }

    fn close(&self, py: Python<'_>) -> Result<(), Failure> {
        match wait::block_on(py, self.take())?? {
            Some(State { world, .. }) => Ok(wait::block_on(py, world.close())??),
            None => Ok(()),
        }
    }

    fn leave(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        if self.owner.check().is_err() {
            return Ok(());
        }
        let finish = async {
            let latest = self.lock_state().await.ok()?.as_ref().and_then(|state| state.latest.clone());
            if let Some(latest) = latest {
                // The error goes to whoever waits for that call.
                let _ = latest.outcome(Waiting::Yes).await;
            }
            Some(())
        };
        let finished = wait::block_on_for(py, timeout.map(wait::duration), finish);
        if !matches!(finished, Ok(Some(Some(())))) {
            self.abort(py, "it left the group while a collective was in progress");
        }
        // In a signal handler the interrupted call still has the world, which then lasts as long as this object.
        if let Ok(Some(Ok(Some(State { world, .. })))) =
            wait::block_on_for(py, Some(AFTER_ABORT), self.take())
        {
            py.detach(|| drop(blocking::World::from(world)));
        }
        finished.map(drop)
    }
}

/// How long a call of another thread gets to notice an abort.
const AFTER_ABORT: Duration = Duration::from_secs(5);

impl Group {
    fn new(world: World) -> Self {
        Self {
            abort: world.abort_handle(),
            owner: Owner::this_process(),
            requests: Arc::default(),
            rank: world.rank(),
            size: world.size(),
            local_rank: world.local_rank(),
            local_size: world.local_size(),
            state: Mutex::new(Some(State { world, latest: None })),
        }
    }

    fn collective(
        &self,
        py: Python<'_>,
        collective: Collective,
        input: Arrays,
        output: Arrays,
        start: bool,
    ) -> Reply {
        wait::block_on(py, async {
            let mut state = self.lock().await?;
            let call = Call::new(collective, self.rank, input, output)?;
            if start {
                let task = call.start(&mut state.world);
                return Ok(Some(state.latest.insert(self.request(task)).clone()));
            }
            call.run(&mut state.world).await?;
            Ok(None)
        })?
    }

    fn request(&self, mut task: Task) -> Request {
        let counted = self.requests.clone();
        Request::new(Box::new(move |context, waiting| {
            let _until_it_ends = &counted;
            task(context, waiting)
        }))
    }

    async fn lock_state(&self) -> PyResult<MutexGuard<'_, Option<State>>> {
        self.owner.check()?;
        match self.state.try_lock() {
            Ok(state) => Ok(state),
            Err(_) if wait::in_signal_handler() => Err(PyRuntimeError::new_err(
                "a signal handler cannot use a group whose call it has interrupted",
            )),
            Err(_) => Ok(self.state.lock().await),
        }
    }

    async fn lock(&self) -> PyResult<MappedMutexGuard<'_, State>> {
        MutexGuard::try_map(self.lock_state().await?, Option::as_mut)
            .map_err(|_| PyRuntimeError::new_err("this group has been closed"))
    }

    async fn take(&self) -> PyResult<Option<State>> {
        Ok(self.lock_state().await?.take())
    }

    fn member(&self, role: &str, rank: i64) -> PyResult<usize> {
        usize::try_from(rank).ok().filter(|&rank| rank < self.size).ok_or_else(|| {
            PyValueError::new_err(format!(
                "the {role} is {rank}, but the group has ranks 0 to {}",
                self.size - 1
            ))
        })
    }

    fn blocks(&self, blocks: Blocks) -> PyResult<Arrays> {
        let Ok(list) = blocks.cast::<PyList>() else { return Arrays::one(blocks) };
        if list.len() != self.size {
            let why = format!("the list has {} arrays for {} ranks", list.len(), self.size);
            return Err(PyValueError::new_err(why));
        }
        Arrays::list(list)
    }

    /// The equal blocks that `root` gathers or scatters. Other ranks have none.
    fn blocks_of_root(&self, blocks: Blocks, root: usize) -> PyResult<Arrays> {
        if self.rank != root {
            return Ok(Arrays::default());
        }
        let blocks = self.blocks(blocks)?;
        let counts = blocks.counts();
        if counts.iter().any(|&count| count != counts[0]) {
            return Err(PyValueError::new_err(format!("the arrays differ in length: {counts:?}")));
        }
        Ok(blocks)
    }
}

fn config(timeout: Option<f64>) -> Config {
    // The places would all be in this crate.
    let config = Config::new().call_sites(false);
    match timeout {
        Some(timeout) => config.timeout(wait::duration(timeout)),
        None => config,
    }
}

/// PyTorch's tags are signed.
fn wire_tag(tag: i64) -> PyResult<u32> {
    let tag =
        i32::try_from(tag).map_err(|_| PyValueError::new_err(format!("the tag {tag} needs over 32 bits")))?;
    Ok(tag.cast_unsigned())
}
