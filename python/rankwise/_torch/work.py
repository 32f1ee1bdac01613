"""Started calls as PyTorch's `Work`, and their futures."""

import threading
from collections.abc import Callable
from datetime import timedelta
from queue import SimpleQueue

import torch
import torch.distributed as dist
from torch.futures import Future

from .._native import Error, Request

Outputs = list[torch.Tensor]


def seconds(timeout: timedelta | None) -> float | None:
    """PyTorch says "no limit" with zero or less."""
    return timeout.total_seconds() if timeout is not None and timeout > timedelta(0) else None


class Completions:
    """A thread that completes a group's futures in the order of their collectives, and so runs their callbacks."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._message_threads: list[threading.Thread] = []
        self._lock = threading.Lock()

    def submit(self, job: Callable[[], None]) -> None:
        if threading.current_thread() is self._thread:
            # A callback may wait for a future that it has made, as PowerSGD's does.
            return job()
        with self._lock:
            if self._thread is None:
                self._jobs = SimpleQueue()
                self._thread = threading.Thread(target=self._serve, args=[self._jobs], name="rankwise", daemon=True)
                self._thread.start()
            self._jobs.put(job)

    def submit_message(self, job: Callable[[], None]) -> None:
        """Messages end in any order, so each gets a thread."""
        thread = threading.Thread(target=job, name="rankwise", daemon=True)
        with self._lock:
            thread.start()
            self._message_threads = [*filter(threading.Thread.is_alive, self._message_threads), thread]

    def finish(self) -> None:
        """A thread that is still inside PyTorch when the interpreter exits would abort the process."""
        with self._lock:
            threads = [self._thread, *self._message_threads]
            self._thread, self._message_threads = None, []
            self._jobs.put(None)
        for thread in threads:
            if thread is not None and thread is not threading.current_thread():
                thread.join()

    @staticmethod
    def _serve(jobs: "SimpleQueue[Callable[[], None] | None]") -> None:
        while job := jobs.get():
            job()
            del job


class Work(dist.Work):
    """A call with no `request` has ended. One that has a `request` needs `completions`."""

    # The thread that ends the call's event, if the profiler is on.
    recorder: threading.Thread | None = None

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

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self.request is not None:
            limit = seconds(timeout) or seconds(self._timeout)
            if not self.request.wait(limit):
                error = Error(f"timed out after {limit} s waiting for a call, which goes on")
                error.kind, error.ranks = "Timeout", []
                raise error
            if self.recorder:
                self.recorder.join()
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

        # To C++, such as DDP's reducer, `set_exception` sets a value. Only a callback that raises sets an error.
        checked: Future[Outputs] = future.then(Future.value)
        if self._completions is None or self.is_completed():
            complete()
        elif self._is_message:
            self._completions.submit_message(complete)
        else:
            self._completions.submit(complete)
        if self.request is not None and not self._is_message and torch._C._current_graph_task_id() != -1:
            # DDP ends `backward()` by waiting for its futures, deaf to Ctrl-C. This wait comes just before.
            torch.autograd.Variable._execution_engine.queue_callback(self.wait)  # type: ignore[arg-type]
        return checked
