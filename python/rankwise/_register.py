"""The entry points through which PyTorch learns of the backend."""

import warnings
from typing import Any


def register() -> None:
    import torch.distributed as dist

    dist.Backend.register_backend("rankwise", _create, extended_api=True, devices=["cpu"])


def register_at_import() -> None:
    """Every `import torch` calls this, and would fail with it."""
    try:
        import torch.distributed as dist

        if dist.is_available():
            register()
    except Exception as error:  # noqa: BLE001
        warnings.warn(f"cannot register the rankwise backend: {error!r}", stacklevel=1)


def _create(options: Any, _backend_options: object) -> Any:
    from ._torch.groups import create

    return create(options)
