//! Many tensors in one allreduce.

use std::collections::BTreeMap;

use super::{
    World,
    buckets::{differences, digest_of, reduce},
};
use crate::{
    Element, Op, Result,
    engine::Note,
    ordered::sort_by,
    reduce::{Reducer, type_of},
    signature::{Kind, Signature},
};

/// From this many bytes on, copying a tensor costs more than reducing it by itself.
const WORTH_A_PLAN: usize = 64 << 10;

impl World {
    /// An [`allreduce`](Self::allreduce) of each of `tensors`, in one call in which the small ones travel together.
    ///
    /// All ranks list tensors of the same lengths in the same order. **Only the lengths are compared,** so tensors of
    /// equal length that ranks list in different orders are mixed, with no error. A `HashMap` has another order in
    /// each process: give its tensors to [`allreduce_named`](Self::allreduce_named).
    #[inline]
    #[track_caller]
    pub fn allreduce_many<T: Element>(
        &mut self,
        tensors: &mut [impl AsMut<[T]>],
        op: Op,
    ) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move {
            self.engine.wait_for_started().await?;
            let tensors = Vec::from_iter(tensors.iter_mut().map(AsMut::as_mut));
            let counts = Vec::from_iter(tensors.iter().map(|tensor| tensor.len()));
            let call =
                Signature::new(Kind::AllreduceMany).element(type_of::<T>()).len(counts.iter().sum()).op(op);
            let checked = Reducer::new(type_of::<T>(), op, self.size());
            let reducer = self.engine.begin(call.counts(&counts), checked)?;
            self.reduce_each(tensors, reducer, Note::Counts(&counts)).await
        }
    }

    /// [`allreduce_many`](Self::allreduce_many) of tensors that are matched by their names, in any order.
    ///
    /// A name or a length that differs between ranks is a mismatch, whose message names the tensor, and a name that
    /// is there twice is an invalid argument. The check costs one small allgather.
    ///
    /// ```
    /// # use std::collections::HashMap;
    /// # rankwise::testing::run(2, |mut world| {
    /// let mut gradients = HashMap::from([("query", vec![1.0f32; 4]), ("key", vec![10.0; 4])]);
    /// world.allreduce_named(&mut Vec::from_iter(&mut gradients), rankwise::Op::Sum).unwrap();
    /// assert_eq!(gradients["key"], [20.0; 4]);
    /// # });
    /// ```
    #[inline]
    #[track_caller]
    pub fn allreduce_named<T: Element>(
        &mut self,
        tensors: &mut [(impl AsRef<str>, impl AsMut<[T]>)],
        op: Op,
    ) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move {
            let mut named = Vec::new();
            for (name, tensor) in tensors {
                named.push((name.as_ref().to_owned(), tensor.as_mut()));
            }
            sort_by(&mut named, |left, right| left.0.cmp(&right.0));
            let (names, tensors): (Vec<String>, Vec<&mut [T]>) = named.into_iter().unzip();
            let checked = match names.windows(2).find(|pair| pair[0] == pair[1]) {
                Some(pair) => Err(format!("two tensors are named \"{}\"", pair[0])),
                None => Reducer::new(type_of::<T>(), op, self.size()),
            };
            let layout = Vec::from_iter(names.into_iter().zip(tensors.iter().map(|tensor| tensor.len())));
            let lengths = || layout.iter().map(|(name, len)| (&name[..], *len));

            self.engine.wait_for_started().await?;
            let call = Signature::new(Kind::AllreduceNamed).element(type_of::<T>()).op(op);
            let reducer = self.engine.begin(call, checked)?;
            let describe = |theirs: &Vec<_>, rank| differences(&BTreeMap::from_iter(lengths()), theirs, rank);
            self.agree(Note::None, digest_of(lengths()), &layout, describe).await?;
            self.reduce_each(tensors, reducer, Note::None).await
        }
    }

    /// Finishes the collective that has begun.
    async fn reduce_each<T: Element>(
        &mut self,
        tensors: Vec<&mut [T]>,
        reducer: Reducer,
        note: Note<'_>,
    ) -> Result<()> {
        let (small, large): (Vec<_>, Vec<_>) =
            tensors.into_iter().partition(|tensor| size_of_val(*tensor) < WORTH_A_PLAN);
        for tensor in large {
            self.engine.run(&mut reduce(tensor, reducer).noting(note)).await?;
        }
        let mut packed = small.iter().map(|tensor| &**tensor).collect::<Vec<_>>().concat();
        self.engine.finish(&mut reduce(&mut packed, reducer).noting(note)).await?;
        let mut rest = &packed[..];
        for tensor in small {
            tensor.copy_from_slice(&rest[..tensor.len()]);
            rest = &rest[tensor.len()..];
        }
        Ok(())
    }
}
