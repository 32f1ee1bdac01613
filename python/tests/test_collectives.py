"""Every call of `torch.distributed`, against results worked out in one process."""

import functools
import itertools
import resource
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from ranks import await_file, data, meet, run, same, wait
from torch import Tensor
from torch.distributed import ReduceOp

from rankwise._torch.tensors import export

INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES = [*INTEGERS, *FLOATS, torch.bool, torch.complex64, torch.complex128]


def with_gaps(tensor: Tensor) -> Tensor:
    return tensor.new_zeros(*tensor.shape, 3)[..., 1].copy_(tensor)


LAYOUTS: list[Callable[[Tensor], Tensor]] = [
    torch.clone,
    with_gaps,
    lambda tensor: tensor.T.contiguous().T,
    lambda tensor: torch.cat([tensor, tensor], dim=1)[:, : tensor.shape[1]],
]


def every_collective(dtype: torch.dtype, rows: int, layout: Callable[[Tensor], Tensor], async_op: bool) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    root = size - 1

    def call(function: Callable[..., Any], *arguments: object, **named: object) -> None:
        work = function(*arguments, **named, async_op=async_op)
        if async_op:
            work.wait()

    def zeros(rows: int) -> Tensor:
        return layout(torch.zeros(rows, 3, dtype=dtype))

    wholes = [data(other, size * rows, 3, dtype=dtype) for other in range(size)]
    blocks = [list(whole.tensor_split(size)) for whole in wholes]
    total = functools.reduce(torch.add, wholes)

    call(dist.broadcast, tensor := layout(wholes[rank].clone()), root)
    same(tensor, wholes[root])
    call(dist.all_reduce, tensor := layout(wholes[rank].clone()))
    same(tensor, total)
    call(dist.reduce, tensor := layout(wholes[rank].clone()), root)
    same(tensor, total if rank == root else wholes[rank])

    call(dist.all_gather, parts := [zeros(size * rows) for _ in range(size)], layout(wholes[rank]))
    same(parts, wholes)
    call(dist.all_gather_single, tensor := zeros(size * size * rows), layout(wholes[rank]))
    same(tensor, torch.cat(wholes))
    call(dist.reduce_scatter_single, tensor := zeros(rows), layout(wholes[rank]))
    same(tensor, total.tensor_split(size)[rank])
    call(dist.reduce_scatter, tensor := zeros(rows), [layout(block) for block in blocks[rank]])
    same(tensor, total.tensor_split(size)[rank])

    parts = [zeros(size * rows) for _ in range(size)]
    call(dist.gather, layout(wholes[rank]), parts if rank == root else None, root)
    if rank == root:
        same(parts, wholes)
    call(dist.scatter, tensor := zeros(rows), [layout(block) for block in blocks[root]] if rank == root else None, root)
    same(tensor, blocks[root][rank])

    received = [theirs[rank] for theirs in blocks]
    call(dist.all_to_all_single, tensor := zeros(size * rows), layout(wholes[rank]))
    same(tensor, torch.cat(received))
    call(dist.all_to_all, parts := [zeros(rows) for _ in range(size)], [layout(block) for block in blocks[rank]])
    same(parts, received)

    receive = dist.irecv(tensor := zeros(size * rows), (rank - 1) % size)
    wait(dist.isend(layout(wholes[rank]), (rank + 1) % size))
    wait(receive)
    same(tensor, wholes[rank - 1])
    call(dist.barrier)


@pytest.mark.parametrize(("size", "transport"), [(1, "auto"), (2, "tcp"), (3, "shm")])
def test_every_collective_takes_every_dtype_length_and_layout(size: int, transport: str) -> None:
    def body(_rank: int, _folder: Path) -> None:
        for dtype, layout, async_op in itertools.product(DTYPES, LAYOUTS, [False, True]):
            every_collective(dtype, 2, layout, async_op)
        for rows, layout, async_op in itertools.product([0, 30_000], LAYOUTS[:2], [False, True]):
            every_collective(torch.float32, rows, layout, async_op)

    run(size, body, transport=transport)


def test_every_operator() -> None:
    def body(rank: int, _folder: Path) -> None:
        cases: list[tuple[Any, Any, list[torch.dtype]]] = [
            (ReduceOp.PRODUCT, torch.mul, [*INTEGERS, *FLOATS, torch.bool]),
            (ReduceOp.MIN, torch.minimum, [*INTEGERS, *FLOATS, torch.bool]),
            (ReduceOp.MAX, torch.maximum, [*INTEGERS, *FLOATS, torch.bool]),
            (ReduceOp.BAND, torch.bitwise_and, [*INTEGERS, torch.bool]),
            (ReduceOp.BOR, torch.bitwise_or, [*INTEGERS, torch.bool]),
            (ReduceOp.BXOR, torch.bitwise_xor, [*INTEGERS, torch.bool]),
            (ReduceOp.AVG, lambda one, other: (one + other) / 2, [*FLOATS, torch.complex64]),
        ]
        for op, combine, dtypes in cases:
            for dtype in dtypes:
                dist.all_reduce(tensor := data(rank, 50, dtype=dtype), op)
                same(tensor, combine(data(0, 50, dtype=dtype), data(1, 50, dtype=dtype)))
        dist.broadcast(tensor := data(rank, 50, dtype=torch.float8_e4m3fn), 1)
        same(tensor.float(), data(1, 50))

    run(2, body)


def test_tensors_may_alias_each_other() -> None:
    def body(rank: int, _folder: Path) -> None:
        wholes = [data(other, 3, 40_000) for other in range(3)]
        total = wholes[0] + wholes[1] + wholes[2]
        # Each rank's own block, another one, and its own on rank 0 alone.
        for rows in [[0, 1, 2], [1, 2, 0], [0, 0, 0]]:
            tensor = wholes[rank].clone()
            dist.all_gather_single(tensor.view(-1), tensor[rows[rank]])
            same(tensor, torch.stack([whole[row] for whole, row in zip(wholes, rows, strict=True)]))
            tensor = wholes[rank].clone()
            dist.reduce_scatter_single(tensor[rows[rank]], tensor.view(-1))
            same(tensor, wholes[rank].index_copy(0, torch.tensor([rows[rank]]), total[rank][None]))
            blocks = [row.clone() for row in wholes[rank]]
            dist.all_gather(blocks, blocks[rows[rank]])
            same(blocks, [whole[row] for whole, row in zip(wholes, rows, strict=True)])
            blocks = [row.clone() for row in wholes[rank]]
            dist.reduce_scatter(blocks[rows[rank]], blocks)
            same(blocks, [total[rank] if row == rows[rank] else wholes[rank][row] for row in range(3)])
        dist.reduce_scatter(tensor := wholes[rank][0].clone(), [tensor] * 3)
        same(tensor, total[0])
        dist.all_gather([tensor := wholes[rank][0].clone()] * 3, tensor)
        same(tensor, wholes[2][0])
        dist.all_to_all(blocks := [row.clone() for row in wholes[rank]], blocks)
        same(blocks, [whole[rank] for whole in wholes])
        dist.all_to_all_single(tensor := wholes[rank].clone(), tensor)
        same(tensor, torch.stack([whole[rank] for whole in wholes]))
        tensor = wholes[rank].clone()
        dist.all_reduce_coalesced([tensor, tensor[1], tensor])
        same(tensor, total)
        # Of outputs that overlap, the later one stays.
        for parts in [[slice(0, 4), slice(2, 6), slice(4, 8)], [slice(0, 8, 2), slice(5, 9), slice(8, 12)]]:
            tensor, expected = torch.zeros(12), torch.zeros(12)
            dist.all_gather([tensor[part] for part in parts], wholes[rank][0, :4])
            for part, whole in zip(parts, wholes, strict=True):
                expected[part] = whole[0, :4]
            same(tensor, expected)
        dist.all_gather_single(tensor := torch.zeros(12), torch.tensor([float(rank)]).expand(4))
        same(tensor, torch.arange(3.0).repeat_interleave(4))

    run(3, body)


def test_contiguous_tensors_are_not_copied() -> None:
    def peak_bytes() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    def body(rank: int, _folder: Path) -> None:
        whole, other = torch.ones(2, 16 << 20), torch.ones(2, 16 << 20)
        blocks, others = [row.clone() for row in whole], [row.clone() for row in whole]
        before = peak_bytes()
        for async_op, own in itertools.product([False, True], [others[0], blocks[rank]]):
            dist.all_gather(blocks, own, async_op=async_op)
            dist.reduce_scatter(own, blocks, async_op=async_op)
            dist.gather(others[0], blocks if rank == 0 else None, 0, async_op=async_op)
            dist.scatter(others[0], blocks if rank == 1 else None, 1, async_op=async_op)
            dist.all_to_all(others, blocks, async_op=async_op)
        dist.all_reduce(whole)
        dist.reduce(whole, 1)
        wait(dist.broadcast(whole, 0, async_op=True))
        dist.all_gather_single(whole.view(-1), whole[rank])
        dist.all_gather(list(whole), other[0])
        dist.reduce_scatter_single(whole[rank], whole.view(-1))
        dist.all_to_all_single(other, whole, [1, 1], [1, 1])
        dist.send(whole, 1) if rank == 0 else dist.recv(whole, 0)
        assert peak_bytes() - before < whole[0].nbytes // 2

    run(2, body)


def test_parts_of_different_lengths() -> None:
    def body(rank: int, _folder: Path) -> None:
        dist.all_gather(parts := [torch.zeros(other, 2) for other in range(3)], data(rank, rank, 2))
        same(parts, [data(other, other, 2) for other in range(3)])
        dist.reduce_scatter(tensor := torch.zeros(rank), [data(rank, other) for other in range(3)])
        same(tensor, data(0, rank) + data(1, rank) + data(2, rank))
        rows = [rank + other for other in range(3)]
        sent = torch.cat([data(10 * rank + other, count, 2) for other, count in enumerate(rows)])
        dist.all_to_all_single(tensor := torch.zeros(sum(rows), 2), sent, rows, rows)
        same(tensor, torch.cat([data(10 * other + rank, count, 2) for other, count in enumerate(rows)]))

    run(3, body)


def test_started_calls_end_in_order_and_give_futures() -> None:
    def body(rank: int, folder: Path) -> None:
        tensors = [with_gaps(data(rank, count)) for count in (1, 100_000, 7)]
        totals = [data(0, count) + data(1, count) for count in (1, 100_000, 7)]
        if rank == 1:
            await_file(folder / "started")
        works: list[Any] = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
        if rank == 0:
            assert not works[0].is_completed()

        def reduce_again(future: Any) -> Any:
            work: Any = dist.all_reduce(future.value()[0].clone(), async_op=True)
            return work.get_future().wait()[0]

        twice = works[2].get_future().then(reduce_again)
        (folder / "started").touch()
        same(twice.wait(), 2 * totals[2])
        # Nobody has waited for the first two.
        same(tensors, totals)
        assert works[0].is_completed()

    run(2, body)


def test_messages_match_by_tag_and_from_any_rank() -> None:
    def body(rank: int, _folder: Path) -> None:
        right, left = (rank + 1) % 3, (rank - 1) % 3
        inboxes = [torch.zeros(200_000) for _ in range(2)]
        calls = [dist.P2POp(dist.irecv, inboxes[tag], left, tag=tag) for tag in (0, 1)]
        calls += [dist.P2POp(dist.isend, data(rank + 10 * tag, 200_000), right, tag=tag) for tag in (1, 0)]
        for work in dist.batch_isend_irecv(calls):
            work.wait()
        same(inboxes, [data(left, 200_000), data(left + 10, 200_000)])

        # A thread listens while the main one makes collectives.
        senders: list[int] = []
        listener = threading.Thread(target=lambda: senders.append(dist.recv(inboxes[0], tag=7)))
        listener.start()
        dist.barrier()
        dist.send(data(rank + 20, 200_000), right, tag=7)
        listener.join()
        assert senders == [left]
        same(inboxes[0], data(left + 20, 200_000))

    run(3, body)


def test_groups_objects_and_functional_collectives() -> None:
    def body(rank: int, _folder: Path) -> None:
        for _ in range(3):
            ends: Any = dist.new_group([0, 2])
            if rank != 1:
                names: list[object] = [None, None]
                dist.all_gather_object(names, {"rank": "x" * rank}, ends)
                assert names == [{"rank": ""}, {"rank": "xx"}]
                dist.broadcast(tensor := data(rank, 5), 2, ends)
                same(tensor, data(2, 5))
                dist.destroy_process_group(ends)

        world: Any = dist.group.WORLD
        total = data(0, 6) + data(1, 6) + data(2, 6)
        lazy = functional.all_reduce(data(rank, 6), "sum", world)
        dist.all_reduce(lazy)
        same(lazy + 0, 3 * total)
        gathered = functional.all_gather_into_tensor_coalesced([data(rank, 2), data(rank, 3)], world)
        same([part + 0 for part in gathered], [torch.cat([data(r, count) for r in range(3)]) for count in (2, 3)])
        parts = functional.reduce_scatter_tensor_coalesced([data(rank, 6)] * 2, "sum", [0, 0], world)
        same([part + 0 for part in parts], [total.chunk(3)[rank]] * 2)

        # A process group's own short forms.
        wait(world.allreduce(tensor := data(rank, 6)))
        same(tensor, total)
        wait(world.reduce(tensor := data(rank, 6), 1, ReduceOp.MAX))
        same(tensor, data(0, 6).maximum(data(1, 6)).maximum(data(2, 6)) if rank == 1 else data(rank, 6))
        wait(world.broadcast(tensor := data(rank, 6), root=2))
        same(tensor, data(2, 6))
        wait(world.allgather(input_tensor=data(rank, 6), output_tensors=(outputs := list(torch.zeros(3, 6)))))
        same(outputs, [data(other, 6) for other in range(3)])
        opts = dist.AllreduceOptions()
        opts.asyncOp = False
        same(world.allreduce([data(rank, 6)], opts).get_future().wait(), [total])

    run(3, body)


def test_pytorchs_own_code_can_wait_for_a_started_call() -> None:
    def body(rank: int, folder: Path) -> None:
        if rank == 1:
            await_file(folder / "started")
            time.sleep(0.2)
        with functional.allow_inflight_collective_as_graph_input_ctx():
            dist.all_reduce(tensor := data(rank, 4), async_op=True)
            (folder / "started").touch()
            same(functional.wait_tensor(tensor), data(0, 4) + data(1, 4))
            wait(dist.all_reduce(tensor, async_op=True))
        assert torch._C._distributed_c10d._get_work_registry_size() == 0

        work: Any = dist.all_reduce(tensor := data(rank, 4), async_op=True)
        work = work.boxed()
        dist.Work.unbox(work).wait()
        same(tensor, data(0, 4) + data(1, 4))

    run(2, body)


def test_a_callback_may_wait_for_a_later_future_and_callbacks_start_calls_in_order() -> None:
    def body(rank: int, folder: Path) -> None:
        def start(value: float) -> Any:
            work: Any = dist.all_reduce(torch.tensor([value]), async_op=True)
            return work.get_future()

        def slow(_: object) -> Any:
            time.sleep(0.2 * rank)
            return start(10.0).wait()

        # In turn each rank has set its callbacks before its calls can end.
        for first in (0, 1):
            if rank != first:
                await_file(folder / f"wait{first}")
            early, late = start(1.0), start(2.0)
            if rank == first:
                waited = early.then(lambda _, late=late: late.wait())
                (folder / f"wait{first}").touch()
                same(waited.wait(), [torch.tensor([4.0])])
            dist.barrier()

        if rank == 0:
            await_file(folder / "order")
            sums = [start(value).wait() for value in (1.0, 2.0, 3.0, 10.0, 20.0)][3:]
        else:
            one, two, three = start(1.0), start(2.0), start(3.0)
            futures = [one.then(lambda _: slow(three.wait())), two.then(lambda _: start(20.0).wait())]
            (folder / "order").touch()
            sums = [future.wait() for future in futures]
        assert [total.item() for (total,) in sums] == [20.0, 40.0]

    run(2, body)


def test_only_the_outputs_of_a_call_that_succeeds_are_written() -> None:
    def body(rank: int, folder: Path) -> None:
        data(rank, 6).numpy().tofile(path := folder / str(rank))
        mapped = numpy.memmap(path, "f4", "r+" if rank else "r").reshape(2, 3)
        with warnings.catch_warnings(action="ignore"):
            dist.broadcast(tensor := torch.from_numpy(mapped).T, 0)
        same(tensor, data(0, 6).view(2, 3).T)

        outputs = [with_gaps(data(7, 2 + rank)) for _ in range(2)]
        with pytest.raises(RuntimeError, match="disagree"):
            wait(dist.all_gather(outputs, torch.ones(2 + rank), async_op=rank == 0))
        same(outputs, [data(7, 2 + rank)] * 2)
        meet(folder, "failed", rank, 2)

    run(2, body)


def test_the_profiler_shows_calls_with_their_shapes() -> None:
    def body(_rank: int, _folder: Path) -> None:
        with torch.profiler.profile(record_shapes=True) as profile:
            dist.all_reduce(torch.ones(2, 3))
            wait(dist.all_gather_single(torch.ones(8), torch.ones(4), async_op=True))
        events = [(event.name, event.input_shapes) for event in profile.events() or [] if "rankwise" in event.name]
        assert events == [("rankwise:all_reduce", [[2, 3]]), ("rankwise:all_gather", [[4]])]

    run(2, body)


def test_what_is_unsupported_is_an_error_that_breaks_nothing() -> None:
    def body(rank: int, _folder: Path) -> None:
        ones = torch.ones(2)
        mistakes: list[tuple[Callable[[], object], str]] = [
            (lambda: dist.broadcast(ones.to_sparse(), 0), "(?i)sparse"),
            (lambda: dist.all_reduce(ones.to_sparse(), ReduceOp.MAX), "only with ReduceOp.SUM"),
            (lambda: dist.all_reduce(ones.long(), ReduceOp.AVG), "cannot reduce integers"),
            (lambda: dist.all_reduce(ones, ReduceOp.BOR), "cannot reduce floats"),
            (lambda: dist.all_reduce(ones, dist._make_nccl_premul_sum(2.0)), "PREMUL_SUM"),
            (lambda: dist.reduce(ones.to(torch.cfloat), 0, ReduceOp.PRODUCT), "complex"),
            (lambda: dist.all_gather([torch.ones(4)], ones), "1 arrays for 2 ranks"),
            (lambda: dist.all_gather([ones] * 3, ones), "3 arrays for 2 ranks"),
            (lambda: dist.all_gather_single(torch.ones(4).double(), ones), "same dtype"),
            (lambda: dist.broadcast(ones, 2), "the root is 2"),
            (lambda: dist.all_to_all_single(torch.ones(3, 2), torch.ones(3, 2)), "rows do not divide equally"),
            (lambda: dist.reduce_scatter_single(ones[:1] * 1j, (ones * 1j).conj()), "resolve_conj"),
            (lambda: dist.all_reduce((ones * 1j).conj().imag, ReduceOp.MAX), "resolve_neg"),
            (lambda: export(ones.to("meta")), "on the CPU, but this one is torch.strided on meta"),
        ]
        for mistake, words in mistakes:
            with pytest.raises((ValueError, TypeError, RuntimeError), match=words):
                mistake()
        dist.all_reduce(tensor := data(rank, 4, 5).to_sparse(1))
        same(tensor.to_dense(), data(0, 4, 5) + data(1, 4, 5))

    run(2, body)
