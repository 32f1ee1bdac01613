"""Collectives over shared memory and TCP: a backend for `torch.distributed`, and `World` for NumPy arrays.

PyTorch finds the backend by itself: `torch.distributed.init_process_group("rankwise")` needs no import.
"""

from ._native import Error, __version__
from ._world import World

__all__ = ["Error", "World", "__version__"]
