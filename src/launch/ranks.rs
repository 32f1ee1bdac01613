//! The processes of one host's ranks.

use std::{
    collections::{BTreeMap, VecDeque},
    env, fs, io,
    os::fd::OwnedFd,
    process::{self as std_process, Stdio},
    sync::Arc,
};

use bytes::Bytes;
use tokio::{
    io::AsyncWriteExt,
    net::unix::pipe,
    sync::{
        Semaphore,
        mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
        watch,
    },
    task::JoinSet,
};

use super::{
    job::Bind,
    protocol::{CHUNK, Event, Recipe, Source, Start, Stream},
    services::Services,
    tree::Context,
};
use crate::{
    Error, Result,
    control::fault::Ending,
    sys::{
        self,
        process::{self, Cpus, Exit, Guard},
    },
    text::escape,
};

/// The chunks of one stream that may be on their way at once.
const WINDOW: usize = 2;

/// The most chunks that a pipe holds.
const PIPE_CHUNKS: usize = 16;

/// Variables that size thread pools.
const THREAD_COUNTS: [&str; 2] = ["OMP_NUM_THREADS", "RAYON_NUM_THREADS"];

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

/// What the ranks of one `Start` have in common.
struct Batch {
    start: Start,
    /// The ranks still to start, by their position in `start.ranks`.
    waiting: VecDeque<usize>,
    /// The units of binding, each a list of CPUs.
    domains: Vec<Vec<usize>>,
    threads: usize,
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
        let domains = match self.recipe.bind {
            Bind::None => Vec::new(),
            bind => process::domains(bind.name()).map_err(|cause| Error::io("bind ranks", cause))?,
        };
        let guard =
            Guard::new(sys::random_hex()?, count).map_err(|cause| Error::io("start a process", cause))?;
        let threads = (std::thread::available_parallelism().map_or(1, usize::from) / count.max(1)).max(1);
        self.services =
            Some(Services::open(&start, &self.context).map_err(|cause| Error::io("serve ranks", cause))?);
        self.guard = Some(guard);
        self.batch = Some(Batch { start, waiting: (0..count).collect(), domains, threads });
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
        let Some(mut command) = self.command(&batch, position) else {
            return self.fail(format!("there is no program {program}"), 1);
        };
        let Err(cause) = self.spawn(rank, program, &mut command) else { return self.batch = Some(batch) };
        match command.get_current_dir().map(|dir| (dir, fs::metadata(dir.join(".")))) {
            Some((dir, Err(cause))) => {
                let dir = escape(&dir.to_string_lossy());
                self.fail(format!("cannot enter the directory {dir}: {cause}; choose one with --wdir"), 1);
            }
            _ => {
                let path = command.get_program().to_string_lossy();
                let missing = cause.kind() == io::ErrorKind::NotFound;
                let here = missing && !path.contains('/') && fs::exists(&*path).unwrap_or(false);
                let hint = if here { "; for the file in this directory, start its name with ./" } else { "" };
                let problem = format!("cannot start `{}`: {}{hint}", escape(&path), sys::explain(&cause));
                self.fail(problem, if missing { 127 } else { 126 });
            }
        }
    }

    fn command(&self, batch: &Batch, position: usize) -> Option<std_process::Command> {
        let (rank, number) = batch.start.ranks[position];
        let program = self.recipe.programs.get(number)?;
        let mut command = std_process::Command::new(&program.path);
        command.args(&program.args);
        let dirs = Vec::from_iter(self.recipe.dir.iter().filter(|_| self.host > 0).chain(&program.dir));
        if !dirs.is_empty() {
            command.current_dir(std::path::PathBuf::from_iter(dirs));
        }
        for name in THREAD_COUNTS.into_iter().filter(|name| env::var_os(name).is_none()) {
            command.env(name, batch.threads.to_string());
        }
        command
            .envs(self.recipe.settings.iter().chain(&program.env).cloned())
            .envs(batch.start.env.iter().cloned())
            .env("RANKWISE_ADDR", &batch.start.meeting)
            .env("RANKWISE_RANK", rank.to_string())
            .env("RANKWISE_PROGRAM", number.to_string())
            .env("RANKWISE_SECRET", self.context.secret.expose());
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).stdin(match rank {
            0 if batch.start.relay_input => Stdio::piped(),
            0 => Stdio::inherit(),
            _ => Stdio::null(),
        });
        let cpus = share(&batch.domains, position, batch.start.ranks.len());
        process::detach(&mut command, self.context.limit, cpus.map(|cpus| Cpus::new(&cpus.concat())));
        Some(command)
    }

    fn spawn(&mut self, rank: usize, program: usize, command: &mut std_process::Command) -> io::Result<()> {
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

/// The consecutive domains of the rank at `position` of `count`. Neighbours share one if there are too few.
fn share<T>(domains: &[T], position: usize, count: usize) -> Option<&[T]> {
    let first = position * domains.len() / count;
    domains.get(first..((position + 1) * domains.len() / count).max(first + 1))
}

/// Sends what a rank writes, a window at a time.
async fn pump(
    source: Source,
    pipe: pipe::Receiver,
    window: Arc<Semaphore>,
    mut cleared: watch::Receiver<bool>,
    events: UnboundedSender<Event>,
) -> usize {
    let send = |bytes: &[u8]| _ = events.send(Event::Output(source, Bytes::copy_from_slice(bytes)));
    let flow = async {
        while let Ok(permit) = window.acquire().await
            && pipe.readable().await.is_ok()
        {
            let mut chunk = Vec::with_capacity(CHUNK);
            match pipe.try_read_buf(&mut chunk) {
                Ok(1..) => permit.forget(),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                Ok(0) | Err(_) => break,
            }
            send(&chunk);
        }
    };
    let cut_short = tokio::select! {
        () = flow => false,
        _ = cleared.wait_for(|cleared| *cleared) => true,
    };
    if cut_short {
        // A writer that escaped us may never stop, so take only what a pipe can hold.
        let mut chunk = vec![0; CHUNK];
        for _ in 0..PIPE_CHUNKS {
            let Ok(read @ 1..) = rustix::io::read(&pipe, &mut chunk[..]) else { break };
            send(&chunk[..read]);
        }
    }
    send(&[]);
    source.rank
}

/// Writes what it is sent to rank 0's input, and closes that when the sender is dropped.
async fn feed(mut pipe: pipe::Sender, mut chunks: UnboundedReceiver<Bytes>, events: UnboundedSender<Event>) {
    while let Some(chunk) = chunks.recv().await
        && pipe.write_all(&chunk).await.is_ok()
    {
        let _ = events.send(Event::InputTaken);
    }
}

#[cfg(test)]
mod tests {
    use super::share;

    #[test]
    fn domains_are_shared_out_in_order() {
        let shares = |domains: &[u8], count| {
            Vec::from_iter((0..count).map(|at| share(domains, at, count).unwrap().to_vec()))
        };
        assert_eq!(shares(&[0, 1, 2, 3, 4], 2), [vec![0, 1], vec![2, 3, 4]]);
        assert_eq!(shares(&[0, 1], 4), [[0], [0], [1], [1]]);
    }
}
