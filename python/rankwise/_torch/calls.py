"""The methods that a backend has in every release of PyTorch."""

from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from .._native import Request
from .collective import Started, collective
from .connection import Connection
from .monitored_barrier import monitored_barrier
from .profiling import profiled
from .sparse import allreduce_sparse
from .tensors import Tensors, export, export_all, op_name, per_rank, single
from .work import Work


class Calls:
    _connection: Connection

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

    @collective("barrier")
    def barrier(self, opts: Any) -> Started:
        return self._connection.group.barrier(opts.asyncOp), []

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        limit = getattr(timeout, "timeout", timeout)
        limit = self._connection.timeout if limit is None or limit < timedelta(0) else limit
        # The others wait for rank 0, which may come late and then wait this long itself.
        with self._connection.timing_out_after(limit + self._connection.timeout):
            monitored_barrier(self._connection.group, limit.total_seconds(), wait_all_ranks)

    @collective("broadcast")
    def broadcast(self, tensors: Tensors, opts: Any) -> Started:
        tensor = single(tensors)
        return self._connection.group.broadcast(export(tensor), opts.rootRank, opts.asyncOp), [tensor]

    @collective("all_reduce")
    def allreduce(self, tensors: Tensors, opts: Any) -> Started:
        tensor = single(tensors)
        if tensor.is_sparse:
            allreduce_sparse(self._connection.group, tensor, op_name(opts))
            return None, [tensor]
        return self._connection.group.allreduce(export(tensor), op_name(opts), opts.asyncOp), [tensor]

    @collective("all_reduce")
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any) -> Started:
        return self._connection.group.allreduce_many(export_all(tensors), op_name(opts), opts.asyncOp), tensors

    @collective("reduce")
    def reduce(self, tensors: Tensors, opts: Any) -> Started:
        tensor = single(tensors)
        data = export(tensor)
        return self._connection.group.reduce(data, data, op_name(opts), opts.rootRank, opts.asyncOp), [tensor]

    @collective("all_gather", inputs=1)
    def allgather(self, output_lists: Any, inputs: Tensors, opts: Any) -> Started:
        outputs = per_rank(output_lists)
        request = self._connection.group.allgather(export(single(inputs)), export_all(outputs), opts.asyncOp)
        return request, outputs

    @collective("all_gather", inputs=1)
    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Started:
        return self._connection.group.allgather(export(input), export(output), opts.asyncOp), [output]

    @collective("all_gather", inputs=1)
    def allgather_coalesced(self, output_lists: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Started:
        """`output_lists[r]` gets rank `r`'s inputs."""
        request = None
        if len(output_lists) != self._connection.size or any(len(outputs) != len(inputs) for outputs in output_lists):
            raise ValueError(f"the output must be {self._connection.size} lists of {len(inputs)} tensors")
        for input, outputs in [(export(input), export_all(outputs)) for input, *outputs in zip(inputs, *output_lists)]:
            request = self._connection.group.allgather(input, outputs, opts.asyncOp)
        return request, [output for outputs in output_lists for output in outputs]

    @collective("all_gather", inputs=1)
    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Started:
        request = None
        # The last request stands for all: they end in order, and an error fails those that follow.
        for input, output in list(zip(export_all(inputs), export_all(outputs), strict=True)):
            request = self._connection.group.allgather(input, output, opts.asyncOp)
        return request, outputs

    @collective("reduce_scatter", inputs=1)
    def reduce_scatter(self, outputs: Tensors, input_lists: Any, opts: Any) -> Started:
        output, inputs = single(outputs), export_all(per_rank(input_lists))
        request = self._connection.group.reduce_scatter(inputs, export(output), op_name(opts), opts.asyncOp)
        return request, [output]

    @collective("reduce_scatter", inputs=1)
    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> Started:
        request = self._connection.group.reduce_scatter(export(input), export(output), op_name(opts), opts.asyncOp)
        return request, [output]

    @collective("reduce_scatter", inputs=1)
    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Started:
        request = None
        for input, output in list(zip(export_all(inputs), export_all(outputs), strict=True)):
            request = self._connection.group.reduce_scatter(input, output, op_name(opts), opts.asyncOp)
        return request, outputs

    @collective("gather", inputs=1)
    def gather(self, output_lists: Any, inputs: Tensors, opts: Any) -> Started:
        outputs = per_rank(output_lists)
        request = self._connection.group.gather(
            export(single(inputs)), export_all(outputs), opts.rootRank, opts.asyncOp
        )
        return request, outputs

    @collective("gather", inputs=1)
    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Started:
        request = self._connection.group.gather(export(input), export(output), opts.rootRank, opts.asyncOp)
        return request, [output]

    @collective("scatter", inputs=1)
    def scatter(self, outputs: Tensors, input_lists: Any, opts: Any) -> Started:
        output, inputs = single(outputs), export_all(per_rank(input_lists))
        return self._connection.group.scatter(inputs, export(output), opts.rootRank, opts.asyncOp), [output]

    @collective("all_to_all", inputs=1)
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Started:
        return self._connection.group.alltoallv(export_all(inputs), export_all(outputs), opts.asyncOp), outputs

    @collective("all_to_all", inputs=1)
    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: list[int], input_rows: list[int], opts: Any
    ) -> Started:
        if output_rows or input_rows:
            request = self._connection.group.alltoallv(
                self._split(input, input_rows), self._split(output, output_rows), opts.asyncOp
            )
        else:
            if input.size(0) % self._connection.size or output.size(0) % self._connection.size:
                rows = f"{input.size(0)} input and {output.size(0)} output rows"
                raise ValueError(f"{rows} do not divide equally among {self._connection.size} ranks")
            request = self._connection.group.alltoall(export(input), export(output), opts.asyncOp)
        return request, [output]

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
