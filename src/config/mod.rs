//! Settings, and the variables that they come from.

mod spelling;

use std::{env, fmt, ops::RangeInclusive, str::FromStr, time::Duration};

pub(crate) use spelling::misspelt;

use crate::{Error, Result, text::escape};

/// The most ranks that one job may have.
pub(crate) const MAX_RANKS: usize = 65_536;

/// The most TCP connections that one link may have.
pub(crate) const MAX_CONNECTIONS: usize = 16;

/// The most bytes that a collective may be told to keep in flight.
const MAX_WINDOW: usize = 256 << 20;

/// How ranks reach each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory within a host, TCP between hosts.
    #[default]
    Auto,
    /// TCP everywhere.
    Tcp,
    /// Shared memory everywhere: fail rather than fall back.
    Shm,
}

impl FromStr for Transport {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "tcp" => Ok(Self::Tcp),
            "shm" => Ok(Self::Shm),
            _ => Err(Error::config(format!("`{}` is not auto, tcp or shm", escape(name)))),
        }
    }
}

/// The settings for [`World::init_with`](crate::World::init_with), which reports a value that is out of range.
///
/// ```
/// use std::time::Duration;
/// use rankwise::{Config, Transport, blocking::World};
///
/// let config = Config::new().transport(Transport::Tcp).timeout(Duration::from_secs(60));
/// World::init_with(config)?.close()?;
/// # Ok::<(), rankwise::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    pub(crate) rank: Option<usize>,
    pub(crate) size: Option<usize>,
    pub(crate) addr: Option<String>,
    pub(crate) secret: Option<Secret>,
    /// Whether links over TCP and services are encrypted.
    pub(crate) encrypt: bool,
    pub(crate) transport: Transport,
    pub(crate) timeout: Duration,
    pub(crate) dead_after: Option<Duration>,
    /// The job's id, if one of our launchers hosts the coordinator.
    pub(crate) job: Option<String>,
    /// The id of the job that spawned this one.
    pub(crate) parent: Option<String>,
    pub(crate) program: Option<usize>,
    /// The socket at which this host's agent caches the job's store.
    pub(crate) cache: Option<String>,
    pub(crate) host: Option<String>,
    pub(crate) ports: Option<RangeInclusive<u16>>,
    /// The network between hosts: an interface's name, or a subnet.
    pub(crate) interface: Option<String>,
    /// The job's restarts as this rank knows them, under a launcher whose hosts may count differently.
    pub(crate) attempt: Option<u32>,
    /// The TCP connections of each link, and the bytes in flight across hosts, if the user has chosen them.
    pub(crate) connections: Option<usize>,
    pub(crate) window: Option<usize>,
    /// The size of sockets' send buffers. Only tests set it; otherwise the kernel chooses.
    pub(crate) send_buffer: Option<usize>,
    pub(crate) call_sites: bool,
    /// Whether another launcher's variables may fill in the rank, the size and the address.
    pub(crate) detect_launcher: bool,
    /// By variable, the values that cannot be used and that no setter has overridden since.
    unreadable: Vec<(&'static str, Error)>,
}

impl Config {
    /// The settings that the `RANKWISE_*` variables give. `init_with` reports any that is malformed, and
    /// takes what is left open from the launcher that started this process.
    pub fn new() -> Self {
        let mut config = Self { detect_launcher: true, ..Self::isolated() };
        let whole = "a whole number";
        let time = "a number of seconds, or a time such as 90s or 2h";
        config.rank = config.read("RANKWISE_RANK", whole, |text| text.parse().ok());
        config.size = config.read("RANKWISE_SIZE", whole, |text| text.parse().ok());
        config.addr = config.read("RANKWISE_ADDR", "host:port", |text| Some(text.into()));
        config.secret = config.read("RANKWISE_SECRET", "text", |text| Some(Secret::new(text.into())));
        config.encrypt = config.read("RANKWISE_ENCRYPT", "1 or 0", parse_switch).unwrap_or(false);
        config.job = config.read("RANKWISE_JOB", "text", |text| Some(text.into()));
        config.parent = config.read("RANKWISE_PARENT", "text", |text| Some(text.into()));
        config.program = config.read("RANKWISE_PROGRAM", whole, |text| text.parse().ok());
        config.cache = config.read("RANKWISE_CACHE", "text", |text| Some(text.into()));
        config.host = config.read("RANKWISE_HOST", "a host name", |text| Some(text.into()));
        config.ports = config.read("RANKWISE_PORT_RANGE", "a range such as 5000-5100", parse_ports);
        config.interface = config.read("RANKWISE_INTERFACE", "text", |text| Some(text.into()));
        let within = |limits: RangeInclusive<usize>| {
            move |text: &str| text.parse().ok().filter(|number| limits.contains(number))
        };
        config.connections =
            config.read("RANKWISE_CONNECTIONS", "a number from 1 to 16", within(1..=MAX_CONNECTIONS));
        config.window =
            config.read("RANKWISE_WINDOW", "a number of bytes, up to 268435456", within(0..=MAX_WINDOW));
        if let Some(transport) =
            config.read("RANKWISE_TRANSPORT", "auto, tcp or shm", |text| text.parse().ok())
        {
            config.transport = transport;
        }
        let positive = |text: &str| parse_duration(text).filter(|time| !time.is_zero());
        let positive_time = "a positive number of seconds, or a time such as 90s or 2h";
        if let Some(timeout) = config.read("RANKWISE_TIMEOUT", positive_time, positive) {
            config.timeout = timeout;
        }
        match config.read("RANKWISE_DEAD_AFTER", time, parse_duration) {
            Some(limit) => config.dead_after(limit),
            None => config,
        }
    }

    /// The defaults, whatever the environment says.
    pub(crate) fn isolated() -> Self {
        Self {
            rank: None,
            size: None,
            addr: None,
            secret: None,
            encrypt: false,
            transport: Transport::Auto,
            timeout: Duration::from_secs(1800),
            dead_after: Some(Duration::from_secs(30)),
            job: None,
            parent: None,
            program: None,
            cache: None,
            host: None,
            ports: None,
            interface: None,
            attempt: None,
            connections: None,
            window: None,
            send_buffer: None,
            call_sites: true,
            detect_launcher: false,
            unreadable: Vec::new(),
        }
    }

    /// [`new`](Self::new), failing at once on a malformed variable.
    pub(crate) fn from_env() -> Result<Self> {
        Self::new().checked()
    }

    pub(crate) fn checked(self) -> Result<Self> {
        match self.unreadable.first() {
            Some((_, error)) => Err(error.clone()),
            None => Ok(self),
        }
    }

    /// This process's rank (`RANKWISE_RANK`).
    pub fn rank(self, rank: usize) -> Self {
        Self { rank: Some(rank), ..self.overriding("RANKWISE_RANK") }
    }

    /// The number of ranks in the job (`RANKWISE_SIZE`).
    pub fn size(self, size: usize) -> Self {
        Self { size: Some(size), ..self.overriding("RANKWISE_SIZE") }
    }

    /// The coordinator's address, as `host:port` (`RANKWISE_ADDR`). Rank 0 listens on that port, unless it is
    /// the address that our launcher gave.
    pub fn addr(mut self, addr: impl Into<String>) -> Self {
        let addr = Some(addr.into());
        if addr != self.addr {
            self.job = None;
        }
        Self { addr, ..self.overriding("RANKWISE_ADDR") }
    }

    /// What every member of the job must know (`RANKWISE_SECRET`). A job needs one to listen beyond loopback.
    pub fn secret(self, secret: impl Into<String>) -> Self {
        let secret = non_empty(secret.into()).map(Secret::new);
        Self { secret, ..self.overriding("RANKWISE_SECRET") }
    }

    /// Whether data that travels over TCP is encrypted too, as control messages always are (`RANKWISE_ENCRYPT`, off).
    /// All ranks must agree.
    pub fn encrypt(self, encrypt: bool) -> Self {
        Self { encrypt, ..self.overriding("RANKWISE_ENCRYPT") }
    }

    /// How to reach other ranks (`RANKWISE_TRANSPORT`).
    pub fn transport(self, transport: Transport) -> Self {
        Self { transport, ..self.overriding("RANKWISE_TRANSPORT") }
    }

    /// How long a call may wait without progress for a rank that is alive (`RANKWISE_TIMEOUT`, 1800 s).
    /// [`World::set_timeout`](crate::World::set_timeout) changes it later.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self.overriding("RANKWISE_TIMEOUT") }
    }

    /// How long a rank may send no heartbeat before it counts as lost (`RANKWISE_DEAD_AFTER`, 30 s).
    /// Zero means never, for debuggers.
    pub fn dead_after(self, limit: Duration) -> Self {
        Self { dead_after: (!limit.is_zero()).then_some(limit), ..self.overriding("RANKWISE_DEAD_AFTER") }
    }

    /// The ports that a rank may listen on (`RANKWISE_PORT_RANGE`, any).
    pub fn port_range(self, ports: RangeInclusive<u16>) -> Self {
        let (first, last) = (*ports.start(), *ports.end());
        let problem = (!is_port_range(&ports))
            .then(|| format!("port_range is {first}..={last}, but it must hold a port, and not port 0"));
        Self { ports: Some(ports), ..self.checking("RANKWISE_PORT_RANGE", problem) }
    }

    /// The network between hosts: an interface such as `ib0`, or a subnet such as `10.1.0.0/16`
    /// (`RANKWISE_INTERFACE`). An empty name means any that works, which is the default.
    pub fn interface(self, name_or_subnet: impl Into<String>) -> Self {
        Self { interface: non_empty(name_or_subnet.into()), ..self.overriding("RANKWISE_INTERFACE") }
    }

    /// The TCP connections of each link that this rank opens, from 1 to 16 (`RANKWISE_CONNECTIONS`, measured).
    pub fn connections(self, count: usize) -> Self {
        let problem = (!(1..=MAX_CONNECTIONS).contains(&count))
            .then(|| format!("connections is {count}, but it must be from 1 to {MAX_CONNECTIONS}"));
        Self { connections: Some(count), ..self.checking("RANKWISE_CONNECTIONS", problem) }
    }

    /// The bytes that a collective keeps in flight between hosts, up to 256 MiB (`RANKWISE_WINDOW`, measured).
    /// If ranks differ, the largest counts.
    pub fn window(self, bytes: usize) -> Self {
        let problem =
            (bytes > MAX_WINDOW).then(|| format!("window is {bytes}, but it must be at most {MAX_WINDOW}"));
        Self { window: Some(bytes), ..self.checking("RANKWISE_WINDOW", problem) }
    }

    /// Whether errors and `rankwise status` give the file and line of this rank's calls. They do by default. A
    /// binding for another language turns it off, since its users did not write those lines.
    pub fn call_sites(self, call_sites: bool) -> Self {
        Self { call_sites, ..self }
    }

    /// The name of this rank's host (`RANKWISE_HOST`). Ranks with different names share no memory. An empty
    /// name means the system's, which is the default.
    pub fn host(self, name: impl Into<String>) -> Self {
        Self { host: non_empty(name.into()), ..self.overriding("RANKWISE_HOST") }
    }

    /// Which of the job's programs this rank runs (`RANKWISE_PROGRAM`, 0).
    pub fn program(self, number: usize) -> Self {
        Self { program: Some(number), ..self.overriding("RANKWISE_PROGRAM") }
    }

    /// These settings, for the ranks of the job with this id and secret, whatever job the environment describes.
    pub(crate) fn in_job(mut self, id: String, secret: &Secret) -> Self {
        (self.job, self.parent, self.cache, self.detect_launcher) = (Some(id), None, None, false);
        self.secret(secret.expose())
    }

    /// A setter has given `name` a value. `init_with` reports its `problem`, as it does a variable's.
    fn checking(self, name: &'static str, problem: Option<String>) -> Self {
        let mut config = self.overriding(name);
        config.unreadable.extend(problem.map(|problem| (name, Error::config(format!("Config::{problem}")))));
        config
    }

    fn overriding(mut self, name: &str) -> Self {
        self.unreadable.retain(|(variable, _)| *variable != name);
        self
    }

    /// An empty variable counts as unset.
    fn read<T>(
        &mut self,
        name: &'static str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Option<T> {
        let text = self.text_of(name)?;
        let parsed = parse(&text);
        if parsed.is_none() {
            self.reject(name, &format!("is `{}`, but it must be {expected}", escape(&text)));
        }
        parsed
    }

    #[inline(never)]
    fn text_of(&mut self, name: &'static str) -> Option<String> {
        debug_assert!(spelling::is_known(name), "{name} is missing from the list of variables");
        let value = env::var_os(name)?;
        let Some(text) = value.to_str().map(str::trim) else {
            self.reject(name, "is not valid UTF-8");
            return None;
        };
        (!text.is_empty()).then(|| text.into())
    }

    #[cold]
    fn reject(&mut self, name: &'static str, problem: &str) {
        self.unreadable.push((name, Error::config(format!("{name} {problem}"))));
    }
}

impl Default for Config {
    fn default() -> Self {
        Self::new()
    }
}

/// Reads a number of seconds, or a time with units, such as `500ms`, `1.5h` or `1h30m`. For the binary only.
#[doc(hidden)]
pub fn parse_duration(text: &str) -> Option<Duration> {
    match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        // Nobody who types `5M` here means five months.
        Err(_) => humantime::parse_duration(&text.to_ascii_lowercase()).ok(),
    }
}

fn parse_switch(text: &str) -> Option<bool> {
    match &*text.to_ascii_lowercase() {
        "1" | "true" | "yes" | "on" => Some(true),
        "0" | "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

/// Reads `5000-5100`.
pub(crate) fn parse_ports(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(first.trim().parse().ok()?..=last.trim().parse().ok()?).filter(is_port_range)
}

fn is_port_range(ports: &RangeInclusive<u16>) -> bool {
    !ports.is_empty() && *ports.start() > 0
}

fn non_empty(text: String) -> Option<String> {
    (!text.is_empty()).then_some(text)
}

/// Authenticates the members of a job to each other. `Debug` hides it.
#[derive(Clone, Default)]
pub(crate) struct Secret(String);

impl Secret {
    pub fn new(text: String) -> Self {
        Self(text)
    }

    pub fn random() -> Result<Self> {
        crate::sys::random_hex().map(Self)
    }

    /// The secret of the listener of the rank with this `nonce`. An address that the rank offers may lead, from
    /// another host, to another rank of the job, which must not pass for it.
    pub fn of_rank(&self, nonce: u128) -> Self {
        Self(format!("{}/{nonce:x}", self.0))
    }

    /// What to tell a user whose secret is short enough to guess.
    pub fn warning(&self) -> Option<&'static str> {
        (self.0.chars().count() < 16).then_some(
            "RANKWISE_SECRET is short enough to guess from one recorded connection; \
             use at least 16 random characters, as from `openssl rand -hex 16`",
        )
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(…)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_seconds_unless_they_have_units() {
        let times =
            [("0", 0), ("0.5", 500), ("250ms", 250), ("2s", 2000), ("5M", 300_000), ("1.5h", 5_400_000)];
        for (text, milliseconds) in times.into_iter().chain([("1h 30min", 5_400_000), ("1d", 86_400_000)]) {
            assert_eq!(parse_duration(text), Some(Duration::from_millis(milliseconds)), "{text}");
        }
        for text in ["", "-1", "-1s", "nan", "h", "2x", "1h30", "1:30", "99999999999999999999d"] {
            assert_eq!(parse_duration(text), None, "{text}");
        }
    }
}
