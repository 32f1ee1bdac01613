"""DDP's `join(divide_by_initial_world_size=False)`.

It hands a `Work` to C++, which drops the Python object and later asks for `result()`, which Python cannot override.
Left alone, `backward()` would hang.
"""

import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

from .work import Work


def adapt_reducer() -> None:
    """Has DDP's reducer get a C++ `Work` in place of one of ours. Those of other backends pass unchanged."""
    original = dist.Reducer._set_forward_pass_work_handle

    def set_handle(reducer: dist.Reducer, work: dist.Work, use_static_world_size: bool) -> None:
        if isinstance(work, Work) and not use_static_world_size:
            work.wait()
            work = _create_work_from_future(work.get_future())
        original(reducer, work, use_static_world_size)

    dist.Reducer._set_forward_pass_work_handle = set_handle  # type: ignore[assignment]
