//! Makes a collective, and checks it against what the ranks' inputs imply.

use fastrand::Rng;
use rankwise::{Gathered, half::bf16};

use crate::{
    api::{Started, World, call, plain, started},
    program::{Collective, Kind},
    values::{Model, assert_same, data, element, pairwise},
};

/// What any rank can work out about one call, without the library.
struct Inputs {
    call: Collective,
    size: usize,
}

impl Inputs {
    fn of<T: Model>(&self, rank: usize, len: usize) -> Vec<T> {
        data(self.call.id * 8 + rank, len)
    }

    /// The elements that `from` has for `to`. A quarter of the counts are zero.
    fn count(&self, from: usize, to: usize) -> usize {
        let mut rng = Rng::with_seed((self.call.id * 64 + from * 8 + to) as u64);
        if rng.u8(..4) == 0 { 0 } else { rng.usize(..=self.call.len) }
    }

    fn counts(&self, from: usize) -> Vec<usize> {
        (0..self.size).map(|to| self.count(from, to)).collect()
    }

    fn everyones<T: Model>(&self, counts: &[usize]) -> Vec<Vec<T>> {
        counts.iter().enumerate().map(|(rank, &count)| self.of(rank, count)).collect()
    }

    /// Block `index` of `rank`'s input, cut by `counts`.
    fn block<T: Model>(&self, rank: usize, counts: &[usize], index: usize) -> Vec<T> {
        span(counts, index).map(|at| element(self.call.id * 8 + rank, at)).collect()
    }

    fn blocks<T: Model>(&self, rank: usize, counts: &[usize]) -> Vec<Vec<T>> {
        (0..counts.len()).map(|index| self.block(rank, counts, index)).collect()
    }

    /// Block `index` of the reduction.
    fn reduced<T: Model>(&self, counts: &[usize], index: usize) -> Vec<T> {
        let blocks = Vec::from_iter((0..self.size).map(|rank| self.block::<T>(rank, counts, index)));
        let column = |at: usize| Vec::from_iter(blocks.iter().map(|block| block[at]));
        (0..counts[index]).map(|at| T::reduce(&column(at), self.call.op).unwrap()).collect()
    }

    /// `rank`'s input, with its own block of the reduction.
    fn reduced_in_place<T: Model>(&self, counts: &[usize], rank: usize) -> Vec<T> {
        let mut all = self.of(rank, counts.iter().sum());
        all[span(counts, rank)].copy_from_slice(&self.reduced(counts, rank));
        all
    }

    /// The reduction of the first `ranks`.
    fn prefix<T: Model>(&self, ranks: usize) -> Vec<T> {
        match ranks {
            0 => vec![T::identity(self.call.op); self.call.len],
            size => Self { size, ..*self }.reduced(&[self.call.len], 0),
        }
    }

    /// The lengths of the tensors of a call that takes several.
    fn tensors(&self) -> Vec<usize> {
        (0..4).map(|index| self.count(0, index)).collect()
    }

    fn text(&self, rank: usize) -> String {
        format!("{}:{rank}{}", self.call.id, "·".repeat(self.count(rank, 0)))
    }
}

fn span(counts: &[usize], index: usize) -> std::ops::Range<usize> {
    counts[..index].iter().sum()..counts[..=index].iter().sum()
}

fn parts<T: Model>(gathered: Gathered<T>) -> Vec<Vec<T>> {
    (0..gathered.counts().len()).map(|rank| gathered.part(rank).to_vec()).collect()
}

fn assert_parts<T: Model>(got: &[Vec<T>], expected: &[Vec<T>], call: Collective) {
    assert_eq!(got.len(), expected.len(), "{call:?}");
    for (got, expected) in got.iter().zip(expected) {
        assert_same(got, expected, call);
    }
}

/// Returns the started call if `start`, and otherwise checks the result at once.
pub fn run<T: Model>(world: &mut World, call: Collective, start: bool) -> Option<Started> {
    let (rank, size) = (plain!(world.rank()), plain!(world.size()));
    let (inputs, Collective { op, root, len, .. }) = (Inputs { call, size }, call);
    let (equal, counts) = (vec![len; size], inputs.counts(0));
    let total = counts.iter().sum();
    let own = |len| inputs.of::<T>(rank, len);
    // Outputs start with other data than any rank's input.
    let blank = |len| inputs.of::<T>(size, len);
    let at_root = |parts: Vec<Vec<T>>| if rank == root { parts } else { Vec::new() };

    // Both forms give `$result` the same shape, which `$parts` turns into the slices to compare.
    macro_rules! either {
        ($ordinary:expr, $name:ident $arguments:tt, |$result:pat_param| $parts:expr, $expected:expr) => {{
            let expected: Vec<Vec<T>> = $expected;
            if start {
                let pending = plain!(world.$name $arguments);
                return Some(started(pending, move |$result| assert_parts(&$parts, &expected, call)));
            }
            let $result = $ordinary;
            assert_parts(&$parts, &expected, call);
        }};
    }
    // A call that works in one buffer, or in a list of them.
    macro_rules! in_place {
        (list $buffers:expr, $name:ident | $start:ident ($($argument:expr),*), $expected:expr) => {{
            let mut buffers = $buffers;
            either!(
                call!(world.$name(&mut buffers, $($argument),*)).map(|()| buffers).unwrap(),
                $start(buffers, $($argument),*), |buffers| buffers, $expected
            )
        }};
        ($buffer:expr, $name:ident | $start:ident ($($argument:expr),*), $expected:expr) => {{
            let mut buffer = $buffer;
            either!(
                call!(world.$name(&mut buffer, $($argument),*)).map(|()| buffer).unwrap(),
                $start(buffer, $($argument),*), |buffer| [buffer], vec![$expected]
            )
        }};
    }
    // A call that fills a list of outputs with these lengths.
    macro_rules! into_list {
        ($input:expr, $lens:expr, $name:ident | $start:ident ($($argument:expr),*), $expected:expr) => {{
            let (input, mut outputs) = ($input, inputs.blocks::<T>(size, $lens));
            either!(
                call!(world.$name(&input, &mut outputs, $($argument),*)).map(|()| ((), outputs)).unwrap(),
                $start(input, outputs, $($argument),*), |(_, outputs)| outputs, $expected
            )
        }};
    }
    // A call that fills an output, with some arguments before that and some after.
    macro_rules! into {
        ($input:expr, $len:expr, $name:ident | $start:ident ($($before:expr)?; $($after:expr),*), $expected:expr) => {{
            let (input, mut output) = ($input, blank($len));
            either!(
                call!(world.$name(&input, $($before,)? &mut output, $($after),*)).map(|()| ((), output)).unwrap(),
                $start(input, $($before,)? output, $($after),*), |(_, output)| [output], vec![$expected]
            )
        }};
    }
    // A call that allocates its result.
    macro_rules! returning {
        ($input:expr, $name:ident | $start:ident ($($argument:expr),*), $parts:expr, $expected:expr) => {{
            let input = $input;
            either!(
                ((), call!(world.$name(&input, $($argument),*)).unwrap()),
                $start(input, $($argument),*), |(_, result)| $parts(result), $expected
            )
        }};
    }
    let column = Vec::from_iter((0..size).map(|from| inputs.count(from, rank)));
    let exchanged = || Vec::from_iter((0..size).map(|from| inputs.block(from, &inputs.counts(from), rank)));
    let ours = inputs.counts(rank);

    match call.kind {
        Kind::Barrier => either!(call!(world.barrier()).unwrap(), start_barrier(), |()| [], vec![]),
        Kind::Broadcast => in_place!(own(len), broadcast | start_broadcast(root), inputs.of(root, len)),
        Kind::Allreduce => in_place!(own(len), allreduce | start_allreduce(op), inputs.reduced(&[len], 0)),
        Kind::AllreduceOne => {
            let result = call!(world.allreduce_one(own(1)[0], op)).unwrap();
            assert_same(&[result], &inputs.reduced(&[1], 0), call);
        }
        Kind::AllreduceMany => {
            let lens = inputs.tensors();
            let expected = (0..lens.len()).map(|at| inputs.reduced(&lens, at)).collect();
            in_place!(list inputs.blocks::<T>(rank, &lens), allreduce_many | start_allreduce_many(op), expected)
        }
        Kind::Reduce => {
            let expected = if rank == root { inputs.reduced(&[len], 0) } else { blank(len) };
            into!(own(len), len, reduce | start_reduce(; op, root), expected)
        }
        Kind::ReduceScatter => {
            into!(own(size * len), len, reduce_scatter | start_reduce_scatter(; op), inputs.reduced(&equal, rank))
        }
        Kind::ReduceScatterv => {
            let expected = inputs.reduced(&counts, rank);
            into!(own(total), counts[rank], reduce_scatterv | start_reduce_scatterv(&counts; op), expected)
        }
        Kind::Allgather => {
            assert_same(
                &call!(world.allgather(&own(len))).unwrap(),
                &inputs.everyones(&equal).concat(),
                call,
            );
        }
        Kind::AllgatherInto => {
            into!(own(len), size * len, allgather_into | start_allgather(;), inputs.everyones(&equal).concat())
        }
        Kind::Allgatherv => {
            returning!(own(counts[rank]), allgatherv | start_allgatherv(), parts, inputs.everyones(&counts))
        }
        Kind::AllgathervInto => {
            let expected = inputs.everyones(&counts).concat();
            into!(own(counts[rank]), total, allgatherv_into | start_allgatherv_into(&counts;), expected)
        }
        Kind::AllgathervInPlace => {
            let mut all = blank(total);
            all[span(&counts, rank)].copy_from_slice(&own(counts[rank]));
            in_place!(
                all,
                allgatherv_in_place | start_allgatherv_in_place(&counts),
                inputs.everyones(&counts).concat()
            )
        }
        Kind::Gather => {
            let expected = at_root(vec![inputs.everyones(&equal).concat()]);
            returning!(own(len), gather | start_gather(root), Vec::from_iter, expected)
        }
        Kind::Gatherv => {
            let parts = |gathered: Option<_>| gathered.map(parts).unwrap_or_default();
            returning!(
                own(counts[rank]),
                gatherv | start_gatherv(root),
                parts,
                at_root(inputs.everyones(&counts))
            )
        }
        Kind::Scatter => {
            let input = own(if rank == root { size * len } else { 0 });
            into!(input, len, scatter | start_scatter(; root), inputs.block(root, &equal, rank))
        }
        Kind::Scatterv => {
            let (input, given) = if rank == root { (own(total), &counts[..]) } else { (Vec::new(), &[][..]) };
            let parts = |block| [block];
            returning!(
                input,
                scatterv | start_scatterv(given, root),
                parts,
                vec![inputs.block(root, &counts, rank)]
            )
        }
        Kind::Alltoall => {
            let expected = (0..size).flat_map(|from| inputs.block(from, &equal, rank)).collect();
            into!(own(size * len), size * len, alltoall | start_alltoall(;), expected)
        }
        Kind::Alltoallv => {
            returning!(own(ours.iter().sum()), alltoallv | start_alltoallv(&ours), parts, exchanged())
        }
        Kind::AlltoallvInto => {
            let (input, len) = (own(ours.iter().sum()), column.iter().sum());
            into!(input, len, alltoallv_into | start_alltoallv_into(&ours; &column), exchanged().concat())
        }
        Kind::AllreduceInto => {
            into!(own(len), len, allreduce_into | start_allreduce_into(; op), inputs.reduced(&[len], 0))
        }
        Kind::Scan => in_place!(own(len), scan | start_scan(op), inputs.prefix(rank + 1)),
        Kind::Exscan => in_place!(own(len), exscan | start_exscan(op), inputs.prefix(rank)),
        Kind::AllgatherInPlace => {
            let (mut all, expected) = (blank(size * len), inputs.everyones(&equal).concat());
            all[span(&equal, rank)].copy_from_slice(&own(len));
            in_place!(all, allgather_in_place | start_allgather_in_place(), expected)
        }
        Kind::GatherInto => {
            let expected = if rank == root { inputs.everyones(&equal).concat() } else { blank(size * len) };
            into!(own(len), size * len, gather_into | start_gather_into(; root), expected)
        }
        Kind::GathervInto => {
            let expected = if rank == root { inputs.everyones(&counts).concat() } else { blank(total) };
            into!(own(counts[rank]), total, gatherv_into | start_gatherv_into(&counts; root), expected)
        }
        Kind::ScattervInto => {
            let expected = inputs.block(root, &counts, rank);
            into!(own(total), counts[rank], scatterv_into | start_scatterv_into(&counts; root), expected)
        }
        Kind::ReduceInPlace => {
            let expected = if rank == root { inputs.reduced(&[len], 0) } else { own(len) };
            in_place!(own(len), reduce_in_place | start_reduce_in_place(op, root), expected)
        }
        Kind::ReduceScatterInPlace => {
            let expected = inputs.reduced_in_place(&equal, rank);
            in_place!(own(size * len), reduce_scatter_in_place | start_reduce_scatter_in_place(op), expected)
        }
        Kind::ReduceScattervInPlace => {
            let expected = inputs.reduced_in_place(&counts, rank);
            in_place!(
                own(total),
                reduce_scatterv_in_place | start_reduce_scatterv_in_place(&counts, op),
                expected
            )
        }
        Kind::AllgatherList => {
            into_list!(
                own(counts[rank]),
                &counts,
                allgather_list | start_allgather_list(),
                inputs.everyones(&counts)
            )
        }
        Kind::AllgatherListInPlace => {
            let (mut all, expected) = (inputs.blocks(size, &equal), inputs.everyones(&equal));
            all[rank] = own(len);
            in_place!(list all, allgather_list_in_place | start_allgather_list_in_place(), expected)
        }
        Kind::ReduceScatterList => {
            let (blocks, expected) = (inputs.blocks::<T>(rank, &equal), inputs.reduced(&equal, rank));
            into!(blocks, len, reduce_scatter_list | start_reduce_scatter_list(; op), expected)
        }
        Kind::ReduceScatterListInPlace => {
            let [blocks, mut expected] = [(); 2].map(|()| inputs.blocks::<T>(rank, &counts));
            expected[rank] = inputs.reduced(&counts, rank);
            in_place!(list blocks, reduce_scatter_list_in_place | start_reduce_scatter_list_in_place(op), expected)
        }
        Kind::GatherList => {
            let expected = if rank == root { inputs.everyones(&equal) } else { inputs.blocks(size, &equal) };
            into_list!(own(len), &equal, gather_list | start_gather_list(root), expected)
        }
        Kind::ScatterList => {
            let blocks = at_root(inputs.blocks(rank, &equal));
            into!(blocks, len, scatter_list | start_scatter_list(; root), inputs.block(root, &equal, rank))
        }
        Kind::AlltoallList => {
            into_list!(
                inputs.blocks::<T>(rank, &ours),
                &column,
                alltoall_list | start_alltoall_list(),
                exchanged()
            )
        }
        Kind::ReduceScatterToF32 => return widening(world, &inputs, &equal, start),
        Kind::ReduceScattervToF32 => return widening(world, &inputs, &counts, start),
        Kind::BroadcastValue | Kind::AllgatherValue | Kind::AllreduceWith => {
            return values(world, &inputs, start);
        }
    }
    None
}

fn widening(world: &mut World, inputs: &Inputs, counts: &[usize], start: bool) -> Option<Started> {
    let (rank, call) = (plain!(world.rank()), inputs.call);
    let blocks = Vec::from_iter((0..inputs.size).map(|from| inputs.block::<bf16>(from, counts, rank)));
    let column = |at: usize| Vec::from_iter(blocks.iter().map(|block| block[at].to_f32()));
    let expected = Vec::from_iter((0..counts[rank]).map(|at| f32::reduce(&column(at), call.op).unwrap()));
    let input = inputs.of::<bf16>(rank, counts.iter().sum());
    let mut output = inputs.of::<f32>(inputs.size, counts[rank]);
    let is_equal = call.kind == Kind::ReduceScatterToF32;
    if start {
        let pending = match is_equal {
            true => plain!(world.start_reduce_scatter_to_f32(input, output, call.op)),
            false => plain!(world.start_reduce_scatterv_to_f32(input, counts, output, call.op)),
        };
        return Some(started(pending, move |(_, output)| assert_same(&output, &expected, call)));
    }
    match is_equal {
        true => call!(world.reduce_scatter_to_f32(&input, &mut output, call.op)).unwrap(),
        false => call!(world.reduce_scatterv_to_f32(&input, counts, &mut output, call.op)).unwrap(),
    }
    assert_same(&output, &expected, call);
    None
}

fn values(world: &mut World, inputs: &Inputs, start: bool) -> Option<Started> {
    let Collective { kind, root, .. } = inputs.call;
    let all = Vec::from_iter((0..inputs.size).map(|rank| inputs.text(rank)));
    let mut own = inputs.text(plain!(world.rank()));
    // The brackets show the order of combining.
    let join = |left: String, right: String| format!("({left} {right})");
    let expected = match kind {
        Kind::BroadcastValue => vec![all[root].clone()],
        Kind::AllgatherValue => all,
        _ => vec![pairwise(&all, &join)],
    };
    let check = move |got: Vec<String>| assert!(got == expected, "{kind:?} gave {got:.40?}");
    if start {
        return Some(match kind {
            Kind::BroadcastValue => {
                started(plain!(world.start_broadcast_value(own, root)), move |got| check(vec![got]))
            }
            Kind::AllgatherValue => {
                started(plain!(world.start_allgather_value(own)), move |(_, got)| check(got))
            }
            _ => started(plain!(world.start_allreduce_with(own, join)), move |got| check(vec![got])),
        });
    }
    check(match kind {
        Kind::BroadcastValue => call!(world.broadcast_value(&mut own, root)).map(|()| vec![own]).unwrap(),
        Kind::AllgatherValue => call!(world.allgather_value(own)).unwrap(),
        _ => vec![call!(world.allreduce_with(own, join)).unwrap()],
    });
    None
}

/// Registers buckets and takes two steps with them. Each rank lists and marks the tensors in its own order.
pub fn buckets<T: Model>(world: &mut World, call: Collective) {
    let (rank, inputs) = (plain!(world.rank()), Inputs { call, size: plain!(world.size()) });
    let lens = inputs.tensors();
    let mut rng = Rng::with_seed((call.id * 8 + rank) as u64);
    let mut order = Vec::from_iter(0..lens.len());
    rng.shuffle(&mut order);
    let tensors = Vec::from_iter(order.iter().map(|&at| (at.to_string(), lens[at])));
    let bytes = 1 + call.len * size_of::<T>();
    let mut buckets = if rng.bool() {
        call!(world.register_buckets::<T>(&tensors, call.op, bytes)).unwrap()
    } else {
        plain!(world.start_register_buckets::<T>(&tensors, call.op, bytes)).wait().unwrap()
    };
    // The second step's data lies after the first's.
    let both = lens.repeat(2);
    for first in [0, lens.len()] {
        rng.shuffle(&mut order);
        for &at in &order {
            buckets.get_mut(&at.to_string()).unwrap().copy_from_slice(&inputs.block(rank, &both, first + at));
            plain!(world.mark_ready(&mut buckets, &at.to_string())).unwrap();
        }
        call!(world.finish_buckets(&mut buckets)).unwrap();
        for &at in &order {
            assert_same(buckets.get(&at.to_string()).unwrap(), &inputs.reduced(&both, first + at), call);
        }
    }
}
