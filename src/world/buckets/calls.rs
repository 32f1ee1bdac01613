//! The world's calls on gradient buckets.

use std::{
    collections::{BTreeMap, HashSet},
    sync::{Arc, mpsc},
};

use super::{Bucket, Buckets, Layout, TensorId, differences, digest_of, invalid, reduce};
use crate::{
    Element, Op, Pending, Result,
    engine::{Note, Work},
    net::codec,
    reduce::{Reducer, type_of},
    signature::{Kind, Signature},
    world::{World, arguments::Checked, started::store_in},
};

impl World {
    /// Makes the [`Buckets`] for `tensors`, each a name and a length, which `op` will reduce.
    ///
    /// Ranks may list the tensors in any order, but a name or a length that differs is a mismatch, whose message
    /// names the tensor. Buckets fill in rank 0's order, each until it has rank 0's `bucket_bytes`, and they start
    /// in that order. So overlap is best if rank 0 lists the tensors as the backward pass yields them.
    #[inline]
    #[track_caller]
    pub fn register_buckets<T: Element>(
        &mut self,
        tensors: &[(impl AsRef<str>, usize)],
        op: Op,
        bucket_bytes: usize,
    ) -> impl Future<Output = Result<Buckets<T>>> {
        self.engine.note_caller();
        async move {
            let ours = Layout::new(tensors, bucket_bytes);
            let agreed = self.share_layout::<T>(&ours, op).await?;
            self.compare_layouts(&ours, agreed, op).await
        }
    }

    /// Starts a [`register_buckets`](Self::register_buckets), as [`start_allreduce`](Self::start_allreduce) does.
    /// After an error the buckets have no tensors.
    #[track_caller]
    pub fn start_register_buckets<T: Element>(
        &mut self,
        tensors: &[(impl AsRef<str>, usize)],
        op: Op,
        bucket_bytes: usize,
    ) -> Pending<Buckets<T>> {
        // The engine counts each started call as one collective, so the two are started one after the other.
        let (ours, (sender, receiver)) = (Layout::new(tensors, bucket_bytes), mpsc::channel());
        drop(self.start((), move |world, ()| {
            Box::pin(async move {
                let agreed = world.share_layout::<T>(&ours, op).await?;
                let _ = sender.send((ours, agreed));
                Ok(())
            })
        }));
        self.start(Buckets::empty(op), move |world, buckets| {
            let (ours, agreed) =
                receiver.try_recv().expect("a started call begins once the last has succeeded");
            store_in(buckets, async move { world.compare_layouts(&ours, agreed, op).await })
        })
    }

    /// The first collective of a registration. It returns rank 0's layout.
    async fn share_layout<T: Element>(&mut self, ours: &Layout, op: Op) -> Result<Layout> {
        let mut names = HashSet::new();
        let encoded = match ours.tensors.iter().find(|(name, _)| !names.insert(name)) {
            Some((name, _)) => Err(format!("two tensors are named \"{name}\"")),
            None if self.rank() == 0 => codec::encode_value(&(&ours.tensors, ours.bucket_bytes)),
            None => Ok(Vec::new()),
        };
        let encoded = Reducer::new(type_of::<T>(), op, self.size()).and(encoded);
        let (tensors, bucket_bytes) = self
            .share(registration::<T>(op), encoded, 0..1)
            .await?
            .pop()
            .expect("rank 0's value was asked for");
        Ok(Layout { tensors, bucket_bytes })
    }

    /// The second, which compares the layouts, now that each rank can say how its own differs.
    async fn compare_layouts<T: Element>(
        &mut self,
        ours: &Layout,
        agreed: Layout,
        op: Op,
    ) -> Result<Buckets<T>> {
        let ours = BTreeMap::from_iter(ours.lengths());
        let note = differences(&ours, &agreed.tensors, 0);
        self.engine.wait_for_started().await?;
        self.engine.begin(registration::<T>(op).digest([digest_of(ours.into_iter())]), Ok(()))?;
        self.engine.run(&mut Work::barrier().noting(Note::Text(&note))).await?;
        let buckets = Buckets::new(agreed, op).map_err(|why| self.fail_for_lack(why))?;
        self.engine.finish(&mut Work::barrier()).await?;
        Ok(buckets)
    }

    /// Says that this step's gradient for `name` is written, starts the buckets that are then due, and returns at once.
    ///
    /// Ranks may mark in different orders. Each bucket is one of this world's collectives, so if they do,
    /// other collectives between the first mark and the finish belong on a [`duplicate`](Self::duplicate).
    /// An unknown name, or a second mark in one step, is an invalid argument.
    #[track_caller]
    pub fn mark_ready<T: Element>(&mut self, buckets: &mut Buckets<T>, name: &str) -> Result<()> {
        let index = buckets.index_of_name(name);
        self.mark(buckets, index)
    }

    /// [`mark_ready`](Self::mark_ready) by a tensor's handle.
    #[track_caller]
    pub fn mark_ready_by_id<T: Element>(&mut self, buckets: &mut Buckets<T>, id: TensorId) -> Result<()> {
        let index = buckets.index_of_id(id);
        self.mark(buckets, index)
    }

    #[track_caller]
    fn mark<T: Element>(&mut self, buckets: &mut Buckets<T>, index: Checked<usize>) -> Result<()> {
        self.engine.check()?;
        buckets.drop_failed_step();
        buckets.marked_in.get_or_insert_with(|| Arc::downgrade(&self.comm));
        index
            .and_then(|index| buckets.mark(index))
            .map_err(|why| self.refuse(Signature::new(Kind::MarkReady), why))?;
        let is_due = |bucket: &&mut Bucket<T>| bucket.ready == bucket.tensors;
        while let Some(bucket) = buckets.buckets.get_mut(buckets.started).filter(is_due) {
            let (data, op) = (std::mem::take(&mut bucket.data), buckets.op);
            let call = Signature::of(Kind::AllreduceBucket, &data)
                .op(op)
                .digest([buckets.layout, buckets.started as u64]);
            bucket.pending =
                Some(self.start(data, move |world, data| Box::pin(world.reduce_bucket(call, data, op))));
            buckets.started += 1;
        }
        Ok(())
    }

    /// Waits until all buckets are reduced, and clears the marks for the next step.
    ///
    /// A tensor that has not been marked is an invalid argument.
    #[inline]
    #[track_caller]
    pub fn finish_buckets<T: Element>(
        &mut self,
        buckets: &mut Buckets<T>,
    ) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move {
            self.engine.check()?;
            buckets.drop_failed_step();
            buckets
                .check_all_marked()
                .map_err(|why| self.refuse(Signature::new(Kind::FinishBuckets), why))?;
            self.engine.finish_started().await?;
            let mut outcome = Ok(());
            buckets.marked_in = None;
            for bucket in &mut buckets.buckets {
                // If this future is dropped, the marks stay for good, and keep the lost storage out of reach.
                let lost =
                    || invalid("a finish of these buckets was dropped midway; register them anew".into());
                let (data, result) = bucket.pending.take().ok_or_else(lost)?.with_buffer().await;
                (bucket.data, outcome) = (data, outcome.and(result));
            }
            buckets.clear_marks();
            outcome
        }
    }

    async fn reduce_bucket<T: Element>(&mut self, call: Signature, data: &mut [T], op: Op) -> Result<()> {
        self.engine.wait_for_started().await?;
        let checked = Reducer::new(type_of::<T>(), op, self.size());
        let reducer = self.engine.begin(call, checked)?;
        self.engine.finish(&mut reduce(data, reducer)).await
    }
}

fn registration<T: Element>(op: Op) -> Signature {
    Signature::new(Kind::RegisterBuckets).element(type_of::<T>()).op(op)
}
