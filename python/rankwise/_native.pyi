from typing import Literal, Protocol, TypeAlias, final

__all__ = ["Error", "Group", "Request", "__version__"]
__version__: str

_Op: TypeAlias = Literal["sum", "prod", "min", "max", "mean", "and", "or", "xor"]

# A DLPack capsule.
_Data: TypeAlias = object
# One capsule that the ranks have equal shares of, or a list with one for each rank.
_Blocks: TypeAlias = object

class _Store(Protocol):
    def set(self, key: str, value: bytes, /) -> None: ...
    def check(self, keys: list[str], /) -> bool: ...
    def get(self, key: str, /) -> bytes: ...

class Error(RuntimeError):
    """A call has failed."""

    kind: str
    """The class of the cause, such as "Mismatch", "RankLost" or "Timeout"."""
    ranks: list[int]
    """The ranks at fault, by their numbers in the group."""

@final
class Request:
    def wait(self, timeout: float | None = None) -> bool:
        """Returns whether the call has ended in time, and raises its error. If not, it goes on.

        Only with no `timeout` does the group's apply to a message.
        """
    def is_finished(self) -> bool: ...
    def sender(self) -> int | None:
        """Waits for the call. For a receive, returns the rank that has sent."""

@final
class Group:
    """With `start`, a collective returns its request at once. Without, it returns `None` once it has ended."""

    rank: int
    size: int
    local_rank: int
    local_size: int

    @staticmethod
    def init(timeout: float | None) -> Group: ...
    @staticmethod
    def init_with_store(store: _Store, rank: int, size: int, timeout: float, name: str) -> Group: ...
    def set_timeout(self, timeout: float) -> None: ...
    def has_requests(self) -> bool:
        """Whether any is unfinished."""
    def barrier(self, start: bool) -> Request | None: ...
    def broadcast(self, data: _Data, root: int, start: bool) -> Request | None: ...
    def allreduce(self, data: _Data, op: _Op, start: bool) -> Request | None: ...
    def allreduce_many(self, data: list[_Data], op: _Op, start: bool) -> Request | None: ...
    def reduce(self, input: _Data, output: _Data, op: _Op, root: int, start: bool) -> Request | None: ...
    def allgather(self, input: _Data, output: _Blocks, start: bool) -> Request | None: ...
    def reduce_scatter(self, input: _Blocks, output: _Data, op: _Op, start: bool) -> Request | None: ...
    def gather(self, input: _Data, output: _Blocks, root: int, start: bool) -> Request | None: ...
    def scatter(self, input: _Blocks, output: _Data, root: int, start: bool) -> Request | None: ...
    def alltoall(self, input: _Data, output: _Data, start: bool) -> Request | None: ...
    def alltoallv(self, input: list[_Data], output: list[_Data], start: bool) -> Request | None: ...
    def send(self, data: _Data, to: int, tag: int) -> Request: ...
    def recv(self, data: _Data, sender: int | None, tag: int) -> Request: ...
    def abort(self, reason: str) -> None: ...
    def close(self) -> None:
        """Waits for all requests, and raises the group's error. If rank 0 hosts the coordinator, it waits for all."""
    def leave(self, timeout: float | None) -> None:
        """Waits for this rank's collectives, and aborts the group if they take longer. It waits for nothing else."""
