//! The processes of one host's ranks.

mod command;
mod failure;
mod streams;

use std::{collections::VecDeque, io, process::Command, sync::Arc};

use bytes::Bytes;
use tokio::sync::{
    Semaphore,
    mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    oneshot, watch,
};

use self::{
    command::StartQueue,
    streams::{Ends, PIPE_CHUNKS, WINDOW, forward_input, forward_output},
};
use super::{
    protocol::{Event, LaunchSpec, RankStart, Source, Start},
    services::Services,
    tree::Context,
};
use crate::{
    Error, Result,
    job::fault::Ending,
    ordered::Map,
    sys::{
        self, Tasks,
        process::{self, Exit, ProcessGuard},
    },
};

struct RankProcess {
    pid: u32,
    state: ProcessState,
    killed: bool,
    open_streams: usize,
    windows: [Arc<Semaphore>; 2],
    /// A newcomer has one of its own, so that nothing is kept of it once it is released.
    guard: Option<ProcessGuard>,
    /// Its process id may be another's by now.
    released: bool,
}

impl RankProcess {
    fn signal(&self, signal: i32) {
        if !self.released {
            process::signal_group(self.pid, signal);
        }
    }
}

enum ProcessState {
    Running,
    /// It has exited, but the supervisor does not know yet.
    Exited(Ending),
    Reported,
}

pub(super) struct Ranks {
    host: usize,
    spec: LaunchSpec,
    context: Context,
    pub services: Option<Services>,
    guard: Option<ProcessGuard>,
    queues: VecDeque<StartQueue>,
    ranks: Map<usize, RankProcess>,
    /// A task for each open stream, which ends with its rank's number, and one for each search for leftover processes.
    outputs: Tasks<Option<usize>>,
    /// Tells those tasks that no writer is left to wait for.
    cleared: watch::Sender<bool>,
    input: Option<UnboundedSender<Bytes>>,
    /// Holds the input that comes before its rank has started.
    unread: Option<UnboundedReceiver<Bytes>>,
    interrupted: bool,
}

impl Ranks {
    pub fn new(host: usize, spec: LaunchSpec, context: Context) -> Self {
        let (input, unread) = unbounded_channel();
        Self {
            host,
            spec,
            context,
            services: None,
            guard: None,
            queues: VecDeque::new(),
            ranks: Map::default(),
            outputs: Tasks::new(),
            cleared: watch::Sender::new(false),
            input: Some(input),
            unread: Some(unread),
            interrupted: false,
        }
    }

    /// Prepares the ranks. [`advance`](Self::advance) starts them one by one, so that commands are handled meanwhile.
    pub fn start(&mut self, start: Start) {
        if let Err(error) = self.prepare(start) {
            self.fail(error.to_string(), 1);
        }
    }

    fn prepare(&mut self, start: Start) -> Result<()> {
        let count = start.ranks.len();
        sys::require_descriptors(descriptors(count)..=descriptors(count))?;
        let queue = StartQueue::new(start, self.spec.bind)?;
        if queue.waiting.iter().any(|next| !queue.start.is_newcomer(next.rank)) {
            self.guard = Some(new_guard(count).map_err(|cause| Error::io("start a process", cause))?);
        }
        if self.services.is_none() {
            let services = Services::open(&queue.start, &self.context);
            self.services = Some(services.map_err(|cause| Error::io("serve ranks", cause))?);
        }
        self.queues.push_back(queue);
        Ok(())
    }

    /// Whether [`advance`](Self::advance) has nothing to wait for.
    pub fn is_idle(&self) -> bool {
        self.queues.is_empty() && self.outputs.is_empty()
    }

    /// Starts one rank, or waits for one stream to end. Returns false if neither is left. Cancel safe.
    pub async fn advance(&mut self) -> bool {
        if !self.queues.is_empty() {
            tokio::task::yield_now().await;
            self.start_next();
            return true;
        }
        let Some(ended) = self.outputs.join_next().await else { return false };
        if let Ok(Some(number)) = ended
            && let Some(rank) = self.ranks.get_mut(&number)
        {
            rank.open_streams -= 1;
            if rank.released && rank.open_streams == 0 {
                self.ranks.remove(&number);
            }
        }
        if self.interrupted {
            self.look_for_exits();
        }
        true
    }

    fn start_next(&mut self) {
        let Some(mut queue) = self.queues.pop_front() else { return };
        let Some(next) = queue.waiting.pop_front() else { return };
        let Some(mut command) = queue.command(next, &self.spec, self.host, &self.context) else {
            return self.fail(format!("there is no program {}", next.program), 1);
        };
        match self.spawn(next, &queue.start, &mut command) {
            Ok(()) => self.queues.push_front(queue),
            Err(cause) => {
                let (problem, status) = failure::explain(&command, &cause);
                self.fail(problem, status);
            }
        }
    }

    fn spawn(
        &mut self,
        RankStart { rank, program, .. }: RankStart,
        start: &Start,
        command: &mut Command,
    ) -> io::Result<()> {
        let mut guard = start.is_newcomer(rank).then(|| new_guard(1)).transpose()?;
        let Ends { input, outputs } = Ends::attach(command, &start.streams, rank)?;
        self.services.as_mut().ok_or(io::ErrorKind::Interrupted)?.attach(command, rank, program)?;
        let child =
            guard.as_mut().or(self.guard.as_mut()).ok_or(io::ErrorKind::Interrupted)?.spawn(command)?;
        let (pid, events) = (child.id(), &self.context.events);
        let _ = events.send(Event::Started { rank, pid });
        let windows = [(); 2].map(|()| Arc::new(Semaphore::new(WINDOW)));
        let state = ProcessState::Running;
        self.ranks.insert(
            rank,
            RankProcess {
                pid,
                state,
                killed: false,
                open_streams: outputs.len(),
                windows: windows.clone(),
                guard,
                released: false,
            },
        );

        for ((stream, pipe), window) in outputs.into_iter().zip(windows) {
            self.outputs.spawn(forward_output(
                Source { rank, stream },
                pipe,
                window,
                self.cleared.subscribe(),
                events.clone(),
            ));
        }
        if let Some(pipe) = input
            && let Some(chunks) = self.unread.take()
        {
            sys::spawn(forward_input(pipe, chunks, events.clone()));
        }
        Ok(())
    }

    fn fail(&self, problem: String, status: i32) {
        let _ = self.context.events.send(Event::Failed { host: self.host, problem, status });
    }

    /// Reports the ranks that have ended.
    pub fn look_for_exits(&mut self) {
        for (&number, rank) in self.ranks.iter_mut() {
            if let ProcessState::Running = rank.state {
                rank.state = match process::exit_of(rank.pid) {
                    Some(Exit::Status(status)) => ProcessState::Exited(Ending::Status(status)),
                    Some(Exit::Signal(signal)) => ProcessState::Exited(Ending::Signal(signal)),
                    None => continue,
                };
            }
            if self.interrupted && !rank.killed && rank.open_streams > 0 {
                continue;
            }
            if let ProcessState::Exited(ending) = std::mem::replace(&mut rank.state, ProcessState::Reported) {
                let _ = self.context.events.send(Event::Ended { rank: number, ending });
            }
        }
    }

    pub fn signal(&self, signal: i32) {
        for rank in self.ranks.values() {
            rank.signal(signal);
        }
    }

    pub fn interrupt(&mut self, signal: i32) {
        self.look_for_exits();
        self.interrupted = true;
        self.cancel_unstarted(None, signal);
        self.signal(signal);
        // A stopped rank must run to receive it.
        self.signal(libc::SIGCONT);
    }

    pub fn kill(&mut self, only: Option<usize>) {
        self.cancel_unstarted(only, libc::SIGKILL);
        for (_, rank) in self.ranks.iter_mut().filter(|(number, _)| only.is_none_or(|only| only == **number))
        {
            rank.killed = true;
            rank.signal(libc::SIGKILL);
        }
        self.look_for_exits();
    }

    /// Kills what is left of a rank. A newcomer is forgotten once its streams have ended.
    pub fn release(&mut self, number: usize) {
        self.kill(Some(number));
        if let Some(rank) = self.ranks.get_mut(&number)
            && let Some(guard) = rank.guard.take()
        {
            self.outputs.spawn(drop_elsewhere(vec![guard], None));
            (rank.state, rank.released) = (ProcessState::Reported, true);
            if rank.open_streams == 0 {
                self.ranks.remove(&number);
            }
        }
    }

    /// Ranks that have not started yet, or `only` one, count as ended by `signal`.
    fn cancel_unstarted(&mut self, only: Option<usize>, signal: i32) {
        for queue in &mut self.queues {
            queue.waiting.retain(|&RankStart { rank, .. }| {
                let is_cancelled = only.is_none_or(|only| only == rank);
                if is_cancelled {
                    let _ = self.context.events.send(Event::Ended { rank, ending: Ending::Signal(signal) });
                }
                !is_cancelled
            });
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
    pub fn drain(&mut self) {
        self.queues.clear();
        for window in self.ranks.values().flat_map(|rank| &rank.windows) {
            window.add_permits(PIPE_CHUNKS);
        }
    }

    /// Kills all that is left. The streams end once their pipes are empty.
    pub fn clear(&mut self) {
        let newcomers = self.ranks.values_mut().filter_map(|rank| rank.guard.take());
        let guards = Vec::from_iter(newcomers.chain(self.guard.take()));
        self.ranks.clear();
        self.outputs.spawn(drop_elsewhere(guards, Some(self.cleared.clone())));
    }
}

/// Drops `guards` on another thread, then sets `done`. Each reads every process's environment, which can take seconds
/// on a busy host, and this thread sends the heartbeats.
async fn drop_elsewhere(guards: Vec<ProcessGuard>, done: Option<watch::Sender<bool>>) -> Option<usize> {
    let (running, ended) = oneshot::channel::<()>();
    let _ = sys::spawn_thread("rankwise-guard", Box::new(move || drop((guards, running))));
    let _ = ended.await;
    if let Some(done) = done {
        done.send_replace(true);
    }
    None
}

fn new_guard(capacity: usize) -> io::Result<ProcessGuard> {
    ProcessGuard::new(sys::random_hex().map_err(io::Error::other)?, capacity)
}

/// The descriptors that an agent needs for `count` ranks.
pub(super) fn descriptors(count: usize) -> usize {
    /// The guard's socket, the cache's listener and uplink, PMI's slot, and one rank's input.
    const STANDING: usize = 5;
    /// While a rank starts: its ends of three streams and of PMI, and a pair that tells of a failed `exec`.
    const STARTING: usize = 6;
    // Each rank has two streams, PMI, and a connection to the cache.
    STANDING + STARTING + 4 * count
}
