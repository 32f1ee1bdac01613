"""Collectives on NumPy arrays."""

from __future__ import annotations

from types import TracebackType
from typing import TYPE_CHECKING, Any

import numpy as np

from ._exit import leave_with
from ._native import Group

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

    from ._native import _Op


class World:
    """The ranks of the job that started this process. A process that no launcher started gets a world of one.

    Every rank must make the same collective calls in the same order, with the same dtypes and lengths. If they do
    not, or if a rank dies, all get a `rankwise.Error`. `timeout` is how many seconds a call may wait for a live rank.
    """

    rank: int
    size: int
    local_rank: int
    """This rank's number among those on this host."""
    local_size: int

    def __init__(self, timeout: float | None = None) -> None:
        self._group = group = Group.init(timeout)
        self.rank, self.size = group.rank, group.size
        self.local_rank, self.local_size = group.local_rank, group.local_size
        leave_with(self, group)

    def barrier(self) -> None:
        """Returns once every rank has called it."""
        self._group.barrier(False)

    def broadcast(self, array: NDArray[Any], root: int = 0) -> None:
        """Copies `root`'s array into every other rank's."""
        self._group.broadcast(_output(array), root, False)

    def allreduce(self, array: NDArray[Any], op: _Op = "sum") -> None:
        """Combines all ranks' arrays, element by element, in place. Every rank gets the same bits."""
        self._group.allreduce(_output(array), op, False)

    def reduce(self, array: ArrayLike, op: _Op = "sum", root: int = 0) -> NDArray[Any] | None:
        """Returns the combination of all ranks' arrays on `root`, and `None` elsewhere."""
        array = _input(array)
        result = np.empty(array.shape if self.rank == root else 0, array.dtype)
        self._group.reduce(array.__dlpack__(), result.__dlpack__(), op, root, False)
        return result if self.rank == root else None

    def reduce_scatter(self, array: ArrayLike, op: _Op = "sum") -> NDArray[Any]:
        """Combines all ranks' arrays, and returns this rank's equal share of the rows."""
        array = self._rows(array)
        result = np.empty((len(array) // self.size, *array.shape[1:]), array.dtype)
        self._group.reduce_scatter(array.__dlpack__(), result.__dlpack__(), op, False)
        return result

    def allgather(self, array: ArrayLike) -> NDArray[Any]:
        """Returns all ranks' arrays, stacked along a new first axis."""
        array = _input(array)
        result = np.empty((self.size, *array.shape), array.dtype)
        self._group.allgather(array.__dlpack__(), result.__dlpack__(), False)
        return result

    def allgatherv(self, array: ArrayLike) -> list[NDArray[Any]]:
        """Returns all ranks' arrays, which may differ in their number of rows."""
        array = np.atleast_1d(_input(array))
        rows = self.allgather(len(array))
        joined = np.empty((rows.sum(), *array.shape[1:]), array.dtype)
        parts = np.split(joined, rows.cumsum()[:-1])
        self._group.allgather(array.__dlpack__(), [part.__dlpack__() for part in parts], False)
        return parts

    def gather(self, array: ArrayLike, root: int = 0) -> NDArray[Any] | None:
        """Returns what `allgather` does on `root`, and `None` elsewhere."""
        array = _input(array)
        result = np.empty((self.size if self.rank == root else 0, *array.shape), array.dtype)
        self._group.gather(array.__dlpack__(), result.__dlpack__(), root, False)
        return result if self.rank == root else None

    def scatter(self, array: ArrayLike | None, output: NDArray[Any], root: int = 0) -> None:
        """Fills `output` with this rank's equal share of `root`'s array. Other ranks' `array` is ignored."""
        whole: object = _input(array).__dlpack__() if self.rank == root and array is not None else []
        self._group.scatter(whole, _output(output), root, False)

    def alltoall(self, array: ArrayLike) -> NDArray[Any]:
        """Sends each rank its equal share of the rows, and returns the shares that came here, in rank order."""
        array = self._rows(array)
        result = np.empty(array.shape, array.dtype)
        self._group.alltoall(array.__dlpack__(), result.__dlpack__(), False)
        return result

    def send(self, array: ArrayLike, to: int, tag: int = 0) -> None:
        """Sends to a `recv` with this tag. Once 256 KiB are unreceived, it waits for that."""
        self._group.send(_input(array).__dlpack__(), to, tag).wait()

    def recv(self, array: NDArray[Any], source: int | None = None, tag: int = 0) -> int:
        """Fills `array` with the oldest message with this tag from `source`, or from any rank. Returns the sender."""
        sender = self._group.recv(_output(array), source, tag).sender()
        assert sender is not None
        return sender

    def abort(self, reason: str) -> None:
        """Fails every rank's current or next call. Any thread may call this."""
        self._group.abort(reason)

    def close(self) -> None:
        """Leaves the job, and raises the error that broke the world, if one did."""
        self._group.close()

    def __enter__(self) -> World:  # noqa: PYI034
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        elif isinstance(error, SystemExit):
            self._group.leave(None)
        else:
            self.abort(repr(error))

    def _rows(self, array: ArrayLike) -> NDArray[Any]:
        array = _input(array)
        if array.ndim == 0 or len(array) % self.size:
            raise ValueError(f"the rows of an array of shape {array.shape} do not divide among {self.size} ranks")
        return array


def _input(array: ArrayLike) -> NDArray[Any]:
    # DLPack's first version cannot lend what is read-only.
    return np.require(array, requirements=["W", "E"])


def _output(array: NDArray[Any]) -> object:
    if not isinstance(array, np.ndarray) or not array.flags.writeable:
        raise TypeError("this call works in place, so it needs a NumPy array that is writeable")
    return array.__dlpack__()
