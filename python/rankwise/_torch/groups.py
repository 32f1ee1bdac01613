"""The objects that PyTorch gets.

Python calls a `ProcessGroup` subclass directly, which is quickest, and keeps all of `Work`'s methods. From 2.14 on,
Python can also subclass `Backend`. PyTorch then expects a group to have one, and can mix it with other backends.
"""

import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from .calls import Calls
from .connection import Connection
from .ddp import adapt_reducer
from .interrupts import adapt_futures
from .work import Work

CPU = torch.device("cpu")
HAS_PYTHON_BACKENDS = tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 14)

adapt_reducer()
adapt_futures()


class Backend(Calls, c10d.Backend):
    # PyTorch 2.14.1 crashes unless all six are here.
    supports_splitting = supports_coalescing = supports_time_estimate = False
    supports_shrinking = supports_reconfigure = supports_window = False

    def __init__(self, connection: Connection) -> None:
        c10d.Backend.__init__(self, connection.rank, connection.size)
        self._connection = connection

    @property
    def options(self) -> c10d.Backend.Options:
        """It crashes on reading these too, unless they are here."""
        return c10d.Backend.Options("rankwise", self._connection.timeout)


class ProcessGroup(Calls, dist.ProcessGroup):
    supports_reconfigure = True

    def __init__(self, connection: Connection) -> None:
        dist.ProcessGroup.__init__(self, connection.rank, connection.size)  # type: ignore[call-arg]
        self._connection, self._name, self._description = connection, "", ""
        if HAS_PYTHON_BACKENDS:
            self._backend = Backend(connection)
            self._set_default_backend(self.BackendType.CUSTOM)
            self._register_backend(CPU, self.BackendType.CUSTOM, self._backend)

    @property
    def _device_types(self) -> list[torch.device]:
        return [CPU]

    def get_group_store(self) -> Any:
        return self._connection.store

    def getRank(self) -> int:
        return self._connection.rank

    def getSize(self) -> int:
        return self._connection.size

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_reconfigure_handle(self) -> str:
        return self._connection.handle

    def reconfigure(self, opts: Any) -> Work:
        self._connection.reconfigure(opts.uuid, opts.handles, opts.timeout)
        return Work(None, [])


def create(options: Any) -> Backend | ProcessGroup:
    backends = _requested_backends()
    if backends.get("cpu") != "rankwise" or list(backends.values()).count("rankwise") > 1:
        raise ValueError(f"the rankwise backend is for the CPU alone, but the backends are {backends}")
    if len(backends) == 1:
        return ProcessGroup(Connection(options))
    if not HAS_PYTHON_BACKENDS:
        raise ValueError(
            f"PyTorch {torch.__version__} would drop the other backends of {backends}; "
            'use 2.14 or newer, or a group of its own: new_group(backend="rankwise")'
        )
    if dist.get_debug_level() == dist.DebugLevel.DETAIL:
        raise ValueError(
            f"at the debug level DETAIL, PyTorch cannot mix a backend that is written in Python into {backends}; "
            'use INFO, or a group of its own: new_group(backend="rankwise")'
        )
    return Backend(Connection(options))


def _requested_backends() -> dict[str, str]:
    """The backend for each device, which PyTorch does not pass on."""
    frame = inspect.currentframe()
    while frame and "backend_config" not in frame.f_code.co_varnames:
        frame = frame.f_back
    config = frame.f_locals.get("backend_config") if frame else None
    return dict(config.get_device_backend_map()) if isinstance(config, dist.BackendConfig) else {"cpu": "rankwise"}
