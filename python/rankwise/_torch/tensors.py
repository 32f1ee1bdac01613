"""PyTorch's tensors and operators, as the native module takes them."""

from typing import TYPE_CHECKING, Any

import torch
from torch.distributed import ReduceOp
from torch.utils.dlpack import to_dlpack

if TYPE_CHECKING:
    from .._native import _Op

# One tensor may come bare or in a list.
Tensors = torch.Tensor | list[torch.Tensor]

_OPS: "dict[object, _Op]" = {
    ReduceOp.SUM: "sum",
    ReduceOp.AVG: "mean",
    ReduceOp.PRODUCT: "prod",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
    ReduceOp.BAND: "and",
    ReduceOp.BOR: "or",
    ReduceOp.BXOR: "xor",
}


def op_name(opts: Any) -> "_Op":
    op = opts.reduceOp.op
    try:
        return _OPS[op]
    except KeyError:
        raise ValueError(f"the rankwise backend does not support ReduceOp.{op.name}") from None


def single(tensors: Tensors) -> torch.Tensor:
    if not isinstance(tensors, (list, tuple)):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"the rankwise backend takes one tensor for each rank, not {len(tensors)}")
    return tensors[0]


def per_rank(lists: Any) -> list[torch.Tensor]:
    """The list with a tensor for each rank, which may come bare or in a list. Only a root need have one."""
    return list(single(lists) if lists and isinstance(lists[0], (list, tuple)) else lists)


def export(tensor: torch.Tensor) -> object:
    """A DLPack capsule that shares the tensor's memory."""
    if type(tensor) is not torch.Tensor:
        tensor = _unwrap(tensor)
    if not tensor.is_cpu or tensor.layout is not torch.strided:
        raise ValueError(
            f"the rankwise backend takes dense tensors on the CPU, but this one is {tensor.layout} on {tensor.device}"
        )
    # DLPack would lend the memory without the sign that PyTorch keeps beside it.
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("this tensor is a conjugate or negative view; pass tensor.resolve_conj().resolve_neg()")
    return to_dlpack(tensor)


def export_all(tensors: list[torch.Tensor]) -> list[object]:
    return [export(tensor) for tensor in tensors]


def _unwrap(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    # The result of a functional collective.
    if hasattr(tensor, "trigger_wait"):
        return _unwrap(tensor.trigger_wait())
    if hasattr(tensor, "__tensor_flatten__"):
        raise TypeError(f"a {type(tensor).__name__} has no memory of its own; pass the tensor that it wraps")
    return tensor
