"""Backend strings, and groups whose members change."""

import os
import signal
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
from ranks import data, fails, meet, same, spawn
from torch.nn.parallel import DistributedDataParallel

IS_NEW = hasattr(dist, "_reconfigure")


def init(backend: str, rank: int, size: int, folder: Path, **named: Any) -> dist.Store:
    store = dist.FileStore(str(folder / "store"), -1)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, **named)
    return store


def test_a_backend_string_is_honoured_or_refused() -> None:
    def body(rank: int, folder: Path) -> None:
        init("cpu:rankwise", rank, 2, folder)
        with pytest.raises(ValueError, match="for the CPU alone"):
            dist.new_group(backend="cuda:rankwise")
        if not IS_NEW:
            with pytest.raises(ValueError, match="would drop the other backends"):
                dist.new_group(backend="cpu:rankwise,cuda:gloo")
            return
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        with pytest.raises(ValueError, match="at the debug level DETAIL"):
            dist.new_group(backend="cpu:rankwise,cuda:gloo")
        dist.set_debug_level(dist.DebugLevel.OFF)
        mixed: Any = dist.new_group(backend="cpu:rankwise,cuda:gloo")
        assert [mixed._get_backend(torch.device(name)).name() for name in ("cpu", "cuda")] == ["rankwise", "gloo"]
        assert mixed._get_backend(torch.device("cpu")).options._timeout == dist.default_pg_timeout
        model = torch.nn.Linear(1, 1, bias=False)
        parallel = DistributedDataParallel(model, process_group=mixed)
        parallel(torch.tensor([2.0 * rank])).backward()
        assert model.weight.grad == 1
        with fails("Mismatch", [0, 1], "disagree"):
            dist.all_reduce(torch.ones(rank), group=mixed)
        meet(folder, "failed", rank, 2)

    spawn(2, body)


@pytest.mark.skipif(not IS_NEW, reason="PyTorch has `_reconfigure` from 2.14 on")
def test_survivors_and_a_newcomer_go_on_after_reconfigure() -> None:
    def body(process: int, folder: Path) -> None:
        store = init("rankwise", process % 3, 3, folder, enable_reconfigure=True)
        assert dist._supports_reconfigure()
        with pytest.raises(RuntimeError, match="no members until"):
            dist.barrier()
        with pytest.raises(ValueError, match="include this process's"):
            dist._reconfigure(0, ["another"])
        store.set(str(process), dist._get_reconfigure_handle())

        def regroup(uuid: int, members: list[int]) -> None:
            dist._reconfigure(uuid, [store.get(str(member)).decode() for member in members]).wait()
            assert (dist.get_rank(), dist.get_world_size()) == (members.index(process), len(members))
            dist.all_gather_single(tensor := torch.zeros(2 * len(members)), data(process, 2))
            same(tensor, torch.cat([data(member, 2) for member in members]))

        if process < 3:
            regroup(1, [0, 1, 2])
            meet(folder, "formed", process, 3)
            if process == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            with fails("RankLost", [0], "rank 0 "):
                dist.barrier()
            regroup(2, [2, 1])
        regroup(3, [1, 3, 2])
        dist.destroy_process_group()

    spawn(4, body, {0: -signal.SIGKILL})
