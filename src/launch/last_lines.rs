//! The end of each rank's standard error, to show again beside its failure.

use std::collections::HashMap;

use crate::text::escape;

const BYTES: usize = 2048;
const LINES: usize = 10;

#[derive(Default)]
pub(super) struct LastLines(HashMap<usize, Vec<u8>>);

impl LastLines {
    pub fn push(&mut self, rank: usize, chunk: &[u8]) {
        let kept = self.0.entry(rank).or_default();
        kept.extend(chunk);
        remove_frames(kept);
        kept.drain(..kept.len().saturating_sub(BYTES));
    }

    pub fn forget(&mut self, rank: usize) {
        self.0.remove(&rank);
    }

    /// Safe to print. Of a line that was redrawn, only its last state.
    pub fn of(&self, rank: usize) -> Vec<String> {
        let text = String::from_utf8_lossy(self.0.get(&rank).map_or(&[], Vec::as_slice));
        let lines = text.lines().filter_map(|line| line.trim_end().rsplit('\r').next());
        let mut lines = Vec::from_iter(lines.filter(|line| !line.is_empty()).map(plain));
        lines.retain(|line| !line.eq_ignore_ascii_case("stack backtrace:"));
        lines.split_off(lines.len().saturating_sub(LINES))
    }
}

/// Removes the whole, indented lines of Rust's last backtrace, which would crowd out the message before it.
fn remove_frames(text: &mut Vec<u8>) {
    // A panic's heading starts with `s`, and that of anyhow's errors with `S`.
    const HEADING: &[u8] = b"tack backtrace:\n";
    let Some(at) = text.windows(HEADING.len()).rposition(|window| window[0] == b't' && window == HEADING)
    else {
        return;
    };
    let start = at + HEADING.len();
    let lines = text[start..].split_inclusive(|&byte| byte == b'\n');
    let len: usize =
        lines.take_while(|line| line.starts_with(b" ") && line.ends_with(b"\n")).map(<[u8]>::len).sum();
    text.drain(start..start + len);
}

/// Without the sequences that colour it.
fn plain(line: &str) -> String {
    let mut pieces = line.split("\x1b[");
    let mut text = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        text += piece.split_once(|c: char| c.is_ascii_alphabetic()).map_or("", |(_, rest)| rest);
    }
    escape(&text.replace('\t', "    "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_end_is_kept_and_it_is_plain_text() {
        let mut last = LastLines::default();
        for line in 0..1000 {
            last.push(3, format!("{line}\n").as_bytes());
        }
        last.push(3, b"\n1%\r99%\r\n\x1b[1;31merr");
        last.push(3, b"or\x1b[0m\x07");
        assert_eq!(
            last.of(3),
            ["992", "993", "994", "995", "996", "997", "998", "999", "99%", "error\\u{7}"]
        );
        assert!(last.of(0).is_empty());
    }

    #[test]
    fn a_backtrace_does_not_crowd_out_its_message() {
        let frames = String::from_iter(
            (0..100).map(|at| format!("{at:4}: train::step\n             at src/main.rs:7\n")),
        );
        for heading in ["stack backtrace:", "\nStack backtrace:"] {
            let text = format!("no shard 7\n{heading}\n{frames}saving\n  done\n");
            for size in [1, 7, 4096, text.len()] {
                let mut last = LastLines::default();
                for chunk in text.as_bytes().chunks(size) {
                    last.push(0, chunk);
                }
                assert_eq!(last.of(0), ["no shard 7", "saving", "  done"], "{size}");
            }
        }
    }
}
