"""The backend for `torch.distributed`."""
