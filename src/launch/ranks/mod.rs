//! The processes of one host's ranks.

mod batch;
mod streams;

use std::{collections::BTreeMap, io, os::fd::OwnedFd, process::Command, sync::Arc};

use bytes::Bytes;
use tokio::{
    net::unix::pipe,
    sync::{
        Semaphore,
        mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
        watch,
    },
    task::JoinSet,
};

use self::{
    batch::Batch,
    streams::{PIPE_CHUNKS, WINDOW, feed, pump},
};
use super::{
    protocol::{Event, Recipe, Source, Start, Stream},
    services::Services,
    tree::Context,
};
use crate::{
    Error, Result,
    job::fault::Ending,
    sys::{
        self,
        process::{self, Exit, Guard},
    },
};

struct Rank {
    pid: u32,
    state: State,
    killed: bool,
    open_streams: usize,
    windows: [Arc<Semaphore>; 2],
}

enum State {
    Running,
    /// It has exited, but the supervisor does not know yet.
    Exited(Ending),
    Reported,
}

pub(super) struct Ranks {
    host: usize,
    recipe: Recipe,
    context: Context,
    pub services: Option<Services>,
    guard: Option<Guard>,
    batch: Option<Batch>,
    ranks: BTreeMap<usize, Rank>,
    /// A task for each open stream, which ends with its rank's number.
    pumps: JoinSet<usize>,
    /// Tells the pumps that no writer is left to wait for.
    cleared: watch::Sender<bool>,
    input: Option<UnboundedSender<Bytes>>,
    /// Holds the input that comes before rank 0 has started.
    unread: Option<UnboundedReceiver<Bytes>>,
    interrupted: bool,
}

impl Ranks {
    pub fn new(host: usize, recipe: Recipe, context: Context) -> Self {
        let (input, unread) = unbounded_channel();
        Self {
            host,
            recipe,
            context,
            services: None,
            guard: None,
            batch: None,
            ranks: BTreeMap::new(),
            pumps: JoinSet::new(),
            cleared: watch::Sender::new(false),
            input: Some(input),
            unread: Some(unread),
            interrupted: false,
        }
    }

    /// Readies the ranks. [`advance`](Self::advance) starts them one by one, so that orders are heard meanwhile.
    pub fn start(&mut self, start: Start) {
        if let Err(error) = self.prepare(start) {
            self.fail(error.to_string(), 1);
        }
    }

    fn prepare(&mut self, start: Start) -> Result<()> {
        let count = start.ranks.len();
        sys::require_descriptors(descriptors(count)..=descriptors(count))?;
        let batch = Batch::new(start, self.recipe.bind)?;
        let guard =
            Guard::new(sys::random_hex()?, count).map_err(|cause| Error::io("start a process", cause))?;
        self.services = Some(
            Services::open(&batch.start, &self.context).map_err(|cause| Error::io("serve ranks", cause))?,
        );
        self.guard = Some(guard);
        self.batch = Some(batch);
        Ok(())
    }

    /// Whether [`advance`](Self::advance) has nothing to wait for.
    pub fn is_idle(&self) -> bool {
        self.batch.is_none() && self.pumps.is_empty()
    }

    /// Starts one rank, or waits for one stream to end. Returns false if neither is left. Cancel safe.
    pub async fn advance(&mut self) -> bool {
        if self.batch.is_some() {
            tokio::task::yield_now().await;
            self.start_next();
            return true;
        }
        let Some(ended) = self.pumps.join_next().await else { return false };
        if let Some(rank) = ended.ok().and_then(|rank| self.ranks.get_mut(&rank)) {
            rank.open_streams -= 1;
        }
        if self.interrupted {
            self.look_for_exits();
        }
        true
    }

    fn start_next(&mut self) {
        let Some(mut batch) = self.batch.take() else { return };
        let Some(position) = batch.waiting.pop_front() else { return };
        let (rank, program) = batch.start.ranks[position];
        let Some(mut command) = batch.command(position, &self.recipe, self.host, &self.context) else {
            return self.fail(format!("there is no program {program}"), 1);
        };
        match self.spawn(rank, program, &mut command) {
            Ok(()) => self.batch = Some(batch),
            Err(cause) => {
                let (problem, status) = batch::explain(&command, &cause);
                self.fail(problem, status);
            }
        }
    }

    fn spawn(&mut self, rank: usize, program: usize, command: &mut Command) -> io::Result<()> {
        self.services.as_mut().ok_or(io::ErrorKind::Interrupted)?.attach(command, rank, program)?;
        let child = self.guard.as_mut().ok_or(io::ErrorKind::Interrupted)?.spawn(command)?;
        let (pid, events) = (child.id(), &self.context.events);
        let _ = events.send(Event::Started { rank, pid });
        let windows = [(); 2].map(|()| Arc::new(Semaphore::new(WINDOW)));
        let state = State::Running;
        self.ranks
            .insert(rank, Rank { pid, state, killed: false, open_streams: 2, windows: windows.clone() });

        let pipes = [child.stdout.take().map(OwnedFd::from), child.stderr.take().map(OwnedFd::from)];
        for ((stream, window), fd) in
            [Stream::Out, Stream::Err].into_iter().zip(windows).zip(pipes.into_iter().flatten())
        {
            let pipe = pipe::Receiver::from_owned_fd(fd)?;
            self.pumps.spawn(pump(
                Source { rank, stream },
                pipe,
                window,
                self.cleared.subscribe(),
                events.clone(),
            ));
        }
        if let Some(fd) = child.stdin.take()
            && let Some(chunks) = self.unread.take()
        {
            tokio::spawn(feed(pipe::Sender::from_owned_fd(fd.into())?, chunks, events.clone()));
        }
        Ok(())
    }

    fn fail(&self, problem: String, status: i32) {
        let _ = self.context.events.send(Event::Failed { host: self.host, problem, status });
    }

    /// Reports the ranks that have ended.
    pub fn look_for_exits(&mut self) {
        for (&number, rank) in &mut self.ranks {
            if let State::Running = rank.state {
                rank.state = match process::exit_of(rank.pid) {
                    Some(Exit::Status(status)) => State::Exited(Ending::Status(status)),
                    Some(Exit::Signal(signal)) => State::Exited(Ending::Signal(signal)),
                    None => continue,
                };
            }
            if self.interrupted && !rank.killed && rank.open_streams > 0 {
                continue;
            }
            if let State::Exited(ending) = std::mem::replace(&mut rank.state, State::Reported) {
                let _ = self.context.events.send(Event::Ended { rank: number, ending });
            }
        }
    }

    pub fn signal(&self, signal: i32) {
        self.ranks.values().for_each(|rank| process::signal_group(rank.pid, signal));
    }

    pub fn interrupt(&mut self, signal: i32) {
        self.look_for_exits();
        self.interrupted = true;
        self.call_off(signal);
        self.signal(signal);
        // A stopped rank must run to hear it.
        self.signal(libc::SIGCONT);
    }

    pub fn kill(&mut self, only: Option<usize>) {
        if only.is_none() {
            self.call_off(libc::SIGKILL);
        }
        for (_, rank) in self.ranks.iter_mut().filter(|(number, _)| only.is_none_or(|only| only == **number))
        {
            rank.killed = true;
            process::signal_group(rank.pid, libc::SIGKILL);
        }
        self.look_for_exits();
    }

    /// Ranks that have not started yet count as ended by `signal`.
    fn call_off(&mut self, signal: i32) {
        let Some(batch) = self.batch.take() else { return };
        for position in batch.waiting {
            let rank = batch.start.ranks[position].0;
            let _ = self.context.events.send(Event::Ended { rank, ending: Ending::Signal(signal) });
        }
    }

    pub fn written(&self, source: Source) {
        if let Some(rank) = self.ranks.get(&source.rank) {
            rank.windows[source.stream as usize].add_permits(1);
        }
    }

    pub fn input(&mut self, bytes: Bytes) {
        match &self.input {
            Some(input) if !bytes.is_empty() => _ = input.send(bytes),
            _ => self.input = None,
        }
    }

    /// Starts no more ranks, and lets their children write what they hold, however slow the reader.
    pub fn wind_down(&mut self) {
        self.batch = None;
        self.ranks.values().flat_map(|rank| &rank.windows).for_each(|window| window.add_permits(PIPE_CHUNKS));
    }

    /// Kills all that is left. The streams end once their pipes are empty.
    pub fn clear(&mut self) {
        self.guard = None;
        self.ranks.clear();
        self.cleared.send_replace(true);
    }
}

/// The descriptors that an agent needs for `count` ranks.
pub(super) fn descriptors(count: usize) -> usize {
    /// The guard's lifeline, the cache's listener and uplink, PMI's slot, and rank 0's input.
    const STANDING: usize = 5;
    /// While a rank starts: its ends of three streams and of PMI, and a pair that tells of a failed `exec`.
    const STARTING: usize = 6;
    // Each rank has two streams, PMI, and a line to the cache.
    STANDING + STARTING + 4 * count
}
