//! What happens to a rank of a scenario at each of its calls.

use std::{
    panic::resume_unwind,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicUsize, Ordering},
        mpsc as blocking,
    },
    thread::sleep,
    time::{Duration, Instant},
};

use tokio::sync::mpsc::UnboundedSender;

use crate::{
    client::{job_info::CallHook, process::Process},
    job::fault::{Death, Fault},
    sys::lock,
};

/// The longest wait for the news of a newcomer. It never comes to a rank that the job has gone on without.
const NEWS_LIMIT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Harm {
    Kill,
    Hang,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Script {
    /// Each with its job rank and the number of its call.
    pub harms: Vec<(usize, usize, Harm)>,
    /// The number of the call before which each comes.
    pub newcomers: Vec<usize>,
    pub respawns: bool,
}

/// What a rank's thread tells the thread that hosts the job. That drops a sender to let the rank go on.
pub(super) enum Request {
    /// Start a newcomer. It gets a message if that has come to wait in `init`.
    Newcomer(blocking::Sender<()>),
    /// This rank hangs until it is evicted, or the job is over.
    Hang(usize, blocking::Sender<()>),
    Ended(usize),
}

/// What a killed rank's thread unwinds with.
struct Killed;

/// One run of a script.
pub(super) struct Run {
    script: Script,
    requests: UnboundedSender<Request>,
    /// Whether each of the script's newcomers has been started, and each of its harms done.
    started: Vec<OnceLock<()>>,
    done: Mutex<Vec<bool>>,
}

impl Run {
    pub fn new(script: Script, requests: UnboundedSender<Request>) -> Arc<Self> {
        let started = script.newcomers.iter().map(|_| OnceLock::new()).collect();
        Arc::new(Self { started, done: Mutex::new(vec![false; script.harms.len()]), script, requests })
    }

    /// The indices of the harms that have not been done.
    pub fn unharmed(&self) -> Vec<usize> {
        let done = lock(&self.done);
        (0..done.len()).filter(|&at| !done[at]).collect()
    }

    /// Whether `rank` has been killed, or has hung.
    pub fn has_harmed(&self, rank: usize) -> bool {
        self.script.harms.iter().zip(&*lock(&self.done)).any(|(harm, &done)| done && harm.0 == rank)
    }

    /// What one rank runs at each of its calls.
    pub fn hook(self: &Arc<Self>, process: Arc<Process>) -> CallHook {
        let (run, calls) = (self.clone(), AtomicUsize::new(0));
        Box::new(move |fail| run.at_call(&process, calls.fetch_add(1, Ordering::Relaxed) + 1, fail))
    }

    fn at_call(&self, process: &Process, call: usize, fail: &dyn Fn(Fault)) {
        for (_, started) in self.script.newcomers.iter().zip(&self.started).filter(|(at, _)| **at <= call) {
            started.get_or_init(|| self.start_newcomer(process));
        }
        let rank = process.rank;
        let Some(at) = self.script.harms.iter().position(|harm| (harm.0, harm.1) == (rank, call)) else {
            return;
        };
        lock(&self.done)[at] = true;
        if self.script.respawns {
            self.start_newcomer(process);
        }
        if self.script.harms[at].2 == Harm::Hang {
            self.ask(|release| Request::Hang(rank, release));
        }
        fail(Fault::Died { rank, how: Death::Simulated });
        resume_unwind(Box::new(Killed));
    }

    /// Returns once this rank knows of it, so that the next `admit` lets it in.
    fn start_newcomer(&self, process: &Process) {
        if self.ask(Request::Newcomer) {
            let began = Instant::now();
            while !process.has_newcomers() && began.elapsed() < NEWS_LIMIT {
                sleep(Duration::from_micros(200));
            }
        }
    }

    fn ask(&self, request: impl FnOnce(blocking::Sender<()>) -> Request) -> bool {
        let (sender, answer) = blocking::channel();
        self.requests.send(request(sender)).is_ok() && answer.recv().is_ok()
    }
}
