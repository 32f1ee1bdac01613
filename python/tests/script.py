"""A training script that does not import rankwise. usage: script.py ENDING [INIT_METHOD...]

With init methods it starts two ranks itself, which use each in turn.
"""

import sys
import time
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing


def slow_callback(_future: object) -> None:
    time.sleep(1)
    print("unmatched", flush=True)


def train(ending: str) -> None:
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    model(torch.tensor([2.0 * dist.get_rank()])).backward()
    sys.stdout.write(f"rank {dist.get_rank()} of {dist.get_world_size()}: {model.module.weight.grad.item()}\n")
    sys.stdout.flush()
    if ending == "destroy":
        dist.destroy_process_group()
    elif ending == "unfinished":
        # The interpreter exits with a callback that is due, and a receive that nothing will match.
        group: Any = dist.new_group()
        receive: Any = dist.irecv(torch.ones(1), 1 - dist.get_rank(), group=group)
        receive.get_future().then(slow_callback)
        work = dist.all_reduce(torch.ones(1 << 20), async_op=True)
        assert work
        work.get_future().then(lambda _: print("callback", flush=True))
    elif ending == "raise":
        if dist.get_rank() == 1:
            raise KeyError("label")
        dist.barrier()


def spawned(rank: int, ending: str, init_methods: list[str]) -> None:
    for init_method in init_methods:
        dist.init_process_group("rankwise", init_method, rank=rank, world_size=2)
        train(ending)


if __name__ == "__main__":
    if sys.argv[2:]:
        torch.multiprocessing.spawn(spawned, (sys.argv[1], sys.argv[2:]), nprocs=2)
    else:
        dist.init_process_group("rankwise")
        train(sys.argv[1])
