//! Host lists and hostfiles, in the dialects of Open MPI, Hydra and DeepSpeed.

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    io::Read,
    net::Ipv6Addr,
    path::Path,
};

use crate::{Error, Result, config::MAX_RANKS, text::escape};

const MAX_FILE: usize = 16 << 20;

/// A host as it is listed.
#[derive(Default)]
pub(super) struct Slots {
    pub user: Option<String>,
    pub name: String,
    /// That of its ssh server.
    pub port: Option<u16>,
    /// How many ranks it may take.
    pub count: usize,
    /// Its `max_slots`.
    pub most: Option<usize>,
}

/// Reads `a:4,b:4`. A host with no count has `bare` slots.
pub(super) fn from_list(list: &str, bare: usize, warnings: &mut Vec<String>) -> Result<Vec<Slots>> {
    collect(list.split([',', '\n']), bare, |_| "the host list".into(), warnings)
}

pub(super) fn from_file(path: &Path, bare: usize, warnings: &mut Vec<String>) -> Result<Vec<Slots>> {
    let file = escape(&path.to_string_lossy());
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE as u64 + 1).read_to_end(&mut bytes))
        .map_err(|cause| Error::io(&format!("read the hostfile {file}"), cause))?;
    if bytes.len() > MAX_FILE {
        return Err(Error::config(format!("{file}: a hostfile may have at most {} MiB", MAX_FILE >> 20)));
    }
    let text = without_comments(&decode(&bytes).replace("\r\n", "\n").replace('\r', "\n"))
        .ok_or_else(|| Error::config(format!("{file}: a comment that starts with /* has no end")))?;
    // Files joined by `cat` have a byte-order mark at the start of any line.
    let lines = text.split('\n').map(|line| line.trim_start_matches('\u{feff}'));
    let place = |line: Option<usize>| line.map_or(file.clone(), |line| format!("{file}, line {line}"));
    collect(lines, bare, place, warnings)
}

/// Removes what follows `#` or `//` on a line, and `/* … */`. Lines keep their numbers.
fn without_comments(mut text: &str) -> Option<String> {
    let mut kept = String::new();
    while let Some(at) = text.find(['#', '/']) {
        kept += &text[..at];
        text = &text[at..];
        if let Some(inside) = text.strip_prefix("/*") {
            let (comment, rest) = inside.split_once("*/")?;
            kept.push(' ');
            kept.extend(comment.matches('\n'));
            text = rest;
        } else if text.starts_with('#') || text.starts_with("//") {
            text = &text[text.find('\n').unwrap_or(text.len())..];
        } else {
            kept.push('/');
            text = &text[1..];
        }
    }
    Some(kept + text)
}

/// Only comments may be other than ASCII, so a lossy reading loses nothing.
fn decode(bytes: &[u8]) -> String {
    let unit = match bytes {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return String::from_utf8_lossy(bytes).into_owned(),
    };
    String::from_utf16_lossy(&Vec::from_iter(bytes.as_chunks().0.iter().copied().map(unit)))
}

/// Adds up repeated hosts, and leaves out those that are listed as `^host`. `place` names an entry by its number,
/// from 1, or else the whole list.
fn collect<'a>(
    entries: impl Iterator<Item = &'a str>,
    bare: usize,
    place: impl Fn(Option<usize>) -> String,
    warnings: &mut Vec<String>,
) -> Result<Vec<Slots>> {
    let mut hosts: Vec<Slots> = Vec::new();
    let (mut seen, mut excluded, mut warned) = (HashMap::new(), HashSet::new(), HashSet::new());
    for (entry, number) in entries.map(str::trim).zip(1..).filter(|(entry, _)| !entry.is_empty()) {
        let refuse = |problem| Error::config(format!("{}: {problem}", place(Some(number))));
        let mut doubts = Vec::new();
        let host = parse(entry.strip_prefix('^').unwrap_or(entry), bare, &mut doubts).map_err(refuse)?;
        if entry.starts_with('^') {
            excluded.insert(host.name.to_ascii_lowercase());
            continue;
        }
        for doubt in doubts {
            if warned.insert(doubt.clone()) {
                warnings.push(format!("{}: {doubt}", place(Some(number))));
            }
        }
        let at = *seen.entry(host.name.to_ascii_lowercase()).or_insert(hosts.len());
        match hosts.get_mut(at) {
            Some(earlier) => earlier.add(host).map_err(refuse)?,
            None => hosts.push(host),
        }
    }
    hosts.retain(|host| !excluded.contains(&host.name.to_ascii_lowercase()));
    if hosts.is_empty() {
        return Err(Error::config(format!("{}: it names no host", place(None))));
    }
    Ok(hosts)
}

impl Slots {
    /// Takes in another entry for the same host.
    fn add(&mut self, other: Self) -> Result<(), String> {
        if self.user.is_some() && other.user.is_some() && self.user != other.user {
            return Err(format!("{} is named with two different users", other.name));
        }
        if self.port.is_some() && other.port.is_some() && self.port != other.port {
            return Err(format!("{} is named with two different ports", other.name));
        }
        self.count += other.count;
        self.most = self.most.zip(other.most).map(|(ours, theirs)| ours + theirs);
        self.user = self.user.take().or(other.user);
        self.port = self.port.or(other.port);
        Ok(())
    }
}

/// Reads `[user@]host[:N] [key=value]...`, with the keys of Open MPI and of Hydra.
fn parse(entry: &str, bare: usize, doubts: &mut Vec<String>) -> Result<Slots, String> {
    let entry = Vec::from_iter(entry.split('=').map(str::trim)).join("=");
    let mut words = entry.split_whitespace();
    let first = words.next().unwrap_or_default();
    let (mut user, place) = first.rsplit_once('@').map_or((None, first), |(user, place)| (Some(user), place));
    let (name, count) = split_count(place)?;
    let (mut slots, mut most, mut port) = (count.map(parse_count).transpose()?, None, None);
    let likely_port = slots.filter(|count| matches!(count, 22 | 222 | 1000..));
    let port_hint =
        likely_port.map_or(String::new(), |count| format!("; for an ssh port, write port={count}"));
    if let Some(count) = likely_port {
        doubts.push(format!("`:{count}` after a host means {count} slots, as slots={count} does{port_hint}"));
    }
    for word in words {
        let (key, value) = word.split_once('=').unwrap_or_default();
        let repeated = match key.to_ascii_lowercase().replace('-', "_").as_str() {
            "slots" | "cpu" | "count" => slots.replace(parse_count(value)?).is_some(),
            "max_slots" | "slots_max" | "max_cpu" | "cpu_max" | "max_count" | "count_max" => {
                most.replace(parse_count(value)?).is_some()
            }
            "user" | "username" | "user_name" => user.replace(value).is_some(),
            "port" => port.replace(parse_port(value)?).is_some(),
            "binding" => {
                doubts.push("binding= is ignored; see --bind-to".into());
                false
            }
            _ => return Err(format!("`{}` is not slots=N, max_slots=N, user=NAME or port=N", escape(word))),
        };
        if repeated {
            return Err(format!("`{}` sets what was set already for {name}{port_hint}", escape(word)));
        }
    }
    if let Some(user) = user.filter(|user| !is_name(&user.replace('@', "."))) {
        return Err(format!("`{}` is not a user name", escape(user)));
    }
    let count = slots.or(most).unwrap_or(bare);
    match most {
        Some(most) if count > most => Err(format!("{name} has {count} slots, but max_slots is {most}")),
        _ => Ok(Slots { user: user.map(Into::into), name: name.into(), port, count, most }),
    }
}

fn split_count(place: &str) -> Result<(&str, Option<&str>), String> {
    let is_v6 = |name: &str| name.parse::<Ipv6Addr>().is_ok();
    if place.trim_start_matches('[').split_once('%').is_some_and(|(address, _)| is_v6(address)) {
        let advice = "give the host a name in ssh's configuration, or use --nnodes";
        return Err(format!("`{}`: an address with a zone is not supported here; {advice}", escape(place)));
    }
    let parts = match place.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        Some((name, "")) if is_v6(name) => Some((name, None)),
        Some((name, rest)) if is_v6(name) => rest.strip_prefix(':').map(|count| (name, Some(count))),
        Some(_) => None,
        None if is_v6(place) => Some((place, None)),
        None => Some(place.split_once(':').map_or((place, None), |(name, count)| (name, Some(count))))
            .filter(|(name, _)| is_name(name)),
    };
    parts.ok_or_else(|| {
        let rule = "it has letters, digits, `.`, `_` and `-`, and does not start with `-`";
        format!("`{}` is not a host name: {rule}", escape(place))
    })
}

/// Whether ssh and a shell would both take `name` for plain text.
fn is_name(name: &str) -> bool {
    let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    plain && !name.is_empty() && !name.starts_with('-')
}

fn parse_count(text: &str) -> Result<usize, String> {
    let count = text.parse().ok().filter(|count| (1..=MAX_RANKS).contains(count));
    count.ok_or_else(|| format!("`{}` is not a number of slots from 1 to {MAX_RANKS}", escape(text)))
}

fn parse_port(text: &str) -> Result<u16, String> {
    let port = text.parse().ok().filter(|&port| port > 0);
    port.ok_or_else(|| format!("`{}` is not a port from 1 to 65535", escape(text)))
}
