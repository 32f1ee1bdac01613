"""Runs PyTorch's own `distributed_test` on rankwise, and then on Gloo whatever has not passed.

usage: pytorch_suite.py [WORD...]     only the tests whose names contain one of the words
It fails if Gloo passes a test that rankwise does not. Many tests go by the name "gloo", so that is what they are told,
and each rank puts our backend in its place.
"""

import contextlib
import multiprocessing
import os
import sys
import tempfile
import unittest
from typing import Any

os.environ.update(BACKEND="gloo", WORLD_SIZE="3", OMP_NUM_THREADS="1")

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.testing._internal.distributed import distributed_test
from torch.testing._internal.distributed.distributed_test import DistributedTest, TestDistBackend


def substitute_rankwise() -> None:
    """From now on this process gets our backend when it asks for Gloo."""
    helper = distributed_c10d._new_process_group_helper

    def new_group(size: int, rank: int, members: list[int], backend: str, *rest: Any, **named: Any) -> Any:
        return helper(size, rank, members, dist.Backend(backend.replace("gloo", "rankwise")), *rest, **named)

    distributed_c10d._new_process_group_helper = new_group  # type: ignore[assignment]
    distributed_test.PROFILING_SUPPORTED_BACKENDS.append("rankwise")
    distributed_test.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append("rankwise")


class Suite(TestDistBackend, DistributedTest._DistTestBase):
    backend = "rankwise"

    def setUp(self) -> None:
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)

    @classmethod
    def _run(cls, *given: Any, **named: Any) -> None:
        if cls.backend == "rankwise":
            substitute_rankwise()
        super()._run(*given, **named)

    def run_test(self, *given: Any, **named: Any) -> None:
        assert distributed_c10d._get_default_group().name() == self.backend
        if self._testMethodName == "test_get_backend":
            # It compares the backend's name with this.
            distributed_test.BACKEND = self.backend
        super().run_test(*given, **named)


def outcome(name: str, backend: str) -> str:
    Suite.backend, result = backend, unittest.TestResult()
    with tempfile.TemporaryDirectory() as os.environ["TEMP_DIR"], contextlib.redirect_stdout(sys.stderr):
        unittest.TestSuite([Suite(name)]).run(result)
    for _, trace in result.errors + result.failures:
        print(f"{name} on {backend}: {trace}", file=sys.stderr)
    return "failed" if not result.wasSuccessful() else "skipped" if result.skipped else "passed"


def main() -> int:
    names = [name for name in dir(Suite) if name.startswith("test_") and any(w in name for w in sys.argv[1:] or [""])]
    if not hasattr(dist, "_reconfigure"):
        # Before 2.14, PyTorch refuses this call for any backend but Gloo.
        names = [name for name in names if "monitored_barrier" not in name]
    passed, behind = 0, []
    for name in names:
        ours = outcome(name, "rankwise")
        passed += ours == "passed"
        if ours != "passed" and outcome(name, "gloo") == "passed":
            behind.append(name)
    print(f"PyTorch {torch.__version__}: rankwise passes {passed} of {len(names)}; only Gloo passes {behind or 'none'}")
    return 1 if behind or not passed else 0


if __name__ == "__main__":
    sys.exit(main())
