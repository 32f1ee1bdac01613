"""What every collective of a backend does around its call: it reads the options, keeps the timeout, makes a `Work`."""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

from torch._C import _distributed_c10d as c10d
from torch.distributed import ReduceOp

from .._native import Request
from .completions import await_turn
from .connection import Connection
from .profiling import profiled
from .work import Outputs, Work, seconds

# A call's request, unless it has ended, and its outputs.
Started = tuple[Request | None, Outputs]

# PyTorch's names for the arguments before the options, in their order.
_KEYWORDS = (
    *("tensor", "tensors", "output", "outputTensor", "output_tensor", "output_tensors", "output_lists"),
    *("input", "inputTensor", "input_tensor", "input_tensors", "input_list", "output_split_sizes", "input_split_sizes"),
)
_SUM = ReduceOp(ReduceOp.SUM)
_OPTIONS = {kind for name, kind in vars(c10d).items() if name.endswith("Options")}


class Options(NamedTuple):
    reduceOp: ReduceOp
    rootRank: int
    timeout: timedelta | None
    asyncOp: bool = True


def _options(given: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """A call's options, also from a process group's short forms, such as `reduce(tensor, root, op)`."""
    if given and type(given[0]) in _OPTIONS:
        return given[0]
    if "opts" in named:
        return named["opts"]
    if unknown := named.keys() - {"op", "root", "timeout"}:
        raise TypeError(f"unexpected arguments: {', '.join(sorted(unknown))}")
    found = {"op": ReduceOp.SUM, "root": 0, "timeout": None}
    for value in filter(lambda value: value is not None, given):
        found["root" if isinstance(value, int) else "timeout" if isinstance(value, timedelta) else "op"] = value
    found |= named
    return Options(ReduceOp(found["op"]), found["root"], found["timeout"])  # type: ignore[arg-type]


def collective(name: str, inputs: int = 0) -> Callable[[Callable[..., Started]], Callable[..., Work]]:
    """Makes a backend's method of one whose last parameter is the options. The arguments are as for `profiled`."""

    def decorate(method: Callable[..., Started]) -> Callable[..., Work]:
        arity = method.__code__.co_argcount - 2

        @profiled(name, inputs)
        @functools.wraps(method)
        def call(backend: Any, *given: Any, **named: Any) -> Work:
            connection: Connection = backend._connection
            if named:
                given += tuple(named.pop(keyword) for keyword in _KEYWORDS if keyword in named)
            opts = _options(given[arity:], named)
            arguments, timeout = given[:arity], opts.timeout if seconds(opts.timeout) else None
            await_turn()
            if opts.asyncOp:
                request, outputs = method(backend, *arguments, opts)
                connection.allow(request, timeout)
                return Work(request, outputs, connection.completions, timeout).registered()
            if timeout is None and not connection.allowed:
                return _ended(method(backend, *arguments, opts))
            if connection.would_cut_others_short(timeout):
                started = Options(getattr(opts, "reduceOp", _SUM), getattr(opts, "rootRank", 0), timeout)
                return _ended(method(backend, *arguments, started), timeout)
            with connection.timing_out_after(timeout or connection.timeout):
                return _ended(method(backend, *arguments, opts))

        return call

    return decorate


def _ended(call: Started, timeout: timedelta | None = None) -> Work:
    request, outputs = call
    work = Work(request, outputs, None, timeout)
    if request:
        work.wait()
    return work
