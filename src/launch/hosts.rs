//! Host lists and hostfiles, in the dialects of Open MPI, Hydra and DeepSpeed.

use std::{collections::HashMap, fs::File, io::Read, net::Ipv6Addr, path::Path};

use crate::{Error, Result, config::MAX_RANKS, text::escape};

const MAX_FILE: usize = 16 << 20;

/// A host, and how many ranks it may take.
pub(super) struct Slots {
    pub user: Option<String>,
    pub name: String,
    pub count: usize,
}

/// Reads `a:4,b:4`. A host with no count has `bare` slots.
pub(super) fn from_list(list: &str, bare: usize) -> Result<Vec<Slots>> {
    collect(list.split([',', '\n']), bare)
        .map_err(|(_, problem)| Error::config(format!("the host list: {problem}")))
}

pub(super) fn from_file(path: &Path, bare: usize) -> Result<Vec<Slots>> {
    let file = escape(&path.to_string_lossy());
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE as u64 + 1).read_to_end(&mut bytes))
        .map_err(|cause| Error::io(&format!("read the hostfile {file}"), cause))?;
    if bytes.len() > MAX_FILE {
        return Err(Error::config(format!("{file}: a hostfile may have at most {} MiB", MAX_FILE >> 20)));
    }
    let text = decode(&bytes).replace("\r\n", "\n");
    // Files joined by `cat` have a byte-order mark at the start of any line.
    let lines = text.split(['\n', '\r']).map(|line| line.trim_start_matches('\u{feff}'));
    collect(lines.map(|line| line.split_once('#').map_or(line, |(entry, _)| entry)), bare).map_err(|fault| {
        Error::config(match fault {
            (Some(line), problem) => format!("{file}, line {line}: {problem}"),
            (None, problem) => format!("{file}: {problem}"),
        })
    })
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

/// Adds up repeated hosts. An error has the number of its entry, from 1.
fn collect<'a>(
    entries: impl Iterator<Item = &'a str>,
    bare: usize,
) -> Result<Vec<Slots>, (Option<usize>, String)> {
    let mut hosts: Vec<Slots> = Vec::new();
    let mut seen = HashMap::new();
    for (entry, number) in entries.zip(1..).filter(|(entry, _)| !entry.trim().is_empty()) {
        let host = parse(entry, bare).map_err(|problem| (Some(number), problem))?;
        let at = *seen.entry(host.name.to_ascii_lowercase()).or_insert(hosts.len());
        let Some(earlier) = hosts.get_mut(at) else {
            hosts.push(host);
            continue;
        };
        if earlier.user.is_some() && host.user.is_some() && earlier.user != host.user {
            return Err((Some(number), format!("{} is named with two different users", host.name)));
        }
        earlier.count += host.count;
        earlier.user = earlier.user.take().or(host.user);
    }
    if hosts.is_empty() { Err((None, "it names no host".into())) } else { Ok(hosts) }
}

/// Reads `[user@]host[:N] [slots=N] [max_slots=N] [user=U]`.
fn parse(entry: &str, bare: usize) -> Result<Slots, String> {
    let entry = Vec::from_iter(entry.split('=').map(str::trim)).join("=");
    let mut words = entry.split_whitespace();
    let first = words.next().unwrap_or_default();
    let (mut user, place) = first.rsplit_once('@').map_or((None, first), |(user, place)| (Some(user), place));
    let (name, count) = split_count(place)?;
    let (mut slots, mut most) = (count.map(parse_count).transpose()?, None);
    for word in words {
        let (key, value) = word.split_once('=').unwrap_or_default();
        let repeated = match key.to_ascii_lowercase().as_str() {
            "slots" => slots.replace(parse_count(value)?).is_some(),
            "max_slots" | "max-slots" => most.replace(parse_count(value)?).is_some(),
            "user" => user.replace(value).is_some(),
            _ => return Err(format!("`{}` is not slots=N, max_slots=N or user=NAME", escape(word))),
        };
        if repeated {
            return Err(format!("`{}` sets what was set already for {name}", escape(word)));
        }
    }
    if let Some(user) = user.filter(|user| !is_name(&user.replace('@', "."))) {
        return Err(format!("`{}` is not a user name", escape(user)));
    }
    let count = slots.or(most).unwrap_or(bare);
    match most {
        Some(most) if count > most => Err(format!("{name} has {count} slots, but max_slots is {most}")),
        _ => Ok(Slots { user: user.map(Into::into), name: name.into(), count }),
    }
}

fn split_count(place: &str) -> Result<(&str, Option<&str>), String> {
    let is_v6 = |name: &str| name.parse::<Ipv6Addr>().is_ok();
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
