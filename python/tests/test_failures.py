"""Mismatches, deaths, timeouts, signals, forks and exits."""

import itertools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
from ranks import await_file, data, fails, meet, run, same, wait
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

import rankwise

SHORT = timedelta(seconds=0.3)


def make_backward(static_graph: bool = False) -> Callable[[], object]:
    model = DistributedDataParallel(torch.nn.Linear(3, 3), static_graph=static_graph)
    loss = model(torch.ones(3)).sum()
    return lambda: (loss.backward(), model)


# Each prepares a wait that needs rank 1, and returns it.
WAITS: dict[str, Callable[[], Callable[[], object]]] = {
    "collective": lambda: lambda: dist.all_reduce(torch.ones(4)),
    "work": lambda: lambda: wait(dist.all_reduce(torch.ones(4), async_op=True)),
    "message": lambda: lambda: dist.recv(torch.ones(4), 1),
    "backward": make_backward,
    "static graph": lambda: make_backward(static_graph=True),
}


def future_of_a_sum() -> Any:
    work: Any = dist.all_reduce(torch.ones(4), async_op=True)
    return work.get_future()


# These raise PyTorch's errors, not ours.
FUTURE_WAITS: dict[str, Callable[[], Callable[[], object]]] = {
    "future": lambda: lambda: future_of_a_sum().wait(),
    "chained future": lambda: lambda: future_of_a_sum().then(lambda future: future.value()).wait(),
    "all futures": lambda: lambda: torch.futures.wait_all([future_of_a_sum(), future_of_a_sum()]),
    "jit": lambda: lambda: torch.jit.wait(future_of_a_sum()),
}


def signal_soon(number: int) -> None:
    threading.Timer(0.3, os.kill, [os.getpid(), number]).start()


@pytest.mark.parametrize("async_op", [False, True])
def test_a_mismatch_shows_both_calls_on_every_rank(async_op: bool) -> None:
    def body(rank: int, folder: Path) -> None:
        with fails("Mismatch", [2], r"allreduce\(f32 × 4, Sum\).*rank 2 .*allreduce\(f32 × 5, Sum\)$"):
            wait(dist.all_reduce(torch.ones(5 if rank == 2 else 4), async_op=async_op))
        with fails("Mismatch", [2], "ranks disagree"):
            dist.barrier()
        meet(folder, "failed", rank, 3)

    run(3, body)


def test_dtypes_that_travel_alike_are_a_mismatch() -> None:
    calls: list[Callable[[torch.Tensor, Any], object]] = [
        lambda tensor, group: dist.broadcast(tensor, 0, group),
        lambda tensor, group: wait(dist.all_gather([tensor.clone(), tensor.clone()], tensor, group, async_op=True)),
        lambda tensor, group: dist.all_to_all([tensor.clone(), tensor.clone()], [tensor, tensor], group),
        lambda tensor, group: [
            [dist.send, dist.recv][group.rank()](tensor, 1 - group.rank(), group),
            dist.barrier(group),
        ],
    ]
    pairs = [
        {torch.bool: "bool", torch.uint8: "u8"},
        {torch.float8_e5m2: "float8_e5m2", torch.float8_e4m3fn: "float8_e4m3fn"},
    ]

    def body(rank: int, _folder: Path) -> None:
        for call, pair in itertools.product(calls, pairs):
            with pytest.raises(rankwise.Error, match=".*".join(pair.values())) as caught:
                call(torch.zeros(16, dtype=torch.uint8).view(list(pair)[rank]), dist.new_group())
            assert caught.value.kind == "Mismatch"
            dist.barrier()

    run(2, body)


def test_a_subgroup_fails_alone_and_its_error_gives_its_members() -> None:
    def body(rank: int, _folder: Path) -> None:
        ends: Any = dist.new_group([0, 2])
        if rank != 1:
            with fails("Mismatch", [0, 1], r"global ranks \[0, 2\].*f32 × 1.*i64 × 1"):
                dist.all_reduce(torch.ones(1, dtype=torch.int64 if rank else torch.float32), group=ends)
        dist.barrier()

    run(3, body)


@pytest.mark.parametrize("name", WAITS)
def test_a_killed_rank_is_named(name: str) -> None:
    def body(rank: int, folder: Path) -> None:
        call = WAITS[name]()
        meet(folder, "ready", rank, 3)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with fails("RankLost", [1], "rank 1 "):
            call()
        meet(folder, "failed", rank // 2, 2)

    run(3, body, {1: -signal.SIGKILL})


def test_a_future_fails_when_rank_0_is_killed() -> None:
    def body(rank: int, folder: Path) -> None:
        if rank == 0:
            await_file(folder / "started")
            os.kill(os.getpid(), signal.SIGKILL)
        work: Any = dist.all_reduce(torch.ones(4), async_op=True)
        future = work.get_future()
        (folder / "started").touch()
        with pytest.raises(RuntimeError, match="rank 0 "):
            future.wait()

    run(2, body, {0: -signal.SIGKILL})


@pytest.mark.parametrize("name", WAITS | FUTURE_WAITS)
def test_ctrl_c_interrupts_a_wait_during_which_other_threads_run(name: str) -> None:
    def body(rank: int, folder: Path) -> None:
        call = (WAITS | FUTURE_WAITS)[name]()
        if rank == 1:
            return await_file(folder / "interrupted")
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            signal_soon(signal.SIGINT)
            call()
        (folder / "interrupted").touch()

    run(2, body)


def test_ctrl_c_interrupts_the_forming_of_a_group() -> None:
    def body(rank: int, folder: Path) -> None:
        if rank == 0:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            with pytest.raises(KeyboardInterrupt):
                signal_soon(signal.SIGINT)
                dist.new_group([0, 1])
        dist.barrier()

    run(2, body)


def test_a_signal_handler_may_return_or_destroy_the_group() -> None:
    def body(rank: int, folder: Path) -> None:
        def destroy(*_: object) -> None:
            dist.destroy_process_group()
            sys.exit(7)

        if rank == 0:
            signal.signal(signal.SIGUSR1, lambda *_: (folder / "handled").touch())
            signal.signal(signal.SIGTERM, destroy)
            signal_soon(signal.SIGUSR1)
            dist.barrier()
            signal_soon(signal.SIGTERM)
            dist.barrier()
        await_file(folder / "handled")
        dist.barrier()
        with fails("Aborted", [0], "left the group"):
            dist.recv(torch.ones(1), 0)

    run(2, body, {0: 7})


def test_timeouts_name_the_late_rank() -> None:
    def body(rank: int, folder: Path) -> None:
        hasty: Any = dist.new_group()
        other: Any = dist.new_group()
        if rank == 0:
            hasty.set_timeout(SHORT)
            with fails("Timeout", [1], "rank 1 "):
                dist.all_reduce(torch.ones(1), group=hasty)
            with fails("Timeout", [1], "rank 1 "):
                dist.barrier(other, timeout=SHORT)
            work: Any = dist.all_reduce(tensor := data(0, 3), async_op=True)
            with fails("Timeout", [], "goes on"):
                work.wait(SHORT)
            (folder / "waited").touch()
            work.wait()
        else:
            await_file(folder / "waited")
            dist.all_reduce(tensor := data(1, 3))
        same(tensor, data(0, 3) + data(1, 3))

    run(2, body)


@pytest.mark.parametrize("name", ["barrier", "started", "options", "message", "monitored_barrier"])
@pytest.mark.parametrize("late", [0, 1])
def test_a_calls_own_timeout_may_be_longer_than_the_groups(name: str, late: int) -> None:
    if name == "monitored_barrier" and not hasattr(dist, "_reconfigure"):
        pytest.skip("PyTorch allows it from 2.14 on")

    def body(rank: int, folder: Path) -> None:
        world: Any = dist.group.WORLD
        long = timedelta(seconds=60)
        calls: dict[str, Callable[[], object]] = {
            "barrier": lambda: dist.barrier(timeout=long),
            "started": lambda: wait(dist.barrier(timeout=long, async_op=True)),
            "options": lambda: world.allreduce(torch.ones(1), timeout=long).wait(),
            "message": lambda: (world.send if rank == late else world.recv)([torch.ones(1)], 1 - rank, 0).wait(long),
            "monitored_barrier": lambda: dist.monitored_barrier(timeout=long),
        }
        world.set_timeout(SHORT)
        time.sleep(1.2 * (rank == late))
        calls[name]()
        meet(folder, "passed", rank, 2)
        if rank == late:
            return await_file(folder / "failed")
        with fails("Timeout", [late], r"after \d(\.\d)? s"):
            dist.barrier()
        (folder / "failed").touch()

    run(2, body)


def test_a_calls_short_timeout_is_not_that_of_an_earlier_call() -> None:
    def body(rank: int, folder: Path) -> None:
        if rank == 1:
            await_file(folder / "gave up")
        work = dist.all_reduce(tensor := data(rank, 3), async_op=True)
        if rank == 0:
            time.sleep(0.8)
            with fails("Timeout", [], "goes on"):
                dist.barrier(timeout=SHORT)
            (folder / "gave up").touch()
        else:
            dist.barrier()
        wait(work)
        same(tensor, data(0, 3) + data(1, 3))

    run(2, body)


def test_looking_at_a_receive_or_profiling_it_does_not_start_its_timeout() -> None:
    def body(rank: int, folder: Path) -> None:
        if rank == 1:
            await_file(folder / "looked")
            return dist.send(data(1, 3), 0)
        world: Any = dist.group.WORLD
        world.set_timeout(SHORT)
        with torch.profiler.profile():
            work: Any = dist.irecv(tensor := torch.zeros(3), 1)
            assert not work.is_completed()
            with fails("Timeout", [], "goes on"):
                work.wait(4 * SHORT)
            (folder / "looked").touch()
            work.wait(timedelta(seconds=60))
        same(tensor, data(1, 3))

    run(2, body)


def test_ddp_repeats_the_error_of_a_failed_step() -> None:
    def body(rank: int, folder: Path) -> None:
        model = DistributedDataParallel(torch.nn.Linear(3, 3))
        for _ in range(2):
            model(torch.ones(3)).sum().backward()
        meet(folder, "trained", rank, 2)
        for _ in range(3 * (rank == 0)):
            with fails("RankLeft", [1], "rank 1 "):
                model(torch.ones(3)).sum().backward()

    run(2, body)


def test_a_future_may_outlive_a_backward_pass_that_is_not_ddps() -> None:
    def body(rank: int, _folder: Path) -> None:
        futures: list[Any] = []

        def start(gradient: torch.Tensor) -> None:
            work: Any = dist.all_reduce(gradient.clone(), async_op=True)
            futures.append(work.get_future())

        if rank == 1:
            dist.recv(torch.ones(1), 0)
        weight = torch.ones(1, requires_grad=True)
        weight.register_hook(start)
        (3 * weight).sum().backward()
        if rank == 0:
            dist.send(torch.ones(1), 1)
        assert futures[0].wait()[0] == 6

    run(2, body)


@pytest.mark.skipif(not hasattr(dist, "_reconfigure"), reason="PyTorch allows it from 2.14 on")
def test_a_monitored_barrier_names_the_late_ranks() -> None:
    def body(rank: int, _folder: Path) -> None:
        dist.monitored_barrier()
        if rank == 0:
            with pytest.raises(RuntimeError, match="Ranks 1, 2 failed to pass"):
                dist.monitored_barrier(timeout=SHORT, wait_all_ranks=True)
        dist.barrier()

    run(3, body)


def test_another_thread_aborts_a_wait() -> None:
    def body(rank: int, _folder: Path) -> None:
        if rank == 0:
            threading.Timer(0.3, dist.distributed_c10d._get_default_group().abort).start()
        with fails("Aborted", [0], "aborted"):
            dist.barrier() if rank == 0 else dist.recv(torch.ones(1), 0)

    run(2, body)


class Refusals(Dataset[str]):
    def __len__(self) -> int:
        return 2

    def __getitem__(self, index: int) -> str:
        with pytest.raises(RuntimeError) as caught:
            dist.barrier()
        return str(caught.value)


def test_forked_workers_cannot_use_the_group_and_do_not_harm_it() -> None:
    def body(rank: int, _folder: Path) -> None:
        receive = dist.irecv(tensor := torch.zeros(3), 1 - rank)
        for _ in range(2):
            for (refusal,) in DataLoader(Refusals(), num_workers=2, multiprocessing_context="fork"):
                assert "a forked child cannot use it" in refusal
                dist.barrier()
        dist.send(data(rank, 3), 1 - rank)
        wait(receive)
        same(tensor, data(1 - rank, 3))

    run(2, body)


def test_a_message_outlives_its_sender_which_then_counts_as_left() -> None:
    def body(rank: int, folder: Path) -> None:
        dist.broadcast(pid := torch.tensor([os.getpid()]), 0)
        if rank == 0:
            return dist.send(data(0, 100), 1)
        while Path(f"/proc/{pid.item()}/fd/0").exists():
            time.sleep(0.01)
        dist.recv(tensor := torch.zeros(100), 0)
        same(tensor, data(0, 100))
        with pytest.raises(rankwise.Error, match="rank 0 ") as caught:
            dist.barrier()
        assert caught.value.kind == "RankLeft"

    run(2, body)
