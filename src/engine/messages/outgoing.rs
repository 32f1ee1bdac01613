//! The frames from this rank to one peer: its messages, and the answers to the peer's.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use super::{
    envelope::{Envelope, SEGMENT, SHARED_SEGMENT, WINDOW},
    request::{SendBuffer, Unfinished},
    sites::SentSites,
};
use crate::{
    signature,
    transport::{
        Progress,
        frame::{Header, Kind},
        links::{BrokenLink, Links, Payload},
    },
};

pub(super) struct Outgoing {
    credit: usize,
    next_serial: u64,
    /// Messages that are ready to send and not yet cleared, by serial.
    waiting: BTreeMap<u64, Message>,
    /// Eager messages, and frames with no payload. They overtake `cleared`, between its frames.
    frames: VecDeque<Frame>,
    /// Messages that are clear to send, with their serials, and how much of the first has gone.
    cleared: VecDeque<(u64, Message)>,
    written: usize,
    /// The first of `frames` is half written, or a frame of `cleared` is.
    mid_frame: bool,
    mid_segment: bool,
    /// Whether the caller's own message is among all these.
    pub has_callers: bool,
    /// How many announcements and answers have been queued.
    sent: Arc<AtomicU64>,
    pub sites: SentSites,
}

pub(super) struct Message {
    pub envelope: Envelope,
    /// Without one, the data is the caller's.
    pub started: Option<Box<dyn SendBuffer>>,
}

enum Frame {
    Bare(Header),
    Site(Vec<u8>),
    Eager(Header, Message),
}

impl Outgoing {
    pub fn new(sent: Arc<AtomicU64>) -> Self {
        let (waiting, frames, cleared) = Default::default();
        Self {
            credit: WINDOW,
            next_serial: 0,
            waiting,
            frames,
            cleared,
            written: 0,
            mid_frame: false,
            mid_segment: false,
            has_callers: false,
            sent,
            sites: SentSites::default(),
        }
    }

    /// How many messages have been posted.
    pub fn messages(&self) -> u64 {
        self.next_serial
    }

    pub fn sent(&self) -> u64 {
        self.sent.load(Relaxed)
    }

    #[inline(always)]
    fn count_sent(&self) {
        self.sent.store(self.sent.load(Relaxed) + 1, Relaxed);
    }

    /// Whether a message could be eager once the credit for what has been received is here.
    #[inline]
    pub fn lacks_credit_for(&self, envelope: &Envelope) -> bool {
        envelope.cost() > self.credit && envelope.cost() <= WINDOW
    }

    /// Writes the caller's `data` straight into a link in shared memory, if it is eager, first in line and fits.
    /// Returns whether it has.
    #[inline(always)]
    pub fn try_send(
        &mut self,
        links: &mut Links,
        link: usize,
        envelope: Envelope,
        data: &[u8],
        owed: &mut usize,
    ) -> bool {
        let header = envelope.eager_header(self.next_serial, *owed);
        let is_next = envelope.cost() <= self.credit && self.frames.is_empty() && links.is_shm(link);
        let sent =
            is_next && matches!(links.send(link, &header, data, &mut Payload::default()), Ok(Progress::Done));
        if sent {
            self.next_serial += 1;
            self.count_sent();
            (self.credit, *owed) = (self.credit - envelope.cost(), 0);
        }
        sent
    }

    /// If the message is eager, it takes the credit that we have `owed`.
    #[inline]
    pub fn post(&mut self, message: Message, owed: &mut usize) {
        let serial = self.next_serial;
        self.next_serial = serial + 1;
        self.count_sent();
        self.has_callers |= message.started.is_none();
        if message.envelope.cost() <= self.credit {
            self.send_eagerly(serial, message, std::mem::take(owed));
        } else {
            self.frames.push_back(Frame::Bare(message.envelope.header(Kind::READY_TO_SEND, serial, 0)));
            self.waiting.insert(serial, message);
        }
    }

    #[inline]
    fn send_eagerly(&mut self, serial: u64, message: Message, owed: usize) {
        self.credit -= message.envelope.cost();
        self.frames.push_back(Frame::Eager(message.envelope.eager_header(serial, owed), message));
    }

    /// A message that has gone eagerly meanwhile needs nothing more.
    pub fn clear_to_send(&mut self, serial: u64) {
        self.cleared.extend(self.waiting.remove_entry(&serial));
    }

    /// Messages that wait only because this credit was on its way go eagerly after all: the oldest ones, and the
    /// newest, which may be the caller's.
    #[inline]
    pub fn add_credit(&mut self, amount: usize) {
        self.credit = self.credit.saturating_add(amount).min(WINDOW);
        if !self.waiting.is_empty() {
            self.send_affordable();
        }
    }

    fn send_affordable(&mut self) {
        while let Some(oldest) =
            self.waiting.first_entry().filter(|entry| entry.get().envelope.cost() <= self.credit)
        {
            let (serial, message) = oldest.remove_entry();
            self.send_eagerly(serial, message, 0);
        }
        if let Some(newest) =
            self.waiting.last_entry().filter(|entry| entry.get().envelope.cost() <= self.credit)
        {
            let (serial, message) = newest.remove_entry();
            self.send_eagerly(serial, message, 0);
        }
    }

    pub fn announce_site(&mut self, text: Vec<u8>) {
        self.frames.push_back(Frame::Site(text));
    }

    pub fn answer(&mut self, kind: Kind, value: u64) {
        self.count_sent();
        self.frames.push_back(Frame::Bare(Header { len: 0, kind, label: [value, 0, 0] }));
    }

    #[inline]
    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    #[inline]
    pub fn has_frames(&self) -> bool {
        !self.frames.is_empty() || !self.cleared.is_empty()
    }

    #[inline]
    pub fn has_only_segments(&self) -> bool {
        self.frames.is_empty()
    }

    pub fn has_messages(&self) -> bool {
        self.unfinished().next().is_some()
    }

    pub fn unfinished(&self) -> impl Iterator<Item = Unfinished> {
        let eager = self
            .frames
            .iter()
            .filter_map(|frame| if let Frame::Eager(_, message) = frame { Some(message) } else { None });
        let moving = self.cleared.iter().map(|(_, message)| message).chain(eager);
        let all = self
            .waiting
            .values()
            .map(|message| (message, true))
            .chain(moving.map(|message| (message, false)));
        all.map(|(Message { envelope, started }, needs_call)| Unfinished {
            signature: envelope.pattern().signature(signature::Kind::Send),
            tag: envelope.tag,
            needs_call,
            site: started.as_ref().and_then(|started| started.site()),
            awaited: started.as_ref().map(|started| started.is_awaited()),
        })
    }

    /// Forgets the answers, which is all that there is to write.
    pub fn drop_answers(&mut self) {
        self.frames.clear();
        self.mid_frame = false;
    }

    /// Writes up to a frame, and returns whether anything moved. The caller's message waits until `callers` has its data.
    #[inline]
    pub fn write(
        &mut self,
        links: &mut Links,
        link: usize,
        callers: Option<&[u8]>,
    ) -> Result<bool, BrokenLink> {
        let is_free = !self.mid_segment && (callers.is_some() || self.pass_callers());
        let Some(frame) = self.frames.front_mut().filter(|_| is_free) else {
            return self.write_segment(links, link, callers);
        };
        let (header, bytes) = match frame {
            Frame::Bare(header) => (*header, &[][..]),
            Frame::Site(text) => {
                (Header { len: text.len() as u32, kind: Kind::SITE, label: [0; 3] }, &text[..])
            }
            Frame::Eager(header, message) => {
                let Some(bytes) = message.bytes(callers) else { return Ok(false) };
                (*header, bytes)
            }
        };
        let mut payload = Payload { one_way: header.kind != Kind::EAGER, ..Payload::default() };
        let progress = links.send(link, &header, bytes, &mut payload)?;
        self.mid_frame = progress == Progress::Moved || progress == Progress::Stuck && self.mid_frame;
        if progress == Progress::Done
            && let Some(Frame::Eager(_, message)) = self.frames.pop_front()
        {
            self.finish(message);
        }
        Ok(progress != Progress::Stuck)
    }

    /// Lets other frames overtake the caller's eager message, whose data is not here. It is the newest, so
    /// messages keep their order. Returns whether the first of `frames` has the next turn.
    #[inline]
    fn pass_callers(&mut self) -> bool {
        if self.mid_frame
            || !matches!(self.frames.front(), Some(Frame::Eager(_, Message { started: None, .. })))
        {
            return true;
        }
        self.frames.rotate_left(1);
        self.frames.len() > 1
    }

    fn write_segment(
        &mut self,
        links: &mut Links,
        link: usize,
        callers: Option<&[u8]>,
    ) -> Result<bool, BrokenLink> {
        let Some((serial, message)) = self.cleared.front_mut() else { return Ok(false) };
        let envelope = message.envelope;
        let Some(bytes) = message.bytes(callers) else { return Ok(false) };
        let most = if links.is_tcp(link) { SEGMENT } else { SHARED_SEGMENT };
        let segment = &bytes[self.written..envelope.len.min(self.written + most)];
        let header = envelope.header(Kind::DATA, *serial, segment.len());
        let progress = links.send(link, &header, segment, &mut Payload::default())?;
        self.mid_segment = progress != Progress::Done;
        if progress == Progress::Done {
            self.written += segment.len();
            if self.written == envelope.len
                && let Some((_, message)) = self.cleared.pop_front()
            {
                self.written = 0;
                self.finish(message);
            }
        }
        Ok(progress != Progress::Stuck)
    }

    #[inline]
    fn finish(&mut self, message: Message) {
        match message.started {
            Some(mut started) => started.succeed(),
            None => self.has_callers = false,
        }
    }
}

impl Message {
    #[inline]
    pub fn bytes<'a>(&'a mut self, callers: Option<&'a [u8]>) -> Option<&'a [u8]> {
        match &mut self.started {
            Some(started) => Some(&started.bytes()[..self.envelope.len]),
            None => callers,
        }
    }
}
