//! A table by the number of a rank or a host, whose size does not depend on how many have come and gone.

use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

/// Those that a job is launched with are numbered from 0, and have a place for good. Those that come later get
/// ever higher numbers, and take room only until they are removed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Numbered<T> {
    launched: Vec<Option<T>>,
    /// Ascending.
    later: Vec<(usize, T)>,
}

impl<T> Default for Numbered<T> {
    fn default() -> Self {
        Self::empty(0)
    }
}

impl<T> Numbered<T> {
    /// For a job that is launched with `count`.
    pub fn empty(count: usize) -> Self {
        Self { launched: (0..count).map(|_| None).collect(), later: Vec::new() }
    }

    /// How many the job was launched with.
    pub fn launched(&self) -> usize {
        self.launched.len()
    }

    fn position(&self, number: usize) -> Result<usize, usize> {
        self.later.binary_search_by_key(&number, |(number, _)| *number)
    }

    pub fn get(&self, number: usize) -> Option<&T> {
        match self.launched.get(number) {
            Some(place) => place.as_ref(),
            None => Some(&self.later[self.position(number).ok()?].1),
        }
    }

    pub fn get_mut(&mut self, number: usize) -> Option<&mut T> {
        if number < self.launched.len() {
            return self.launched[number].as_mut();
        }
        let at = self.position(number).ok()?;
        Some(&mut self.later[at].1)
    }

    pub fn insert(&mut self, number: usize, value: T) {
        match self.position(number) {
            _ if number < self.launched.len() => self.launched[number] = Some(value),
            Ok(at) => self.later[at].1 = value,
            Err(at) => self.later.insert(at, (number, value)),
        }
    }

    pub fn remove(&mut self, number: usize) -> Option<T> {
        if number < self.launched.len() {
            return self.launched[number].take();
        }
        let at = self.position(number).ok()?;
        Some(self.later.remove(at).1)
    }

    /// In the order of their numbers.
    pub fn iter(&self) -> impl Iterator<Item = (usize, &T)> {
        let launched =
            self.launched.iter().enumerate().filter_map(|(number, place)| Some((number, place.as_ref()?)));
        launched.chain(self.later())
    }

    /// Only those that came later.
    pub fn later(&self) -> impl Iterator<Item = (usize, &T)> {
        self.later.iter().map(|(number, value)| (*number, value))
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.iter().map(|(_, value)| value)
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.launched.iter_mut().flatten().chain(self.later.iter_mut().map(|(_, value)| value))
    }

    /// The numbers of those that pass `test`.
    pub fn those(&self, test: impl Fn(&T) -> bool) -> Vec<usize> {
        self.iter().filter(|(_, value)| test(value)).map(|(number, _)| number).collect()
    }
}

/// Those that the job is launched with.
impl<T> FromIterator<T> for Numbered<T> {
    fn from_iter<I: IntoIterator<Item = T>>(values: I) -> Self {
        Self { launched: values.into_iter().map(Some).collect(), later: Vec::new() }
    }
}

impl<T> Index<usize> for Numbered<T> {
    type Output = T;

    fn index(&self, number: usize) -> &T {
        self.get(number).expect("the number is in the table")
    }
}

impl<T> IndexMut<usize> for Numbered<T> {
    fn index_mut(&mut self, number: usize) -> &mut T {
        self.get_mut(number).expect("the number is in the table")
    }
}
