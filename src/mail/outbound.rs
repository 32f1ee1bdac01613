//! The messages from this rank to one peer.

use std::collections::{BTreeMap, VecDeque};

use super::{Message, SEGMENT, WINDOW};
use crate::{
    Error,
    transport::{
        Step,
        frame::{Header, Kind},
        links::{Broken, Links, Payload},
    },
};

pub(super) struct Outbound {
    credit: usize,
    posted: u64,
    /// Messages that wait for the peer to accept them, by serial.
    offered: BTreeMap<u64, Message>,
    queue: VecDeque<Outgoing>,
    /// Acceptances and credits. They overtake the queue, between its frames.
    answers: VecDeque<Header>,
    /// The front of the queue may be half written.
    mid_frame: bool,
    /// Whether the buffer of the call in progress is still needed.
    pub borrowing: bool,
    pub dialled: bool,
}

enum Outgoing {
    Offer(Header),
    Letter(u64, Message),
    /// An accepted message, and how much of it has gone.
    Data(u64, Message, usize),
}

impl Default for Outbound {
    fn default() -> Self {
        let (offered, queue, answers) = Default::default();
        Self {
            credit: WINDOW,
            posted: 0,
            offered,
            queue,
            answers,
            mid_frame: false,
            borrowing: false,
            dialled: false,
        }
    }
}

impl Outbound {
    pub fn can_afford(&self, message: &Message) -> bool {
        message.envelope.cost() <= self.credit
    }

    pub fn post(&mut self, message: Message) {
        let serial = self.posted;
        self.posted += 1;
        self.borrowing |= message.parcel.is_none();
        if self.can_afford(&message) {
            self.send_as_letter(serial, message);
        } else {
            self.queue.push_back(Outgoing::Offer(message.envelope.header(Kind::OFFER, serial, 0)));
            self.offered.insert(serial, message);
        }
    }

    fn send_as_letter(&mut self, serial: u64, message: Message) {
        self.credit -= message.envelope.cost();
        self.queue.push_back(Outgoing::Letter(serial, message));
    }

    /// An offer that has gone as a letter meanwhile needs nothing more.
    pub fn accepted(&mut self, serial: u64) {
        self.queue.extend(self.offered.remove(&serial).map(|message| Outgoing::Data(serial, message, 0)));
    }

    /// A message that was offered only because this credit was still on its way goes after all.
    pub fn credited(&mut self, amount: usize) {
        self.credit = self.credit.saturating_add(amount).min(WINDOW);
        for (serial, message) in std::mem::take(&mut self.offered) {
            if self.can_afford(&message) {
                self.send_as_letter(serial, message)
            } else {
                drop(self.offered.insert(serial, message))
            }
        }
    }

    pub fn answer(&mut self, kind: Kind, value: u64) {
        self.answers.push_back(Header { len: 0, kind, label: [value, 0, 0] });
    }

    pub fn offers(&self) -> usize {
        self.offered.len()
    }

    /// Whether the call in progress waits for its offer to be accepted.
    pub fn caller_is_on_offer(&self) -> bool {
        self.borrowing && self.offered.values().next_back().is_some_and(|message| message.parcel.is_none())
    }

    pub fn has_frames(&self) -> bool {
        !self.queue.is_empty() || !self.answers.is_empty()
    }

    pub fn has_messages(&self) -> bool {
        !self.queue.is_empty() || !self.offered.is_empty()
    }

    /// After the link has broken: forgets the credits, and returns whether that was all it had to carry.
    pub fn shrug(&mut self) -> bool {
        self.answers.retain(|answer| answer.kind != Kind::CREDIT);
        self.dialled = false;
        !self.has_frames()
    }

    /// Writes up to a segment, and returns whether anything moved. `borrowed` is the buffer of the call in progress.
    pub fn write(&mut self, links: &mut Links, link: usize, borrowed: &[u8]) -> Result<bool, Broken> {
        links.next_payload(Payload::default());
        if let Some(answer) = self.answers.front().filter(|_| !self.mid_frame) {
            let step = links.send(link, answer, &[])?;
            if step == Step::Done {
                self.answers.pop_front();
            }
            return Ok(step != Step::Stuck);
        }
        let Some(outgoing) = self.queue.front_mut() else { return Ok(false) };
        let (step, last) = match outgoing {
            Outgoing::Offer(header) => (links.send(link, header, &[])?, true),
            Outgoing::Letter(serial, Message { envelope, parcel }) => {
                let data = parcel.as_ref().map_or(borrowed, |parcel| parcel.bytes());
                (
                    links.send(
                        link,
                        &envelope.header(Kind::LETTER, *serial, envelope.len),
                        &data[..envelope.len],
                    )?,
                    true,
                )
            }
            Outgoing::Data(serial, Message { envelope, parcel }, sent) => {
                let data = parcel.as_ref().map_or(borrowed, |parcel| parcel.bytes());
                let segment = &data[*sent..envelope.len.min(*sent + SEGMENT)];
                let step = links.send(link, &envelope.header(Kind::DATA, *serial, segment.len()), segment)?;
                if step == Step::Done {
                    *sent += segment.len();
                }
                (step, *sent == envelope.len)
            }
        };
        self.mid_frame = step != Step::Done;
        if step == Step::Done && last {
            match self.queue.pop_front().and_then(Outgoing::into_message).map(|message| message.parcel) {
                Some(Some(parcel)) => parcel.settle(Ok(())),
                Some(None) => self.borrowing = false,
                None => {}
            }
        }
        Ok(step != Step::Stuck)
    }

    /// Copies the caller's letter, if the link has no room for it, so that its `send` can return.
    pub fn free_caller(&mut self, borrowed: &[u8]) {
        if let Some(Outgoing::Letter(_, Message { parcel: parcel @ None, .. })) = self.queue.back_mut() {
            *parcel = Some(Box::new(borrowed.to_vec()));
            self.borrowing = false;
        }
    }

    pub fn abandon(&mut self, error: &Error) {
        let Self { offered, queue, .. } = std::mem::take(self);
        let messages = offered.into_values().chain(queue.into_iter().filter_map(Outgoing::into_message));
        messages.filter_map(|message| message.parcel).for_each(|parcel| parcel.settle(Err(error.clone())));
    }
}

impl Outgoing {
    fn into_message(self) -> Option<Message> {
        match self {
            Self::Offer(_) => None,
            Self::Letter(_, message) | Self::Data(_, message, _) => Some(message),
        }
    }
}
