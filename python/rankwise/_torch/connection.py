"""What a process group and its backend share: the native group, which `reconfigure` replaces."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .._exit import leave_with
from .._native import Group, Request
from .completions import Completions
from .work import seconds


class Connection:
    group: Group

    def __init__(self, options: Any) -> None:
        self.rank: int = options.group_rank
        self.size: int = options.group_size
        self.timeout: timedelta = options.timeout
        # Started calls that may take longer than that. They are forgotten at the first call after their end.
        self.allowed: list[tuple[Request, float]] = []
        self.completions = Completions()
        # Sorted handles keep their ranks' first order.
        self.handle = f"rankwise:{self.rank:05}:{secrets.token_hex(8)}"
        self.store: Any = options.store
        if not getattr(options, "enable_reconfigure", False):
            members = options.global_ranks_in_group
            name = "" if members == list(range(len(members))) else f"global ranks {members}"
            self._adopt(Group.init_with_store(self.store, self.rank, self.size, _limit(self.timeout), name))

    def __getattr__(self, name: str) -> Any:
        if name == "group":
            raise RuntimeError("this process group has no members until it has been reconfigured")
        raise AttributeError(name)

    def _adopt(self, group: Group) -> None:
        self.group, self.rank, self.size = group, group.rank, group.size
        self._cancel_exit = leave_with(self, group, self.completions.finish)

    def _is_formed(self) -> bool:
        return "group" in vars(self)

    def reconfigure(self, uuid: int, handles: list[str] | set[str], timeout: timedelta | None) -> None:
        """Forms a group of the processes with these handles, and fails what is unfinished in the old one."""
        members = sorted(handles) if isinstance(handles, set) else handles
        if self.handle not in members or len(set(members)) < len(members):
            raise ValueError(f"the handles must differ and include this process's, {self.handle}, but are {members}")
        store: Any = dist.PrefixStore(f"reconfigure/{uuid}", self.store)
        group = Group.init_with_store(
            store, members.index(self.handle), len(members), _limit(timeout or self.timeout), ""
        )
        group.set_timeout(_limit(self.timeout))
        if self._is_formed():
            self.group.abort("the process group was reconfigured")
            self.shutdown()
        self._adopt(group)

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout
        if self._is_formed():
            self._apply(timeout)

    def allow(self, request: Request | None, timeout: timedelta | None) -> None:
        """Keeps the group from timing out before a started call's own `timeout`."""
        if request and timeout:
            self.allowed.append((request, _limit(timeout)))
        if self.allowed:
            self._apply(self.timeout)

    def would_cut_others_short(self, timeout: timedelta | None) -> bool:
        """Whether making `timeout` the group's could end calls that were started under a longer one."""
        return timeout is not None and _limit(timeout) < _limit(self.timeout) and self.group.has_requests()

    @contextmanager
    def timing_out_after(self, timeout: timedelta) -> Iterator[None]:
        """Gives the calls within it this timeout."""
        self._apply(timeout)
        try:
            yield
        finally:
            self._apply(self.timeout)

    def _apply(self, timeout: timedelta) -> None:
        self.allowed = [(request, limit) for request, limit in self.allowed if not request.is_finished()]
        self.group.set_timeout(max([_limit(timeout), *(limit for _, limit in self.allowed)]))

    def abort(self) -> None:
        if self._is_formed():
            self.group.abort("the process group was aborted")

    def shutdown(self) -> None:
        if self._is_formed():
            self.group.leave(None)
            self.completions.finish()
            self._cancel_exit()


def _limit(timeout: timedelta) -> float:
    return seconds(timeout) or float("inf")
