//! Formatting for error messages.

use std::{fmt::Display, time::Duration};

/// Foreign text is cut after this many characters.
pub(crate) const MAX_TEXT: usize = 2000;

/// Makes text from a rank, a peer or a user safe to print: one line, of bounded length, that
/// cannot send control sequences to a terminal.
pub(crate) fn escape(text: &str) -> String {
    let mut safe = String::new();
    for (at, c) in text.chars().enumerate() {
        if at == MAX_TEXT {
            safe.push('…');
            break;
        }
        let reorders = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || reorders { safe.extend(c.escape_default()) } else { safe.push(c) }
    }
    safe
}

/// A list shows this many items.
pub(crate) const MAX_LISTED: usize = 8;

/// "a", "a and b", "a, b and c"; a long list ends in "and 40 more".
pub(crate) fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    let mut items = items.into_iter();
    let mut words = Vec::new();
    for item in items.by_ref().take(MAX_LISTED) {
        words.push(item.to_string());
    }
    // Counting would compute each of the items.
    let (least, most) = items.size_hint();
    finish_list(words, if most == Some(least) { least } else { items.count() })
}

fn finish_list(mut words: Vec<String>, more: usize) -> String {
    if more > 0 {
        words.push(format!("{more} more"));
    }
    match words.split_last() {
        Some((last, rest)) if !rest.is_empty() => format!("{} and {last}", rest.join(", ")),
        _ => words.concat(),
    }
}

/// "0.3 s", "60 s".
pub(crate) fn seconds(time: Duration) -> String {
    format!("{} s", (time.as_secs_f64() * 10.0).round() / 10.0)
}

/// "SIGKILL", or "signal 42".
pub(crate) fn signal_name(signal: i32) -> String {
    macro_rules! named {
        ($($name:ident)*) => {
            match signal {
                $(libc::$name => stringify!($name).into(),)*
                _ => format!("signal {signal}"),
            }
        };
    }
    named!(SIGHUP SIGINT SIGQUIT SIGILL SIGTRAP SIGABRT SIGBUS SIGFPE SIGKILL SIGUSR1 SIGSEGV SIGUSR2 SIGPIPE
        SIGALRM SIGTERM SIGXCPU SIGXFSZ SIGSYS)
}

pub(crate) fn on_or_off(is_on: bool) -> &'static str {
    if is_on { "on" } else { "off" }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn foreign_text_becomes_one_harmless_line() {
        assert_eq!(escape("naïve\n\x1b[2J\u{202e}"), "naïve\\n\\u{1b}[2J\\u{202e}");
        assert_eq!(escape(&"x".repeat(1 << 20)).chars().count(), MAX_TEXT + 1);
    }

    #[test]
    fn lists_read_as_prose() {
        assert_eq!(list([2]), "2");
        assert_eq!(list([2, 5, 7]), "2, 5 and 7");
        assert_eq!(list(0..20), "0, 1, 2, 3, 4, 5, 6, 7 and 12 more");
    }
}
