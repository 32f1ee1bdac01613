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
    task::JoinSet,
};

use super::{Batch, Deed, Facts, MAX_KEY, MAX_VALUE};
use crate::{
    launch::protocol::Event,
    sys::{lock, process},
};

const MAX_LINE: u64 = 4096;

/// The most pairs that a host takes from its ranks.
const MAX_PAIRS: usize = 1 << 18;

pub(in crate::launch) struct Server {
    host: Arc<Host>,
    /// Keeps a low descriptor number for every rank's socket.
    slot: OwnedFd,
    conversations: JoinSet<Option<()>>,
}

struct Host {
    facts: Facts,
    pairs: Mutex<HashMap<String, String>>,
    released: watch::Sender<()>,
    events: UnboundedSender<Event>,
}

impl Server {
    pub fn new(facts: Facts, events: UnboundedSender<Event>) -> io::Result<Self> {
        let pairs = facts.mapping.iter().map(|mapping| ("PMI_process_mapping".into(), mapping.clone()));
        let host =
            Host { pairs: Mutex::new(pairs.collect()), facts, released: watch::Sender::new(()), events };
        Ok(Self {
            host: Arc::new(host),
            slot: std::fs::File::open("/dev/null")?.into(),
            conversations: JoinSet::new(),
        })
    }

    /// Gives the process that `command` starts its socket, and hides any launcher around ours.
    pub fn attach(&mut self, command: &mut Command, rank: usize, program: usize) -> io::Result<()> {
        let (ours, theirs) = net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        self.conversations.spawn(self.host.clone().converse(UnixStream::from_std(ours)?, rank, program));
        for (name, _) in env::vars_os() {
            let text = name.to_string_lossy();
            if text.starts_with("PMIX_") || text.starts_with("PMI_") && text != "PMI_DEBUG" {
                command.env_remove(name);
            }
        }
        command.env("PMI_RANK", rank.to_string()).env("PMI_SIZE", self.host.facts.size.to_string());
        command.env("PMI_FD", self.slot.as_raw_fd().to_string());
        process::hand_down(command, theirs.into(), self.slot.as_raw_fd());
        Ok(())
    }

    pub fn learn(&self, Batch { pairs, last }: Batch) {
        lock(&self.host.pairs).extend(pairs);
        if last {
            self.host.released.send_replace(());
        }
    }
}

impl Host {
    async fn converse(self: Arc<Self>, stream: UnixStream, rank: usize, program: usize) -> Option<()> {
        let (mut stream, mut line) = (BufReader::with_capacity(256, stream), Vec::new());
        loop {
            line.clear();
            let len = (&mut stream).take(MAX_LINE).read_until(b'\n', &mut line).await.ok()?;
            let (deed, reply) = match (line.strip_suffix(b"\n"), len as u64) {
                (Some(line), _) => self.answer(&String::from_utf8_lossy(line), program),
                (None, MAX_LINE) => (Some(Deed::Unknown(format!("a line of over {MAX_LINE} bytes"))), None),
                (None, _) => return None,
            };
            let (mut released, at_barrier) = (self.released.subscribe(), deed == Some(Deed::Barrier));
            // The supervisor hears of a deed before the rank can go on, and so before it hears of its exit.
            if let Some(deed) = deed {
                self.events.send(Event::Pmi { rank, deed }).ok()?;
            }
            if at_barrier {
                released.changed().await.ok()?;
            }
            // With no reply the job is ending. The socket stays open, so that the rank has nothing to add.
            let Some(reply) = reply else { return std::future::pending().await };
            stream.write_all(format!("cmd={reply}\n").as_bytes()).await.ok()?;
        }
    }

    /// What the supervisor must hear of a request, and the reply.
    fn answer(&self, line: &str, program: usize) -> (Option<Deed>, Option<String>) {
        let field =
            |name| line.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
        let Facts { name, size, .. } = &self.facts;
        let (deed, reply) = match field("cmd").unwrap_or_default() {
            // Subversion 2 would turn on barriers among groups.
            "init" if field("pmi_version") == Some("1") => {
                (Some(Deed::Init), "response_to_init rc=0 pmi_version=1 pmi_subversion=1".into())
            }
            "get_maxes" => {
                (None, format!("maxes rc=0 kvsname_max=256 keylen_max={MAX_KEY} vallen_max={MAX_VALUE}"))
            }
            "get_appnum" => (None, format!("appnum rc=0 appnum={program}")),
            "get_my_kvsname" => (None, format!("my_kvsname rc=0 kvsname={name}")),
            "get_universe_size" => (None, format!("universe_size rc=0 size={size}")),
            "put" => match self.put(field("key"), field("value")) {
                Ok(deed) => (Some(deed), "put_result rc=0".into()),
                Err(why) => (None, format!("put_result rc=1 msg={why}")),
            },
            "get" => match field("key").and_then(|key| lock(&self.pairs).get(key).cloned()) {
                Some(value) => (None, format!("get_result rc=0 value={value}")),
                None => (None, "get_result rc=1 msg=no_such_key".into()),
            },
            "barrier_in" => (Some(Deed::Barrier), "barrier_out".into()),
            "finalize" => (Some(Deed::Finalize), "finalize_ack".into()),
            "abort" => {
                return (
                    Some(Deed::Abort(field("exitcode").and_then(|code| code.parse().ok()).unwrap_or(1))),
                    None,
                );
            }
            _ => return (Some(Deed::Unknown(line.chars().take(100).collect())), None),
        };
        (deed, Some(reply))
    }

    /// An error is one word, as the protocol needs.
    fn put(&self, key: Option<&str>, value: Option<&str>) -> Result<Deed, &'static str> {
        let key = key.filter(|key| key.len() <= MAX_KEY).ok_or("key_missing_or_too_long")?;
        let value = value.filter(|value| value.len() <= MAX_VALUE).ok_or("value_missing_or_too_long")?;
        let mut pairs = lock(&self.pairs);
        if pairs.len() >= MAX_PAIRS {
            return Err("too_many_keys");
        }
        pairs.insert(key.into(), value.into());
        Ok(Deed::Put(key.into(), value.into()))
    }
}
