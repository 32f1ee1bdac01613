//! Merging many streams into one, a whole line at a time. No I/O and no clock.
//!
//! An unfinished line (a prompt, a progress bar, the start of a huge line) is shown after a moment,
//! and its source then owns the output: its bytes pass straight through while the others wait. If it
//! keeps them waiting too long, its line is ended for it. So memory stays bounded, no line holds
//! text of two sources, and a rank that waits for a blocked one cannot hang the job.

use std::{
    collections::{HashMap, VecDeque},
    io::Write,
    mem::take,
    time::Duration,
};

use super::protocol::{CHUNK, Source};

/// How long an unfinished line is held back, and how long a progress bar may keep others waiting.
const HOLD_BACK: Duration = Duration::from_millis(100);

/// Who wrote some output. `None` is the launcher itself.
pub(super) type Origin = Option<Source>;

#[derive(Default)]
struct Backlog {
    bytes: Vec<u8>,
    /// When the first of `bytes` came.
    since: Duration,
    unacknowledged: usize,
    ended: bool,
}

impl Backlog {
    /// Whether it is worth ending another's line for.
    fn is_urgent(&self) -> bool {
        self.ended || self.bytes.len() >= CHUNK || self.bytes.iter().any(|byte| matches!(byte, b'\n' | b'\r'))
    }
}

/// The unfinished line at the end of the output.
struct OpenLine {
    owner: Origin,
    /// The line has a carriage return, so it will be drawn again.
    redrawn: bool,
    /// When another began to wait.
    blocking_since: Option<Duration>,
}

#[derive(Default)]
pub(super) struct Merger {
    tag: bool,
    /// How long an unfinished line may keep others waiting.
    max_wait: Duration,
    backlogs: HashMap<Origin, Backlog>,
    /// Those with a backlog, oldest first.
    queue: VecDeque<Origin>,
    /// Those that have ended, and whose backlog is still kept.
    ended: Vec<Origin>,
    open_line: Option<OpenLine>,
    /// The last byte merged, unless it ended a line.
    last: Option<u8>,
    /// The merged bytes, for the caller to take.
    pub merged: Vec<u8>,
    /// An entry for each chunk whose source may now send another, for the caller to take.
    pub used: Vec<Source>,
}

impl Merger {
    pub fn new(tag: bool, max_wait: Duration) -> Self {
        Self { tag, max_wait, ..Self::default() }
    }

    /// Takes a chunk. An empty one ends its stream.
    pub fn push(&mut self, origin: Origin, chunk: &[u8], now: Duration) {
        let backlog = self.backlogs.entry(origin).or_default();
        backlog.ended = chunk.is_empty();
        if backlog.ended {
            return self.ended.push(origin);
        }
        if backlog.bytes.is_empty() {
            backlog.since = now;
            self.queue.push_back(origin);
        }
        backlog.bytes.extend(chunk);
        backlog.unacknowledged += 1;
        if backlog.bytes.len() < CHUNK {
            self.acknowledge(origin);
        }
    }

    /// Ends every stream.
    pub fn end(&mut self) {
        for backlog in self.backlogs.values_mut() {
            backlog.ended = true;
        }
    }

    /// Merges what can be, and says when more could be even if nothing arrives.
    pub fn merge(&mut self, now: Duration) -> Option<Duration> {
        let due = self.merge_lines(now);
        let owner = self.open_line.as_ref().map(|line| line.owner);
        self.ended.retain(|origin| match self.backlogs.get(origin) {
            Some(backlog) if backlog.ended && backlog.bytes.is_empty() && owner != Some(*origin) => {
                self.backlogs.remove(origin);
                false
            }
            backlog => backlog.is_some_and(|backlog| backlog.ended),
        });
        due
    }

    fn merge_lines(&mut self, now: Duration) -> Option<Duration> {
        loop {
            if let Some(owner) = self.open_line.as_ref().map(|line| line.owner) {
                self.continue_line(owner, now);
            }
            let next = match &mut self.open_line {
                Some(line) => {
                    let next = *self.queue.iter().find(|origin| self.backlogs[origin].is_urgent())?;
                    let max_wait = if line.redrawn { HOLD_BACK } else { self.max_wait };
                    let deadline = *line.blocking_since.get_or_insert(now) + max_wait;
                    if now < deadline && !self.backlogs[&line.owner].ended {
                        return Some(deadline);
                    }
                    let (redrawn, ended) = (line.redrawn, self.backlogs[&line.owner].ended);
                    // One bar is drawn over another, as without a launcher, rather than scrolling.
                    let waiting = &self.backlogs[&next].bytes;
                    let overdraw = redrawn && !ended && waiting.contains(&b'\r') && !waiting.contains(&b'\n');
                    self.merged.push(if overdraw { b'\r' } else { b'\n' });
                    (self.open_line, self.last) = (None, None);
                    next
                }
                None => {
                    for origin in self.queue.clone() {
                        let bytes = &self.backlogs[&origin].bytes;
                        if let Some(end) = bytes.iter().rposition(|&byte| byte == b'\n') {
                            self.emit(origin, end + 1, now);
                        }
                    }
                    let due = |backlog: &Backlog| {
                        if backlog.ended || backlog.bytes.len() >= CHUNK {
                            now
                        } else {
                            backlog.since + HOLD_BACK
                        }
                    };
                    let waiting = self.queue.iter().map(|origin| (due(&self.backlogs[origin]), *origin));
                    match waiting.min_by_key(|(due, _)| *due)? {
                        (due, _) if now < due => return Some(due),
                        (_, next) => next,
                    }
                }
            };
            self.open_line = Some(OpenLine { owner: next, redrawn: false, blocking_since: None });
        }
    }

    /// Lets the owner of the open line go on to the end of its line.
    fn continue_line(&mut self, owner: Origin, now: Duration) {
        let bytes = &self.backlogs[&owner].bytes;
        let end = bytes.iter().position(|&byte| byte == b'\n');
        let len = end.map_or(bytes.len(), |end| end + 1);
        match &mut self.open_line {
            Some(line) if end.is_none() => line.redrawn |= bytes.contains(&b'\r'),
            line => *line = None,
        }
        if len > 0 {
            self.emit(owner, len, now);
        }
    }

    fn emit(&mut self, origin: Origin, len: usize, now: Duration) {
        let backlog = self.backlogs.entry(origin).or_default();
        let rest = backlog.bytes.split_off(len);
        let bytes = std::mem::replace(&mut backlog.bytes, rest);
        backlog.since = now;
        if backlog.bytes.is_empty() {
            self.queue.retain(|other| *other != origin);
        }
        if backlog.bytes.len() < CHUNK {
            self.acknowledge(origin);
        }
        let Some(source) = origin.filter(|_| self.tag) else { return self.merged.extend(bytes) };
        for piece in bytes.split_inclusive(|byte| matches!(byte, b'\n' | b'\r')) {
            let bare_line = piece == b"\n" && self.last.is_none();
            if bare_line || (matches!(self.last, None | Some(b'\r')) && !matches!(piece, b"\n" | b"\r")) {
                let _ = write!(self.merged, "[{}] ", source.rank);
            }
            self.merged.extend(piece);
            self.last = piece.last().copied().filter(|&byte| byte != b'\n');
        }
    }

    fn acknowledge(&mut self, origin: Origin) {
        let count = self.backlogs.get_mut(&origin).map_or(0, |backlog| take(&mut backlog.unacknowledged));
        self.used.extend(origin.into_iter().cycle().take(count));
    }
}

#[cfg(test)]
mod tests {
    use super::{super::protocol::Stream, *};

    /// Plays (millisecond, rank, text) through a tagging merger with a longest wait of a second.
    fn play(script: &[(u64, usize, &str)], end: u64) -> String {
        let mut merger = Merger::new(true, Duration::from_secs(1));
        for millisecond in 0..=end {
            let now = Duration::from_millis(millisecond);
            for (_, rank, text) in script.iter().filter(|(at, ..)| *at == millisecond) {
                merger.push(Some(Source { rank: *rank, stream: Stream::Out }), text.as_bytes(), now);
            }
            merger.merge(now);
        }
        String::from_utf8(merger.merged).unwrap()
    }

    #[test]
    fn others_wait_for_a_line_that_has_begun_to_show() {
        let script = [(0, 0, "one "), (300, 1, "other\n"), (900, 0, "line\n")];
        assert_eq!(play(&script, 800), "[0] one ");
        assert_eq!(play(&script, 900), "[0] one line\n[1] other\n");
    }

    #[test]
    fn a_line_that_never_ends_gives_way() {
        let script = [(0, 0, "wait"), (300, 1, "other\n"), (800, 0, "."), (2000, 0, "done\n")];
        assert_eq!(play(&script, 2000), "[0] wait.\n[1] other\n[0] done\n");
    }

    #[test]
    fn bars_are_tagged_at_each_redraw_and_share_one_line() {
        let script =
            [(0, 0, "\r1%"), (150, 0, "\r2%"), (200, 1, "\r7%"), (500, 2, "dos\r"), (501, 2, "\n\n")];
        assert_eq!(play(&script, 700), "\r[0] 1%\r[0] 2%\r\r[1] 7%\n[2] dos\r\n[2] \n");
    }
}
