"""The sum of sparse tensors, which DDP needs for `Embedding(sparse=True)`."""

import torch

from .._native import Group
from .tensors import export, export_all


def allreduce_sparse(group: Group, tensor: torch.Tensor, op: str) -> None:
    """Every rank gathers all indices and values, and adds them up in rank order."""
    if op != "sum":
        raise ValueError("the rankwise backend reduces sparse tensors only with ReduceOp.SUM")
    ours = tensor.detach().coalesce()
    # The entries, and then what must be the same everywhere.
    header = torch.tensor([ours._nnz(), ours.sparse_dim(), *ours.shape])
    headers = header.new_empty(group.size, len(header))
    group.allgather(export(header), export(headers), False)
    if not (headers[:, 1:] == header[1:]).all():
        raise ValueError(f"the ranks' sparse tensors differ in shape: {headers[:, 2:].tolist()}")
    counts = headers[:, 0].tolist()

    def gather(rows: torch.Tensor) -> torch.Tensor:
        joined = rows.new_empty(sum(counts), *rows.shape[1:])
        group.allgather(export(rows), export_all(list(joined.split(counts))), False)
        return joined

    indices, values = gather(ours.indices().T).T, gather(ours.values())
    with torch.no_grad():
        tensor.copy_(torch.sparse_coo_tensor(indices, values, ours.shape, check_invariants=True).coalesce())
