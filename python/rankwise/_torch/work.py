"""Started calls as PyTorch's `Work`, and their futures."""

import threading
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.futures import Future

from .._native import Error, Request
from .completions import Completions
from .ddp import end_backward_with
from .interrupts import unfinished

Outputs = list[torch.Tensor]

_ZERO = timedelta(0)


def seconds(timeout: timedelta | None) -> float | None:
    """PyTorch says "no limit" with zero or less."""
    return timeout.total_seconds() if timeout is not None and timeout > _ZERO else None


class Work(dist.Work):
    """A call with no `request` has ended. One that has a `request` needs `completions`."""

    # The thread that ends the call's event, if the profiler is on.
    recorder: threading.Thread | None = None
    _is_registered = False

    def __init__(
        self,
        request: Request | None,
        outputs: Outputs,
        completions: Completions | None = None,
        timeout: timedelta | None = None,
        is_message: bool = False,
    ) -> None:
        super().__init__()
        self._is_message = is_message
        self.request, self._outputs, self._completions, self._timeout = request, outputs, completions, timeout
        self._future: Future[Outputs] | None = None

    def registered(self) -> "Work":
        """Under `allow_inflight_collective_as_graph_input_ctx`, has `wait_tensor` wait for this call."""
        if self.request is not None and c10d._allow_inflight_collective_as_graph_input():
            for output in self._outputs:
                c10d._register_work(output, self)
            self._is_registered = True
        return self

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self.request is not None:
            limit = seconds(timeout) or seconds(self._timeout)
            if not self.request.wait(limit):
                error = Error(f"timed out after {limit} s waiting for a call, which goes on")
                error.kind, error.ranks = "Timeout", []
                raise error
            if self.recorder:
                self.recorder.join()
            if self._is_registered:
                # Python has no other way to take it off PyTorch's list.
                self._is_registered = False
                for output in self._outputs:
                    torch.ops._c10d_functional.wait_tensor(output)
        return True

    def is_completed(self) -> bool:
        return self.request is None or self.request.is_finished()

    def exception(self) -> Error | None:
        try:
            if self.is_completed():
                self.wait()
        except Error as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> Outputs:
        return self._outputs

    def _source_rank(self) -> int:
        sender = self.request.sender() if self.request else None
        if sender is None:
            raise ValueError("only a receive has a source rank")
        return sender

    source_rank = _source_rank

    def for_cpp(self) -> dist.Work:
        """C++ that keeps a `Work` of Python's after Python has dropped it would wait for ever."""
        return c10d._create_work_from_future(self.get_future())

    def boxed(self) -> torch.ScriptObject:
        return self.for_cpp().boxed()

    def get_future(self) -> Future[Outputs]:
        if self._future is None:
            self._future = self._make_future()
        return self._future

    def _make_future(self) -> Future[Outputs]:
        future: Future[Outputs] = Future()

        def complete() -> None:
            try:
                self.wait()
            except Exception as error:  # noqa: BLE001
                future.set_exception(error)  # type: ignore[arg-type]
            else:
                future.set_result(self._outputs)
            finally:
                unfinished.remove(future)

        # To C++, such as DDP's reducer, `set_exception` sets a value. Only a callback that raises sets an error.
        checked: Future[Outputs] = future.then(Future.value)
        unfinished.add(future)
        if self._completions is None or self.is_completed():
            complete()
        elif self._is_message:
            self._completions.submit_message(complete)
        else:
            self._completions.submit(complete)
        if self.request is not None and not self._is_message:
            end_backward_with(self.wait)
        return checked
