"""Runs a function as the ranks of a job. Forking them saves importing PyTorch in each."""

import faulthandler
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import rankwise

DEADLINE = 120
torch.set_num_threads(1)


def spawn(size: int, body: Callable[[int, Path], object], statuses: Mapping[int, int] | None = None) -> None:
    """Calls `body` with each rank and a shared folder. Ranks must exit with 0 unless `statuses` says otherwise."""

    def rank_main(rank: int, folder: Path) -> None:
        # Shows where a rank is stuck.
        faulthandler.register(signal.SIGQUIT, 2, chain=True)
        body(rank, folder)

    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        ranks = [fork.Process(target=rank_main, args=(rank, Path(folder))) for rank in range(size)]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + DEADLINE
        for process in ranks:
            process.join(max(deadline - time.monotonic(), 0))
            if process.pid and process.is_alive():
                os.kill(process.pid, signal.SIGQUIT)
                process.join(5)
                process.kill()
        assert [process.exitcode for process in ranks] == [(statuses or {}).get(rank, 0) for rank in range(size)]


def run(
    size: int, body: Callable[[int, Path], object], statuses: Mapping[int, int] | None = None, transport: str = "auto"
) -> None:
    """`spawn`, inside a process group that nobody destroys."""

    def rank_main(rank: int, folder: Path) -> None:
        os.environ["RANKWISE_TRANSPORT"] = transport
        # A file store would be removed by the first rank to end.
        store = dist.FileStore(str(folder / "store"), -1)
        dist.init_process_group("rankwise", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=90))
        body(rank, folder)

    spawn(size, rank_main, statuses)


def await_file(path: Path) -> None:
    while not path.exists():
        time.sleep(0.01)


def meet(folder: Path, name: str, rank: int, size: int) -> None:
    """A barrier that needs no working group."""
    (folder / f"{name}{rank}").touch()
    for other in range(size):
        await_file(folder / f"{name}{other}")


@contextmanager
def fails(kind: str, ranks: list[int], words: str) -> Iterator[None]:
    with pytest.raises(rankwise.Error, match=words) as caught:
        yield
    assert (caught.value.kind, caught.value.ranks) == (kind, ranks), caught.value


def data(rank: int, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Small whole numbers that differ by rank and by position."""
    parts = torch.randint(0, 4, (2, *shape), generator=torch.Generator().manual_seed(rank))
    if dtype.is_complex:
        return torch.complex(parts[0].double(), parts[1].double()).to(dtype)
    return parts[0].to(dtype)


def same(actual: torch.Tensor | list[torch.Tensor], expected: torch.Tensor | list[torch.Tensor]) -> None:
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def wait(work: object) -> None:
    assert isinstance(work, dist.Work)
    work.wait()
