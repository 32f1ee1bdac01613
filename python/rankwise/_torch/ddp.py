"""Three changes to DDP's reducer, which is written in C++. Other backends' calls pass through them unchanged."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist

from .._native import Error

# The reducers whose forward pass has ended, and whose backward pass has not.
_prepared: WeakSet[dist.Reducer] = WeakSet()
# Whether a reducer is in the first step of a static graph, where one call starts all buckets and waits for them.
_is_delayed = ContextVar("is_delayed", default=False)


def adapt_reducer() -> None:
    set_handle, prepare = dist.Reducer._set_forward_pass_work_handle, dist.Reducer.prepare_for_backward
    delay_all_reduce = dist.Reducer._delay_all_reduce  # type: ignore[attr-defined]

    def set_handle_for_cpp(reducer: dist.Reducer, work: Any, use_static_world_size: bool) -> None:
        """`join(divide_by_initial_world_size=False)` later asks for `result()`, which Python cannot override."""
        if hasattr(work, "for_cpp") and not use_static_world_size:
            work.wait()
            work = work.for_cpp()
        set_handle(reducer, work, use_static_world_size)

    def prepare_and_note(reducer: dist.Reducer, output: list[torch.Tensor]) -> None:
        prepare(reducer, output)
        _prepared.add(reducer)

    def delay_and_note(reducer: dist.Reducer) -> None:
        before = _is_delayed.set(True)
        try:
            with _reset_after_error([reducer]):
                delay_all_reduce(reducer)
        finally:
            _is_delayed.reset(before)

    dist.Reducer._delay_all_reduce = delay_and_note  # type: ignore[attr-defined]
    dist.Reducer._set_forward_pass_work_handle = set_handle_for_cpp  # type: ignore[assignment]
    dist.Reducer.prepare_for_backward = prepare_and_note  # type: ignore[assignment]


def end_backward_with(wait: Callable[[], object]) -> None:
    """DDP ends `backward()` by waiting for its futures, deaf to Ctrl-C. If that is to come, `wait` comes before it."""
    if _is_delayed.get():
        wait()
    if not _prepared or torch._C._current_graph_task_id() == -1:
        return
    reducers = list(_prepared)

    def wait_for_reducers() -> None:
        _prepared.clear()
        with _reset_after_error(reducers):
            wait()

    torch.autograd.Variable._execution_engine.queue_callback(wait_for_reducers)


@contextmanager
def _reset_after_error(reducers: list[Any]) -> Iterator[None]:
    """An error skips a reducer's own ending, without which its next step fails an assertion."""
    try:
        yield
    except Error:
        for reducer in reducers:
            reducer._reset_state()
        raise
