//! The frames from one peer to this rank, and the matching of its messages with receives.

use std::{
    collections::{HashMap, VecDeque, hash_map::Entry},
    io,
    time::Instant,
};

use super::{
    envelope::{CREDIT, EAGER_LIMIT, Envelope, MAX_WAITING, OVERHEAD, Pattern, SEGMENT, WINDOW},
    outgoing::Outgoing,
    request::{CallerRecv, RecvBuffer, Unfinished},
    sites::ReceivedSites,
};
use crate::{
    signature,
    sys::Site,
    transport::{
        LinkError, Progress,
        copy::Cache,
        frame::{Header, Kind},
        links::{BrokenLink, Links},
    },
};

/// A longer message is written past the cache.
const BEYOND_CACHE: u64 = 8 << 20;

/// No tag has both an unexpected message and a posted receive.
#[derive(Default)]
pub(super) struct Incoming {
    /// Messages that no receive has asked for, by serial, and their serials by tag.
    unexpected: HashMap<u64, Unexpected>,
    serials: ByTag<u64>,
    /// Started receives that no message has matched.
    posted: ByTag<(Pattern, Box<dyn RecvBuffer>)>,
    /// Receives that have answered "clear to send", by their message's serial.
    cleared: HashMap<u64, Receive>,
    /// The frame that is half read.
    reading: Option<(Header, Target)>,
    next_serial: u64,
    /// The cost of the eager messages that are here, and of received ones for which no credit has gone.
    held: usize,
    pub owed: usize,
    /// How many announcements and answers have been read.
    pub read: u64,
    /// Whether the peer has switched to the link that we opened.
    pub has_switched: bool,
    pub sites: ReceivedSites,
}

struct Unexpected {
    envelope: Envelope,
    /// `None` if it is only ready to send.
    data: Option<Vec<u8>>,
    arrived: Instant,
}

/// A receive that has matched a message.
struct Receive {
    envelope: Envelope,
    /// Without one, it is the caller's.
    started: Option<Box<dyn RecvBuffer>>,
    filled: usize,
}

/// Where a frame's payload goes.
enum Target {
    Receive(Receive),
    Buffer(Vec<u8>),
}

pub(super) enum ReceiveError {
    Link(BrokenLink),
    /// With the place of the receive, if that is a started one.
    Mismatch(Envelope, Pattern, Site),
    NoMemory(String),
}

/// What matching needs besides the messages of `peer`.
pub(super) struct Context<'a, 'b> {
    pub peer: usize,
    /// Where answers go. A rank gives itself none.
    pub answers: Option<&'a mut Outgoing>,
    /// The caller's receive, if its buffer is here and it listens to this peer.
    pub caller: Option<&'a mut CallerRecv<'b>>,
}

impl Incoming {
    /// Whether a receive needs a frame, apart from a caller's that has not matched.
    #[inline]
    pub fn has_receives(&self) -> bool {
        !self.posted.0.is_empty() || self.is_transferring()
    }

    #[inline]
    pub fn is_transferring(&self) -> bool {
        !self.cleared.is_empty() || matches!(self.reading, Some((_, Target::Receive(_))))
    }

    #[inline]
    pub fn expects_segments(&self) -> bool {
        !self.cleared.is_empty()
    }

    /// How many messages have been announced, and how many of them no receive has matched.
    pub fn counts(&self) -> (u64, usize) {
        (self.next_serial, self.unexpected.len())
    }

    pub fn is_over_eager_limit(&self) -> bool {
        self.held > EAGER_LIMIT
    }

    /// When the oldest unexpected message with `tag` came.
    #[inline(always)]
    pub fn arrival(&self, tag: u32) -> Option<Instant> {
        Some(self.unexpected[self.serials.front(tag)?].arrived)
    }

    /// Apart from a caller's receive that has not matched.
    pub fn unfinished(&self) -> impl Iterator<Item = Unfinished> {
        let reading =
            if let Some((_, Target::Receive(receive))) = &self.reading { Some(receive) } else { None };
        let matched = self
            .cleared
            .values()
            .chain(reading)
            .map(|receive| (receive.envelope.pattern(), receive.started.as_ref(), false));
        let posted =
            self.posted.0.values().flatten().map(|(pattern, started)| (*pattern, Some(started), true));
        matched.chain(posted).map(|(pattern, started, needs_call)| Unfinished {
            signature: pattern.signature(signature::Kind::Recv),
            tag: pattern.tag,
            needs_call,
            site: started.and_then(|started| started.site()),
            awaited: started.map(|started| started.is_awaited()),
        })
    }

    pub fn post(
        &mut self,
        pattern: Pattern,
        buffer: Box<dyn RecvBuffer>,
        context: &mut Context<'_, '_>,
    ) -> Result<(), ReceiveError> {
        self.posted.push(pattern.tag, (pattern, buffer));
        self.match_unexpected(pattern.tag, context)
    }

    /// Takes a message that this rank sends to itself.
    pub fn take_own(
        &mut self,
        envelope: Envelope,
        data: Vec<u8>,
        context: &mut Context<'_, '_>,
    ) -> Result<(), ReceiveError> {
        (self.held, self.next_serial) = (self.held + envelope.cost(), self.next_serial + 1);
        self.arrive(self.next_serial - 1, envelope, Some(data), context)
    }

    /// Gives the oldest unexpected message with `tag` to the oldest receive for it, if there are both.
    #[inline]
    pub fn match_unexpected(&mut self, tag: u32, context: &mut Context<'_, '_>) -> Result<(), ReceiveError> {
        let Some(&serial) = self.serials.front(tag) else { return Ok(()) };
        let Some(receive) = self.take_receive(self.unexpected[&serial].envelope, context)? else {
            return Ok(());
        };
        self.serials.pop(tag);
        match (self.unexpected.remove(&serial).and_then(|message| message.data), &mut context.answers) {
            (Some(data), _) => return self.deliver(receive, &data, context),
            (None, Some(answers)) => answers.answer(Kind::CLEAR_TO_SEND, serial),
            (None, None) => unreachable!("a rank's messages to itself are eager"),
        }
        self.cleared.insert(serial, receive);
        Ok(())
    }

    /// The oldest receive with this message's tag. After a mismatch it stays posted.
    #[inline]
    fn take_receive(
        &mut self,
        envelope: Envelope,
        context: &mut Context<'_, '_>,
    ) -> Result<Option<Receive>, ReceiveError> {
        let check = |pattern: &Pattern, started: Option<&dyn RecvBuffer>| {
            let site = || started?.site();
            if pattern.fits(&envelope) {
                Ok(())
            } else {
                Err(ReceiveError::Mismatch(envelope, *pattern, site()))
            }
        };
        if let Some((pattern, started)) = self.posted.front(envelope.tag) {
            check(pattern, Some(&**started))?;
            return Ok(self.posted.pop(envelope.tag).map(|(_, buffer)| Receive {
                envelope,
                started: Some(buffer),
                filled: 0,
            }));
        }
        let caller = context
            .caller
            .as_mut()
            .filter(|caller| caller.matched.is_none() && caller.pattern.tag == envelope.tag);
        let Some(caller) = caller else { return Ok(None) };
        check(&caller.pattern, None)?;
        (caller.from, caller.matched) = (Some(context.peer), Some(envelope));
        Ok(Some(Receive { envelope, started: None, filled: 0 }))
    }

    /// Reads up to a frame, and returns whether anything moved.
    #[inline(always)]
    pub fn read(
        &mut self,
        links: &mut Links,
        link: usize,
        context: &mut Context<'_, '_>,
    ) -> Result<bool, ReceiveError> {
        if self.reading.is_none() {
            let Some(header) = links.peek(link).map_err(ReceiveError::Link)? else { return Ok(false) };
            if links.is_shm(link) && self.read_for_caller(&header, links, link, context)? {
                return Ok(true);
            }
            self.reading = Some((header, self.target(&header, link, context)?));
        }
        self.read_payload(links, link, context)
    }

    /// The usual case, taken in one go: the frame is a whole eager message, and the one that the caller waits for.
    #[inline(always)]
    fn read_for_caller(
        &mut self,
        header: &Header,
        links: &mut Links,
        link: usize,
        context: &mut Context<'_, '_>,
    ) -> Result<bool, ReceiveError> {
        let Context { caller: Some(caller), answers: Some(outgoing), .. } = context else { return Ok(false) };
        let Pattern { tag, wire_type, len: Some(len) } = caller.pattern else { return Ok(false) };
        let envelope = Envelope { tag, wire_type, len, site: Envelope::site_in(header) };
        let credit = Envelope::credit_in(header);
        let is_first = caller.matched.is_none() && self.posted.0.is_empty();
        if !is_first
            || envelope.cost() > WINDOW - self.held
            || *header != envelope.eager_header(self.next_serial, credit)
        {
            return Ok(false);
        }
        let into = caller.destination.bytes(len).map_err(ReceiveError::NoMemory)?;
        if links.receive(link, header, into, Cache::Keep).map_err(ReceiveError::Link)? != Progress::Done {
            return Ok(false);
        }
        (caller.from, caller.matched, caller.done) = (Some(context.peer), Some(envelope), true);
        (self.next_serial, self.read) = (self.next_serial + 1, self.read + 1);
        outgoing.add_credit(credit);
        self.owe(envelope.cost(), outgoing);
        Ok(true)
    }

    #[inline(never)]
    fn read_payload(
        &mut self,
        links: &mut Links,
        link: usize,
        context: &mut Context<'_, '_>,
    ) -> Result<bool, ReceiveError> {
        let Some((header, target)) = &mut self.reading else { return Ok(false) };
        let (serial, len) = (header.label[0], header.len as usize);
        let is_segment = header.kind == Kind::DATA;
        let is_long = is_segment && Envelope::len_in(header) > BEYOND_CACHE;
        let is_callers = |receive: &Receive| receive.started.is_none();
        let into = match target {
            Target::Receive(receive) if is_callers(receive) && context.caller.is_none() => return Ok(false),
            Target::Receive(receive) => {
                let filled = receive.filled;
                &mut receive.bytes(context)?[filled..][..len]
            }
            Target::Buffer(_)
                if header.kind == Kind::EAGER
                    && context.caller.is_none()
                    && self.cleared.get(&serial).is_some_and(is_callers) =>
            {
                return Ok(false);
            }
            Target::Buffer(buffer) => buffer,
        };
        let progress = links
            .receive(link, header, into, if is_long { Cache::Bypass } else { Cache::Keep })
            .map_err(ReceiveError::Link)?;
        if progress == Progress::Done
            && let Some((header, target)) = self.reading.take()
        {
            self.end_frame(&header, target, context)?;
        }
        if is_segment && progress != Progress::Stuck {
            links.set_mid_message(link, self.is_transferring());
        }
        Ok(progress != Progress::Stuck)
    }

    /// Checks that a frame keeps the limits that bound our memory, and finds a place for its payload.
    #[inline(never)]
    fn target(
        &mut self,
        header: &Header,
        link: usize,
        context: &mut Context<'_, '_>,
    ) -> Result<Target, ReceiveError> {
        let (serial, len) = (header.label[0], header.len as usize);
        let is_new = serial == self.next_serial;
        let broken = |error| Err(ReceiveError::Link(BrokenLink::new(link, error)));
        let malformed = || broken(LinkError::Closed(io::Error::other("the peer sent a malformed message")));
        match (header.kind, Envelope::from_header(header)) {
            (Kind::EAGER, Some(envelope))
                if len == envelope.len
                    && envelope.cost() <= WINDOW - self.held
                    && (is_new || self.awaits_data(serial, envelope)) =>
            {
                (self.held, self.next_serial) =
                    (self.held + envelope.cost(), self.next_serial + u64::from(is_new));
                let receive = if is_new { self.take_receive(envelope, context)? } else { None };
                Ok(receive.map_or_else(|| Target::Buffer(vec![0; len]), Target::Receive))
            }
            (Kind::READY_TO_SEND, Some(_))
                if is_new && len == 0 && self.unexpected.len() <= MAX_WAITING + WINDOW / OVERHEAD =>
            {
                self.next_serial += 1;
                Ok(Target::Buffer(Vec::new()))
            }
            (Kind::DATA, _) => match self.cleared.entry(serial) {
                Entry::Occupied(receive)
                    if len <= SEGMENT.min(receive.get().envelope.len - receive.get().filled) =>
                {
                    Ok(Target::Receive(receive.remove()))
                }
                _ => malformed(),
            },
            (Kind::CLEAR_TO_SEND | Kind::CREDIT | Kind::SWITCH_LINK, _) if len == 0 => {
                Ok(Target::Buffer(Vec::new()))
            }
            (Kind::SITE, _) if self.sites.has_room_for(len) => Ok(Target::Buffer(vec![0; len])),
            (Kind::GOODBYE, _) => broken(LinkError::Unexpected(*header)),
            _ => malformed(),
        }
    }

    /// Whether this message is ready to send. Credit that reaches its sender can still make it eager.
    fn awaits_data(&self, serial: u64, envelope: Envelope) -> bool {
        self.unexpected
            .get(&serial)
            .is_some_and(|message| message.envelope == envelope && message.data.is_none())
            || self
                .cleared
                .get(&serial)
                .is_some_and(|receive| receive.envelope == envelope && receive.filled == 0)
    }

    #[inline]
    fn end_frame(
        &mut self,
        header: &Header,
        target: Target,
        context: &mut Context<'_, '_>,
    ) -> Result<(), ReceiveError> {
        let value = header.label[0];
        if let (Kind::EAGER, Some(outgoing)) = (header.kind, &mut context.answers) {
            outgoing.add_credit(Envelope::credit_in(header));
        }
        match (header.kind, target, &mut context.answers) {
            (Kind::EAGER, Target::Receive(receive), _) => {
                self.read += 1;
                self.finish_eager(receive, context);
            }
            (_, Target::Receive(mut receive), _) => {
                receive.filled += header.len as usize;
                if receive.filled == receive.envelope.len {
                    receive.finish(context);
                } else {
                    self.cleared.insert(value, receive);
                }
            }
            (Kind::CLEAR_TO_SEND | Kind::CREDIT, _, Some(outgoing)) => {
                self.read += 1;
                if header.kind == Kind::CREDIT {
                    outgoing.add_credit(value as usize)
                } else {
                    outgoing.clear_to_send(value)
                }
            }
            (Kind::SITE, Target::Buffer(text), _) => self.sites.add(text),
            (Kind::SWITCH_LINK, ..) => self.has_switched = true,
            (kind, Target::Buffer(data), _) => {
                let envelope = Envelope::from_header(header).expect("`target` has checked it");
                self.arrive(value, envelope, (kind == Kind::EAGER).then_some(data), context)?;
            }
        }
        Ok(())
    }

    /// Takes a message that found no receive when its frame began, or the data of one that was ready to send.
    fn arrive(
        &mut self,
        serial: u64,
        envelope: Envelope,
        data: Option<Vec<u8>>,
        context: &mut Context<'_, '_>,
    ) -> Result<(), ReceiveError> {
        if let Some(receive) = self.cleared.remove(&serial) {
            return self.deliver(receive, &data.unwrap_or_default(), context);
        }
        if let Some(message) = self.unexpected.get_mut(&serial) {
            message.data = data;
            return Ok(());
        }
        self.read += 1;
        self.unexpected.insert(serial, Unexpected { envelope, data, arrived: Instant::now() });
        self.serials.push(envelope.tag, serial);
        self.match_unexpected(envelope.tag, context)
    }

    fn deliver(
        &mut self,
        mut receive: Receive,
        data: &[u8],
        context: &mut Context<'_, '_>,
    ) -> Result<(), ReceiveError> {
        receive.bytes(context)?.copy_from_slice(data);
        self.finish_eager(receive, context);
        Ok(())
    }

    #[inline]
    fn finish_eager(&mut self, receive: Receive, context: &mut Context<'_, '_>) {
        self.held -= receive.envelope.cost();
        if let Some(answers) = &mut context.answers {
            self.owe(receive.envelope.cost(), answers);
        }
        receive.finish(context);
    }

    #[inline]
    fn owe(&mut self, cost: usize, answers: &mut Outgoing) {
        self.owed += cost;
        if self.owed >= CREDIT {
            answers.answer(Kind::CREDIT, std::mem::take(&mut self.owed) as u64);
        }
    }
}

impl Receive {
    #[inline]
    fn bytes<'a>(&'a mut self, context: &'a mut Context<'_, '_>) -> Result<&'a mut [u8], ReceiveError> {
        match (&mut self.started, &mut context.caller) {
            (Some(started), _) => Ok(&mut started.bytes()[..self.envelope.len]),
            (None, Some(caller)) => {
                caller.destination.bytes(self.envelope.len).map_err(ReceiveError::NoMemory)
            }
            (None, None) => unreachable!("the caller's frames wait for the caller"),
        }
    }

    #[inline]
    fn finish(self, context: &mut Context<'_, '_>) {
        match (self.started, &mut context.caller) {
            (Some(mut started), _) => started.succeed(),
            (None, Some(caller)) => caller.done = true,
            (None, None) => unreachable!("the caller's frames wait for the caller"),
        }
    }
}

/// A queue for each tag that has any entries.
struct ByTag<T>(HashMap<u32, VecDeque<T>>);

impl<T> Default for ByTag<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T> ByTag<T> {
    fn push(&mut self, tag: u32, entry: T) {
        self.0.entry(tag).or_default().push_back(entry);
    }

    #[inline]
    fn front(&self, tag: u32) -> Option<&T> {
        if self.0.is_empty() { None } else { self.0.get(&tag)?.front() }
    }

    fn pop(&mut self, tag: u32) -> Option<T> {
        let Entry::Occupied(mut queue) = self.0.entry(tag) else { return None };
        let oldest = queue.get_mut().pop_front();
        if queue.get().is_empty() {
            queue.remove();
        }
        oldest
    }
}
