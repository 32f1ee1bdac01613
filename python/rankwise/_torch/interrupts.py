"""Lets Ctrl-C interrupt `Future.wait()`, during which PyTorch runs no signal handler.

The futures that `then` and `collect_all` derive from ours are of PyTorch's own class, so that is where `wait` changes.
It does so only while one of ours is unfinished.
"""

import threading
from typing import Any

import torch

# A future's callbacks run in order, so an earlier one could keep ours from telling that it is done.
SECONDS_BETWEEN_CHECKS = 0.05

unfinished: set[object] = set()


def adapt_futures() -> None:
    wait, jit_wait = torch._C.Future.wait, torch._C.wait

    def wait_in_python(future: Any) -> Any:
        if unfinished and not future.done() and threading.current_thread() is threading.main_thread():
            ended = threading.Event()
            future.add_done_callback(lambda _: ended.set())
            while not future.done():
                ended.wait(SECONDS_BETWEEN_CHECKS)
        return wait(future)

    def jit_wait_in_python(future: Any) -> Any:
        """`torch.jit.wait` also keeps the GIL, without which none of our futures can end."""
        return wait_in_python(future) if unfinished else jit_wait(future)

    torch._C.Future.wait = wait_in_python  # type: ignore[assignment]
    torch._C.wait = jit_wait_in_python  # type: ignore[assignment]
