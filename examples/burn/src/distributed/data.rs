//! A data loader that loads only this rank's share of each batch.
//!
//! burn's own loader shuffles and batches references to the items, so the batches are those of a single process.

use std::fmt::{self, Debug};
use std::ops::Range;
use std::sync::Arc;

use burn::data::dataloader::{DataLoader, DataLoaderBuilder, DataLoaderIterator, Progress, batcher::Batcher};
use burn::data::dataset::{Dataset, DatasetError};
use burn::tensor::Device;

use super::Ranks;

/// The part of a batch of `len` items that falls to `rank`. Rank 0's is never empty.
pub fn share(len: usize, rank: usize, size: usize) -> Range<usize> {
    (len * rank).div_ceil(size)..(len * (rank + 1)).div_ceil(size)
}

impl Ranks {
    /// Replaces `DataLoaderBuilder::new`. The batch size counts the items of all ranks together.
    pub fn loader<I: Clone + 'static, O: Send + Clone + Debug + 'static>(
        &self,
        batcher: impl Batcher<I, O> + 'static,
    ) -> LoaderBuilder<I, O> {
        LoaderBuilder(DataLoaderBuilder::new(ShareBatcher { batcher, rank: self.rank, size: self.size }))
    }
}

/// Has the methods of burn's `DataLoaderBuilder`. All ranks must give it the same settings, seed and data.
pub struct LoaderBuilder<I, O>(DataLoaderBuilder<Item<I>, Loaded<O>>);

impl<I: Clone + 'static, O: Send + Clone + Debug + 'static> LoaderBuilder<I, O> {
    pub fn batch_size(self, size: usize) -> Self {
        Self(self.0.batch_size(size))
    }

    pub fn shuffle(self, seed: u64) -> Self {
        Self(self.0.shuffle(seed))
    }

    pub fn num_workers(self, workers: usize) -> Self {
        Self(self.0.num_workers(workers))
    }

    pub fn set_device(self, device: Device) -> Self {
        Self(self.0.set_device(device))
    }

    pub fn build(self, dataset: impl Dataset<I> + 'static) -> Arc<dyn DataLoader<O>> {
        Arc::new(Flatten(self.0.build(Items(Arc::new(dataset)))))
    }
}

/// An item that has not been loaded.
#[derive(Clone)]
struct Item<I> {
    dataset: Arc<dyn Dataset<I>>,
    index: usize,
}

impl<I> Debug for Item<I> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "item {}", self.index)
    }
}

struct Items<I>(Arc<dyn Dataset<I>>);

impl<I> Dataset<Item<I>> for Items<I> {
    fn get(&self, index: usize) -> Result<Item<I>, DatasetError> {
        Ok(Item { dataset: self.0.clone(), index })
    }

    fn len(&self) -> usize {
        self.0.len()
    }
}

type Loaded<O> = Result<O, Arc<DatasetError>>;

struct ShareBatcher<B> {
    batcher: B,
    rank: usize,
    size: usize,
}

impl<I, O, B: Batcher<I, O>> Batcher<Item<I>, Loaded<O>> for ShareBatcher<B> {
    fn batch(&self, items: Vec<Item<I>>, device: &Device) -> Loaded<O> {
        let ours = share(items.len(), self.rank, self.size);
        // A batcher needs at least one item, so the first stands in for an empty share. It is given no weight.
        let ours = &items[if ours.is_empty() { 0..1 } else { ours }];
        let loaded = ours[0].dataset.get_many(ours.iter().map(|item| item.index).collect())?;
        Ok(self.batcher.batch(loaded, device))
    }
}

/// A loader, or its iterator, that reports the batcher's errors as its own.
struct Flatten<T>(T);

impl<O: 'static> DataLoader<O> for Flatten<Arc<dyn DataLoader<Loaded<O>>>> {
    fn iter<'a>(&'a self) -> Box<dyn DataLoaderIterator<O> + 'a> {
        Box::new(Flatten(self.0.iter()))
    }

    fn num_items(&self) -> usize {
        self.0.num_items()
    }

    fn to_device(&self, device: &Device) -> Arc<dyn DataLoader<O>> {
        Arc::new(Self(self.0.to_device(device)))
    }

    fn slice(&self, start: usize, end: usize) -> Arc<dyn DataLoader<O>> {
        Arc::new(Self(self.0.slice(start, end)))
    }
}

impl<O> Iterator for Flatten<Box<dyn DataLoaderIterator<Loaded<O>> + '_>> {
    type Item = Result<O, DatasetError>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.0.next()?.and_then(|batch| batch.map_err(DatasetError::new)))
    }
}

impl<O> DataLoaderIterator<O> for Flatten<Box<dyn DataLoaderIterator<Loaded<O>> + '_>> {
    fn progress(&self) -> Progress {
        self.0.progress()
    }
}
