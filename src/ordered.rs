//! An ordered map and a sort for code that is not hot.
//!
//! std's B-tree and sort are compiled again for each type that they hold, which is a large part of a clean build.
//! These two order positions in a `Vec` instead, so that they are compiled once for many types.

use std::{cmp::Ordering, collections::BTreeMap, mem::replace, ops::Index};

/// Like a [`BTreeMap`]. All maps with one type of key share the code of their tree.
pub(crate) struct Map<K, V> {
    /// Where each key is in `entries`.
    positions: BTreeMap<K, usize>,
    entries: Vec<(K, V)>,
}

impl<K, V> Default for Map<K, V> {
    fn default() -> Self {
        Self { positions: BTreeMap::new(), entries: Vec::new() }
    }
}

impl<K: Copy + Ord, V> Map<K, V> {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn contains_key(&self, key: &K) -> bool {
        self.positions.contains_key(key)
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        Some(&self.entries[*self.positions.get(key)?].1)
    }

    pub fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        Some(&mut self.entries[*self.positions.get(key)?].1)
    }

    pub fn get_or_insert_with(&mut self, key: K, value: impl FnOnce() -> V) -> &mut V {
        let position = self.positions.get(&key).copied().unwrap_or_else(|| self.push(key, value()));
        &mut self.entries[position].1
    }

    pub fn get_or_default(&mut self, key: K) -> &mut V
    where
        V: Default,
    {
        self.get_or_insert_with(key, V::default)
    }

    pub fn insert(&mut self, key: K, value: V) -> Option<V> {
        if let Some(old) = self.get_mut(&key) {
            return Some(replace(old, value));
        }
        self.push(key, value);
        None
    }

    /// Adds a new key, and returns its position.
    fn push(&mut self, key: K, value: V) -> usize {
        let position = self.entries.len();
        self.positions.insert(key, position);
        self.entries.push((key, value));
        position
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        let position = self.positions.remove(key)?;
        let (_, value) = self.entries.swap_remove(position);
        if let Some(&(moved, _)) = self.entries.get(position) {
            self.positions.insert(moved, position);
        }
        Some(value)
    }

    pub fn retain(&mut self, keep: impl Fn(K) -> bool) {
        for position in (0..self.entries.len()).rev() {
            let key = self.entries[position].0;
            if !keep(key) {
                self.remove(&key);
            }
        }
    }

    pub fn clear(&mut self) {
        *self = Self::default();
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> {
        self.positions.keys()
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.positions.values().map(|&position| &self.entries[position].1)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.positions.iter().map(|(key, &position)| (key, &self.entries[position].1))
    }

    /// The entries from `first` on.
    pub fn iter_from(&self, first: K) -> impl Iterator<Item = (&K, &V)> {
        self.positions.range(first..).map(|(key, &position)| (key, &self.entries[position].1))
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.put_in_order();
        self.entries.iter_mut().map(|(_, value)| value)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&K, &mut V)> {
        self.put_in_order();
        self.entries.iter_mut().map(|(key, value)| (&*key, value))
    }

    pub fn into_entries(mut self) -> Vec<(K, V)> {
        self.put_in_order();
        self.entries
    }

    fn put_in_order(&mut self) {
        permute(renumber(&mut self.positions), &mut |one, other| self.entries.swap(one, other));
    }
}

/// Numbers the keys in order, and returns the numbers that they had.
fn renumber<K>(positions: &mut BTreeMap<K, usize>) -> Vec<usize> {
    positions.values_mut().enumerate().map(|(new, position)| replace(position, new)).collect()
}

impl<K: Copy + Ord, V> Index<&K> for Map<K, V> {
    type Output = V;

    fn index(&self, key: &K) -> &V {
        self.get(key).expect("the key is in the map")
    }
}

impl<K: Copy + Ord, V> FromIterator<(K, V)> for Map<K, V> {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        let mut map = Self::default();
        for (key, value) in entries {
            map.insert(key, value);
        }
        map
    }
}

/// A stable sort.
pub(crate) fn sort_by<T>(items: &mut [T], compare: impl Fn(&T, &T) -> Ordering) {
    let sources = sorted_positions(items.len(), &|one, other| compare(&items[one], &items[other]));
    permute(sources, &mut |one, other| items.swap(one, other));
}

/// A stable sort.
pub(crate) fn sort_by_key<T, K: Ord>(items: &mut [T], key: impl Fn(&T) -> K) {
    sort_by(items, |one, other| key(one).cmp(&key(other)));
}

pub(crate) fn sort<T: Ord>(items: &mut [T]) {
    sort_by(items, T::cmp);
}

fn sorted_positions(len: usize, compare: &dyn Fn(usize, usize) -> Ordering) -> Vec<usize> {
    let mut positions = Vec::from_iter(0..len);
    positions.sort_by(|&one, &other| compare(one, other));
    positions
}

/// Moves the item at `sources[i]` to `i`, by following each cycle of the permutation.
fn permute(mut sources: Vec<usize>, swap: &mut dyn FnMut(usize, usize)) {
    for start in 0..sources.len() {
        let mut at = start;
        loop {
            let source = replace(&mut sources[at], at);
            if source == start || source == at {
                break;
            }
            swap(at, source);
            at = source;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn map_agrees_with_a_btree_map() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut map, mut model) = (Map::default(), BTreeMap::new());
        for step in 0..5000 {
            let key = random.usize(..40);
            match random.u8(..20) {
                0 => {
                    map.retain(|other| other % 7 != key);
                    model.retain(|other, _| other % 7 != key);
                }
                1 => assert!(map.iter_mut().eq(&mut model)),
                2..6 => assert_eq!(map.get_or_default(key), model.entry(key).or_default()),
                6..12 => assert_eq!(map.remove(&key), model.remove(&key)),
                _ => assert_eq!(map.insert(key, step), model.insert(key, step)),
            }
            assert_eq!((map.len(), map.get(&key)), (model.len(), model.get(&key)));
            assert!(map.iter().eq(&model) && map.iter_from(key).eq(model.range(key..)));
        }
        assert_eq!(map.into_entries(), Vec::from_iter(model));
    }

    #[test]
    fn sort_keeps_equal_items_in_order() {
        let mut random = fastrand::Rng::with_seed(1);
        for len in 0..100 {
            let mut items = Vec::from_iter((0..len).map(|position| (random.u8(..10), position)));
            let mut expected = items.clone();
            expected.sort();
            sort_by_key(&mut items, |(key, _)| *key);
            assert_eq!(items, expected);
        }
    }
}
