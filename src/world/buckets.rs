//! Gradient buckets.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fmt,
    ops::Range,
    sync::{Arc, Weak, mpsc},
};

use super::{
    World,
    arguments::{self, Checked},
    started::store_in,
};
use crate::{
    Element, Error, ErrorKind, Op, Pending, Result,
    client::comm::Comm,
    engine::{Note, Work},
    net::codec,
    ordered::{Map, sort, sort_by_key},
    reduce::{Reducer, type_of},
    schedule::{Collective, Widths},
    signature::{Kind, Signature, digest},
    text::{escape, list},
};

/// The storage of a model's gradients, which are reduced a bucket at a time while the backward pass goes on.
///
/// In each step, write every tensor through [`get_mut`](Self::get_mut) and pass it to [`World::mark_ready`].
/// After [`World::finish_buckets`], [`get`](Self::get) gives the results, with the bits of [`World::allreduce`].
///
/// Buckets outlast an error, and serve the world that a [`shrink`](World::shrink) makes. The next write or mark
/// then begins a new step, with no marks, and with unspecified values in the tensors.
///
/// ```
/// # rankwise::testing::run(2, |mut world| -> rankwise::Result<()> {
/// let tensors = [("head", 10), ("body", 1000)];
/// let mut gradients = world.register_buckets::<f32>(&tensors, rankwise::Op::Mean, 4 << 20)?;
/// for (name, _) in tensors {
///     gradients.get_mut(name)?.fill(world.rank() as f32);
///     world.mark_ready(&mut gradients, name)?;
/// }
/// world.finish_buckets(&mut gradients)?;
/// assert_eq!(gradients.get("head")?, [0.5; 10]);
/// # Ok(()) }).into_iter().for_each(Result::unwrap);
/// ```
pub struct Buckets<T> {
    /// In the order in which they fill the buckets.
    tensors: Vec<Tensor>,
    indices: HashMap<String, usize>,
    buckets: Vec<Bucket<T>>,
    /// How many buckets have started in this step. They start in order, so that all ranks agree.
    started: usize,
    /// The world of this step's marks, if there are any.
    marked_in: Option<Weak<Comm>>,
    op: Op,
    /// A digest of the layout, which every bucket's call carries.
    layout: u64,
}

/// A handle to one tensor of [`Buckets`], which spares each step the look-up of its name.
///
/// It is valid for any buckets with the same tensors in the same order, such as those registered anew for newcomers.
/// Others refuse it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorId {
    layout: u64,
    index: usize,
}

struct Tensor {
    name: String,
    bucket: usize,
    range: Range<usize>,
    ready: bool,
}

struct Bucket<T> {
    /// Empty while `pending` has it.
    data: Vec<T>,
    pending: Option<Pending<Vec<T>>>,
    tensors: usize,
    ready: usize,
}

/// What a rank registers.
struct Layout {
    /// Each tensor's name and length.
    tensors: Vec<(String, usize)>,
    bucket_bytes: usize,
}

impl Layout {
    fn new(tensors: &[(impl AsRef<str>, usize)], bucket_bytes: usize) -> Self {
        Self {
            tensors: tensors.iter().map(|(name, len)| (name.as_ref().into(), *len)).collect(),
            bucket_bytes,
        }
    }

    fn lengths(&self) -> impl Iterator<Item = (&str, usize)> {
        self.tensors.iter().map(|(name, len)| (&name[..], *len))
    }
}

impl<T: Element> Buckets<T> {
    fn empty(op: Op) -> Self {
        Self {
            tensors: Vec::new(),
            indices: HashMap::new(),
            buckets: Vec::new(),
            started: 0,
            marked_in: None,
            op,
            layout: 0,
        }
    }

    /// Fills buckets with the layout's tensors, in their order.
    fn new(layout: Layout, op: Op) -> Checked<Self> {
        let mut this = Self { layout: digest_of(layout.lengths()), ..Self::empty(op) };
        let mut rest = layout.tensors.into_iter().peekable();
        while rest.peek().is_some() {
            let (bucket, before, mut end) = (this.buckets.len(), this.tensors.len(), 0usize);
            for (name, len) in rest.by_ref() {
                let range = end..end.saturating_add(len);
                end = range.end;
                this.indices.insert(name.clone(), this.tensors.len());
                this.tensors.push(Tensor { name, bucket, range, ready: false });
                if end >= layout.bucket_bytes.div_ceil(size_of::<T>()) {
                    break;
                }
            }
            let (data, tensors) = (arguments::allocate(end)?, this.tensors.len() - before);
            this.buckets.push(Bucket { data, pending: None, tensors, ready: 0 });
        }
        Ok(this)
    }

    /// A tensor: zeros at first, and later the last step's result, unless it has been written since.
    ///
    /// It is an error if there is no such tensor, or if it is marked ready. That error breaks no world.
    pub fn get(&self, name: &str) -> Result<&[T]> {
        self.tensor(self.index_of_name(name))
    }

    /// [`get`](Self::get), for writing a gradient in place.
    pub fn get_mut(&mut self, name: &str) -> Result<&mut [T]> {
        self.tensor_mut(self.index_of_name(name))
    }

    /// [`get_mut`](Self::get_mut) of several tensors at once. It is an error to ask for one twice.
    ///
    /// ```
    /// # let mut world = rankwise::blocking::World::init()?;
    /// let mut gradients = world.register_buckets::<f32>(&[("bias", 2), ("weight", 6)], rankwise::Op::Sum, 1 << 20)?;
    /// let [weight, bias] = gradients.get_disjoint_mut(["weight", "bias"])?;
    /// bias.fill(1.0);
    /// weight[..2].copy_from_slice(bias);
    /// # Ok::<(), rankwise::Error>(())
    /// ```
    pub fn get_disjoint_mut<const N: usize>(&mut self, names: [&str; N]) -> Result<[&mut [T]; N]> {
        self.disjoint(names.map(|name| self.index_of_name(name))).map_err(invalid)
    }

    /// The handle of the tensor with this name, marked or not. It is an error if there is none.
    pub fn id(&self, name: &str) -> Result<TensorId> {
        Ok(TensorId { layout: self.layout, index: self.index_of_name(name).map_err(invalid)? })
    }

    /// The handles of all tensors, in the order of [`iter`](Self::iter). They do not borrow the buckets.
    ///
    /// ```
    /// # let mut world = rankwise::blocking::World::init()?;
    /// let mut gradients = world.register_buckets::<f32>(&[("bias", 2), ("weight", 6)], rankwise::Op::Sum, 1 << 20)?;
    /// for id in gradients.ids() {
    ///     gradients.get_mut_by_id(id)?.fill(1.0);
    ///     world.mark_ready_by_id(&mut gradients, id)?;
    /// }
    /// world.finish_buckets(&mut gradients)?;
    /// # Ok::<(), rankwise::Error>(())
    /// ```
    pub fn ids(&self) -> impl DoubleEndedIterator<Item = TensorId> + ExactSizeIterator + use<T> {
        let layout = self.layout;
        (0..self.tensors.len()).map(move |index| TensorId { layout, index })
    }

    /// The name of the tensor with this handle, marked or not. It is an error if the handle is of other buckets.
    pub fn name(&self, id: TensorId) -> Result<&str> {
        Ok(&self.tensors[self.index_of_id(id).map_err(invalid)?].name)
    }

    /// [`get`](Self::get) by a tensor's handle.
    pub fn get_by_id(&self, id: TensorId) -> Result<&[T]> {
        self.tensor(self.index_of_id(id))
    }

    /// [`get_mut`](Self::get_mut) by a tensor's handle.
    pub fn get_mut_by_id(&mut self, id: TensorId) -> Result<&mut [T]> {
        self.tensor_mut(self.index_of_id(id))
    }

    /// [`get_disjoint_mut`](Self::get_disjoint_mut) by the tensors' handles.
    pub fn get_disjoint_mut_by_id<const N: usize>(&mut self, ids: [TensorId; N]) -> Result<[&mut [T]; N]> {
        self.disjoint(ids.map(|id| self.index_of_id(id))).map_err(invalid)
    }

    /// Every tensor with its name, in the order in which rank 0 registered them.
    ///
    /// All ranks have that order, so a sum over the tensors has the same bits on each. It is an error if any tensor is
    /// marked ready.
    ///
    /// ```
    /// # let mut world = rankwise::blocking::World::init()?;
    /// # let mut gradients = world.register_buckets::<f32>(&[("bias", 2), ("weight", 6)], rankwise::Op::Sum, 1 << 20)?;
    /// // Clips the gradient to a norm of 1.
    /// let squares = gradients.iter()?.flat_map(|(_, tensor)| tensor).map(|value| value * value);
    /// let norm = squares.sum::<f32>().sqrt();
    /// for value in gradients.iter_mut()?.flat_map(|(_, tensor)| tensor) {
    ///     *value /= norm.max(1.0);
    /// }
    /// # Ok::<(), rankwise::Error>(())
    /// ```
    pub fn iter(&self) -> Result<impl DoubleEndedIterator<Item = (&str, &[T])> + ExactSizeIterator> {
        self.check_none_marked().map_err(invalid)?;
        Ok(self.tensors.iter().map(|Tensor { name, bucket, range, .. }| {
            (&name[..], &self.buckets[*bucket].data[range.clone()])
        }))
    }

    /// [`iter`](Self::iter), for writing. The tensors can all be held at once.
    pub fn iter_mut(
        &mut self,
    ) -> Result<impl DoubleEndedIterator<Item = (&str, &mut [T])> + ExactSizeIterator> {
        self.drop_failed_step();
        self.check_none_marked().map_err(invalid)?;
        let names = self.tensors.iter().map(|tensor| &tensor.name[..]);
        Ok(names.zip(lend(&mut self.buckets, self.tensors.iter())))
    }

    fn index_of_name(&self, name: &str) -> Checked<usize> {
        self.indices.get(name).copied().ok_or_else(|| format!("no tensor is registered as \"{name}\""))
    }

    fn index_of_id(&self, TensorId { layout, index }: TensorId) -> Checked<usize> {
        if layout == self.layout && index < self.tensors.len() {
            Ok(index)
        } else {
            Err("the TensorId is of buckets that have other tensors".into())
        }
    }

    fn tensor(&self, index: Checked<usize>) -> Result<&[T]> {
        let Tensor { bucket, range, .. } = index.and_then(|index| self.unmarked(index)).map_err(invalid)?;
        Ok(&self.buckets[*bucket].data[range.clone()])
    }

    fn tensor_mut(&mut self, index: Checked<usize>) -> Result<&mut [T]> {
        self.drop_failed_step();
        let Tensor { bucket, range, .. } = index.and_then(|index| self.unmarked(index)).map_err(invalid)?;
        let (bucket, range) = (*bucket, range.clone());
        Ok(&mut self.buckets[bucket].data[range])
    }

    fn disjoint<const N: usize>(&mut self, indices: [Checked<usize>; N]) -> Checked<[&mut [T]; N]> {
        self.drop_failed_step();
        // Each tensor's index, and its place in the result.
        let mut wanted = [(0, 0); N];
        for (place, index) in indices.into_iter().enumerate() {
            wanted[place] = (index?, place);
            self.unmarked(wanted[place].0)?;
        }
        sort_by_key(&mut wanted, |&(index, _)| index);
        if let Some(pair) = wanted.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            return Err(format!("\"{}\" is asked for twice", self.tensors[pair[0].0].name));
        }
        let lent = lend(&mut self.buckets, wanted.iter().map(|&(index, _)| &self.tensors[index]));
        let mut result = std::array::from_fn(|_| Default::default());
        for (&(_, place), tensor) in wanted.iter().zip(lent) {
            result[place] = tensor;
        }
        Ok(result)
    }

    fn unmarked(&self, index: usize) -> Checked<&Tensor> {
        match &self.tensors[index] {
            Tensor { name, ready: true, .. } if self.step_has_failed() => Err(format!(
                "\"{name}\" has no result, since its step has failed; write it before reading it"
            )),
            Tensor { name, ready: true, .. } => {
                Err(format!("\"{name}\" is already marked ready in this step"))
            }
            tensor => Ok(tensor),
        }
    }

    fn mark(&mut self, index: usize) -> Checked {
        let bucket = self.unmarked(index)?.bucket;
        self.buckets[bucket].ready += 1;
        self.tensors[index].ready = true;
        Ok(())
    }

    /// Whether there are marks in a world that can never finish their step. A verdict alone is not enough: the
    /// program goes on marking until a call has returned it.
    fn step_has_failed(&self) -> bool {
        self.marked_in.as_ref().is_some_and(|world| {
            world.upgrade().is_none_or(|comm| {
                !comm.fork.in_child()
                    && (comm.error.get().is_some()
                        || comm.job.recovery.has_shrunk_since(comm.key.id.generation))
            })
        })
    }

    /// Takes back the storage of a step that has failed, whose calls have ended or are about to.
    fn drop_failed_step(&mut self) {
        if self.step_has_failed() {
            for bucket in &mut self.buckets {
                if let Some(pending) = bucket.pending.take() {
                    bucket.data = pending.wait_with_buffer().0;
                }
            }
            self.clear_marks();
        }
    }

    fn clear_marks(&mut self) {
        for bucket in &mut self.buckets {
            bucket.ready = 0;
        }
        for tensor in &mut self.tensors {
            tensor.ready = false;
        }
        (self.started, self.marked_in) = (0, None);
    }

    fn check_none_marked(&self) -> Checked {
        for index in 0..self.tensors.len() {
            self.unmarked(index)?;
        }
        Ok(())
    }

    fn check_all_marked(&self) -> Checked {
        let mut names =
            Vec::from_iter(self.tensors.iter().filter(|tensor| !tensor.ready).map(|tensor| &tensor.name));
        sort(&mut names);
        match list(names.iter().map(|name| format!("\"{name}\""))) {
            names if names.is_empty() => Ok(()),
            names => Err(format!(
                "this step has not marked {names} ready; give an unused tensor zeros, and mark it"
            )),
        }
    }
}

/// The storage of `tensors`, which are unmarked, distinct and in their order.
fn lend<'a, 'b, T>(
    buckets: &'a mut [Bucket<T>],
    tensors: impl Iterator<Item = &'b Tensor>,
) -> Vec<&'a mut [T]> {
    let (mut buckets, mut lent) = (buckets.iter_mut(), Vec::new());
    // What is left of the last bucket that was taken, and where in it that starts.
    let (mut taken, mut rest, mut start) = (0, <&mut [T]>::default(), 0);
    for Tensor { bucket, range, .. } in tensors {
        if *bucket >= taken {
            rest = &mut buckets.nth(bucket - taken).expect("each tensor has a bucket").data;
            (taken, start) = (bucket + 1, 0);
        }
        let (tensor, after) = rest[range.start - start..].split_at_mut(range.len());
        (rest, start) = (after, range.end);
        lent.push(tensor);
    }
    lent
}

impl<T> fmt::Debug for Buckets<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buckets")
            .field("tensors", &self.tensors.len())
            .field("buckets", &self.buckets.len())
            .finish_non_exhaustive()
    }
}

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

fn invalid(why: String) -> Error {
    Error::new(ErrorKind::InvalidArgument, escape(&why))
}

fn registration<T: Element>(op: Op) -> Signature {
    Signature::new(Kind::RegisterBuckets).element(type_of::<T>()).op(op)
}

pub(super) fn reduce<T: Element>(data: &mut [T], reducer: Reducer) -> Work<'_> {
    let collective = Collective::Allreduce { len: size_of_val(data), widths: Widths::of(type_of::<T>()) };
    Work::new(collective, &[], data).reducing(reducer)
}

pub(super) fn digest_of<'a>(tensors: impl Iterator<Item = (&'a str, usize)>) -> u64 {
    digest(tensors.flat_map(|(name, len)| [digest(name.bytes().map(u64::from)), len as u64]))
}

/// How our tensors compare with those of `rank`.
pub(super) fn differences(ours: &BTreeMap<&str, usize>, theirs: &[(String, usize)], rank: usize) -> String {
    let theirs = Map::from_iter(theirs.iter().map(|(name, len)| (&name[..], *len)));
    let changed = ours.iter().filter_map(|(name, len)| match theirs.get(name) {
        Some(other) if other == len => None,
        Some(other) => Some(format!("\"{name}\" of length {len} (rank {rank} has {other})")),
        None => Some(format!("\"{name}\" (which rank {rank} lacks)")),
    });
    let missing = theirs.keys().filter(|name| !ours.contains_key(*name));
    let words = list(changed.chain(missing.map(|name| format!("no \"{name}\" (which rank {rank} has)"))));
    if words.is_empty() { format!("the tensors of rank {rank}") } else { words }
}
