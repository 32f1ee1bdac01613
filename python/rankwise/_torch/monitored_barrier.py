"""Gloo's `monitored_barrier`, whose phrases programs look for."""

import time

import torch

from .._native import Error, Group, Request
from .tensors import export

TAG = -(2**31)


def monitored_barrier(group: Group, timeout: float, wait_all_ranks: bool) -> None:
    """Every rank tells rank 0 that it has arrived, and rank 0 answers whether all have."""
    if group.rank > 0:
        passed = torch.zeros(1, dtype=torch.bool)
        problem = f"Rank {group.rank} successfully reached monitoredBarrier, but received errors"
        problem += " while waiting for send/recv from rank 0"
        try:
            group.send(export(passed), 0, TAG).wait()
            group.recv(export(passed), 0, TAG).wait()
        except Error as error:
            raise RuntimeError(f"{problem}: {error}") from error
        if not passed:
            raise RuntimeError(f"{problem}, whose error names the ranks that are late")
        return

    if timeout == 0 and group.size > 1:
        raise RuntimeError("Rank 0 timed out in monitoredBarrier after 0 ms")
    deadline, others = time.monotonic() + timeout, range(1, group.size)
    arrivals = {rank: group.recv(export(torch.zeros(1, dtype=torch.bool)), rank, TAG) for rank in others}
    causes: list[Error] = []

    def has_arrived(arrival: Request) -> bool:
        try:
            return arrival.wait(deadline - time.monotonic())
        except Error as error:
            causes.append(error)
            return False

    late = [rank for rank in others if not has_arrived(arrivals[rank])]
    if not causes:
        for answer in [group.send(export(torch.tensor([not late])), rank, TAG) for rank in others]:
            answer.wait()
    if late:
        who = f"Ranks {', '.join(map(str, late))}" if wait_all_ranks else f"Rank {late[0]}"
        cause = f": {causes[0]}" if causes else ""
        raise RuntimeError(f"{who} failed to pass monitoredBarrier in {timeout * 1000:.0f} ms{cause}")
