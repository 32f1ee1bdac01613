"""Calls as events of PyTorch's profiler, named like Gloo's: `rankwise:all_reduce`."""

import functools
import math
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import torch
from torch.autograd import _profiler_enabled, _record_function_with_args_enter, _record_function_with_args_exit
from torch.futures import Future

from .._native import Error
from .work import Work

Method = TypeVar("Method", bound=Callable[..., Work])


def profiled(name: str, inputs: int = 0) -> Callable[[Method], Method]:
    """Records the method's calls, with the shapes of argument number `inputs`."""

    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def call(self: object, *given: Any, **named: Any) -> Work:
            if not _profiler_enabled():
                return method(self, *given, **named)
            record = _record_function_with_args_enter(f"rankwise:{name}", *_tensors(given[inputs : inputs + 1]))
            try:
                work = method(self, *given, **named)
            except BaseException:
                _record_function_with_args_exit(record)
                raise
            _end_with(work, record)
            return work

        return cast(Method, call)

    return decorate


def _tensors(value: object) -> list[torch.Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for part in value for tensor in _tensors(part)]
    return [value] if isinstance(value, torch.Tensor) else []


def _end_with(work: Work, record: object) -> None:
    """Ends the event on another thread, which is what makes the profiler show it as asynchronous."""
    ended: Future[None] = Future()
    torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(record, ended)
    request = work.request

    def end() -> None:
        with suppress(Error):
            if request:
                # With a limit, this does not count as the program's waiting.
                request.wait(math.inf)
        ended.set_result(None)

    thread = threading.Thread(target=end, name="rankwise", daemon=True)
    thread.start()
    if request:
        work.recorder = thread
    else:
        thread.join()
