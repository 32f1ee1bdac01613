//! A collective's buffers, and what is to be done with them.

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
            reducer: None,
            note: Note::None,
        }
    }

    #[inline]
    pub fn barrier() -> Self {
        Self::new::<u8>(Collective::Barrier, &[], &mut [])
    }

    /// The size of the caller's larger buffer.
    #[inline]
    pub(super) fn bytes(&self) -> usize {
        self.input.len().max(self.output.len())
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
