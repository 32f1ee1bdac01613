//! The messages from one peer to this rank.

use std::{collections::BTreeMap, io};

use super::{ALLOWANCE, CREDIT, Envelope, MAX_OFFERS, SEGMENT, WINDOW, outbound::Outbound};
use crate::transport::{
    Break, Step,
    copy::Cache,
    frame::{Header, Kind},
    links::{Broken, Links},
};

/// A `recv` in progress.
pub(crate) struct Receiving<'a> {
    pub from: usize,
    pub envelope: Envelope,
    buffer: &'a mut [u8],
    /// The serial of the offer that it has accepted, and how much of the data has come.
    accepted: Option<(u64, usize)>,
    pub(super) done: bool,
}

impl<'a> Receiving<'a> {
    pub fn new(from: usize, envelope: Envelope, buffer: &'a mut [u8]) -> Self {
        Self { from, envelope, buffer, accepted: None, done: false }
    }

    /// Whether it waits for a message that has not been announced.
    pub(super) fn is_unmatched(&self) -> bool {
        !self.done && self.accepted.is_none()
    }
}

#[derive(Default)]
pub(super) struct Inbound {
    /// Messages that no `recv` has finished with, by serial: letters with their data, offers without.
    stash: BTreeMap<u64, (Envelope, Option<Vec<u8>>)>,
    announced: u64,
    /// The cost of the letters in the stash.
    held: usize,
    /// The cost of received letters that has not been credited.
    owed: usize,
    /// The frame being read, and the data if it is a letter.
    reading: Option<(Header, Vec<u8>)>,
    /// How many announcements and answers have come.
    pub heard: u64,
}

/// An answer that is due to the sender.
pub(super) type Answer = (Kind, u64);

impl Inbound {
    /// Takes a message that this rank sends to itself.
    pub fn keep(&mut self, envelope: Envelope, data: &[u8]) {
        self.held += envelope.cost();
        self.stash.insert(self.announced, (envelope, Some(data.to_vec())));
        self.announced += 1;
    }

    pub fn is_over_allowance(&self) -> bool {
        self.held > ALLOWANCE
    }

    /// Gives `recv` the oldest message with its tag, if there is one. Fails with that message's envelope if it does not fit.
    pub fn serve(&mut self, recv: &mut Receiving<'_>) -> Result<Option<Answer>, Envelope> {
        let oldest = self.stash.iter().find(|(_, (envelope, _))| envelope.tag == recv.envelope.tag);
        let Some((&serial, (envelope, data))) = oldest.filter(|_| !recv.done) else { return Ok(None) };
        if *envelope != recv.envelope {
            return Err(*envelope);
        }
        let Some(data) = data else {
            let new = recv.accepted.is_none();
            recv.accepted.get_or_insert((serial, 0));
            return Ok(new.then_some((Kind::ACCEPT, serial)));
        };
        recv.buffer.copy_from_slice(data);
        recv.done = true;
        self.stash.remove(&serial);
        self.held -= recv.envelope.cost();
        self.owed += recv.envelope.cost();
        Ok((self.owed >= CREDIT).then(|| (Kind::CREDIT, std::mem::take(&mut self.owed) as u64)))
    }

    /// Reads up to a frame, and returns whether anything moved.
    pub fn read(
        &mut self,
        links: &mut Links,
        link: usize,
        ours: &mut Outbound,
        recv: Option<&mut Receiving<'_>>,
    ) -> Result<bool, Broken> {
        let malformed = || Broken {
            peer: link,
            how: Break::Closed(io::Error::other("the peer sent a malformed message")),
        };
        let (header, mut letter) = match self.reading.take() {
            Some(reading) => reading,
            None => match links.peek(link)? {
                None => return Ok(false),
                Some(header) if header.kind == Kind::GOODBYE => {
                    return Err(Broken { peer: link, how: Break::Unexpected(header) });
                }
                Some(header) if !self.admits(&header) => return Err(malformed()),
                Some(header) => {
                    (header, vec![0; if header.kind == Kind::LETTER { header.len as usize } else { 0 }])
                }
            },
        };
        let [serial, ..] = header.label;
        let step = match recv {
            Some(Receiving { buffer, accepted: Some((accepted, filled)), done, .. })
                if header.kind == Kind::DATA && *accepted == serial =>
            {
                let segment = buffer[*filled..].get_mut(..header.len as usize).ok_or_else(malformed)?;
                let step = links.receive(link, &header, segment, Cache::Keep)?;
                if step == Step::Done {
                    *filled += header.len as usize;
                    *done = *filled == buffer.len();
                }
                if *done {
                    self.stash.remove(&serial);
                }
                step
            }
            _ if header.kind == Kind::DATA => return Err(malformed()),
            _ => links.receive(link, &header, &mut letter, Cache::Keep)?,
        };
        match header.kind {
            _ if step != Step::Done => self.reading = Some((header, letter)),
            Kind::LETTER | Kind::OFFER => {
                let envelope = Envelope::from_header(&header).ok_or_else(malformed)?;
                let data =
                    (header.kind == Kind::LETTER).then_some(letter).inspect(|_| self.held += envelope.cost());
                // A letter may replace its own offer.
                if self.stash.insert(serial, (envelope, data)).is_none() {
                    self.announced += 1;
                    self.heard += 1;
                }
            }
            Kind::ACCEPT | Kind::CREDIT => {
                self.heard += 1;
                if header.kind == Kind::ACCEPT {
                    ours.accepted(serial)
                } else {
                    ours.credited(serial as usize)
                }
            }
            _ => {}
        }
        Ok(step != Step::Stuck)
    }

    /// Whether a frame is within the limits that bound our memory.
    fn admits(&self, header: &Header) -> bool {
        let (len, [serial, ..]) = (header.len as usize, header.label);
        let new = serial == self.announced;
        match (header.kind, Envelope::from_header(header)) {
            (Kind::LETTER, Some(envelope)) => {
                let follows_offer = self
                    .stash
                    .get(&serial)
                    .is_some_and(|(offered, data)| *offered == envelope && data.is_none());
                (new || follows_offer) && len == envelope.len && envelope.cost() <= WINDOW - self.held
            }
            (Kind::OFFER, Some(_)) => {
                new && len == 0 && self.stash.len() <= MAX_OFFERS + WINDOW / super::POSTAGE
            }
            (Kind::DATA, _) => len <= SEGMENT,
            (Kind::ACCEPT | Kind::CREDIT, _) => len == 0,
            _ => false,
        }
    }
}
