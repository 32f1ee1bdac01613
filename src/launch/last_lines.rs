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
        kept.extend(&chunk[chunk.len().saturating_sub(BYTES)..]);
        kept.drain(..kept.len().saturating_sub(BYTES));
    }

    /// Safe to print. Of a line that was redrawn, only its last state.
    pub fn of(&self, rank: usize) -> Vec<String> {
        let text = String::from_utf8_lossy(self.0.get(&rank).map_or(&[], Vec::as_slice));
        let lines = text.lines().filter_map(|line| line.trim_end().rsplit('\r').next());
        let mut lines = Vec::from_iter(lines.filter(|line| !line.is_empty()).map(plain));
        lines.split_off(lines.len().saturating_sub(LINES))
    }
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
}
