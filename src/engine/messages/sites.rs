//! Where in its sender's program a message was sent, for the receiver to report if the message does not fit.
//!
//! A message carries the number of its site. The site's text goes once, in a frame ahead of the first message from it.

use crate::sys::{Site, describe_site};

/// The most bytes of a site's text. The start of a longer one is cut off.
pub(super) const MAX_TEXT: usize = 200;
/// Messages from further sites go without one.
pub(super) const MAX_SITES: usize = u8::MAX as usize;

/// The sites from which this rank has sent to one peer. Their numbers count from 1, and 0 is none.
#[derive(Default)]
pub(super) struct SentSites(Vec<Site>);

impl SentSites {
    #[inline(always)]
    pub fn number(&self, site: Site) -> Option<u8> {
        let address = |site: Site| site.map(std::ptr::from_ref);
        match self.0.iter().position(|&known| address(known) == address(site)) {
            Some(index) => Some(index as u8 + 1),
            None => (self.0.len() == MAX_SITES).then_some(0),
        }
    }

    /// Gives a site that has no [`number`](Self::number) the next, and returns that with the site's text.
    #[cold]
    pub fn add(&mut self, site: Site) -> (u8, Vec<u8>) {
        self.0.push(site);
        let text = describe_site(site).unwrap_or_default().into_bytes();
        (self.0.len() as u8, text[text.len().saturating_sub(MAX_TEXT)..].to_vec())
    }
}

/// The texts that one peer has sent, in order.
#[derive(Default)]
pub(super) struct ReceivedSites(Vec<Vec<u8>>);

impl ReceivedSites {
    pub fn has_room_for(&self, len: usize) -> bool {
        self.0.len() < MAX_SITES && len <= MAX_TEXT
    }

    pub fn add(&mut self, text: Vec<u8>) {
        self.0.push(text);
    }

    pub fn text(&self, number: u8) -> Option<String> {
        let text = self.0.get(usize::from(number).checked_sub(1)?)?;
        (!text.is_empty()).then(|| String::from_utf8_lossy(text).into_owned())
    }
}
