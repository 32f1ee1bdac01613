//! Carries the coordinator's *contact* from rank 0 to the other ranks, through the launcher or a store.
//!
//! A contact reads `secret@host:port,host:port`. A secret that the user has given stays out of it: in its place are
//! a `-` and a random number, so that no two contacts are the same.

use std::{
    collections::VecDeque,
    fs,
    io::{self, Read, Write},
    net::{SocketAddr, TcpListener},
    os::{
        fd::RawFd,
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
    sync::{Mutex, OnceLock},
    time::Duration,
};

use tokio::time::{Instant, sleep, timeout_at};

use super::{caller_store::CallerStore, pmi, torch_store::TorchStore};
use crate::{
    Config, Error, ErrorKind, Result,
    config::Secret,
    job::{WARN_AFTER, fault::describe_late},
    net::{retry::Backoff, socket},
    signature::digest,
    sys::{self, lock},
    text::escape,
};

/// The most bytes of a contact, which keeps it within one line of PMI.
const MAX_CONTACT: usize = 900;

/// Digests of the latest contacts that this process has joined, each with its rank. It will not join them again.
static USED: Mutex<VecDeque<u64>> = Mutex::new(VecDeque::new());
const MAX_USED: usize = 4096;

#[derive(Debug, PartialEq)]
pub(super) enum Channel {
    /// The socket of a PMI-1 server.
    Pmi(RawFd),
    Store(TorchStore),
    Caller(CallerStore),
    /// A file in a directory that the launcher removes.
    File(PathBuf),
    /// The contact has come, and no other will.
    Delivered(String),
}

#[derive(Debug, PartialEq)]
pub(crate) struct Bootstrap {
    channel: Channel,
    pub(super) one_host: bool,
    /// Whether other worlds of this process may have the user's secret too.
    shares_secret: bool,
    /// The contact that was last published or looked up.
    latest: String,
    /// The number of this rank's program, once a PMI server has told it.
    pub program: OnceLock<usize>,
    /// At rank 0, the job's restarts, if the launcher's store has counted them.
    pub restarts: Option<u32>,
}

/// Where the coordinator may be found, and the job's secret.
pub(crate) type Contact = (Vec<(String, u16)>, Secret);

impl Bootstrap {
    pub(super) fn new(channel: Channel, one_host: bool) -> Self {
        let shares_secret = matches!(channel, Channel::Caller(_));
        Self {
            channel,
            one_host,
            shares_secret,
            latest: String::new(),
            program: OnceLock::new(),
            restarts: None,
        }
    }

    /// Rank 0's part: opens a port for the coordinator, and publishes its contact.
    pub async fn publish(&mut self, config: &Config, deadline: Instant) -> Result<TcpListener> {
        let ip = match &config.interface {
            _ if self.one_host => socket::loopback(),
            Some(interface) => socket::address_on(interface)?,
            None => socket::ANYWHERE,
        };
        let listener = socket::listen(ip, config.ports.clone())?;
        let bound = listener.local_addr().map_err(|cause| Error::io("host the coordinator", cause))?;
        let mut text = format!("{}{}", if config.secret.is_some() { "-" } else { "" }, sys::random_hex()?);
        for (at, ip) in socket::candidates(bound.ip())?.into_iter().enumerate() {
            let address = format!("{}{}", if at == 0 { '@' } else { ',' }, SocketAddr::new(ip, bound.port()));
            if text.len() + address.len() <= MAX_CONTACT {
                text += &address;
            }
        }
        self.exchange(Some(&text), config, deadline).await?;
        if let Channel::Store(store) = &self.channel {
            self.restarts = store.count_restarts().await;
        }
        self.channel = Channel::Delivered(text);
        Ok(listener)
    }

    /// Waits for a contact that this process has not used yet.
    pub async fn look_up(&mut self, config: &Config, deadline: Instant) -> Result<Contact> {
        let mut backoff = Backoff::new(Duration::MAX, Duration::from_millis(100));
        loop {
            self.latest = self.exchange(None, config, deadline).await?;
            if self.latest.is_empty() || !lock(&USED).contains(&self.latest_digest(config)) {
                break;
            }
            if Instant::now() >= deadline {
                return Err(late("rank 0", vec![0], config));
            }
            backoff.wait().await;
        }
        if let Channel::Pmi(_) = self.channel {
            self.channel = Channel::Delivered(self.latest.clone());
        }
        let (mut addresses, mut secret) = read(&self.latest, config)?;
        // The port of a stale contact may be another world's by now.
        if self.shares_secret && config.secret.is_some() {
            secret = secret.of_rank(digest(self.latest.bytes().map(u64::from)).into());
        }
        // The store is on rank 0's host, and its address may be one that no interface there has.
        if let (Channel::Store(store), Some(&(_, port))) = (&self.channel, addresses.first())
            && !self.one_host
            && config.interface.is_none()
            && socket::spelled_loopback(&store.host).is_none()
        {
            addresses.push((store.host.clone(), port));
        }
        Ok((addresses, secret))
    }

    /// Whether the contact may be one from before a restart, or from an earlier program of the same job, as a store
    /// or a file may hold. Anything may have its port by now, so a rank that is turned away must ask again.
    pub fn may_be_stale(&self) -> bool {
        matches!(self.channel, Channel::Store(_) | Channel::Caller(_) | Channel::File(_))
    }

    /// Notes that this process has reached the coordinator of the latest contact.
    pub fn mark_used(&self, config: &Config) {
        let mut used = lock(&USED);
        used.truncate(MAX_USED);
        used.push_front(self.latest_digest(config));
    }

    fn latest_digest(&self, config: &Config) -> u64 {
        digest(self.latest.bytes().map(u64::from).chain(config.rank.map(|rank| rank as u64)))
    }

    /// Stores `ours` if there is one, and returns what is there.
    async fn exchange(&self, ours: Option<&str>, config: &Config, deadline: Instant) -> Result<String> {
        let (attempt, who, ranks) = match &self.channel {
            Channel::Pmi(fd) => (format!("ask the launcher at PMI_FD={fd}"), "some rank", vec![]),
            Channel::Store(store) => {
                (format!("use torchrun's store at {}:{}", store.host, store.port), "rank 0", vec![0])
            }
            Channel::Caller(_) => ("use the key-value store".into(), "rank 0", vec![0]),
            Channel::File(path) => (format!("use {}", path.display()), "rank 0", vec![0]),
            Channel::Delivered(text) => return Ok(text.clone()),
        };
        let exchange = async {
            match &self.channel {
                Channel::Pmi(fd) => {
                    pmi::exchange(sys::inherited_socket(*fd)?, ours, &self.program, MAX_CONTACT).await
                }
                Channel::Store(store) => store.exchange(ours, MAX_CONTACT).await,
                Channel::Caller(store) => store.exchange(ours).await,
                Channel::File(path) => through_file(path, ours).await,
                Channel::Delivered(text) => Ok(text.clone()),
            }
        };
        let warn = async {
            sleep(WARN_AFTER).await;
            tracing::warn!(target: "rankwise", "{who} has not arrived at init");
            std::future::pending().await
        };
        match timeout_at(deadline, async {
            tokio::select! { text = exchange => text, never = warn => never }
        })
        .await
        {
            Ok(text) => text.map_err(|cause| Error::io(&escape(&attempt), cause)),
            Err(_) => Err(late(who, ranks, config)),
        }
    }
}

fn late(who: &str, ranks: Vec<usize>, config: &Config) -> Error {
    Error::blaming(ErrorKind::Timeout, ranks, describe_late(who, 1, "not arrived at init", config.timeout))
}

fn read(text: &str, config: &Config) -> Result<Contact> {
    let garbled =
        || Error::config("the launcher or the store passed on something other than the address of rank 0");
    let (secret, addresses) = text.split_once('@').ok_or_else(garbled)?;
    let addresses = addresses.split(',').map(|address| {
        let address: SocketAddr = address.parse().map_err(|_| garbled())?;
        Ok((address.ip().to_string(), address.port()))
    });
    let secret = match (&config.secret, secret.starts_with('-')) {
        (Some(given), true) => given.clone(),
        (Some(_), false) => {
            return Err(Error::config("this rank has a RANKWISE_SECRET, but rank 0 has none"));
        }
        (None, true) => return Err(Error::config("rank 0 has a RANKWISE_SECRET, but this rank has none")),
        (None, false) => Secret::new(secret.into()),
    };
    Ok((addresses.collect::<Result<_>>()?, secret))
}

async fn through_file(path: &Path, ours: Option<&str>) -> io::Result<String> {
    if let Some(text) = ours {
        let draft = path.with_extension(sys::random_hex().map_err(io::Error::other)?);
        fs::File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&draft)?
            .write_all(text.as_bytes())?;
        fs::rename(draft, path)?;
    }
    let file = loop {
        match fs::File::open(path) {
            Err(cause)
                if cause.kind() == io::ErrorKind::NotFound && path.parent().is_some_and(Path::exists) =>
            {
                sleep(Duration::from_millis(10)).await
            }
            opened => break opened?,
        }
    };
    if file.metadata()?.uid() != rustix::process::geteuid().as_raw() {
        return Err(io::Error::other("it belongs to another user"));
    }
    io::read_to_string(file.take(MAX_CONTACT as u64))
}
