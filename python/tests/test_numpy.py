"""`rankwise.World`."""

import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from ranks import fails, spawn

import rankwise


def run(size: int, body: Callable[[rankwise.World], None]) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def rank_main(rank: int, _folder: Path) -> None:
        os.environ.update(RANKWISE_RANK=str(rank), RANKWISE_SIZE=str(size), RANKWISE_ADDR=address)
        body(rankwise.World(timeout=90))

    spawn(size, rank_main)


def equal(actual: Any, expected: Any) -> None:
    assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("size", [1, 3])
def test_every_call(size: int) -> None:
    def body(world: rankwise.World) -> None:
        rank, root = world.rank, size - 1
        assert (world.size, world.local_rank, world.local_size) == (size, rank, size)
        for dtype in ["u1", "i2", "u4", "i8", "f2", "f4", "f8", "c16"]:
            # The rows run backwards, with gaps.
            arrays = [
                np.random.default_rng(r).integers(0, 9, (2 * size, 8)).astype(dtype)[::-1, ::2] for r in range(size)
            ]
            ours, total = arrays[rank], np.sum(arrays, axis=0, dtype=dtype)
            equal(world.allgather(ours), np.stack(arrays))
            for other, part in enumerate(world.allgatherv(ours[:rank])):
                equal(part, arrays[other][:other])
            equal(world.gather(ours, root), np.stack(arrays) if rank == root else None)
            equal(world.reduce(ours, root=root), total if rank == root else None)
            equal(world.reduce_scatter(ours), np.split(total, size)[rank])
            equal(world.alltoall(ours), np.concatenate([np.split(array, size)[rank] for array in arrays]))
            world.scatter(ours if rank == root else None, part := np.empty((2, 4), dtype), root)
            equal(part, np.split(arrays[root], size)[rank])
            world.send(ours, (rank + 1) % size, tag=3)
            array = np.empty_like(ours)
            assert world.recv(array, tag=3) == (rank - 1) % size
            equal(array, arrays[rank - 1])
            world.broadcast(array := ours.copy(order="F"), root)
            equal(array, arrays[root])
            world.allreduce(ours)
            equal(ours, total)
        equal(world.allgather(rank), np.arange(size))
        equal(world.allgather(np.frombuffer(bytes([rank]), "u1")), np.arange(size, dtype="u1")[:, None])
        world.allreduce(unaligned := np.frombuffer(bytearray(b"\0" + np.float64(rank).tobytes()), offset=1), "max")
        equal(unaligned, [size - 1.0])
        world.barrier()
        world.close()

    run(size, body)


def test_complex_numbers_are_not_taken_for_floats() -> None:
    def body(world: rankwise.World) -> None:
        with fails("Mismatch", [0, 1], "f32 × 4, Sum.*complex64 × 2, Sum"):
            world.allreduce(np.ones(2, np.complex64) if world.rank else np.ones(4, np.float32))

    run(2, body)


def test_bad_arguments_are_refused_and_a_mismatch_reaches_every_rank() -> None:
    def body(world: rankwise.World) -> None:
        mistakes: list[tuple[Callable[[], object], str]] = [
            (lambda: world.allreduce([1.0]), "in place"),  # type: ignore[arg-type]
            (lambda: world.allreduce(np.frombuffer(bytes(8))), "writeable"),
            (lambda: world.allreduce(np.ones(1), "add"), "not sum, prod"),  # type: ignore[arg-type]
            (lambda: world.allgather(["text"]), "dtype"),
            (lambda: world.alltoall(np.ones(3)), "do not divide"),
            (lambda: world.send(1, -1), "the receiver is -1"),
        ]
        for mistake, words in mistakes:
            with pytest.raises((TypeError, ValueError, BufferError), match=words):
                mistake()
        with fails("Mismatch", [0, 1], "f64 × 1, Sum.*f64 × 1, Max"):
            world.allreduce(np.ones(1), "max" if world.rank else "sum")
        with fails("Mismatch", [0, 1], "disagree"):
            world.close()
        with pytest.raises(RuntimeError, match="closed"):
            world.barrier()

    run(2, body)


def test_an_exception_in_a_with_block_reaches_the_other_ranks() -> None:
    def body(world: rankwise.World) -> None:
        if world.rank == 1:
            with pytest.raises(KeyError), world:
                raise KeyError("label")
        else:
            with fails("Aborted", [1], "KeyError.*label"):
                world.barrier()

    run(2, body)
