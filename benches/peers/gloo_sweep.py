"""Times Gloo, through torch.distributed, by the method in README.md.

usage (under torchrun): gloo_sweep.py OP[,OP...] BYTES[,BYTES...]    prints: op,ranks,bytes,us
"""
# PyTorch lives in the environment that `install` makes, where the type checker does not look.
# mypy: disable-error-code="import-not-found"
import itertools
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

BATCHES, BATCH_SECONDS, MAX_CALLS = 5, 0.03, 100_000


def make_call(op: str, size: int) -> Callable[[], object] | None:
    ranks = dist.get_world_size()
    share = max(size // 4 // ranks, 1)
    data, part = torch.ones(max(size // 4, 1)), torch.ones(share)
    whole, other = torch.ones(share * ranks), torch.ones(share * ranks)
    inbox = data.clone()
    roots = itertools.cycle(range(ranks))

    def step() -> None:
        data.fill_(dist.get_rank() + 1)
        until = time.thread_time() + (300e-6 if next(roots) == dist.get_rank() else 200e-6)
        while time.thread_time() < until:
            pass
        dist.all_reduce(data)
        dist.all_reduce(torch.ones(1))

    def sendrecv() -> None:
        rank = dist.get_rank()
        for work in [dist.irecv(inbox, (rank - 1) % ranks), dist.isend(data, (rank + 1) % ranks)]:
            assert work
            work.wait()

    return {
        "step": step,
        "sendrecv": sendrecv,
        "allreduce": lambda: dist.all_reduce(data),
        "broadcast": lambda: dist.broadcast(data, next(roots)),
        "barrier": dist.barrier,
        "allgather": lambda: dist.all_gather_into_tensor(whole, part),
        "reduce_scatter": lambda: dist.reduce_scatter_tensor(part, whole),
        "alltoall": lambda: dist.all_to_all_single(other, whole),
    }.get(op)


def batch(call: Callable[[], object], calls: int) -> float:
    """Seconds that the slowest rank took for `calls` calls."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    took = torch.tensor([time.perf_counter() - start], dtype=torch.float64)
    dist.all_reduce(took, dist.ReduceOp.MAX)
    return took.item()


def median_us(call: Callable[[], object]) -> float:
    calls = 1
    batch(call, 2)
    while calls < MAX_CALLS and batch(call, calls) < BATCH_SECONDS:
        calls *= 2
    return statistics.median(batch(call, calls) / calls * 1e6 for _ in range(BATCHES))


def main() -> None:
    dist.init_process_group("gloo")
    for op in sys.argv[1].split(","):
        for size in [0] if op == "barrier" else map(int, sys.argv[2].split(",")):
            if call := make_call(op, size):
                us = median_us(call)
                if dist.get_rank() == 0:
                    print(f"{op},{dist.get_world_size()},{size},{us:.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
