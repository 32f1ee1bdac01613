//! An agent's half of PMI: a socket to each rank, on which lines of `key=value` pass.

use std::{
    collections::HashMap,
    env, io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::net,
    },
    process::Command,
    sync::{Arc, Mutex},
};

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
    sync::{mpsc::UnboundedSender, watch},
};

use super::messages::{Batch, JobDescription, MAX_KEY, MAX_VALUE, PmiRequest};
use crate::{
    launch::protocol::Event,
    sys::{Tasks, lock, process},
};

const MAX_LINE: u64 = 4096;

/// The most pairs that a host takes from its ranks.
const MAX_PAIRS: usize = 1 << 18;

pub(in crate::launch) struct Server {
    pub(super) host: Arc<HostState>,
    /// Keeps a low descriptor number for every rank's socket.
    slot: OwnedFd,
    connections: Tasks<Option<()>>,
}

pub(super) struct HostState {
    description: JobDescription,
    pairs: Mutex<HashMap<String, String>>,
    released: watch::Sender<()>,
    events: UnboundedSender<Event>,
}

impl Server {
    pub fn new(description: JobDescription, events: UnboundedSender<Event>) -> io::Result<Self> {
        let pairs = description.mapping.iter().map(|mapping| ("PMI_process_mapping".into(), mapping.clone()));
        let host = HostState {
            pairs: Mutex::new(pairs.collect()),
            description,
            released: watch::Sender::new(()),
            events,
        };
        Ok(Self {
            host: Arc::new(host),
            slot: std::fs::File::open("/dev/null")?.into(),
            connections: Tasks::new(),
        })
    }

    /// Gives the process that `command` starts its socket, and hides any launcher around ours.
    pub fn attach(&mut self, command: &mut Command, rank: usize, program: usize) -> io::Result<()> {
        for (name, _) in env::vars_os() {
            let text = name.to_string_lossy();
            if text.starts_with("PMIX_") || text.starts_with("PMI_") && text != "PMI_DEBUG" {
                command.env_remove(name);
            }
        }
        // PMI has no way to grow, so a newcomer gets no socket.
        if rank >= self.host.description.size {
            return Ok(());
        }
        let (ours, theirs) = net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        self.connections.spawn(self.host.clone().serve(UnixStream::from_std(ours)?, rank, program));
        command.env("PMI_RANK", rank.to_string()).env("PMI_SIZE", self.host.description.size.to_string());
        command.env("PMI_FD", self.slot.as_raw_fd().to_string());
        process::pass_descriptor(command, theirs.into(), self.slot.as_raw_fd());
        Ok(())
    }

    pub fn receive(&self, Batch { pairs, last }: Batch) {
        lock(&self.host.pairs).extend(pairs);
        if last {
            self.host.released.send_replace(());
        }
    }
}

impl HostState {
    async fn serve(self: Arc<Self>, stream: UnixStream, rank: usize, program: usize) -> Option<()> {
        let (mut stream, mut line) = (BufReader::with_capacity(256, stream), Vec::new());
        loop {
            line.clear();
            let len = (&mut stream).take(MAX_LINE).read_until(b'\n', &mut line).await.ok()?;
            let (request, reply) = match (line.strip_suffix(b"\n"), len as u64) {
                (Some(line), _) => self.answer(&String::from_utf8_lossy(line), program),
                (None, MAX_LINE) => {
                    (Some(PmiRequest::Unknown(format!("a line of over {MAX_LINE} bytes"))), None)
                }
                (None, _) => return None,
            };
            let (mut released, at_barrier) =
                (self.released.subscribe(), request == Some(PmiRequest::Barrier));
            // The supervisor learns of a request before the rank can go on, and so before it learns of its exit.
            if let Some(request) = request {
                self.events.send(Event::Pmi { rank, request }).ok()?;
            }
            if at_barrier {
                released.changed().await.ok()?;
            }
            // With no reply the job is ending. The socket stays open, so that the rank prints no error of its own.
            let Some(reply) = reply else { return std::future::pending().await };
            stream.write_all(format!("cmd={reply}\n").as_bytes()).await.ok()?;
        }
    }

    /// What the supervisor must know of a request, and the reply.
    pub(super) fn answer(&self, line: &str, program: usize) -> (Option<PmiRequest>, Option<String>) {
        let field =
            |name| line.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
        let JobDescription { name, size, .. } = &self.description;
        let (request, reply) = match field("cmd").unwrap_or_default() {
            // Subversion 2 would turn on barriers among groups.
            "init" if field("pmi_version") == Some("1") => {
                (Some(PmiRequest::Init), "response_to_init rc=0 pmi_version=1 pmi_subversion=1".into())
            }
            "get_maxes" => {
                (None, format!("maxes rc=0 kvsname_max=256 keylen_max={MAX_KEY} vallen_max={MAX_VALUE}"))
            }
            "get_appnum" => (None, format!("appnum rc=0 appnum={program}")),
            "get_my_kvsname" => (None, format!("my_kvsname rc=0 kvsname={name}")),
            "get_universe_size" => (None, format!("universe_size rc=0 size={size}")),
            "put" => match self.put(field("key"), field("value")) {
                Ok(request) => (Some(request), "put_result rc=0".into()),
                Err(why) => (None, format!("put_result rc=1 msg={why}")),
            },
            "get" => match field("key").and_then(|key| lock(&self.pairs).get(key).cloned()) {
                Some(value) => (None, format!("get_result rc=0 value={value}")),
                None => (None, "get_result rc=1 msg=no_such_key".into()),
            },
            "barrier_in" => (Some(PmiRequest::Barrier), "barrier_out".into()),
            "finalize" => (Some(PmiRequest::Finalize), "finalize_ack".into()),
            "abort" => {
                return (
                    Some(PmiRequest::Abort(
                        field("exitcode").and_then(|code| code.parse().ok()).unwrap_or(1),
                    )),
                    None,
                );
            }
            _ => return (Some(PmiRequest::Unknown(line.chars().take(100).collect())), None),
        };
        (request, Some(reply))
    }

    /// An error is one word, as the protocol needs.
    fn put(&self, key: Option<&str>, value: Option<&str>) -> Result<PmiRequest, &'static str> {
        let key = key.filter(|key| key.len() <= MAX_KEY).ok_or("key_missing_or_too_long")?;
        let value = value.filter(|value| value.len() <= MAX_VALUE).ok_or("value_missing_or_too_long")?;
        let mut pairs = lock(&self.pairs);
        if pairs.len() >= MAX_PAIRS {
            return Err("too_many_keys");
        }
        pairs.insert(key.into(), value.into());
        Ok(PmiRequest::Put(key.into(), value.into()))
    }
}
