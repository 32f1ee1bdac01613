"""Collectives over shared memory and TCP: a backend for `torch.distributed`, and `World` for NumPy arrays.

PyTorch finds the backend by itself: `torch.distributed.init_process_group("rankwise")` needs no import.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["Error", "World", "__version__"]

if TYPE_CHECKING:
    from ._native import Error, __version__
    from ._world import World
else:
    # Every `import torch` loads this package, so it loads nothing that could fail or take time.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'rankwise' has no attribute {name!r}")
        return getattr(import_module("._world" if name == "World" else "._native", __name__), name)
