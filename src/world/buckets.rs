//! Gradient buckets, and many tensors in one call.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fmt,
    ops::Range,
    sync::mpsc,
};

use super::{
    World,
    arguments::{self, Checked},
    started::store_in,
};
use crate::{
    Element, Error, ErrorKind, Op, Pending, Result,
    engine::{Note, Work},
    net::codec,
    ordered::{Map, sort},
    reduce::{Reducer, type_of},
    schedule::{Collective, Widths},
    signature::{Kind, Signature, digest},
    text::{escape, list},
};

/// From this many bytes on, copying a tensor costs more than reducing it by itself.
const WORTH_A_PLAN: usize = 64 << 10;

/// The storage of a model's gradients, which are reduced a bucket at a time while the backward pass goes on.
///
/// In each step, write every tensor through [`get_mut`](Self::get_mut) and pass it to [`World::mark_ready`].
/// After [`World::finish_buckets`], [`get`](Self::get) gives the results, with the bits of [`World::allreduce`].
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
    tensors: HashMap<String, Tensor>,
    buckets: Vec<Bucket<T>>,
    /// How many buckets have started in this step. They start in order, so that all ranks agree.
    started: usize,
    op: Op,
    /// A digest of the layout, which every bucket's call carries.
    layout: u64,
}

struct Tensor {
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
        Self { tensors: HashMap::new(), buckets: Vec::new(), started: 0, op, layout: 0 }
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
                this.tensors.insert(name, Tensor { bucket, range, ready: false });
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
        let Tensor { bucket, range, .. } = self.unmarked(name).map_err(invalid)?;
        Ok(&self.buckets[*bucket].data[range.clone()])
    }

    /// [`get`](Self::get), for writing a gradient in place.
    pub fn get_mut(&mut self, name: &str) -> Result<&mut [T]> {
        let &Tensor { bucket, ref range, .. } = self.unmarked(name).map_err(invalid)?;
        let range = range.clone();
        Ok(&mut self.buckets[bucket].data[range])
    }

    fn unmarked(&self, name: &str) -> Checked<&Tensor> {
        match self.tensors.get(name) {
            None => Err(format!("no tensor is registered as \"{name}\"")),
            Some(tensor) if tensor.ready => Err(format!("\"{name}\" is already marked ready in this step")),
            Some(tensor) => Ok(tensor),
        }
    }

    fn mark(&mut self, name: &str) -> Checked {
        let bucket = self.unmarked(name)?.bucket;
        self.buckets[bucket].ready += 1;
        self.tensors.get_mut(name).into_iter().for_each(|tensor| tensor.ready = true);
        Ok(())
    }

    fn check_all_marked(&self) -> Checked {
        let mut names =
            Vec::from_iter(self.tensors.iter().filter(|(_, tensor)| !tensor.ready).map(|(name, _)| name));
        sort(&mut names);
        match list(names.iter().map(|name| format!("\"{name}\""))) {
            names if names.is_empty() => Ok(()),
            names => Err(format!(
                "this step has not marked {names} ready; give an unused tensor zeros, and mark it"
            )),
        }
    }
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
    /// An [`allreduce`](Self::allreduce) of each of `tensors`, in one call in which the small ones travel together.
    ///
    /// All ranks list tensors of the same lengths in the same order.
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
            let (small, large): (Vec<_>, Vec<_>) =
                tensors.into_iter().partition(|tensor| size_of_val(*tensor) < WORTH_A_PLAN);
            let call =
                Signature::new(Kind::AllreduceMany).element(type_of::<T>()).len(counts.iter().sum()).op(op);
            let checked = Reducer::new(type_of::<T>(), op, self.size());
            let reducer = self.engine.begin(call.counts(&counts), checked)?;
            for tensor in large {
                self.engine.run(&mut reduce(tensor, reducer).noting(Note::Counts(&counts))).await?;
            }
            let mut packed = small.iter().map(|tensor| &**tensor).collect::<Vec<_>>().concat();
            self.engine.finish(&mut reduce(&mut packed, reducer).noting(Note::Counts(&counts))).await?;
            let mut rest = &packed[..];
            for tensor in small {
                tensor.copy_from_slice(&rest[..tensor.len()]);
                rest = &rest[tensor.len()..];
            }
            Ok(())
        }
    }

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
        let note = differences(&ours, &agreed).unwrap_or_else(|| "the tensors of rank 0".into());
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
        self.engine.check()?;
        buckets.mark(name).map_err(|why| self.refuse(Signature::new(Kind::MarkReady), why))?;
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
    /// A tensor that has not been marked is an invalid argument. After any error, register anew.
    #[inline]
    #[track_caller]
    pub fn finish_buckets<T: Element>(
        &mut self,
        buckets: &mut Buckets<T>,
    ) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move {
            self.engine.check()?;
            buckets
                .check_all_marked()
                .map_err(|why| self.refuse(Signature::new(Kind::FinishBuckets), why))?;
            self.engine.finish_started().await?;
            for bucket in &mut buckets.buckets {
                // If a bucket has failed, the marks stay for good, and keep its lost storage out of reach.
                let lost =
                    || invalid("these buckets were part of a step that failed; register them anew".into());
                bucket.data = bucket.pending.take().ok_or_else(lost)?.await?;
            }
            buckets.buckets.iter_mut().for_each(|bucket| bucket.ready = 0);
            buckets.tensors.values_mut().for_each(|tensor| tensor.ready = false);
            buckets.started = 0;
            Ok(())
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

fn reduce<T: Element>(data: &mut [T], reducer: Reducer) -> Work<'_> {
    let collective = Collective::Allreduce { len: size_of_val(data), widths: Widths::of(type_of::<T>()) };
    Work::new(collective, &[], data).reducing(reducer)
}

fn digest_of<'a>(tensors: impl Iterator<Item = (&'a str, usize)>) -> u64 {
    digest(tensors.flat_map(|(name, len)| [digest(name.bytes().map(u64::from)), len as u64]))
}

/// How our tensors differ from rank 0's, if they do.
fn differences(ours: &BTreeMap<&str, usize>, theirs: &Layout) -> Option<String> {
    let theirs = Map::from_iter(theirs.lengths());
    let changed = ours.iter().filter_map(|(name, len)| match theirs.get(name) {
        Some(other) if other == len => None,
        Some(other) => Some(format!("\"{name}\" of length {len} (rank 0 has {other})")),
        None => Some(format!("\"{name}\" (which rank 0 lacks)")),
    });
    let missing = theirs.keys().filter(|name| !ours.contains_key(*name));
    Some(list(changed.chain(missing.map(|name| format!("no \"{name}\" (which rank 0 has)")))))
        .filter(|words| !words.is_empty())
}
