//! A collective's buffers, and what is to be done with them.

use super::lists::Lists;
use crate::{
    Element,
    reduce::{Reducer, bytes_of, bytes_of_mut},
    schedule::Collective,
};

/// What one plan runs on. A call whose lengths must first be found out has several.
pub(crate) struct Work<'a> {
    pub(super) collective: Collective<'a>,
    pub(super) input: &'a [u8],
    pub(super) output: &'a mut [u8],
    /// If there are any, they take the place of those two.
    pub(super) lists: Option<&'a mut Lists<'a>>,
    pub(super) reducer: Option<Reducer>,
    pub(super) note: Note<'a>,
}

/// What a signature's digest stands for, to be shown if ranks disagree.
#[derive(Clone, Copy)]
pub(crate) enum Note<'a> {
    None,
    Counts(&'a [usize]),
    Text(&'a str),
}

impl<'a> Work<'a> {
    #[inline]
    pub fn new<T: Element>(collective: Collective<'a>, input: &'a [T], output: &'a mut [T]) -> Self {
        Self {
            collective,
            input: bytes_of(input),
            output: bytes_of_mut(output),
            lists: None,
            reducer: None,
            note: Note::None,
        }
    }

    pub fn on_lists(collective: Collective<'a>, lists: &'a mut Lists<'a>) -> Self {
        Self { lists: Some(lists), ..Self::new::<u8>(collective, &[], &mut []) }
    }

    #[inline]
    pub fn barrier() -> Self {
        Self::new::<u8>(Collective::Barrier, &[], &mut [])
    }

    /// The size of the caller's larger buffer.
    #[inline]
    pub(super) fn bytes(&self) -> usize {
        match &self.lists {
            Some(lists) => lists.input.len().max(lists.output.len()),
            None => self.input.len().max(self.output.len()),
        }
    }

    #[inline]
    pub fn reducing(self, reducer: Reducer) -> Self {
        Self { reducer: Some(reducer), ..self }
    }

    #[inline]
    pub fn noting(self, note: Note<'a>) -> Self {
        Self { note, ..self }
    }
}

impl Note<'_> {
    pub(super) fn describe(self) -> String {
        match self {
            Self::None => String::new(),
            // A list in prose is cut short, perhaps before the difference.
            Self::Counts(counts) if counts.len() > 8 => format!("counts {counts:?}"),
            Self::Counts(counts) => format!("counts {}", crate::text::list(counts)),
            Self::Text(text) => text.into(),
        }
    }
}
