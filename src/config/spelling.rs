//! Finds variables that were meant for us, and that we do not read.

use std::ffi::OsString;

use crate::{ordered::sort, text::escape};

const PREFIX: &str = "RANKWISE_";

/// Every variable that we read or set, without its prefix.
const NAMES: &[&str] = &[
    "ADDR",
    "ATTEMPT",
    "CACHE",
    "CONNECTIONS",
    "DEAD_AFTER",
    "ENCRYPT",
    "GUARDS",
    "HOST",
    "INTERFACE",
    "JOB",
    "LOCAL_RANK",
    "LOCAL_SIZE",
    "PARENT",
    "PORT_RANGE",
    "PROGRAM",
    "RANK",
    "SECRET",
    "SIZE",
    "TIMEOUT",
    "TRANSPORT",
    "WINDOW",
];

/// The most letters by which a slip of the hand changes a name.
const SLIP: usize = 2;

pub(super) fn is_known(name: &str) -> bool {
    name.strip_prefix(PREFIX).is_some_and(|rest| NAMES.contains(&rest))
}

/// A warning for each of `names` that looks like one of ours and is not.
pub(crate) fn misspelt(names: impl Iterator<Item = OsString>) -> Vec<String> {
    let mut warnings = Vec::from_iter(names.filter_map(|name| warning(&name.to_string_lossy())));
    sort(&mut warnings);
    warnings.dedup();
    warnings
}

fn warning(name: &str) -> Option<String> {
    let upper = name.to_ascii_uppercase();
    let (prefix, rest) = upper.split_once('_')?;
    if is_known(name) || strsim::osa_distance(prefix, "RANKWISE") > 1 {
        return None;
    }
    let nearest = NAMES.iter().map(|known| (strsim::osa_distance(rest, known), known)).min();
    let slipped = nearest.filter(|(distance, known)| *distance <= SLIP.min(known.len() / 3));
    // As in WORLD_SIZE, TIMEOUT_SECONDS or PORT.
    let related =
        || NAMES.iter().find(|known| rest.contains(**known) || rest.len() > 3 && known.starts_with(rest));
    let advice = match slipped.map(|(_, known)| known).or_else(related) {
        Some(known) => format!("; did you mean {PREFIX}{known}?"),
        None if name.starts_with(PREFIX) => String::new(),
        None => return None,
    };
    Some(format!("{} is not a setting, and is ignored{advice}", escape(name)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_misspelt_name_is_given_the_likely_one() {
        for (typed, meant) in [
            ("RANKWISE_TIMOUT", "TIMEOUT"),
            ("RANKWISE_TIMEOUT_SECONDS", "TIMEOUT"),
            ("rankwise_timeout", "TIMEOUT"),
            ("RANKWIZE_SECRET", "SECRET"),
            ("RANKWISE_DEADAFTER", "DEAD_AFTER"),
            ("RANKWISE_WORLD_SIZE", "SIZE"),
            ("RANKWISE_RNAK", "RANK"),
            ("RANKWISE_PORT", "PORT_RANGE"),
        ] {
            let said = warning(typed).unwrap();
            assert!(said.starts_with(typed) && said.ends_with(&format!(" RANKWISE_{meant}?")), "{said}");
        }
        assert_eq!(warning("RANKWISE_\x1b").unwrap(), "RANKWISE_\\u{1b} is not a setting, and is ignored");
        for name in ["RANKWISE_TIMEOUT", "RANKWISE", "RANK", "WORLD_SIZE", "RANKWIDE_COLOUR", ""] {
            assert_eq!(warning(name), None);
        }
    }
}
