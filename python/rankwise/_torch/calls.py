"""The methods that a backend has in every release of PyTorch."""

from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from .._native import Request
from .connection import Connection
from .monitored_barrier import monitored_barrier
from .profiling import profiled
from .sparse import allreduce_sparse
from .tensors import Tensors, export, export_all, op_name, options, per_rank, single
from .work import Work, seconds

# What a call without `async_op` returns. PyTorch only waits for it, and making one would cost as much as the call.
DONE = Work(None, [])


class Calls:
    _connection: Connection

    def _work(self, request: Request | None, outputs: list[Tensor], opts: Any) -> Work:
        if request is None:
            return DONE
        work = Work(request, outputs, self._connection.completions, opts.timeout)
        if not opts.asyncOp:
            work.wait()
        return work

    def _message(self, request: Request, tensor: Tensor) -> Work:
        return Work(request, [tensor], self._connection.completions, is_message=True)

    def getBackendName(self) -> str:
        return "rankwise"

    def set_timeout(self, timeout: timedelta) -> None:
        self._connection.set_timeout(timeout)

    _set_default_timeout = set_timeout

    def shutdown(self) -> None:
        self._connection.shutdown()

    def abort(self) -> None:
        self._connection.abort()

    @profiled("barrier")
    def barrier(self, *given: Any, **named: Any) -> Work:
        opts = options(given, named)
        if opts.asyncOp or not seconds(opts.timeout):
            return self._work(self._connection.group.barrier(opts.asyncOp), [], opts)
        usual = self._connection.timeout
        self.set_timeout(opts.timeout)
        try:
            return self._work(self._connection.group.barrier(False), [], opts)
        finally:
            self.set_timeout(usual)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        limit = getattr(timeout, "timeout", timeout)
        limit = self._connection.timeout if limit is None or limit < timedelta(0) else limit
        monitored_barrier(self._connection.group, limit.total_seconds(), wait_all_ranks)

    @profiled("broadcast")
    def broadcast(self, tensors: Tensors, *given: Any, **named: Any) -> Work:
        tensor, opts = single(tensors), options(given, named)
        return self._work(self._connection.group.broadcast(export(tensor), opts.rootRank, opts.asyncOp), [tensor], opts)

    @profiled("all_reduce")
    def allreduce(self, tensors: Tensors, *given: Any, **named: Any) -> Work:
        tensor, opts = single(tensors), options(given, named)
        if tensor.is_sparse:
            allreduce_sparse(self._connection.group, tensor, op_name(opts))
            return Work(None, [tensor])
        return self._work(self._connection.group.allreduce(export(tensor), op_name(opts), opts.asyncOp), [tensor], opts)

    @profiled("all_reduce")
    def allreduce_coalesced(self, tensors: list[Tensor], *given: Any, **named: Any) -> Work:
        opts = options(given, named)
        return self._work(self._connection.group.allreduce_many(export_all(tensors), op_name(opts)), tensors, opts)

    @profiled("reduce")
    def reduce(self, tensors: Tensors, *given: Any, **named: Any) -> Work:
        tensor, opts = single(tensors), options(given, named)
        data = export(tensor)
        return self._work(
            self._connection.group.reduce(data, data, op_name(opts), opts.rootRank, opts.asyncOp), [tensor], opts
        )

    @profiled("all_gather", inputs=1)
    def allgather(self, output_lists: Any, inputs: Tensors, *given: Any, **named: Any) -> Work:
        outputs, opts = per_rank(output_lists), options(given, named)
        request = self._connection.group.allgather(export(single(inputs)), export_all(outputs), opts.asyncOp)
        return self._work(request, outputs, opts)

    @profiled("all_gather", inputs=1)
    def all_gather_single(self, output: Tensor, input: Tensor, *given: Any, **named: Any) -> Work:
        opts = options(given, named)
        return self._work(self._connection.group.allgather(export(input), export(output), opts.asyncOp), [output], opts)

    @profiled("all_gather", inputs=1)
    def allgather_coalesced(
        self, output_lists: list[list[Tensor]], inputs: list[Tensor], *given: Any, **named: Any
    ) -> Work:
        """`output_lists[r]` gets rank `r`'s inputs."""
        opts, request = options(given, named), None
        if len(output_lists) != self._connection.size or any(len(outputs) != len(inputs) for outputs in output_lists):
            raise ValueError(f"the output must be {self._connection.size} lists of {len(inputs)} tensors")
        for input, outputs in [(export(input), export_all(outputs)) for input, *outputs in zip(inputs, *output_lists)]:
            request = self._connection.group.allgather(input, outputs, opts.asyncOp)
        return self._work(request, [output for outputs in output_lists for output in outputs], opts)

    @profiled("all_gather", inputs=1)
    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], *given: Any, **named: Any
    ) -> Work:
        opts, request = options(given, named), None
        # The last request stands for all: they end in order, and an error fails those that follow.
        for input, output in list(zip(export_all(inputs), export_all(outputs), strict=True)):
            request = self._connection.group.allgather(input, output, opts.asyncOp)
        return self._work(request, outputs, opts)

    @profiled("reduce_scatter", inputs=1)
    def reduce_scatter(self, outputs: Tensors, input_lists: Any, *given: Any, **named: Any) -> Work:
        output, inputs, opts = single(outputs), export_all(per_rank(input_lists)), options(given, named)
        request = self._connection.group.reduce_scatter(inputs, export(output), op_name(opts), opts.asyncOp)
        return self._work(request, [output], opts)

    @profiled("reduce_scatter", inputs=1)
    def reduce_scatter_single(self, output: Tensor, input: Tensor, *given: Any, **named: Any) -> Work:
        opts = options(given, named)
        request = self._connection.group.reduce_scatter(export(input), export(output), op_name(opts), opts.asyncOp)
        return self._work(request, [output], opts)

    @profiled("reduce_scatter", inputs=1)
    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], *given: Any, **named: Any
    ) -> Work:
        opts, request = options(given, named), None
        for input, output in list(zip(export_all(inputs), export_all(outputs), strict=True)):
            request = self._connection.group.reduce_scatter(input, output, op_name(opts), opts.asyncOp)
        return self._work(request, outputs, opts)

    @profiled("gather", inputs=1)
    def gather(self, output_lists: Any, inputs: Tensors, *given: Any, **named: Any) -> Work:
        outputs, opts = per_rank(output_lists), options(given, named)
        request = self._connection.group.gather(
            export(single(inputs)), export_all(outputs), opts.rootRank, opts.asyncOp
        )
        return self._work(request, outputs, opts)

    @profiled("gather", inputs=1)
    def gather_single(self, output: Tensor, input: Tensor, *given: Any, **named: Any) -> Work:
        opts = options(given, named)
        request = self._connection.group.gather(export(input), export(output), opts.rootRank, opts.asyncOp)
        return self._work(request, [output], opts)

    @profiled("scatter", inputs=1)
    def scatter(self, outputs: Tensors, input_lists: Any, *given: Any, **named: Any) -> Work:
        output, inputs, opts = single(outputs), export_all(per_rank(input_lists)), options(given, named)
        return self._work(
            self._connection.group.scatter(inputs, export(output), opts.rootRank, opts.asyncOp), [output], opts
        )

    @profiled("all_to_all", inputs=1)
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], *given: Any, **named: Any) -> Work:
        opts = options(given, named)
        return self._work(
            self._connection.group.alltoallv(export_all(inputs), export_all(outputs), opts.asyncOp), outputs, opts
        )

    @profiled("all_to_all", inputs=1)
    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: list[int], input_rows: list[int], *given: Any, **named: Any
    ) -> Work:
        opts = options(given, named)
        if output_rows or input_rows:
            request = self._connection.group.alltoallv(
                self._split(input, input_rows), self._split(output, output_rows), opts.asyncOp
            )
        else:
            if input.size(0) % self._connection.size or output.size(0) % self._connection.size:
                rows = f"{input.size(0)} input and {output.size(0)} output rows"
                raise ValueError(f"{rows} do not divide equally among {self._connection.size} ranks")
            request = self._connection.group.alltoall(export(input), export(output), opts.asyncOp)
        return self._work(request, [output], opts)

    def _split(self, tensor: Tensor, rows: list[int]) -> list[object]:
        rows = rows or [len(tensor) // self._connection.size] * self._connection.size
        return export_all(list(torch.split_with_sizes(tensor.detach(), rows)))

    @profiled("send")
    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Work:
        tensor = single(tensors)
        return self._message(self._connection.group.send(export(tensor), dstRank, tag), tensor)

    @profiled("recv")
    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> Work:
        tensor = single(tensors)
        return self._message(self._connection.group.recv(export(tensor), srcRank, tag), tensor)

    @profiled("recvAnySource")
    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        tensor = single(tensors)
        return self._message(self._connection.group.recv(export(tensor), None, tag), tensor)

    # The names before PyTorch 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
