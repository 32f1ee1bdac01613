//! Gradient buckets.

mod calls;

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    ops::Range,
    sync::Weak,
};

use super::arguments::{self, Checked};
use crate::{
    Element, Error, ErrorKind, Op, Pending, Result,
    client::comm::Comm,
    engine::Work,
    ordered::{Map, sort, sort_by_key},
    reduce::{Reducer, type_of},
    schedule::{Collective, Widths},
    signature::digest,
    text::{escape, list},
};

/// The storage of a model's gradients, which are reduced a bucket at a time while the backward pass goes on.
///
/// In each step, write every tensor through [`get_mut`](Self::get_mut) and pass it to [`World::mark_ready`](crate::World::mark_ready).
/// After [`World::finish_buckets`](crate::World::finish_buckets), [`get`](Self::get) gives the results, with the bits of [`World::allreduce`](crate::World::allreduce).
///
/// Buckets outlast an error, and serve the world that a [`shrink`](crate::World::shrink) makes. The next write or mark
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

fn invalid(why: String) -> Error {
    Error::new(ErrorKind::InvalidArgument, escape(&why))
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
